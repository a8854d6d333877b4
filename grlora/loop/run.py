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
from grlora.plan import continued_precision, require_alike
from grlora.runtime import distributed
from grlora.runtime.precision import on_device, recorded
from grlora.store.checkpoints import Checkpoints, Saved, pack, task_name, unpack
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
    facts |= fitted._asdict() | {"layers": layers, "seconds": meter.seconds, "peak_memory_bytes": meter.peak_bytes}
    return _completed(method, trained, record, facts | {"environment": environment(method.config, method.device)})


def _completed(method: Method, task: Task | None, record: Tensors, facts: dict[str, Any]) -> Saved:
    """The checkpoint of a trained task, with what the method remembers of it."""
    if not all(tensor.isfinite().all() for tensor in record.values()):
        raise DivergedError(f"Training diverged in task {len(method.tasks) + 1}. Lower train.lr.")
    with Meter(method.device) as meter, meter.phase("remember"):
        remembered = method.remember(task, record) if task else {}
    return pack(record | remembered), facts | {"seconds": facts["seconds"] | meter.seconds, "remembered": [*remembered]}


def borrow_first_task(method: Method, stream: Sequence[Task], lenders: Sequence[Folder]) -> Saved | None:
    """The first checkpoint, from the first of these trainings that has one. They differ only in `later_keys`."""
    for lender in lenders:
        saved = distributed.from_first(partial(Checkpoints(lender).load, 0, None))
        if saved and saved[1]["environment"]["precision"] == environment(method.config, method.device)["precision"]:
            record = {name: tensor.to(method.device) for name, tensor in unpack(saved[0]).items()}
            trained = {name: tensor for name, tensor in record.items() if name not in saved[1]["remembered"]}
            facts = {name: value for name, value in saved[1].items() if name != "sha256"}
            facts["borrowed_from"] = lender.path.rpartition("/")[2]
            return _completed(method, method.training_task(stream[0], stream), trained, facts)
    return None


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
    method: Method,
    task: Task,
    stream: Sequence[Task],
    checkpoints: Checkpoints,
    trained: list[dict[str, Any]],
    lenders: Sequence[Folder] = (),
) -> Generator[Progress, None, bool]:
    """Take the method past `task`, and add its facts to `trained`. Returns False if a checkpoint sufficed."""
    parent = trained[-1]["sha256"] if trained else None
    saved = distributed.from_first(partial(checkpoints.load, task.index, parent))
    is_new = saved is None
    if saved is None:
        if trained:
            require_alike(method.config, trained[-1]["environment"], distributed.workers(), method.device.type != "cpu")
        borrowed = None if task.index else borrow_first_task(method, stream, lenders)
        content, facts = borrowed or (yield from learn_task(method, task, stream))
        saved = distributed.from_first(partial(checkpoints.save, task.index, content, facts, parent))
    record = _absorb(method, task, saved[0])
    trained.append(saved[1] | {"bytes": len(saved[0]), "sizes": {name: each.nbytes for name, each in record.items()}})
    return is_new


def _precision(
    config: Config, checkpoints: Checkpoints, tasks: int, device: torch.device, suggested: str | None
) -> str:
    """The one that the run began with; or else the study's; or else the best that every worker has."""
    setting = config.train.precision
    if begun := distributed.from_first(lambda: (saved := checkpoints.load(0, None)) and saved[1]["environment"]):
        suggested = recorded(setting, begun)
        if distributed.from_first(partial(checkpoints.folder.has, f"{task_name(tasks - 1)}.json")):
            return suggested  # With nothing left to train, any hardware can read it back.
    offered = set(distributed.gather(on_device(setting, device)))
    return continued_precision(setting, suggested, offered.pop() if len(offered) == 1 else "fp32")


def run(
    configs: Sequence[Config],
    folder: Folder,
    device: torch.device,
    precision: str | None = None,
    lenders: Sequence[Folder] = (),
) -> Generator[Progress | Report, None, None]:
    """Run or resume a training in `folder`. The configs differ in head settings at most.

    Whatever the folder already holds is reused. Stop iterating to stop the run.

    Args:
        precision: What `train.precision` stands for in the study that the training is part of.
        lenders: The folders of trainings with the same first task.
    """
    config, checkpoints, stream = configs[0], Checkpoints(folder), build_stream(configs[0], device)
    if "train.precision" in config.reads:
        config = config.replace({"train.precision": _precision(config, checkpoints, len(stream), device, precision)})
    method = config.parts["method"](config, device)
    heads = HeadStage(method, configs, stream, folder)
    trained: list[dict[str, Any]] = []
    for task in stream:
        is_new = yield from advance(method, task, stream, checkpoints, trained, lenders)
        is_new |= heads.update(trained)
        if task.train.store is not stream[-1].train.store:
            task.train.store.release()
        yield Report(len(trained), len(stream), heads.results, is_new)
