"""A study's decisions, with the trainings run in this process instead of under Tune."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from helpers import VIT, options
from services import all_runs, free_port

from grlora import load
from grlora.config.files import load_preset
from grlora.data import sources
from grlora.data.catalog import Catalog, Samples
from grlora.plan import resolve
from grlora.plan.builtin import SMALL_NET_METHODS
from grlora.study.definition import load_definition
from grlora.study.rows import RowMaker, grouped
from grlora.study.search import OPENING_TRIALS, Search
from grlora.study.selection import rungs
from grlora.testing import DIGITS, result_of, without_timing

SMALL = DIGITS | {"method": "irgp", "data.classes": 10, "data.tasks": 4, "data.validation": 0.3, "train.epochs": 2}
SEARCH = {
    "set": SMALL | {"train.epochs": 6},
    "space": {"train.lr": {"low": 0.005, "high": 0.1, "log": True}, "projector.zeta": [0.5, 0.9]},
}
SEARCH |= {"search": "tpe", "trials": 11, "prune": True, "confirm": {"top": 2, "seeds": [1, 2]}}


def test_a_grid_shares_trainings_and_each_row_equals_a_separate_run(study, grlora):
    content = {"set": VIT, "space": {"gms.weight": [0, 30], "gms.tau": [0.1, 1]}, "seeds": [5]}
    rows = study(content)
    assert len(rows) == 4 and [len(job["configs"]) for job in study.jobs] == [3]
    assert rows["unread"].tolist() == ["gms.tau", "gms.tau", "", ""] and len(all_runs()) == 5

    changes = VIT | {"gms.weight": 30, "gms.tau": 1, "seed": 5, "data.validation": 0.1}
    grlora("train", *(f"--set={key}={value}" for key, value in changes.items()), "--output", "alone")
    assert without_timing(json.loads(Path("out/rows/00004.json").read_text())["result"]) == without_timing(
        result_of("alone")
    )

    written = {file: file.stat().st_mtime_ns for file in Path("out").rglob("checkpoints/*")}
    rows = study(content | {"space": content["space"] | {"routing.kind": ["shortlist", "exhaustive"]}})
    assert len(rows) == 8 and len(all_runs()) == 10  # With the parent, and the separate run.
    assert written == {file: file.stat().st_mtime_ns for file in Path("out").rglob("checkpoints/*")}


def test_a_grid_is_extended_but_not_changed(study, grlora):
    content = {"set": SMALL, "space": {"train.lr": [0.001, 0.05]}, "seeds": [1]}
    before = study(content)
    assert study(content).equals(before) and not study.jobs
    after = study(content | {"space": {"train.lr": [0.01, 0.001, 0.05]}, "seeds": [1, 2]})
    assert len(after) == 6 and len(study.jobs) == 4 and after[:2].equals(before)
    for change, difference in [
        ({"set": SMALL | {"train.epochs": 3}}, "train.epochs: was 2, now 3"),
        ({"prune": True}, "prune"),
    ]:
        study(content | {"seeds": [1, 2], "space": {"train.lr": [0.01, 0.001, 0.05]}} | change, status=2)
        assert difference in study.errors

    assert (
        yaml.safe_load(Path("out/best.yaml").read_text())["set"]["train.lr"]
        == after.groupby("train.lr")["val_last"].mean().idxmax()
    )
    assert grlora("train", "out/best.yaml", "--output", "best")[0] == 0
    assert result_of("best")["config"]["train.lr"] == load("out/model").config.train.lr == 0.05


def test_a_diverged_trial_fails_alone_and_shows_its_cause(study):
    rows = study({"set": SMALL, "space": {"train.lr": [0.05, 1e12]}}, status=1)
    assert rows["status"].tolist() == ["finished", "failed"] and pd.isna(rows["test_last"][1])
    assert "diverged" in rows["error"][1] and "diverged" in Path("out/report.html").read_text()
    (failed,) = (run for run in all_runs() if "error" in run.data.tags)
    assert failed.info.status == "FAILED"


def test_a_search_prunes_confirms_and_resumes_with_its_history(study, grlora):
    whole = study(SEARCH)
    searched, confirmed = (whole[whole["stage"] == stage] for stage in ("search", "confirmation"))
    pruned = searched[searched["status"] == "pruned"]
    assert (
        len(searched) == 11
        and len(pruned) >= 2
        and pruned["val_last"].isna().all()
        and (pruned["tasks_done"] == 2).all()
    )
    assert sorted(zip(confirmed["role"], confirmed["seed"], strict=True)) == [
        (role, seed) for role in ("best", "default", "runner-up 1") for seed in (1, 2)
    ]
    assert set(confirmed.query("role == 'best'")["train.lr"]) == {searched["train.lr"][searched["val_last"].idxmax()]}
    assert {file.name for file in Path("out/trials").iterdir()} == set(whole.query("status == 'finished'")["training"])
    assert sorted(run.data.tags["status"] for run in all_runs() if "row" in run.data.tags) == sorted(whole["status"])

    for limit in (0, 9, 4):
        study(SEARCH, "broken", status=130, limit=limit)
        assert "RUNNING" not in {run.info.status for run in all_runs()}
        assert "still to finish" in grlora("report", "broken")[1]
    kept = ["train.lr", "projector.zeta", "seed", "status", "role", "val_last", "test_last"]
    assert study(SEARCH, "broken")[kept].equals(whole[kept]) and len(study.jobs) == 17 - 13
    assert study(SEARCH | {"trials": 12})["trial"].max() == 12


def test_scrambled_test_labels_change_no_choice(study, monkeypatch):
    honest, digits = study(SEARCH), sources._digits()
    test = digits.test
    scrambled = Samples((test.labels + test.digests.astype(int) % 10) % 10, test.digests, test.rows, test.read)
    monkeypatch.setattr(sources, "_digits", lambda: Catalog(digits.class_names, digits.train, scrambled))
    blind = study(SEARCH, "scrambled")
    chosen = ["train.lr", "projector.zeta", "seed", "status", "role", "tasks_done", "val_last"]
    assert blind[chosen].equals(honest[chosen]) and blind["test_last"].max() < 65 < honest["test_last"].max()
    assert Path("scrambled/best.yaml").read_text() == Path("out/best.yaml").read_text()
    study(SEARCH, status=2)
    assert "content of the data" in study.errors


def test_a_search_is_conditional_tries_several_heads_and_can_confirm_on_other_classes(study):
    space = {
        "projector.kind": ["drs", "irgp"],
        "projector.zeta": {"low": 0.5, "high": 1},
        "lora.rank": {"low": 1, "high": 4},
    }
    content = {
        "set": VIT | {"data.classes": 4, "data.tasks": 2},
        "space": space | {"gms.tau": {"low": 0.01, "high": 1}},
    }
    rows = study(
        content
        | {
            "search": "random",
            "trials": 4,
            "heads_per_trial": 2,
            "confirm": {"top": 1, "seeds": [1], "disjoint_classes": True},
        }
    )
    searched = rows[rows["stage"] == "search"]
    assert searched.groupby("trial")["gms.tau"].nunique().tolist() == [2] * 4 and len(study.jobs) == 6
    assert (
        searched["projector.zeta"].isna().equals(searched["projector.kind"] == "drs")
        and searched["projector.kind"].nunique() == 2
    )
    stored = [json.loads(file.read_text()) for file in Path("out/rows").iterdir()]
    tuned, confirmed = (
        {c for row in stored if row["stage"] == stage for c in row["result"]["class_order"]}
        for stage in ("search", "confirmation")
    )
    assert len(tuned) == len(confirmed) == 4 and not tuned & confirmed
    assert all((row["result"]["validation"] is None) == (row["stage"] == "confirmation") for row in stored)


def test_a_search_ends_with_its_hours_or_its_space(study):
    small = {"set": SMALL, "search": "tpe", "confirm": {"top": 1, "seeds": [1]}}
    assert study(small | {"space": {"train.lr": [0.01, 0.05]}, "trials": 9})["trial"].max() == 2
    assert study(small | {"space": SEARCH["space"], "hours": 1e-6}, "timed")["trial"].max() == 1


def test_disk_use_is_bounded_and_the_winner_is_kept(study):
    rows = study({"set": SMALL, "space": {"train.lr": [0.0001, 0.05, 0.001]}, "keep_gb": 0})
    assert [file.name for file in Path("out/trials").iterdir()] == [rows["training"][rows["val_last"].idxmax()]]
    assert rows["test_last"].notna().all()
    shutil.rmtree("out/trials")  # As a user short of disk might.
    study({"set": SMALL, "space": {"train.lr": [0.0001, 0.05, 0.001]}, "keep_gb": 0})
    assert not study.jobs and load("out/model").config.train.lr == 0.05


def test_mlflow_is_rebuilt_from_the_files_and_analysis_reads_it(study, grlora, monkeypatch, empty_store):
    content = {"set": SMALL, "space": {"train.lr": [0.01, 0.05]}}
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://user:secret@127.0.0.1:{free_port()}")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    study(content)
    assert "MLflow does not answer" in study.output.splitlines()[1]
    assert "not up to date" in study.output and "secret" not in study.output
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    study(content)
    (parent,) = (run for run in all_runs() if "mlflow.parentRunId" not in run.data.tags)
    assert not study.jobs and len(all_runs()) == 3
    assert grlora("report", parent.info.run_id)[0] == 0
    assert Path("report/tables/results.csv").read_text() == Path("out/tables/results.csv").read_text()


def test_rungs_fall_on_evaluated_tasks():
    assert [rungs(10, 1), rungs(50, 10), rungs(4, 1), rungs(2, 1)] == [{3, 5}, {20, 30}, {2}, set()]


def test_each_method_gets_the_same_budget_and_those_with_old_images_say_so(study, grlora):
    arguments = ["--set", "model.name=mlp", *options(DIGITS | {"train.epochs": 1}), "--trials", 2, "--output", "out"]
    study.jobs, study.limit = [], None
    status, output, _ = grlora("study", "compare_methods", *arguments)
    rows = pd.read_parquet("out/results.parquet")
    searched = rows[rows["stage"] == "search"]
    assert status == 0 and searched.groupby("method")["trial"].nunique().to_dict() == dict.fromkeys(
        SMALL_NET_METHODS, 2
    )
    assert "After a search for each" in output
    for table in ("tuned", "results", "trials", "efficiency"):
        labels = pd.read_csv(f"out/tables/{table}.csv").iloc[:, 0]
        assert all(("keeps old images" in label) == label.startswith(("er,", "a-gem,", "joint,")) for label in labels)


def test_a_study_is_not_extended_with_workers_that_would_change_its_results(study):
    content = {"set": DIGITS | {"method": "gpm", "model.name": "resnet18", "model.image_size": 9, "train.epochs": 1}}
    before = study(content)
    assert study(content | {"seeds": [1993, 1]}, status=2, arguments=["--workers", 2]).equals(before)
    assert "Continue with --workers 1" in study.errors
    assert study(content, arguments=["--workers", 2]).equals(before)  # With nothing to train, nothing can differ.


@pytest.mark.parametrize(
    ("search", "prune", "prune_options"),
    [("GPSampler", "MedianPruner", {"n_startup_trials": 2}), ("qmc", "SuccessiveHalving", {"min_resource": 2})],
)
def test_a_study_can_name_optunas_samplers_and_pruners(search, prune, prune_options, study):
    content = SEARCH | {"search": search, "prune": prune, "prune_options": prune_options, "trials": 9}
    content |= {"space": {"train.lr": {"low": 1e-4, "high": 0.1, "log": True}}, "confirm": {"top": 1, "seeds": [1]}}
    content |= {"search_options": {"n_startup_trials": 3}} if search == "GPSampler" else {}
    study(content, status=130, limit=7)
    rows = study(content).query("stage == 'search'")
    pruned, finished = (rows[rows["status"] == status] for status in ("pruned", "finished"))
    assert rows["train.lr"].nunique() == 9 and len(pruned) and pruned["tasks_done"].min() >= 2
    assert pruned["train.lr"].median() < finished["train.lr"].median()
    if search == "qmc":  # After its random first trial, Sobol's sequence halves the range.
        assert np.log10(rows["train.lr"][1:4]).tolist() == pytest.approx([-4, -2.5, -1.75])
    else:
        assert rows["train.lr"][3:].median() > 0.01


def test_the_winner_is_not_the_setting_with_the_easiest_stream(study):
    settings = {key: value for key, value in SMALL.items() if key != "data.classes"}
    rows = study({"set": settings, "space": {"data.classes": [10, 4], "train.lr": [1e-4, 0.002]}})
    assert rows["data.classes"][rows["val_last"].idxmax()] == 4
    assert (
        yaml.safe_load(Path("out/best.yaml").read_text())["set"]["data.classes"]
        == load("out").config.data.classes
        == 10
    )


@pytest.mark.parametrize("kind", ["tpe", "gp"])
def test_a_search_opens_with_the_defaults_and_gives_each_projector_its_share(kind):
    definition = load_definition("joint_search", {"search": kind}, VIT, {})
    search, rows = Search(RowMaker(definition, load_preset("quick"), {}), ""), []
    for _ in range(OPENING_TRIALS):
        rows += search.next_trial(rows)
    first, *spread = (trial[0].values for trial in grouped(rows, "trial"))
    defaults = resolve("quick", VIT).effective()
    assert {key for key in first if first[key] != defaults[key]} == {"projector.gain"}  # Its default is null.
    assert sorted(each["projector.kind"] for each in spread) == ["drs", "drs", "gpm", "gpm", "irgp", "irgp"]
    assert len({each["train.lr"] for each in spread}) == 6


def test_a_gaussian_process_learns_from_pruned_trials_too(study):
    content = SEARCH | {"search": "gp", "space": {"train.lr": {"low": 1e-6, "high": 0.1, "log": True}}, "trials": 10}
    rows = study(content | {"confirm": {"top": 1, "seeds": [1], "defaults": False}})
    trials = rows.query("stage == 'search'")
    assert trials["status"].eq("pruned").any() and trials["train.lr"][OPENING_TRIALS:].median() > 0.005
    assert rows["role"].dropna().tolist() == ["best"]
