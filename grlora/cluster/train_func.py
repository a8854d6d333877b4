"""The task loop as a Ray Train function, for users' own trainers."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ray
import ray.train
import ray.train.torch

from grlora import distributed
from grlora.cluster.private import checkpoint_folder
from grlora.loop import Report, run_single
from grlora.loop.result import flat_metrics
from grlora.loop.single import config_for, kept_defaults
from grlora.settings import data_summary
from grlora.store.folder import Folder


def train_func(config: Mapping[str, Any]) -> None:
    """Train one run inside a `TorchTrainer`. `config` holds a `preset` and settings by their dotted keys.

    After each task it reports the metrics so far and a checkpoint to resume from.
    The last checkpoint also holds `result.json` and `model/`.
    """
    values = dict(config)  # It must have no default: Ray Train would then call this without it.
    with tempfile.TemporaryDirectory(prefix="grlora-") as scratch:
        if (earlier := ray.train.get_checkpoint()) and distributed.rank() == 0:
            earlier.to_directory(scratch)
        kept = distributed.from_first(lambda: kept_defaults(Folder.at(scratch)))
        settings, upload = config_for(values.pop("preset", None), values, kept), _Uploader()
        if distributed.rank() == 0:
            print(data_summary(settings), flush=True)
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
