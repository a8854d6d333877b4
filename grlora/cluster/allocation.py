"""Size a study's trials for the nodes that it has."""

import math
import os
from dataclasses import dataclass

from grlora.errors import InputError
from grlora.runtime.machine import thread_limit, usable_cpus, usable_gpus

MOST_THREADS = 8
SMALL_TRIALS_PER_GPU = 4


@dataclass(frozen=True)
class Placement:
    """Where and how widely to run, as the user asked."""

    workers: int = 1
    gpus_per_worker: float | None = None
    max_concurrent: int | None = None
    address: str | None = None
    threads: int | None = None

    def __post_init__(self) -> None:
        for name in ("workers", "max_concurrent", "threads"):
            if (count := getattr(self, name)) is not None and count < 1:
                raise InputError(f"{name}={count} must be at least 1.")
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


def local_nodes(workers: int) -> list[dict[str, float]]:
    return [{"CPU": max(usable_cpus(), workers), "GPU": usable_gpus()}]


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
    cpus = placement.threads or 1
    usable = [node for node in nodes if room([node], cpus, gpus)]
    slots = [room([node], cpus, gpus) for node in usable]
    if sum(slots) < workers:
        have = {kind: sum(node.get(kind, 0) for node in nodes) for kind in ("CPU", "GPU")}
        raise InputError(
            f"A run needs {workers} worker(s) with {cpus} CPU and {gpus:g} GPU each, but there are {have['CPU']:g} "
            f"CPUs and {have['GPU']:g} GPUs. Lower --workers, --threads or --gpus-per-worker."
        )
    concurrent = min(sum(slots) // workers, placement.max_concurrent or sum(slots))
    threads = min(node["CPU"] // min(count, concurrent * workers) for node, count in zip(usable, slots, strict=True))
    # The user's limit is for this machine. A cluster's nodes have their own.
    most = (not placement.cluster and thread_limit()) or MOST_THREADS
    return Allocation(placement.threads or int(min(threads, most, MOST_THREADS)), gpus, 1 if is_timed else concurrent)
