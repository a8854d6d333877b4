"""Refuse, before any training, what cannot run."""

import torch

from grlora.config import Config
from grlora.data.pictures import require_readable
from grlora.data.sources import looking_once
from grlora.data.stream import build_stream, data_fingerprint, stream_summary
from grlora.errors import InputError
from grlora.parts.loading import file_of, module_digest, source_digest
from grlora.plan.builtin import SLOTS
from grlora.runtime.versions import CODE_DIGEST


@looking_once()
def check(config: Config) -> dict[str, str]:
    """Read the data, and let each part refuse what it cannot do. Returns `input_digests`."""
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
    config.parts["method"].check_stream(config, tasks)
    stores = dict.fromkeys(part.store for task in tasks for part in (task.train, task.val, task.test) if part)
    require_readable((samples for store in stores for samples in store.parts), config.data.pixel_max)
    return inputs


@looking_once()
def data_summary(config: Config) -> str:
    return stream_summary(config.data, build_stream(config, torch.device("cpu")))


def input_digests(config: Config) -> dict[str, str]:
    """Return digests of the data, the weights, each plug-in and grlora's own code, as this machine sees them."""
    inputs = {"data": data_fingerprint(config.data), "weights": config.parts["method"].check(config)}
    return inputs | plugin_digests(config) | {"code": CODE_DIGEST}


def plugin_digests(config: Config) -> dict[str, str]:
    """A digest of each part that is a user's own, by what the part is called."""
    inputs, values = {}, config.flat()
    for key, part in config.parts.items():
        name, _, builtin = SLOTS[key]
        if file := file_of(values[key]):
            inputs[name] = source_digest(config.sources[file])
        elif values[key] not in builtin:
            inputs[name] = module_digest(part)
    return inputs
