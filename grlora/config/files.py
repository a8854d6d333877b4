"""Settings as people write them: YAML files, presets and KEY=VALUE arguments."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

import yaml

from grlora.config.schema import FIELDS, Config, flatten
from grlora.errors import InputError, unknown

MAX_YAML_BYTES = 2**20


class _Loader(yaml.SafeLoader):
    """Refuses repeated and empty keys, which PyYAML would take silently."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, value in node.value:
            where = f"line {key.start_mark.line + 1}: {key.value!r}"
            if str(key.value) in seen:
                raise InputError(f"{where} is given twice. Keep one.")
            if value.tag.endswith(":null") and value.value == "":
                raise InputError(f"{where} has no value. Give it one (null means none), or remove it.")
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def parse_yaml(content: bytes | str, origin: str) -> Any:
    try:
        return yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{origin}{line} is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{origin}: {' '.join(str(error).split())}") from None


def read_yaml(file: Path | Traversable) -> dict[str, Any]:
    try:
        with file.open("rb") as stream:
            content = stream.read(MAX_YAML_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None
    if len(content) > MAX_YAML_BYTES:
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
        is_text = key in FIELDS and FIELDS[key].annotation in (str, str | None) and text != "null"
        values[key] = text if is_text else parse_yaml(text, key)
    values = flatten(values)
    Config.from_flat(values)  # Now, before the slow imports.
    return values


def parse_axes(assignments: Iterable[str]) -> dict[str, Any]:
    """KEY=VALUES arguments: a range in braces, or a list, whose brackets may be left out."""
    pairs = (_split(assignment, "lora.rank=[1,5]") for assignment in assignments)
    return {key: parse_yaml(text if text[0] in "[{" else f"[{text}]", key) for key, text in pairs}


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

    def values(self, family: str, method: str) -> dict[str, Any]:
        return self.settings | self.by_method.get(family, {}) | self.by_method.get(method, {})


@cache
def load_preset(name: str) -> Preset:
    known = yaml_files("grlora.presets")
    if name not in known:
        raise unknown("preset", name, known)
    content = read_yaml(known[name])
    base = load_preset(content["extends"]) if "extends" in content else Preset({}, {})
    by_method = {method: flatten(values) for method, values in content.get("methods", {}).items()}
    return Preset(base.settings | flatten(content["set"]), base.by_method | by_method)
