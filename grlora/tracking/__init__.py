"""All MLflow access. Files are the record: MLflow is brought up to date from them, and can be at any time."""

import os

# MLflow reads these as it is imported. Its defaults contact its makers' servers.
os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", DO_NOT_TRACK="true", MLFLOW_MODEL_CATALOG_URI="")
os.environ.setdefault("MLFLOW_UV_AUTO_DETECT", "false")  # It would put the current project's files in a model.
os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "CRITICAL")
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")  # The tracker retries by itself.
os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")

from mlflow import MlflowClient

from grlora.tracking.runs import PARENT, Entry, Tracker
from grlora.tracking.store import check_store, run_artifacts, serve_ui, tracking_uri
from grlora.tracking.views import latest_view

__all__ = [
    "PARENT",
    "Entry",
    "MlflowClient",
    "Tracker",
    "check_store",
    "latest_view",
    "run_artifacts",
    "serve_ui",
    "tracking_uri",
]
