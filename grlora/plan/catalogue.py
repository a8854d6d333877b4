"""Assemble a run's config from the parts that its settings name."""

import json
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import PurePath
from typing import Any

from grlora.backbones.small_nets import SMALL_NETS
from grlora.config import Config, Section, When
from grlora.config.core import CORE
from grlora.config.section import Declared, validated
from grlora.errors import InputError, unknown
from grlora.heads import Head, Router
from grlora.parts import Part
from grlora.parts.loading import file_of, load_class, read_source, without_folder
from grlora.plan.builtin import SLOTS, SMALL_NET_METHODS


def _declared(sections: Iterable[type[Section]]) -> dict[str, Declared]:
    """Where sections declare one key, the first of them counts."""
    found: dict[str, Declared] = {}
    for section in sections:
        found |= {key: each for key, each in section.declared().items() if key not in found}
    return found


@cache
def _builtin_parts() -> list[tuple[str, str, Any]]:
    """Each one's key, name and class."""
    named = [(key, *each) for key, (_, _, names) in SLOTS.items() for each in names.items()]
    return [(key, name, load_class(reference, None)) for key, name, reference in named]


@cache
def _builtin_sections() -> list[type[Section]]:
    return list(dict.fromkeys([*CORE, *(section for _, _, part in _builtin_parts() for section in part.sections())]))


@cache
def builtin_settings() -> dict[str, Declared]:
    return _declared(_builtin_sections())


@cache
def _merged(sections: tuple[type[Section], ...]) -> type[Section]:
    """One class for sections that share a prefix."""
    distinct = [
        each for each in sections if not any(other is not each and issubclass(other, each) for other in sections)
    ]
    return distinct[0] if len(distinct) == 1 else type("Settings", tuple(distinct), {"__module__": __name__})


def _both(first: When | None, second: When) -> When:
    return When(second.hint, lambda values: second.holds(values) and (first is None or first.holds(values)))


@cache
def _offered(parts: tuple[type[Part], ...]) -> dict[str, Declared]:
    """The settings of the core and of these parts."""
    offered = _declared([*CORE, *(section for part in parts for section in part.sections())])
    for part in parts:
        if strange := {*part.reads, *part.ignores, *part.only_when} - builtin_settings().keys() - offered.keys():
            raise unknown(f"setting in {part.__name__}:", strange.pop(), builtin_settings())
        offered |= {key: builtin_settings()[key] for key in part.reads if key not in offered}
        if issubclass(part, Head | Router):  # They cannot reach training, whatever stage their sections give.
            offered |= {key: offered[key]._replace(stage="head") for key in _declared(part.sections())}
    for part in parts:
        offered |= {
            key: offered[key]._replace(when=_both(offered[key].when, when))
            for key, when in part.only_when.items()
            if key in offered
        }
    ignored = set().union(*(part.ignores for part in parts)) - set().union(*(part.reads for part in parts))
    return {key: each for key, each in offered.items() if key not in ignored}


@cache
def _schema(parts: tuple[Any, ...]) -> dict[str, type[Section]]:
    """A class for each prefix that the parts use, with all its built-in fields. Unread ones keep their defaults."""
    prefixes = {each.section.prefix for each in _offered(parts).values()} | {each.prefix for each in CORE}
    own = [section for part in parts for section in part.sections() if section not in _builtin_sections()]
    every = [*own, *_builtin_sections()]
    order = dict.fromkeys(each.prefix for each in [*_builtin_sections(), *own] if each.prefix in prefixes)
    return {prefix: _merged(tuple(each for each in every if each.prefix == prefix)) for prefix in order}


def _require_free_keys(part: type[Part], reference: str) -> None:
    for section in part.sections():
        prefix = getattr(section, "prefix", "")
        is_taken = hasattr(Config, prefix) or prefix in ("method", "seed", "parts", "reads", "offered", "sources")
        if not prefix.isidentifier() or prefix.startswith("_") or is_taken:
            raise InputError(f'The settings of {reference} need a `prefix` of their own, such as "mine".')
        if section not in _builtin_sections() and (core := section.declared().keys() & _declared(CORE).keys()):
            raise InputError(f"{reference} declares {core.pop()}, which every run has. Put a new value in `defaults`.")


