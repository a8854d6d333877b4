"""Find a data set: at a path, inside scikit-learn, or by download."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from pathlib import Path

import numpy as np
import pyarrow as pa
from filelock import FileLock

from grlora.config.core import Data
from grlora.data import label_file
from grlora.data.catalog import Account, Catalog, Samples, digest
from grlora.data.layouts import read_label_file, read_tree
from grlora.data.tree import Tree
from grlora.errors import InputError
from grlora.store.cache import cache_folder, local_path

_LAYOUT = "Lay it out as {train,test}/<class>/<image>"
_UNSPLIT = f"{_LAYOUT}, or leave it as <class>/<image> to have it split 80/20"
WHERE_TO_GET = {
    "folder": f"Use your own images. {_UNSPLIT}",
    "grocery": "The Grocery Store Dataset (123 MB, MIT licence) is by Klasson, Zhang and Kjellström, WACV 2019. "
    "Run `git clone https://github.com/marcusklasson/GroceryStoreDataset`",
    "imagenet-r": f"Get it from https://github.com/hendrycks/imagenet-r. {_UNSPLIT}",
    "imagenet-a": f"Get it from https://github.com/hendrycks/natural-adv-examples. {_UNSPLIT}",
    "cub200": f"Get it from https://www.vision.caltech.edu/datasets/cub_200_2011. {_LAYOUT}",
    "mini-imagenet": f"Take its 100 classes from https://www.image-net.org, 500 + 100 images each. {_LAYOUT}",
    "mixture": "Get each of data.datasets from its authors. Lay them out as <data set>/{train,test}/<class>/<image>",
    "cifar100": "Get the Parquet files from https://huggingface.co/datasets/uoft-cs/cifar100 into one folder",
    "mnist": "Get the Parquet files from https://huggingface.co/datasets/ylecun/mnist into one folder",
}
MOST_KEPT = 16

# Each catalog that has been read, with the files that it came from and their stamps.
_kept: dict[tuple[object, ...], tuple[Catalog, list[str], list[tuple[int, int] | None]]] = {}

Catalogs = dict[tuple[Path, str, str | None], Catalog]
_seen: ContextVar[Catalogs | None] = ContextVar("seen", default=None)


@contextmanager
def looking_once(seen: Catalogs | None = None) -> Iterator[None]:
    """Inside, a data set's files are looked at only when it is first asked for. `seen` can span several uses."""
    outer = _seen.get()
    token = _seen.set(outer if outer is not None else {} if seen is None else seen)
    try:
        yield
    finally:
        _seen.reset(token)


def _missing(source: str, cause: str) -> InputError:
    advice = WHERE_TO_GET.get(source, WHERE_TO_GET["folder"])
    return InputError(f"{cause} {advice}, and pass --set data.path=FOLDER.")


def _array_samples(pixels: np.ndarray, labels: np.ndarray) -> Samples:
    return Samples.of(labels, [digest(image.tobytes()) for image in pixels], lambda rows: list(pixels[rows]))


@lru_cache(1)
def _digits() -> Catalog:
    from sklearn.datasets import load_digits

    digits = load_digits()
    samples = _array_samples(np.round(digits.images * 255 / 16).astype(np.uint8), digits.target)
    return Catalog.from_splits([str(digit) for digit in range(10)], {"train": samples}, Account())


@lru_cache(1)
def _download(source: str) -> Catalog:
    from torchvision import datasets

    cache = cache_folder()
    reader = {"cifar100": datasets.CIFAR100, "mnist": datasets.MNIST}[source]
    try:
        with FileLock(cache / f"{source}.lock"):  # One download for all the trials on a node.
            train, test = (reader(cache, train=is_train, download=True) for is_train in (True, False))
    except (OSError, RuntimeError) as error:
        raise _missing(source, f"Could not download {source} ({' '.join(str(error).split())}).") from None
    names = [name.split(" - ")[0] for name in train.classes]
    parts = [_array_samples(np.asarray(part.data), np.asarray(part.targets)) for part in (train, test)]
    return Catalog(names, parts[0], parts[1])


def _stamps(files: Iterable[str]) -> list[tuple[int, int] | None]:
    """Sizes and times, so that a changed file is read again."""
    stamps: list[tuple[int, int] | None] = []
    for file in files:
        try:
            facts = os.stat(file)  # noqa: PTH116  A Path for each file would be slow.
            stamps.append((facts.st_size, facts.st_mtime_ns))
        except FileNotFoundError:
            stamps.append(None)
    return stamps


def _read(path: Path, layout: str, label_column: str | None) -> Catalog:
    tree = Tree.walk(path) if path.is_dir() else None
    if tree is None and path.suffix.lower() == ".parquet":
        tree = Tree(path.parent, (path.name,))
    if tree is None and path.suffix.lower() not in label_file.SUFFIXES:
        raise InputError(
            f"{path} must be a folder, a .parquet file or a label file ({', '.join(label_file.SUFFIXES)})."
        )
    key = path.absolute(), tree, layout, label_column
    if (kept := _kept.get(key)) and _stamps(kept[1]) == kept[2]:
        return kept[0]
    if tree:
        catalog, files = read_tree(tree, layout, label_column), [f"{tree.root}/{name}" for name in tree.files]
    else:
        catalog = read_label_file(path, label_column)
        files = [str(file) for file in (path, *(file for part in catalog.splits.values() for file in part.fetch()))]
    _kept[key] = catalog, files, _stamps(files)
    if len(_kept) > MOST_KEPT:
        del _kept[next(iter(_kept))]
    return catalog


def read_path(path: Path, data: Data | None = None) -> Catalog:
    """The data set in a folder or a file. It is read once, and again only if one of its files changes."""
    data, seen = data or Data(), {} if (held := _seen.get()) is None else held
    try:
        if (key := (path, data.layout, data.label_column)) not in seen:
            if not path.exists():
                raise _missing(data.source, f"There is nothing at {path}.")
            seen[key] = _read(*key)
        return seen[key]
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"Cannot read the data in {path}: {error}") from None


def _located(location: str) -> Path:
    if remote_listing := re.fullmatch(r"(?i)(.+://[^?]+)/([^/?]+\.(?:csv|tsv|txt|jsonl))(\?.*)?", location):
        folder, name, options = remote_listing.groups("")
        return local_path(folder + options) / name  # Its images lie beside it.
    return local_path(location)


def catalogs(data: Data) -> list[Catalog]:
    """The stream's data sets: one, or one for each task."""
    if data.path is not None:
        return [read_path(_located(data.path) / part, data) for part in (data.datasets if data.has_parts else [""])]
    if data.source == "digits":
        return [_digits()]
    if data.source in ("cifar100", "mnist"):
        return [_download(data.source)]
    raise _missing(data.source, f"data.source={data.source} needs data.path.")
