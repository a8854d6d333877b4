"""Find MLflow's store, and check before any training that runs can be written to it."""

import glob
import logging
import os
import sqlite3
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Experiment
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.utils.file_utils import local_file_uri_to_path
from sqlalchemy import URL, make_url

from grlora.config.text import short_hash
from grlora.errors import InputError, explain, redact
from grlora.store.folder import PARTIAL, Folder

# Without this, the UI opens on its pages for language-model traces.
KIND = {"mlflow.experimentKind": "custom_model_development"}
ELSEWHERE = "set MLFLOW_EXPERIMENT_NAME to a new name"
REPOINT = (
    "UPDATE experiments SET artifact_location = :new WHERE artifact_location = :old",
    "UPDATE runs SET artifact_uri = :new || substr(artifact_uri, length(:old) + 1) "
    "WHERE substr(artifact_uri, 1, length(:old) + 1) = :old || '/'",
)

logging.getLogger("urllib3").setLevel(logging.ERROR)  # Its retry warnings quote URLs.


def _sqlite_uri(file: Path) -> str:
    """A percent sign in a folder's name must not be taken for an escape."""
    return URL.create("sqlite", database=file.as_posix()).render_as_string()


def _default_uri() -> str:
    return _sqlite_uri(Path("mlflow.db").absolute())


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or _default_uri()


def is_server(uri: str) -> bool:
    return uri.startswith(("http://", "https://"))


def sqlite_file(uri: str) -> Path | None:
    url = make_url(uri) if uri.startswith("sqlite:///") else None
    return Path(url.database) if url and url.database and not url.query else None


def experiment_name(uri: str) -> str:
    is_databricks = uri.startswith("databricks")
    name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or ("/Shared/grlora" if is_databricks else "grlora")
    if is_databricks and not name.startswith("/"):
        raise InputError(f"Databricks names experiments by their path. Set MLFLOW_EXPERIMENT_NAME=/Shared/{name}.")
    return name


