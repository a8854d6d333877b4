"""Every setting, with its type, default and help text."""

import json
import re
import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator
from pydantic.fields import FieldInfo

from grlora.errors import InputError, redact, unknown

Count = Annotated[int, Field(ge=1, le=10**7)]
Positive = Annotated[float, Field(gt=0)]
Weight = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(gt=0, le=1)]


def setting(default: Any, help: str, **limits: Any) -> Any:
    return Field(default, description=help, **limits)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_truth_values_as_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation is not bool:
            raise ValueError("Input should not be true or false")
        return value

    @field_validator("path", "weights", check_fields=False)
    @classmethod
    def _refuse_credentials(cls, location: str | None) -> str | None:
        if location and "\0" in location:
            raise ValueError("A path cannot hold a null character")
        if location and redact(location) != location:
            raise ValueError("Settings are published, so give credentials in the environment (AWS_ACCESS_KEY_ID)")
        return location


class Data(Section):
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
        "auto", "Which folders are the classes, where the files can be read in two ways."
    )
    label_column: str | None = setting(None, "The column of a label or Parquet file that holds the classes.")
    pixel_max: Positive | None = setting(None, "White in images of over 8 bits; null is 65535, or 1 for floats.")
    stream: Literal["split", "permuted", "superclass", "datasets", "domains"] = setting(
        "split", "A task is a group of classes, a pixel permutation, a CIFAR-100 superclass, a data set or a domain."
    )
    classes: Count | None = setting(None, "Use the first so many classes of the order; null is all.")
    tasks: int = setting(5, "The number of tasks. Earlier tasks take the classes that are left over.", ge=1, le=1000)
    first_task: Count | None = setting(None, "Classes in the first task, when it is to be larger.")
    order: Literal["seed", "natural"] | list[str] = setting(
        "seed", "The class order: `RandomState(seed).permutation`, the data set's own, or a list of names."
    )
    task_classes: list[list[str]] | None = setting(None, "The tasks themselves, as lists of class names.")
    class_pool: Literal["all", "tuning", "confirmation"] = setting(
        "all", "Draw the classes from all of them, or from one of two fixed, disjoint halves."
    )
    superclass_order: int = setting(1, "Which of CIFAR-100 Sup's five task orders.", ge=1, le=5)
    datasets: list[str] = setting([], "The folders inside `data.path`, one for each task.")
    train_per_class: Count | None = setting(None, "Use the first so many training images of each class.")
    val_per_class: Count | None = setting(None, "Validate on so many images after those; no run trains on them.")
    test_per_class: Count | None = setting(None, "Use the first so many test images of each class.")
    validation: float = setting(
        0.0, "The share of each class's training images held out. Studies make it 0.1 if it is 0.", ge=0, lt=1
    )

    @property
    def has_parts(self) -> bool:
        """Whether each task has a folder of its own."""
        return self.stream in ("datasets", "domains")


class Model(Section):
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


class Augment(Section):
    crop_scale: Share = setting(1.0, "Training crops cover at least this share of the area; 1 is no crop.")
    crop_ratio: float = setting(1.0, "Their largest aspect ratio; 1 is square.", ge=1)
    flip: bool = setting(False, "Mirror half of the training images.")
    test_crop: Share | None = setting(
        1.0, "Test on a central square, of this share of the short side; null squashes the whole image."
    )
    test_interpolation: Literal["bilinear", "bicubic"] = setting("bilinear", "How test images are resized.")


class Lora(Section):
    rank: int = setting(10, "The rank r.", ge=1, le=4096)
    alpha: Positive | None = setting(None, "The update is scaled by alpha / r; null makes that 1.")
    targets: list[Literal["query", "key", "value"]] = setting(
        ["key", "value"], "The attention weights that are adapted.", min_length=1
    )

    @field_validator("targets")
    @classmethod
    def _in_weight_order(cls, targets: list[str]) -> list[str]:
        return [name for name in ("query", "key", "value") if name in targets]


class Projector(Section):
    kind: str = setting("drs", "`drs`, `gpm`, `irgp`, or your own as `file.py:Class` or `module:Class`.")
    epsilon: Share | list[Share] = setting(0.99, "ε, the share of energy that a subspace keeps; or one a layer.")
    epsilon_step: float = setting(0.0, "Added to ε with each task.", ge=0, lt=1)
    gain: Positive | None = setting(None, "Scales the `drs` projector; null is 1/√k for k directions.")
    zeta: Share = setting(0.9, "ζ: a frozen direction is relaxed if its cosine with the gradient's space is ≥ ζ.")
    zeta_conv: Share | None = setting(None, "ζ for convolutions; null is `projector.zeta`.")
    beta: Weight = setting(1.0, "β, the weight of the penalty ‖S − I‖².")
    relax_by: Literal["share", "zeta"] = setting("share", "How `irgp-exp` chooses its directions.")
    share: Share = setting(0.5, "The share of the frozen space that `irgp-exp` relaxes.")
    trust: Share = setting(0.5, "TRGP trusts an old task whose space holds this share of the gradient's norm.")
    images: Count | list[Count] = setting(300, "Images behind a small net's frozen space; or one count a layer.")
    search_images: Count = setting(64, "Images behind the gradient of each search for directions to relax.")
    search_energy: Share | None = setting(None, "The share of that gradient's energy that is kept; null is ε.")


class Lms(Section):
    weight: Weight = setting(1.0, "The weight of local mismatch suppression; 0 removes it and its cost.")
    trains: Literal["all", "head"] = setting(
        "all", "What LMS trains: BA and the head, as in the paper, or the head alone, which is cheaper."
    )


