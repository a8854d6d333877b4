"""What the task loop asks of a method."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from grlora.adapters.learned import Learned
from grlora.backbones import Tensors
from grlora.config import Config
from grlora.data.images import Images
from grlora.data.stream import Task, TaskInfo
from grlora.parts import Part

BUFFER = "buffer."  # A record's tensors under this prefix hold training images, and stay out of a saved model.


class FittedHead(NamedTuple):
    """One set of head settings, and the tensors that were fitted for them."""

    config: Config
    tensors: Tensors


class Prediction(NamedTuple):
    labels: Tensor  # (images,): places among all the stream's classes.
    confidences: Tensor  # (images,)
    passes: int  # Of the backbone, over the whole batch.
    modules: Tensor | None = None  # (images,): the task whose module was chosen.


class Outcome(NamedTuple):
    record: Tensors  # All that the task adds to the model; it becomes the checkpoint.
    layers: dict[str, list[float]]  # Figures to report, one value for each layer.


class Method(Part, ABC):
    """For each task the loop calls `begin_task`, `learned`, `loss` at each step, `end_task`, `remember` and `absorb`.

    Only `absorb` may make lasting changes. Resuming and loading replay it over the saved records, and so reach
    exactly the state that training did. Under DDP every worker makes every call, with its own part of each batch.
    Draw random numbers from `task.random`, so that neither resuming nor the number of workers changes them.

    Attributes:
        family: `vit` or `small-net`. Presets can hold values for a whole family.
        needs_task: Whether it is evaluated task by task, with the task given.
        is_sequential: Whether it learns each task as it arrives.
        keeps_images: Whether it trains on earlier tasks' images. Every table then says so.
        replaced: Key prefixes whose tensors each task overwrites. A saved model keeps only the last task's.
        tasks: Those that have been absorbed.

    Two more attributes are promises that save time. A user's subclass could break them unawares, so it does not
    inherit them, and has to make its own.

    Attributes:
        shares_first_task: The first task's record depends on none of the `later_keys`.
        is_fixed: No task changes an image's features, so they are computed once.
    """

    family: ClassVar[str]
    needs_task: ClassVar[bool] = False
    is_sequential: ClassVar[bool] = True
    keeps_images: ClassVar[bool] = False
    replaced: ClassVar[tuple[str, ...]] = ()
    shares_first_task: ClassVar[bool] = True
    is_fixed: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if not cls.__module__.startswith("grlora.methods."):
            for promise in ("shares_first_task", "is_fixed"):
                setattr(cls, promise, vars(cls).get(promise, False))

    def __init__(self, config: Config, device: torch.device) -> None:
        self.config, self.device = config, device
        self.tasks: list[TaskInfo] = []
        self.reused_seconds = 0.0  # What it took to compute the features that evaluations have since reused.

    @classmethod
    @abstractmethod
    def check(cls, config: Config) -> str:
        """Called before any training. Raise `InputError` for what cannot run, without building the model.

        Returns:
            A digest of the starting weights.
        """

    @classmethod
    def check_stream(cls, config: Config, tasks: Sequence[TaskInfo]) -> None:
        """Called before any training. Raise `InputError` for tasks that would be learnt wrongly, or are too many."""

    @classmethod
    def conditions(cls, config: Config, workers: int, is_on_gpu: bool) -> dict[str, Any]:
        """Return what changes the results by more than rounding without being a setting. A resumed run must match."""
        return {}

    @classmethod
    def later_keys(cls, config: Config) -> set[str]:
        """Return the settings that have no effect until the first task's `end_task` has returned."""
        return {key for key in config.reads if config.offered[key].stage != "first"}

    @classmethod
    def unneeded(cls, config: Config) -> tuple[str, ...]:
        """Return the key prefixes of the records' tensors that a saved model with this head can do without."""
        return ()

    @classmethod
    def is_evaluated(cls, config: Config, done: int, tasks: int) -> bool:
        """Return whether the run is evaluated once `done` of its `tasks` have been learnt."""
        return done == tasks or (cls.is_sequential and config.eval.every > 0 and done % config.eval.every == 0)

    def training_task(self, task: Task, stream: Sequence[Task]) -> Task | None:
        """Called as `task` arrives. Returns what to train on now; with None, the task's record is empty."""
        return task

    @abstractmethod
    def begin_task(self, task: Task) -> None:
        """Called before a task's training, to make the tensors that it trains. `task.train` holds its images."""

    @abstractmethod
    def learned(self) -> dict[str, Learned]:
        """Return the tensors that this task trains, by name. With none, the task skips to `end_task`."""

    def prepare(self, inputs: Tensor) -> Tensor:
        """Called on many batches at once, for work on each training image that no update affects.

        It takes (images, channels, size, size), and `loss` gets its result, which has a row for each image.
        """
        return inputs

    @abstractmethod
    def loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        """Called at each step.

        Args:
            inputs: (images, channels, size, size), augmented and normalised.
            labels: (images,), each one's place among all the stream's classes. The task's begin at `task.first`.

        Returns:
            The mean over the images. It must depend on every tensor in `learned`.
        """

    def adjust_gradients(self) -> None:
        """Called before each update, when each learned tensor's `grad` is that of the whole batch."""

    def validation_loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        """Called after each epoch under `train.schedule=plateau`, with the arguments of `loss` unaugmented."""
        return self.loss(inputs, labels)

    def between_epochs(self, task: Task, epoch: int) -> bool:
        """Called after each epoch but the last, or half-way through the only one.

        Returns:
            Whether `learned` now gives other tensors.
        """
        return False

    @abstractmethod
    def end_task(self, task: Task) -> Outcome:
        """Called after a task's training. Returns all that the task adds to the model, and changes nothing."""

    def remember(self, task: Task, record: Tensors) -> Tensors:
        """Called after `end_task` with its record, for further entries that need the task's images but no training.

        These may depend on `later_keys`. A run that takes its first task from another calls this, but not `begin_task`.
        """
        return {}

    @abstractmethod
    def absorb(self, task: TaskInfo, record: Tensors) -> None:
        """Called with each task's record, after training it or reading it back. It has no images."""

    def observes(self, config: Config) -> bool:
        """Return whether the head of `config` needs each task's `observation`."""
        return False

    def observation(self, task: Task) -> Tensors:
        """Called after `absorb` if any head observes. The result is stored, and serves them all."""
        raise NotImplementedError

    def observe(self, config: Config, state: Tensors, observation: Tensors) -> Tensors:
        """Called with each task's observation in turn. Returns the new state of the head of `config`."""
        raise NotImplementedError

    def fit_head(self, config: Config, state: Tensors | None = None) -> Tensors:
        """Called before each evaluation, for each set of head settings. Returns the tensors that `predict` needs."""
        return {}

    @abstractmethod
    def predict(self, inputs: Tensor, heads: Sequence[FittedHead], task: TaskInfo | None) -> list[Prediction]:
        """Called for each batch of an evaluation or of a saved model's images.

        Args:
            inputs: (images, channels, size, size). An image's answer must not depend on the others.
            heads: They all have the same router, so they can share their passes.
            task: The images' task, if the method `needs_task`.

        Returns:
            A prediction for each head.
        """

    def evaluation_batches(self, images: Images) -> Iterable[tuple[Tensor, Tensor]]:
        """Called for each split of each task in an evaluation. Returns this worker's batches, with their labels."""
        return images.shard(self.config.eval.batch_size)

    def evaluate(self, batch: Tensor, heads: Sequence[FittedHead], task: TaskInfo | None) -> list[Prediction]:
        """`predict` for what `evaluation_batches` gave."""
        return self.predict(batch, heads, task)

    def needs_company(self, task: TaskInfo | None) -> bool:
        """Return whether `predict` takes statistics from its batch, as only an evaluation may."""
        return False

    @abstractmethod
    def macs(self, image: Tensor) -> tuple[int, int]:
        """Return the multiply-accumulates on one input of the unchanged network, and of a pass as it is run here."""
