"""Which setting the others are compared with: the user's choice, or the default, or the best by validation."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from grlora.config.core import Run as RunSettings
from grlora.config.files import parse_assignments
from grlora.config.stream import STREAM_KEYS
from grlora.config.text import setting_text
from grlora.errors import InputError, listed
from grlora_analysis.data import KEEPS_IMAGES, Run, Setting, Study, reads

BEST = "best"
CHOSEN, DEFAULT, PICKED, FIRST = "chosen", "the default", "the best by validation", "the first"
UNLISTED = ("eval.every", "train.compile", "train.precision", "workers")  # The column `changed` omits these.


class Wish(NamedTuple):
    """What the user asked for as the reference."""

    names: list[str]  # Of variants, settings or methods.
    values: dict[str, Any]

    def __str__(self) -> str:
        return ", ".join([*self.names, *(f"{key}={setting_text(value)}" for key, value in self.values.items())])


def wish_of(study: Study) -> Wish:
    """The report's option wins over the study file."""
    given = study.options.reference or study.definition.get("reference") or ()
    if isinstance(given, Mapping):
        return Wish([], dict(given))
    texts = [given] if isinstance(given, str) else given
    known = {setting["label"] for setting in study.settings} | {*study.description["variants"]}
    names = [text for text in texts if "=" not in text or text in known]
    return Wish(names, parse_assignments(text for text in texts if text not in names))


def _holds(run: Run, key: str, value: Any) -> bool:
    found = run[key] if key in run else run["values"].get(key)
    if isinstance(found, float) and isinstance(value, str):  # YAML reads 1e-3 as text.
        try:
            value = float(value)
        except ValueError:
            return False
    return reads(run, key) and (found == value or (isinstance(found, str) and found == json.dumps(value)))


def matches(setting: Setting, wish: Wish) -> bool:
    names = {setting[name] for name in ("variant", "label", "method", "role")}
    names.add(setting["label"].replace(KEEPS_IMAGES, ""))
    return all(name in names for name in wish.names) and all(
        _holds(setting.runs[0], key, value) for key, value in wish.values.items()
    )


def require_reference(studies: Sequence[Study]) -> None:
    """Refuse a --reference that names no setting of any of the studies."""
    if studies[0].options.reference in ((), (BEST,)):
        return
    if not any(matches(setting, wish_of(study)) for study in studies for setting in study.settings):
        labels = list(dict.fromkeys(setting["label"] for study in studies for setting in study.settings))
        raise InputError(
            f"--reference {wish_of(studies[0])} names no setting. Give KEY=VALUE, {BEST}, or one of: {listed(labels)}."
        )


def _departures(study: Study, setting: Setting, keys: Sequence[str]) -> int:
    """In how many of `keys` a setting is not at the default."""
    if setting["setting"] == study.description["default_setting"]:
        return 0
    run, varied = setting.runs[0], study.varied(setting["variant"])
    method = (study.preset.settings | study.definition["set"]).get("method", RunSettings().method)
    changed = json.loads(run["changed"]).keys() | ({"method"} if run["method"] != method else set())

    def departs(key: str) -> bool:
        if key in varied:
            return reads(run, key) and run[key] != study.default(run["variant"], key)
        return key in changed or (key in UNLISTED and key in study.definition["variants"].get(run["variant"], {}))

    return sum(map(departs, keys))


def choose_reference(study: Study, settings: Sequence[Setting]) -> tuple[Setting, str]:
    """The reference among the finished settings of one stream, and why it is."""
    keys = [
        key
        for key in dict.fromkeys(["method", *study.description["keys"]])
        if key not in (*STREAM_KEYS, *study.retuned) and len({setting[key] for setting in settings}) > 1
    ]
    wish, best = wish_of(study), study.best(settings)
    if wish.names == [BEST] and best:
        return best, PICKED
    if any(wish) and (wanted := [setting for setting in settings if matches(setting, wish)]):
        # A name means its own setting before it means any with that method.
        return min(wanted, key=lambda each: (each["label"] not in wish.names, _departures(study, each, keys))), CHOSEN
    if study.is_adaptive:
        default = next((setting for setting in settings if setting["role"] == "default"), None)
        return (default, DEFAULT) if default else (settings[0], FIRST)
    by_hash = sorted(settings, key=lambda setting: setting["setting"] != study.description["default_setting"])
    if default := next((setting for setting in by_hash if not _departures(study, setting, keys)), None):
        return default, DEFAULT
    return (best, PICKED) if best else (settings[0], FIRST)
