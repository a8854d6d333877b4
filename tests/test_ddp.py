"""The number of workers changes results by rounding only."""

import json
from pathlib import Path

import pytest
import torch
from helpers import ROOT, VIT, assert_near, checkpoints, options, result_of, tiny, train

from grlora import load
from grlora.settings import resolve
from grlora.study.cluster import LOOPBACK

# 26 images a task in batches of 5 leave one for the last, so some workers get none.
UNEVEN = {"train__batch_size": 5, "train__epochs": 2, "eval__batch_size": 7}
CONFIGS = {
    "gr-lora": tiny(augment__flip=True, **UNEVEN),
    "irgp-projector": tiny(projector__kind="irgp", **UNEVEN),
    "irgp": tiny("irgp", projector__zeta=0.5, data__val_per_class=3, train__schedule="plateau", **UNEVEN),
    "irgp-exp": tiny("irgp-exp", model__name="lenet", train__lr=0.01, **UNEVEN),
    "trgp": tiny("trgp", **UNEVEN),
}


def worker(rank, workers, folder):
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=workers)
    for name, config in CONFIGS.items():
        train(config, folder / name)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


@pytest.fixture(scope="module")
def on_three_workers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ddp")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK["GLOO_SOCKET_IFNAME"])
        torch.multiprocessing.spawn(worker, (3, folder), nprocs=3)
    return folder


def assert_same_run(several, one, workers):
    result, expected = result_of(several), result_of(one)
    assert result["environment"]["workers"] == workers
    assert result["accuracy_matrix"] == expected["accuracy_matrix"]
    assert result["passes_per_image"] == expected["passes_per_image"]
    assert [task["loss"] for task in result["training"]] == pytest.approx(
        [task["loss"] for task in expected["training"]], rel=2e-3
    )
    for found, wanted in zip(checkpoints(several), checkpoints(one), strict=True):
        for name in wanted:
            if name.startswith(("net.", "head", "own_means", "shared_means")):
                assert_near(found[name], wanted[name], 2e-3)


@pytest.mark.parametrize("name", CONFIGS)
def test_three_workers_agree_with_one(name, on_three_workers, tmp_path):
    train(CONFIGS[name], tmp_path)
    assert_same_run(on_three_workers / name, tmp_path, 3)


@pytest.mark.slow
def test_the_workers_option_agrees_with_one_worker(command, workplace):
    done = command("-m", "grlora", "train", *options(VIT), "--workers", 2, "--output", "two")
    train(resolve("quick", VIT), "one")
    assert_same_run("two", "one", 2)
    assert done.stderr == ""


def test_a_users_trainer_agrees_with_one_worker_and_gets_metrics_and_checkpoints(command, workplace):
    command(ROOT / "tests/user_trainer.py", workplace, 2, 0, json.dumps({"preset": "quick"} | VIT))
    reports, result = json.loads(Path("reports.json").read_text()), train(resolve("quick", VIT), "one")
    assert [report["metrics"]["task"] for report in reports] == [1, 2, 3]
    assert [report["metrics"]["test_last"] for report in reports] == result["curves"]["accuracy"]
    last = Path(reports[-1]["path"])
    assert_same_run(last, "one", 2)
    assert len(load(last / "model").class_names) == 6
    assert (last / "checkpoints/task-001.safetensors").stat().st_nlink == 3
