"""Adaptive search, and the confirmation runs that end it."""

from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from grlora.errors import InputError
from grlora.study.definition import BUILTIN_SEARCHES, Range
from grlora.study.optuna_parts import Sampling
from grlora.study.rows import ENDED, Row, RowMaker, grouped
from grlora.study.selection import ranked_settings, score

RANDOM_START = 8
TRIES = 20


def _distribution(axis: list[Any] | Range) -> BaseDistribution:
    if isinstance(axis, list):  # By position, because a value can be a list.
        return CategoricalDistribution(range(len(axis)))
    if isinstance(axis.low, int):
        return IntDistribution(axis.low, int(axis.high), log=axis.log)
    return FloatDistribution(axis.low, axis.high, log=axis.log)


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
        self.sampling = None if name in BUILTIN_SEARCHES else Sampling(name, options, seed, self.distributions)
        self.is_exhausted = False

    def own(self, rows: list[Row]) -> list[Row]:
        return [row for row in rows if row.variant == self.variant and row.stage == "search"]

    def _observation(self, trial: list[Row]) -> FrozenTrial:
        """A trial as Optuna sees it: its best head setting, with only the keys that it read."""
        best = max(grouped(trial, "setting"), key=score)
        statuses = {row.status for row in best}
        params = {
            key: axis.index(value) if isinstance(axis := self.space[key], list) else value
            for key, value in best[0].values.items()
        }
        facts: dict[str, Any] = {"params": params, "distributions": {key: self.distributions[key] for key in params}}
        if not statuses <= set(ENDED):
            return optuna.trial.create_trial(state=TrialState.RUNNING, **facts)
        if statuses == {"finished"}:
            return optuna.trial.create_trial(value=score(best), **facts)
        # A failure counts as pruned at once, which steers TPE away from it.
        reached = 0 if "failed" in statuses else min(row.result["tasks_done"] for row in best if row.result)
        return optuna.trial.create_trial(state=TrialState.PRUNED, intermediate_values={reached: score(best)}, **facts)

    def next_trial(self, rows: list[Row]) -> list[Row]:
        """A training that has not been tried, with its head settings on every seed; or none, if none is found."""
        rows = self.own(rows)
        trials = grouped(rows, "trial")
        number, seeds = min(set(range(1, len(trials) + 2)) - {row.trial for row in rows}), self.definition.seeds
        sampler_seed = (seeds[0] + 7919 * number) % 2**32
        sampler: optuna.samplers.BaseSampler = optuna.samplers.RandomSampler(sampler_seed)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        if self.definition.search == "tpe":
            study.sampler = optuna.samplers.TPESampler(seed=sampler_seed, n_startup_trials=RANDOM_START)
            study.add_trials(map(self._observation, trials))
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
        roles["default"] = self.maker.fixed_values(self.variant)
        return [
            self.maker.row(self.variant, values, seed, "confirmation", role=role)
            for seed in self.definition.fresh_seeds
            for role, values in roles.items()
        ]
