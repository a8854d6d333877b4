"""Train one task."""

import math
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from grlora.config.core import Train
from grlora.data.stream import Task
from grlora.data.views import NOISE_COLUMNS
from grlora.errors import DivergedError
from grlora.loop.optimizer import ProjectedOptimizer
from grlora.loop.plateau import Plateau
from grlora.methods.base import Method
from grlora.runtime import distributed


class Progress(NamedTuple):
    """Where a run is: `done` tasks of `tasks`, with the current one counted by its epochs."""

    done: float
    tasks: int


class Fitted(NamedTuple):
    loss: float | None  # The mean over the last epoch.
    epochs: int
    trainable_parameters: int


UNTRAINED = Fitted(None, 0, 0)


class _Objective(nn.Module):
    """The method's loss as a module that holds only what is trained, for DDP to average its gradients."""

    def __init__(self, method: Method) -> None:
        super().__init__()
        self.loss = method.loss
        self.learned = nn.ParameterList(each.tensor for each in method.learned().values())

    def forward(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return self.loss(inputs, labels)


def objective(method: Method) -> Callable[[Tensor, Tensor], Tensor]:
    if distributed.workers() == 1:
        return method.loss
    return DistributedDataParallel(_Objective(method), init_sync=False)


def epoch_batches(method: Method, task: Task, epoch: int) -> Iterator[tuple[Tensor, Tensor, float]]:
    """This worker's part of each global batch, with the weight of its mean loss.

    Under that weight every image counts alike, in DDP's average over workers and in an epoch's short last batch.
    """
    config, count = method.config, len(task.train)
    rank, workers = distributed.rank(), distributed.workers()
    random = task.random(config.seed, "epoch", epoch)
    order = random.permutation(count)
    batches = [order[start : start + config.train.batch_size] for start in range(0, count, config.train.batch_size)]
    noise = None
    if task.train.store.views.is_random:
        noise = torch.from_numpy(random.random((count, NOISE_COLUMNS), np.float32)).to(method.device, non_blocking=True)
    # A worker with no image must still take part in the reduction, so it runs one at no weight.
    parts = [batch[rank::workers] if rank < len(batch) else batch[:1] for batch in batches]
    for batch, (inputs, labels) in zip(batches, task.train.batches(parts, noise, method.prepare), strict=True):
        full = len(batches[0] if config.train.last_batch == "weighted" else batch)
        yield inputs, labels, len(range(rank, len(batch), workers)) * workers / full


def rate_factor(settings: Train, step: int, steps: int) -> float:
    """The share of the learning rate at `step`, counted from 0, of a task's `steps`."""
    rising = min(round(settings.warmup * steps), steps - 1)
    if step < rising:
        return (step + 1) / (rising + 1)
    return (1 + math.cos(math.pi * (step - rising) / (steps - rising))) / 2 if settings.schedule == "cosine" else 1.0


def fit(method: Method, task: Task, tasks: int) -> Generator[Progress, None, Fitted]:
    settings = method.config.train
    if not method.learned():
        return UNTRAINED
    optimizer, loss_of = ProjectedOptimizer(method.learned(), settings), objective(method)
    plateau = Plateau(method, task.val) if settings.schedule == "plateau" and task.val else None
    per_epoch = math.ceil(len(task.train) / settings.batch_size)
    steps = per_epoch * settings.epochs
    pauses = range(per_epoch, steps, per_epoch) or range(steps // 2, steps // 2 + 1)
    for epoch in range(settings.epochs):
        total, weights = torch.zeros((), device=method.device), 0.0
        for step, (inputs, labels, weight) in enumerate(epoch_batches(method, task, epoch), epoch * per_epoch):
            if step in pauses and method.between_epochs(task, epoch):
                del loss_of  # DDP's hooks on the tensors go only with it.
                optimizer, loss_of = (ProjectedOptimizer(method.learned(), settings, optimizer), objective(method))
            loss = loss_of(inputs, labels)
            loss = loss if weight == 1 else loss * weight
            loss.backward()
            method.adjust_gradients()
            optimizer.step(rate_factor(settings, step, steps) * (plateau.lr_factor if plateau else 1))
            total += loss.detach()
            weights += weight
        mean_loss = float(distributed.total(total)) / sum(distributed.gather(weights))
        if not math.isfinite(mean_loss):
            raise DivergedError(f"Training diverged in task {task.index + 1}, epoch {epoch + 1}. Lower train.lr.")
        yield Progress(task.index + (epoch + 1) / (settings.epochs + 1), tasks)
        if plateau and plateau.should_stop():
            break
    if plateau:
        plateau.restore_best()
    return Fitted(mean_loss, epoch + 1, sum(tensor.numel() for tensor in optimizer.tensors))
