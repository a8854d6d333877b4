"""A study file: what is fixed, what is varied, and how it is searched."""

import math
from collections.abc import Iterator, Mapping
from importlib.metadata import entry_points
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, ValidationError

from grlora.backbones.small_nets import SMALL_NETS
from grlora.config import flatten
from grlora.config.files import load_preset, read_yaml, yaml_files
from grlora.errors import InputError, unknown
from grlora.plan import Catalogue, absolute_paths, default_preset
from grlora.plan.builtin import SLOTS
from grlora.plan.catalogue import builtin_settings
from grlora.plan.stored import without_folders

MAX_ROWS = 10_000
BUILTIN_SEARCHES = ("grid", "random", "tpe")
SEARCH_ONLY = {"trials", "hours", "heads_per_trial", "confirm"}
RETUNE_STEPS = 5  # The values that a retuned range gets, unless `trials` says otherwise.
WORKERS = "workers"  # Not a setting, but a scaling study can vary it.

Seed = Annotated[int, Field(ge=0, lt=2**32)]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


class Range(Strict):
    low: int | float
    high: int | float
    log: bool = False

    def at(self, share: float) -> int | float:
        """The value `share` of the way along, or past the ends, rounded as a person would write it."""
        low, high = self.low, self.high
        if share in (0, 1):
            return high if share else low
        value = low * (high / low) ** share if self.log else low + (high - low) * share
        if isinstance(low, int):
            return round(value)
        return round(value, 2 - math.floor(math.log10(min(high - low, value) if self.log else high - low)))


Space = dict[str, list[Any] | Range]


class Confirm(Strict):
    top: int = Field(3, ge=1)
    seeds: list[Seed] | None = Field(None, min_length=1)
    defaults: bool = True
    disjoint_classes: bool = False


class TuneOn(Strict):
    """How the runs that choose differ from those that are reported."""

    tasks: int | None = Field(None, ge=2)  # In the first task, the projector and LMS do nothing.
    set: dict[str, Any] = {}


class Definition(Strict):
    name: str
    question: str = ""
    preset: str = "quick"
    set: dict[str, Any] = {}
    space: dict[str, Any] = {}
    variants: dict[str, dict[str, Any]] = {}
    retune: dict[str, Any] = {}
    tune_on: TuneOn = TuneOn()
    seeds: list[Seed] = Field([1993], min_length=1)
    search: str = "grid"  # Or random, tpe, gp, or the name of an Optuna sampler.
    search_options: dict[str, Any] = {}
    trials: int | None = Field(None, ge=1, le=MAX_ROWS)
    hours: float | None = Field(None, gt=0)
    heads_per_trial: int = Field(4, ge=1, le=64)
    prune: bool | str = False  # Or the name of an Optuna pruner.
    prune_options: dict[str, Any] = {}
    confirm: Confirm = Confirm()
    reference: dict[str, Any] | str | None = None  # What the report compares with.
    timed: bool = False
    keep_gb: float = Field(20, ge=0)
    _catalogue: Catalogue = PrivateAttr(default_factory=Catalogue)

    @property
    def catalogue(self) -> Catalogue:
        """It knows every plug-in that the study names."""
        return self._catalogue

    @property
    def is_adaptive(self) -> bool:
        return self.search != "grid"

    @property
    def is_tuned(self) -> bool:
        """Whether it chooses settings on some runs, and reports others."""
        return self.is_adaptive or bool(self.retune)

    @property
    def spaces(self) -> dict[str, Space]:
        """Each variant's whole space. A study without variants has one, with no name."""
        return {name: self.space | space for name, space in (self.variants or {"": {}}).items()}

    @property
    def fresh_seeds(self) -> list[int]:
        start = 1 if max(self.seeds) > 2**31 else max(self.seeds) + 1
        return self.confirm.seeds or [seed for seed in range(start, start + MAX_ROWS) if seed not in self.seeds][:3]


def builtin_studies() -> dict[str, Traversable]:
    return {
        name: file
        for point in entry_points(group="grlora.search_spaces")
        for name, file in yaml_files(point.module).items()
    }


def _checked(key: str, value: Any, catalogue: Catalogue) -> Any:
    if key != WORKERS:
        return catalogue.checked(key, value)
    if type(value) is not int or value < 1:
        raise InputError(f"workers={value!r} must be a whole number, at least 1.")
    return value


def _axis(key: str, given: Any, catalogue: Catalogue) -> list[Any] | Range:
    if key == "seed":
        raise InputError("List seeds under 'seeds', not in the space.")
    if not isinstance(given, Mapping):
        values = [_checked(key, value, catalogue) for value in (given if isinstance(given, list) else [given])]
        if not values or len(values) > MAX_ROWS:
            raise InputError(f"{key} must list from 1 to {MAX_ROWS} values.")
        return list({repr(value): value for value in values}.values())
    bounds = _validated(Range, given, key)
    low, high = _checked(key, bounds.low, catalogue), _checked(key, bounds.high, catalogue)
    if isinstance(low, str) or not low < high or (bounds.log and low <= 0):
        raise InputError(f"{key}: a range needs numbers with low < high, and with log: true, low > 0.")
    return Range(low=low, high=high, log=bounds.log)


