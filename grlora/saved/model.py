"""A trained model: its folder, and predictions from it. The frozen backbone is not in the folder."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from grlora.backbones import Tensors
from grlora.config import Config
from grlora.data.catalog import Encoded
from grlora.data.decode import Decoded, collate, decode
from grlora.data.images import permute, prefetched
from grlora.data.pictures import UnreadableError
from grlora.data.stream import TaskInfo
from grlora.data.views import Views
from grlora.errors import InputError
from grlora.methods.base import FittedHead
from grlora.runtime.machine import default_device
from grlora.runtime.precision import before_recording, has_bf16
from grlora.saved.files import HEAD, model_folder, read_description, read_file, stored_model_config, task_file
from grlora.store.folder import Folder

PREDICTING = "drs"  # Only training uses a projector, so this one stands in for a user's own.
LEAST_COMPANY = 16
NO_STATISTICS = (
    "This model was saved without batch-norm statistics, so it takes them from the images that it is given: at least "
    f"{LEAST_COMPANY} different ones, in an even mix of the task's classes. Train it again, into a new --output, to "
    "predict images alone."
)


class Predicted(NamedTuple):
    label: str
    confidence: float


def _precision(setting: str, trained_in: str | None, device: torch.device) -> str:
    """A model predicts in the precision that it was trained in. Under `auto`, fp32 stands in where that is lacking."""
    if setting == "auto" and not has_bf16(device):
        return "fp32"
    return trained_in or before_recording(setting, device.type == "cuda")


class Model:
    """What `load` returns. `class_names` lists its classes, and `config` holds its settings."""

    def __init__(self, folder: Folder, config: Config, device: torch.device) -> None:
        description = read_description(folder)
        # Whatever its evaluation did, a saved model must not let an image's company change the answer.
        self.config = config.replace({"eval.batch_norm": "stored"})

        def tensors(name: str) -> Tensors:
            return {key: tensor.to(device) for key, tensor in read_file(folder, name, description).items()}

        precision = _precision(config.train.precision, description.get("precision"), device)
        self.method = self.config.parts["method"](self.config.replace({"train.precision": precision}), device)
        if self.method.check(self.config) != description["weights"]:
            raise InputError(
                f"{folder} was trained on other weights of {self.config.model.name} than model.weights="
                f"{self.config.model.weights}. Give the file whose SHA-256 begins {description['weights']}."
            )
        self.tasks: list[TaskInfo] = []
        for index, names in enumerate(description["tasks"]):
            first = self.tasks[-1].stop if self.tasks and self.config.data.stream != "permuted" else 0
            self.tasks.append(TaskInfo(index, first, names))
            self.method.absorb(self.tasks[-1], tensors(task_file(index)))
        self._names = [name for task in self.tasks for name in task.class_names]
        self.class_names = list(dict.fromkeys(self._names))  # Permuted tasks and domains repeat theirs.
        self.head = FittedHead(self.config, tensors(HEAD))
        self._views = Views(self.config, device)

    def predict(self, images: Iterable[Encoded | str], task: int | None = None) -> list[Predicted]:
        """Return a label and a confidence for each image.

        Args:
            images: Paths, files' bytes, PIL images, or uint8 arrays of shape (height, width[, channels]); or one such.
            task: The images' task, counted from 1. A small net needs it, and a ViT finds it by itself.

        Raises:
            InputError: If an image cannot be read.
        """
        return list(self.stream(images, task))

    def stream(self, images: Iterable[Encoded | str], task: int | None = None) -> Iterator[Predicted]:
        """`predict`, holding only a few batches in memory."""
        for outcome in self.attempts(images, task):
            if isinstance(outcome, UnreadableError):
                raise outcome
            yield outcome

    def attempts(
        self, images: Iterable[Encoded | str], task: int | None = None
    ) -> Iterator[Predicted | UnreadableError]:
        """`stream`, with the error in the place of each image that cannot be read."""
        if _is_one_image(images):
            images = [images]  # type: ignore[list-item]
        info, size = self._task(task), self.config.eval.batch_size
        remaining = (Path(image) if isinstance(image, str) else image for image in images)
        batches = iter(lambda: list(islice(remaining, size)), [])
        decoded = prefetched(lambda batch: list(map(self._decode, batch)), batches)
        needs_company = self.method.needs_company(info)
        for batch in [[image for part in decoded for image in part]] if needs_company else decoded:
            readable = [image for image in batch if not isinstance(image, UnreadableError)]
            answers = iter((self._in_company if needs_company else self._answers)(readable, info) if readable else ())
            yield from (image if isinstance(image, UnreadableError) else next(answers) for image in batch)

    def _decode(self, image: Encoded) -> Decoded | UnreadableError:
        try:
            return decode(image, self._views, is_checked=False)
        except UnreadableError as error:
            return error

    def _answers(self, images: Sequence[Decoded], task: TaskInfo | None) -> list[Predicted]:
        views = self._views
        inputs = views(collate(images, views).to(views.device))
        if task is not None and self.config.data.stream == "permuted":
            inputs = permute(inputs, task.permutation(self.config).to(views.device))
        (prediction,) = self.method.predict(inputs, [self.head], task)
        pairs = zip(prediction.labels.tolist(), prediction.confidences.tolist(), strict=True)
        return [Predicted(self._names[label], confidence) for label, confidence in pairs]

    def _in_company(self, images: Sequence[Decoded], task: TaskInfo | None) -> list[Predicted]:
        """For a model of format 1 with batch norm. Files are often sorted by class, so each batch takes every n-th."""
        if len({pixels.tobytes() for pixels, _ in images}) < LEAST_COMPANY:
            raise InputError(NO_STATISTICS)
        warnings.warn(NO_STATISTICS, stacklevel=2)
        count = -(-len(images) // max(self.config.eval.batch_size, 2 * LEAST_COMPANY))
        answers = [self._answers(images[start::count], task) for start in range(count)]
        return [answers[index % count][index // count] for index in range(len(images))]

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


def load_from(
    folder: Folder, device: str | None, weights: str | Path | None, trust_code: bool, pixel_max: float | None = None
) -> Model:
    changes = {"model.weights": weights and str(weights), "data.pixel_max": pixel_max}
    given = {key: value for key, value in changes.items() if value is not None}
    config = stored_model_config(folder, trust_code, PREDICTING).replace(given)
    return Model(folder, config, torch.device(device) if device else default_device())


def load(
    path: str | Path,
    device: str | None = None,
    weights: str | Path | None = None,
    pixel_max: float | None = None,
    *,
    trust_code: bool = False,
) -> Model:
    """Open a saved model.

    Args:
        path: A `model` folder, or the run's or study's that holds it. An `s3://` URI works too.
        device: Such as `cpu` or `cuda:1`. By default, a GPU if there is one.
        weights: A local copy of the backbone's safetensors file.
        pixel_max: Replaces the setting `data.pixel_max`, for images of more than 8 bits.
        trust_code: Run the plug-in method, head or router that the model holds. It can do anything that you can.

    Raises:
        InputError: If the model is missing or damaged, or the weights are not the ones that it was trained on.
    """
    return load_from(model_folder(path), device, weights, trust_code, pixel_max)
