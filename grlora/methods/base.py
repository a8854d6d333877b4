"""What the task loop asks of a method."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from grlora.backbones import Tensors
from grlora.config import Config, keys_of
from grlora.data.stream import Task, TaskInfo, data_keys

BUFFER = "buffer."  # A record's tensors under this name hold training images.


class Learned(NamedTuple):
    """A tensor for the optimiser."""

    tensor: Tensor  # An nn.Parameter.
    lr: float
    penalty: float = 0.0  # Adds penalty · ‖tensor‖² to the loss.
    project: Callable[[Tensor], Tensor] | None = None  # Applied to the optimiser's update.


class Head(NamedTuple):
    """One set of head settings, and what `fit_head` made for them."""

    config: Config
    tensors: Tensors


class Prediction(NamedTuple):
    labels: Tensor  # Places among all the stream's classes.
    confidences: Tensor
    passes: int  # Of the backbone, over the whole batch.
    modules: Tensor | None = None  # The task whose module was chosen.


class Outcome(NamedTuple):
    record: Tensors  # All that the task adds to the model; it becomes the checkpoint.
    layers: dict[str, list[float]]  # Figures to report, one value for each layer.


class Method(ABC):
    """A task runs `begin_task`, `loss` at each step, `end_task` and `absorb`.

    Only `absorb` makes lasting changes. Resuming and loading replay it over the saved records,
    so they reach exactly the state that training did.
    """

    family: ClassVar[str]  # Presets can hold values for a whole family.
    defaults: ClassVar[dict[str, Any]] = {}
    needs_task: ClassVar[bool] = False  # Whether it is evaluated task by task, with the task given.
    is_sequential: ClassVar[bool] = True  # Whether it learns each task as it arrives.
    keeps_images: ClassVar[bool] = False  # Whether it trains on earlier tasks' images.
    # The names, by their start, that each record replaces. A saved model keeps only the last task's.
    replaced: ClassVar[tuple[str, ...]] = ()

    def __init__(self, config: Config, device: torch.device) -> None:
        self.config, self.device = config, device
        self.tasks: list[TaskInfo] = []  # Those that have been absorbed.

    @classmethod
    def reads(cls, config: Config) -> set[str]:
        """The settings that can change a run with this config."""
        keys = {"method", "seed"} | data_keys(config.data) | keys_of("model", "augment", "eval", "train")
        if not cls.is_sequential:
            keys.remove("eval.every")
        if config.train.optimizer != "sgd":
            keys.remove("train.momentum")
        if config.train.schedule != "plateau":
            keys -= {"train.patience", "train.lr_divisor", "train.min_lr"}
        if config.augment.crop_scale == 1:
            keys.remove("augment.crop_ratio")
        return keys

    @classmethod
    @abstractmethod
    def check(cls, config: Config) -> str:
        """Refuse what cannot run, without building the model. Returns a digest of the starting weights."""

    @classmethod  # noqa: B027
    def check_stream(cls, config: Config, tasks: Sequence[TaskInfo]) -> None:
        """Refuse tasks that the method would learn wrongly, or that are past its limits."""

    @classmethod
    def conditions(cls, config: Config, workers: int, is_on_gpu: bool) -> dict[str, Any]:
        """What changes the results by more than rounding without being a setting."""
        return {}

    @classmethod
    def is_evaluated(cls, config: Config, done: int, tasks: int) -> bool:
        return done == tasks or (cls.is_sequential and config.eval.every > 0 and done % config.eval.every == 0)

    def lesson(self, task: Task, stream: Sequence[Task]) -> Task | None:
        """What is learnt at this point of the stream. With None, the task's record is empty."""
        return task

    @abstractmethod
    def begin_task(self, task: Task) -> None: ...

    @abstractmethod
    def learned(self) -> dict[str, Learned]:
        """What this task trains. With nothing, the task skips to `end_task`."""

    def prepare(self, inputs: Tensor) -> Tensor:
        """Work on each training image that no update affects, done for many batches at once."""
        return inputs

    @abstractmethod
    def loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        """The mean over a batch of prepared inputs."""

    def adjust_gradients(self) -> None:  # noqa: B027
        """Called before each update, when the gradients are those of the whole batch."""

    def validation_loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return self.loss(inputs, labels)

    def between_epochs(self, task: Task, epoch: int) -> bool:
        """Called at least once before training ends. Returns whether `learned` has changed."""
        return False

    @abstractmethod
    def end_task(self, task: Task) -> Outcome: ...

    @abstractmethod
    def absorb(self, task: TaskInfo, record: Tensors) -> None: ...

    def fit_head(self, config: Config) -> Tensors:
        """The head stage, for settings that differ from the method's in HEAD_KEYS at most."""
        return {}

    @abstractmethod
    def predict(self, inputs: Tensor, heads: Sequence[Head], task: TaskInfo | None) -> list[Prediction]:
        """One prediction for each head; they all route alike. `task` is given only if `needs_task`."""

    def needs_company(self, task: TaskInfo | None) -> bool:
        """Whether `predict` takes statistics from its batch."""
        return False

    @abstractmethod
    def macs(self, image: Tensor) -> tuple[int, int]:
        """Multiply-accumulates of the unchanged network, and of one pass as it is run here."""
