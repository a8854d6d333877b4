"""What earlier releases stored still opens. Each archive in released/ was written by that release's own wheel."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from helpers import ROOT, result_of, write_classes
from services import assert_mlflow_mirrors

from grlora import load

ARCHIVES = sorted((ROOT / "tests/released").glob("*.zip"))


@pytest.fixture(params=ARCHIVES, ids=lambda archive: archive.stem, autouse=True)
def stored(request, workplace):
    shutil.unpack_archive(request.param, workplace)


@pytest.mark.parametrize("name", ["study", "small-net"])
def test_its_models_predict_as_they_did_and_learn_more(name, grlora):
    expected = json.loads(Path("predictions.json").read_text())[name]
    found = load(name).predict(sorted(Path("images").glob("*.png")), 2 if name == "small-net" else None)
    assert [each.label for each in found] == [label for label, _ in expected]
    if name == "small-net":  # The changelog says how the shortlist's confidences have changed.
        assert [each.confidence for each in found] == pytest.approx(
            [confidence for _, confidence in expected], abs=1e-3
        )
    write_classes(Path("new"), ["a", "b"], 5)
    assert grlora("learn", name, "--data", "new", "--output", "more")[0] == 0


def test_its_run_resumes_from_its_checkpoints(grlora):
    before, first = result_of("small-net"), Path("small-net/checkpoints/task-001.json").read_bytes()
    Path("small-net/checkpoints/task-002.json").unlink()
    assert grlora("train", "small-net.yaml", "--output", "small-net")[0] == 0
    assert result_of("small-net")["accuracy_matrix"] == before["accuracy_matrix"]
    assert Path("small-net/checkpoints/task-001.json").read_bytes() == first


def test_its_study_is_reported_and_reopened_without_training(grlora):
    before = pd.read_parquet("study/results.parquet")
    assert grlora("report", "study")[0] == 0
    status, output, _ = grlora("study", "study.yaml", "--output", "study")
    after = pd.read_parquet("study/results.parquet")
    assert status == 0 and "Running" not in output and after[before.columns].equals(before)
    assert_mlflow_mirrors(after)
    assert len(load("study").class_names) == 4
