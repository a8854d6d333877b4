"""Runs and studies from Python, in a user's own process and a user's own Ray."""

import json
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT
from services import all_runs, ending, family, is_alive, wait_for

import grlora
from grlora.data.stream import build_stream
from grlora.testing import CPU, DIGITS, result_of

SMALL = DIGITS | {"method": "gpm", "data.validation": 0.3}
IN_OWN_RAY = """
import json, runpy, signal, sys
from grlora.cluster.session import ray_session
with ray_session(workers=2):
    import ray, grlora
    SMALL = json.loads(sys.argv[1])
{}
"""


def in_own_ray(command, body):
    return command("-c", IN_OWN_RAY.format("\n".join(f"    {line}" for line in body.splitlines())), json.dumps(SMALL))


def test_train_returns_its_result_and_leaves_the_process_as_it_was(workplace, capsys):
    def state():
        return [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)], torch.get_rng_state().tolist()

    before = state()
    for rate in (np.float32(0.5), 0.25):
        result = grlora.train(set=SMALL | {"train": {"lr": rate}}, output=Path(f"run-{rate}"), threads=2)
        assert result == result_of(f"run-{rate}") and result["config"]["train.lr"] == rate
    assert state() == before and torch.get_num_threads() == 1 and len(all_runs()) == 2
    assert capsys.readouterr().out.startswith("Data: 6 of 10 classes")
    for arguments, message in [({"set": {"lora.rnak": 1}}, "lora.rank"), ({"workers": 0}, "at least 1")]:
        with pytest.raises(grlora.InputError, match=message):
            grlora.train(**arguments)


def test_each_rows_model_gives_that_rows_accuracy(study):
    study({"set": SMALL, "space": {"train.lr": [0.002, 0.05, 1e12]}}, status=1)
    stored = grlora.open_study("out")
    for row in stored.results[:2].to_dict("records"):
        model, accuracies = stored.model(row["row"]), []
        for task in build_stream(model.config, CPU):
            labels = [each.label for each in model.predict(task.test.store.fetch(), task.index + 1)]
            accuracies.append(np.mean([model.class_names[each] for each in task.test.labels] == np.array(labels)))
        assert model.config.train.lr == row["train.lr"] and 100 * np.mean(accuracies) == pytest.approx(row["test_last"])
    study({"set": SMALL, "space": {"train.lr": [0.002, 0.05, 1e12]}, "keep_gb": 0}, status=1)
    assert stored.model().config == stored.model(2).config
    for row, message in [(1, "keep_gb"), (3, "is failed"), (9, "does not exist")]:
        with pytest.raises(grlora.InputError, match=message):
            stored.model(row)


@pytest.mark.slow
def test_the_notebook_example_runs_twice_after_ray_is_imported(command):
    script = f"""
import ray, runpy, signal
signal.signal(signal.SIGTERM, signal.SIG_IGN)
for _ in range(2):
    runpy.run_path({str(ROOT / "docs/examples/notebook.py")!r})
assert not ray.is_initialized() and signal.getsignal(signal.SIGTERM) == signal.SIG_IGN
"""
    done = command("-c", script)
    assert done.stderr == "" and done.stdout.count("Predicted(label=") == 2 and done.stdout.count("] finished") == 2


@pytest.mark.slow
def test_a_study_and_a_users_tuner_run_in_the_users_ray_and_leave_it_running(command):
    body = f"""signal.signal(signal.SIGTERM, signal.SIG_IGN)
mine = ray.put("mine")
study = grlora.run_study({{"set": SMALL}}, "out", space={{"train.lr": [0.01, 0.02]}}, seeds=range(1))
assert list(study.results["status"]) == ["finished"] * 2 and len(ray._private.state.jobs()) == 2
assert ray.get(mine) == "mine" and signal.getsignal(signal.SIGTERM) == signal.SIG_IGN
try:
    grlora.run_study("rank_swep")
except grlora.InputError as error:
    print(error)
import os; os.environ["HOME"] = os.getcwd()
runpy.run_path({str(ROOT / "docs/examples/own_tuner.py")!r})"""
    output = in_own_ray(command, body).stdout
    assert "Did you mean 'rank_sweep'" in output and output.splitlines()[-1].startswith("{'train.lr': ")
    trials = [run for run in all_runs() if run.info.run_name.startswith("gpm ")]
    assert len(trials) == 6 and {run.data.tags["status"] for run in trials} == {"finished", "stopped"}


@pytest.mark.slow
def test_a_users_tuner_pauses_and_stops_trials_of_two_workers_without_hanging(command):
    body = """import os
from ray import tune
from ray.tune.schedulers import FIFOScheduler

class Scheduler(FIFOScheduler):
    def on_trial_result(self, controller, trial, result):
        if result["task"] > 1:
            return self.CONTINUE
        return self.STOP if trial.config["train.lr"] < 0.01 else self.PAUSE

results = tune.Tuner(
    grlora.trainable(set=SMALL | {"train.epochs": 40}, output="trials", workers=2),
    param_space={"train.lr": tune.grid_search([0.001, 0.05])},
    tune_config=tune.TuneConfig(scheduler=Scheduler()),
    run_config=tune.RunConfig(storage_path=os.getcwd(), verbose=0),
).fit()
assert not results.errors and not any(name.startswith("test_") for each in results for name in each.metrics)
print(json.dumps([[each.metrics[name] for name in ("task", "training_iteration", "output")] for each in results]))"""
    output = in_own_ray(command, body).stdout
    stopped, (*resumed, folder) = sorted(json.loads(output.splitlines()[-1]))
    assert (stopped[:2], resumed) == ([1, 1], [3, 3]) and result_of(folder)["environment"]["workers"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_study_stops_with_its_caller(stop, services, grlora):
    script = "import grlora, signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    script += f"grlora.run_study({{'set': {SMALL | {'train.epochs': 3000}}}}, 'out')"
    caller = services.start(sys.executable, "-c", script)
    wait_for(lambda: list(Path("out").glob("logs/*")))
    assert "It is running." in grlora("status", "out")[1]
    started = family(caller)
    caller.send_signal(stop)
    ending(caller, -stop)
    wait_for(lambda: not any(map(is_alive, started)), 60)
    assert "1 pending" in (output := grlora("status", "out")[1]) and "grlora study out" in output
