"""From a preset and a user's values to a checked config, and to the identity of the run that it makes."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from grlora.backbones.pretrained import preprocessing
from grlora.config import HEAD_KEYS, Config
from grlora.config.files import Preset, load_preset
from grlora.config.former import ADDED, without_added
from grlora.config.schema import flatten
from grlora.data.pictures import require_readable
from grlora.data.stream import build_stream, data_fingerprint, stream_summary
from grlora.errors import InputError
from grlora.methods import METHODS, method_class
from grlora.projectors import PROJECTORS, projector_class
from grlora.text import setting_text, short_hash

VALIDATION_SHARE = 0.1
# Where the files lie and how they are found. What was found counts by its digest.
LOCATING = {"data.path", "data.layout", "data.label_column", "model.weights"}

# The settings that switch others on, for telling a user what would read an unread one.
_SWITCHES: list[dict[str, Any]] = [
    *({"projector.kind": kind} for kind in PROJECTORS),
    *({"data.stream": stream} for stream in ("split", "superclass", "datasets")),
    {"data.path": "FOLDER"},
    {"data.task_classes": None},
    {"data.val_per_class": None},
    {"routing.kind": "shortlist"},
    {"projector.relax_by": "zeta"},
    {"projector.relax_by": "share"},
    {"train.optimizer": "sgd"},
    {"train.schedule": "plateau"},
    {"model.name": "alexnet"},
    {"augment.crop_scale": 0.5},
    {"lms.weight": 1},
    {"gms.weight": 1},
    {"align.epochs": 5},
]


def default_preset(values: Mapping[str, Any]) -> str:
    """The toy preset would make a toy of a user's own images."""
    return "quick" if flatten(values).get("data.path") is None else "folder"


def _absolute(path: str) -> str:
    return path if "://" in path else str(Path(os.path.expanduser(path)).absolute())  # noqa: PTH111


def absolute_paths(values: Mapping[str, Any]) -> dict[str, Any]:
    """The settings with their paths in full, because Ray's workers have other working folders."""
    changes = {}
    if values.get("data.path") is not None:
        changes["data.path"] = _absolute(os.fspath(values["data.path"]))
    if values.get("model.weights", "random") not in ("pretrained", "random"):
        changes["model.weights"] = _absolute(os.fspath(values["model.weights"]))
    origin, _, name = str(values.get("projector.kind")).rpartition(":")
    if origin.endswith(".py"):
        changes["projector.kind"] = f"{_absolute(origin)}:{name}"
    return dict(values) | changes


def with_absolute_paths(config: Config) -> Config:
    values = config.flat()
    return config if (full := absolute_paths(values)) == values else Config.from_flat(full)


def with_validation(config: Config, given: Mapping[str, Any]) -> Config:
    """The config with validation images, unless it has some or the user has `given` a share of 0."""
    is_settled = config.data.validation or config.data.val_per_class or "data.validation" in given
    return config if is_settled else config.replace({"data.validation": VALIDATION_SHARE})


def resolve(preset: str | Preset, values: Mapping[str, Any]) -> Config:
    """Later sources win: the method's and backbone's defaults, the preset, `values`.

    A value that is not read is dropped.
    """
    chosen, values = load_preset(preset) if isinstance(preset, str) else preset, flatten(values)
    named = Config.from_flat(chosen.settings | values)
    method = method_class(named)
    given = chosen.values(method.family, named.method, named.data.path is not None) | values
    parts = with_absolute_paths(Config.from_flat(given))
    backbone = preprocessing(parts.model.name) if method.family == "vit" else {}
    defaults = method.defaults | backbone | projector_class(parts.projector.kind).defaults
    config = with_absolute_paths(Config.from_flat(defaults | given))
    return Config.from_flat(effective(config))


def reads(config: Config) -> set[str]:
    return method_class(config).reads(config)


def effective(config: Config) -> dict[str, Any]:
    """The settings that the run reads."""
    keys = reads(config)
    return {key: value for key, value in config.flat().items() if key in keys}


