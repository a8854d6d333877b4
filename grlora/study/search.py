"""Adaptive search, and the confirmation runs that end it."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from grlora.errors import InputError
from grlora.study.definition import BUILTIN_SEARCHES, Range
from grlora.study.optuna_parts import Sampling
from grlora.study.rows import ENDED, Row, RowMaker, grouped
from grlora.study.selection import expected_scores, ranked_settings, score

OPENING_TRIALS = 7  # They are planned before any result is in.
FEWEST_OBSERVED = 4  # With many trials at a time, later ones are random until so many have ended.
TRIES = 20


def _distribution(axis: list[Any] | Range) -> BaseDistribution:
    if isinstance(axis, list):  # By position, because a value can be a list.
        return CategoricalDistribution(range(len(axis)))
    if isinstance(axis.low, int):
        return IntDistribution(axis.low, int(axis.high), log=axis.log)
    return FloatDistribution(axis.low, axis.high, log=axis.log)


def _nearest(axis: list[Any] | Range, value: Any) -> Any:
    """The parameter for `value`, or for the closest that the axis has. A range has no null, and gives its middle."""
    if isinstance(axis, list):
        return axis.index(value) if value in axis else 0
    return min(max(value, axis.low), axis.high) if isinstance(value, int | float) else axis.at(0.5)


def contains(axis: list[Any] | Range | None, value: Any) -> bool:
    return axis.low <= value <= axis.high if isinstance(axis, Range) else axis is not None and value in axis


class Search:
    """One variant's search. Optuna's history is rebuilt from the rows, so nothing else is stored."""

    def __init__(self, maker: RowMaker, variant: str) -> None:
        self.maker, self.definition, self.variant = maker, maker.definition, variant
        self.space = self.definition.spaces[variant]
        self.distributions = {key: _distribution(axis) for key, axis in self.space.items()}
        settings = self.definition.catalogue.settings
        self.head_keys = {key for key in self.space if key in settings and settings[key].stage == "head"}
        name, options, seed = self.definition.search, self.definition.search_options, self.definition.seeds[0]
        is_ours = name in BUILTIN_SEARCHES or (name == "gp" and not options)  # With options, it is Optuna's by name.
        self.sampling = None if is_ours else Sampling(name, options, seed, self.distributions)
        self.is_exhausted = False

    def own(self, rows: list[Row]) -> list[Row]:
        return [row for row in rows if row.variant == self.variant and row.stage == "search"]

    def _params(self, values: Mapping[str, Any]) -> dict[str, Any]:
        axes = ((key, self.space[key], value) for key, value in values.items())
        return {key: axis.index(value) if isinstance(axis, list) else value for key, axis, value in axes}

    def _observation(self, trial: list[Row]) -> FrozenTrial:
        """A trial as Optuna sees it: its best head setting, with only the keys that it read."""
        best = max(grouped(trial, "setting"), key=score)
        statuses, params = {row.status for row in best}, self._params(best[0].values)
        facts: dict[str, Any] = {"params": params, "distributions": {key: self.distributions[key] for key in params}}
        if not statuses <= set(ENDED):
            return optuna.trial.create_trial(state=TrialState.RUNNING, **facts)
        if statuses == {"finished"}:
            return optuna.trial.create_trial(value=score(best), **facts)
        # A failure counts as pruned at once, which steers TPE away from it.
        reached = 0 if "failed" in statuses else min(row.result["tasks_done"] for row in best if row.result)
        return optuna.trial.create_trial(state=TrialState.PRUNED, intermediate_values={reached: score(best)}, **facts)

    def _completed(self, trials: list[list[Row]]) -> list[FrozenTrial]:
        """The trials for a Gaussian process, which needs a last accuracy and a value of every key for each."""
        ended = [trial for trial in trials if all(row.status in ENDED for row in trial)]
        scores = np.array(expected_scores(ended))
        # A collapsed run lies so far below the others that it would set the process's whole scale.
        scores = np.maximum(scores, 3 * np.median(scores) - 2 * scores.max()) if ended else scores
        values = {trial[0].trial: float(value) for trial, value in zip(ended, scores, strict=True)}
        return [
            optuna.trial.create_trial(
                state=TrialState.COMPLETE if trial[0].trial in values else TrialState.RUNNING,
                value=values.get(trial[0].trial),
                params=self._defaults | self._observation(trial).params,
                distributions=self.distributions,
            )
            for trial in trials
        ]

    @cached_property
    def _defaults(self) -> dict[str, Any]:
        """The point of the space that is nearest to the settings that the study would otherwise run."""
        defaults = self.maker.defaults(self.variant)
        return {key: _nearest(axis, defaults[key]) for key, axis in self.space.items()}

    def _opening(self, number: int) -> dict[str, Any]:
        """The defaults, and then a Latin hypercube, in which each listed value has an equal share."""
        if number == 1:
            return self._defaults
        random, strata = np.random.default_rng(self.definition.seeds[0]), OPENING_TRIALS - 1
        shares = [(int(random.permutation(strata)[number - 2]) + 0.5) / strata for _ in self.space]
        return {
            key: int(share * len(axis)) if isinstance(axis, list) else axis.at(share)
            for (key, axis), share in zip(self.space.items(), shares, strict=True)
        }

    def next_trial(self, rows: list[Row]) -> list[Row]:
        """A training that has not been tried, with its head settings on every seed; or none, if none is found."""
        rows, kind = self.own(rows), None if self.sampling else self.definition.search
        trials = grouped(rows, "trial")
        number, seeds = min(set(range(1, len(trials) + 2)) - {row.trial for row in rows}), self.definition.seeds
        sampler_seed = (seeds[0] + 7919 * number) % 2**32
        sampler: optuna.samplers.BaseSampler = optuna.samplers.RandomSampler(sampler_seed)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        if kind in ("tpe", "gp") and number <= OPENING_TRIALS:
            study.enqueue_trial(self._opening(number))
        elif kind == "tpe":
            study.sampler = optuna.samplers.TPESampler(seed=sampler_seed, n_startup_trials=FEWEST_OBSERVED)
            study.add_trials(map(self._observation, trials))
        elif kind == "gp":
            study.sampler = optuna.samplers.GPSampler(seed=sampler_seed, n_startup_trials=FEWEST_OBSERVED)
            study.add_trials(self._completed(trials))
        if self.sampling:
            self.sampling.tell({each[0].trial or 0: self._observation(each) for each in trials})
        tried, refusal, named = {row.run for row in rows}, None, self.sampling
        for attempt in range(TRIES):
            if named:
                named.withdraw(number)
            if attempt == TRIES // 4:  # A sampler can keep proposing its favourite.
                study.sampler, named = sampler, None
            try:
                params = named.ask(number) if named else study.ask(self.distributions).params
                heads = [self._row(params, seeds[0], number)]
                if kind == "gp":  # Further heads cost little, so they explore.
                    study.sampler = sampler
                for _ in range(self.definition.heads_per_trial - 1 if self.head_keys else 0):
                    study.enqueue_trial({key: value for key, value in params.items() if key not in self.head_keys})
                    heads.append(self._row(study.ask(self.distributions).params, seeds[0], number))
            except InputError as error:  # Values that are fine alone may not fit together.
                refusal = error
                continue
            if new := [same[0] for same in grouped(heads, "run") if same[0].run not in tried]:
                return [
                    self.maker.row(self.variant, row.values, seed, "search", trial=number)
                    for seed in seeds
                    for row in new
                ]
        if refusal and not rows:
            raise refusal
        self.is_exhausted = True
        return []

    def _row(self, params: dict[str, Any], seed: int, trial: int) -> Row:
        values = {key: axis[params[key]] if isinstance(axis, list) else params[key] for key, axis in self.space.items()}
        unread = self.maker.row(self.variant, values, seed, "search").unread
        read = {key: value for key, value in values.items() if key not in unread}
        return self.maker.row(self.variant, read, seed, "search", trial=trial)

    def confirmations(self, rows: list[Row]) -> list[Row]:
        """The best few trials and the defaults, on fresh seeds and all the training data."""
        best = [same[0] for same in grouped((seeds[0] for seeds in ranked_settings(self.own(rows))), "trial")]
        roles = {
            f"runner-up {place}" if place else "best": row.values
            for place, row in enumerate(best[: self.definition.confirm.top])
        }
        if self.definition.confirm.defaults:
            roles["default"] = self.maker.fixed_values(self.variant)
        return [
            self.maker.row(self.variant, values, seed, "confirmation", role=role)
            for seed in self.definition.fresh_seeds
            for role, values in roles.items()
        ]
