"""Class prototypes on the unchanged backbone: what a method must beat to have learnt anything."""

from torch import Tensor

from grlora.backbones import Tensors
from grlora.config import Config, keys_of
from grlora.data.stream import Task
from grlora.methods.base import Learned, Outcome
from grlora.methods.vit import VitMethod

TRAINING_KEYS = keys_of("train", "align") - {"train.precision"} | {
    "augment.crop_scale",
    "augment.crop_ratio",
    "augment.flip",
}


class Frozen(VitMethod):
    """An image takes the class whose mean feature is nearest by cosine."""

    @classmethod
    def reads(cls, config: Config) -> set[str]:
        return super().reads(config) - TRAINING_KEYS

    def learned(self) -> dict[str, Learned]:
        return {}

    def loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        raise AssertionError("With nothing learned, the loop asks for no loss.")

    def end_task(self, task: Task) -> Outcome:
        return Outcome({"head": self.class_record(task, self.weights, None)["own_means"]}, {})

    def fit_head(self, config: Config) -> Tensors:
        return {"head": self.head}
