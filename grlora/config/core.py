"""The settings that every run has. Each method, head, router and projector declares its own beside its code."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import field_validator

from grlora.config.section import Count, Positive, Section, Share, Weight, When, setting
from grlora.errors import redact


def _plain_location(location: str | None) -> str | None:
    if location and "\0" in location:
        raise ValueError("A path cannot hold a null character")
    if location and redact(location) != location:
        raise ValueError("Settings are published, so give credentials in the environment (AWS_ACCESS_KEY_ID)")
    return location


def _is_cut(values: Mapping[str, Any]) -> bool:
    """Whether the tasks are cut from an order of the classes."""
    return values["data.stream"] == "split" and not values["data.task_classes"]


_CUT = When("data.stream=split and no data.task_classes", _is_cut)
_ORDERED = When(_CUT.hint, lambda values: _is_cut(values) or values["data.stream"] == "permuted")
_COUNTED = When(_CUT.hint, lambda values: _ORDERED.holds(values) or values["data.stream"] == "superclass")
_HAS_PATH = When("data.path", lambda values: values["data.path"] is not None)
_PLATEAU = When("train.schedule=plateau", lambda values: values["train.schedule"] == "plateau")


def _stream(*kinds: str) -> When:
    return When(f"data.stream={' or '.join(kinds)}", lambda values: values["data.stream"] in kinds)


class Run(Section):
    prefix = ""

    method: str = setting("gr-lora", "The continual-learning method: a built-in name, or your own.")
    seed: int = setting(1993, "Seeds the class order, initialisation and sampling.", ge=0, lt=2**32)


class Data(Section):
    prefix = "data"

    source: Literal[
        "digits",
        "folder",
        "grocery",
        "cifar100",
        "mnist",
        "imagenet-r",
        "imagenet-a",
        "cub200",
        "mini-imagenet",
        "mixture",
    ] = setting("digits", "The data set. It decides what happens when `data.path` is not given.")
    path: str | None = setting(None, "Class folders, Parquet files or a label file; or an `s3://` URI.", min_length=1)
    layout: Literal["auto", "top-folders", "inner-folders"] = setting(
        "auto", "Which folders are the classes, where the files can be read in two ways.", when=_HAS_PATH
    )
    label_column: str | None = setting(
        None, "The column of a label or Parquet file that holds the classes.", when=_HAS_PATH
    )
    pixel_max: Positive | None = setting(None, "White in images of over 8 bits; null is 65535, or 1 for floats.")
    stream: Literal["split", "permuted", "superclass", "datasets", "domains"] = setting(
        "split", "A task is a group of classes, a pixel permutation, a CIFAR-100 superclass, a data set or a domain."
    )
    classes: Count | None = setting(None, "Use the first so many classes of the order; null is all.", when=_ORDERED)
    tasks: int = setting(
        5, "The number of tasks. Earlier tasks take the classes that are left over.", when=_COUNTED, ge=1, le=1000
    )
    stop_after: Count | None = setting(None, "Learn only the first so many of the tasks; null is all.")
    first_task: Count | None = setting(None, "Classes in the first task, when it is to be larger.", when=_CUT)
    order: Literal["seed", "natural"] | list[str] = setting(
        "seed",
        "The class order: `RandomState(seed).permutation`, the data set's own, or a list of names.",
        when=_ORDERED,
    )
    task_classes: list[list[str]] | None = setting(
        None, "The tasks themselves, as lists of class names.", when=_stream("split")
    )
    class_pool: Literal["all", "tuning", "confirmation"] = setting(
        "all", "Draw the classes from all of them, or from one of two fixed, disjoint halves.", when=_ORDERED
    )
    superclass_order: int = setting(
        1, "Which of CIFAR-100 Sup's five task orders.", when=_stream("superclass"), ge=1, le=5
    )
    datasets: list[str] = setting(
        [], "The folders inside `data.path`, one for each task.", when=_stream("datasets", "domains")
    )
    train_per_class: Count | None = setting(None, "Use the first so many training images of each class.")
    val_per_class: Count | None = setting(None, "Validate on so many images after those; no run trains on them.")
    test_per_class: Count | None = setting(None, "Use the first so many test images of each class.")
    validation: float = setting(
        0.0,
        "The share of each class's training images held out. A study holds out 0.1 if it has no others.",
        when=When("no data.val_per_class", lambda values: not values["data.val_per_class"]),
        ge=0,
        lt=1,
    )

    _check_path = field_validator("path")(_plain_location)

    @property
    def has_parts(self) -> bool:
        """Whether each task has a folder of its own."""
        return self.stream in ("datasets", "domains")


class Model(Section):
    prefix = "model"

    name: str = setting(
        "vit_tiny_patch16_224.augreg_in21k_ft_in1k", "A timm ViT, or `mlp`, `alexnet`, `lenet` or `resnet18`."
    )
    weights: str = setting("pretrained", "`pretrained`, `random`, or the path or URI of a safetensors file.")
    image_size: int = setting(224, "The side of the network's input, in pixels.", ge=2, le=2048)
    channels: int = setting(3, "1 reads images as grey, 3 as RGB.", ge=1, le=3)
    mean: float | list[float] = setting(
        0.5, "Subtracted from pixels in [0, 1]; one value, or one a channel. A timm ViT brings its own."
    )
    std: Positive | list[Positive] = setting(0.5, "Then divides them. A timm ViT brings its own.")

    _check_weights = field_validator("weights")(_plain_location)


class Augment(Section):
    prefix = "augment"

    crop_scale: Share = setting(1.0, "Training crops cover at least this share of the area; 1 is no crop.")
    crop_ratio: float = setting(
        1.0,
        "Their largest aspect ratio; 1 is square.",
        when=When("augment.crop_scale below 1", lambda values: values["augment.crop_scale"] < 1),
        ge=1,
    )
    flip: bool = setting(False, "Mirror half of the training images.")
    rand_operations: int = setting(0, "RandAugment's operations on each training image; 0 is none.", ge=0, le=16)
    rand_magnitude: int = setting(
        9,
        "Their strength, from 0 to 30.",
        when=When("augment.rand_operations=2", lambda values: values["augment.rand_operations"]),
        ge=0,
        le=30,
    )
    test_crop: Share | None = setting(
        1.0, "Test on a central square, of this share of the short side; null squashes the whole image."
    )
    test_interpolation: Literal["bilinear", "bicubic"] = setting("bilinear", "How test images are resized.")


class Eval(Section):
    prefix = "eval"

    every: int = setting(1, "Evaluate after every n-th task and the last; 0 is the last only.", stage="head", ge=0)
    batch_size: Count = setting(256, "Images in a batch without gradients.")
    batch_norm: Literal["stored", "batch"] = setting(
        "stored", "Evaluate batch norm with each task's stored statistics or, as GPM's authors do, the test batch's."
    )


class Train(Section):
    prefix = "train"

    epochs: Count = setting(5, "Epochs for each task.")
    lr: Positive = setting(2e-3, "The learning rate.")
    head_lr: Positive = setting(5e-3, "The learning rate of a ViT's cosine head.")
    batch_size: Count = setting(32, "The batch size over all workers together.")
    last_batch: Literal["weighted", "full"] = setting(
        "weighted", "An epoch's short last batch counts by its size or, as in most research code, as a full one."
    )
    optimizer: Literal["adam", "adamw", "sgd"] = setting("adam", "The optimiser, new for each task.")
    weight_decay: Weight = setting(
        0.0, "Of all that is trained: decoupled under `adamw`, and else added to the gradient."
    )
    warmup: float = setting(0.0, "The share of each task's steps over which the rate rises linearly.", ge=0, lt=1)
    momentum: float = setting(
        0.0,
        "SGD's momentum.",
        when=When("train.optimizer=sgd", lambda values: values["train.optimizer"] == "sgd"),
        ge=0,
        lt=1,
    )
    schedule: Literal["cosine", "constant", "plateau"] = setting(
        "cosine", "`cosine` moves by step; `plateau` follows the validation loss and keeps the best weights."
    )
    patience: Count = setting(6, "Epochs without a better validation loss before the rate falls.", when=_PLATEAU)
    lr_divisor: float = setting(2.0, "What the rate is then divided by.", when=_PLATEAU, gt=1)
    min_lr: Positive = setting(1e-5, "Training ends when the rate falls below this.", when=_PLATEAU)
    precision: Literal["auto", "fp32", "bf16", "bf16-mixed"] = setting(
        "auto", "Of a ViT's passes; `auto` is bf16 where the hardware has it. `bf16-mixed` keeps the tokens in fp32."
    )
    compile: bool = setting(False, "On CUDA, compile a ViT's blocks for training.")


CORE: list[type[Section]] = [Run, Data, Model, Augment, Eval, Train]
# Their values are names, which YAML must not turn into numbers, dates or truth values.
NAME_KEYS = {
    "method",
    "projector.kind",
    "head.kind",
    "routing.kind",
    "data.path",
    "data.label_column",
    "model.name",
    "model.weights",
}
# The same for lists of names, with the number of lists that a name lies in.
NAME_LIST_KEYS = {"data.order": 1, "data.datasets": 1, "data.task_classes": 2}
