"""Before any training on a cluster, find what would make it hang or fail late."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import ray
import torch
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from grlora.cluster.jobs import require_same_files
from grlora.cluster.nodes import alive_nodes
from grlora.errors import InputError
from grlora.runtime.machine import usable_gpus
from grlora.runtime.precision import has_bf16
from grlora.runtime.versions import library_versions


def _on_each(nodes: Sequence[dict[str, Any]], work: Callable[[], Any]) -> Iterator[tuple[str, Any]]:
    """Each node's address, and what `work` returned or raised there."""

    def attempt() -> Any:
        try:
            return work()
        except (InputError, ImportError) as error:
            return error

    task = ray.remote(num_cpus=0, max_calls=1)(attempt)
    pinned = (NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes)
    for node, answer in zip(nodes, [task.options(scheduling_strategy=each).remote() for each in pinned], strict=True):
        try:
            yield node["NodeManagerAddress"], ray.get(answer)
        except (ray.exceptions.TaskUnschedulableError, ray.exceptions.NodeDiedError):
            continue  # It has left the cluster meanwhile.


def _require_same_libraries(nodes: Sequence[dict[str, Any]]) -> None:
    wanted = library_versions()
    for address, found in _on_each(nodes, library_versions):
        if isinstance(found, ImportError):
            raise InputError(f"The node at {address} lacks a library ({found}). Install grlora on every node.")
        if other := [f"{name} {found[name]}, not {wanted[name]}" for name in wanted if found[name] != wanted[name]]:
            raise InputError(f"The node at {address} has {'; '.join(other)}. Install the driver's versions there.")


def _require_all_files(jobs: Sequence[Mapping[str, Any]]) -> None:
    for job in jobs:
        require_same_files(job)


def usable_nodes(nodes: list[dict[str, float]]) -> list[dict[str, float]]:
    """A cluster's nodes, without their GPUs if torch can open none of them."""
    answers = dict(_on_each([node for node in alive_nodes() if node["Resources"].get("GPU")], usable_gpus))
    if not (lacking := [address for address, count in answers.items() if count == 0]):
        return nodes
    if len(lacking) < len(answers):
        raise InputError(
            f"Ray counts a GPU on the node at {lacking[0]}, but torch cannot open it. Mend its driver or its build of "
            "torch, or start Ray there with --num-gpus=0."
        )
    return [node | {"GPU": 0} for node in nodes]


def all_have_bf16(is_on_gpu: bool) -> bool:
    """Whether every node that can train has bf16. If none has started yet, a GPU is taken to have it, and a CPU not."""
    nodes = [node for node in alive_nodes() if node["Resources"].get("GPU" if is_on_gpu else "CPU")]
    answers = [answer for _, answer in _on_each(nodes, partial(has_bf16, torch.device("cuda" if is_on_gpu else "cpu")))]
    return all(answer is True for answer in answers) if answers else is_on_gpu


def check_nodes(jobs: Sequence[Mapping[str, Any]]) -> None:
    """This also has each node fetch the jobs' data and weights."""
    nodes = alive_nodes()
    _require_same_libraries(nodes)
    working = [node for node in nodes if node["Resources"].get("CPU")]
    for _, error in _on_each(working, partial(_require_all_files, jobs)):
        if error:
            raise InputError(str(error))
