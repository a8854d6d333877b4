"""Continual-learning metrics, in percent. One that needs a skipped evaluation is None."""

from collections.abc import Sequence
from typing import Any

import numpy as np

Counts = dict[str, Any]  # Of one split after one task: per-task lists `images`, `correct` and `routed`.


def _mean(values: np.ndarray) -> float | None:
    return float(values.mean()) if values.size and not np.isnan(values).any() else None


def summarise(history: Sequence[Counts | None]) -> dict[str, Any]:
    """The accuracy matrix, the curves over tasks and the metrics, from the counts after each task."""
    tasks = len(history)
    matrix = np.full((tasks, tasks), np.nan)
    mean, weighted, routed = (np.full(tasks, np.nan) for _ in range(3))
    for task, counts in enumerate(history):
        if counts is not None and any(counts["images"]):
            images, correct = np.array(counts["images"]), np.array(counts["correct"])
            # A published validation split may have no image of a task, which then stays out of the mean.
            matrix[task, : task + 1] = 100 * correct / np.where(images > 0, images, np.nan)
            mean[task], weighted[task] = np.nanmean(matrix[task, : task + 1]), 100 * correct.sum() / images.sum()
            if counts["routed"] is not None:
                routed[task] = 100 * sum(counts["routed"]) / images.sum()
    old = range(tasks - 1)
    return {
        "accuracy_matrix": [_listed(matrix[task, : task + 1]) for task in range(tasks)],
        "curves": {"accuracy": _listed(mean), "module_accuracy": _listed(routed)},
        "metrics": {
            "last": _mean(mean[-1:]),
            "average": _mean(mean),
            "last_weighted": _mean(weighted[-1:]),
            "average_weighted": _mean(weighted),
            "bwt": _mean((matrix[-1] - matrix.diagonal())[:-1]),
            "forgetting": _mean(np.array([matrix[task:-1, task].max() - matrix[-1, task] for task in old])),
            "omega_new": _mean(matrix.diagonal()[1:]),
            "module_accuracy": _mean(routed[-1:]),
        },
    }


def forward_transfer(before: Sequence[float | None], untrained: Sequence[float | None]) -> float | None:
    """FWT: how much better than an untrained net each task after the first does just before it is learnt."""
    return _mean((np.array(before, float) - np.array(untrained[: len(before)], float))[1:])


def _listed(values: np.ndarray) -> list[float | None]:
    return [None if np.isnan(value) else float(value) for value in values]