class Catalogue:
    """The built-in parts and settings, and those of each user's plug-in that has been named so far.

    `sources` holds plug-in files that travel with a job, a study or a model, by their names. Others are read from disk.
    """

    def __init__(self, sources: Mapping[str, str] | None = None) -> None:
        self.sources, self.settings = dict(sources or {}), dict(builtin_settings())
        self.given, self._paths = set(self.sources), dict[str, str]()

    def __reduce__(self) -> tuple[Any, ...]:
        return Catalogue, (self.sources,)

    def _read(self, file: str) -> str:
        name, source = PurePath(file).name, read_source(file)
        if name in self._paths and source != self.sources[name]:
            raise InputError(f"{file} and {self._paths[name]} differ, but have one name. Rename one of them.")
        self.sources[name], self._paths[name] = source, file
        return source

    def _source(self, file: str) -> str:
        is_known = file in self.sources or file in self._paths.values()
        return self.sources[PurePath(file).name] if is_known else self._read(file)

    def include(self, key: str, reference: str) -> None:
        """Load a part as a user has named it, so that its settings are known."""
        if (file := file_of(reference)) and file not in self.given:
            self._read(file)
        self.part(key, reference)

    def part(self, key: str, reference: Any, is_small_net: bool = False) -> Any:
        """The class that `reference` names as the value of `key`. Where both families have a name, the net decides."""
        _, base, names = SLOTS[key]
        names = names | SMALL_NET_METHODS if key == "method" and is_small_net else names
        if not isinstance(reference, str) or (reference not in names and ":" not in reference):
            raise unknown(key, str(reference)[:200], [*names, "file.py:Class"])
        file = file_of(reference)
        part = load_class(without_folder(names.get(reference, reference)), self._source(file) if file else None)
        if not (isinstance(part, type) and issubclass(part, base)):
            home = base.__module__.rpartition(".")[0]
            raise InputError(f"{key}={reference} must name a subclass of {home}.{base.__name__}.")
        if reference not in names:
            if missing := sorted(getattr(part, "__abstractmethods__", ())):
                raise InputError(f"{key}={reference} must define {', '.join(missing)}.")
            _require_free_keys(part, reference)
            self.settings |= {
                key: each for key, each in _declared(part.sections()).items() if key not in builtin_settings()
            }
        return part

    def parts(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The method that `values` name, and each further part that it has a place for."""
        name = values.get("model.name")
        method = self.part(
            "method",
            values.get("method", self.settings["method"].default),
            isinstance(name, str) and name in SMALL_NETS,
        )
        offered = _offered((method,))
        further = [key for key in SLOTS if key != "method" and key in offered]
        chosen = {key: values.get(key, method.defaults.get(key, offered[key].default)) for key in further}
        return {"method": method} | {key: self.part(key, reference) for key, reference in chosen.items()}

    def checked(self, key: str, value: Any) -> Any:
        """A setting's value in its own type, whichever part it belongs to."""
        if key not in self.settings:
            raise unknown("setting", key, self.settings)
        checked = validated(self.settings[key].section, {key: value}).model_dump(mode="json")[key.rpartition(".")[2]]
        if key in SLOTS:
            self.part(key, checked)
            return without_folder(checked)
        return checked

    def config(self, values: Mapping[str, Any]) -> Config:
        """A config from dotted keys. Those of parts that the run does not use are checked, and then dropped."""
        parts = self.parts(values)
        classes, given = tuple(parts.values()), dict(values)
        for key in parts:
            reference = given.get(key, parts["method"].defaults.get(key))
            given |= {} if reference is None else {key: without_folder(reference)}
        by_prefix: dict[str, dict[str, Any]] = {prefix: {} for prefix in _schema(classes)}
        for key, value in given.items():
            prefix, _, name = key.rpartition(".")
            if prefix in by_prefix and name in _schema(classes)[prefix].model_fields:
                by_prefix[prefix][key] = value
            else:
                self.checked(key, value)
        sections = {prefix: validated(section, by_prefix[prefix]) for prefix, section in _schema(classes).items()}
        files = filter(None, (file_of(given.get(key, "")) for key in parts))
        return Config(sections, _offered(classes), parts, {name: self.sources[name] for name in files}, self)


def config_from(values: Mapping[str, Any], sources: Mapping[str, str] | None = None) -> Config:
    """The config of settings that have been resolved already, as a job or a model holds them."""
    return Catalogue(sources).config(values)


def readers(key: str, config: Config) -> list[str]:
    """Settings under which a run would read `key`, as a user would type them."""
    if (declared := config.offered.get(key)) and declared.when:
        return [declared.when.hint]
    names: dict[str, list[str]] = {}
    for slot, name, part in _builtin_parts():
        others = {each: chosen for each, chosen in config.parts.items() if each in _offered((part,))}
        parts = {slot: part} | others if slot == "method" else dict(config.parts)
        parts[slot] = part
        if slot in config.parts and key in _offered(tuple(parts.values())):
            names.setdefault(slot, []).append(name)
    found = [f"{slot}={' or '.join(each)}" for slot, each in reversed(names.items())]
    owners = (f"{slot}={name}" for slot, name, part in _builtin_parts() if key in _declared(part.sections()))
    return found or [f"{owner} in a method that has one" for owner in owners] or ["the plug-in that declares it"]


def settings_table() -> str:
    prefixes = list(dict.fromkeys(each.section.prefix for each in builtin_settings().values()))
    ordered = sorted(builtin_settings().items(), key=lambda item: prefixes.index(item[1].section.prefix))
    lines = [f"| `{key}` | `{json.dumps(each.default)}` | {each.stage} | {each.help} |" for key, each in ordered]
    return "\n".join(["| Key | Default | Stage | Meaning |", "|---|---|---|---|", *lines])
