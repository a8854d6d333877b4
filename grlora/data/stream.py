"""Cut data sets into a sequence of tasks."""

import hashlib
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from grlora.config import Config
from grlora.config.core import Data
from grlora.data.catalog import Catalog, Samples
from grlora.data.images import Images, PixelStore
from grlora.data.names import name_key
from grlora.data.sources import catalogs
from grlora.data.summary import SPLIT_TITLES, summary
from grlora.data.superclasses import SUPERCLASSES, TASK_ORDERS
from grlora.data.views import Views
from grlora.errors import InputError, listed, unknown


def decoded_budget(device: torch.device) -> int:
    """Bytes of decoded images kept for the current task, and as many again for each evaluated split."""
    return torch.cuda.get_device_properties(device).total_memory // 12 if device.type == "cuda" else 2**31


@dataclass(frozen=True)
class TaskInfo:
    """What a model knows of a task."""

    index: int
    first: int  # The place of its first class among all the stream's classes.
    class_names: list[str]

    @property
    def stop(self) -> int:
        return self.first + len(self.class_names)

    def random(self, seed: int, purpose: str, *more: int) -> np.random.Generator:
        """A generator that depends on nothing drawn before, so that resuming cannot change it."""
        return np.random.default_rng([seed, self.index, zlib.crc32(purpose.encode()), *more])

    def torch_seed(self, seed: int, purpose: str, *more: int) -> int:
        return int(self.random(seed, purpose, *more).integers(2**63))

    def permutation(self, config: Config) -> torch.Tensor:
        """(1, pixels): their order, when the stream is permuted."""
        return torch.from_numpy(self.random(config.seed, "pixels").permutation(config.model.image_size**2))[None]


@dataclass(frozen=True)
class Task(TaskInfo):
    classes: list[int]  # The data set's own labels.
    train: Images
    test: Images
    val: Images | None

    @classmethod
    def joined(cls, tasks: Sequence["Task"]) -> "Task":
        """All the tasks as one, in the place of the last."""
        stop, vals = tasks[-1].stop, [task.val for task in tasks if task.val is not None]
        return cls(
            tasks[-1].index,
            0,
            [name for task in tasks for name in task.class_names][:stop],
            [label for task in tasks for label in task.classes][:stop],
            Images.joined([task.train for task in tasks]),
            Images.joined([task.test for task in tasks]),
            Images.joined(vals) if vals else None,
        )


def _labels_of(names: list[str], catalog: Catalog, key: str) -> list[int]:
    label_of = {name_key(name): label for label, name in enumerate(catalog.class_names)}
    labels: dict[int, None] = {}
    for name in names:
        if name_key(name) not in label_of:
            raise unknown(f"class in {key}:", name, catalog.class_names)
        if (label := label_of[name_key(name)]) in labels:
            raise InputError(f"{key} names the class {name!r} twice.")
        labels[label] = None
    return list(labels)


