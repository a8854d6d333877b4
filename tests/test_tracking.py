"""MLflow is checked before training, its advice works, and each row has a run of its own."""

import json
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from helpers import options
from services import all_runs, mlflow_runs

from grlora.errors import InputError
from grlora.store.folder import Folder
from grlora.testing import DIGITS
from grlora.tracking import Entry, MlflowClient, Tracker, latest_view, tracking_uri
from grlora.tracking.store import experiment_name
from grlora.tracking.views import NOTE

SMALL = DIGITS | {"method": "gpm", "train.epochs": 1}
TRAIN = ["train", *options(SMALL), "--output"]


@pytest.fixture
def refusal(grlora):
    def call():
        status, _, errors = grlora(*TRAIN, "refused")
        assert status == 2 and not Path("refused").exists()
        return errors

    return call


def test_a_deleted_experiment_is_refused_with_advice_that_works(refusal, grlora, monkeypatch):
    client = MlflowClient(tracking_uri())
    client.delete_experiment(number := client.get_experiment_by_name("grlora").experiment_id)
    assert f"mlflow experiments restore -x {number}" in (errors := refusal()) and "MLFLOW_EXPERIMENT_NAME" in errors
    client.restore_experiment(number)
    assert grlora(*TRAIN, "run")[0] == 0 and len(all_runs()) == 1


@pytest.mark.parametrize(
    ("uri", "message"),
    [
        ("file://{}/store", "is a file store"),
        ("./store", "is a file store"),
        ("nowhere://me:secret@127.0.0.1", "Check MLFLOW_TRACKING_URI"),
        ("sqlite:///{}/notes.txt", "Move the file aside"),
    ],
)
def test_a_store_that_cannot_work_is_refused_and_leaves_nothing(uri, message, refusal, workplace, monkeypatch):
    Path("notes.txt").write_text("not a database, " * 100)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri.format(workplace))
    assert message in (errors := refusal()) and "secret" not in errors and not Path("store").exists()


def test_a_server_that_refuses_the_user_is_not_waited_for(refusal, monkeypatch):
    class Forbidding(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(401)

    with HTTPServer(("127.0.0.1", 0), Forbidding) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{server.server_port}")
        assert "your credentials" in refusal()
        server.shutdown()


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("s3://bucket/artifacts", "pip install boto3"),
        ("{}/mlflow.db/below", "Cannot write"),
        ("{}/gone/mlruns/1", "is gone"),
    ],
)
def test_artifacts_that_could_not_be_written_are_refused(location, message, refusal, workplace, monkeypatch):
    monkeypatch.setitem(sys.modules, "boto3", None)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking_uri() + "?timeout=9")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "mine")
    MlflowClient(tracking_uri()).create_experiment("mine", location.format(workplace))
    assert message in refusal() and not Path("gone").exists()


def test_databricks_gets_an_absolute_experiment_name(workplace, monkeypatch):
    assert experiment_name("databricks") == experiment_name("databricks://profile") == "/Shared/grlora"
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "mine")
    with pytest.raises(InputError, match="=/Shared/mine"):
        experiment_name("databricks")


def artifacts_here():
    client = MlflowClient(tracking_uri())
    runs = client.search_runs([client.get_experiment_by_name("mine").experiment_id])
    assert all(Path(unquote(urlsplit(run.info.artifact_uri).path)).is_relative_to(Path.cwd()) for run in runs)
    return [{each.path for each in client.list_artifacts(run.info.run_id)} for run in runs]


@pytest.mark.parametrize("name", ["my%20work", "a b#1?", "100% é"])
def test_any_working_folder_holds_its_own_store_and_can_be_renamed_or_copied(name, grlora, workplace, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "mine")
    projects = workplace / "projects"
    (projects / name).mkdir(parents=True)
    if name != "my%20work":  # A new store takes seconds.
        shutil.copy("mlflow.db", projects / name)
    steps = [(None, name, "one"), (Path.rename, "renamed", "one"), (shutil.copytree, "copied", "two")]
    for move, folder, output in steps:
        if move:
            move(Path.cwd(), projects / folder)
        monkeypatch.chdir(projects / folder)
        sys.modules["mlflow.tracking._tracking_service.utils"]._artifact_repos_cache.clear()  # As in a new process.
        assert "grlora ui" in grlora(*TRAIN, output)[1]
        assert artifacts_here() == [{"model", "result.json"}] * (1 + (output == "two"))
    assert {folder.name for folder in projects.iterdir()} == {"renamed", "copied"}


