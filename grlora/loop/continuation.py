"""Add classes to a saved model, without any of the images that it has learnt."""

import hashlib
from collections.abc import Generator, Mapping
from itertools import chain
from typing import Any, NamedTuple

import torch

from grlora.config import Config
from grlora.data.names import name_key
from grlora.data.stream import Task, build_stream, stream_summary
from grlora.errors import InputError, listed
from grlora.loop.evaluate import accuracies
from grlora.loop.fit import Progress
from grlora.loop.run import advance
from grlora.loop.single import claim
from grlora.methods import method_class
from grlora.methods.base import Head
from grlora.projectors import PROJECTORS
from grlora.saved.files import DESCRIPTION, HEAD, read_description, task_file, write_model
from grlora.saved.model import Model
from grlora.settings import check, effective, require_read, with_absolute_paths
from grlora.store.checkpoints import Checkpoints, pack
from grlora.store.folder import Folder
from grlora.store.lease import leased

CHANGEABLE = ("data.", "train.", "model.weights", "projector.kind")
# Unless the user says otherwise, the new classes are one task.
ONE_TASK: dict[str, Any] = {
    "data.source": "folder",
    "data.stream": "split",
    "data.order": "natural",
    "data.class_pool": "all",
}
ONE_TASK |= {"data.tasks": 1, "data.classes": None, "data.first_task": None, "data.task_classes": None}
# How the model's own images were found and limited says nothing about the new ones.
ALL_IMAGES: dict[str, Any] = {"data.layout": "auto", "data.label_column": None}
ALL_IMAGES |= {"data.train_per_class": None, "data.val_per_class": None, "data.test_per_class": None}


class Added(NamedTuple):
    tasks: list[Task]
    accuracies: list[float]  # On the new tasks' test images.


def _config(stored: Config, changes: Mapping[str, Any]) -> Config:
    if method_class(stored).keeps_images:
        raise InputError(f"method={stored.method} learns from old images, which a saved model does not hold.")
    if fixed := [key for key in changes if not key.startswith(CHANGEABLE)]:
        raise InputError(f"{fixed[0]} is part of the model. Only data.* and train.* can change for new classes.")
    kind = stored.projector.kind
    if kind not in PROJECTORS and "projector.kind" not in changes:  # A model's files must never choose code to run.
        raise InputError(f"The model has a projector of its own. If you trust it, add --set projector.kind={kind}")
    if kind in PROJECTORS and changes.get("projector.kind", kind) != kind:
        raise InputError(f"The model's projector is {kind}, and that cannot change.")
    is_validated = changes.get("train.schedule", stored.train.schedule) == "plateau"
    validation = {"data.validation": (stored.data.validation or 0.1) if is_validated else 0}
    config = with_absolute_paths(stored.replace(ONE_TASK | ALL_IMAGES | validation | dict(changes)))
    if "permuted" in (stored.data.stream, config.data.stream):
        raise InputError("A permuted stream has one head for one set of classes, so it cannot take new ones.")
    require_read(changes, [config])
    return config


def _require_new(stream: list[Task], model: Model) -> None:
    known = set(map(name_key, model.class_names))
    names = [name for task in stream for name in task.class_names]
    if again := [name for name in names if name_key(name) in known]:
        raise InputError(f"The model already has {listed(again)}. It learns each class once, so give only new ones.")


def add_classes(
    source: Folder, changes: Mapping[str, Any], output: Folder, device: torch.device
) -> Generator[str | Progress | Added, None, None]:
    """Learn the classes at `changes["data.path"]`, and write `output/model`. It resumes as a run does.

    It yields a summary of the data, then its progress, and last what was added.
    """
    config = _config(Config.from_flat(read_description(source)["config"]), changes)
    model = Model(source, device, config.flat())
    method, earlier = model.method, model.tasks
    stream = build_stream(config, device, earlier)
    _require_new(stream, model)
    origin = hashlib.sha256(source.read(DESCRIPTION) + source.read(HEAD)).hexdigest()[:16]
    inputs = check(config) | {"model": origin}
    with leased(output, "run.json") as folder:
        claim(config, inputs, folder)
        yield stream_summary(config.data, stream)
        checkpoints = Checkpoints(folder)
        trained: list[dict[str, Any]] = []
        for task in stream:
            for done, _ in advance(method, task, stream, checkpoints, trained):
                yield Progress(done - len(earlier), len(stream))
        head = Head(config, method.fit_head(config))
        names = [task.class_names for task in (*earlier, *stream)]
        records = chain(
            (source.read(task_file(task.index)) for task in earlier),
            (checkpoints.content(task.index) for task in stream),
        )
        settings = effective(config.replace({"data.task_classes": names}))
        write_model(folder / "model", settings, inputs["weights"], names, records, pack(head.tensors))
    yield Added(stream, accuracies(method, head, stream))