def class_order(config: Config, catalog: Catalog) -> list[int]:
    data, count = config.data, len(catalog.class_names)
    if isinstance(data.order, list):
        order = _labels_of(data.order, catalog, "data.order")
    elif data.order == "seed":
        order = np.random.RandomState(config.seed).permutation(count).tolist()
    else:
        order = list(range(count))
    if data.class_pool != "all":
        tuning = set(np.random.RandomState(0).permutation(count)[: count // 2].tolist())
        order = [label for label in order if (label in tuning) == (data.class_pool == "tuning")]
    if (data.classes or 1) > len(order):
        pool = "" if data.class_pool == "all" else f" in the {data.class_pool} half"
        raise InputError(f"data.classes={data.classes}, but there are only {len(order)} classes{pool}.")
    return order[: data.classes]


def _task_classes(config: Config, catalog: Catalog) -> list[list[int]]:
    data = config.data
    if data.has_parts:
        return [list(range(len(catalog.class_names)))]
    if data.stream == "permuted":
        return [class_order(config, catalog)] * data.tasks
    if data.stream == "superclass":
        if data.tasks > len(SUPERCLASSES):
            raise InputError(f"data.tasks={data.tasks}, but CIFAR-100 has {len(SUPERCLASSES)} superclasses.")
        by_label = sorted(name for names in SUPERCLASSES for name in names)
        if len(catalog.class_names) != len(by_label):
            raise InputError(f"data.stream=superclass needs CIFAR-100, not {len(catalog.class_names)} classes.")
        order = TASK_ORDERS[data.superclass_order - 1][: data.tasks]
        return [[by_label.index(name) for name in SUPERCLASSES[index]] for index in order]
    if data.task_classes:
        if not all(data.task_classes):
            raise InputError("data.task_classes holds a task with no classes.")
        labels = iter(_labels_of([name for task in data.task_classes for name in task], catalog, "data.task_classes"))
        return [[next(labels) for _ in task] for task in data.task_classes]
    order = class_order(config, catalog)
    groups = [order[: data.first_task]] if data.first_task else []
    rest, tasks = order[data.first_task or 0 :], data.tasks - len(groups)
    if not 1 <= tasks <= len(rest):
        first = f" with data.first_task={data.first_task}" if data.first_task else ""
        raise InputError(f"{len(order)} classes cannot fill data.tasks={data.tasks}{first}. Change data.tasks.")
    return groups + [group.tolist() for group in np.array_split(rest, tasks)]


def _splits(data: Data, catalog: Catalog) -> dict[str, Samples]:
    splits = {
        "train": catalog.train.per_class(0, data.train_per_class),
        "test": catalog.test.per_class(0, data.test_per_class),
    }
    if catalog.val is not None:
        splits["val"] = catalog.val.per_class(0, data.val_per_class)
    elif data.val_per_class:
        if not data.train_per_class:
            raise InputError("data.val_per_class takes the images after data.train_per_class. Set both, or neither.")
        later = catalog.train.per_class(data.train_per_class, data.train_per_class + data.val_per_class)
        splits["val"] = later[~np.isin(later.digests, splits["train"].digests)]
    elif data.validation:
        splits["train"], splits["val"] = splits["train"].hold_out(data.validation)
    return splits


def _images(samples: Samples, classes: list[int], first: int, views: Views, budget: int, is_train: bool) -> Images:
    samples = samples[np.isin(samples.labels, classes)]
    # Files are often sorted by class, and nets with batch statistics need mixed batches.
    samples = samples[np.lexsort((samples.labels, samples.digests))]
    place = np.zeros(max(classes) + 1, np.int64)
    place[classes] = first + np.arange(len(classes))
    return Images(
        PixelStore([samples], views, budget, is_train), torch.from_numpy(place[samples.labels]).to(views.device)
    )


def _require_images(info: TaskInfo, images: dict[str, Images], may_lack_val: bool) -> None:
    present = set(images["train"].labels.tolist())
    if absent := [name for place, name in enumerate(info.class_names, info.first) if place not in present]:
        raise InputError(f"No training image is left for {listed(absent)}: its images are also in other classes.")
    for name, part in images.items():
        if not len(part) and not (name == "val" and may_lack_val):
            raise InputError(
                f"Task {info.index + 1} ({listed(info.class_names)}) has no {name} images. Its classes need more."
            )


def build_stream(config: Config, device: torch.device, earlier: Sequence[TaskInfo] = ()) -> list[Task]:
    """The tasks, numbered to follow `earlier`. No image is read until a batch is asked for."""
    views, data = Views(config, device), config.data
    plan = [(catalog, _splits(data, catalog), _task_classes(config, catalog)) for catalog in catalogs(data)]
    count = sum(len(groups) for _, _, groups in plan)
    if not count:
        raise InputError(f"data.stream={data.stream} needs data.datasets: the folders inside data.path.")
    is_permuted = data.stream == "permuted"
    tasks: list[Task] = []
    for catalog, splits, groups in plan:
        for classes in groups:
            first = (tasks or earlier)[-1].stop if (tasks or earlier) and not is_permuted else 0
            info = TaskInfo(len(earlier) + len(tasks), first, [catalog.class_names[label] for label in classes])
            if not (is_permuted and tasks):  # Permuted tasks share their pixels.
                budget = decoded_budget(device)
                images = {
                    name: _images(
                        samples, classes, first, views, budget // (1 if name == "train" else count), name == "train"
                    )
                    for name, samples in splits.items()
                }
                # A published validation split need not cover every class.
                _require_images(info, images, may_lack_val=catalog.val is not None)
            if is_permuted:
                permutation = info.permutation(config)
                images = {
                    name: Images(part.store, part.labels, permutation.to(device)) for name, part in images.items()
                }
            tasks.append(
                Task(info.index, first, info.class_names, classes, images["train"], images["test"], images.get("val"))
            )
    if (data.stop_after or 0) > len(tasks):
        raise InputError(f"The stream has {len(tasks)} tasks, so it cannot stop after {data.stop_after}.")
    return tasks[: data.stop_after]


def stream_summary(data: Data, tasks: Sequence[Task]) -> str:
    """One line on the classes and images that the tasks take from the data."""
    distinct = tasks[:1] if data.stream == "permuted" else tasks
    used = {split: sum(len(getattr(task, split) or ()) for task in distinct) for split in SPLIT_TITLES}
    return summary(catalogs(data), sum(len(task.classes) for task in distinct), used)


def same_classes(tasks: Sequence[TaskInfo]) -> list[int]:
    """For each of the tasks' classes, the place of the first class of that name. Only domains repeat a name."""
    first: dict[str, int] = {}
    names = (name for task in tasks for name in task.class_names)
    return [first.setdefault(name_key(name), place) for place, name in enumerate(names)]


def data_fingerprint(data: Data) -> str:
    return hashlib.sha256("".join(catalog.fingerprint for catalog in catalogs(data)).encode()).hexdigest()[:16]
