"""Predictions for files and folders, as CSV."""

import csv
import sys
import warnings
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import track

from grlora.config.text import csv_text
from grlora.data.pictures import UnreadableError
from grlora.data.tree import Tree, is_image
from grlora.errors import InputError, listed
from grlora.runtime.machine import limit_threads
from grlora.saved.model import load


def _images_at(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path] if path.exists() else []
    tree = Tree.walk(path)
    images = [name for name in tree.files if is_image(name)]
    if others := [path / name for name, reason in tree.left_out(images, {}, "") if reason != "hidden"]:
        print(f"Left out {len(others):,} file(s) of no image type: {listed(others, 3)}", file=sys.stderr)
    return [path / name for name in images]


def print_predictions(
    model: str,
    paths: list[Path],
    task: int | None,
    weights: str | None,
    settings: dict[str, Any],
    threads: int | None,
    trust_code: bool,
) -> None:
    """Exits with status 1, after predicting the rest, if an image cannot be read."""
    if other := [key for key in settings if key != "data.pixel_max"]:
        raise InputError(f"{other[0]} is part of the model. Only data.pixel_max can change for new images.")
    files = []
    for path in paths:
        if not (found := _images_at(path)):
            raise InputError(f"There is no image at {path}.")
        files += found
    limit_threads(threads)
    warnings.formatwarning = lambda message, *_, **__: f"{message}\n"
    loaded = load(model, weights=weights, pixel_max=settings.get("data.pixel_max"), trust_code=trust_code)
    console, failures = Console(stderr=True), 0
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["path", "label", "confidence"])
    is_hidden = not console.is_terminal or sys.stdout.isatty()
    outcomes = zip(files, loaded.attempts(files, task), strict=True)
    for file, outcome in track(outcomes, "Predicting", len(files), console=console, transient=True, disable=is_hidden):
        if isinstance(outcome, UnreadableError):
            failures += 1
            print(outcome, file=sys.stderr)
        else:
            writer.writerow([csv_text(str(file)), csv_text(outcome.label), f"{outcome.confidence:.4f}"])
    if failures:
        print(f"{failures:,} of {len(files):,} images could not be read.", file=sys.stderr)
        sys.exit(1)
