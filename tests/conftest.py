import json
import os
import subprocess
import sys
from pathlib import Path

import hypothesis
import pandas as pd
import pytest
import torch
import yaml

from grlora.cluster.allocation import Allocation
from grlora.errors import explain
from grlora.loop import Report, run
from grlora.loop.log import logged
from grlora.plan import config_from
from grlora.store.folder import Folder

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("seeded")
torch.set_num_threads(1)
# So that `train.precision=auto` is fp32 on every CPU, in child processes too. Tests of bf16 ask for it.
os.environ.setdefault("ONEDNN_MAX_CPU_ISA", "AVX2")


def pytest_collection_modifyitems(items):
    for item in items:
        if "cuda" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory):
    """MLflow takes seconds to create its tables, so each test copies these."""
    from grlora import tracking

    folder = tmp_path_factory.mktemp("mlflow")
    client = tracking.MlflowClient(f"sqlite:///{folder}/mlflow.db")
    client.create_experiment("grlora", str(folder / "artifacts"))
    return folder / "mlflow.db"


@pytest.fixture
def workplace(tmp_path, monkeypatch, empty_store):
    """A working folder with an MLflow store of its own, and no cluster or server from the environment."""
    for name in ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME", "RAY_ADDRESS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mlflow.db").write_bytes(empty_store.read_bytes())
    return tmp_path


@pytest.fixture
def command(workplace):
    """Run Python with these arguments as a user would, and check its exit status."""

    def call(*arguments, status=0, **environment):
        done = subprocess.run(
            [sys.executable, *map(str, arguments)], capture_output=True, text=True, env=os.environ | environment
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return call


@pytest.fixture
def grlora(workplace, monkeypatch, capsys):
    """The command line in this process, for commands that start no Ray. Returns (status, output, errors)."""
    from grlora.cli import main

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["grlora", *map(str, arguments)])
        with pytest.raises(SystemExit) as end:
            main()
        return end.value.code, *capsys.readouterr()

    return call


@pytest.fixture
def services(workplace):
    from services import Services

    with Services() as started:
        yield started


@pytest.fixture
def study(grlora, monkeypatch):
    """Run a study file's content, with its trainings in this process instead of under Tune.

    `study.jobs` lists the jobs of the last call, and a `limit` interrupts it.
    """
    from grlora.study import runner

    def run_trials(plan, output, placement, tracker, listener):
        from grlora.study.schedule import Schedule

        allocation = Allocation(1, 0, 1)
        precision = runner._precision(plan, placement, allocation)
        schedule = Schedule(plan, output, 1, allocation, tracker, listener, precision)
        while job := schedule.start_next("trial"):
            if len(call.jobs) == call.limit:
                raise KeyboardInterrupt
            call.jobs.append(job)
            configs, folder = [config_from(each, job["sources"]) for each in job["configs"]], Folder.at(output)
            try:
                lenders = [folder / name for name in job["lenders"]]
                events = run(configs, folder / job["folder"], torch.device("cpu"), job["precision"], lenders)
                for event in logged(events, folder, job["log"]):
                    if isinstance(event, Report):
                        schedule.report("trial", 0, json.loads(json.dumps(event.results)))
                    if not schedule.running:
                        break
            except Exception as error:
                schedule.end("trial", "failed", explain(error))

    def call(content, output="out", status=0, limit=None, arguments=()):
        call.jobs, call.limit = [], limit
        Path("mine.yaml").write_text(yaml.safe_dump(content, sort_keys=False))
        found, call.output, call.errors = grlora("study", "mine.yaml", "--output", output, *arguments)
        assert found == status, call.errors
        return pd.read_parquet(f"{output}/results.parquet")

    call.jobs, call.limit = [], None
    monkeypatch.setattr(runner, "_run_trials", run_trials)
    monkeypatch.setattr("grlora_analysis.output.Figure.savefig", lambda *_, **__: None)  # Drawing is slow.
    return call
