"""What a head and a router are. Their settings have the stage `head`, so all of them share one training."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from grlora.backbones import Tensors
from grlora.config import Config
from grlora.heads.statistics import ClassStatistics
from grlora.parts import Part

COSINE_SCALE = 20.0


def cosine_logits(features: Tensor, head: Tensor) -> Tensor:
    return F.linear(F.normalize(features, dim=-1), COSINE_SCALE * F.normalize(head, dim=-1))


class Memory(NamedTuple):
    """What a head is fitted to. It holds no image."""

    statistics: ClassStatistics  # Each class's mean and covariance.
    trained_rows: Tensor  # (classes, width): the cosine head as training left it.
    state: Tensors  # What the head's own `observe` has gathered.
    has_modules: bool  # Whether each task has a module of its own.
    seed: int  # For whatever the head draws. It differs from task to task.


class Head(Part, ABC):
    """Turns features into class scores. It keeps no state: tensors come back as arguments, also after a resume.

    Attributes:
        needs_covariances: Whether `fit` uses the classes' covariances. If nothing does, a saved model omits them.
    """

    needs_covariances: ClassVar[bool] = True

    def __init__(self, config: Config) -> None:
        self.config = config

    @classmethod
    def check(cls, config: Config, classes: int, width: int) -> None:
        """Called before any training. Raise `InputError` for settings that cannot work with so many classes."""

    def observe(self, state: Tensors, features: Tensor, labels: Tensor) -> Tensors:
        """Called once for each task, in order, if a head defines it. That costs a pass over the task's images.

        Args:
            state: What this returned for the task before, or an empty dict.
            features: (images, width), of the task's training images under its own module, without augmentation.
            labels: (images,), each one's place among all the classes so far.

        Returns:
            The new state. A saved model holds it, so that `grlora learn` can go on from it.
        """
        return state

    @abstractmethod
    def fit(self, memory: Memory) -> Tensors:
        """Called before each evaluation, on the first worker. Returns the tensors that `logits` needs."""

    @abstractmethod
    def logits(self, features: Tensor, fitted: Tensors) -> Tensor:
        """Called for each batch, with (images, width) features, and the state updated by what `fit` returned.

        Returns:
            (images, classes) scores. Their softmax is the confidence, and its entropy chooses among modules.
        """

    def vote_weight(self, suggested: float) -> float:
        """How much the discriminant's scores count beside `logits` for the label. The router has `suggested` one."""
        return 0.0


class Router(Part, ABC):
    """Chooses which tasks' modules to try for an image. Of those, the one with the least entropy gives its label.

    Attributes:
        needs_covariances: As for a head.
        votes: The weight that it suggests for the discriminant's scores.
    """

    needs_covariances: ClassVar[bool] = True
    votes: ClassVar[float] = 0.0

    def __init__(self, config: Config) -> None:
        self.config = config

    @abstractmethod
    def choose(self, features: Tensor, statistics: ClassStatistics) -> Tensor:
        """Called for each batch, once there are two tasks.

        Args:
            features: (images, width), under the shared weight.
            statistics: Its `shared_means` are the classes' means under the shared weight.

        Returns:
            (images, tasks) truth values, with at least one in each row. Each costs a pass.
        """
