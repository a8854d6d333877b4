"""Learn a stream of tasks once, and evaluate any number of head settings on it."""

from collections.abc import Generator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from grlora.backbones import Tensors
from grlora.config import Config
from grlora.data.stream import Task, build_stream
from grlora.errors import DivergedError
from grlora.loop.evaluate import accuracies
from grlora.loop.fit import UNTRAINED, Progress, fit
from grlora.loop.head_stage import HeadStage
from grlora.loop.meter import Meter
from grlora.loop.result import environment
from grlora.methods import Method
from grlora.methods.base import FittedHead, Outcome
from grlora.plan import require_alike
from grlora.runtime import distributed
from grlora.store.checkpoints import Checkpoints, Saved, pack, unpack
from grlora.store.folder import Folder


class Report(NamedTuple):
    """After each task: the result so far for each config. Its files are already written."""

    done: int
    tasks: int
    results: list[dict[str, Any]]
    is_new: bool  # False when the task was only read back.


def learn_task(method: Method, task: Task, stream: Sequence[Task]) -> Generator[Progress, None, Saved]:
    """Returns the checkpoint's content, and facts about the training."""
    facts: dict[str, Any] = {"before": None, "untrained": [None] * len(stream)}
    fitted, (record, layers) = UNTRAINED, Outcome({}, {})
    with Meter(method.device) as meter:
        if method.needs_task and method.is_sequential:  # For forward transfer.
            with meter.phase("evaluate"):
                facts["untrained"] = accuracies(method, FittedHead(method.config, {}), [task] if task.index else stream)
                facts["before"] = facts["untrained"][0]
        if trained := method.training_task(task, stream):
            torch.manual_seed(task.torch_seed(method.config.seed, "dropout", distributed.rank()))
            with meter.phase("subspace"):
                method.begin_task(trained)
            fitted = yield from meter.through("train", fit(method, trained, stream[-1].index + 1))
            with meter.phase("statistics"):
                record, layers = method.end_task(trained)
    if not all(tensor.isfinite().all() for tensor in record.values()):
        raise DivergedError(f"Training diverged in task {task.index + 1}. Lower train.lr.")
    facts |= fitted._asdict() | {"layers": layers, "seconds": meter.seconds, "peak_memory_bytes": meter.peak_bytes}
    return pack(record), facts | {"environment": environment(method.device)}


def _absorb(method: Method, task: Task, content: bytes) -> Tensors:
    record = {name: tensor.to(method.device) for name, tensor in unpack(content).items()}
    method.absorb(task, record)
    return record


def learn(method: Method, task: Task, stream: Sequence[Task]) -> dict[str, Any]:
    """Take the method past `task` without a folder. Returns the facts about the training."""
    steps = learn_task(method, task, stream)
    try:
        while True:
            next(steps)
    except StopIteration as end:
        content, facts = end.value
    _absorb(method, task, content)
    return dict(facts)


def advance(
    method: Method, task: Task, stream: Sequence[Task], checkpoints: Checkpoints, trained: list[dict[str, Any]]
) -> Generator[Progress, None, bool]:
    """Take the method past `task`, and add its facts to `trained`. Returns False if a checkpoint sufficed."""
    parent = trained[-1]["sha256"] if trained else None
    saved = distributed.from_first(partial(checkpoints.load, task.index, parent))
    is_new = saved is None
    if saved is None:
        if trained:
            require_alike(method.config, trained[-1]["environment"], distributed.workers(), method.device.type != "cpu")
        content, facts = yield from learn_task(method, task, stream)
        saved = distributed.from_first(partial(checkpoints.save, task.index, content, facts, parent))
    record = _absorb(method, task, saved[0])
    trained.append(saved[1] | {"bytes": len(saved[0]), "sizes": {name: each.nbytes for name, each in record.items()}})
    return is_new


def run(configs: Sequence[Config], folder: Folder, device: torch.device) -> Generator[Progress | Report, None, None]:
    """Run or resume a training in `folder`. The configs differ in head settings at most.

    Whatever the folder already holds is reused. Stop iterating to stop the run.
    """
    stream = build_stream(configs[0], device)
    method = configs[0].parts["method"](configs[0], device)
    checkpoints, heads = Checkpoints(folder), HeadStage(method, configs, stream, folder)
    trained: list[dict[str, Any]] = []
    for task in stream:
        is_new = yield from advance(method, task, stream, checkpoints, trained)
        is_new |= heads.update(trained)
        if task.train.store is not stream[-1].train.store:
            task.train.store.release()
        yield Report(len(trained), len(stream), heads.results, is_new)
