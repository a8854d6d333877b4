"""Which data set and stream of tasks each row ran on. Accuracies compare only within one."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from grlora.config.files import Preset, load_preset
from grlora.config.stream import STREAM_KEYS, data_set_name, stream_values
from grlora.errors import InputError
from grlora_analysis.words import counted, describe

# The catalogue of methods needs torch, so a test keeps these equal to it.
SMALL_NETS = {"mlp", "alexnet", "lenet", "resnet18"}
SMALL_NET_METHODS = {"gpm", "irgp", "irgp-exp", "trgp", "trgp-reg", "owm", "ewc", "er", "a-gem", "single-task"}
VALIDATION = ["data.validation", "data.val_per_class"]
FAMILY = "family"  # Small nets are told each image's task, and ViTs are not.


@dataclass(frozen=True)
class Stream:
    values: tuple[tuple[str, str], ...]  # Its settings, as text.
    data_set: str = field(compare=False)
    tasks: int = field(compare=False)

    def without(self, key: str) -> "Stream":
        """Equal for the streams that differ only in `key`."""
        values = tuple((name, "" if name == key else value) for name, value in self.values)
        return Stream(values, self.data_set, 0 if key == "data.tasks" else self.tasks)


def stored_preset(description: Mapping[str, Any]) -> Preset:
    """Studies from before 0.3 do not hold their preset, so today's stands in."""
    if "preset_values" in description:
        return Preset(**description["preset_values"])
    with suppress(InputError):
        return load_preset(description["definition"]["preset"])
    return Preset({}, {}, {})


def known_settings(
    description: Mapping[str, Any], preset: Preset, method: str, own: Mapping[str, Any]
) -> dict[str, Any]:
    """What the preset, the study and a row's `own` values set. The rest are at their defaults."""
    given = description.get("kept", {}) | description["definition"]["set"] | dict(own)
    shared = preset.settings | given
    family = "small-net" if method in SMALL_NET_METHODS or shared.get("model.name") in SMALL_NETS else "vit"
    return preset.values(family, method, shared.get("data.path") is not None) | given | {FAMILY: family}


def stream_of(description: Mapping[str, Any], settings: Mapping[str, Any], tasks: float | None) -> Stream:
    """`tasks` is a run's own count, which data.tasks need not give."""
    preset = description["definition"]["preset"] + " before 0.3" * ("preset_values" not in description)
    values = stream_values(settings) | {FAMILY: settings[FAMILY], "preset": preset}
    listed = values["data.task_classes"] or values["data.datasets"]
    count = tasks or (
        len(json.loads(listed) if isinstance(listed, str) else listed) if listed else values["data.tasks"]
    )
    texts = tuple((key, describe(value)) for key, value in values.items())
    return Stream(texts, data_set_name(settings), int(count or 0))


def _telling(keys: Iterable[str], streams: list[dict[str, str]]) -> list[str]:
    return [key for key in keys if len({values[key] for values in streams}) > 1]


def data_names(streams: Iterable[Stream]) -> dict[Stream, str]:
    """Each stream's data set, with whatever but the number of tasks tells it from the others on that data set."""
    streams, names = list(dict.fromkeys(streams)), {}
    plain = [key for key in (*STREAM_KEYS, FAMILY) if key not in ("data.tasks", *VALIDATION)]
    for stream in streams:
        own, keys = dict(stream.values), []
        alike = [dict(other.values) for other in streams if other.data_set == stream.data_set]
        # Later keys are named only where the earlier ones leave two streams alike.
        for candidates in (["preset"], plain, VALIDATION):
            keys += _telling(candidates, alike)
            alike = [values for values in alike if all(values[key] == own[key] for key in keys)]
        details = ", ".join(f"{key.removeprefix('data.')}={own[key]}" for key in keys)
        names[stream] = f"{stream.data_set} ({details})" if details else stream.data_set
    return names


def stream_names(streams: Iterable[Stream]) -> dict[Stream, str]:
    """A different name for each, such as "CIFAR-100, 20 tasks"."""
    names = {
        stream: f"{name}, {counted(stream.tasks, 'task')}" if stream.tasks else name
        for stream, name in data_names(streams).items()
    }
    uses = Counter(names.values())
    return {
        stream: name if uses[name] == 1 else f"{name} [{place}]"
        for place, (stream, name) in enumerate(names.items(), 1)
    }
