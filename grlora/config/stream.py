"""The settings that decide what an accuracy is measured on. Runs compare only if they agree in all of them."""

from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

from grlora.config.core import Data

# These decide the classes, the tasks, and the training, validation and test images.
STREAM_KEYS = tuple(f"data.{name}" for name in Data.model_fields if name != "pixel_max")
_DEFAULTS = {
    key: Data.model_fields[key.removeprefix("data.")].get_default(call_default_factory=True) for key in STREAM_KEYS
}
_TITLES = {
    "cifar100": "CIFAR-100",
    "imagenet-r": "ImageNet-R",
    "imagenet-a": "ImageNet-A",
    "cub200": "CUB-200",
    "mnist": "MNIST",
    "mini-imagenet": "MiniImageNet",
}


def stream_values(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The value of each of `STREAM_KEYS`, with its default where `settings` lack it."""
    return {key: settings.get(key, default) for key, default in _DEFAULTS.items()}


def data_set_name(settings: Mapping[str, Any]) -> str:
    """A benchmark's usual name, or the name of the user's own folder or file."""
    values = stream_values(settings)
    source, path = values["data.source"], values["data.path"]
    if path and source in ("digits", "folder"):
        return PurePosixPath(path).name or str(path)
    return str(_TITLES.get(source, source))
