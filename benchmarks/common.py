"""What the benchmarks share."""

import argparse
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from grlora.config import Config
from grlora.config.files import parse_assignments
from grlora.data.stream import Task, build_stream
from grlora.loop import Report, run
from grlora.loop.fit import epoch_batches
from grlora.loop.meter import Meter
from grlora.loop.optimizer import ProjectedOptimizer
from grlora.loop.run import learn
from grlora.methods import Method
from grlora.runtime.machine import default_device
from grlora.store.folder import Folder


def given_settings(description: str | None) -> dict[str, Any]:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="such as data.path=FOLDER")
    return parse_assignments(parser.parse_args().set)


def measure(work: Callable[[], object], device: torch.device | None = None) -> tuple[float, float]:
    """Seconds, and peak memory in MB."""
    with Meter(device or default_device()) as meter, meter.phase("work"):
        work()
    return meter.seconds["work"], meter.peak_bytes / 1e6


def fastest(
    contestants: dict[str, Callable[[], object]], rounds: int, device: torch.device
) -> dict[str, tuple[float, float]]:
    """Each one's best round. They take turns, so that a slow spell of the machine meets them all."""
    results = [{name: measure(work, device) for name, work in contestants.items()} for _ in range(rounds)]
    return {name: min(each[name] for each in results) for name in contestants}


def results_of(configs: Sequence[Config], folder: str | Path) -> list[dict[str, Any]]:
    return [event for event in run(configs, Folder.at(folder), default_device()) if isinstance(event, Report)][
        -1
    ].results


def at_second_task(config: Config, device: torch.device) -> tuple[Method, Task]:
    """A method that has learnt one task and begun the next, which has its projector and an old module."""
    method, stream = config.parts["method"](config, device), build_stream(config, device)
    learn(method, stream[0], stream)
    method.begin_task(stream[1])
    return method, stream[1]


def our_epoch(method: Method, task: Task) -> Callable[[], None]:
    optimizer = ProjectedOptimizer(method.learned(), method.config.train)

    def epoch() -> None:
        for inputs, labels, _ in epoch_batches(method, task, 0):
            method.loss(inputs, labels).backward()
            method.adjust_gradients()
            optimizer.step(1.0)

    return epoch


class PlainLora(nn.Module):
    """LoRA on a qkv layer's keys and values, as it is usually written."""

    def __init__(self, qkv: nn.Linear, rank: int) -> None:
        super().__init__()
        width = qkv.in_features
        self.qkv = qkv
        self.key, self.value = (
            nn.Sequential(nn.Linear(width, rank, False), nn.Linear(rank, width, False)) for _ in range(2)
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.qkv(x) + torch.cat([torch.zeros_like(x), self.key(x), self.value(x)], dim=-1)


def plain_epoch(model: nn.Module, batches: Callable[[], Iterator[tuple[Tensor, Tensor]]]) -> Callable[[], None]:
    optimizer = torch.optim.Adam([tensor for tensor in model.parameters() if tensor.requires_grad], 5e-4)

    def epoch() -> None:
        for inputs, labels in batches():
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()

    return epoch
