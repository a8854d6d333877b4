"""Predict the images of a split, sharded over the workers, and count the correct answers."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from grlora.data.stream import Task, same_classes
from grlora.loop.metrics import Counts
from grlora.methods.base import FittedHead, Method
from grlora.runtime import distributed


class Answers(NamedTuple):
    """One head's answers for a split of several tasks. Each array has an entry for each image, task after task."""

    images: list[int]  # For each task.
    labels: np.ndarray  # Places among all the stream's classes, as are the predicted ones.
    predicted: np.ndarray
    is_correct: np.ndarray
    confidences: np.ndarray
    modules: np.ndarray  # The task whose module was chosen, or -1.
    passes: int

    @property
    def tasks(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.images)), self.images)

    def counts(self) -> Counts:
        correct, routed = (
            np.bincount(self.tasks[chosen], minlength=len(self.images)).tolist()
            for chosen in (self.is_correct, self.modules == self.tasks)
        )
        is_routed = (self.modules >= 0).any()
        return {
            "images": self.images,
            "correct": correct,
            "passes": self.passes,
            "routed": routed if is_routed else None,
        }


def _batches(method: Method, tasks: Sequence[Task], split: str) -> Iterator[tuple[Tensor, np.ndarray, Task | None]]:
    """This worker's batches, each with its images' places in the whole split, and its task if the method needs it."""
    size, start = method.config.eval.batch_size, 0
    for task in tasks:
        images = getattr(task, split)
        for (batch, _), places in zip(method.evaluation_batches(images), images.own_part(size), strict=True):
            yield batch, start + places, task if method.needs_task else None
        start += len(images)


def evaluate(method: Method, heads: Sequence[FittedHead], tasks: Sequence[Task], split: str) -> list[Answers]:
    """Each head's answers on `split` (test or val) of the tasks. The heads share their features."""
    parts = [getattr(task, split) for task in tasks]
    labels = torch.cat([part.labels for part in parts])
    # Each worker fills its own images' columns, and the sum over workers has them all.
    found = torch.zeros(len(heads), 3, len(labels), device=method.device)
    passes = np.zeros(len(heads), np.int64)
    for batch, places, task in _batches(method, tasks, split):
        columns = torch.from_numpy(places).to(method.device, non_blocking=True)
        for head, (predicted, confidences, count, modules) in enumerate(method.evaluate(batch, heads, task)):
            chosen = torch.full_like(predicted, -1) if modules is None else modules
            found[head, :, columns] = torch.stack([each.detach().float() for each in (predicted, chosen, confidences)])
            passes[head] += count
    truth, answers = labels.cpu().numpy(), []
    same = np.array(same_classes(method.tasks)) if method.config.data.stream == "domains" else None
    everyones = np.sum(distributed.gather(passes), axis=0).tolist()
    for rows, count in zip(distributed.total(found).cpu().numpy(), everyones, strict=True):
        predicted, modules = rows[:2].astype(np.int64)
        is_correct = predicted == truth if same is None else same[predicted] == same[truth]
        answers.append(Answers(list(map(len, parts)), truth, predicted, is_correct, rows[2], modules, count))
    return answers


def accuracies(method: Method, head: FittedHead, tasks: Sequence[Task]) -> list[float]:
    """On each task's test images."""
    counts = evaluate(method, [head], tasks, "test")[0].counts()
    return [100 * correct / images for correct, images in zip(counts["correct"], counts["images"], strict=True)]
