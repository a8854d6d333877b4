"""Every use of a part of Ray that is not public. Check this file when the range of Ray's versions moves."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import ray
import ray.train
import ray.train.torch
from ray.core.generated import autoscaler_pb2
from ray.experimental import internal_kv
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback

from grlora.store.folder import Folder

HEAD_RESOURCE = "node:__internal_head__"  # The head node has 1 of it, and no other node has any.

_worker = cast(Any, ray._private.worker)


@contextmanager
def silenced_driver() -> Iterator[None]:
    """Ray would print a paragraph for each lost worker, which a study reports in a line."""
    printing, _worker.print_to_stdstream = _worker.print_to_stdstream, lambda *_, **__: None
    try:
        yield
    finally:
        _worker.print_to_stdstream = printing


def cluster_status() -> Any:
    """The nodes' states, and the autoscaler's."""
    reply = _worker.global_worker.gcs_client.get_cluster_status(timeout_s=30)
    return cast(Any, autoscaler_pb2).GetClusterStatusReply.FromString(reply)


def logs_folder() -> str:
    """Where this node's Ray processes write their logs."""
    return str(_worker.global_worker.node.get_logs_dir_path())


def remember(key: str, value: bytes) -> None:
    """Keep a value in the cluster, where it outlives this process."""
    internal_kv._internal_kv_put(key, value)


def take_remembered(key: str) -> bytes | None:
    if value := internal_kv._internal_kv_get(key):
        internal_kv._internal_kv_del(key)
    return value


def checkpoint_folder(name: str) -> Folder:
    """Where Ray Train keeps the checkpoint of this name."""
    storage = ray.train.get_context().get_storage()
    return Folder(storage.storage_filesystem, storage.build_checkpoint_path_from_name(name))


class Trainer(ray.train.torch.TorchTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        """Less Ray's cleaner: without a dashboard it frees nothing, and outlives a killed driver for ever."""
        callbacks = super()._create_default_callbacks()  # type: ignore[misc]
        return [each for each in callbacks if not isinstance(each, PlacementGroupCleanerCallback)]


def torch_backend(listen: Callable[[], tuple[str, int]], join: Callable[..., None]) -> type:
    """Ray's torch backend, started by `listen()` in the first worker and `join(host, port, rank, …)` in each."""

    class Backend(ray.train.torch.TorchConfig().backend_cls):  # type: ignore[misc]
        def on_start(self, worker_group: Any, backend_config: ray.train.torch.TorchConfig) -> None:
            meeting, workers = worker_group.execute_single(0, listen), len(worker_group)
            start = worker_group.execute_single_async
            ray.get([start(rank, join, *meeting, rank, workers, backend_config) for rank in range(workers)])

    return Backend
