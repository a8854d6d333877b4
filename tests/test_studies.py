"""Whole studies, from their scripts, on real Ray and MLflow."""

from pathlib import Path

import pandas as pd
import pytest
from helpers import ROOT, VIT, install, options
from services import mlflow_runs

TINY = {key: value for key, value in VIT.items() if key not in ("data.tasks", "data.train_per_class", "model.name")}


def test_the_rank_sweep_fills_its_folder_and_mlflow_and_prints_only_its_own_lines(command):
    done = command(
        ROOT / "studies/rank_sweep.py", *options(VIT | {"train.lr": 0.002}), "--seeds", "1993,1996", "--output", "out"
    )
    lines = done.stdout.splitlines()
    assert done.stderr == "" and "\x1b" not in done.stdout and lines[1].startswith("Running up to")
    assert lines[0] == "Data: 6 of 10 classes; 72 training, 6 validation, 60 test images, of 1,797; no file left out."
    progress = [line for line in lines[2 : lines.index("")] if "% done" not in line]
    assert [line.split()[:2] for line in progress] == [[f"[{n}/8]", "finished"] for n in range(1, 9)]
    assert "The best by validation is lora.rank=" in done.stdout and "grlora ui" in lines[-1]

    rows = pd.read_parquet("out/results.parquet")
    assert sorted(zip(rows["lora.rank"], rows["seed"], strict=True)) == [
        (r, s) for r in (1, 5, 10, 20) for s in (1993, 1996)
    ]
    client, parent, runs = mlflow_runs()
    assert parent.info.status == "FINISHED" and len(runs) == 8
    assert {"report.html", "results.parquet", "tables", "figures", "best.yaml"} <= {
        each.path for each in client.list_artifacts(parent.info.run_id)
    }
    for row in rows.to_dict("records"):
        run = runs[row["row"]]
        assert run.info.status == "FINISHED" and run.data.params["lora.rank"] == str(row["lora.rank"])
        assert (
            run.data.metrics["test_last"] == row["test_last"]
            and {"class_order", "version.torch"} <= run.data.tags.keys()
        )
        assert [point.step for point in client.get_metric_history(run.info.run_id, "accuracy/val")] == [1, 2, 3]
        assert {each.path for each in client.list_artifacts(run.info.run_id)} == {
            "result.json",
            f"{row['training']}.log",
        }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "arguments", "rows", "files"),
    [
        (
            "projector_sweep",
            ["--space", "projector.beta=0.1,10"],
            9,
            ["figures/heat-map-projector.zeta-projector.beta.pdf", "figures/layers.png"],
        ),
        ("suppression_sweep", ["--space", "lms.weight=0,1"], 24, ["tables/sensitivity-gms.tau.tex"]),
        ("ablation", [], 6, ["figures/curves.pdf"]),
        ("compare_methods", [], 9, ["figures/pareto.png", "tables/efficiency.md"]),
        ("joint_search", ["--trials", 6], 6 * 4 + 12, ["tables/importance.csv", "tables/trials.md"]),
        (
            "scaling",
            ["--set", "data.train_per_class=13", "--set", "model.name=test_vit", "--space", "data.tasks=2,3"],
            6,
            ["tables/scaling-workers.md"],
        ),
    ],
)
def test_each_study_runs_in_a_tiny_form(name, arguments, rows, files, command):
    settings = options(TINY if name == "scaling" else VIT)
    done = command(ROOT / f"studies/{name}.py", *settings, *arguments, "--seeds", 1993, "--output", "out")
    results = pd.read_parquet("out/results.parquet")
    assert done.stderr == "" and len(results) == len(mlflow_runs()[2]) == rows
    assert set(results["status"]) <= {"finished", "pruned"} and all(Path("out", file).stat().st_size for file in files)


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_package_holds_the_studies_and_runs_one(origin, command, workplace):
    site = install(origin, command)
    assert str(workplace) in command("-c", "import grlora_search_spaces as s; print(s.__file__)", **site).stdout
    small = ["--space", "lora.rank=1,5", "--retune", "train.lr=0.002,0.01", "--fresh-seeds", "1,2"]
    command("site/bin/grlora", "study", "rank_sweep", *options(VIT), *small, "--output", "out", **site)
    assert "lora.rank" in command("site/grlora_analysis/sensitivity.py", "out", **site).stdout
