"""Hyperparameter and scaling studies in continual learning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from grlora.versions import VERSION

if TYPE_CHECKING:
    from grlora.model import load
    from grlora.trainer import train_func

__all__ = ["load", "train_func"]
__version__ = VERSION

# Imported on first use, so that `grlora --help` needs no torch and `load` needs no Ray.
_HOMES = {"load": "grlora.model", "train_func": "grlora.trainer"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'grlora' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
