"""A head on the unchanged backbone: what a method must beat to have learnt anything."""

from typing import ClassVar

from torch import Tensor

from grlora.config.core import Train
from grlora.data.stream import Task
from grlora.methods.base import Learned, Outcome
from grlora.methods.vit.base import VitMethod

AUGMENTATION = {f"augment.{name}" for name in ("crop_scale", "crop_ratio", "flip", "rand_operations", "rand_magnitude")}


class Frozen(VitMethod):
    """By default an image takes the class whose mean feature is nearest by cosine."""

    defaults: ClassVar = {"head.kind": "prototypes"}
    ignores: ClassVar = AUGMENTATION | Train.declared().keys() - {"train.precision"}

    def learned(self) -> dict[str, Learned]:
        return {}

    def loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        raise AssertionError("With nothing learned, the loop asks for no loss.")

    def end_task(self, task: Task) -> Outcome:
        record = self.class_record(task, self.weights)
        return Outcome(record | {"head": record["own_means"]}, {})
