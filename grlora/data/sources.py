"""Find a data set: at a path, inside scikit-learn, or by download."""

import re
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

import numpy as np
import pyarrow as pa
from filelock import FileLock

from grlora.cache import cache_folder, local_path
from grlora.config.schema import Data
from grlora.data.catalog import Catalog, Samples, digest
from grlora.data.folders import read_folders, visible_files
from grlora.data.listing import listed_files, read_listing
from grlora.data.parquet import read_parquet
from grlora.errors import InputError

_LAYOUT = "Lay it out as {train,test}/<class>/<image>"
_UNSPLIT = f"{_LAYOUT}, or leave it as <class>/<image> to have it split 80/20"
WHERE_TO_GET = {
    "folder": f"Use your own images. {_UNSPLIT}",
    "imagenet-r": f"Get it from https://github.com/hendrycks/imagenet-r. {_UNSPLIT}",
    "imagenet-a": f"Get it from https://github.com/hendrycks/natural-adv-examples. {_UNSPLIT}",
    "cub200": f"Get it from https://www.vision.caltech.edu/datasets/cub_200_2011. {_LAYOUT}",
    "mini-imagenet": f"Take its 100 classes from https://www.image-net.org, 500 + 100 images each. {_LAYOUT}",
    "mixture": "Get each of data.datasets from its authors. Lay them out as <data set>/{train,test}/<class>/<image>",
    "cifar100": "Get the Parquet files from https://huggingface.co/datasets/uoft-cs/cifar100 into one folder",
    "mnist": "Get the Parquet files from https://huggingface.co/datasets/ylecun/mnist into one folder",
}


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
    return Catalog.from_splits([str(digit) for digit in range(10)], {"train": samples})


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
    return Catalog(names, *(_array_samples(np.asarray(part.data), np.asarray(part.targets)) for part in (train, test)))


def _is_listing(path: Path) -> bool:
    return path.suffix.lower() == ".csv" and not path.is_dir()


@lru_cache(8)
def _read(root: Path, files: tuple[tuple[Path, int, int], ...]) -> Catalog:
    """`files` holds sizes and times, so that a changed file is read again."""
    if _is_listing(root):
        return read_listing(root)
    tables = [file for file, _, _ in files if file.suffix.lower() == ".parquet"]
    return read_parquet(root, tables) if tables else read_folders(root)


def _files(root: Path) -> Iterable[Path]:
    if root.is_dir():
        return visible_files(root)
    if _is_listing(root):
        return [root, *listed_files(root)]
    if root.suffix.lower() != ".parquet":
        raise InputError(f"{root} must be a folder, a .csv file or a .parquet file.")
    return [root]


def read_path(root: Path, source: str = "folder") -> Catalog:
    if not root.exists():
        raise _missing(source, f"There is nothing at {root}.")
    try:
        stats = ((file, file.stat()) for file in _files(root))
        return _read(root, tuple((file, stat.st_size, stat.st_mtime_ns) for file, stat in stats))
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"Cannot read the data in {root}: {error}") from None


def _located(location: str) -> Path:
    if remote_listing := re.fullmatch(r"(?i)(.+://[^?]+)/([^/?]+\.csv)(\?.*)?", location):
        folder, name, options = remote_listing.groups("")
        return local_path(folder + options) / name  # Its images lie beside it.
    return local_path(location)


def catalogs(data: Data) -> list[Catalog]:
    """The stream's data sets: one, or one for each task."""
    if data.path is not None:
        parts = data.datasets if data.stream == "datasets" else [""]
        return [read_path(_located(data.path) / part, data.source) for part in parts]
    if data.source == "digits":
        return [_digits()]
    if data.source in ("cifar100", "mnist"):
        return [_download(data.source)]
    raise _missing(data.source, f"data.source={data.source} needs data.path.")
