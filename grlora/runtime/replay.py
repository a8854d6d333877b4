"""Replay a step as a CUDA graph. On a small network, issuing its kernels takes Python far longer than they run."""

from collections.abc import Callable
from functools import cache
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for the process, because cuBLAS keeps a workspace for every stream that it meets."""
    return torch.cuda.Stream(device)


class Replayed(Generic[T]):
    """Call `work` as a CUDA graph, with one graph for each set of shapes and other arguments.

    A replay runs none of `work`'s Python. So `work` must issue the same kernels every time, never wait for the device,
    and change tensors only in place. Its results are overwritten by the next call.
    """

    def __init__(self, work: Callable[..., T], device: torch.device) -> None:
        self._work, self._stream = work, _capture_stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        self._warmed: set[tuple[Any, ...]] = set()
        self._graphs: dict[tuple[Any, ...], tuple[torch.cuda.CUDAGraph, list[Any], T]] = {}

    def __call__(self, *arguments: Any) -> T:
        key = tuple(each.shape if isinstance(each, Tensor) else each for each in arguments)
        if key not in self._warmed:
            self._warmed.add(key)
            return self._warm_up(arguments)
        if key not in self._graphs:
            graph, held = torch.cuda.CUDAGraph(), [x.clone() if isinstance(x, Tensor) else x for x in arguments]
            # The threads that load images go on using CUDA meanwhile.
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                self._graphs[key] = graph, held, self._work(*held)
        graph, held, result = self._graphs[key]
        for slot, argument in zip(held, arguments, strict=True):
            if isinstance(slot, Tensor):
                slot.copy_(argument)
        graph.replay()
        return result

    def _warm_up(self, arguments: tuple[Any, ...]) -> T:
        """Libraries make plans and workspaces on a first call, which a capture does not allow."""
        current = torch.cuda.current_stream()
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            result = self._work(*arguments)
        current.wait_stream(self._stream)
        return result


def replayed(work: Callable[..., T], device: torch.device) -> Callable[..., T]:
    """`Replayed` on CUDA, and `work` itself elsewhere."""
    return Replayed(work, device) if device.type == "cuda" else work
