"""Run the same command under this checkout and under an earlier release of grlora."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any


def parser(description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument(
        "--baseline", type=Path, required=True, help="where the release is installed, by `pip install --target`"
    )
    return made


def python(baseline: Path | None, arguments: list[Any], folder: Path, **environment: str) -> str:
    """Python's output, run in `folder` with the release at `baseline`, or else with the installed grlora."""
    paths = filter(None, [baseline and str(baseline.absolute()), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | environment
    folder.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout


def as_options(settings: dict[str, Any]) -> list[str]:
    return [part for key, value in settings.items() for part in ("--set", f"{key}={value}")]


def train_on_one_core(baseline: Path | None, preset: str, settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The result of `grlora train`, whose output is `folder/run`."""
    arguments = ["-m", "grlora", "train", "--preset", preset, *as_options(settings), "--output", "run"]
    python(baseline, arguments, folder, OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    return json.loads((folder / "run/result.json").read_text())