def rates_by_folder():
    runs = all_runs()
    folders = {run.info.run_id: Path(run.data.tags["folder"]).name for run in runs if "folder" in run.data.tags}
    found = {folder: [] for folder in folders.values()}
    for run in (run for run in runs if run.info.run_id not in folders):
        rate = run.data.params["train.lr"]
        result = Path(MlflowClient(tracking_uri()).download_artifacts(run.info.run_id, "result.json"))
        assert f"train.lr={rate} " in run.info.run_name and json.loads(result.read_text())["config"][
            "train.lr"
        ] == float(rate)
        found[folders[run.data.tags["mlflow.parentRunId"]]].append(float(rate))
    return {folder: sorted(rates) for folder, rates in found.items()}


def test_a_copied_study_gets_runs_of_its_own_and_a_moved_one_keeps_its_runs(study):
    def content(*more):
        return {"set": SMALL, "space": {"train.lr": [0.01, 0.02, *more]}}

    study(content(), "a")
    for copy in "bc":
        shutil.copytree("a", copy)
    study(content(0.03), "a")
    study(content(0.04), "b")
    assert rates_by_folder() == {"a": [0.01, 0.02, 0.03], "b": [0.01, 0.02, 0.04]}
    Path("b").rename("moved")
    shutil.rmtree("a")
    study(content(0.04), "moved")
    study(content(0.05), "c")  # With `a` gone this looks like a move, yet its third row is another.
    found = rates_by_folder()
    assert sorted(rate for rates in found.values() for rate in rates) == [0.01, 0.01, 0.02, 0.02, 0.03, 0.04, 0.05]
    assert found["moved"] == [0.01, 0.02, 0.04]


def test_a_param_that_an_earlier_release_spelt_otherwise_stays(workplace):
    for kind in ("/home/me/soft.py:Soft", "soft.py:Soft"):
        tracker = Tracker("owner", Folder.at("run"), Entry("run", "finished", {"projector.kind": kind}))
        assert "not up to date" not in tracker.close()
    assert [run.data.params for run in all_runs()] == [{"projector.kind": "/home/me/soft.py:Soft"}]


def test_the_printed_link_opens_on_the_studys_runs_with_its_keys_and_its_conclusion(study):
    question = "Is ![it](http://127.0.0.1/x) <b>*so*</b>?"
    study({"question": question, "set": SMALL, "space": {"train.lr": [0.0001, 0.05]}})
    client, parent, _ = mlflow_runs()
    experiment, link = client.get_experiment_by_name("grlora"), study.output.split()[-1]
    assert link.endswith(latest_view())
    view = json.loads(json.loads(experiment.tags[f"mlflow.sharedViewState.{link.split('=')[-1]}"])["state"])
    runs = client.search_runs([experiment.experiment_id], view["searchFilter"], order_by=[f"{view['orderByKey']} DESC"])
    assert [run.data.params["train.lr"] for run in runs] == ["0.05", "0.0001"] and not view["orderByAsc"]
    assert {"params.`train.lr`", "metrics.`test_last`", "attributes.`Dataset`"} <= set(view["selectedColumns"])
    assert [each.dataset.name for run in runs for each in run.inputs.dataset_inputs] == ["digits"] * 2
    assert all("best by validation is train.lr=0.05" in tags[NOTE] for tags in (experiment.tags, parent.data.tags))
    assert parent.data.tags[NOTE].startswith(r"Is ![it\](http://127.0.0.1/x) &lt;b&gt;\*so\*")

    client.set_experiment_tag(experiment.experiment_id, NOTE, "My own words.")
    study({"set": SMALL, "space": {"train.lr": [0.0001, 0.05]}})
    assert client.get_experiment_by_name("grlora").tags[NOTE] == "My own words."
