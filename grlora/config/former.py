"""Defaults that have changed. What an earlier format stored continues with the ones that it began with."""

from collections.abc import Mapping
from typing import Any

# Settings that format 1 lacks, with the values that give its behaviour.
ADDED: dict[str, Any] = {"train.last_batch": "full", "eval.batch_norm": "batch", "data.pixel_max": None}
ADDED |= {"train.weight_decay": 0.0, "train.warmup": 0.0, "augment.rand_operations": 0, "head.votes": None}
ADDED |= {"data.stop_after": None}
# Settings that it holds, and whose default may now be another.
CHANGED = ("model.mean", "model.std", "augment.test_crop")


def quick_defaults(stored: Mapping[str, Any]) -> dict[str, Any]:
    """What to lay over today's `quick` to continue a run of format 2, given its settings."""
    return {"model.image_size": stored["model.image_size"]} if stored["data.source"] == "digits" else {}


def former_defaults(stored: Mapping[str, Any]) -> dict[str, Any]:
    """What to lay over today's preset to continue a run of format 1, given its settings."""
    changed = (
        (*CHANGED, "data.train_per_class", "data.test_per_class") if stored["data.source"] == "digits" else CHANGED
    )
    return ADDED | {key: stored[key] for key in changed} | quick_defaults(stored)


def without_added(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings as format 1 would hold them, so that its runs keep their ids."""
    acted_on = ADDED | {"head.kind": "prototypes" if settings.get("method") == "frozen" else "cosine"}
    return {key: value for key, value in settings.items() if key not in acted_on or value != acted_on[key]}


def former_head_keys(settings: Mapping[str, Any]) -> list[str]:
    """Those of a run of format 1, which does not list them."""
    return [key for key in settings if key.startswith(("gms.", "align.", "routing.", "eval.every"))]
