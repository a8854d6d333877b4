"""Write a run, or a study's parent run and its children, from a thread."""

import tempfile
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, Metric, Param, Run, RunTag

from grlora.config.text import setting_text
from grlora.errors import explain, redact
from grlora.store.folder import Folder
from grlora.tracking.store import connect, is_passing, is_server, tracking_uri
from grlora.tracking.views import describe_experiment, runs_page, save_view

PARENT = "parent"
RETRY_SECONDS = 5
# MLflow has no status for a pruned run. The tag `status` holds ours.
STATUSES = {"pending": "SCHEDULED", "finished": "FINISHED", "failed": "FAILED", "pruned": "KILLED", "stopped": "KILLED"}


@dataclass(frozen=True)
class Entry:
    """What one MLflow run should hold."""

    name: str
    status: str
    params: dict[str, Any] = field(default_factory=dict)
    tags: dict[str, Any] = field(default_factory=dict)
    steps: list[tuple[str, int, float]] = field(default_factory=list)  # (metric, task, value)
    metrics: dict[str, float] = field(default_factory=dict)
    documents: dict[str, Any] = field(default_factory=dict)  # JSON artifacts, by file name.
    files: tuple[Folder, list[str]] | None = None  # Artifacts: a folder, and names of files and folders in it.
    model: Folder | None = None
    identity: str = ""  # Copies of a study can give one row number to different rows.
    data_set: Dataset | None = None
    columns: list[tuple[str, str]] = field(default_factory=list)  # Of a study's view of its runs.
    conclusion: str = ""  # A study's.


class _Logged(NamedTuple):
    """How far a run has been written. It is kept in a tag, which is written last."""

    step: int = 0
    status: str = "new"
    name: str = ""

    @classmethod
    def of(cls, run: Run) -> "_Logged":
        step, *rest = run.data.tags.get("grlora.logged", "0").split(" ", 2)
        return cls(int(step), *rest)


def _still_holds(location: str, owner: str, here: Folder) -> bool:
    """Whether the output that a run was logged from is still there, so that `here` is a copy of it."""
    there = here.sibling(location)
    try:
        return there is None or any(
            there.has(name) and there.read_json(name)["id"] == owner for name in ("study.json", "run.json")
        )
    except (OSError, ValueError, KeyError):
        return True


