"""What MLflow shows of one run."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from mlflow.entities import Dataset

from grlora.config import Config
from grlora.config.stream import data_set_name, stream_values
from grlora.config.text import short_hash
from grlora.errors import explain
from grlora.loop.result import curve_points, flat_metrics
from grlora.plan import LOCATING
from grlora.store.folder import Folder
from grlora.tracking.runs import PARENT, Entry, Tracker


def _metric_name(name: str, index: int) -> str:
    """MLflow's charts are grouped by what comes before a slash, and the groups are sorted."""
    if name == "task_accuracy":
        return f"test accuracy by task/{index:02d}"
    if name.endswith("_accuracy"):
        return f"accuracy/{name.removesuffix('_accuracy')}"
    return f"{name} by layer/{index:02d}" if index else name


def _data_set(settings: dict[str, Any]) -> Dataset:
    """MLflow can filter by it. Its digest is equal for the runs on one stream of tasks."""
    values = stream_values(settings)
    source = json.dumps({"uri": values["data.path"] or values["data.source"]})
    return Dataset(data_set_name(settings)[:500], short_hash(values)[:8], "local", source)


def run_entry(
    name: str, status: str, settings: dict[str, Any], result: dict[str, Any] | None, tags: dict[str, Any]
) -> Entry:
    tags = {key: value for key, value in tags.items() if value}
    # A path may change between a start and a resume, and a param may not.
    params = {key: value for key, value in settings.items() if key not in LOCATING}
    tags |= {key: settings[key] for key in settings.keys() - params.keys() if settings[key]}
    if result is None:
        return Entry(name, status, params, tags, data_set=_data_set(settings))
    environment = result["environment"]
    tags |= {f"version.{package}": version for package, version in environment["versions"].items()}
    tags |= {"class_order": result["class_order"], "device": environment["device"], "workers": environment["workers"]}
    tags |= {"mlflow.source.git.commit": environment["git_commit"]} if environment["git_commit"] else {}
    steps = [(_metric_name(curve, index), task, value) for task, curve, index, value in curve_points(result)]
    metrics = flat_metrics(result) if status == "finished" else {}
    documents = {} if status == "running" else {"result.json": result}
    return Entry(name, status, params, tags, steps, metrics, documents, data_set=_data_set(settings))


class TrackedRun:
    """A run that is no part of a study, as one MLflow run. `owner` is the id in its folder's `run.json`."""

    def __init__(self, config: Config, name: str, folder: Folder, owner: str, uri: str | None = None) -> None:
        self._settings, self._name, self._folder = config.effective(), name, folder
        self.result: dict[str, Any] | None = None
        self.whereabouts = ""  # Once it has ended: how to open it, or why it could not be written.
        self._tracker = Tracker(owner, folder, self._entry("running"), uri)

    def _entry(self, status: str, cause: str | None = None) -> Entry:
        entry = run_entry(
            self._name, status, self._settings, self.result, {"folder": str(self._folder), "error": cause}
        )
        if status == "running":
            return entry
        return replace(
            entry, files=(self._folder, ["train.log"]), model=self._folder / "model" if status == "finished" else None
        )

    def report(self, result: dict[str, Any]) -> None:
        self.result = result
        self._tracker.update(PARENT, self._entry("running"))

    @contextmanager
    def running(self) -> Iterator["TrackedRun"]:
        """The run ends with the block: as failed if that raises, and otherwise by how far it has got."""
        cause = None
        try:
            yield self
        except Exception as error:
            cause = explain(error)
            raise
        finally:
            is_finished = self.result is not None and self.result["tasks_done"] == self.result["tasks"]
            self._tracker.update(
                PARENT, self._entry("failed" if cause else "finished" if is_finished else "stopped", cause)
            )
            self.whereabouts = self._tracker.close()
