"""The screen that a study's link opens: a saved view of MLflow's table of runs."""

import html
import json
import re
from contextlib import suppress

from mlflow import MlflowClient
from mlflow.entities import RunInfo

from grlora.tracking.store import experiment_name, sqlite_file, tracking_uri

LATEST = "grlora.latest_view"  # An experiment's tag.
NOTE, OPENING = "mlflow.note.content", "Latest study: "
WIDTHS = {"attributes": 200, "metrics": 105, "params": 85, "tags": 85}  # The least, in pixels.
MOST_COLUMNS, MOST_CHARACTERS = 24, 5000  # Older servers allow a tag no more characters.


def runs_page(experiment: str, view: str | None = None) -> str:
    return f"/#/experiments/{experiment}/runs?workflowType=machine_learning" + f"&viewStateShareKey={view}" * bool(view)


def save_view(client: MlflowClient, experiment: str, parent: RunInfo, columns: list[tuple[str, str]]) -> None:
    """The view has its parent run's id as its key. `columns` are pairs such as ("params", "lora.rank")."""
    widths = {f"{kind}.`{name}`": max(WIDTHS.get(kind, 0), 30 + 8 * len(name)) for kind, name in columns[:MOST_COLUMNS]}
    state = {
        "searchFilter": f"tags.`mlflow.parentRunId` = '{parent.run_id}'",
        "orderByKey": "metrics.`val_last`",
        "orderByAsc": False,
        "selectedColumns": list(widths),
        "columnOrder": ["attributes.`Run Name`", "runDateAndNestInfo", *widths, "duration"],
        "columnWidths": widths,
    }
    view = {"name": parent.run_name, "createdAt": parent.start_time, "state": json.dumps(state)}
    client.set_experiment_tag(experiment, f"mlflow.sharedViewState.{parent.run_id}", json.dumps(view))
    client.set_experiment_tag(experiment, LATEST, parent.run_id)


def description(*paragraphs: str) -> str:
    """Plain text as the Markdown that MLflow renders."""
    escaped = (
        re.sub(r"[\\*`|~]|\](?=\()|(?<![^\W_])_|^[#+-]", r"\\\g<0>", html.escape(each, False)) for each in paragraphs
    )
    return "\n\n".join(filter(None, escaped))[:MOST_CHARACTERS]


def describe_experiment(client: MlflowClient, experiment: str, study: str, conclusion: list[str]) -> None:
    """MLflow shows this above the runs. A description that a user wrote is left alone."""
    if (client.get_experiment(experiment).tags.get(NOTE) or OPENING).startswith(OPENING):
        client.set_experiment_tag(experiment, NOTE, description(f"{OPENING}{study}. {conclusion[0]}", *conclusion[1:]))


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
