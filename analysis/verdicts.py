"""All the comparisons that a study's report shows. They share one 5% chance of a false verdict."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import pandas as pd

from grlora.comparison import compare, count_comparisons
from grlora_analysis.data import Axis, Setting, Study, finished, grouped, measured
from grlora_analysis.references import BEST, CHOSEN, DEFAULT, PICKED, choose_reference, wish_of
from grlora_analysis.stats import Interval
from grlora_analysis.streams import Stream
from grlora_analysis.words import counted

REFERENCE = "reference"


class Difference(NamedTuple):
    """A row of what `grlora.compare` returns."""

    delta: float
    low: float
    high: float
    p: float
    verdict: str
    n: int
    detectable: float
    seeds_needed: float

    @property
    def interval(self) -> Interval:
        """No two percentages differ by more than 100."""
        return Interval(self.delta, max(self.low, -100), min(self.high, 100))


@dataclass(eq=False)
class Contrast:
    """Some settings, or the values of a key, against one reference."""

    values: list[tuple[str, int, float, str | None]]  # Setting, seed, accuracy and training. All inform the variance.
    shown: set[str]
    reference: str
    why: str
    is_picked: bool = False
    differences: dict[str, Difference] = field(default_factory=dict)

    @property
    def count(self) -> int:
        return count_comparisons(len(self.shown), self.is_picked)

    def judge(self, comparisons: int) -> None:
        if self.count:
            frame = pd.DataFrame(self.values, columns=["setting", "seed", "test_last", "training"])
            found = compare(frame, reference=self.reference, comparisons=comparisons).to_numpy(object).tolist()
            self.differences = {name: Difference(*line) for name, *line in found if name in self.shown}

    def cells(self, name: str) -> list[Any]:
        """A table's Δ and verdict."""
        if difference := self.differences.get(name):
            return [difference.interval, difference.verdict]
        return [None, REFERENCE if name == self.reference and self.count else ""]


@dataclass(eq=False)
class Group:
    """Finished settings on one stream, and how they compare."""

    settings: list[Setting]
    reference: Setting
    contrast: Contrast

    def differences(self) -> list[tuple[Setting, Difference]]:
        found = self.contrast.differences
        return [(setting, found[setting["setting"]]) for setting in self.settings if setting["setting"] in found]


def _group(study: Study, settings: list[Setting], reference: Setting, why: str) -> Group:
    values = [
        (run["setting"], run["seed"], run["test_last"], run.get("training"))
        for each in grouped(study.done_by_stream[reference["stream"]], lambda setting: setting["setting"]).values()
        for run in each[0].done
    ]
    # Fresh seeds have no part in the choice, so only a plain grid's best has its luck in the comparison.
    is_picked = why == PICKED and reference["stage"] == "grid"
    shown = {setting["setting"] for setting in settings}
    return Group(settings, reference, Contrast(values, shown, reference["setting"], why, is_picked))


def _groups(study: Study) -> Iterator[Group]:
    """One for each stream. Searches have one for each variant, against its own defaults."""
    for settings in study.done_by_stream.values():
        if not study.is_adaptive or len(study.description["variants"]) == 1:
            yield _group(study, settings, *choose_reference(study, settings))
            continue
        for own in grouped(settings, lambda setting: setting["variant"]).values():
            if default := next((setting for setting in own if setting["role"] == "default"), None):
                yield _group(study, own, default, DEFAULT)


def _searched_groups(study: Study) -> Iterator[Group]:
    """The best of each variant, where each has had a search of its own."""
    for settings in study.done_by_stream.values() if study.is_adaptive else ():
        if len(bests := [setting for setting in settings if setting["role"] == "best"]) > 1:
            yield _group(study, bests, *choose_reference(study, bests))


def seed_means(axis: Axis, metric: str) -> dict[str, dict[int, float]]:
    """For each value and seed, a mean over the same combinations of the other keys, so that the values compare.

    A combination counts for a seed only if it finished with every value that finished on that seed.
    """
    cells: dict[int, dict[str, dict[tuple[Any, ...], float]]] = {}
    for level, runs in axis.levels.items():
        for run in finished(runs):
            if run.get(metric) is not None:
                context = tuple(run[key] for key in axis.others)
                cells.setdefault(run["seed"], {}).setdefault(level, {})[context] = run[metric]
    means: dict[str, dict[int, float]] = {level: {} for level in axis.levels}
    for seed, levels in cells.items():
        if shared := set.intersection(*(set(contexts) for contexts in levels.values())):
            for level, contexts in levels.items():
                means[level][seed] = statistics.fmean(contexts[context] for context in shared)
    return means


def _level_of(axis: Axis, setting: Setting) -> str | None:
    found = (level for level, runs in axis.levels.items() if any(r["setting"] == setting["setting"] for r in runs))
    return next(found, None)


def _axis_contrast(study: Study, axis: Axis, group: Group) -> Contrast | None:
    """A key's values, each as a mean over the other keys."""
    means = {level: seeds for level, seeds in seed_means(axis, "test_last").items() if seeds}
    if not means:
        return None
    values = [(level, seed, mean, None) for level, seeds in means.items() for seed, mean in seeds.items()]
    wanted = _level_of(axis, group.reference) if group.contrast.why == CHOSEN else None
    for level, why in ((wanted, CHOSEN), (axis.default if wish_of(study).names != [BEST] else None, DEFAULT)):
        if level in means:
            return Contrast(list(values), set(means), level, why)
    scores = {level: measured(axis.levels[level], "val_last") for level in means}
    best = max(means, key=lambda level: scores[level].mean if scores[level].n else 0)
    return Contrast(list(values), set(means), best, PICKED, any(score.n for score in scores.values()))


class Verdicts:
    def __init__(self, study: Study) -> None:
        self.groups, self.searched_groups = list(_groups(study)), list(_searched_groups(study))
        self._by_axis: dict[Axis, tuple[Contrast, dict[str, str]]] = {}
        by_stream: dict[Stream, Group] = {group.reference["stream"]: group for group in self.groups}
        for axis in study.axes:
            group = by_stream[axis.stream]
            if not axis.others and _level_of(axis, group.reference):  # The main table has made these comparisons.
                self._by_axis[axis] = group.contrast, {level: runs[0]["setting"] for level, runs in axis.levels.items()}
            elif contrast := _axis_contrast(study, axis, group):
                self._by_axis[axis] = contrast, {level: level for level in axis.levels}
        contrasts = [group.contrast for group in (*self.groups, *self.searched_groups)]
        self.contrasts: Sequence[Contrast] = list(dict.fromkeys(contrasts + [c for c, _ in self._by_axis.values()]))
        self.count = sum(contrast.count for contrast in self.contrasts)
        for contrast in self.contrasts:
            contrast.judge(self.count)

    def axis_cells(self, axis: Axis, level: str) -> list[Any]:
        if axis not in self._by_axis:
            return [None, ""]
        contrast, names = self._by_axis[axis]
        return contrast.cells(names[level])

    @property
    def note(self) -> str:
        if not self.count:
            return ""
        picked = any(contrast.is_picked for contrast in self.contrasts)
        return (
            "Δ is the mean difference from the reference, paired by seed. Its 95% interval allows for all of this "
            f"study's {counted(self.count, 'comparison')}"
            + ", counting every pair where validation picked the reference" * picked
            + ", so at most about one study in twenty shows a false verdict."
        )


@lru_cache(maxsize=1)
def verdicts(study: Study) -> Verdicts:
    """Each section of a report asks for the same ones."""
    return Verdicts(study)
