"""Looking into a study that has broken or stopped, and continuing it from its folder alone."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import yaml
from helpers import FROZEN, VIT, write_digits
from services import mlflow_runs

from grlora.config.files import load_preset
from grlora.store.folder import Folder
from grlora.store.lease import leased
from grlora.testing import DIGITS

SMALL = DIGITS | {"method": "gpm"}
GRID = {"set": SMALL, "space": {"train.lr": [0.01, 0.02]}}
SEARCH = {
    "set": SMALL,
    "space": {"train": {"lr": {"low": 0.01, "high": 0.1, "log": True}}},
    "search": "tpe",
    "trials": 2,
}
NOISY = """
import sys
from grlora.projectors.drs import Drs

class Noisy(Drs):
    def plan(self, layers, memory):
        print("planning at s3://me:secret@bucket")
        print("a remark", file=sys.stderr)
        if self.settings.gain == 0.2:
            raise RuntimeError("too much")
        return super().plan(layers, memory)
"""


def test_a_trainings_prints_and_traceback_are_in_its_log_and_in_mlflow(study, grlora):
    Path("noisy.py").write_text(NOISY)
    content = {"set": VIT | {"projector.kind": "noisy.py:Noisy"}, "space": {"projector.gain": [0.1, 0.2]}}
    study(content, status=1)
    rows = study(content, status=1)
    good, bad = (Path(f"out/logs/{name}.log") for name in rows["training"])
    assert good.read_text().count("planning at s3://bucket\na remark\n") == 2 and "Task 3 of 3" in good.read_text()
    assert bad.read_text().count('noisy.py", line 10, in plan') == 2 and str(bad) in study.output
    client, _, runs = mlflow_runs()
    assert Path(client.download_artifacts(runs[2].info.run_id, bad.name)).read_text() == bad.read_text()
    output = grlora("status", "out")[1]
    assert "1 finished, 1 failed" in output and "Row 2 failed: RuntimeError: too much" in output and str(bad) in output


def test_status_tells_a_running_study_from_a_stopped_and_an_ended_one(study, grlora):
    study(GRID, status=130, limit=1)
    assert grlora("status", "out")[1].startswith("mine on quick: 1 finished, 1 pending.\nIt is not running.")
    with leased(Folder.at("out"), "study.json") as folder:
        folder.write_json("progress.json", {"done": 1, "total": 4, "seconds": 30})
        assert "It is running. About 0:01:30 left." in grlora("status", "out")[1]
    study(GRID)
    assert "2 finished.\nIt has ended." in grlora("status", "out")[1]
    assert grlora("status", ".")[0] == grlora("study", ".")[0] == 2


@pytest.mark.parametrize("content", [GRID, SEARCH | {"confirm": {"top": 1, "seeds": [1]}}], ids=["grid", "search"])
def test_a_folder_continues_with_its_own_definition_and_preset(content, study, grlora, monkeypatch):
    whole = study(content, "whole")
    study(content, status=130, limit=1)
    Path("mine.yaml").unlink()
    monkeypatch.setitem(load_preset("quick").by_method["small-net"], "train.epochs", 1)  # As a later release might.
    study.limit = None
    assert grlora("study", "out")[0] == 0
    shown = ["train.lr", "seed", "setting", "changed", "val_last", "test_last"]
    assert pd.read_parquet("out/results.parquet")[shown].equals(whole[shown])
    assert yaml.safe_load(Path("out/best.yaml").read_text())["set"]["train.epochs"] == 5


def test_a_co_author_continues_with_their_own_copy_of_the_data(study, grlora, monkeypatch):
    write_digits("data")
    study({"set": FROZEN | {"data.path": "data"}})
    Path("elsewhere").mkdir()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{Path('mlflow.db').absolute()}")
    monkeypatch.chdir("elsewhere")
    assert grlora("study", "../out", "--seeds", "1993,1")[0] == 0
    shutil.move("../data", "my copy")
    assert "There is nothing at" in grlora("study", "../out")[2]
    assert grlora("study", "../out", "--set", "data.path=my copy", "--seeds", "1993,1,2")[0] == 0
    assert len(study.jobs) == 3 == len(pd.read_parquet("../out/results.parquet"))
