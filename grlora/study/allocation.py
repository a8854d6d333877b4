"""Size a study's trials for the nodes that it has."""

import math
import os
from dataclasses import dataclass

import psutil
import torch

from grlora.errors import InputError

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


def room(nodes: list[dict[str, float]], cpus: int, gpus: float) -> int:
    """How many such workers the nodes hold."""
    sharers = math.floor(1 / gpus + 1e-9) if gpus else 0
    return sum(
        int(min(node.get("CPU", 0) // cpus, node.get("GPU", 0) * sharers if gpus else math.inf)) for node in nodes
    )


def allocate(
    placement: Placement, nodes: list[dict[str, float]], workers: int, is_small: bool, is_timed: bool = False
) -> Allocation:
    """Refuses what could never be scheduled, because Ray would wait for it for ever."""
    gpus = placement.gpus_per_worker
    if gpus is None:
        shares = is_small and workers == 1 and not is_timed
        gpus = (1 / SMALL_TRIALS_PER_GPU if shares else 1.0) if any(node.get("GPU") for node in nodes) else 0.0
    usable = [node for node in nodes if room([node], 1, gpus)]
    slots = [room([node], 1, gpus) for node in usable]
    if sum(slots) < workers:
        have = {kind: sum(node.get(kind, 0) for node in nodes) for kind in ("CPU", "GPU")}
        raise InputError(
            f"A run needs {workers} worker(s) with 1 CPU and {gpus:g} GPU each, but there are {have['CPU']:g} CPUs "
            f"and {have['GPU']:g} GPUs. Lower --workers or --gpus-per-worker."
        )
    concurrent = min(sum(slots) // workers, placement.max_concurrent or sum(slots))
    threads = min(node["CPU"] // min(count, concurrent * workers) for node, count in zip(usable, slots, strict=True))
    return Allocation(int(min(threads, MOST_THREADS)), gpus, 1 if is_timed else concurrent)
