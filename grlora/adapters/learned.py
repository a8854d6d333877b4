"""How a method hands a tensor to the optimiser."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class Learned(NamedTuple):
    """A tensor for the optimiser."""

    tensor: Tensor  # An nn.Parameter.
    lr: float
    penalty: float = 0.0  # Adds penalty · ‖tensor‖² to the loss.
    project: Callable[[Tensor], Tensor] | None = None  # Applied to the optimiser's update.
