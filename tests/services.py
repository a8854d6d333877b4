"""Real processes on loopback: Ray nodes, servers and drivers. Each is ended by its id."""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from grlora.cluster.session import LOOPBACK, QUIET, private_home
from grlora.tracking import MlflowClient, tracking_uri

RAY = Path(sys.executable).with_name("ray")
# Without the first, AWS's library asks a cloud metadata address for credentials.
AWS = {"AWS_EC2_METADATA_DISABLED": "true", "AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": "s3-secret-word"}
# `ray start --address` refuses to run under the setting that keeps Ray on loopback.
JOIN = """
import signal, sys
from ray._private import node, parameter, services
sizes = {"num_cpus": int(sys.argv[2]), "object_store_memory": 10**8}
ports = {"min_worker_port": 0, "max_worker_port": 0, "dashboard_agent_listen_port": 0}
joined = node.Node(parameter.RayParams(gcs_address=sys.argv[1], node_ip_address="127.0.0.1", **sizes, **ports))
services.wait_for_node(sys.argv[1], joined.plasma_store_socket_name)
print("as with --block")
signal.pause()
"""


def wait_for(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def answers(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def family(process):
    return psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []


def titled(process, title):
    found = []
    for child in family(process):
        with suppress(psutil.Error):
            found += [child] if " ".join(child.cmdline()).startswith(title) else []
    return found


def destroy(process):
    """As a machine that loses its power."""
    for each in [process, *family(process)]:
        with suppress(psutil.NoSuchProcess):
            each.kill()
    process.wait()


def with_own_mounts(script):
    """A command's prefix that runs `script` first, where its mounts affect nothing else."""
    if subprocess.run(["sh", "-c", "unshare -rm true"], capture_output=True).returncode:
        pytest.skip("needs mount namespaces")
    return ["unshare", "-rm", "sh", "-c", f'{script} && exec "$@"', "-"]


def all_runs(uri=None):
    client = MlflowClient(uri or tracking_uri())
    return client.search_runs([client.get_experiment_by_name("grlora").experiment_id])


def mlflow_runs(uri=None):
    """The client, the one parent run, and its children by row."""
    client, runs = MlflowClient(uri or tracking_uri()), all_runs(uri)
    (parent,) = (run for run in runs if "mlflow.parentRunId" not in run.data.tags)
    children = {int(run.data.tags["row"]): run for run in runs if run is not parent}
    assert {run.data.tags.get("mlflow.parentRunId") for run in runs} == {None, parent.info.run_id}
    assert len(children) == len(runs) - 1
    return client, parent, children


def assert_mlflow_mirrors(rows, uri=None):
    """One run for each row, each step once, and nothing running."""
    client, parent, runs = mlflow_runs(uri)
    assert parent.info.status != "RUNNING" and sorted(runs) == sorted(rows["row"])
    for row in rows.fillna({"tasks_done": 0}).itertuples():
        run = runs[row.row]
        steps = sorted(point.step for point in client.get_metric_history(run.info.run_id, "accuracy/test"))
        assert run.info.status != "RUNNING" and run.data.tags["status"] == row.status
        assert steps == list(range(1, int(row.tasks_done) + 1))


class Services(ExitStack):
    def __init__(self):
        super().__init__()
        # Short, because Ray's sockets lie in it.
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="t-", ignore_cleanup_errors=True)))
        self.environment = LOOPBACK | AWS | {"RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_AUTH_MODE": "token"}
        self.nodes, self.address = [], f"127.0.0.1:{free_port()}"

    def start(self, *arguments, **environment):
        """The process's `log` is the file of its output."""
        log = self.folder / f"{secrets.token_hex(4)}.log"
        with log.open("w") as stream:
            process = subprocess.Popen(
                list(map(str, arguments)), stdout=stream, stderr=stream, env=os.environ | self.environment | environment
            )
        process.log = log
        self.callback(destroy, process)
        return process

    def grlora(self, *arguments, **environment):
        return self.start(sys.executable, "-m", "grlora", *arguments, **environment)

    def server(self, port, *arguments, **environment):
        process = self.start(sys.executable, "-m", *arguments, "--port", port, **environment)
        wait_for(lambda: answers(port) or process.poll() is not None)
        assert process.poll() is None, process.log.read_text()
        return process

    def mlflow(self, port):
        store = ["--backend-store-uri", "sqlite:///mlflow.db", "--artifacts-destination", "artifacts"]
        arguments = ["mlflow", "server", "--host", "127.0.0.1", "--workers", 1, *store]
        return self.server(port, *arguments, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false")

    def node(self, cpus, *arguments, prefix=(), **environment):
        """The first is the head. Each has a HOME and a cache of its own."""
        home = private_home(Path(tempfile.mkdtemp(dir=self.folder)))
        if self.nodes:
            command = [sys.executable, "-c", JOIN, self.address, cpus]
        else:
            port = self.address.partition(":")[2]
            command = [RAY, "start", "--block", "--head", f"--port={port}", f"--temp-dir={self.folder}/ray"]
            command += ["--node-ip-address=127.0.0.1", "--min-worker-port=0", "--max-worker-port=0"]
            command += [f"--ray-client-server-port={free_port()}", f"--dashboard-agent-listen-port={free_port()}"]
            command += [f"--num-cpus={cpus}", "--object-store-memory=100000000", "--include-dashboard=false"]
        environment |= QUIET | {"HOME": str(home), "XDG_CACHE_HOME": str(home / "cache"), "PYTHONUNBUFFERED": "1"}
        node = self.start(*prefix, *command, *arguments, **environment)
        wait_for(lambda: "--block" in node.log.read_text() or node.poll() is not None)
        assert node.poll() is None, node.log.read_text()
        node.home = home
        self.nodes.append(node)
        return node

    def leftovers(self):
        """The cluster's placement groups and actors, less the one actor that Ray keeps for all its jobs."""
        script = f"""
from grlora.cluster.session import ray_session
with ray_session("{self.address}"):
    import ray
    print([group["bundles"] for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"]
          + [actor["ActorClassName"] for actor in ray._private.state.actors().values()
             if actor["State"] != "DEAD" and "AutoscalingCoordinator" not in actor["ActorClassName"]])
"""
        return ending(self.start(sys.executable, "-c", script)).strip().splitlines()[-1]


def ending(process, status=0):
    """Its output, once it has ended with this status."""
    assert process.wait(600) == status, process.log.read_text()
    return process.log.read_text()
