"""Ray Train's torch backend, with a rendezvous port on the node's own address. Torch's binds every interface."""

import os
import socket
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import psutil
import ray
import torch.distributed as dist
from ray.train.torch import TorchConfig

from grlora.cluster.private import torch_backend

_listening: list[socket.socket] = []  # In the first worker, between the two steps.


def _listen() -> tuple[str, int]:
    address = ray.util.get_node_ip_address()
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    _listening.append(socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN))
    return address, _listening[0].getsockname()[1]


def _interface() -> str | None:
    """The network interface that holds the node's address in the cluster."""
    own = ray.util.get_node_ip_address()
    return next((name for name, all_of in psutil.net_if_addrs().items() if own in [a.address for a in all_of]), None)


def _join(address: str, port: int, rank: int, workers: int, config: TorchConfig) -> None:
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")  # Fail, rather than hang, when a peer is lost.
    if interface := _interface():  # Gloo would take the host name's address, which is often 127.0.1.1.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    timeout, listener = timedelta(seconds=config.timeout_s), None if rank else _listening.pop().detach()
    store = dist.TCPStore(address, port, workers, rank == 0, timeout, master_listen_fd=listener)
    dist.init_process_group(config.backend, store=store, rank=rank, world_size=workers, timeout=timeout)


@dataclass
class PrivateTorchConfig(TorchConfig):
    @property
    def backend_cls(self) -> Any:
        return torch_backend(_listen, _join)
