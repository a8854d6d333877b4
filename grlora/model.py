"""A trained model: its folder, and predictions from it. The frozen backbone is not in the folder."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError

from grlora.checkpoints import Checkpoints, pack, task_name, unpack
from grlora.config import Config
from grlora.data.catalog import Encoded
from grlora.data.decode import collate, decode
from grlora.data.images import permute, prefetched
from grlora.data.stream import TaskInfo
from grlora.data.views import Views
from grlora.errors import InputError
from grlora.methods import method_class
from grlora.methods.base import BUFFER, Head
from grlora.models import Tensors
from grlora.storage import Folder

FORMAT = 1


def model_config(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key != "data.path"}


def write_model(
    target: Folder,
    settings: Mapping[str, Any],
    weights: str,
    tasks: list[list[str]],
    records: Iterable[bytes],
    head: bytes,
) -> None:
    """`model.json` is written last, so a folder that has one is whole."""
    replaced = method_class(Config.from_flat(settings)).replaced
    target.delete()
    for index, content in enumerate(records):
        dropped = (BUFFER, *(replaced if index < len(tasks) - 1 else ()))
        kept = {name: tensor for name, tensor in unpack(content).items() if not name.startswith(dropped)}
        target.write(f"{task_name(index)}.safetensors", pack(kept))
    target.write("head.safetensors", head)
    target.write_json(
        "model.json", {"format": FORMAT, "config": model_config(settings), "weights": weights, "tasks": tasks}
    )


def export_model(run: Folder, head_key: str, result: dict[str, Any], weights: str, target: Folder) -> None:
    records = map(Checkpoints(run).content, range(result["tasks"]))
    head = (run / "heads").read(f"{head_key}.safetensors")
    write_model(target, result["config"], weights, result["task_classes"], records, head)


def model_folder(path: str | Path) -> Folder:
    """A model's own folder, given that or its run's or study's."""
    folder = Folder.at(path)
    return folder / "model" if folder.has("model/model.json") else folder


class Predicted(NamedTuple):
    label: str
    confidence: float


class Model:
    def __init__(self, folder: Folder, device: torch.device, changes: Mapping[str, Any]) -> None:
        description = folder.read_versioned("model.json", FORMAT)
        self.config = Config.from_flat(description["config"] | dict(changes))
        self.method = method_class(self.config)(self.config, device)
        if self.method.check(self.config) != description["weights"]:
            raise InputError(
                f"{folder} was trained on other weights of {self.config.model.name} than model.weights="
                f"{self.config.model.weights}. Give the file whose SHA-256 begins {description['weights']}."
            )
        self.tasks: list[TaskInfo] = []
        for index, names in enumerate(description["tasks"]):
            first = self.tasks[-1].stop if self.tasks and self.config.data.stream != "permuted" else 0
            self.tasks.append(TaskInfo(index, first, names))
            self.method.absorb(self.tasks[-1], _read_tensors(folder, task_name(index), device))
        self.class_names = [name for task in self.tasks for name in task.class_names][: self.tasks[-1].stop]
        self._head = Head(self.config, _read_tensors(folder, "head", device))
        self._views = Views(self.config, device)

    def predict(self, images: Iterable[Encoded | str], task: int | None = None) -> list[Predicted]:
        """A label and a confidence for each path, PIL image, file's bytes or uint8 array.

        A small net needs the images' `task`, counted from 1. A ViT finds the task by itself.
        """
        return list(self.stream(images, task))

    def stream(self, images: Iterable[Encoded | str], task: int | None = None) -> Iterator[Predicted]:
        """`predict`, holding only a few batches in memory."""
        if _is_one_image(images):
            images = [images]  # type: ignore[list-item]
        info, views = self._task(task), self._views
        remaining = (Path(image) if isinstance(image, str) else image for image in images)
        batches = iter(lambda: list(islice(remaining, self.config.eval.batch_size)), [])
        for pixels in prefetched(lambda batch: collate([decode(image, views) for image in batch], views), batches):
            inputs = views(pixels.to(views.device))
            if info is not None and self.config.data.stream == "permuted":
                inputs = permute(inputs, info.permutation(self.config).to(views.device))
            (prediction,) = self.method.predict(inputs, [self._head], info)
            for label, confidence in zip(prediction.labels.tolist(), prediction.confidences.tolist(), strict=True):
                yield Predicted(self.class_names[label], confidence)

    def _task(self, task: int | None) -> TaskInfo | None:
        if not self.method.needs_task:
            if task is not None:
                raise InputError(f"A {self.config.method} model finds the task by itself. Leave the task out.")
            return None
        if task is None or not 1 <= task <= len(self.tasks):
            raise InputError(f"A {self.config.method} model needs the images' task, from 1 to {len(self.tasks)}.")
        return self.tasks[task - 1]


def _is_one_image(images: object) -> bool:
    if isinstance(images, np.ndarray) and images.dtype == np.uint8:
        return images.ndim == 2 or (images.ndim == 3 and images.shape[2] in (3, 4))
    return isinstance(images, str | bytes | Path) or not isinstance(images, Iterable)


def _read_tensors(folder: Folder, name: str, device: torch.device) -> Tensors:
    try:
        return {key: tensor.to(device) for key, tensor in unpack(folder.read(f"{name}.safetensors")).items()}
    except (OSError, SafetensorError) as error:
        raise InputError(f"{folder}/{name}.safetensors is missing or damaged ({error}).") from None


def default_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def load(path: str | Path, device: str | None = None, weights: str | Path | None = None) -> Model:
    """Open a run's or a study's `model` folder. `weights` is a local copy of the backbone's safetensors file."""
    changes = {"model.weights": str(weights)} if weights else {}
    return Model(model_folder(path), torch.device(device) if device else default_device(), changes)
