import os
import subprocess
import sys

import hypothesis
import pytest
import torch

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("seeded")
torch.set_num_threads(1)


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

    def run(*arguments, status=0, **environment):
        done = subprocess.run(
            [sys.executable, *map(str, arguments)], capture_output=True, text=True, env=os.environ | environment
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return run


@pytest.fixture
def grlora(workplace, monkeypatch, capsys):
    """The command line in this process, for commands that start no Ray. Returns (status, output, errors)."""
    from grlora.cli import main

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["grlora", *map(str, arguments)])
        with pytest.raises(SystemExit) as end:
            main()
        return end.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def services(workplace):
    from services import Services

    with Services() as started:
        yield started
