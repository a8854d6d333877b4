"""The few collective operations that a run needs. Each is a no-op with one worker."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

T = TypeVar("T")


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def workers() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def total(tensor: torch.Tensor) -> torch.Tensor:
    """The sum over workers, in place."""
    if workers() > 1:
        dist.all_reduce(tensor)
    return tensor


def gather(value: T) -> list[T]:
    """Every worker's value, in rank order. Tensors must be on the CPU."""
    if workers() == 1:
        return [value]
    values: list[Any] = [None] * workers()
    dist.all_gather_object(values, value)
    return values


def from_first(compute: Callable[[], T], device: torch.device | str = "cpu") -> T:
    """Run `compute` on the first worker alone, and give all workers its result.

    File access and decompositions go through here: workers on unlike hardware could otherwise
    round their way to subspaces of different sizes.
    """
    box: list[Any] = [compute() if rank() == 0 else None]
    if workers() > 1:
        box = tree_map_only(torch.Tensor, torch.Tensor.cpu, box)
        dist.broadcast_object_list(box)
    result: T = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), box[0])
    return result
