"""The task loop as a Ray Train function, for users' own trainers."""

import os
import re
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray
import ray.train
import ray.train.torch

from grlora.cluster.private import checkpoint_folder
from grlora.config import Config, flatten
from grlora.errors import InputError
from grlora.loop import Report, run_single
from grlora.loop.result import flat_metrics
from grlora.loop.single import claim, config_for, kept_defaults
from grlora.plan import check, data_summary, with_validation
from grlora.runtime import distributed
from grlora.store.folder import Folder

if TYPE_CHECKING:
    from grlora.tracking.entries import TrackedRun


def train_func(config: Mapping[str, Any]) -> None:
    """Train one run inside a `TorchTrainer`, which calls this in each worker.

    After each task it reports `task`, the metrics so far, and a checkpoint to resume from. The last checkpoint also
    holds `result.json` and `model/`. Choose between runs by `val_last`, never by `test_last`.

    Args:
        config: The `train_loop_config`: settings by their dotted keys, with paths in full, and optionally a `preset`
            and `mlflow`, the URI of a store to log the run to. Unless there is validation data, or `data.validation`
            is given, 10% of the training images are held out.
    """
    values = flatten(config)  # `config` must have no default: Ray Train would then call this without it.
    preset, uri = values.pop("preset", None), values.pop("mlflow", None)
    with tempfile.TemporaryDirectory(prefix="grlora-") as scratch, ExitStack() as stack:
        folder, is_first, tracked = Folder.at(scratch), distributed.rank() == 0, None
        if (earlier := ray.train.get_checkpoint()) and is_first:
            earlier.to_directory(scratch)
        kept = distributed.from_first(lambda: kept_defaults(folder))
        settings, upload = config_for(preset, values, kept), _Uploader()
        settings = settings if kept else with_validation(settings, values)
        if is_first:
            print(data_summary(settings), flush=True)
        if is_first and uri:
            tracked = stack.enter_context(_tracked_run(settings, folder, uri).running())
        for event in run_single(settings, folder, ray.train.torch.get_device()):
            if isinstance(event, Report) and (event.is_new or event.done == event.tasks):
                if tracked:
                    tracked.report(event.results[0])
                ray.train.report(
                    {"task": event.done, **flat_metrics(event.results[0])},
                    ray.train.Checkpoint.from_directory(scratch) if is_first else None,
                    checkpoint_upload_fn=upload,
                    delete_local_checkpoint_after_upload=False,
                )


def _tracked_run(config: Config, folder: Folder, uri: Any) -> "TrackedRun":
    from grlora.tracking import check_store
    from grlora.tracking.entries import TrackedRun

    if not isinstance(uri, str) or re.match(r"sqlite:///[^/]", uri):  # Workers have working folders of their own.
        raise InputError(f"mlflow={uri!r} must be a server's address, or sqlite:////FULL/PATH/mlflow.db.")
    check_store(uri)
    name = ray.train.get_context().get_experiment_name()
    return TrackedRun(config, name, folder, claim(config, check(config), folder), uri)


class _Uploader:
    """Each checkpoint is whole. On a disk, earlier tasks' files are hard links, so they are stored once."""

    def __init__(self) -> None:
        self._previous: Folder | None = None

    def __call__(self, checkpoint: ray.train.Checkpoint, name: str) -> ray.train.Checkpoint:
        target = checkpoint_folder(name)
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
