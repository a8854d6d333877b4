"""Settings as people write them: YAML files, presets and KEY=VALUE arguments."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

import yaml

from grlora.config.schema import FIELDS, flatten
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


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """KEY=VALUE arguments. Values are YAML, except that text settings keep their text."""
    values = {}
    for assignment in assignments:
        key, _, text = (part.strip() for part in assignment.partition("="))
        if not text:
            raise InputError(f"{assignment!r} has no value. Write KEY=VALUE, such as lora.rank=5.")
        is_text = key in FIELDS and FIELDS[key].annotation in (str, str | None) and text != "null"
        values[key] = text if is_text and not text.startswith("[") else parse_yaml(text, key)
    return values


def yaml_files(package: str) -> dict[str, Traversable]:
    return {
        file.name.removesuffix(".yaml"): file
        for file in files(package).iterdir()
        if file.name.endswith(".yaml")
    }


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
