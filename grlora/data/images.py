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

from grlora.data.catalog import Encoded, Samples
from grlora.data.decode import Decoded, collate, decode
from grlora.data.views import Pixels, Views
from grlora.runtime import distributed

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


def permute(inputs: Tensor, permutations: Tensor) -> Tensor:
    """`permutations` has one row for all the images, or one for each."""
    return inputs.flatten(2).gather(2, permutations[:, None].expand(*inputs.shape[:2], -1)).view(inputs.shape)


class _Files(Dataset[Pixels]):
    def __init__(self, encoded: Any, views: Views) -> None:
        self.encoded, self.views = encoded, views

    def __getitem__(self, chunk: np.ndarray) -> Pixels:
        return collate([decode(self.encoded[index], self.views) for index in chunk], self.views)


class PixelStore:
    """Decoded images on the device, if they take at most `budget` bytes; otherwise decoded on demand."""

    def __init__(self, parts: Sequence[Samples], views: Views, budget: int, is_reread: bool) -> None:
        self.parts, self.views, self.budget = parts, views, budget
        self._is_reread = is_reread
        self._loader: DataLoader[Pixels] | None = None
        self._wanted: list[np.ndarray] = []

    def fetch(self) -> list[Encoded]:
        return [image for samples in self.parts for image in samples.fetch()]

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

    def read(self, chunks: Sequence[np.ndarray]) -> Iterator[Pixels]:
        """Each chunk's pixels, on the device."""
        content, device = self._content, self.views.device
        if isinstance(content, Pixels):
            return (content.take(torch.from_numpy(chunk).to(device, non_blocking=True)) for chunk in chunks)
        return (pixels.to(device) for pixels in self._stream(chunks))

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
    permutations: Tensor | None = None  # In a permuted stream, the store's images appear once under each row.

    @classmethod
    def joined(cls, parts: Sequence["Images"]) -> "Images":
        store, labels = parts[0].store, torch.cat([part.labels for part in parts])
        if permutations := [part.permutations for part in parts if part.permutations is not None]:
            return cls(store, labels, torch.cat(permutations))
        return cls(
            PixelStore([each for part in parts for each in part.store.parts], store.views, store.budget, True), labels
        )

    def __len__(self) -> int:
        return len(self.labels)

    def batches(
        self,
        batches: Sequence[np.ndarray],
        noise: Tensor | None = None,
        prepare: Callable[[Tensor], Tensor] | None = None,
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """The inputs and labels at each array of indices; augmented, given a row of noise for each image."""
        if not batches:
            return
        views = self.store.views
        together = max(1, CHUNK_VALUES // (len(batches[0]) * views.channels * views.size**2))
        groups = [batches[start : start + together] for start in range(0, len(batches), together)]
        copies = 1 if self.permutations is None else len(self.permutations)
        chunks, stored = [np.concatenate(group) for group in groups], len(self) // copies
        on_device = torch.from_numpy(np.concatenate(chunks)).to(views.device, non_blocking=True)
        places = on_device.split([len(chunk) for chunk in chunks])
        read = self.store.read([chunk % stored for chunk in chunks])
        for group, indices, pixels in zip(groups, places, read, strict=True):
            inputs = views(pixels, None if noise is None else noise[indices])
            if self.permutations is not None:
                inputs = permute(inputs, self.permutations[indices // stored] if copies > 1 else self.permutations)
            inputs, sizes = prepare(inputs) if prepare else inputs, [len(batch) for batch in group]
            yield from zip(inputs.split(sizes), self.labels[indices].split(sizes), strict=True)

    def split(self, batch_size: int) -> list[np.ndarray]:
        """One pass, in batches of nearly equal size."""
        return np.array_split(np.arange(len(self)), -(-len(self) // batch_size)) if len(self) else []

    def own_part(self, batch_size: int) -> list[np.ndarray]:
        """This worker's part of one pass. The batches themselves do not depend on the number of workers."""
        return self.split(batch_size)[distributed.rank() :: distributed.workers()]

    def shard(self, batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """The inputs and labels of `own_part`."""
        return self.batches(self.own_part(batch_size))

    def sample(self, count: int, random: np.random.Generator) -> tuple[Tensor, Tensor]:
        """One batch of up to `count` images, without augmentation."""
        return next(self.batches([random.permutation(len(self))[:count]]))
