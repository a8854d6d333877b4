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
from grlora.methods.base import FittedHead
from grlora.plan import absolute_paths, check, require_read
from grlora.plan.stored import own_parts
from grlora.saved.files import DESCRIPTION, HEAD, read_description, stored_model_config, task_file, write_model
from grlora.saved.model import Model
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
ONE_TASK |= {"data.stop_after": None}
# How the model's own images were found and limited says nothing about the new ones.
ALL_IMAGES: dict[str, Any] = {"data.layout": "auto", "data.label_column": None}
ALL_IMAGES |= {"data.train_per_class": None, "data.val_per_class": None, "data.test_per_class": None}


class Added(NamedTuple):
    tasks: list[Task]
    accuracies: list[float]  # On the new tasks' test images.


def _config(source: Folder, changes: Mapping[str, Any], trust_code: bool) -> Config:
    settings = read_description(source)["config"]
    if fixed := [key for key in changes if not key.startswith(CHANGEABLE)]:
        raise InputError(f"{fixed[0]} is part of the model. Only data.* and train.* can change for new classes.")
    kind, named = settings.get("projector.kind"), changes.get("projector.kind")
    if "projector.kind" not in own_parts(settings) and named not in (None, kind):
        raise InputError(f"The model's projector is {kind}, and that cannot change.")
    if "projector.kind" in own_parts(settings) and not named and "sha256" not in read_description(source):
        raise InputError(
            f"The model does not hold its projector's file. If you trust it, add --set projector.kind={kind}"
        )
    stored = stored_model_config(source, trust_code, named)
    if stored.parts["method"].keeps_images:
        raise InputError(f"method={stored.method} learns from old images, which a saved model does not hold.")
    is_validated = changes.get("train.schedule", stored.train.schedule) == "plateau"
    validation = {"data.validation": (stored.data.validation or 0.1) if is_validated else 0}
    config = stored.replace(ONE_TASK | ALL_IMAGES | validation | absolute_paths(changes))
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
    source: Folder, changes: Mapping[str, Any], output: Folder, device: torch.device, trust_code: bool
) -> Generator[str | Progress | Added, None, None]:
    """Learn the classes at `changes["data.path"]`, and write `output/model`. It resumes as a run does.

    It yields a summary of the data, then its progress, and last what was added.
    """
    config = _config(source, changes, trust_code)
    model = Model(source, config, device)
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
        state = model.head.tensors  # A head's file holds its state beside what was fitted to that.
        for task in stream:
            for done, _ in advance(method, task, stream, checkpoints, trained):
                yield Progress(done - len(earlier), len(stream))
            if method.observes(config):
                state = method.observe(config, state, method.observation(task))
            task.train.store.release()
        head = FittedHead(config, state | method.fit_head(config, state))
        names = [task.class_names for task in (*earlier, *stream)]
        records = chain(
            (source.read(task_file(task.index)) for task in earlier),
            (checkpoints.content(task.index) for task in stream),
        )
        settings = config.replace({"data.task_classes": names}).effective()
        precision = trained[-1]["environment"].get("precision")
        write_model(
            folder / "model", config, settings, inputs["weights"], names, records, pack(head.tensors), precision
        )
    yield Added(stream, accuracies(method, head, stream))
