"""What a data set holds: class names, and for each split its labels and a way to fetch images."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

# An image before decoding: a file, a file's bytes, or pixels as (height, width[, channels]) uint8.
Encoded = Path | bytes | np.ndarray | Image.Image


def digest(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")


@dataclass(frozen=True)
class Samples:
    """Labelled images, not yet read."""

    labels: np.ndarray  # Indices into the catalog's class names.
    digests: np.ndarray  # Of each image's content.
    rows: np.ndarray  # What `read` takes.
    read: Callable[[np.ndarray], Sequence[Encoded]]

    @classmethod
    def of(
        cls, labels: Sequence[int] | np.ndarray, digests: Sequence[int], read: Callable[[np.ndarray], Sequence[Encoded]]
    ) -> "Samples":
        return cls(np.asarray(labels, np.int64), np.array(digests, np.uint64), np.arange(len(labels)), read)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, chosen: np.ndarray) -> "Samples":
        return Samples(self.labels[chosen], self.digests[chosen], self.rows[chosen], self.read)

    def fetch(self) -> Sequence[Encoded]:
        return self.read(self.rows)

    def per_class(self, start: int, stop: int | None) -> "Samples":
        """Images `start` to `stop` of each class."""
        order = np.argsort(self.labels, kind="stable")
        place = np.empty_like(order)
        place[order] = np.arange(len(order)) - np.searchsorted(self.labels[order], self.labels[order])
        return self[(place >= start) & (place < (len(self) if stop is None else stop))]

    def hold_out(self, share: float) -> tuple["Samples", "Samples"]:
        """The images to keep, and a share of each class to hold out.

        Content decides, so the split is the same on any machine and copies of an image stay together.
        """
        held = []
        for label in np.unique(self.labels):
            distinct = np.unique(self.digests[self.labels == label])
            held.append(distinct[: min(max(1, round(share * len(distinct))), len(distinct) - 1)])
        is_held = np.isin(self.digests, np.concatenate(held))
        return self[~is_held], self[is_held]


@dataclass(frozen=True)
class Catalog:
    class_names: list[str]
    train: Samples
    test: Samples
    val: Samples | None = None

    @classmethod
    def from_splits(cls, class_names: list[str], splits: dict[str, Samples]) -> "Catalog":
        """Without a test split, the validation split serves; without either, a fifth is held out."""
        if "test" in splits:
            return cls(class_names, splits["train"], splits["test"], splits.get("val"))
        if "val" in splits:
            return cls(class_names, splits["train"], splits["val"])
        return cls(class_names, *splits["train"].hold_out(0.2))

    def fingerprint(self) -> str:
        content = hashlib.sha256(repr(self.class_names).encode())
        for samples in filter(None, (self.train, self.test, self.val)):
            content.update(samples.labels.tobytes() + samples.digests.tobytes())
        return content.hexdigest()[:16]
