"""A row is one setting on one seed. Rows that differ only in head settings share a training."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from grlora.config import Config
from grlora.config.files import Preset
from grlora.config.text import setting_text, short_hash
from grlora.data.sources import Catalogs, looking_once
from grlora.errors import InputError
from grlora.plan import (
    Catalogue,
    check,
    head_identity,
    require_read,
    resolve,
    training_identity,
    with_validation,
)
from grlora.runtime.precision import recorded
from grlora.runtime.versions import VERSION
from grlora.study.definition import WORKERS, Definition, Range

UNCHECKED: tuple[str, ...] = (
    "gms.",
    "routing.margin",
    "routing.candidates",
    "lms.",
    "replay.",
    "ewc.",
    "train.lr",
    "train.head_lr",
)
UNCHECKED += ("projector.zeta", "projector.beta", "projector.gain")
# A study that gives one of these has its own idea of which images to use.
IMAGE_CHOICES = {"data.source", "data.path", "data.train_per_class", "data.val_per_class", "data.validation"}
ENDED = ("finished", "pruned", "failed")


@dataclass
class Row:
    variant: str
    values: dict[str, Any]  # Of the keys in its variant's space.
    settings: dict[str, Any]  # All that it reads.
    inputs: dict[str, str]  # Digests of its data and weights.
    fixed: list[str] = field(default_factory=list)  # The keys that have only one value there.
    stage: str = "grid"  # Or search, or confirmation.
    trial: int | None = None  # In a search.
    role: str | None = None  # In confirmation: best, runner-up N or default.
    number: int = 0
    status: str = "pending"
    error: str | None = None
    result: dict[str, Any] | None = None
    version: str = VERSION
    head_keys: list[str] = field(default_factory=list)  # Those of its settings that never change training.
    catalogue: Catalogue | None = field(default=None, compare=False, repr=False)  # Not stored.
    point: str | None = None  # Under `retune`, equal for the rows of one point of the grid.
    log: str | None = None  # The name of its training's log, once that has begun.

    @cached_property
    def config(self) -> Config:
        assert self.catalogue, "A row that was only read back must not load the code that it names."
        return self.catalogue.config(self.settings)

    @property
    def seed(self) -> int:
        return int(self.settings["seed"])

    @cached_property
    def trained_as(self) -> dict[str, Any]:
        workers = {WORKERS: self.values[WORKERS]} if WORKERS in self.values else {}
        return training_identity(self.settings, self.head_keys, self.inputs) | workers

    @cached_property
    def identity(self) -> dict[str, Any]:
        return self.trained_as | head_identity(self.settings, self.head_keys, self.inputs)

    @cached_property
    def run(self) -> str:
        """Equal for rows that differ only in values that they do not read."""
        return short_hash(self.identity)

    @cached_property
    def run_without_code(self) -> str:
        """Equal for rows that differ only in what their plug-ins hold."""
        code = {f"content of the {name}" for name in self.inputs.keys() - {"data", "weights"}}
        return short_hash({key: value for key, value in self.identity.items() if key not in code})

    @cached_property
    def setting(self) -> str:
        """Equal for the seeds of one setting."""
        return short_hash(self.identity | {"seed": None})

    @cached_property
    def training(self) -> str:
        """The name of its training's folder."""
        return short_hash([self.trained_as, self.version])

    @cached_property
    def first_task(self) -> str:
        """Equal for trainings whose first task is the same."""
        method = self.config.parts["method"]
        if not (method.shares_first_task and method.is_sequential):
            return self.training
        later = method.later_keys(self.config)
        later |= {"content of the projector"} if "projector.kind" in later else set()
        return short_hash([{key: value for key, value in self.trained_as.items() if key not in later}, self.version])

    @property
    def has_failed(self) -> bool:
        """Retuning looks for the rate that is too high, so there a run that diverges has done its job."""
        is_telling = self.point and self.stage == "search" and "Training diverged" in (self.error or "")
        return self.status == "failed" and not is_telling

    @property
    def precision(self) -> str | None:
        """What its setting `train.precision` stood for, once it has a result."""
        setting = self.settings.get("train.precision", "fp32")
        return recorded(setting, self.result["environment"]) if self.result else None

    @cached_property
    def unread(self) -> list[str]:
        return sorted(self.values.keys() - self.settings.keys() - {WORKERS})

    @property
    def val_last(self) -> float | None:
        return self.result["validation"]["metrics"]["last"] if self.result and self.result["validation"] else None

    @property
    def label(self) -> str:
        """Short enough for a progress line or an MLflow run's name."""
        values = {key: value for key, value in self.values.items() if key not in self.fixed}
        if self.stage != "grid" and not self.point:
            values = {"trial": self.trial} if self.trial else {}
        shown = [f"{key}={describe(value)}" for key, value in (values | {"seed": self.seed}).items()]
        return " ".join([*filter(None, (self.variant, self.role)), *shown])


