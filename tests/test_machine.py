"""Runs take what the machine really offers, and the embedded Ray starts wherever it is asked to."""

import os
import socket
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import ROOT, VIT, options, write_digits
from services import ending, with_own_mounts

from grlora.cluster.allocation import Allocation, Placement, allocate
from grlora.cluster.session import bypass_proxies
from grlora.runtime import machine
from grlora.testing import DIGITS, result_of

SMALL = options(DIGITS | {"method": "gpm", "train.epochs": 1})
LAPTOP = [{"CPU": 8.0}]


@pytest.mark.parametrize(("limit", "threads"), [("1", 1), ("3,2", 3), ("64", 8), ("", 8), ("0", 8), ("many", 8)])
def test_the_users_thread_limit_holds_unless_threads_are_asked_for(limit, threads, workplace, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", limit)
    assert allocate(Placement(max_concurrent=1), LAPTOP, 1, True).threads == threads
    assert allocate(Placement(threads=4), LAPTOP, 1, True) == Allocation(4, 0, 2)


def test_a_run_takes_the_threads_that_are_asked_for(grlora):
    threads = min(2, machine.usable_cpus())
    try:
        assert grlora("train", *SMALL, "--threads", threads, "--output", "run")[0] == 0
    finally:
        torch.set_num_threads(1)
    assert result_of("run")["environment"]["threads"] == threads


@pytest.mark.parametrize(
    "quota",
    [
        "echo 100000 100000 > cpu.max",
        "echo 50000 100000 > cpu.max",
        "mkdir cpu && echo 100000 > cpu/cpu.cfs_quota_us && echo 100000 > cpu/cpu.cfs_period_us",
    ],
)
def test_a_containers_quota_limits_trials_and_threads(quota, services):
    inside = with_own_mounts(f"mount -t tmpfs none /sys/fs/cgroup && (cd /sys/fs/cgroup && {quota})")
    script = "from grlora.cluster.allocation import *; from grlora.runtime.machine import *; limit_threads()\n"
    script += "print(local_nodes(1)[0]['CPU'], torch.get_num_threads())"
    assert ending(services.start(*inside, sys.executable, "-c", script)) == "1 1\n"


@pytest.mark.parametrize(("opens", "capability", "usable"), [(False, (9, 0), 0), (True, (6, 1), 0), (True, (8, 9), 2)])
def test_a_gpu_counts_only_if_torch_can_run_on_it(opens, capability, usable, monkeypatch):
    answers = {"is_available": opens, "device_count": 2, "get_device_capability": capability}
    for name, answer in (answers | {"get_arch_list": ["sm_75", "sm_90a", "sm_120", "compute_120"]}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    assert machine.usable_gpus.__wrapped__() == usable


@pytest.mark.parametrize(
    ("given", "kept"), [({"NO_PROXY": ".lab"}, ".lab,"), ({"no_grpc_proxy": "a, b"}, "a,b,"), ({}, "")]
)
def test_the_users_own_proxy_exceptions_stay(given, kept, monkeypatch):
    monkeypatch.setattr(os, "environ", environment := dict(given))
    bypass_proxies()
    assert set(environment.values()) == {f"{kept}127.0.0.1,localhost,::1"} and environment.keys() >= {
        "no_proxy",
        *given,
    }


@pytest.mark.slow
@pytest.mark.parametrize("temporary", ["t" * 62, "a b$é"])
def test_a_study_runs_behind_a_proxy_with_any_tmpdir_and_a_gpu_that_only_ray_sees(temporary, command, workplace):
    (workplace / temporary).mkdir()
    Path("mine.yaml").write_text("space: {train.lr: [0.01, 0.02]}")
    script = "from grlora.cluster import session; import os; os.environ.update(session.LOOPBACK | session.QUIET)\n"
    script += "from ray._private.accelerators import NvidiaGPUAcceleratorManager as Manager\n"
    script += "Manager.get_current_node_num_accelerators = staticmethod(lambda: 1)\n"
    script += "del os.environ['CUDA_VISIBLE_DEVICES']; import torch; torch.cuda.is_available = lambda: False\n"
    script += "from grlora.cli import main; main()"
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        names = ["http_proxy", "https_proxy", "grpc_proxy", "all_proxy", "HTTP_PROXY", "HTTPS_PROXY"]
        environment = dict.fromkeys(names, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        environment |= {"TMPDIR": str(workplace / temporary), "OMP_NUM_THREADS": "1", "no_proxy": "", "NO_PROXY": ""}
        done = command(
            "-c", script, "study", "mine.yaml", *SMALL, "--max-concurrent", 1, "--output", "out", **environment
        )
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()
    assert "each worker has 1 CPU." in done.stdout and set(pd.read_parquet("out/results.parquet")["device"]) == {"cpu"}


@pytest.mark.slow
def test_the_oldest_timm_and_pillow_read_a_vit_and_avif(command, workplace):
    pins = [pin for pin in command(ROOT / ".ci/floors.py").stdout.split() if pin.startswith(("timm", "pillow"))]
    command("-m", "pip", "install", "--quiet", "--no-deps", "--target", "old", *pins)
    write_digits("data", suffix="avif")
    settings = options(VIT | {"data.path": "data", "data.classes": 4, "data.tasks": 2})
    command("-m", "grlora", "train", *settings, "--output", "run", PYTHONPATH=str(workplace / "old"))
    assert f"timm=={result_of('run')['environment']['versions']['timm']}" in pins
