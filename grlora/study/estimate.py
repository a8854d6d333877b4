"""Estimate a run's time and disk from two very short tasks."""

import math
import tempfile
from contextlib import closing
from typing import NamedTuple

import torch

from grlora.config import Config
from grlora.data.stream import Task, build_stream
from grlora.loop import Report, run
from grlora.store.checkpoints import Checkpoints, task_name, unpack
from grlora.store.folder import Folder

SHORTLIST_PASSES = 3.5  # Typical; it depends on how clear the images are.
SAMPLE_BATCHES = 4
SAMPLE_IMAGES = 2000  # For small nets, whose steps are too short to time a few.


class Cost(NamedTuple):
    seconds: float
    bytes: float


class _Rates(NamedTuple):
    """Seconds for each unit of work, and the parts of a checkpoint."""

    trained_image: float
    measured_image: float  # Subspaces and class statistics.
    aligned_feature: float
    evaluated_pass: float
    fixed_bytes: int
    width: int  # Of the class covariances, or 0.
    rank: int


def _draws(config: Config) -> int:
    """Features that alignment draws for each class. Any other head counts as drawing one."""
    settings = config.effective()
    return int(settings.get("align.samples", 0) * settings.get("align.epochs", 0)) or 1


def _measure(config: Config, device: torch.device) -> _Rates:
    stream = build_stream(config, device)
    images = SAMPLE_IMAGES if config.parts["method"].needs_task else SAMPLE_BATCHES * config.train.batch_size
    per_class = min(math.ceil(images / len(stream[0].classes)), config.data.train_per_class or images)
    short = config.replace(
        {"data.train_per_class": per_class, "data.test_per_class": math.ceil(per_class / 4), "data.val_per_class": None}
        | {
            "data.validation": 0,
            "train.epochs": 1,
            "train.schedule": "constant",
            "train.compile": False,
            "eval.every": 1,
        }
    )
    # The second task has all the work, and the first warms up. Joint training happens in the last.
    is_sequential = config.parts["method"].is_sequential
    index = (min(2, len(stream)) if is_sequential else len(stream)) - 1
    with (
        tempfile.TemporaryDirectory(prefix="grlora-") as scratch,
        closing(run([short], Folder.at(scratch), device)) as events,
    ):
        reports = (event.results[0] for event in events if isinstance(event, Report))
        results = [next(reports) for _ in range(index + 1)]
        checkpoints = Checkpoints(Folder.at(scratch))
        record, seconds = (
            unpack(checkpoints.content(index)),
            checkpoints.folder.read_json(f"{task_name(index)}.json")["seconds"],
        )
    tasks, last = build_stream(short, device), results[-1]
    task = tasks[index] if is_sequential else Task.joined(tasks)
    aligning = last["seconds"]["align"] - (results[0]["seconds"]["align"] if index else 0)
    return _Rates(
        seconds["train"] / len(task.train),
        (seconds["subspace"] + seconds["statistics"]) / len(task.train),
        aligning / (task.stop * _draws(config)),
        last["metrics"]["latency_ms"] / 1000 / last["passes_per_image"],
        sum(tensor.nbytes for name, tensor in record.items() if not name.startswith("spread.")),
        record["head"].shape[1] if "head" in record else 0,
        config.effective().get("lora.rank", 1),
    )


class Estimator:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._rates: dict[object, _Rates] = {}

    def cost(self, heads: list[Config]) -> Cost:
        """Of one training with these head settings, if it runs every epoch and is not pruned."""
        config = heads[0]
        kind = (
            config.method,
            config.model.name,
            config.model.image_size,
            bool(config.effective().get("lms.weight")),
            config.effective().get("head.kind"),
        )
        if kind not in self._rates:
            self._rates[kind] = _measure(config, self.device)
        rates, stream = self._rates[kind], build_stream(config, torch.device("cpu"))
        is_routed = "routing.kind" in config.reads
        seconds, stored, seen = 0.0, 0.0, 0
        for done, task in enumerate(stream, 1):
            seconds += len(task.train) * (config.train.epochs * rates.trained_image + rates.measured_image)
            if config.parts["method"].is_sequential or done == len(stream):
                stored += rates.fixed_bytes * config.effective().get("lora.rank", 1) / rates.rank
            stored += 4 * rates.width * min(len(task.train), rates.width * len(task.classes))
            seen += len(task.test) + len(task.val or ())
            due = [head for head in heads if head.parts["method"].is_evaluated(head, done, len(stream))]
            seconds += rates.aligned_feature * task.stop * sum(map(_draws, due))
            for routing in {head.effective().get("routing.kind") for head in due}:
                passes = done if routing == "exhaustive" else min(done, SHORTLIST_PASSES)
                seconds += seen * rates.evaluated_pass * (passes if is_routed else 1)
        return Cost(seconds, stored)
