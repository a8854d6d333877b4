"""Start an embedded Ray on loopback, or join a cluster.

Ray reads some settings as it is imported, so nothing may import it before `ray_session` has begun.
"""

import logging
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from grlora.cluster.allocation import local_nodes
from grlora.errors import InputError, explain

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run`, Ray would upload the current folder.
    "RAY_ENABLE_AUTO_CONNECT": "0",  # A stray call must not start a second Ray, with Ray's defaults.
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "RAY_AIR_NEW_OUTPUT": "0",  # The newer output prints a banner even when silent.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000",  # The study's own files are what it resumes from.
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "1000000",
}
LOOPBACK = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Otherwise Ray finds its address through a public DNS server.
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
SILENT: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.CRITICAL}
CONNECT_SECONDS = 5
# A socket's path has at most 103 bytes on macOS, and Ray's names take up to 72 of them.
LONGEST_TEMP_DIR = 30


def interrupt_on_signals() -> None:
    """Ray and Tune install handlers of their own, which wait for the running trials."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def private_home(folder: Path) -> Path:
    """A HOME for Ray's head. Without this file in it, the head asks cloud metadata addresses where it runs."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    return folder


def bypass_proxies() -> None:
    """gRPC and aiohttp would send even loopback traffic to a proxy that the environment names."""
    names = ["no_proxy", "NO_PROXY", *(["no_grpc_proxy"] if "no_grpc_proxy" in os.environ else [])]
    given = [host.strip() for name in names for host in os.environ.get(name, "").split(",") if host.strip()]
    hosts = ",".join(dict.fromkeys([*given, "127.0.0.1", "localhost", "::1"]))
    os.environ.update(dict.fromkeys(names, "*" if given == ["*"] else hosts))


def _suits_sockets(folder: str) -> bool:
    """Ray also puts the path in shell commands, unquoted."""
    return len(folder) <= LONGEST_TEMP_DIR and re.fullmatch(r"/[\w./-]*", folder, re.ASCII) is not None


def _scratch() -> tuple[Path, dict[str, Any]]:
    """A private folder, and the option that has Ray use it if Ray's usual one cannot hold its sockets."""
    usual = Path(os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp", "ray")
    if _suits_sockets(str(usual)) and os.access(usual if usual.exists() else usual.parent, os.W_OK):
        return Path(tempfile.mkdtemp(prefix="grlora-")), {}
    for parent in ("/tmp", "/var/tmp", "/dev/shm"):
        with suppress(OSError):
            folder = tempfile.mkdtemp(prefix="grlora-", dir=parent)
            return Path(folder), {"_temp_dir": folder}
    raise InputError(f"Ray cannot keep its sockets in {usual}. Set RAY_TMPDIR to a folder with a short, plain path.")


def _start(stack: ExitStack, workers: int) -> None:
    import ray

    scratch, options = _scratch()
    home = private_home(scratch)
    command = [sys.executable, "-P", str(Path(__file__).with_name("reaper.py")), str(home)]
    reaper = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, text=True, start_new_session=True))
    others = set(psutil.Process().children(recursive=True))
    stack.callback(ray.shutdown)
    users = {"HOME": str(Path.home())}  # Workers need the user's caches and credentials.
    (node,) = local_nodes(workers)
    options |= {"num_cpus": int(node["CPU"]), "num_gpus": int(node["GPU"]), "object_store_memory": 2**28}
    os.environ["HOME"] = str(home)
    try:
        ray.init("local", include_dashboard=False, runtime_env={"env_vars": users}, **options, **SILENT)
    finally:
        os.environ.update(users)
        for process in set(psutil.Process().children(recursive=True)) - others:
            print(process.pid, file=reaper.stdin, flush=True)


def _require_listening(address: str) -> None:
    """Ray itself would keep trying for minutes."""
    host, _, port = address.rpartition(":")
    if "://" in address or not port.isdigit():
        raise InputError(
            f"The Ray address {address} must be auto, or the head's HOST:PORT, such as head:6379. "
            "From outside the cluster, use `ray job submit`."
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
    except (OSError, OverflowError) as error:
        raise InputError(f"No Ray cluster answers at {address} ({error}). Check --address and RAY_ADDRESS.") from None


def _join(stack: ExitStack, address: str) -> None:
    import ray

    stack.callback(ray.shutdown)
    try:
        # Each node fetches the driver's own grlora, once.
        ray.init(address, runtime_env={"py_modules": [str(Path(__file__).parents[1])], "env_vars": QUIET}, **SILENT)
    except ray.exceptions.AuthenticationError:
        raise InputError(
            f"The Ray cluster at {address} did not accept the token. Set RAY_AUTH_TOKEN to the cluster's."
        ) from None
    except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise InputError(f"Cannot join the Ray cluster at {address}: {explain(error)}") from None


@contextmanager
def ray_session(address: str | None = None, workers: int = 1) -> Iterator[None]:
    """Ray for the length of the block: the cluster at `address`, or a new one that contacts only loopback."""
    if address is None and "ray" in sys.modules and any(os.environ.get(k) != v for k, v in LOOPBACK.items()):
        raise RuntimeError("Import ray only after ray_session has begun, or it cannot be kept on loopback.")
    if address not in (None, "auto"):
        _require_listening(str(address))
    os.environ.update(QUIET if address else QUIET | LOOPBACK)
    bypass_proxies()
    if address is None:
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
        os.environ["RAY_AUTH_MODE"] = "token"
    from grlora.cluster.private import silenced_driver

    with ExitStack() as stack:
        stack.enter_context(silenced_driver())
        if address:
            _join(stack, address)
        else:
            _start(stack, workers)
        interrupt_on_signals()
        yield
