"""Hyperparameter and scaling studies in continual learning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from grlora.errors import InputError
from grlora.runtime.versions import VERSION

if TYPE_CHECKING:
    from grlora.api import open_study, run_study, train
    from grlora.cluster.train_func import train_func
    from grlora.cluster.trainable import trainable
    from grlora.comparison import compare
    from grlora.saved.model import load

__all__ = ["InputError", "compare", "load", "open_study", "run_study", "train", "train_func", "trainable"]
__version__ = VERSION

# Imported on first use, so that `grlora --help` needs no torch and `load` needs no Ray.
_HOMES = {
    "compare": "grlora.comparison",
    "load": "grlora.saved.model",
    "train_func": "grlora.cluster.train_func",
    "trainable": "grlora.cluster.trainable",
}
_HOMES |= dict.fromkeys(["train", "run_study", "open_study"], "grlora.api")


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'grlora' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
