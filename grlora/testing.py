"""The contract that every built-in method, head, router and projector keeps, for you to run on your own.

from grlora.testing import Contract

class TestMine(Contract):
    settings = {"method": "mine.py:Mine", "mine.weight": 2}
"""

import json
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import torch
from safetensors.torch import load_file

from grlora.config import Config, Section
from grlora.data.stream import build_stream
from grlora.loop import Report, run_single
from grlora.loop.evaluate import accuracies
from grlora.loop.run import learn
from grlora.methods.base import FittedHead
from grlora.plan import resolve, single_config
from grlora.saved.model import load
from grlora.store.folder import Folder

CPU = torch.device("cpu")
DIGITS = {"data.classes": 6, "data.tasks": 3, "data.train_per_class": 13, "data.test_per_class": 10}
# timm's smallest ViT, with seeded random weights.
TINY_VIT = {"model.name": "test_vit", "model.weights": "random", "model.image_size": 32}
TINY_VIT |= {"train.epochs": 2, "lms.trains": "all", "train.batch_size": 12}


def tiny_config(settings: Mapping[str, Any]) -> Config:
    """A run of a second or two on three tasks of digits, with these settings."""
    is_vit = resolve("quick", settings).parts["method"].family == "vit"
    # The checks allow for rounding in fp32, and bf16's is far larger.
    return single_config("quick", settings, DIGITS | (TINY_VIT | {"train.precision": "fp32"} if is_vit else {}))


def train(config: Config, folder: str | Path, device: torch.device = CPU, tasks: int | None = None) -> dict[str, Any]:
    """Return the result after all the tasks, or after the first few."""
    reports = (event for event in run_single(config, Folder.at(folder), device) if isinstance(event, Report))
    return next(report.results[0] for report in reports if report.done == (tasks or report.tasks))


def _worker(rank: int, configs: Mapping[str, Config], workers: int, folder: Path) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=workers)
    for name, config in configs.items():
        train(config, folder / name)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def train_on_workers(configs: Mapping[str, Config], workers: int, folder: Path) -> Path:
    """Train each config under DDP, without Ray, in a folder of its name inside `folder`. Returns `folder`."""
    torch.multiprocessing.spawn(_worker, (configs, workers, folder), nprocs=workers)
    return folder


def result_of(folder: str | Path) -> dict[str, Any]:
    return dict(json.loads(Path(folder, "result.json").read_text()))


def checkpoints(folder: str | Path) -> list[dict[str, torch.Tensor]]:
    return [load_file(file) for file in sorted(Path(folder, "checkpoints").glob("*.safetensors"))]


def without_timing(result: Mapping[str, Any]) -> dict[str, Any]:
    metrics = {
        name: value for name, value in result["metrics"].items() if name not in ("latency_ms", "peak_memory_bytes")
    }
    return {key: result[key] for key in ("accuracy_matrix", "validation", "training", "passes_per_image")} | metrics


def assert_near(actual: torch.Tensor, expected: torch.Tensor, tolerance: float = 1e-4) -> None:
    """In norm, relative to the expected tensor."""
    error, size = (
        float(each.norm()) for each in (actual.detach().double() - expected.detach(), expected.detach().double())
    )
    assert error <= tolerance * size + 1e-9, f"The error is {error:.3g} in a tensor of norm {size:.3g}."


def assert_resumes_exactly(config: Config, unbroken: Path, scratch: Path) -> None:
    """`unbroken` is the folder of a whole run of `config`, as in the checks below."""
    train(config, scratch, tasks=2)
    advice = "A resumed run differs. Only `absorb` may change the method for later tasks."
    assert without_timing(train(config, scratch)) == without_timing(result_of(unbroken)), advice
    for resumed, whole in zip(checkpoints(scratch), checkpoints(unbroken), strict=True):
        assert all(torch.equal(resumed[key], whole[key]) for key in whole), advice


def assert_same_run(several: str | Path, one: str | Path, workers: int) -> None:
    """The runs in two folders, of `workers` and of one worker, differ by rounding only."""
    result, expected = result_of(several), result_of(one)
    assert result["environment"]["workers"] == workers
    for key in ("accuracy_matrix", "passes_per_image"):
        assert result[key] == expected[key], f"The {key} depends on the number of workers."
    losses = [[task["loss"] or 0.0 for task in each["training"]] for each in (result, expected)]
    torch.testing.assert_close(losses[0], losses[1], rtol=2e-3, atol=0)
    for found, wanted in zip(checkpoints(several), checkpoints(one), strict=True):
        for name in wanted:
            if name.startswith(("net.", "head", "own_means", "shared_means")):
                assert_near(found[name], wanted[name], 2e-3)


