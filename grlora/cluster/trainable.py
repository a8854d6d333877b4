"""The task loop as a Ray Tune trainable, for users' own tuners, searchers and schedulers."""

import json
import uuid
from collections.abc import Generator, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, ClassVar

import torch
from ray import tune

from grlora.cluster.allocation import Placement, allocate, room
from grlora.cluster.jobs import distributed_events, job_events, single_job
from grlora.cluster.nodes import present_nodes
from grlora.cluster.private import HEAD_RESOURCE
from grlora.config import flatten
from grlora.config.text import short_hash
from grlora.errors import InputError
from grlora.loop import Report
from grlora.loop.result import flat_metrics
from grlora.loop.single import claim
from grlora.plan import Catalogue, absolute_paths, check, default_preset, single_config, with_validation
from grlora.plan.stored import own_parts, without_folders
from grlora.store.folder import Folder, portable

# Ray's own actors need a little of the head too.
HEAD_SHARE = 0.9


class Trial(tune.Trainable):
    """Each step learns one task. `trainable` makes a subclass that has the `plan`."""

    plan: ClassVar[dict[str, Any]]

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        workers, threads, gpus = (cls.plan[name] for name in ("workers", "threads", "gpus"))
        if workers == 1:
            return tune.PlacementGroupFactory([{"CPU": threads, "GPU": gpus}])
        # The trial only waits for Ray Train's workers, so a CPU of its own could leave them none. Its share of
        # the head lets as many trials start as there is room for. Ray would wait for ever if there were none.
        allocate(Placement(workers, gpus, threads=threads), present_nodes(), workers, is_small=False)
        fitting = room(present_nodes(), threads, gpus) // workers
        return tune.PlacementGroupFactory([{HEAD_RESOURCE: max(round(HEAD_SHARE / fitting, 4), 0.001)}])

    def setup(self, config: dict[str, Any]) -> None:
        self._done = 0
        self._results = self._train(flatten(config))

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.cleanup()
        self.setup(new_config)
        return True

    def _train(self, sampled: dict[str, Any]) -> Generator[dict[str, Any], None, None]:
        plan = self.plan
        values = plan["set"] | sampled
        preset = values.pop("preset", None) or plan["preset"] or default_preset(values)
        config = with_validation(single_config(preset, values, None, Catalogue(plan["sources"])), values)
        # A scheduler may give a trial new settings. It then starts again, in a folder for those.
        self._name = f"{self.trial_id}-{short_hash(config.flat())[:6]}"
        self._folder, inputs = Folder.at(plan["output"]) / self._name, check(config)
        owner = claim(config, inputs, self._folder)
        job = single_job(config, self._location(), owner, inputs, plan["workers"], plan["threads"], plan["gpus"])
        device = torch.device("cuda:0" if plan["gpus"] else "cpu")
        with ExitStack() as stack:
            tracked = None
            if plan["mlflow"]:
                from grlora.tracking.entries import TrackedRun

                run = TrackedRun(config, f"{config.method} {self.trial_id}", self._folder, owner, plan["mlflow"])
                tracked = stack.enter_context(run.running())
            events = distributed_events(job) if plan["workers"] > 1 else job_events(job, device)
            for event in stack.enter_context(closing(events)):
                if isinstance(event, Report):
                    if tracked:
                        tracked.report(event.results[0])
                    yield event.results[0]

    def _location(self) -> str:
        base, mark, options = self.plan["output"].partition("?")
        return f"{base.rstrip('/')}/{self._name}{mark}{options}"

    def step(self) -> dict[str, Any]:
        # After a pause or a fault the run reads its checkpoints back. Tune has seen those tasks already.
        result = next(each for each in self._results if _is_news(each, self._done))
        self._done = result["tasks_done"]
        if is_last := self._done == result["tasks"]:
            self.cleanup()
        metrics = {name: value for name, value in flat_metrics(result).items() if not name.startswith("test_")}
        return metrics | {"task": self._done, "output": str(self._folder), "done": is_last}

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        """The weights are in the trial's own folder, where each task has already been saved."""
        Path(checkpoint_dir, "task.json").write_text(json.dumps(self._done))

    def load_checkpoint(self, checkpoint_dir: Any) -> None:
        self._done = json.loads(Path(checkpoint_dir, "task.json").read_text())

    def cleanup(self) -> None:
        self._results.close()


def _is_news(result: dict[str, Any], done: int) -> bool:
    """Schedulers need a figure at each step, so a task that `eval.every` skips is no step."""
    is_last = result["tasks_done"] == result["tasks"]
    return bool(is_last or (result["tasks_done"] > done and result["metrics"]["last"] is not None))


def trainable(
    preset: str | None = None,
    set: Mapping[str, Any] | None = None,
    output: str | Path | None = None,
    *,
    workers: int = 1,
    gpus_per_worker: float = 0,
    threads: int = 1,
    mlflow: bool | str = False,
) -> type[tune.Trainable]:
    """A trainable for `tune.Tuner`. Its `param_space` holds settings by their dotted keys.

    After each task a trial reports `task`, `val_last` and the other validation metrics, its costs, and `output`, the
    folder of its `result.json` and `model/`. Test accuracy stays in that folder, so that no searcher can tune on it.

    Args:
        preset: A named set of settings. The default is `quick`, or `folder` if `set` has `data.path`.
        set: Settings that all the trials share. Unless there is validation data, 10% is held out. Plug-in files
            that it names are sent to the trials.
        output: A folder that every node shares, or an `s3://` URI. The default is a new one in `runs/`.
        workers: DDP workers for each trial. The trainable asks for its own resources.
        gpus_per_worker: From 0 to 1.
        threads: CPUs for each worker.
        mlflow: True logs each trial to the store that the command line uses, and a URI to that one.

    Raises:
        InputError: If a setting or the MLflow store cannot be used.
    """
    Placement(workers, gpus_per_worker, threads=threads)
    uri = None
    if mlflow:
        from grlora.tracking import check_store, tracking_uri

        uri = mlflow if isinstance(mlflow, str) else tracking_uri()
        check_store(uri)
    settings = absolute_paths(flatten(set or {}))
    if settings.get("data.validation") == 0:
        raise InputError("A trainable reports validation accuracy only, so data.validation cannot be 0.")
    catalogue = Catalogue()
    for key, reference in own_parts(settings).items():
        catalogue.include(key, reference)
    plan = {
        "preset": preset,
        "set": without_folders(settings),
        "sources": catalogue.sources,
        "workers": workers,
        "gpus": gpus_per_worker,
        "threads": threads,
    }
    plan |= {"output": portable(output or f"runs/tune-{uuid.uuid4().hex[:8]}"), "mlflow": uri}
    return type("grlora", (Trial,), {"plan": plan})