def describe(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else setting_text(value)


class RowMaker:
    """Turns values from a study's space into checked rows."""

    def __init__(self, definition: Definition, preset: Preset, kept: Mapping[str, Any]) -> None:
        """`kept` holds the defaults that a stored study began with, where today's differ."""
        self.definition, self.preset, self.kept = definition, preset, dict(kept)
        self._inputs: dict[str, dict[str, str]] = {}
        self._catalogs: Catalogs = {}

    def config(self, values: Mapping[str, Any], seed: int, stage: str) -> Config:
        definition = self.definition
        given = definition.set | {key: value for key, value in values.items() if key != WORKERS} | {"seed": seed}
        given = self.kept | given | (self._tuning(given) if stage == "search" else {})
        if stage != "confirmation" and not IMAGE_CHOICES & {*given, *itertools.chain(*definition.spaces.values())}:
            given = self.preset.validation | given
        config = resolve(self.preset, given, definition.catalogue)
        changes: dict[str, Any] = {}
        if stage != "confirmation":
            config = with_validation(config, {})
        if definition.confirm.disjoint_classes:
            changes["data.class_pool"] = "confirmation" if stage == "confirmation" else "tuning"
            if "data.class_pool" not in config.reads:
                raise InputError("confirm.disjoint_classes needs a stream whose classes are drawn from an order.")
        return config.replace(changes) if changes else config

    def _tuning(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """How a run that only chooses differs from a reported one."""
        tune_on = self.definition.tune_on
        # Retuning reads only the last accuracy, and the earlier evaluations can cost more than the training.
        changes = {"eval.every": 0} if self.definition.retune and "eval.every" not in given else {}
        return changes | tune_on.set | ({"data.stop_after": tune_on.tasks} if tune_on.tasks else {})

    def row(self, variant: str, values: Mapping[str, Any], seed: int, stage: str, **labels: Any) -> Row:
        config = self.config(values, seed, stage)
        if self.definition.prune and not config.eval.every:
            raise InputError("Pruning needs evaluations before the last task. Raise eval.every above 0.")
        settings = config.effective()
        # Checks read the data, so they run once for each set of the settings that they depend on.
        key = short_hash({name: value for name, value in settings.items() if not name.startswith(UNCHECKED)})
        if key not in self._inputs:
            with looking_once(self._catalogs):
                self._inputs[key] = check(config)
        return Row(
            variant,
            dict(values),
            settings,
            self._inputs[key],
            list(self.fixed_values(variant or None)),
            stage,
            head_keys=config.head_keys,
            catalogue=self.definition.catalogue,
            point=self._point(variant, values),
            **labels,
        )

    def _point(self, variant: str, values: Mapping[str, Any]) -> str | None:
        retuned = self.definition.retune
        return short_hash([variant, {k: v for k, v in values.items() if k not in retuned}]) if retuned else None

    def points(self) -> list[tuple[str, dict[str, Any]]]:
        """A grid's settings, each as its variant and its values."""
        return [
            (variant, dict(zip(space, values, strict=True)))
            for variant, space in self.definition.spaces.items()
            for values in itertools.product(*space.values())
        ]

    def grid(self) -> list[Row]:
        rows = [self.row(*point, seed, "grid") for seed in self.definition.seeds for point in self.points()]
        self.require_read(rows)
        return rows

    def fixed_values(self, variant: str | None) -> dict[str, Any]:
        """What a variant, or with None the whole study, sets without varying it."""
        space = self.definition.space if variant is None else self.definition.spaces[variant]
        return {key: axis[0] for key, axis in space.items() if isinstance(axis, list) and len(axis) == 1}

    def defaults(self, variant: str) -> dict[str, Any]:
        """The value that each setting would have in a variant that varied nothing."""
        declared = {key: each.default for key, each in self.definition.catalogue.settings.items()} | {WORKERS: 1}
        return declared | self.config(self.fixed_values(variant), self.definition.seeds[0], "grid").flat()

    def boundary_rows(self) -> list[Row]:
        """Rows that take each searched value or bound in turn, to meet a bad one before any training."""
        rows = []
        for variant, space in self.definition.spaces.items():
            ends = {key: [axis.high, axis.low] if isinstance(axis, Range) else axis for key, axis in space.items()}
            first = {key: values[0] for key, values in ends.items()}
            changes = [{key: value} for key, values in ends.items() for value in values[1:]]
            rows += [self.row(variant, first | each, self.definition.seeds[0], "search") for each in [{}, *changes]]
            self.row(variant, self.fixed_values(variant), self.definition.fresh_seeds[0], "confirmation")
        self.require_read(rows)
        return rows

    def require_read(self, rows: Iterable[Row]) -> None:
        rows = list(rows)
        definition = self.definition
        keys = [*definition.set, *definition.space.keys() - {WORKERS}, *definition.retune, *definition.tune_on.set]
        require_read(keys, [row.config for row in rows])
        for variant, space in self.definition.variants.items():
            require_read(space.keys() - {WORKERS}, [row.config for row in rows if row.variant == variant])


def grouped(rows: Iterable[Row], *attributes: str) -> list[list[Row]]:
    groups: dict[tuple[Any, ...], list[Row]] = {}
    for row in rows:
        groups.setdefault(tuple(getattr(row, name) for name in attributes), []).append(row)
    return list(groups.values())
