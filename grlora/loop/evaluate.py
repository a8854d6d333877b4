"""Count correct predictions, sharded over the workers."""

from collections.abc import Sequence

import torch

from grlora.data.stream import Task, same_classes
from grlora.loop.metrics import Counts
from grlora.methods.base import FittedHead, Method
from grlora.runtime import distributed


def evaluate(method: Method, heads: Sequence[FittedHead], tasks: Sequence[Task], split: str) -> list[Counts]:
    """Each head's counts on `split` (test or val) of each task. The heads share their features."""
    counts = torch.zeros(len(heads), 4, len(tasks), dtype=torch.int64, device=method.device)
    is_by_name = method.config.data.stream == "domains"
    same = torch.tensor(same_classes(method.tasks), device=method.device) if is_by_name else None
    for column, task in enumerate(tasks):
        for inputs, labels in getattr(task, split).shard(method.config.eval.batch_size):
            predictions = method.predict(inputs, heads, task if method.needs_task else None)
            for (correct, passes, routed, routable), prediction in zip(counts[:, :, column], predictions, strict=True):
                correct += (
                    prediction.labels == labels if same is None else same[prediction.labels] == same[labels]
                ).sum()
                passes += prediction.passes
                if prediction.modules is not None:
                    routed += (prediction.modules == task.index).sum()
                    routable += len(labels)
    images = [len(getattr(task, split)) for task in tasks]
    return [
        {"images": images, "correct": correct, "passes": sum(passes), "routed": routed if any(routable) else None}
        for correct, passes, routed, routable in distributed.total(counts).tolist()
    ]


def accuracies(method: Method, head: FittedHead, tasks: Sequence[Task]) -> list[float]:
    """On each task's test images."""
    (counts,) = evaluate(method, [head], tasks, "test")
    return [100 * correct / images for correct, images in zip(counts["correct"], counts["images"], strict=True)]
