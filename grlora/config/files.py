"""Settings as people write them: YAML files, presets and KEY=VALUE arguments."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

from grlora.config.core import NAME_KEYS
from grlora.config.section import flatten
from grlora.config.yaml_text import MAX_BYTES, parse_yaml
from grlora.errors import InputError, unknown


def read_yaml(file: Path | Traversable) -> dict[str, Any]:
    try:
        with file.open("rb") as stream:
            content = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{file} is larger than 1 MiB, the limit for a YAML file.")
    values = parse_yaml(content, str(file))
    if not isinstance(values, dict):
        raise InputError(f"{file} must hold keys with values, such as 'preset: quick'.")
    return values


def _split(assignment: str, example: str) -> tuple[str, str]:
    key, _, text = (part.strip() for part in assignment.partition("="))
    if not text:
        raise InputError(f"{assignment!r} has no value. Write it as {example}.")
    return key, text


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """KEY=VALUE arguments. Values are YAML, except that text settings keep their text."""
    values = {}
    for key, text in (_split(assignment, "lora.rank=5") for assignment in assignments):
        values[key] = text if key in NAME_KEYS and text != "null" else parse_yaml(text, key, key)
    return flatten(values)


def parse_axes(assignments: Iterable[str]) -> dict[str, Any]:
    """KEY=VALUES arguments: a range in braces, or a list, whose brackets may be left out."""
    pairs = (_split(assignment, "lora.rank=[1,5]") for assignment in assignments)
    return {key: parse_yaml(text if text[0] in "[{" else f"[{text}]", key, key) for key, text in pairs}


def read_settings(file: Path) -> tuple[str | None, dict[str, Any]]:
    """The preset and the settings in a file such as `best.yaml`."""
    content = read_yaml(file)
    preset, settings = content.pop("preset", None), content.pop("set", {})
    if content or not isinstance(settings, dict):
        raise InputError(f"{file} may hold only a 'preset', and settings under 'set'. For a study, use `grlora study`.")
    return preset and str(preset), flatten(settings)


def yaml_files(package: str) -> dict[str, Traversable]:
    return {file.name.removesuffix(".yaml"): file for file in files(package).iterdir() if file.name.endswith(".yaml")}


@dataclass(frozen=True)
class Preset:
    settings: dict[str, Any]
    by_method: dict[str, dict[str, Any]]  # Keyed by a method's name, or by its family's.
    without_path: dict[str, Any]  # For the preset's own data only, and not a user's.
    validation: dict[str, Any] = field(default_factory=dict)  # How studies choose validation images from that data.

    def values(self, family: str, method: str, has_path: bool) -> dict[str, Any]:
        shared = self.settings | ({} if has_path else self.without_path)
        return shared | self.by_method.get(family, {}) | self.by_method.get(method, {})


@cache
def load_preset(name: str) -> Preset:
    known = yaml_files("grlora.presets")
    if name not in known:
        raise unknown("preset", name, known)
    content = read_yaml(known[name])
    base = load_preset(content["extends"]) if "extends" in content else Preset({}, {}, {})
    by_method = {method: flatten(values) for method, values in content.get("methods", {}).items()}
    without_path, validation = (flatten(content.get(name, {})) for name in ("without_path", "validation"))
    return Preset(base.settings | flatten(content["set"]), base.by_method | by_method, without_path, validation)
