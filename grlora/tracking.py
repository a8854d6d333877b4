"""All MLflow access. Files are the record: MLflow is brought up to date from them, and can be at any time."""

import glob
import logging
import os
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from grlora.errors import InputError, explain, redact
from grlora.storage import PARTIAL, Folder
from grlora.text import setting_text, short_hash
from grlora.versions import library_versions

# MLflow reads these as it is imported. Its defaults contact its makers' servers.
os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", DO_NOT_TRACK="true", MLFLOW_MODEL_CATALOG_URI="")
os.environ.setdefault("MLFLOW_UV_AUTO_DETECT", "false")  # It would put the current project's files in a model.
os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")  # The tracker retries by itself.
os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException

PARENT = "parent"
RETRY_SECONDS = 5
# Without these two, the UI opens on its pages for language-model traces.
KIND = {"mlflow.experimentKind": "custom_model_development"}
RUNS_PAGE = "/#/experiments/{}/runs?workflowType=machine_learning"
# MLflow has no status for a pruned run. The tag `status` holds ours.
STATUSES = {"pending": "SCHEDULED", "finished": "FINISHED", "failed": "FAILED", "pruned": "KILLED", "stopped": "KILLED"}


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{Path('mlflow.db').absolute().as_posix()}"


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


class _Logged(NamedTuple):
    """How far a run has been written. It is kept in a tag, which is written last."""

    step: int = 0
    status: str = "new"
    name: str = ""

    @classmethod
    def of(cls, run: Run) -> "_Logged":
        step, *rest = run.data.tags.get("grlora.logged", "0").split(" ", 2)
        return cls(int(step), *rest)


def _save_model(model: Folder, target: Path) -> None:
    """With a copy of grlora, which no package index holds."""
    from mlflow import pyfunc
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema

    signature = ModelSignature(
        Schema([ColSpec("binary", "image")]),
        Schema([ColSpec("string", "label"), ColSpec("double", "confidence")]),
        ParamSchema([ParamSpec("task", "long", 0)]),
    )
    with tempfile.TemporaryDirectory(prefix="grlora-") as staging:
        model.copy_to(Folder.at(staging) / "model")
        pyfunc.save_model(
            str(target),
            loader_module="grlora.serving",
            data_path=str(Path(staging, "model")),
            code_paths=[str(Path(__file__).parent)],
            signature=signature,
            pip_requirements=[f"{name}=={version}" for name, version in library_versions().items()],
        )


def _create_store(uri: str) -> None:
    """A process that is killed while MLflow creates its tables would leave them unusable, so that happens aside."""
    file = Path(uri.removeprefix("sqlite:///"))
    if not uri.startswith("sqlite:///") or "?" in uri or file.exists():
        return
    file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(Path(tempfile.gettempdir(), f"grlora-{short_hash(uri)}.lock")):
        if not file.exists():
            partial = file.with_name(f".{file.name}{PARTIAL}")
            for stale in file.parent.glob(f"{glob.escape(partial.name)}*"):
                stale.unlink()
            MlflowClient(f"sqlite:///{partial.as_posix()}")
            partial.rename(file)


