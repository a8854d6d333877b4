"""The screen that a study's link opens: a saved view of MLflow's table of runs."""

import json
from contextlib import suppress

from mlflow import MlflowClient

from grlora.tracking.store import experiment_name, sqlite_file, tracking_uri

LATEST = "grlora.latest_view"  # An experiment's tag.
MOST_COLUMNS = 40  # MLflow allows a tag 5,000 characters.


def runs_page(experiment: str, view: str | None = None) -> str:
    return f"/#/experiments/{experiment}/runs?workflowType=machine_learning" + f"&viewStateShareKey={view}" * bool(view)


def save_view(client: MlflowClient, experiment: str, parent: str, columns: list[tuple[str, str]]) -> None:
    """The view has its parent run's id as its key. `columns` are pairs such as ("params", "lora.rank")."""
    names = [f"{kind}.`{name}`" for kind, name in columns[:MOST_COLUMNS]]
    state = {
        "searchFilter": f"tags.`mlflow.parentRunId` = '{parent}'",
        "orderByKey": "metrics.`val_last`",
        "orderByAsc": False,
        "selectedColumns": names,
    }
    client.set_experiment_tag(experiment, f"mlflow.sharedViewState.{parent}", json.dumps(state))
    client.set_experiment_tag(experiment, LATEST, parent)


def latest_view() -> str | None:
    """The page of the study that was written last."""
    uri = tracking_uri()
    if (file := sqlite_file(uri)) and not file.exists():
        return None
    with suppress(Exception):  # MLflow's own server then says what is wrong with the store.
        experiment = MlflowClient(uri).get_experiment_by_name(experiment_name(uri))
        if experiment and LATEST in experiment.tags:
            return runs_page(experiment.experiment_id, experiment.tags[LATEST])
    return None
