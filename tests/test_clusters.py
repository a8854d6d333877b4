"""Studies on clusters of several Ray nodes, all on loopback."""

import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from helpers import EXAMPLES, VIT, blocks, install, options, write_classes
from pyarrow import fs
from services import (
    AWS,
    RAY,
    assert_mlflow_mirrors,
    destroy,
    ending,
    family,
    free_port,
    titled,
    wait_for,
    with_own_mounts,
)

from grlora import load
from grlora.store.folder import Folder
from grlora.testing import DIGITS

pytestmark = pytest.mark.slow
SMALL = options(DIGITS | {"method": "irgp"})


@pytest.fixture(autouse=True)
def study_file(workplace):
    Path("mine.yaml").write_text("space: {train.lr: [0.05, 0.04]}")


def test_pruned_ddp_trials_span_two_nodes_with_s3_and_an_mlflow_server_through_a_lost_node(services, monkeypatch):
    for name, value in AWS.items():
        monkeypatch.setenv(name, value)
    s3_port, mlflow_port = free_port(), free_port()
    services.server(s3_port, "moto.server", "--host", "127.0.0.1")
    services.mlflow(mlflow_port)
    where = f"?scheme=http&endpoint_override=127.0.0.1:{s3_port}&region=us-east-1"
    bucket = Folder.at(f"s3://bucket{where}&allow_bucket_creation=true")
    bucket.system.create_dir("bucket")
    write_classes(Path("images"), list("abcdefgh"), 12)
    Folder.at("images").copy_to(bucket / "images")
    head, second = services.node(1), services.node(1)
    settings = {"method": "irgp", "data.path": f"s3://bucket/images{where}", "data.tasks": 4, "data.validation": 0.3}
    settings |= {"model.channels": 3, "train.epochs": 60}
    study = {"set": settings, "space": {"train.lr": [0.05, 0.04, 1e-7, 0.06]}, "prune": True}
    Path("mine.yaml").write_text(json.dumps(study))
    driver = services.grlora(
        *("study", "mine.yaml", "--workers", 2, "--address", services.address),
        *("--output", f"s3://tester:uri-secret-word@bucket/out{where}"),
        MLFLOW_TRACKING_URI=f"http://me:mlflow-secret-word@127.0.0.1:{mlflow_port}",
        XDG_CACHE_HOME=str(Path("cache").absolute()),
    )

    def files():
        return bucket.system.get_file_info(fs.FileSelector("bucket/out", allow_not_found=True, recursive=True))

    wait_for(lambda: driver.poll() is not None or any("checkpoints" in file.path for file in files()))
    assert len(titled(head, "ray::RayTrainWorker")) == len(titled(second, "ray::RayTrainWorker")) == 1, ending(driver)
    destroy(second)
    services.node(1)
    output = ending(driver)

    rows = pd.read_parquet(io.BytesIO(bucket.read("out/results.parquet")))
    assert rows["status"].tolist() == ["finished", "finished", "pruned", "finished"] and set(rows["workers"]) == {2}
    assert_mlflow_mirrors(rows, f"http://127.0.0.1:{mlflow_port}")
    assert len(load(f"s3://bucket/out{where}").class_names) == 8 and services.leftovers() == "[]"
    assert [len(list(node.home.glob("cache/grlora/*/images"))) for node in services.nodes] == [1, 1, 1]
    stored = [bucket.read(file.path.removeprefix("bucket/")) for file in files() if file.is_file]
    logs = [file.read_bytes() for root in (Path(), services.folder) for file in root.rglob("*") if file.is_file()]
    assert not any(b"secret-word" in content for content in [output.encode(), *stored, *logs])


def test_what_would_hang_or_fail_late_is_refused_with_one_message(services, workplace):
    services.node(1)

    def refusal(*arguments, **environment):
        arguments = ("study", "mine.yaml", *SMALL, "--output", "out", *arguments)
        output = ending(services.grlora(*arguments, **{"RAY_ADDRESS": services.address} | environment), 2)
        assert output.splitlines()[-1].startswith("Error:") and "Traceback" not in output
        assert not Path("out/trials").exists()
        return output

    assert "Set RAY_AUTH_TOKEN" in refusal(RAY_AUTH_TOKEN="wrong")
    assert "No Ray cluster answers" in refusal("--address", f"127.0.0.1:{free_port()}")
    assert "needs 2 worker(s)" in refusal("--workers", 2)

    Path("old/timm-0.1.dist-info").mkdir(parents=True)
    Path("old/timm-0.1.dist-info/METADATA").write_text("Name: timm\nVersion: 0.1\n")
    outdated = services.node(1, PYTHONPATH=str(workplace / "old"))
    assert "has timm 0.1, not" in refusal()
    destroy(outdated)

    write_classes(workplace / "private/images", list("abcdef"), 5)
    services.node(1, prefix=with_own_mounts("mount -t tmpfs none private"))
    assert "a folder that every node shares" in refusal("--output", "private/out")
    assert "lacks an input" in refusal("--output", "second", "--set", "data.path=private/images")


def test_a_killed_driver_leaves_nothing_on_the_cluster(services):
    services.node(2)
    arguments = ["study", "mine.yaml", *SMALL, "--set", "train.epochs=500", "--workers", 2, "--output", "out"]
    driver = services.grlora(*arguments, RAY_ADDRESS=services.address)
    wait_for(lambda: list(Path("out").glob("trials/*/checkpoints/*.json")))
    driver.kill()
    wait_for(lambda: services.leftovers() == "[]", 90)


