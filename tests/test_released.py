"""What earlier releases stored still opens. Each archive in released/ was written by that release's own wheel."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import yaml
from helpers import ROOT, options, write_classes
from services import assert_mlflow_mirrors

from grlora import load
from grlora.errors import InputError
from grlora.study.requests import request_run
from grlora.testing import result_of

ARCHIVES = sorted((ROOT / "tests/released").glob("*.zip"))


@pytest.fixture(params=ARCHIVES, ids=lambda archive: archive.stem, autouse=True)
def stored(request, workplace):
    shutil.unpack_archive(request.param, workplace)
    return request.param.stem


@pytest.mark.parametrize("name", ["study", "small-net"])
def test_its_models_predict_as_they_did_and_learn_more(name, grlora, stored):
    expected = json.loads(Path("predictions.json").read_text())[name]
    found = load(name).predict(sorted(Path("images").glob("*.png")), 2 if name == "small-net" else None)
    assert [each.label for each in found] == [label for label, _ in expected]
    if (name, stored) != ("study", "0.1.0"):  # The changelog says how the shortlist's confidences have changed.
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
    assert result_of("small-net")["training"][1]["loss"] == pytest.approx(before["training"][1]["loss"], rel=1e-3)
    assert Path("small-net/checkpoints/task-001.json").read_bytes() == first


def test_its_study_is_reported_and_reopened_without_training(grlora):
    # Format 1 does not hold its preset, so its `changed` is counted from today's.
    before = pd.read_parquet("study/results.parquet").drop(columns="changed")
    assert grlora("report", "study")[0] == 0
    status, output, _ = grlora("study", "study.yaml", "--output", "study")
    after = pd.read_parquet("study/results.parquet")
    assert status == 0 and "Running" not in output and after[before.columns].equals(before)
    assert_mlflow_mirrors(after)
    assert len(load("study").class_names) == 4


def test_its_study_is_extended_and_mended_with_its_own_defaults(study, stored):
    before, content = pd.read_parquet("study/results.parquet"), yaml.safe_load(Path("study.yaml").read_text())
    images = sorted(Path("images").glob("*.png"))
    labels = [each.label for each in load("study").predict(images)]
    for part in ("model", "trials"):
        shutil.rmtree(f"study/{part}")
    assert study(content, "study")["test_last"].equals(before["test_last"]) and len(study.jobs) == 1
    assert [each.label for each in load("study").predict(images)] == labels
    study(content | {"seeds": [1993, 7]}, "study")
    (job,) = study.jobs
    assert job["configs"][0]["seed"] == 7
    if stored >= "0.3.0":
        return
    assert "defaults that it began with" in study.output
    assert (job["configs"][0]["train.last_batch"], job["configs"][0]["augment.test_crop"]) == ("full", None)
    assert yaml.safe_load(Path("study/best.yaml").read_text())["set"]["train.last_batch"] == "full"


@pytest.mark.parametrize("stored", ARCHIVES[1:], ids=lambda archive: archive.stem, indirect=True)
def test_its_search_on_wide_pictures_keeps_its_preset_and_its_squashing(grlora):
    before, expected = pd.read_parquet("search/results.parquet"), json.loads(Path("predictions.json").read_text())
    status, output, _ = grlora("study", "search.yaml", "--output", "search")
    assert status == 0 and "Running" not in output
    assert (
        pd.read_parquet("search/results.parquet")[before.columns]
        .drop(columns="changed")
        .equals(before.drop(columns="changed"))
    )
    found = load("search").predict(sorted(Path("wide").glob("*/*")), 1)
    assert [each.confidence for each in found] == pytest.approx([each[1] for each in expected["search"]], abs=1e-4)


@pytest.mark.parametrize("stored", ARCHIVES[1:2], ids=lambda archive: archive.stem, indirect=True)
def test_its_batch_norm_model_answers_in_company_and_refuses_without():
    model, files = load("batch-norm"), sorted(Path("company").iterdir())
    expected = json.loads(Path("predictions.json").read_text())["batch-norm"]
    with pytest.warns(UserWarning, match="without batch-norm statistics"):
        assert [each.label for each in model.predict(files, 1)] == [label for label, _ in expected]
    for few in (files[:1], files[:5], files[:1] * 40):
        with pytest.raises(InputError, match="Train it again"):
            model.predict(few, 1)


@pytest.mark.parametrize("stored", ARCHIVES[2:3], ids=lambda archive: archive.stem, indirect=True)
def test_its_rank_sweep_is_continued_as_the_grid_that_it_was(grlora):
    before, settings = (
        pd.read_parquet("rank-sweep/results.parquet"),
        yaml.safe_load(Path("rank-sweep/best.yaml").read_text())["set"],
    )
    del settings["lora.rank"]
    for _ in range(2):
        status, output, _ = grlora("study", "rank_sweep", *options(settings), "--output", "rank-sweep")
        assert status == 0 and "Running" not in output
        assert pd.read_parquet("rank-sweep/results.parquet")[before.columns].equals(before)


@pytest.mark.parametrize("stored", ARCHIVES[2:3], ids=lambda archive: archive.stem, indirect=True)
def test_its_run_on_quick_keeps_its_image_size():
    marker = json.loads(Path("small-net/run.json").read_text())
    marker["settings"]["model.image_size"] = 48
    Path("small-net/run.json").write_text(json.dumps(marker))
    assert [request_run(None, {}, name).config.model.image_size for name in ("small-net", "new")] == [48, 32]