class Gms(Section):
    weight: Weight = setting(1.0, "The weight of global mismatch suppression; 0 removes it and its cost.")
    tau: Positive = setting(0.1, "τ, the temperature of the class affinities.")


class Align(Section):
    epochs: int = setting(5, "Epochs of classifier alignment; 0 keeps the trained head.", ge=0, le=10**4)
    samples: Count = setting(256, "Features drawn for each class and term in an epoch.")
    batch_size: Count = setting(256, "Features for each term in a step.")
    lr: Positive = setting(0.01, "The alignment's SGD rate.")


class Routing(Section):
    kind: Literal["exhaustive", "shortlist"] = setting("shortlist", "Try every task's module, or the likeliest.")
    candidates: Count = setting(8, "The most modules that `shortlist` tries for an image.")
    margin: Weight = setting(6.0, "It tries those whose log-likelihood is this close to the best one's.")


class Replay(Section):
    images: Count = setting(1000, "The old images that `er` and `a-gem` keep.")
    batch_size: Count = setting(10, "How many of them each step draws.")


class Ewc(Section):
    weight: Weight = setting(10.0, "λ, the weight of EWC's penalty.")
    images: Count = setting(1000, "Images behind each task's Fisher information.")


class Owm(Section):
    alpha: Positive | list[Positive] = setting(
        0.1, "α: OWM protects input directions with much more energy than this; or one a layer."
    )


class Eval(Section):
    every: int = setting(1, "Evaluate after every n-th task and the last; 0 is the last only.", ge=0)
    batch_size: Count = setting(256, "Images in a batch without gradients.")
    batch_norm: Literal["stored", "batch"] = setting(
        "stored", "Evaluate batch norm with each task's stored statistics or, as GPM's authors do, the test batch's."
    )


class Train(Section):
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
    momentum: float = setting(0.0, "SGD's momentum.", ge=0, lt=1)
    schedule: Literal["cosine", "constant", "plateau"] = setting(
        "cosine", "`cosine` moves by step; `plateau` follows the validation loss and keeps the best weights."
    )
    patience: Count = setting(6, "Epochs without a better validation loss before the rate falls.")
    lr_divisor: float = setting(2.0, "What the rate is then divided by.", gt=1)
    min_lr: Positive = setting(1e-5, "Training ends when the rate falls below this.")
    precision: Literal["auto", "fp32", "bf16"] = setting("auto", "Of a ViT's passes; `auto` is bf16 on CUDA.")
    compile: bool = setting(False, "On CUDA, compile a ViT's blocks for training.")


class Config(Section):
    method: str = setting("gr-lora", "The continual-learning method.")
    seed: int = setting(1993, "Seeds the class order, initialisation and sampling.", ge=0, lt=2**32)
    data: Data = Data()
    model: Model = Model()
    augment: Augment = Augment()
    lora: Lora = Lora()
    projector: Projector = Projector()
    lms: Lms = Lms()
    gms: Gms = Gms()
    align: Align = Align()
    routing: Routing = Routing()
    replay: Replay = Replay()
    ewc: Ewc = Ewc()
    owm: Owm = Owm()
    eval: Eval = Eval()
    train: Train = Train()

    @classmethod
    def from_flat(cls, values: Mapping[str, Any]) -> "Config":
        """A validated config from dotted keys."""
        nested: dict[str, Any] = {}
        for key, value in values.items():
            if key not in FIELDS:
                raise unknown("setting", str(key), FIELDS)
            section, _, name = key.rpartition(".")
            (nested.setdefault(section, {}) if section else nested)[name] = value
        try:
            return cls(**nested)
        except ValidationError as error:
            problem = error.errors()[0]
            key = next(key for key in values if problem["loc"][: key.count(".") + 1] == tuple(key.split(".")))
            reason = problem["msg"].removeprefix("Value error, ")
            value = redact(values[key]) if isinstance(values[key], str) else values[key]
            raise InputError(f"{key}={reprlib.repr(value)}: {reason}. ({FIELDS[key].description})") from None

    def flat(self) -> dict[str, Any]:
        return flatten(self.model_dump())

    def replace(self, changes: Mapping[str, Any]) -> "Config":
        return Config.from_flat({**self.flat(), **changes})


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested mappings as dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        inner = flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
        if repeated := flat.keys() & inner.keys():
            raise InputError(f"{repeated.pop()} is given twice. Keep one.")
        flat |= inner
    return flat


def _fields(section: type[Section], prefix: str = "") -> dict[str, FieldInfo]:
    fields: dict[str, FieldInfo] = {}
    for name, field in section.model_fields.items():
        is_section = isinstance(field.default, Section)
        fields |= _fields(type(field.default), f"{name}.") if is_section else {prefix + name: field}
    return fields


FIELDS = _fields(Config)


def keys_of(*sections: str) -> set[str]:
    return {key for key in FIELDS if key.partition(".")[0] in sections}


def settings_table() -> str:
    lines = [f"| `{key}` | `{json.dumps(field.default)}` | {field.description} |" for key, field in FIELDS.items()]
    return "\n".join(["| Key | Default | Meaning |", "|---|---|---|", *lines])


# These never change what training does, so runs that differ only in them share one training.
HEAD_KEYS = keys_of("gms", "align", "routing") | {"eval.every"}
# Their values are names, which YAML must not turn into numbers, dates or truth values.
TEXT_KEYS = {key for key, field in FIELDS.items() if re.search(r"\bstr\b", str(field.annotation))}
