"""All that the command line trains and opens, from Python. Your signal handlers and your own Ray are left alone."""

import json
import os
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from grlora.cluster.allocation import Placement
from grlora.comparison import compare as compare
from grlora.config import flatten
from grlora.errors import InputError
from grlora.study.child import in_child
from grlora.study.stored import Study

QUIET_SECONDS = 60


class _Printer:
    """Prints plain lines, which suit a script and a notebook alike."""

    def __init__(self, is_quiet: bool) -> None:
        self._is_quiet, self._said = is_quiet, time.monotonic()

    def say(self, line: str) -> None:
        self._said = time.monotonic()
        if not self._is_quiet:
            print(line, flush=True)

    def progress(self, done: float, total: float, running: dict[str, float]) -> None:
        if time.monotonic() - self._said > QUIET_SECONDS:
            self.say(f"{done / total:.0%} done")


def _as_json(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, range):
        return list(value)
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers.
        return value.tolist()
    raise InputError(f"{value!r} cannot be a setting's value. Give a number, a text, a path or a list.")


def _plain(value: Any) -> Any:
    """The value as a YAML file would give it."""
    return json.loads(json.dumps(value, default=_as_json))


def _own_ray_address() -> str | None:
    """That of the Ray which this process has joined, if it has."""
    ray = sys.modules.get("ray")
    return str(ray.get_runtime_context().gcs_address) if ray and ray.is_initialized() else None


def train(
    preset: str | None = None,
    set: Mapping[str, Any] | None = None,
    output: str | Path | None = None,
    *,
    workers: int = 1,
    gpus_per_worker: float | None = None,
    threads: int | None = None,
    address: str | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Train one run, as `grlora train` does. Called again with the same `output`, it resumes.

    Args:
        preset: A named set of settings. The default is `quick`, or `folder` if `set` has `data.path`.
        set: Settings by their dotted keys, such as `{"lora.rank": 5}`.
        output: A folder or an `s3://` URI for `result.json` and `model/`. The default is in `runs/`.
        workers: DDP workers. One trains in this process. More use your Ray if it is running, or else a new one.
        gpus_per_worker: From 0 to 1. By default, GPUs are used if there are any.
        threads: CPU threads for each worker.
        address: A Ray cluster to train on.
        quiet: Print nothing.

    Returns:
        The content of `result.json`.

    Raises:
        InputError: If a setting, a file or the output cannot be used.
    """
    from grlora.study.requests import request_run
    from grlora.study.runner import run_once

    arguments = preset, flatten(_plain(set or {})), _plain(output)
    placement = Placement(
        workers, gpus_per_worker, 1, address or (_own_ray_address() if workers > 1 else None), threads
    )
    if workers > 1 or placement.cluster:
        request = {"kind": "run", "arguments": arguments, "placement": _plain(asdict(placement))}
        return dict(in_child(request, _Printer(quiet))["result"])
    own_threads = torch.get_num_threads()
    try:
        with torch.random.fork_rng(devices=range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
            return dict(_plain(run_once(request_run(*arguments), placement, _Printer(quiet)).outcome))
    finally:
        torch.set_num_threads(own_threads)


def run_study(
    study: str | Path | Mapping[str, Any],
    output: str | Path | None = None,
    *,
    preset: str | None = None,
    set: Mapping[str, Any] | None = None,
    space: Mapping[str, Any] | None = None,
    retune: Mapping[str, Any] | None = None,
    seeds: Sequence[int] | None = None,
    fresh_seeds: Sequence[int] | None = None,
    trials: int | None = None,
    hours: float | None = None,
    workers: int = 1,
    gpus_per_worker: float | None = None,
    threads: int | None = None,
    max_concurrent: int | None = None,
    address: str | None = None,
    quiet: bool = False,
) -> Study:
    """Run a study, as `grlora study` does: on your Ray if it is running, or else on a new one.

    Called again with the same `output`, it resumes or extends the study. A trial that fails raises nothing: its row
    has the status `failed`, and an `error`.

    Args:
        study: A built-in study's name, a study file, a dict with a study file's content, or a stored study's folder.
        output: A folder or an `s3://` URI. The default is in `runs/`.
        preset: Replaces the study's own, as do `seeds`, `fresh_seeds`, `trials` and `hours`.
        set: Settings to fix, by their dotted keys.
        space: Settings to vary, each with a list of values or a range.
        retune: The same for settings to tune again at every point of the grid.
        max_concurrent: The most trainings at a time. The other arguments are as for `train`.

    Raises:
        InputError: If the study, a file or the output cannot be used.
    """
    options: dict[str, Any] = {"preset": preset, "retune": retune, "trials": trials, "hours": hours}
    options |= {"seeds": seeds, "fresh_seeds": fresh_seeds}
    given = {key: value for key, value in options.items() if value is not None}
    placement = Placement(workers, gpus_per_worker, max_concurrent, address or _own_ray_address(), threads)
    arguments = [study, given, flatten(_plain(set or {})), space or {}, output]
    printer = _Printer(quiet)
    ending = in_child(_plain({"kind": "study", "arguments": arguments, "placement": asdict(placement)}), printer)
    printer.say(ending["answer"])
    if ending["failures"]:
        printer.say(f"{ending['failures']} run(s) failed. The same call tries them again.")
    return Study(ending["output"])


def open_study(folder: str | Path) -> Study:
    """Open a stored study, finished or not, without running anything."""
    return Study(folder)