class Tracker:
    """Writes a parent run and its children from a thread, so that a slow or absent server stops nothing.

    `owner` is the id that the output folder keeps, by which the runs are found again.
    """

    def __init__(self, owner: str, parent: Entry) -> None:
        self.uri, self._owner = tracking_uri(), owner
        self._experiment = ""
        self._client: MlflowClient | None = None
        self._waiting = {PARENT: parent}
        self._parent, self._error = parent, ""
        self._changed, self._is_closing = threading.Condition(), False
        self._thread = threading.Thread(target=self._work, daemon=True)
        logging.getLogger("urllib3").setLevel(logging.ERROR)  # Its retry warnings quote URLs.
        warnings.filterwarnings("ignore", ".*An input example was not provided")  # It would be a user's image.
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
            return redact(f"{self.uri} is not up to date: {self._error}\nThe same command fills it in.")
        page = RUNS_PAGE.format(self._experiment)
        if self.uri.startswith(("http://", "https://")):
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
                    self._error = explain(error)
                    return
                with self._changed:
                    self._waiting.setdefault(key, entry)
                    self._changed.wait_for(lambda: self._is_closing, RETRY_SECONDS)

    def _connect(self) -> MlflowClient:
        _create_store(self.uri)
        client, name = MlflowClient(self.uri), os.environ.get("MLFLOW_EXPERIMENT_NAME", "grlora")
        experiment = client.get_experiment_by_name(name)
        self._experiment = experiment.experiment_id if experiment else client.create_experiment(name, tags=KIND)
        self._runs: dict[str, Run] = {}
        token = None
        while True:
            page = client.search_runs([self._experiment], f"tags.`grlora.owner` = '{self._owner}'", page_token=token)
            self._runs |= {run.data.tags["grlora.key"]: run for run in page}
            if not (token := page.token):
                break
        self._logged = {key: _Logged.of(run) for key, run in self._runs.items()}
        self._parent_id = self._run(client, PARENT, self._parent.name).info.run_id
        return client

    def _run(self, client: MlflowClient, key: str, name: str) -> Run:
        if key not in self._runs:
            tags = {"grlora.owner": self._owner, "grlora.key": key, "mlflow.source.name": "grlora"}
            tags |= {} if key == PARENT else {"mlflow.parentRunId": self._parent_id}
            self._runs[key] = client.create_run(self._experiment, tags=tags, run_name=name)
        return self._runs[key]

    def _write(self, key: str, entry: Entry) -> None:
        client = self._client = self._client or self._connect()
        run = self._run(client, key, entry.name).info
        last_step = max((step for _, step, _ in entry.steps), default=0)
        logged, state = self._logged.get(key, _Logged()), _Logged(last_step, entry.status, entry.name)
        if logged == state and key != PARENT:
            return
        # With a fixed time, MLflow takes a step that is sent twice for the same one.
        metrics = [
            Metric(name, value, run.start_time + step, step) for name, step, value in entry.steps if step > logged.step
        ]
        metrics += [Metric(name, value, run.start_time, 0) for name, value in entry.metrics.items()]
        params = [Param(name, setting_text(value)) for name, value in entry.params.items()]
        tags = [RunTag(name, setting_text(value)) for name, value in (entry.tags | {"status": entry.status}).items()]
        client.log_batch(run.run_id, metrics, [] if logged.step else params, tags)
        if entry.documents or entry.files:
            with tempfile.TemporaryDirectory(prefix="grlora-") as staging:
                for name, document in entry.documents.items():
                    Folder.at(staging).write_json(name, document)
                if entry.files:
                    entry.files[0].copy_to(Folder.at(staging), entry.files[1])
                if entry.model and entry.model.has("model.json"):
                    _save_model(entry.model, Path(staging, "model"))
                client.log_artifacts(run.run_id, staging)
        if logged.status == "failed" and "error" not in entry.tags and key != PARENT:
            client.set_tag(run.run_id, "error", "")
        client.update_run(run.run_id, "RUNNING", entry.name)
        if entry.status != "running":
            client.set_terminated(run.run_id, STATUSES[entry.status])
        client.set_tag(run.run_id, "grlora.logged", " ".join(map(str, state)))
        self._logged[key] = state


@contextmanager
def run_artifacts(run_id: str, names: list[str]) -> Iterator[Folder]:
    """A temporary copy of some of a run's artifacts."""
    uri = tracking_uri()
    if uri.startswith("sqlite:///") and not Path(uri.removeprefix("sqlite:///")).exists():
        raise InputError(f"There is no MLflow store at {uri}. Run this beside mlflow.db, or set MLFLOW_TRACKING_URI.")
    with tempfile.TemporaryDirectory(prefix="grlora-") as copy:
        try:
            client = MlflowClient(uri)
            for name in names:
                client.download_artifacts(run_id, name, copy)
        except (MlflowException, OSError) as error:
            raise InputError(redact(f"MLflow run {run_id} at {uri} is not a study's parent run: {error}")) from None
        yield Folder.at(copy)


def serve_ui(port: int) -> None:
    """Become MLflow's UI, on loopback and without its background jobs, which take 2 GB."""
    os.environ.update(MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false", MLFLOW_BACKEND_STORE_URI=tracking_uri())
    arguments = ["-m", "mlflow", "ui", "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    os.execv(sys.executable, [sys.executable, *arguments, "--uvicorn-opts", "--log-level warning"])