def require_read(keys: Iterable[str], configs: Sequence[Config]) -> None:
    """Refuse a key that none of the configs reads: it would look like a setting that makes no difference."""
    read: set[str] = set().union(*map(reads, configs))
    for key in keys:
        if key in read:
            continue
        config = configs[0]

        def is_read_with(changes: dict[str, Any], key: str = key, config: Config = config) -> bool:
            return key in reads(config.replace(changes))

        readers = [f"{k}={setting_text(v)}" for each in _SWITCHES if is_read_with(each) for k, v in each.items()]
        methods = [name for name in METHODS if is_read_with({"method": name})]
        if not readers and not methods:
            methods = [name for name in METHODS if any(is_read_with({"method": name, **each}) for each in _SWITCHES)]
        readers += [f"method={' or '.join(methods)}"] if methods else []
        raise InputError(
            f"{key} would have no effect: method={config.method} does not read it with these settings. "
            f"It is read with {'; or with '.join(readers)}."
        )


def single_config(preset: str, values: Mapping[str, Any], kept: Mapping[str, Any] | None = None) -> Config:
    """`kept` holds the defaults of a stored run, which come between the preset and `values`."""
    config = resolve(preset, {**(kept or {}), **flatten(values)})
    require_read(flatten(values), [config])
    return config


def check(config: Config) -> dict[str, str]:
    """Refuse, before any training, what cannot run. Returns digests of the data and weights."""
    channels = config.model.channels
    for key, value in (("model.mean", config.model.mean), ("model.std", config.model.std)):
        if channels == 2 or (isinstance(value, list) and len(value) != channels):
            raise InputError(f"model.channels must be 1 or 3, and {key} must have one value or one for each.")
    tasks = build_stream(config, torch.device("cpu"))
    if config.train.schedule == "plateau" and not all(task.val for task in tasks):
        raise InputError(
            "train.schedule=plateau needs validation images of every task. Set data.validation, such as 0.1."
        )
    if tasks[0].val is not None and not any(task.val for task in tasks):
        raise InputError("The data's validation split has no image of the chosen classes. Choose more classes.")
    inputs = input_digests(config)
    method_class(config).check_stream(config, tasks)
    stores = dict.fromkeys(part.store for task in tasks for part in (task.train, task.val, task.test) if part)
    require_readable((samples for store in stores for samples in store.parts), config.data.pixel_max)
    return inputs


def data_summary(config: Config) -> str:
    return stream_summary(config.data, build_stream(config, torch.device("cpu")))


def input_digests(config: Config) -> dict[str, str]:
    """Of the files that a run reads, as this machine sees them."""
    inputs = {"data": data_fingerprint(config.data), "weights": method_class(config).check(config)}
    origin = config.projector.kind.rpartition(":")[0]
    return inputs | ({"projector": short_hash(Path(origin).read_bytes().hex())} if origin.endswith(".py") else {})


def training_identity(config: Config, inputs: Mapping[str, str]) -> dict[str, Any]:
    """All that decides the checkpoints. Files count by their content, wherever they lie."""
    identity = {
        key: value for key, value in without_added(effective(config)).items() if key not in HEAD_KEYS | LOCATING
    }
    return identity | {f"content of the {name}": digest for name, digest in inputs.items()}


def head_identity(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key in HEAD_KEYS}


def require_same(stored: Mapping[str, Any], wanted: Mapping[str, Any], place: object) -> None:
    """Refuse to continue other work. A setting newer than the folder counts as the value that it acted on."""
    defaults = Config().flat() | ADDED
    differences = [
        f"  {key}: was {before!r}, now {after!r}"
        for key in sorted(stored.keys() | wanted.keys())
        if (before := stored.get(key, defaults.get(key))) != (after := wanted.get(key, defaults.get(key)))
    ]
    if differences:
        lines = [f"{place} was made with other settings:", *differences, "Restore them, or choose a new --output."]
        raise InputError("\n".join(lines))


def require_alike(config: Config, earlier: Mapping[str, Any], workers: int, is_on_gpu: bool) -> None:
    """Refuse to add to results that came about under other conditions. `earlier` is a result's `environment`."""
    conditions = method_class(config).conditions
    before, now = (
        conditions(config, earlier["workers"], earlier["device"] != "cpu"),
        conditions(config, workers, is_on_gpu),
    )
    for name in before:
        if before[name] != now[name]:
            raise InputError(
                f"The results so far have {name} {before[name]}, and the next would have {now[name]}, which gives "
                f"{config.model.name} other results. Continue with {name} {before[name]}, or choose a new --output."
            )
