"""Run a study's trainings as Ray Tune trials. The study decides what runs and what stops."""

import json
import os
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from ray import tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from grlora.cluster.jobs import distributed_events, job_events
from grlora.cluster.nodes import MOST_CONCURRENT, Capacity
from grlora.cluster.private import HEAD_RESOURCE
from grlora.cluster.session import interrupt_on_signals
from grlora.errors import DISK_FULL, InputError, explain
from grlora.loop import Report

if TYPE_CHECKING:
    from grlora.study.schedule import Schedule

PROGRESS_SECONDS = 1.0


class Training(tune.Trainable):
    """One worker trains right here, in a reused actor. Several train through Ray Train."""

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        job = json.loads(config["job"])
        if job["workers"] > 1:  # It only waits, on the one node that cannot be lost, and leaves the CPUs to workers.
            return tune.PlacementGroupFactory([{HEAD_RESOURCE: 0.001}])
        return tune.PlacementGroupFactory([{"CPU": job["threads"], "GPU": job["gpus"]}])

    def setup(self, config: dict[str, Any], output: str = "") -> None:
        self.output = output
        self._begin(config)

    def _begin(self, config: dict[str, Any]) -> None:
        job = json.loads(config["job"]) | {"output": self.output}
        device = torch.device("cuda:0" if job["gpus"] else "cpu")
        self.events = distributed_events(job) if job["workers"] > 1 else job_events(job, device)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.cleanup()
        self._begin(new_config)
        return True

    def step(self) -> dict[str, Any]:
        """Run to the end of a task, or until there is progress to show."""
        start = time.monotonic()
        try:
            while not isinstance(event := next(self.events), Report):
                if time.monotonic() - start > PROGRESS_SECONDS:
                    return {"share": event.done / event.tasks}
            if event.done == event.tasks:
                self.cleanup()
        except Exception as error:
            return {"error": explain(error), "errno": getattr(error, "errno", None), "done": True}
        # As text, because Tune would otherwise copy and flatten every number in it.
        return {
            "share": event.done / event.tasks,
            "results": json.dumps(event.results),
            "done": event.done == event.tasks,
        }

    def cleanup(self) -> None:
        self.events.close()


class _Unpickled:
    """Tune pickles its searcher and scheduler for restoring, which a study never does."""

    def __getstate__(self) -> dict[str, Any]:
        return {}


class _StudyError(BaseException):
    """Passes through Tune, which would take an Exception for one trial's fault."""


@contextmanager
def _recording() -> Iterator[None]:
    try:
        yield
    except (OSError, InputError) as error:
        raise _StudyError(error) from None


class _Searcher(_Unpickled, Searcher):
    def __init__(self, schedule: "Schedule", capacity: Capacity) -> None:
        super().__init__()
        self.schedule, self.capacity = schedule, capacity

    @_recording()
    def suggest(self, trial_id: str) -> Any:
        interrupt_on_signals()
        if len(self.schedule.running) >= self.capacity():
            return None
        job = self.schedule.start_next(trial_id)
        return {"job": json.dumps(job)} if job else None if self.schedule.running else Searcher.FINISHED

    @_recording()
    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        if error:
            self.schedule.lose(trial_id)
        elif result and result["done"]:
            _deliver(self.schedule, trial_id, result)


class _Pruner(_Unpickled, FIFOScheduler):
    def __init__(self, schedule: "Schedule") -> None:
        super().__init__()
        self.schedule = schedule

    @_recording()
    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        return self.CONTINUE if _deliver(self.schedule, trial.trial_id, result) else self.STOP


def _deliver(schedule: "Schedule", trial_id: str, result: dict[str, Any]) -> bool:
    """Returns whether the trial is to go on."""
    if trial_id not in schedule.running:
        return False
    if (code := result.get("errno")) in DISK_FULL:  # Every other trial would meet it too.
        raise OSError(code, os.strerror(code), str(schedule.record.folder))
    if "error" in result:
        schedule.end(trial_id, "failed", result["error"])
    else:
        # Popped, or Tune would hold every trial's last results until the study ends.
        schedule.report(trial_id, result["share"], json.loads(result.pop("results", "null")))
    return trial_id in schedule.running


def run_trials(schedule: "Schedule", capacity: Capacity) -> None:
    with (
        tempfile.TemporaryDirectory(prefix="grlora-", ignore_cleanup_errors=True) as unused_storage,
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        trainable = tune.with_parameters(Training, output=schedule.output)
        trainable.__name__ = trainable.__qualname__ = "Training"  # As `ps` and Ray's dashboard show it.
        tuner = tune.Tuner(
            trainable,
            tune_config=tune.TuneConfig(
                metric="training_iteration",  # Tune demands one of a searcher. Ours reads the rows instead.
                mode="max",
                search_alg=_Searcher(schedule, capacity),
                scheduler=_Pruner(schedule),
                num_samples=-1,
                max_concurrent_trials=MOST_CONCURRENT,
                reuse_actors=not schedule.definition.timed,  # A fresh process has an honest peak memory.
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                storage_path=unused_storage,
                verbose=0,
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        )
        try:
            tuner.fit()
        except _StudyError as error:
            raise error.args[0] from None
