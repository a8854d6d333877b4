"""Whole studies, from their scripts, on real Ray and MLflow."""

import os
import secrets
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import psutil
import pytest
from helpers import DIGITS, ROOT, VIT, options

from grlora.study.cluster import LOOPBACK
from grlora.tracking import MlflowClient, tracking_uri

SMALL = options(DIGITS | {"method": "irgp"})
TINY = {key: value for key, value in VIT.items() if key not in ("data.tasks", "data.train_per_class", "model.name")}


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def children():
    client = MlflowClient(tracking_uri())
    runs = client.search_runs([client.get_experiment_by_name("grlora").experiment_id])
    (parent,) = (run for run in runs if "mlflow.parentRunId" not in run.data.tags)
    assert {run.data.tags.get("mlflow.parentRunId") for run in runs} == {None, parent.info.run_id}
    return client, parent, {int(run.data.tags["row"]): run for run in runs if run is not parent}


def test_the_rank_sweep_fills_its_folder_and_mlflow_and_prints_only_its_own_lines(command):
    done = command(ROOT / "studies/rank_sweep.py", *options(VIT), "--output", "out")
    lines = done.stdout.splitlines()
    assert done.stderr == "" and "\x1b" not in done.stdout and lines[0].startswith("Running up to")
    progress = [line for line in lines[1 : lines.index("")] if "% done" not in line]
    assert [line.split()[:2] for line in progress] == [[f"[{n}/8]", "finished"] for n in range(1, 9)]
    assert "Best by validation: lora.rank=" in done.stdout and "grlora ui" in lines[-1]

    rows = pd.read_parquet("out/results.parquet")
    assert sorted(zip(rows["lora.rank"], rows["seed"], strict=True)) == [
        (r, s) for r in (1, 5, 10, 20) for s in (1993, 1996)
    ]
    client, parent, runs = children()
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
        assert [each.path for each in client.list_artifacts(run.info.run_id)] == ["result.json"]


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
        ("compare_methods", [], 4, ["figures/pareto.png", "tables/efficiency.md"]),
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
    assert done.stderr == "" and len(results) == len(children()[2]) == rows
    assert set(results["status"]) <= {"finished", "pruned"} and all(Path("out", file).stat().st_size for file in files)


@pytest.mark.slow
def test_a_cluster_runs_two_worker_trials_with_pruning(command, workplace):
    environment = {"RAY_AUTH_TOKEN": secrets.token_hex(32)} | LOOPBACK
    hold = """
from grlora.study.cluster import ray_session
with ray_session(workers=2):
    import ray
    print(ray.get_runtime_context().gcs_address, flush=True)
    input()
"""
    Path("mine.yaml").write_text("space: {train.lr: [0.05, 0.04, 0.00001, 0.06]}\nprune: true")
    with subprocess.Popen(
        [sys.executable, "-c", hold],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | environment,
    ) as cluster:
        try:
            address = cluster.stdout.readline().strip()
            arguments = [
                "mine.yaml",
                *SMALL,
                "--set",
                "data.validation=0.3",
                "--workers",
                2,
                "--max-concurrent",
                1,
                "--output",
                "out",
            ]
            done = command("-m", "grlora", "study", *arguments, "--address", address, **environment)
        finally:
            cluster.communicate("\n")
    rows = pd.read_parquet("out/results.parquet")
    assert address.startswith("127.0.0.1:") and done.stderr == "" and set(rows["workers"]) == {2}
    assert rows["status"].tolist() == ["finished", "finished", "pruned", "finished"]


@pytest.mark.slow
def test_a_stopped_or_killed_study_resumes_to_the_unbroken_results(command):
    study = [
        "-m",
        "grlora",
        "study",
        "projector_sweep",
        *SMALL,
        "--set",
        "train.epochs=150",
        "--set",
        "projector.beta=1",
        "--seeds",
        "1",
        "--output",
    ]
    family = []
    for stop, checkpoints in ((signal.SIGTERM, 2), (signal.SIGKILL, 7)):
        with subprocess.Popen(
            [sys.executable, *study, "out"], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
        ) as driver:
            while len(list(Path("out").glob("trials/*/checkpoints/*.json"))) < checkpoints and driver.poll() is None:
                time.sleep(0.05)
            family += psutil.Process(driver.pid).children(recursive=True)
            driver.send_signal(stop)
            assert driver.wait() == (130 if stop == signal.SIGTERM else -stop)
            assert stop == signal.SIGKILL or driver.stderr.read().startswith("Stopped.")
    written = {file: file.stat().st_mtime_ns for file in Path("out").glob("trials/*/checkpoints/*.json")}
    command(*study, "out")
    assert all(file.stat().st_mtime_ns == time for file, time in written.items())
    client, _, runs = children()
    for run in runs.values():
        steps = [point.step for point in client.get_metric_history(run.info.run_id, "accuracy/test")]
        assert run.info.status == "FINISHED" and sorted(steps) == [1, 2, 3]
    command(*study, "whole")
    assert pd.read_parquet("out/curves.parquet").equals(pd.read_parquet("whole/curves.parquet"))
    # After a kill, one of Ray's agents waits a minute for its head before it exits.
    deadline = time.monotonic() + 150
    while (left := list(filter(is_alive, family))) and time.monotonic() < deadline:
        time.sleep(1)
    assert not left


@pytest.mark.slow
def test_the_wheel_holds_the_studies_and_runs_one(command, workplace):
    shutil.copytree(ROOT, "source", ignore=shutil.ignore_patterns(".*", "build", "runs", "ml*", "*.egg-info"))
    command("-m", "pip", "install", "--quiet", "--no-deps", "--target", "site", "./source")
    shutil.rmtree("source")
    site = {"PYTHONPATH": str(workplace / "site")}
    assert str(workplace) in command("-c", "import grlora_search_spaces as s; print(s.__file__)", **site).stdout
    command(
        "-m",
        "grlora",
        "study",
        "compare_methods",
        *options(VIT),
        "--seeds",
        1,
        "--space",
        "method=gr-lora,lora-drs",
        "--output",
        "out",
        **site,
    )
    assert "lora-drs" in command("site/grlora_analysis/sensitivity.py", "out", **site).stdout
