"""Data sets laid out as a folder for each class."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from grlora.data.catalog import Catalog, Samples, digest
from grlora.errors import InputError, listed

IMAGE_SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
IMAGE_SUFFIXES |= {".heic", ".heif"}  # Pillow cannot read these, and they must not be skipped in silence.
SPLIT_NAMES = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def visible_files(folder: Path) -> list[Path]:
    """Every file below `folder` that is not hidden, in a fixed order."""
    found = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = filter(_is_visible, folders)
        found += [Path(parent, name) for name in names if _is_visible(name)]
    return sorted(found)


def image_files(folder: Path) -> list[Path]:
    return [file for file in visible_files(folder) if file.suffix.lower() in IMAGE_SUFFIXES]


def _subfolders(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if entry.is_dir() and _is_visible(entry.name))


def file_samples(files: Sequence[Path], labels: Sequence[int]) -> Samples:
    with ThreadPoolExecutor() as pool:
        digests = list(pool.map(lambda file: digest(file.read_bytes()), files))
    return Samples.of(labels, digests, lambda rows: [files[row] for row in rows])


def catalog_of(found: dict[str, dict[str, list[Path]]], origin: Path) -> Catalog:
    """From each split's files, by class."""
    names = sorted(found["train"])
    for split, classes in found.items():
        if differing := sorted(set(classes) ^ set(names)):
            raise InputError(
                f"The train and {split} splits of {origin} must hold the same classes, "
                f"but only one has images of: {listed(differing)}."
            )
    splits = {
        split: file_samples(
            [file for name in names for file in classes[name]],
            [label for label, name in enumerate(names) for _ in classes[name]],
        )
        for split, classes in found.items()
    }
    return Catalog.from_splits(names, splits)


def read_folders(root: Path) -> Catalog:
    inside = _subfolders(root)
    roots = {SPLIT_NAMES[folder.name.lower()]: folder for folder in inside if folder.name.lower() in SPLIT_NAMES}
    if "train" not in roots:
        roots = {"train": root}
    found = {
        split: {folder.name: files for folder in _subfolders(parent) if (files := image_files(folder))}
        for split, parent in roots.items()
    }
    if not found["train"]:
        raise InputError(
            f"Found no images in class folders under {roots['train']}. Lay the data out as <class>/<image> or "
            "{train,test}/<class>/<image>, or give Parquet files or a CSV file's own path."
        )
    return catalog_of(found, root)
