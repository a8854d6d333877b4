"""Methods that keep a few old images: Experience Replay and A-GEM (Chaudhry et al., 2019)."""

from typing import ClassVar

import torch
from torch import Tensor

from grlora.backbones import Tensors
from grlora.config import Config, Count, Section, setting
from grlora.data.stream import Task, TaskInfo
from grlora.methods.base import BUFFER, Outcome
from grlora.methods.small_net.base import MixedTaskMethod


class Replay(MixedTaskMethod):
    """The buffer is a reservoir: a uniform sample of all the images of the earlier tasks.

    Each image draws a random key, and those with the smallest stay.
    """

    class Settings(Section):
        prefix = "replay"

        images: Count = setting(1000, "The old images that `er` and `a-gem` keep.")
        batch_size: Count = setting(10, "How many of them each step draws.", stage="second")

    def __init__(self, config: Config, device: torch.device) -> None:
        super().__init__(config, device)
        self.buffer: Tensors = {}

    def begin_task(self, task: Task) -> None:
        super().begin_task(task)
        self.mix([*self.tasks, task])
        self.draws = task.random(self.config.seed, "replay")
        if self.buffer:
            self.old_inputs = task.train.store.views.from_bytes(self.buffer["pixels"])

    def old_batch(self) -> tuple[Tensor, Tensor]:
        """The same on every worker."""
        count = len(self.old_inputs)
        drawn = self.draws.choice(count, min(count, self.config.of(Replay.Settings).batch_size), replace=False)
        chosen = torch.from_numpy(drawn).to(self.device, non_blocking=True)
        return self.old_inputs.index_select(0, chosen), self.buffer["labels"].index_select(0, chosen)

    def training_mixture(self, task: Task) -> Tensor:
        new = super().training_mixture(task)
        return torch.cat([new, self.old_inputs[: len(new)]]) if self.buffer else new

    def end_task(self, task: Task) -> Outcome:
        size, keys = (
            self.config.of(Replay.Settings).images,
            task.random(self.config.seed, "reservoir").random(len(task.train)),
        )
        candidates = keys.argsort()[:size]
        inputs, labels = next(task.train.batches([candidates]))
        pixels = task.train.store.views.to_bytes(inputs)
        pool = {"pixels": pixels, "labels": labels, "keys": torch.from_numpy(keys[candidates]).to(self.device)}
        pool |= {name: torch.cat([old, pool[name]]) for name, old in self.buffer.items()}
        kept = pool["keys"].argsort()[:size]
        return Outcome({BUFFER + name: each[kept] for name, each in pool.items()} | super().end_task(task).record, {})

    def absorb(self, task: TaskInfo, record: Tensors) -> None:
        super().absorb(task, record)
        self.buffer = {name.removeprefix(BUFFER): each for name, each in record.items() if name.startswith(BUFFER)}


class ExperienceReplay(Replay):
    """Each step learns from new images and old ones, which count for half of the loss each."""

    def loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        if not self.buffer:
            return self.plain_loss(inputs, labels)
        old_inputs, old_labels = self.old_batch()
        losses = self.losses(torch.cat([inputs, old_inputs]), torch.cat([labels, old_labels]))
        new, old = losses.split([len(labels), len(old_labels)])
        return (new.mean() + old.mean()) / 2


class AveragedGem(Replay):
    """A gradient that would raise the loss on old images loses its part along their gradient."""

    defaults: ClassVar = {"replay.batch_size": 256}

    def begin_task(self, task: Task) -> None:
        super().begin_task(task)
        self.tensors = [each.tensor for each in self.learned().values()]

    def adjust_gradients(self) -> None:
        if not self.buffer:
            return
        gradients = [tensor.grad for tensor in self.tensors if tensor.grad is not None]
        references = torch.autograd.grad(self.plain_loss(*self.old_batch()), self.tensors)
        new, old = (torch.cat([each.flatten() for each in parts]) for parts in (gradients, references))
        excess = new.dot(old).clamp(max=0) / old.dot(old).clamp(min=1e-30)
        for gradient, reference in zip(gradients, references, strict=True):
            gradient.addcmul_(reference, excess, value=-1)