def test_a_submitted_job_keeps_its_results_and_mlflow_is_rebuilt(services, workplace):
    port = free_port()
    services.node(2, "--include-dashboard=true", "--dashboard-host=127.0.0.1", f"--dashboard-port={port}")
    Path("job").mkdir()
    Path("mine.yaml").rename("job/mine.yaml")
    submit = [RAY, "job", "submit", "--address", f"http://127.0.0.1:{port}", "--working-dir", "job", "--"]
    study = [sys.executable, "-m", "grlora", "study", "mine.yaml", *options(VIT), "--output"]
    assert "which Ray deletes" in ending(services.start(*submit, *study, "out"), 1)
    assert "[2/2] finished" in ending(services.start(*submit, *study, workplace / "out"))
    assert "finished" not in ending(services.grlora("study", "job/mine.yaml", *options(VIT), "--output", "out"))
    assert_mlflow_mirrors(pd.read_parquet("out/results.parquet"))


def test_an_autoscaler_is_asked_for_the_nodes_that_are_not_there_yet(services):
    head = "ray.head.default"  # As Ray's fake provider expects, like the id below.
    kinds = {head: {"resources": {"CPU": 0}, "max_workers": 0}, "worker": {"resources": {"CPU": 1}, "max_workers": 2}}
    kinds["worker"]["resources"]["object_store_memory"] = 10**8
    first = "fffffffffffffffffffffffffffffffffffffffffffffffffff00000"
    config = {"cluster_name": "test", "max_workers": 2, "head_node_type": head, "idle_timeout_minutes": 5}
    config["available_node_types"] = {name: kind | {"node_config": {}} for name, kind in kinds.items()}
    config["provider"] = {
        "type": "external",
        "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
    }
    config["provider"] |= {"use_node_id_as_ip": True, "disable_node_updaters": True}
    config["provider"] |= {
        "disable_launch_config_check": True,
        "gcs_address": services.address,
        "launch_multiple": True,
        "head_node_id": first,
    }
    for commands in ("setup", "head_setup", "worker_setup", "initialization", "head_start_ray", "worker_start_ray"):
        config[f"{commands}_commands"] = []
    Path("scaling.yaml").write_text(
        json.dumps(config | {"auth": {}, "file_mounts": {}, "cluster_synced_files": [], "upscaling_speed": 1.0})
    )
    fake = {
        "RAY_FAKE_CLUSTER": "1",
        "RAY_NODE_TYPE_NAME": head,
        "RAY_CLOUD_INSTANCE_ID": first,
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": first,
    }
    services.node(
        0, "--autoscaling-config=scaling.yaml", RAY_enable_autoscaler_v2="1", AUTOSCALER_UPDATE_INTERVAL_S="1", **fake
    )
    arguments = ["study", "mine.yaml", *SMALL, "--address", services.address, "--output", "out"]
    assert "needs 3 worker(s)" in ending(services.grlora(*arguments, "--workers", 3), 2)
    output = ending(services.grlora(*arguments, "--set", "train.epochs=1500", "--output", "second"))
    assert "Asking the autoscaler for 1 worker(s) with 1 CPU each" in output and "[2/2] finished" in output
    assert [each.name() for each in family(services.nodes[0])].count("raylet") == 3


def test_a_fixed_kuberay_cluster_whose_gpu_torch_cannot_open_runs_on_its_cpus_at_once(services):
    services.node(2, "--num-gpus=1", RAY_NODE_TYPE_NAME="headgroup", CUDA_VISIBLE_DEVICES="99")
    arguments = ["study", "mine.yaml", *SMALL, "--address", services.address, "--output", "out"]
    output = ending(services.grlora(*arguments))
    assert "autoscaler" not in output and "each worker has 1 CPU." in output and "[2/2] finished" in output


def test_the_slurm_recipe_waits_for_its_nodes_and_gloo_finds_its_interface(services):
    (recipe,) = (block for block in blocks("clusters.md", "sh") if "#SBATCH" in block)
    waiting = recipe[recipe.index("timeout") : recipe.index("grlora study")]
    del services.environment["GLOO_SOCKET_IFNAME"]
    services.node(1)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    job = services.start("bash", "-ec", waiting, SLURM_JOB_NUM_NODES="2", RAY_ADDRESS=services.address, PATH=path)
    with pytest.raises(subprocess.TimeoutExpired):
        job.wait(8)
    services.node(1)
    ending(job)
    driver = services.grlora("train", *SMALL, "--workers", 2, "--address", services.address, "--output", "out")
    assert "[3/3]" in ending(driver)


def test_an_installed_wheel_sweeps_a_plug_in_on_two_nodes_that_cannot_see_its_file(services, command, workplace):
    site = install("wheel", command)
    Path("private").mkdir()
    shutil.copy(EXAMPLES / "distil.py", "private")
    write_classes(Path("photos"), ["a"], 2)
    for _ in range(2):
        services.node(1, prefix=with_own_mounts("mount -t tmpfs none private"), **site)
    sweep = ["--set", "method=private/distil.py:Distil", "--set", "lora.rank=4", "--space", "distil.weight=0,10"]
    arguments = [
        "study",
        "rank_sweep",
        *sweep,
        *options(VIT | {"train.lr": 0.002}),
        "--seeds",
        1,
        "--address",
        services.address,
    ]
    output = ending(services.start(sys.executable, "site/bin/grlora", *arguments, "--output", "out", **site))
    assert "Running up to 2" in output and pd.read_parquet("out/results.parquet")["distil.weight"].tolist() == [0, 10]
    shutil.rmtree("private", ignore_errors=True)
    assert "--trust-code" in command("site/bin/grlora", "predict", "out", "photos", status=2, **site).stderr
    assert len(command("site/bin/grlora", "predict", "out", "photos", "--trust-code", **site).stdout.splitlines()) == 3
