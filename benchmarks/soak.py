"""Kill a grid study with SIGKILL at random moments, and compare its results with an unbroken run's."""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import pandas as pd
import psutil

from grlora.tracking import MlflowClient, tracking_uri

STUDY = """
set: {model.name: test_vit, model.weights: random, model.image_size: 32, train.epochs: 12, lms.trains: all}
space: {lora.rank: [2, 4, 8], projector.kind: [drs, irgp], gms.weight: [0, 1]}
seeds: [1, 2]
"""
MEASURED = ("seconds_", "latency_", "peak_")


def start(output: str) -> psutil.Popen:
    command = [sys.executable, "-m", "grlora", "study", "soak.yaml", "--output", output]
    return psutil.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | {"MLFLOW_EXPERIMENT_NAME": output})


def checkpoints(output: str) -> dict[Path, int]:
    return {file: file.stat().st_mtime_ns for file in Path(output).glob("trials/*/checkpoints/*.json")}


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kill_after(has_begun: Callable[[], bool], delay: float) -> list[psutil.Process]:
    """Start the study, and kill it `delay` seconds after `has_begun`. Returns the processes that it had."""
    before, driver, zero = checkpoints("broken"), start("broken"), time.monotonic()
    while not has_begun() and driver.poll() is None:
        time.sleep(0.02)
    time.sleep(delay)
    assert driver.poll() is None, "The study ended before it could be killed."
    started = driver.children(recursive=True)
    driver.kill()
    driver.wait()
    assert before.items() <= checkpoints("broken").items(), "A finished task was trained again."
    print(f"killed after {time.monotonic() - zero:4.1f} s, with {len(checkpoints('broken'))} tasks saved", flush=True)
    return started


def main(kills: int, seed: int) -> None:
    Path("soak.yaml").write_text(STUDY)
    draws, started = random.Random(seed), []
    for _ in range(kills // 4):  # While it creates MLflow's store and starts Ray.
        started += kill_after(Path("broken/study.json").exists, draws.uniform(0, 15))
    assert start("whole").wait() == 0
    tasks = len(checkpoints("whole"))
    for count in sorted(draws.sample(range(1, tasks - 10), kills - kills // 4 - 1)):  # While it trains.
        count = max(count, len(checkpoints("broken")) + 1)
        started += kill_after(lambda count=count: len(checkpoints("broken")) >= count, draws.uniform(0, 0.5))
    started += kill_after(Path("broken/figures").exists, draws.uniform(0, 0.5))  # While it writes the report.
    assert start("broken").wait() == 0

    for name in ("results", "curves"):
        broken, whole = (pd.read_parquet(f"{output}/{name}.parquet") for output in ("broken", "whole"))
        kept = [column for column in whole if not column.startswith(MEASURED)]
        pd.testing.assert_frame_equal(broken[kept], whole[kept], check_exact=True)
    client, rows = MlflowClient(tracking_uri()), len(pd.read_parquet("whole/results.parquet"))
    runs = client.search_runs([client.get_experiment_by_name("broken").experiment_id])
    steps = [[point.step for point in client.get_metric_history(run.info.run_id, "accuracy/test")] for run in runs]
    assert {run.info.status for run in runs} == {"FINISHED"} and sorted(steps) == [[], *[[1, 2, 3, 4, 5]] * rows]
    assert not any(map(is_alive, started))
    print(
        f"After {kills} kills, all {rows} rows equal the unbroken ones, MLflow has each once, and no process is left."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main(arguments.kills, arguments.seed)
