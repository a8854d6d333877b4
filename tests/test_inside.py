"""What a report makes of per-image predictions, and when it shows the pictures."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import FROZEN
from made_up import cells, grid, made_up, named, with_predictions
from scipy import stats
from services import mlflow_runs

from grlora.testing import DIGITS
from grlora_analysis.data import Study
from grlora_analysis.inside import inside
from grlora_analysis.results import results


def margin(files):
    (found,) = cells(named(results(Study(files)), "differences"), "Test set ±")
    return found


def two_settings(seeds):
    return made_up(grid(rank=[1, 5]), lambda v, seed: 60.0 + v["rank"] + seed + seed * v["rank"] / 50, range(seeds))


def test_the_test_sets_error_is_that_of_a_mean_over_tasks_of_paired_images():
    correct = np.random.default_rng(0).random((2, 330)) < 0.7
    files = with_predictions(two_settings(1), lambda row, _: correct[row["row"]], (30, 300))
    small, large = np.split(100.0 * correct[1] - 100.0 * correct[0], [30])
    assert margin(files) == pytest.approx(stats.norm.isf(0.025) * np.hypot(stats.sem(small), stats.sem(large)) / 2)


def test_seeds_that_err_on_the_same_images_do_not_shrink_it_and_the_headline_warns():
    correct = np.random.default_rng(0).random((2, 80)) < 0.7
    one, five = (with_predictions(two_settings(n), lambda row, _: correct[row["row"] % 2]) for n in (1, 5))
    assert margin(five) == pytest.approx(margin(one))
    assert "4.2 points better" in (answer := results(Study(five)).answer) and "test set is too small" in answer


def test_classes_confusions_and_mistakes_are_those_of_the_best_by_validation(monkeypatch):
    monkeypatch.setattr("grlora_analysis.output.Figure.savefig", lambda *_, **__: None)
    # The better setting takes the first ten images of class c1 for c2, which is in the next task.
    files = with_predictions(two_settings(2), lambda row, i: (i >= 20) | (i % 2 == 0) if row["rank"] == 5 else i < 0)
    section = inside(Study(files))
    assert named(section, "classes").rows[:2] == [
        ["c1", "c2", 50, 50, 40],
        ["c0", None, pytest.approx(np.nan, nan_ok=True), 100, 40],
    ]
    assert named(section, "task-confusion").rows == named(section, "routes").rows == [[1, 75, 25], [2, 0, 100]]
    assert cells(named(section, "mistakes"), "Image") == [f"{image}.png" for image in range(19, 0, -2)]


def test_pictures_are_shown_only_when_asked_for_and_never_reach_mlflow(study, grlora):
    content = {"set": DIGITS | FROZEN, "space": {"head.kind": ["prototypes", "ridge"]}}
    study(content)
    assert 'class="picture"' not in Path("out/report.html").read_text()
    assert grlora("report", "out", "--images", "--row", 2)[0] == 0
    mistakes = pd.read_csv("out/tables/mistakes.csv")
    assert Path("out/report.html").read_text().count('class="picture"') == len(mistakes) > 0
    assert set(mistakes["Row"]) == {2}
    study(content | {"seeds": [1993, 1]}, status=130, limit=0)  # It stops before it writes a new report.
    client, parent, _ = mlflow_runs()
    assert 'class="picture"' not in Path(client.download_artifacts(parent.info.run_id, "report.html")).read_text()
    assert grlora("report", parent.info.run_id)[0] == 0 and Path("report/tables/classes.csv").exists()
    for arguments, message in ((["out", "--row", 9], "no predictions"), ([parent.info.run_id, "--images"], "folder")):
        status, _, errors = grlora("report", *arguments)
        assert status == 2 and message in errors