def _references(given: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """Each plug-in that settings or a space name, with its key, however they are nested."""
    if isinstance(given, Mapping):
        for name, value in given.items():
            yield from _references(value, f"{path}.{name}" if path else str(name))
    elif path in SLOTS:
        values = given if isinstance(given, list) else [given]
        yield from ((path, value) for value in values if isinstance(value, str) and ":" in value)


def parse_space(given: Mapping[str, Any], catalogue: Catalogue, prefix: str = "") -> Space:
    space: Space = {}
    for name, value in given.items():
        key = f"{prefix}{name}"
        is_section = isinstance(value, Mapping) and any(field.startswith(f"{key}.") for field in catalogue.settings)
        inner = parse_space(value, catalogue, f"{key}.") if is_section else {key: _axis(key, value, catalogue)}
        if repeated := space.keys() & inner.keys():
            raise InputError(f"{repeated.pop()} is given twice. Keep one.")
        space |= inner
    return space


def _validated(model: type[Strict], values: Mapping[str, Any], origin: str) -> Any:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        problem = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
        where = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            if where in builtin_settings():
                raise InputError(f"{origin}: {where} is a setting. Put it under 'set' or 'space'.") from None
            known = [*model.model_fields, *(f"confirm.{name}" for name in Confirm.model_fields if model is Definition)]
            raise unknown(f"key in {origin}:", where, known) from None
        raise InputError(f"{origin}: {where}: {problem['msg']}.") from None


def _read(study: str) -> dict[str, Any]:
    known = builtin_studies()
    if study in known:
        return {"name": study} | read_yaml(known[study])
    if Path(study).is_dir():
        raise InputError(f"{study} holds no study. Give a study's --output folder, a study file or a built-in name.")
    if not Path(study).exists() and Path(study).suffix.lower() not in (".yaml", ".yml"):
        raise unknown("study", study, known)
    return {"name": Path(study).stem} | read_yaml(Path(study))


def load_definition(
    source: str | Mapping[str, Any],
    options: Mapping[str, Any],
    settings: Mapping[str, Any],
    space: Mapping[str, Any],
    stored_preset: str | None = None,
    sources: Mapping[str, str] | None = None,
) -> Definition:
    """A built-in study, a file or a file's content, under the command line's `options`, `--set` and `--space`.

    `stored_preset` is that of the study in the output folder, and serves if no other is named. `sources`
    holds a stored study's plug-in files.
    """
    study, settings = source if isinstance(source, str) else "the study", dict(settings)
    content = _read(source) if isinstance(source, str) else {"name": "study", **source}
    if "seed" in settings:
        options = {**options, "seeds": [settings.pop("seed")]}
    options = dict(options)
    retuned, fresh_seeds = options.pop("retune", {}), options.pop("fresh_seeds", None)
    special = content.pop("when", {})
    if not isinstance(special, dict) or not all(isinstance(each, dict) for each in special.values()):
        raise InputError(f"{study}: 'when' must map presets or method families to parts of a study file.")
    untuned = {key: value for key, value in content.items() if key != "tuned"}
    base = _validated(Definition, untuned | dict(options), study)
    catalogue = Catalogue(sources)

    def include(*parts: Mapping[str, Any]) -> None:
        for key, reference in (each for part in parts for each in _references(part)):
            catalogue.include(key, reference)

    include(flatten(base.set) | settings, base.space, base.retune, retuned, *base.variants.values(), space)
    if "preset" not in base.model_fields_set:
        values = flatten(base.set) | settings | dict.fromkeys([*parse_space(base.space, catalogue), *space], "varied")
        base.preset = content["preset"] = stored_preset or default_preset(values)
    config = catalogue.config(load_preset(base.preset).settings | flatten(base.set) | settings)
    family = "small-net" if config.model.name in SMALL_NETS else config.parts["method"].family
    for condition in (family, base.preset):
        content |= special.get(condition, {})
    tuned = content.pop("tuned", {})
    if not isinstance(tuned, dict):
        raise InputError(f"{study}: 'tuned' must hold parts of a study file.")
    if options.keys() & {"trials", "hours"}:
        content |= tuned
    stated = parse_space(_validated(Definition, content | options, study).retune, catalogue)
    # The command line pins or varies a retuned key. With none left, the study is a plain grid.
    retune = {key: axis for key, axis in stated.items() if key not in {*settings, *parse_space(space, catalogue)}}
    retune |= parse_space(retuned, catalogue)
    if stated and not retune:
        content = {key: value for key, value in content.items() if key not in {*SEARCH_ONLY, "tune_on"}}
        content |= special.get("untuned", {})
    if fresh_seeds is not None:
        content["confirm"] = content.get("confirm", {}) | {"seeds": fresh_seeds}
    definition: Definition = _validated(Definition, content | options, study)
    definition.retune = retune

    definition._catalogue = catalogue
    include(flatten(definition.set) | settings, definition.space, *definition.variants.values())
    fixed, varied = flatten(definition.set), parse_space(space, catalogue)
    if "seed" in fixed:
        raise InputError(f"{study}: list seeds under 'seeds', not under 'set'.")
    own = parse_space(definition.space, catalogue)
    if both := (fixed.keys() & own.keys()) | (settings.keys() & varied.keys()):
        raise InputError(f"{both.pop()} is both set and varied. Keep one.")
    variants = {name: parse_space(each, catalogue) for name, each in definition.variants.items()}
    definition.set = without_folders(
        {key: value for key, value in fixed.items() if key not in {*varied, *retuned}} | settings
    )
    definition.space = {key: axis for key, axis in own.items() if key not in settings} | varied
    definition.variants = _overridden(variants, settings, varied, definition.space)
    definition.tune_on = TuneOn(tasks=definition.tune_on.tasks, set=absolute_paths(flatten(definition.tune_on.set)))
    definition.seeds = list(dict.fromkeys(definition.seeds))
    _check_search(definition)
    _check_tuning(definition)
    _check_grid(definition)
    _check_reference(definition)
    return definition


def _overridden(
    variants: dict[str, Space], settings: Mapping[str, Any], varied: Space, shared: Space
) -> dict[str, Any]:
    """The command line pins or replaces what a variant varies, but cannot change what its name stands for."""
    for key in varied:
        if any(key in space for space in variants.values()):
            del shared[key]
    for name, space in variants.items():
        for key in space.keys() & {*settings, *varied}:
            if isinstance(axis := space[key], list) and len(axis) == 1:
                raise InputError(f"{key} defines the variant {name!r}. To change it, write a study file of your own.")
    return {
        name: {key: varied.get(key, axis) for key, axis in space.items() if key not in settings}
        for name, space in variants.items()
    }


def _check_search(definition: Definition) -> None:
    if definition.search_options and definition.search in BUILTIN_SEARCHES:
        raise InputError("search_options need an Optuna sampler's name, such as search: TPESampler.")
    if definition.prune_options and not isinstance(definition.prune, str):
        raise InputError("prune_options need an Optuna pruner's name, such as prune: MedianPruner.")
    if definition.search not in BUILTIN_SEARCHES and not (definition.trials or definition.hours):
        raise InputError(f"search: {definition.search} must be grid, or an Optuna sampler with trials or hours.")
    if definition.is_adaptive and not (definition.trials or definition.hours):
        raise InputError(f"search: {definition.search} needs a budget. Give trials or hours.")


def _check_tuning(definition: Definition) -> None:
    if not definition.is_tuned:
        unused = definition.model_fields_set & SEARCH_ONLY | ({"tune_on"} if definition.tune_on != TuneOn() else set())
        if unused:
            raise InputError(f"'{unused.pop()}' has no effect on a grid. Remove it, or use retune or a search.")
        return
    if reused := set(definition.fresh_seeds) & set(definition.seeds):
        raise InputError(f"confirm.seeds must be fresh, but {reused.pop()} is among the seeds that it tunes on.")
    varied = {key for space in definition.spaces.values() for key in space}
    if both := definition.tune_on.set.keys() & {*varied, *definition.retune, "seed"}:
        raise InputError(f"{both.pop()} is varied, so tune_on cannot set it.")
    if not definition.retune:
        return
    if both := definition.retune.keys() & {*varied, *definition.set, WORKERS}:
        raise InputError(f"{both.pop()} cannot be retuned, because the study sets or varies it. Keep one.")
    if definition.is_adaptive or definition.prune or definition.hours:
        raise InputError("retune gives each point of a grid the same budget, so it takes no search, prune or hours.")
    if scoring := [key for key in definition.retune if key.startswith("data.")]:
        raise InputError(f"{scoring[0]} changes the problem itself, so its best value would be the easiest. Vary it.")


def _check_reference(definition: Definition) -> None:
    """Now, because the report would refuse it only after all the training."""
    if isinstance(name := definition.reference, str) and name not in (known := [*definition.variants, "best"]):
        raise unknown("reference", name, known)
    if not isinstance(definition.reference, dict):
        return
    definition.reference = {
        key: _checked(key, value, definition.catalogue) for key, value in flatten(definition.reference).items()
    }
    for key, value in definition.reference.items():
        listed = (axis for space in definition.spaces.values() if isinstance(axis := space.get(key), list))
        if definition.is_adaptive or not any(value in axis for axis in listed):
            raise InputError(f"reference: {key}={value} is not a point of a grid. Add it to the space.")


def _check_grid(definition: Definition) -> None:
    if definition.is_adaptive:
        return
    rows = 0
    for space in definition.spaces.values():
        for key, axis in space.items():
            if isinstance(axis, Range):
                raise InputError(f"{key} is a range, which a grid cannot cover. List its values, or use search: tpe.")
        rows += len(definition.seeds) * math.prod(len(axis) for axis in space.values() if isinstance(axis, list))
    rows *= definition.trials or math.prod(
        len(axis) if isinstance(axis, list) else RETUNE_STEPS for axis in definition.retune.values()
    )
    if rows > MAX_ROWS:
        raise InputError(
            f"The grid has {rows:,} rows, and the limit is {MAX_ROWS:,}. List fewer values, or use search: tpe."
        )
