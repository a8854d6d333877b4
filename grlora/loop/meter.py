"""Measure the time of each phase, and peak memory."""

import threading
from collections import defaultdict
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import TypeVar

import psutil
import torch

from grlora.runtime.machine import now

Y = TypeVar("Y")
R = TypeVar("R")


class Meter:
    """Use as a context manager. Memory is the device's allocations on CUDA, and the process's on a CPU."""

    def __init__(self, device: torch.device) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.peak_bytes = 0
        self._device, self._is_cuda = device, device.type == "cuda"
        self._closed = threading.Event()

    def __enter__(self) -> "Meter":
        if self._is_cuda:
            torch.cuda.reset_peak_memory_stats(self._device)
        else:  # The system's own peak covers the process's life, and so earlier trials.
            threading.Thread(target=self._sample, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        if self._is_cuda:
            self.peak_bytes = torch.cuda.max_memory_allocated(self._device)

    def _sample(self) -> None:
        process = psutil.Process()
        while True:
            self.peak_bytes = max(self.peak_bytes, process.memory_info().rss)
            if self._closed.wait(0.05):
                return

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = now(self._device)
        try:
            yield
        finally:
            self.seconds[name] += now(self._device) - start

    def through(self, name: str, steps: Generator[Y, None, R]) -> Generator[Y, None, R]:
        """Pass on a generator's items, without counting the time that its consumer takes."""
        while True:
            try:
                with self.phase(name):
                    item = next(steps)
            except StopIteration as end:
                result: R = end.value
                return result
            yield item
