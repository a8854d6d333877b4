"""What a projector is: the rule that divides a LoRA update between the shared weight and a task's module."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from grlora.backbones import Tensors
from grlora.config import Config, Section, Share, setting
from grlora.errors import InputError
from grlora.parts import Part


@dataclass(frozen=True)
class Layers:
    """A projector's view of one adapted site in every layer, on the current task's images."""

    task: int  # Counted from 0.
    # (layers, width, width): the uncentred covariance of each layer's input, under the shared weight W.
    covariances: Callable[[], Tensor]
    # The same under 2·W0 − W, where W0 is the pre-trained weight.
    subtracted_covariances: Callable[[], Tensor]


@dataclass(frozen=True)
class Sharing:
    """The shared branch BA takes these projections of the optimiser's updates; the module takes the rest."""

    inputs: Tensor  # (layers, width, width): multiplies A's update on the right.
    outputs: Tensor | None = None  # Multiplies B's update on the left. With None, all of it is shared.
    splits_start: bool = False  # Whether A's starting value is divided in the same way.
    frozen_dimensions: list[int] | None = None  # For each layer; only reported.
    relaxable: list[Tensor] | None = None  # For each layer, the frozen basis that IRGP may relax.


class Energy(Section):
    prefix = "projector"

    epsilon: Share | list[Share] = setting(0.99, "ε, the share of energy that a subspace keeps; or one a layer.")
    epsilon_step: float = setting(0.0, "Added to ε with each task.", ge=0, lt=1)


class Projector(Part, ABC):
    """Divides a LoRA's updates. It is asked about each adapted site in turn, and on every worker.

    It keeps no state: what `remember` returned for earlier tasks comes back as `memory`, also after a resume.

    Attributes:
        settings: The run's `projector.*` settings.
    """

    def __init__(self, config: Config) -> None:
        self.config = config
        self.settings: Any = config.of(Energy)

    @abstractmethod
    def plan(self, layers: Layers, memory: list[Tensors]) -> Sharing:
        """Called before each task but the first, which goes wholly into the shared weight.

        Args:
            layers: The site's inputs on this task's images. Each of its covariances costs a pass over them.
            memory: What `remember` returned for each earlier task.

        Returns:
            How this task's updates are divided. The first worker's answer is used.
        """

    def remember(self, layers: Layers, memory: list[Tensors]) -> Tensors:
        """Called after each task, with its update merged. Returns tensors for the task's checkpoint."""
        return {}


def per_layer(values: Any, layers: int, key: str) -> list[Any]:
    if not isinstance(values, list):
        return [values] * layers
    if len(values) != layers:
        raise InputError(f"{key} has {len(values)} values for {layers} layers. Give one, or one for each layer.")
    return values


def epsilons(settings: Energy, layers: int, task: int) -> list[float]:
    """ε for each layer at this task."""
    starts = per_layer(settings.epsilon, layers, "projector.epsilon")
    return [min(1.0, start + task * settings.epsilon_step) for start in starts]
