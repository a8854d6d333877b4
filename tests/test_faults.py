"""A study on the embedded Ray meets each fault, and still ends with the unbroken results."""

import ipaddress
import signal
import sys
from contextlib import suppress
from pathlib import Path

import pandas as pd
import psutil
import pytest
from helpers import VIT, options
from services import (
    assert_mlflow_mirrors,
    destroy,
    ending,
    family,
    free_port,
    is_alive,
    mlflow_runs,
    titled,
    wait_for,
    with_own_mounts,
)

from grlora.plan import resolve
from grlora.testing import DIGITS, result_of, train, without_timing

pytestmark = pytest.mark.slow
SETTINGS = DIGITS | {"method": "irgp", "train.epochs": 150, "data.validation": 0.1}
RATES = [0.01, 0.02, 0.03, 0.04]
STUDY = ["study", "mine.yaml", *options(SETTINGS), "--output", "out"]


@pytest.fixture(autouse=True)
def study_file(workplace):
    Path("mine.yaml").write_text(f"space: {{train.lr: {RATES}}}")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return [train(resolve("quick", SETTINGS | {"train.lr": rate}), tmp_path_factory.mktemp("run")) for rate in RATES]


def saved(folder="out"):
    return {file: file.stat().st_mtime_ns for file in Path(folder).glob("**/checkpoints/*.json")}


def assert_unbroken(unbroken, folder="out", uri=None):
    found = [pd.read_json(file, typ="series", precise_float=True) for file in sorted(Path(folder).glob("rows/*.json"))]
    assert [without_timing(row["result"]) for row in found] == list(map(without_timing, unbroken))
    assert_mlflow_mirrors(pd.read_parquet(f"{folder}/results.parquet"), uri)


def test_the_driver_is_interrupted_terminated_and_killed(services, unbroken):
    for stop, checkpoints in ((signal.SIGINT, 1), (signal.SIGTERM, 4), (signal.SIGKILL, 8)):
        driver = services.grlora(*STUDY)
        wait_for(lambda count=checkpoints: len(saved()) >= count)
        started = family(driver)
        driver.send_signal(stop)
        output = ending(driver, -stop if stop == signal.SIGKILL else 130)
        wait_for(lambda started=started: not any(map(is_alive, started)), 15)
        if stop != signal.SIGKILL:
            assert output.endswith("Stopped. The same command continues from here.\n")
            assert "RUNNING" not in {run.info.status for run in mlflow_runs()[2].values()}
    written = saved()
    unfinished = next(iter(written)).with_name(f".{32 * 'a'}.partial")
    unfinished.write_bytes(b"half a checkpoint")
    ending(services.grlora(*STUDY))
    assert written.items() <= saved().items() and not unfinished.exists()
    assert_unbroken(unbroken)


def test_a_trials_process_is_killed_and_mlflow_goes_away_and_returns(services, unbroken):
    port = free_port()
    server, uri = services.mlflow(port), f"http://127.0.0.1:{port}"
    driver = services.grlora(*STUDY, MLFLOW_TRACKING_URI=uri)
    wait_for(lambda: len(saved()) >= 2)
    destroy(server)
    wait_for(lambda: titled(driver, "ray::Training"))[0].kill()
    wait_for(lambda: len(saved()) >= 6)
    driver.send_signal(signal.SIGSTOP)  # Or this short study would end before the server is back.
    server = services.mlflow(port)
    driver.send_signal(signal.SIGCONT)
    output = ending(driver)
    assert "lost its process" in output and "is not up to date" not in output
    assert_unbroken(unbroken, uri=uri)
    destroy(server)
    assert "is not up to date" in ending(services.grlora(*STUDY, MLFLOW_TRACKING_URI=uri))


def open_ports(processes):
    addresses = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            sockets = (each.laddr for each in process.net_connections() if each.status == psutil.CONN_LISTEN)
            addresses += [(process.name(), each.ip.removeprefix("::ffff:")) for each in sockets]
    return addresses


def test_ddp_survives_a_killed_worker_and_trainer_and_listens_on_loopback_only(services):
    settings = [*options(SETTINGS | {"train.lr": 0.01}), "--workers", 2]
    Path("one.yaml").write_text("seeds: [1993]")
    driver = services.grlora("study", "one.yaml", *settings, "--output", "out")
    wait_for(saved)
    ports = open_ports([psutil.Process(driver.pid), *family(driver)])
    titled(driver, "ray::RayTrainWorker")[-1].kill()
    wait_for(lambda: len(saved()) == 2)
    titled(driver, "ray::Training")[0].kill()
    ending(driver)
    assert len(ports) > 8 and [each for each in ports if not ipaddress.ip_address(each[1]).is_loopback] == []
    ending(services.grlora("train", *settings, "--output", "whole", MLFLOW_EXPERIMENT_NAME="other"))
    assert_unbroken([result_of("whole")])


def test_the_disk_fills_up(services, unbroken):
    Path("small").mkdir()
    script = "mount -t tmpfs -o size=500k none small"
    then_copy = ["sh", "-c", '"$@"; status=$?; cp -r small/out out; exit $status', "-"]
    driver = services.start(
        *with_own_mounts(script), *then_copy, sys.executable, "-m", "grlora", *STUDY[:-1], "small/out"
    )
    output = ending(driver, 1)
    assert "No space left on device" in output.splitlines()[-1] and "Traceback" not in output
    written = saved()
    ending(services.grlora(*STUDY))
    assert written and written.items() <= saved().items()
    assert_unbroken(unbroken)


def test_trials_that_run_out_of_memory_or_diverge_fail_alone(services):
    Path("greedy.py").write_text("""
import os, torch
from grlora.projectors.drs import Drs

class Greedy(Drs):
    def plan(self, layers, memory):
        if self.settings.gain == 0.2:
            torch.empty(10**15)
        if self.settings.gain == 0.3:  # As the system's killer would.
            os.kill(os.getpid(), 9)
        return super().plan(layers, memory)
""")
    Path("mine.yaml").write_text(
        "set: {projector.kind: greedy.py:Greedy}\nspace: {projector.gain: [0.1, 0.2, 0.3, 1.0e+300]}"
    )
    assert "3 run(s) failed" in ending(services.grlora("study", "mine.yaml", *options(VIT), "--output", "out"), 1)
    rows, runs = pd.read_parquet("out/results.parquet"), mlflow_runs()[2]
    assert rows["status"].tolist() == ["finished", "failed", "failed", "failed"]
    for row, cause in zip(rows[1:].itertuples(), ("allocate memory", "lack of memory", "diverged"), strict=True):
        assert cause in row.error == runs[row.row].data.tags["error"] and runs[row.row].info.status == "FAILED"
        assert cause in Path("out/tables/unfinished.md").read_text()