def _create_tables(file: Path) -> None:
    """A process that is killed while MLflow creates its tables would leave them unusable, so that happens aside."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(Path(tempfile.gettempdir(), f"grlora-{short_hash(str(file.absolute()))}.lock")):
        if not file.exists():
            partial = file.with_name(f".{file.name}{PARTIAL}")
            for stale in file.parent.glob(f"{glob.escape(partial.name)}*"):
                stale.unlink()
            MlflowClient(_sqlite_uri(partial))
            partial.rename(file)


def _follow_folder(file: Path) -> None:
    """MLflow stores where `mlruns` was. Point it to the one beside `file`, if the project was renamed or copied."""
    with closing(sqlite3.connect(file, timeout=30)) as database, database:
        for (location,) in database.execute("SELECT artifact_location FROM experiments").fetchall():
            old = _local_folder(location or "")
            if old is None or old.parent.name != "mlruns" or old.parents[1] == file.parent:
                continue
            if (new := file.parent / "mlruns" / old.name).exists() or not old.parents[1].exists():
                for statement in REPOINT:
                    database.execute(statement, {"old": location, "new": new.as_uri()})


def _local_folder(location: str) -> Path | None:
    return Path(local_file_uri_to_path(location)) if urlsplit(location).scheme in ("", "file") else None


def connect(uri: str) -> tuple[MlflowClient, Experiment]:
    """A client and our experiment. The store and the experiment are created if need be."""
    name, file = experiment_name(uri), sqlite_file(uri)
    if file and not file.exists():
        _create_tables(file)
    elif file and uri == _default_uri() and file.stat().st_size:
        _follow_folder(file)
    client = MlflowClient(uri)
    if (experiment := client.get_experiment_by_name(name)) is None:
        # MLflow's own choice is a bare path, which it later reads as a URI.
        folder = (file.parent / "mlruns" / short_hash(name)).absolute().as_uri() if file else None
        experiment = client.get_experiment(client.create_experiment(name, folder, KIND))
    if experiment.lifecycle_stage == "deleted":
        raise InputError(
            f"The MLflow experiment {name!r} has been deleted. Run `MLFLOW_TRACKING_URI={uri} mlflow experiments "
            f"restore -x {experiment.experiment_id}`, or {ELSEWHERE}."
        )
    return client, experiment


def is_passing(uri: str, error: BaseException) -> bool:
    """Whether a server is only away, so that trying again later may work."""
    return is_server(uri) and isinstance(error, MlflowException) and error.get_http_status_code() >= 500


def _require_artifact_store(uri: str, experiment: Experiment) -> None:
    location = experiment.artifact_location
    where = f"The MLflow experiment {experiment.name!r} keeps its artifacts in {location}"
    if folder := _local_folder(location):
        if folder.parent.name == "mlruns" and not folder.parents[1].exists():
            raise InputError(f"{where}, but {folder.parents[1]} is gone. Move that folder back, or {ELSEWHERE}.")
        Folder.at(folder).require_writable()
        return
    try:
        get_artifact_repository(location, uri).list_artifacts("grlora-check")
    except ImportError as error:
        package = {"s3": "boto3", "gs": "google-cloud-storage"}.get(urlsplit(location).scheme, error.name)
        raise InputError(
            f"{where}, which MLflow cannot reach without a library. Run `pip install {package}`."
        ) from None
    except Exception as error:  # Each kind of store has errors of its own.
        if is_passing(uri, error):
            raise
        raise InputError(f"{where}, which cannot be read ({explain(error)}). Check your credentials for it.") from None


def check_store(uri: str) -> str | None:
    """Refuse a store that would never take the runs. Returns a remark if its server is only away."""
    if urlsplit(uri).scheme in ("", "file") and uri != "databricks" and not os.environ.get("MLFLOW_ALLOW_FILE_STORE"):
        raise InputError(
            f"MLFLOW_TRACKING_URI={uri} is a file store, which MLflow no longer writes. "
            "Unset it to use mlflow.db here, or set it to sqlite:////PATH/mlflow.db or a server's address."
        )
    try:
        _require_artifact_store(uri, connect(uri)[1])
    except InputError:
        raise
    except Exception as error:  # Each kind of store and server has errors of its own.
        if is_passing(uri, error):
            return redact(f"MLflow does not answer at {uri}. The runs will be written when it does.")
        fix = (
            "Move the file aside for a new one"
            if sqlite_file(uri)
            else "Check MLFLOW_TRACKING_URI and your credentials"
        )
        raise InputError(f"Cannot use MLflow at {uri} ({explain(error)}). {fix}.") from None
    return None


@contextmanager
def run_artifacts(run_id: str, names: list[str], optional: list[str]) -> Iterator[Folder]:
    """A temporary copy of some of a run's artifacts, and of those of the `optional` ones that it has."""
    uri = tracking_uri()
    if (file := sqlite_file(uri)) and not file.exists():
        raise InputError(f"There is no MLflow store at {uri}. Run this beside mlflow.db, or set MLFLOW_TRACKING_URI.")
    with tempfile.TemporaryDirectory(prefix="grlora-") as copy:
        try:
            client = MlflowClient(uri)
            for name in (*names, *(each.path for each in client.list_artifacts(run_id) if each.path in optional)):
                client.download_artifacts(run_id, name, copy)
        except (MlflowException, OSError) as error:
            raise InputError(redact(f"MLflow run {run_id} at {uri} is not a study's parent run: {error}")) from None
        yield Folder.at(copy)


def serve_ui(port: int) -> None:
    """Become MLflow's UI, on loopback and without its background jobs, which take 2 GB."""
    if tracking_uri() == _default_uri() and Path("mlflow.db").exists():
        _follow_folder(Path("mlflow.db").absolute())
    os.environ.update(MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false", MLFLOW_BACKEND_STORE_URI=tracking_uri())
    arguments = ["-m", "mlflow", "ui", "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    os.execv(sys.executable, [sys.executable, *arguments, "--uvicorn-opts", "--log-level warning"])
