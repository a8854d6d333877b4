"""Settings that are tuned again at every point of a grid, and tuning on other runs than the reported ones."""

import json
import re
from pathlib import Path

import pytest
import yaml
from helpers import write_digits

from grlora import load
from grlora.data import sources
from grlora.data.catalog import Catalog, Samples
from grlora.study.definition import Range, load_definition
from grlora.testing import DIGITS

SMALL = DIGITS | {"method": "gpm", "data.validation": 0.3}
# One epoch needs a higher rate than the range holds.
STUDY = {"set": SMALL, "space": {"train.epochs": [1, 8]}, "confirm": {"seeds": [1, 2]}, "trials": 3}
STUDY |= {"reference": {"train.epochs": 1}}
STUDY |= {"retune": {"train.lr": {"low": 1e-4, "high": 1e-2, "log": True}}}


def test_every_point_gets_the_same_widened_lattice_and_its_best_runs_on_fresh_seeds(study):
    rows = study(STUDY)
    tuning, best = rows.query("stage == 'search'"), rows.query("role == 'best'")
    one, eight = (sorted(each) for _, each in tuning.groupby("train.epochs")["train.lr"])
    assert one == eight and one[:4] == [1e-4, 1e-3, 1e-2, 0.1] and set(tuning["seed"]) == {1993}
    assert rows.groupby("point")["train.epochs"].nunique().tolist() == [1, 1]
    for epochs, reported in best.groupby("train.epochs"):
        surface = tuning[tuning["train.epochs"] == epochs].set_index("train.lr")["val_last"]
        (rate,) = set(reported["train.lr"])
        assert surface[rate] == surface.max() and one[0] < rate < one[-1] and reported["seed"].tolist() == [1, 2]
    assert set(rows.query("role == 'default'")["train.lr"]) == {0.05} and best["test_average"].notna().all()
    assert re.search(r"train.epochs=1 .* reference", study.output)
    chosen = yaml.safe_load(Path("out/best.yaml").read_text())["set"]
    winner = load("out").config
    assert (winner.seed, winner.train.epochs, winner.train.lr) == (1, chosen["train.epochs"], chosen["train.lr"])

    for limit in (7, 2):
        study(STUDY, "broken", status=130, limit=limit)
    kept = ["train.epochs", "train.lr", "seed", "role", "val_last", "test_last"]
    assert study(STUDY, "broken")[kept].equals(rows[kept])

    more = study(STUDY | {"space": {"train.epochs": [1, 8, 3]}})
    assert sorted(more.query("stage == 'search' and `train.epochs` == 3")["train.lr"]) == one
    assert {job["configs"][0]["train.epochs"] for job in study.jobs} == {3}


def test_scrambled_test_labels_change_no_choice(study, monkeypatch):
    content = STUDY | {"confirm": {"seeds": [1], "defaults": False}}
    honest, digits = study(content), sources._digits()
    test = digits.test
    scrambled = Samples((test.labels + test.digests.astype(int) % 10) % 10, test.digests, test.rows, test.read)
    monkeypatch.setattr(sources, "_digits", lambda: Catalog(digits.class_names, digits.train, scrambled))
    blind, chosen = study(content, "scrambled"), ["train.epochs", "train.lr", "role", "val_last"]
    assert blind[chosen].equals(honest[chosen]) and not blind["test_last"].equals(honest["test_last"])


def test_it_can_tune_on_the_first_tasks_of_another_data_set(study):
    write_digits(Path("other"))
    tune_on = {"tasks": 2, "set": {"data.path": "other", "data.classes": 4}}
    rows = study(STUDY | {"retune": {"train.lr": [0.001, 0.05]}, "space": {}, "reference": None, "tune_on": tune_on})
    stored = [json.loads(file.read_text()) for file in sorted(Path("out/rows").iterdir())]
    assert rows.groupby("stage")["tasks"].unique().map(list).to_dict() == {"confirmation": [3], "search": [2]}
    assert all((row["result"]["task_classes"][0][0].isalpha()) == (row["stage"] == "search") for row in stored)
    assert yaml.safe_load(Path("out/best.yaml").read_text())["set"]["data.classes"] == 6


def test_a_pinned_rate_makes_the_rank_sweep_a_plain_grid():
    tuned, pinned = (load_definition("rank_sweep", {}, given, {}) for given in ({}, {"train.lr": 0.002}))
    varied = load_definition("rank_sweep", {}, {}, {"train.lr": [0.002, 0.02]})
    assert list(tuned.retune) == ["train.lr"] and not set(tuned.seeds) & set(tuned.fresh_seeds)
    assert not pinned.is_tuned and not varied.is_tuned and len(pinned.seeds) == 3


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"space": {"train.lr": [0.1, 0.2]}}, "cannot be retuned"),
        ({"search": "tpe"}, "same budget"),
        ({"reference": {"train.epochs": 2}}, "not a point"),
        ({"trials": 1}, "at least 2 trials"),
        ({"retune": {"lora.rank": [1, 2]}}, "no effect"),
        ({"retune": {"data.first_task": [1, 2]}}, "changes the problem"),
        ({"confirm": {"seeds": [1993]}}, "must be fresh"),
        ({"tune_on": {"tasks": 4}}, "has 3 tasks"),
        ({"tune_on": {"set": {"train.epochs": 2}}}, "is varied"),
    ],
)
def test_what_could_not_be_a_fair_comparison_is_refused(change, cause, grlora):
    Path("mine.yaml").write_text(yaml.safe_dump(STUDY | change))
    status, _, errors = grlora("study", "mine.yaml", "--output", "out")
    assert status == 2 and cause in errors and not Path("out").exists()


def test_a_ranges_values_are_round_and_distinct():
    assert [Range(low=2e-3, high=5.4e-2, log=True).at(step / 3) for step in range(-1, 5)] == [
        *(0.000667, 0.002, 0.006, 0.018, 0.054, 0.162)
    ]
    assert [Range(low=0.99, high=0.999).at(share) for share in (0.25, 0.5)] == [0.99225, 0.9945]
    assert Range(low=2, high=32, log=True).at(0.5) == 8


def test_a_rate_that_diverges_in_tuning_does_not_fail_the_study(study):
    rows = study({"set": SMALL, "retune": {"train.lr": [0.05, 1e12]}, "confirm": {"seeds": [1], "defaults": False}})
    assert rows["status"].tolist() == ["finished", "failed", "finished"] and rows["train.lr"][2] == 0.05