class Tracker:
    """Writes a parent run and its children from a thread, so that a slow or absent server stops nothing.

    `owner` is the id that the output folder keeps, by which the runs are found again. A folder that has moved keeps
    its runs, and a copy gets its own.
    """

    def __init__(self, owner: str, folder: Folder, parent: Entry, uri: str | None = None) -> None:
        self.uri, self._owner, self._folder = uri or tracking_uri(), owner, folder
        self._experiment = ""
        self._view: list[tuple[str, str]] = []  # The columns that were saved last.
        self._client: MlflowClient | None = None
        self._waiting = {PARENT: parent}
        self._parent, self._error = parent, ""
        self._changed, self._is_closing = threading.Condition(), False
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def update(self, key: str, entry: Entry) -> None:
        with self._changed:
            self._waiting[key] = entry
            self._changed.notify()

    def close(self) -> str:
        """Write what is waiting. Returns how to open the runs, or why they could not be written."""
        with self._changed:
            self._is_closing = True
            self._changed.notify()
        self._thread.join()
        if self._error:
            return redact(f"{self.uri} is not up to date: {self._error}")
        page = runs_page(self._experiment, self._parent_id if self._view else None)
        if is_server(self.uri):
            return redact(self.uri).rstrip("/") + page
        return f"run `grlora ui` here, and open http://127.0.0.1:5000{page}"

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._is_closing)
                if not self._waiting:
                    return
                key, was_closing = next(iter(self._waiting)), self._is_closing
                entry = self._waiting.pop(key)
            try:
                self._write(key, entry)
            except Exception as error:  # Each kind of store and server has errors of its own.
                self._client = None  # A write may have landed unacknowledged, so look again.
                if was_closing:
                    when = "When it answers again" if is_passing(self.uri, error) else "Once that is mended"
                    self._error = f"{explain(error)}\n{when}, the same command writes the runs without training."
                    return
                with self._changed:
                    self._waiting.setdefault(key, entry)
                    self._changed.wait_for(lambda: self._is_closing, RETRY_SECONDS)

    def _owned_runs(self, client: MlflowClient) -> Iterator[Run]:
        token = None
        while True:
            page = client.search_runs([self._experiment], f"tags.`grlora.owner` = '{self._owner}'", page_token=token)
            yield from page
            if not (token := page.token):
                return

    def _connect(self) -> MlflowClient:
        client, experiment = connect(self.uri)
        self._experiment = experiment.experiment_id
        runs, here = list(self._owned_runs(client)), self._folder
        parents = {run.data.tags.get("folder", str(here)): run for run in runs if run.data.tags["grlora.key"] == PARENT}
        moved = (run for location, run in parents.items() if not _still_holds(location, self._owner, here))
        parent = parents.get(str(here)) or next(moved, None) or self._create(client, PARENT, self._parent)
        self._parent_id = parent.info.run_id
        family = [parent, *(run for run in runs if run.data.tags.get("mlflow.parentRunId") == self._parent_id)]
        self._runs = {(run.data.tags["grlora.key"], run.data.tags.get("grlora.identity", "")): run for run in family}
        self._logged = {run.info.run_id: _Logged.of(run) for run in family}
        self._with_data = {run.info.run_id for run in family if run.inputs and run.inputs.dataset_inputs}
        return client

    def _create(self, client: MlflowClient, key: str, entry: Entry) -> Run:
        tags = {"grlora.owner": self._owner, "grlora.key": key, "mlflow.source.name": "grlora"}
        if key == PARENT:
            tags["folder"] = str(self._folder)
        else:
            tags |= {"mlflow.parentRunId": self._parent_id, "grlora.identity": entry.identity}
        return client.create_run(self._experiment, tags=tags, run_name=entry.name)

    def _run(self, client: MlflowClient, key: str, entry: Entry) -> Run:
        if (key, entry.identity) not in self._runs:
            # The runs of a study of format 1 have no identity.
            self._runs[key, entry.identity] = self._runs.get((key, "")) or self._create(client, key, entry)
        return self._runs[key, entry.identity]

    def _write(self, key: str, entry: Entry) -> None:
        client = self._client = self._client or self._connect()
        found = self._run(client, key, entry)
        run, known = found.info, found.data.params  # MLflow refuses a param that an earlier release spelt otherwise.
        if entry.data_set and run.run_id not in self._with_data:  # Earlier releases logged none.
            client.log_inputs(run.run_id, [DatasetInput(entry.data_set, [])])
            self._with_data.add(run.run_id)
        if entry.columns and entry.columns != self._view:
            save_view(client, self._experiment, run, entry.columns)
            self._view = entry.columns
        if entry.conclusion:
            describe_experiment(client, self._experiment, entry.name, entry.conclusion.splitlines())
        last_step = max((step for _, step, _ in entry.steps), default=0)
        logged, state = self._logged.get(run.run_id, _Logged()), _Logged(last_step, entry.status, entry.name)
        if logged == state and key != PARENT and entry.status != "failed":  # It may have failed anew.
            return
        # With a fixed time, MLflow takes a step that is sent twice for the same one.
        metrics = [
            Metric(name, value, run.start_time + step, step) for name, step, value in entry.steps if step > logged.step
        ]
        metrics += [Metric(name, value, run.start_time, 0) for name, value in entry.metrics.items()]
        params = [Param(name, setting_text(value)) for name, value in entry.params.items() if name not in known]
        tags = [RunTag(name, setting_text(value)) for name, value in (entry.tags | {"status": entry.status}).items()]
        client.log_batch(run.run_id, metrics, [] if logged.step else params, tags)
        if entry.documents or entry.files:
            with tempfile.TemporaryDirectory(prefix="grlora-") as staging:
                for name, document in entry.documents.items():
                    Folder.at(staging).write_json(name, document)
                if entry.files:
                    entry.files[0].copy_to(Folder.at(staging), entry.files[1])
                if entry.model and entry.model.has("model.json"):
                    from grlora.tracking.models import save_model  # It needs torch, which analysis does without.

                    save_model(entry.model, Path(staging, "model"))
                client.log_artifacts(run.run_id, staging)
        if logged.status == "failed" and "error" not in entry.tags and key != PARENT:
            client.set_tag(run.run_id, "error", "")
        client.update_run(run.run_id, "RUNNING", entry.name)
        if entry.status != "running":
            client.set_terminated(run.run_id, STATUSES[entry.status])
        client.set_tag(run.run_id, "grlora.logged", " ".join(map(str, state)))
        self._logged[run.run_id] = state
