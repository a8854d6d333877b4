"""Each command and the Python API on Grocery's photographs, for a small input and one ten times as large.

The ViT-Ti runs one epoch at 64 pixels, so that whatever else takes time stands out. `--dry-run` reads generated files.
"""

import argparse
import resource
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image
from releases import as_options, python

CLASSES, EACH, FILES = 4, 20, 10_000
SETTINGS = {"model.image_size": 64, "train.epochs": 1, "data.path": "old"}
API = """
import glob, grlora
grlora.train(set={}, output="api")
grlora.load("api").predict(glob.glob("old/*/*"))
"""


def copy_photos(grocery: Path, folder: Path, classes: int) -> None:
    """So many classes into `old`, and as many others into `new`."""
    by_class: dict[str, list[Path]] = {}
    for file in sorted(grocery.glob("dataset/t*/**/*.jpg")):
        by_class.setdefault(file.parent.name, []).append(file)
    for index, (name, files) in enumerate(list(by_class.items())[: 2 * classes]):
        (target := folder / ("old" if index % 2 else "new") / name).mkdir(parents=True)
        for number, file in enumerate(files[:EACH]):
            shutil.copy(file, target / f"{number}.jpg")


def write_files(folder: Path, count: int) -> None:
    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=(count, 8, 8, 3), dtype=np.uint8)):
        (folder / str(index % 100)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{index % 100}/{index}.png")


def timed(arguments: list[str], folder: Path) -> str:
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    python(None, arguments, folder)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return f"{time.perf_counter() - start:6.1f} s ({sum(after[:2]) - sum(before[:2]):5.1f} CPU)"


def main(grocery: Path, scratch: Path, names: list[str]) -> None:
    grid = ["study", "rank_sweep", "--set", "train.lr=0.002"]
    commands = {
        "train": ["train", *as_options(SETTINGS), "--output", "run"],
        "study": [*grid, *as_options(SETTINGS), "--space", "lora.rank=1,10", "--seeds", "1", "--output", "study"],
        "predict": ["predict", "run", "old"],
        "learn": ["learn", "run", "--data", "new", "--output", "more"],
        "report": ["report", "study"],
        "dry run": [*grid, *as_options(SETTINGS | {"data.path": "files"}), "--dry-run"],
    }
    everything = {name: ["-m", "grlora", *each] for name, each in commands.items()}
    everything["Python"] = ["-c", API.format(SETTINGS)]
    for scale in (1, 10):
        copy_photos(grocery, scratch / str(scale), scale * CLASSES)
        write_files(scratch / f"{scale}/files", scale * FILES)
    for name in names or everything:
        print(f"{name:8}", *(timed(everything[name], scratch / str(scale)) for scale in (1, 10)), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("grocery", type=Path, help="a clone of the Grocery Store Dataset")
    parser.add_argument("names", nargs="*", help="only these commands")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        main(given.grocery, Path(folder), given.names)
