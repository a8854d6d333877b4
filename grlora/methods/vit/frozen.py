"""A head on the unchanged backbone: what a method must beat to have learnt anything."""

from collections.abc import Iterable, Sequence
from typing import ClassVar

import torch
from torch import Tensor

from grlora.backbones.low_rank import Update
from grlora.backbones.vit import Weights
from grlora.config import Config
from grlora.config.core import Train
from grlora.data.images import Images, PixelStore
from grlora.data.stream import Task, TaskInfo
from grlora.heads.routing import Candidates
from grlora.methods.base import FittedHead, Learned, Outcome, Prediction
from grlora.methods.vit.base import VitMethod
from grlora.runtime.machine import now

AUGMENTATION = {f"augment.{name}" for name in ("crop_scale", "crop_ratio", "flip", "rand_operations", "rand_magnitude")}


class Frozen(VitMethod):
    """By default an image takes the class whose mean feature is nearest by cosine."""

    defaults: ClassVar = {"head.kind": "prototypes"}
    ignores: ClassVar = AUGMENTATION | Train.declared().keys() - {"train.precision"}
    is_fixed = True

    def __init__(self, config: Config, device: torch.device) -> None:
        super().__init__(config, device)
        self._features: dict[PixelStore, tuple[list[tuple[Tensor, Tensor]], float]] = {}  # With their seconds.

    def learned(self) -> dict[str, Learned]:
        return {}

    def loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        raise AssertionError("With nothing learned, the loop asks for no loss.")

    def end_task(self, task: Task) -> Outcome:
        record = self.class_record(task, self.weights)
        return Outcome(record | {"head": record["own_means"]}, {})

    @torch.no_grad()
    def evaluation_batches(self, images: Images) -> Iterable[tuple[Tensor, Tensor]]:
        """Features in the place of images, which are then no longer needed."""
        if not self.is_fixed:
            return super().evaluation_batches(images)
        if images.store in self._features:
            batches, seconds = self._features[images.store]
            self.reused_seconds += seconds
            return batches
        start = now(self.device)
        batches = [
            (self.infer(self.backbone.embed(inputs), self.weights, Update()), labels)
            for inputs, labels in super().evaluation_batches(images)
        ]
        self._features[images.store] = batches, now(self.device) - start
        images.store.release()
        return batches

    def evaluate(self, batch: Tensor, heads: Sequence[FittedHead], task: TaskInfo | None) -> list[Prediction]:
        if not self.is_fixed:
            return super().evaluate(batch, heads, task)
        return self._decided(Candidates(batch, torch.arange(len(batch), device=self.device)[:, None]), heads)

    def _features_under(self, task: Task, weights: Weights, modules: Sequence[Update]) -> list[Tensor]:
        if not self.is_fixed:
            return super()._features_under(task, weights, modules)
        return self._gathered(list(self.evaluation_batches(task.train)))

    def begin_task(self, task: Task) -> None:
        if hasattr(self, "task"):  # No later task needs the last one's training images.
            self._features.pop(self.task.train.store, None)
        super().begin_task(task)
