"""The number of workers changes results by rounding only."""

import json
from pathlib import Path

import pytest
from helpers import ROOT, VIT, options, tiny
from services import all_runs

from grlora import load
from grlora.plan import resolve
from grlora.testing import assert_same_run, train, train_on_workers
from grlora.tracking import tracking_uri

# 26 images a task in batches of 5 leave one for the last, so some workers get none.
UNEVEN = {"train__batch_size": 5, "train__epochs": 2, "eval__batch_size": 7}
CONFIGS = {
    "gr-lora": tiny(augment__flip=True, **UNEVEN),
    "irgp-projector": tiny(projector__kind="irgp", **UNEVEN),
    "irgp": tiny("irgp", projector__zeta=0.5, data__val_per_class=3, train__schedule="plateau", **UNEVEN),
    "irgp-exp": tiny("irgp-exp", model__name="lenet", train__lr=0.01, **UNEVEN),
    "er": tiny("er", **UNEVEN),
    "a-gem": tiny("a-gem", **UNEVEN),
}


@pytest.fixture(scope="module")
def on_three_workers(tmp_path_factory):
    return train_on_workers(CONFIGS, 3, tmp_path_factory.mktemp("ddp"))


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
    command(
        ROOT / "tests/user_trainer.py", workplace, 2, 0, json.dumps({"preset": "quick", "mlflow": tracking_uri()} | VIT)
    )
    reports, result = json.loads(Path("reports.json").read_text()), train(tiny(data__validation=0.1), "one")
    (run,) = all_runs()
    assert run.info.status == "FINISHED" and run.data.metrics["val_last"] == reports[-1]["metrics"]["val_last"]
    assert [report["metrics"]["task"] for report in reports] == [1, 2, 3]
    assert [report["metrics"]["test_last"] for report in reports] == result["curves"]["accuracy"]
    last = Path(reports[-1]["path"])
    assert_same_run(last, "one", 2)
    assert len(load(last / "model").class_names) == 6
    assert (last / "checkpoints/task-001.safetensors").stat().st_nlink == 3
