"""Start an embedded Ray on loopback, or join a cluster; and size the trials for it.

Ray reads some settings as it is imported, so nothing may import it before `ray_session` has begun.
"""

import logging
import math
import os
import secrets
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from grlora.errors import InputError, redact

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
MOST_THREADS = 8
SMALL_TRIALS_PER_GPU = 4


@dataclass(frozen=True)
class Placement:
    """Where and how widely to run, as the user asked."""

    workers: int = 1
    gpus_per_worker: float | None = None
    max_concurrent: int | None = None
    address: str | None = None

    def __post_init__(self) -> None:
        gpus = self.gpus_per_worker
        if gpus is not None and not 0 <= gpus <= 1:
            raise InputError(f"--gpus-per-worker {gpus} must be from 0 to 1. For more GPUs, raise --workers.")

    @property
    def cluster(self) -> str | None:
        address = self.address or os.environ.get("RAY_ADDRESS")
        return None if address in ("", "local") else address


@dataclass(frozen=True)
class Allocation:
    threads: int  # And CPUs, for each worker.
    gpus: float  # For each worker.
    concurrent: int

    def __str__(self) -> str:
        return f"{self.threads} CPU" + (f" and {self.gpus:g} GPU" if self.gpus else "")


def local_cpus() -> int:
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count() or 1


def local_nodes(workers: int) -> list[dict[str, float]]:
    return [{"CPU": max(local_cpus(), workers), "GPU": torch.cuda.device_count()}]


def cluster_nodes() -> list[dict[str, float]]:
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def allocate(
    placement: Placement, nodes: list[dict[str, float]], workers: int, is_small: bool, is_timed: bool = False
) -> Allocation:
    """Refuses what could never be scheduled, because Ray would wait for it for ever."""
    gpus = placement.gpus_per_worker
    if gpus is None:
        shares = is_small and workers == 1 and not is_timed
        gpus = (1 / SMALL_TRIALS_PER_GPU if shares else 1.0) if any(node.get("GPU") for node in nodes) else 0.0
    usable = [node for node in nodes if node.get("CPU", 0) >= 1 and (node.get("GPU") or not gpus)]
    slots = [
        int(min(node["CPU"], node["GPU"] * math.floor(1 / gpus + 1e-9)) if gpus else node["CPU"]) for node in usable
    ]
    if sum(slots) < workers:
        have = {kind: sum(node.get(kind, 0) for node in nodes) for kind in ("CPU", "GPU")}
        raise InputError(
            f"A run needs {workers} worker(s) with 1 CPU and {gpus:g} GPU each, but there are {have['CPU']:g} CPUs "
            f"and {have['GPU']:g} GPUs. Lower --workers or --gpus-per-worker."
        )
    concurrent = min(sum(slots) // workers, placement.max_concurrent or sum(slots))
    threads = min(node["CPU"] // min(count, concurrent * workers) for node, count in zip(usable, slots, strict=True))
    return Allocation(int(min(threads, MOST_THREADS)), gpus, 1 if is_timed else concurrent)


def interrupt_on_signals() -> None:
    """Ray and Tune install handlers of their own, which wait for the running trials."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def private_home(folder: Path) -> Path:
    """A HOME for Ray's head. Without this file in it, the head asks cloud metadata addresses where it runs."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    return folder


@contextmanager
def ray_session(address: str | None = None, workers: int = 1) -> Iterator[None]:
    """Ray for the length of the block: the cluster at `address`, or a new one that contacts only loopback."""
    if address is None and "ray" in sys.modules and any(os.environ.get(k) != v for k, v in LOOPBACK.items()):
        raise RuntimeError("Import ray only after ray_session has begun, or it cannot be kept on loopback.")
    os.environ.update(QUIET if address else QUIET | LOOPBACK)
    if address is None:
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
        os.environ["RAY_AUTH_MODE"] = "token"
    import ray

    quiet: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.CRITICAL}
    with ExitStack() as stack:
        stack.callback(ray.shutdown)
        if address:
            try:
                ray.init(address, **quiet)
            except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
                raise InputError(redact(f"Cannot join the Ray cluster at {address}: {error}")) from None
        else:
            home = private_home(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="grlora-"))))
            users = {"env_vars": {"HOME": str(Path.home())}}  # Workers need the user's caches and credentials.
            cpus = int(local_nodes(workers)[0]["CPU"])
            os.environ["HOME"] = str(home)
            try:
                ray.init(
                    "local",
                    num_cpus=cpus,
                    include_dashboard=False,
                    object_store_memory=2**28,
                    runtime_env=users,
                    **quiet,
                )
            finally:
                os.environ.update(users["env_vars"])
        interrupt_on_signals()
        yield
