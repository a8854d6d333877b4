"""Any of Optuna's samplers and pruners, by name.

Many keep state in their Optuna study, some of it pickled, and a study's folder must hold no pickle. So each has a
study in memory, which after a resume is filled again from the rows.
"""

import inspect
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial, TrialState

from grlora.errors import InputError, explain, unknown
from grlora.study.rows import ENDED, Row, grouped
from grlora.study.selection import best_after, peers

warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)
optuna.logging.set_verbosity(optuna.logging.ERROR)


def _build(module: Any, kind: str, name: str, options: Mapping[str, Any], seed: int = 0) -> Any:
    """The class's name can be in any letter case, and can leave out its `kind`: Sampler or Pruner."""
    known = [each for each in module.__all__ if each.endswith(kind) and not each.startswith("Base")]
    found = next((each for each in known if each.lower() in (name.lower(), (name + kind).lower())), None)
    if found is None:
        raise unknown(f"Optuna {kind.lower()}", name, known)
    if found in ("GridSampler", "BruteForceSampler"):
        raise InputError(f"{found} cannot end a study of ours. Use search: grid.")
    seeded = {"seed": seed} if "seed" in inspect.signature(getattr(module, found)).parameters else {}
    try:
        return getattr(module, found)(**seeded | dict(options))
    except (TypeError, ValueError, ImportError) as error:
        raise InputError(f"{found} cannot be used: {explain(error)}") from None


class Sampling:
    """One variant's search under a named sampler."""

    def __init__(self, name: str, options: Mapping[str, Any], seed: int, space: dict[str, BaseDistribution]) -> None:
        trial_run, self._study = (
            optuna.create_study(direction="maximize", sampler=_build(optuna.samplers, "Sampler", name, options, seed))
            for _ in range(2)
        )
        try:  # Some find that they lack a library only once they have results.
            for value in range(3):
                trial_run.tell(trial_run.ask(space), value)
        except (TypeError, ValueError, ImportError) as error:
            raise InputError(f"search: {name} cannot be used: {explain(error)}") from None
        self._space = space
        self._asked: dict[int, optuna.Trial] = {}
        self._told: set[int] = set()

    def tell(self, observations: Mapping[int, FrozenTrial]) -> None:
        """Pass on the trials, by their numbers, that have ended since the last call."""
        for number, seen in observations.items():
            if seen.state == TrialState.RUNNING or number in self._told:
                continue
            self._told.add(number)
            if (trial := self._asked.pop(number, None)) is None:
                self._study.add_trial(seen)
                continue
            for step, value in seen.intermediate_values.items():
                trial.report(value, step)
            self._study.tell(trial, seen.value if seen.state == TrialState.COMPLETE else None, seen.state)

    def withdraw(self, number: int) -> None:
        """Take back the last proposal for this trial, if there is one."""
        if refused := self._asked.pop(number, None):
            self._study.tell(refused, state=TrialState.FAIL)

    def ask(self, number: int) -> dict[str, Any]:
        self._asked[number] = self._study.ask(self._space)
        return self._asked[number].params


class Pruning:
    """A named pruner. Its steps are tasks, and it compares the trainings that share a variant, a seed and a stream."""

    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        self._pruner = _build(optuna.pruners, "Pruner", name, options)
        self._studies: dict[str, optuna.Study] = {}
        self._trials: dict[str, tuple[optuna.Trial, int] | None] = {}  # With the tasks reported; None once ended.

    def _report(self, study: optuna.Study, training: Sequence[Row]) -> bool:
        """Report the training's new tasks. Returns whether the pruner would stop it after the last of them."""
        name, stops = training[0].training, False
        done = max(row.result["tasks_done"] for row in training if row.result)
        if (known := self._trials[name] if name in self._trials else (study.ask(), 0)) is None:
            return False
        trial, reported = known
        for task in range(reported + 1, done + 1):
            if (accuracy := best_after(training, task)) is not None:
                trial.report(accuracy, task)
                stops = trial.should_prune()
        self._trials[name] = trial, max(reported, done)
        if all(row.status in ENDED for row in training):
            is_finished = all(row.status == "finished" for row in training)
            study.tell(trial, *((best_after(training, done),) if is_finished else (None, TrialState.PRUNED)))
            self._trials[name] = None
        return stops

    def should_prune(self, training: Sequence[Row], rows: Sequence[Row], task: int) -> bool:
        first = training[0]
        if first.stage == "confirmation":
            return False
        group = repr((first.variant, first.seed, first.config.data))
        if group not in self._studies:
            self._studies[group] = optuna.create_study(direction="maximize", pruner=self._pruner, study_name="grlora")
        for other in grouped((row for row in peers(first, rows) if row.result), "training"):
            if other[0].training != first.training:
                self._report(self._studies[group], other)
        # In the first task, the projector and LMS have done nothing yet.
        return self._report(self._studies[group], training) and task > 1
