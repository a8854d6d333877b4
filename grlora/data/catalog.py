"""What a data set holds: class names, each split's labelled images, and the files that are left out."""

import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from PIL import Image


class Spilled(NamedTuple):
    """An image's bytes in a temporary file, where a task is too large to hold in memory."""

    file: IO[bytes]
    offset: int
    size: int

    def read(self) -> bytes:
        return os.pread(self.file.fileno(), self.size, self.offset)


# An image before decoding: a file, a file's bytes, or pixels as (height, width[, channels]) uint8.
Encoded = Path | bytes | Spilled | np.ndarray | Image.Image


def digest(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")


def _numbered(row: int) -> str:
    return f"image {row + 1} of its split"


@dataclass(frozen=True)
class Samples:
    """Labelled images, not yet read."""

    labels: np.ndarray  # Indices into the catalog's class names.
    digests: np.ndarray  # Of each image's content.
    rows: np.ndarray  # What `read` and `locate` take.
    read: Callable[[np.ndarray], Sequence[Encoded]]
    locate: Callable[[int], str] = _numbered  # Where a user would find the image.

    @classmethod
    def of(
        cls,
        labels: Sequence[int] | np.ndarray,
        digests: Sequence[int],
        read: Callable[[np.ndarray], Sequence[Encoded]],
        locate: Callable[[int], str] = _numbered,
    ) -> "Samples":
        return cls(np.asarray(labels, np.int64), np.array(digests, np.uint64), np.arange(len(labels)), read, locate)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, chosen: np.ndarray) -> "Samples":
        return Samples(self.labels[chosen], self.digests[chosen], self.rows[chosen], self.read, self.locate)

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


class LeftOut(NamedTuple):
    """A file, or some rows of one, that no split uses."""

    name: str  # Relative to the data set's folder.
    reason: str


@dataclass(frozen=True)
class Account:
    """How a data set's files were read."""

    layout: str = ""
    origins: dict[str, str] = field(default_factory=dict)  # For each split, the folders or files that it is from.
    left_out: list[LeftOut] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Catalog:
    class_names: list[str]
    train: Samples
    test: Samples
    val: Samples | None = None
    account: Account = field(default_factory=Account)

    @classmethod
    def from_splits(cls, class_names: list[str], splits: dict[str, Samples], account: Account) -> "Catalog":
        """Without a test split, the validation split serves; without either, a fifth is held out."""
        if "test" in splits:
            return cls(class_names, splits["train"], splits["test"], splits.get("val"), account)
        if "val" in splits:
            account.origins["test"] = account.origins.pop("val")
            return cls(class_names, splits["train"], splits["val"], None, account)
        account.origins["test"] = "a fifth of each class, held out"
        return cls(class_names, *splits["train"].hold_out(0.2), None, account)

    @property
    def splits(self) -> dict[str, Samples]:
        every = {"train": self.train, "val": self.val, "test": self.test}
        return {name: samples for name, samples in every.items() if samples is not None}

    @cached_property
    def copies(self) -> dict[str, Samples]:
        """The validation and test images whose bytes are also a training image's."""
        others = {name: samples for name, samples in self.splits.items() if name != "train"}
        return {name: samples[np.isin(samples.digests, self.train.digests)] for name, samples in others.items()}

    @cached_property
    def fingerprint(self) -> str:
        content = hashlib.sha256(repr(self.class_names).encode())
        for samples in filter(None, (self.train, self.test, self.val)):
            content.update(samples.labels.tobytes() + samples.digests.tobytes())
        return content.hexdigest()[:16]
