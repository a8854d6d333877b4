"""Predictions for files and folders, as CSV."""

import csv
import sys
from pathlib import Path

from rich.console import Console
from rich.progress import track

from grlora.data.folders import image_files
from grlora.errors import InputError
from grlora.model import load
from grlora.text import csv_text


def print_predictions(model: str, paths: list[Path], task: int | None, weights: str | None) -> None:
    files = []
    for path in paths:
        found = image_files(path) if path.is_dir() else [path] if path.exists() else []
        if not found:
            raise InputError(f"There is no image at {path}.")
        files += found
    predictions = zip(files, load(model, weights=weights).stream(files, task), strict=True)
    console = Console(stderr=True)
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["path", "label", "confidence"])
    is_hidden = not console.is_terminal or sys.stdout.isatty()
    for file, (label, confidence) in track(
        predictions, "Predicting", len(files), console=console, transient=True, disable=is_hidden
    ):
        writer.writerow([csv_text(str(file)), csv_text(label), f"{confidence:.4f}"])
