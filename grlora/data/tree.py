"""Every file below a data set's folder, and a catalog of those that a reader has placed."""

import os
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from grlora.data.catalog import Account, Catalog, LeftOut, Samples, digest
from grlora.data.names import match_classes

IMAGE_SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
IMAGE_SUFFIXES |= {".heic", ".heif"}  # Pillow cannot read these, and a phone's photos must not just be left out.


def is_image(name: str | Path) -> bool:
    return os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES  # noqa: PTH122  A Path for each file would be slow.


@dataclass(frozen=True)
class Tree:
    root: Path
    files: tuple[str, ...]  # Relative to the root, with slashes.
    skipped: tuple[LeftOut, ...] = ()

    @classmethod
    def walk(cls, root: Path) -> "Tree":
        files: list[str] = []
        skipped: list[LeftOut] = []

        def enter(prefix: str, above: frozenset[Path]) -> None:
            if (real := (root / prefix).resolve()) in above:
                skipped.append(LeftOut(prefix, "a link to a folder above it"))
                return
            with os.scandir(real) as entries:
                for entry in sorted(entries, key=lambda entry: entry.name):
                    name = prefix + entry.name
                    if entry.name.startswith(".") or entry.name == "__MACOSX":
                        skipped.append(LeftOut(name + "/" * entry.is_dir(), "hidden"))
                    elif entry.is_dir():
                        enter(f"{name}/", above | {real})
                    elif entry.is_file():
                        files.append(name)
                    else:
                        skipped.append(LeftOut(name, "a broken link, or no ordinary file"))

        enter("", frozenset())
        return cls(root, tuple(files), tuple(skipped))

    def left_out(self, used: Iterable[str], reasons: Mapping[str, str], otherwise: str) -> list[LeftOut]:
        """All but the `used` files. An image that has no entry in `reasons` gets the reason `otherwise`."""
        used = set(used)

        def reason(file: str) -> str:
            kind = Path(file).suffix.lower() or "no suffix"
            return reasons.get(file) or (otherwise if is_image(file) else f"not an image type ({kind})")

        return sorted([*(LeftOut(file, reason(file)) for file in self.files if file not in used), *self.skipped])


class Placed(NamedTuple):
    """An image file with its class and split."""

    file: str  # Relative to the data set's folder.
    label: str
    split: str


def _samples(files: list[Path], labels: list[int]) -> Samples:
    batches = (files[start : start + 256] for start in range(0, len(files), 256))  # A future for each file is slow.
    with ThreadPoolExecutor() as pool:
        parts = pool.map(lambda batch: [digest(file.read_bytes()) for file in batch], batches)
        digests = [each for part in parts for each in part]
    return Samples.of(labels, digests, lambda rows: [files[row] for row in rows], lambda row: str(files[row]))


def catalog_of(root: Path, images: Iterable[Placed], account: Account) -> Catalog:
    by_split: dict[str, list[Placed]] = {}
    for image in images:
        by_split.setdefault(image.split, []).append(image)
    found = {split: [image.label for image in placed] for split, placed in by_split.items()}
    classes = match_classes(found, root, account.notes)
    names = sorted(set(classes.values()))
    label_of = {name: label for label, name in enumerate(names)}
    splits = {}
    for split, placed in by_split.items():
        ordered = sorted((label_of[classes[image.label]], image.file.split("/")) for image in placed)
        splits[split] = _samples([root / "/".join(parts) for _, parts in ordered], [label for label, _ in ordered])
    return Catalog.from_splits(names, splits, account)
