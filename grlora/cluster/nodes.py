"""The nodes that a running Ray has, and those that its autoscaler can add."""

import time
from collections.abc import Callable
from typing import Any

import psutil
import ray

from grlora.cluster.allocation import Allocation, Placement, room
from grlora.cluster.private import HEAD_RESOURCE, cluster_status, logs_folder

PATIENCE_SECONDS = 120  # With an autoscaler that neither starts a node nor refuses.
RECOUNT_SECONDS = 5
MOST_CONCURRENT = 1024


def alive_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def present_nodes() -> list[dict[str, float]]:
    return [node["Resources"] for node in alive_nodes()]


def _has_idle_monitor() -> bool:
    """Run on the head. Ray starts its monitor there without a config when nothing is to be scaled."""
    logs = f"--logs-dir={logs_folder()}"
    commands = (process.info["cmdline"] or [] for process in psutil.process_iter(["cmdline"]))
    monitors = [" ".join(words) for words in commands if logs in words and any("autoscaler" in word for word in words)]
    return any("/monitor.py" in command and "--autoscaling-config" not in command for command in monitors)


def _is_autoscaled() -> bool:
    """An autoscaler gives its nodes a type. So does KubeRay, even in a cluster of a fixed size."""
    if not any(node.ray_node_type_name for node in cluster_status().cluster_resource_state.node_states):
        return False
    on_head = ray.remote(num_cpus=0, resources={HEAD_RESOURCE: 0.001})(_has_idle_monitor)
    return not ray.get(on_head.remote())


def _obtain(workers: int, gpus: float) -> bool:
    """Have the autoscaler make room for one run. Ray does not publish its limits, so asking is the only test."""
    group = ray.util.placement_group([{"CPU": 1.0} | ({"GPU": gpus} if gpus else {})] * workers)
    deadline = time.monotonic() + PATIENCE_SECONDS
    try:
        while not group.wait(1):
            state = cluster_status().autoscaling_state
            if state.pending_instances or state.pending_instance_requests:
                deadline = time.monotonic() + PATIENCE_SECONDS
            is_refused = any(group.id.hex() in each.details for each in state.infeasible_gang_resource_requests)
            if is_refused or time.monotonic() > deadline:
                return False
        return True
    finally:
        ray.util.remove_placement_group(group)


def nodes_for(placement: Placement, workers: int, say: Callable[[str], None]) -> list[dict[str, float]]:
    """The nodes, once an autoscaler has added what one run needs. Unless told otherwise, it is asked for GPUs first."""
    if not _is_autoscaled():
        return present_nodes()
    wanted = placement.gpus_per_worker
    for gpus in (1.0, 0.0) if wanted is None else (wanted,):
        if room(present_nodes(), 1, gpus) >= workers:
            break
        say(f"Asking the autoscaler for {workers} worker(s) with {Allocation(1, gpus, 1)} each.")
        if _obtain(workers, gpus):
            break
    return present_nodes()


class Capacity:
    """How many trials may be under way. It follows the nodes as they come and go."""

    def __init__(self, allocation: Allocation, workers: int, most: int | None) -> None:
        self._allocation, self._workers, self._most = allocation, workers, most
        self._is_autoscaled = _is_autoscaled()
        self._count, self._due = 0, 0.0

    def __call__(self) -> int:
        if self._is_autoscaled and self._most:
            return self._most
        if time.monotonic() > self._due:
            fitting = room(present_nodes(), self._allocation.threads, self._allocation.gpus) // self._workers
            # A trial that waits is what makes an autoscaler add a node.
            self._count = min(max(1, fitting + self._is_autoscaled), self._most or MOST_CONCURRENT)
            self._due = time.monotonic() + RECOUNT_SECONDS
        return self._count
