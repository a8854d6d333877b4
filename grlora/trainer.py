"""The task loop as Ray Train functions: one for users' own trainers, and one for ours."""

import os
import tempfile
import threading
from collections.abc import Generator, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import ray
import ray.train
import ray.train.torch
import torch

from grlora import distributed
from grlora.config import Config
from grlora.errors import DivergedError, InputError
from grlora.loop import Progress, Report, run, run_single
from grlora.loop.result import flat_metrics
from grlora.settings import DEFAULT_PRESET, single_config
from grlora.storage import Folder

# Running again would only meet these again. Anything else may come from a lost worker.
LASTING_ERRORS = (InputError, DivergedError, MemoryError, torch.OutOfMemoryError, OSError)
ATTEMPTS = 4


def train_func(config: Mapping[str, Any]) -> None:
    """Train one run inside a `TorchTrainer`. `config` holds a `preset` and settings by their dotted keys.

    After each task it reports the metrics so far and a checkpoint to resume from.
    The last checkpoint also holds `result.json` and `model/`.
    """
    values = dict(config)  # It must have no default: Ray Train would then call this without it.
    settings = single_config(values.pop("preset", DEFAULT_PRESET), values)
    with tempfile.TemporaryDirectory(prefix="grlora-") as scratch:
        if (earlier := ray.train.get_checkpoint()) and distributed.rank() == 0:
            earlier.to_directory(scratch)
        upload = _Uploader()
        for event in run_single(settings, Folder.at(scratch), ray.train.torch.get_device()):
            if isinstance(event, Report) and (event.is_new or event.done == event.tasks):
                ray.train.report(
                    {"task": event.done, **flat_metrics(event.results[0])},
                    ray.train.Checkpoint.from_directory(scratch) if distributed.rank() == 0 else None,
                    checkpoint_upload_fn=upload,
                    delete_local_checkpoint_after_upload=False,
                )


class _Uploader:
    """Each checkpoint is whole. On a disk, earlier tasks' files are hard links, so they are stored once."""

    def __init__(self) -> None:
        self._previous: Folder | None = None

    def __call__(self, checkpoint: ray.train.Checkpoint, name: str) -> ray.train.Checkpoint:
        storage = ray.train.get_context().get_storage()
        target = Folder(storage.storage_filesystem, storage.build_checkpoint_path_from_name(name))
        for file in filter(Path.is_file, Path(checkpoint.path).rglob("*")):
            relative = file.relative_to(checkpoint.path).as_posix()
            if not (relative.startswith("checkpoints/") and self._link(relative, target)):
                target.write(relative, file.read_bytes())
        self._previous = target
        return ray.train.Checkpoint(target.path, target.system)

    def _link(self, name: str, target: Folder) -> bool:
        if not (self._previous and target.is_local):
            return False
        Path(target.path, name).parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(Path(self._previous.path, name), Path(target.path, name))
        except OSError:  # The task is new, or the file system has no links.
            return False
        return True


def job_events(job: Mapping[str, Any], device: torch.device) -> Generator[Progress | Report, None, None]:
    """Run a job in this process. A job is plain data: `configs`, `output`, `folder`, `is_single` and resources."""
    torch.set_num_threads(job["threads"])
    configs = [Config.from_flat(values) for values in job["configs"]]
    if job["is_single"]:
        return run_single(configs[0], Folder.at(job["output"]), device)
    return run(configs, Folder.at(job["output"]) / job["folder"], device)


class _Relay:
    """Carries events from the first worker to whoever runs the trainer, and the order to stop back."""

    def __init__(self) -> None:
        self._events: list[Any] = []
        self._is_stopped = False

    def post(self, event: Any) -> bool:
        self._events.append(event)
        return self._is_stopped

    def take(self) -> list[Any]:
        events, self._events = self._events, []
        return events

    def stop(self) -> None:
        self._is_stopped = True


def _relayed_worker(config: dict[str, Any]) -> None:
    def post(event: Any) -> bool:
        return bool(ray.get(config["relay"].post.remote(event)))

    try:
        with closing(job_events(config["job"], ray.train.torch.get_device())) as events:
            for event in events:
                if distributed.from_first(partial(post, event)):
                    return
    except LASTING_ERRORS as error:
        post(error)
        raise


def _fit(job: Mapping[str, Any], relay: Any, failures: list[BaseException]) -> None:
    gpus = job["gpus"]
    try:
        with tempfile.TemporaryDirectory(prefix="grlora-") as unused_storage:
            ray.train.torch.TorchTrainer(
                _relayed_worker,
                train_loop_config={"job": dict(job), "relay": relay},
                scaling_config=ray.train.ScalingConfig(
                    num_workers=job["workers"],
                    use_gpu=gpus > 0,
                    resources_per_worker={"CPU": job["threads"]} | ({"GPU": gpus} if gpus else {}),
                ),
                # NCCL refuses two workers on one GPU.
                torch_config=ray.train.torch.TorchConfig(backend="nccl" if gpus >= 1 else "gloo"),
                run_config=ray.train.RunConfig(storage_path=unused_storage),
            ).fit()
    except Exception as error:
        failures.append(error)


def distributed_events(job: Mapping[str, Any]) -> Generator[Progress | Report, None, None]:
    """`job_events` on Ray Train workers. It resumes after a lost worker, and closing it stops them."""
    for _ in range(ATTEMPTS):
        relay: Any = ray.remote(_Relay).options(num_cpus=0).remote()
        failures: list[BaseException] = []
        thread = threading.Thread(target=_fit, args=(job, relay, failures), daemon=True)
        thread.start()
        try:
            is_running = True
            while is_running:
                thread.join(0.2)
                is_running = thread.is_alive()
                for event in ray.get(relay.take.remote()):
                    if isinstance(event, BaseException):
                        thread.join()
                        raise event
                    yield event
        except GeneratorExit:
            # Train frees its placement group only if `fit` returns.
            ray.get(relay.stop.remote())
            thread.join()
            raise
        if not failures:
            return
    raise failures[0]