def assert_model_predicts_as_evaluated(config: Config, unbroken: Path) -> None:
    """The saved model gives the evaluation's accuracies, and the same answers for images alone as in company."""
    model = load(unbroken / "model", "cpu", trust_code=True)
    for task, accuracy in zip(build_stream(config, CPU), result_of(unbroken)["accuracy_matrix"][-1], strict=True):
        images, number = task.test.store.fetch(), task.index + 1 if model.method.needs_task else None
        together = model.predict(images, number)
        truth = [task.class_names[label - task.first] for label in task.test.labels]
        correct = sum(each.label == label for each, label in zip(together, truth, strict=True))
        assert abs(100 * correct / len(truth) - accuracy) < 1e-6, "The saved model differs from the evaluated one."
        for image, (label, confidence) in zip(images[:3], together, strict=False):
            (alone,) = model.predict([image], number)
            assert alone.label == label and abs(alone.confidence - confidence) < 1e-3, "An answer depends on its batch."


@contextmanager
def _recording(keys: set[str]) -> Iterator[None]:
    def spy(section: Section, name: str) -> Any:
        if name in type(section).model_fields:
            keys.add(type(section).key(name))
        return object.__getattribute__(section, name)

    Section.__getattribute__ = spy  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        del Section.__getattribute__


def recorded_reads(config: Config) -> dict[str, set[str]]:
    """Return the settings that a run really reads, by stage: `first`, `second` and `head`."""
    reads: dict[str, set[str]] = {"first": set(), "second": set(), "head": set()}
    with _recording(reads["first"]):
        method, stream = config.parts["method"](config, CPU), build_stream(config, CPU)
    state: dict[str, torch.Tensor] = {}
    for task in stream:
        with _recording(reads["second" if task.index and method.is_sequential else "first"]):
            learn(method, task, stream)
        with _recording(reads["head"]):
            if method.observes(config) and (trained := method.training_task(task, stream)):
                state = method.observe(config, state, method.observation(trained))
    with _recording(reads["head"]):
        accuracies(method, FittedHead(config, state | method.fit_head(config, state)), stream)
    return reads


def assert_reads_what_it_declares(config: Config) -> None:
    """A setting that is read but not declared is lost. One that is declared but not read only seems to matter."""
    reads = recorded_reads(config)
    every = set().union(*reads.values()) - {"model.channels"}  # A ViT always has three.
    assert not (lost := every - config.reads), f"It reads {sorted(lost)}, which it does not declare."
    own = {key for part in config.parts.values() for each in part.sections() for key in each.declared()}
    own |= {key for part in config.parts.values() for key in part.reads}
    assert not (idle := (own & config.reads) - every - config.parts.keys()), (
        f"It declares {sorted(idle)}, but never reads them."
    )
    early = {key for key in reads["first"] & config.reads if config.offered[key].stage != "first"}
    early |= reads["second"] & {*config.head_keys}
    assert not early, f"It reads {sorted(early)} before their stage, so runs that share a training would be wrong."


class Contract:
    """A class of pytest tests. Extend it, and give the `settings` that name your part."""

    settings: ClassVar[Mapping[str, Any]]

    def _trained(self, folder: Path) -> Config:
        config = tiny_config(self.settings)
        train(config, folder / "whole")
        return config

    def test_it_resumes_exactly(self, tmp_path: Path) -> None:
        assert_resumes_exactly(self._trained(tmp_path), tmp_path / "whole", tmp_path / "resumed")

    def test_two_workers_agree_with_one(self, tmp_path: Path) -> None:
        train_on_workers({"two": self._trained(tmp_path)}, 2, tmp_path)
        assert_same_run(tmp_path / "two", tmp_path / "whole", 2)

    def test_its_saved_model_predicts_as_it_was_evaluated(self, tmp_path: Path) -> None:
        assert_model_predicts_as_evaluated(self._trained(tmp_path), tmp_path / "whole")

    def test_it_reads_what_it_declares(self) -> None:
        assert_reads_what_it_declares(tiny_config(self.settings))
