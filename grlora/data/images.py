"""Batches of one split's images: decoded once if they fit in memory, and streamed if not."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from grlora import distributed
from grlora.data.catalog import Encoded
from grlora.data.decode import Decoded, collate, decode
from grlora.data.views import Pixels, Views

T = TypeVar("T")
R = TypeVar("R")

# Small batches are prepared together, up to so many values, to spread the cost of each call.
CHUNK_VALUES = 2**20
MOST_DECODERS = 14


def prefetched(work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """`map`, with a few items worked on ahead in threads."""
    threads = min(torch.get_num_threads(), MOST_DECODERS)
    with ThreadPoolExecutor(threads) as pool:
        ahead: deque[Future[R]] = deque()
        for item in items:
            ahead.append(pool.submit(work, item))
            if len(ahead) > threads:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()


def permute(inputs: Tensor, permutation: Tensor) -> Tensor:
    return inputs.flatten(2).gather(2, permutation.expand(*inputs.shape[:2], -1)).view(inputs.shape)


class _Files(Dataset[Pixels]):
    def __init__(self, encoded: Any, views: Views) -> None:
        self.encoded, self.views = encoded, views

    def __getitem__(self, chunk: np.ndarray) -> Pixels:
        return collate([decode(self.encoded[index], self.views) for index in chunk], self.views)


class PixelStore:
    """Decoded images on the device, if they take at most `budget` bytes; otherwise decoded on demand."""

    def __init__(self, fetch: Callable[[], Sequence[Encoded]], views: Views, budget: int, is_reread: bool) -> None:
        self.fetch, self.views, self.budget = fetch, views, budget
        self._is_reread = is_reread
        self._loader: DataLoader[Pixels] | None = None
        self._wanted: list[np.ndarray] = []

    @cached_property
    def _content(self) -> Pixels | Sequence[Encoded]:
        encoded = self.fetch()
        decoded: list[Decoded] = []
        canvas = np.zeros(3, np.int64)
        parts = (encoded[start : start + 32] for start in range(0, len(encoded), 32))
        for part in prefetched(lambda images: [decode(image, self.views) for image in images], parts):
            canvas = np.maximum(canvas, np.max([pixels.shape for pixels, _ in part], axis=0))
            if len(encoded) * canvas.prod() > self.budget:
                return encoded
            decoded += part
        return collate(decoded, self.views).to(self.views.device)

    def release(self) -> None:
        self.__dict__.pop("_content", None)
        self._loader = None

    def read(self, chunks: Sequence[np.ndarray]) -> Iterator[tuple[Pixels, Tensor]]:
        """Each chunk's pixels and its indices, on the device."""
        content, views = self._content, self.views
        indices = torch.from_numpy(np.concatenate(chunks)).to(views.device, non_blocking=True)
        on_device = indices.split([len(chunk) for chunk in chunks])
        if isinstance(content, Pixels):
            return ((content.take(chunk), chunk) for chunk in on_device)

        return zip((pixels.to(views.device) for pixels in self._stream(chunks)), on_device, strict=True)

    def _stream(self, chunks: Sequence[np.ndarray]) -> Iterable[Pixels]:
        files = _Files(self._content, self.views)
        if self.views.device.type != "cuda" or len(chunks) == 1:  # A CPU has no cores to spare.
            return (files[chunk] for chunk in chunks)
        # A GPU outruns threads, which share Python's lock with the step. Processes are slow to start,
        # so those that serve training stay from one epoch to the next.
        self._wanted[:] = chunks
        loader = self._loader or DataLoader(
            files,
            batch_size=None,
            sampler=self._wanted,
            num_workers=min(torch.get_num_threads(), MOST_DECODERS),
            persistent_workers=self._is_reread,
            pin_memory=True,
            generator=torch.Generator(),  # Leaves dropout's generator alone.
        )
        self._loader = loader if self._is_reread else None
        return loader


@dataclass(frozen=True)
class Images:
    store: PixelStore
    labels: Tensor  # On the device: each image's class, as its place in the stream.
    permutation: Tensor | None = None  # Of the pixels, in a permuted stream.

    def __len__(self) -> int:
        return len(self.labels)

    def batches(self, batches: Sequence[np.ndarray], noise: Tensor | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """The inputs and labels at each array of indices; augmented, given a row of noise for each image."""
        if not batches:
            return
        views = self.store.views
        together = max(1, CHUNK_VALUES // (len(batches[0]) * views.channels * views.size**2))
        groups = [batches[start : start + together] for start in range(0, len(batches), together)]
        chunks = self.store.read([np.concatenate(group) for group in groups])
        for group, (pixels, indices) in zip(groups, chunks, strict=True):
            inputs = views(pixels, None if noise is None else noise[indices])
            if self.permutation is not None:
                inputs = permute(inputs, self.permutation)
            sizes = [len(batch) for batch in group]
            yield from zip(inputs.split(sizes), self.labels[indices].split(sizes), strict=True)

    def shard(self, batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """This worker's part of one pass. The batches themselves do not depend on the number of workers."""
        batches = np.array_split(np.arange(len(self)), -(-len(self) // batch_size))
        return self.batches(batches[distributed.rank() :: distributed.workers()])

    def sample(self, count: int, random: np.random.Generator) -> tuple[Tensor, Tensor]:
        """One batch of up to `count` images, without augmentation."""
        return next(self.batches([random.permutation(len(self))[:count]]))
