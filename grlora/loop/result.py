"""A run's result, as `result.json` holds it."""

import platform
import subprocess
from collections.abc import Iterator, Sequence
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from grlora.config import Config
from grlora.data.stream import Task
from grlora.loop import metrics
from grlora.runtime import distributed
from grlora.runtime.precision import on_device
from grlora.runtime.versions import VERSION

FORMAT = 1
PHASES = ("subspace", "train", "statistics", "align", "evaluate")


@cache
def _git_commit() -> str | None:
    """Of the checkout that grlora runs from, if it runs from one."""
    root = Path(__file__).parents[2]
    if not (root / ".git").exists():
        return None
    command = ["git", "-C", str(root), "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
    except OSError:
        return None


@cache
def _versions() -> dict[str, str]:
    own = {"python": platform.python_version(), "grlora": VERSION}
    return own | {name: version(name) for name in ("torch", "timm")}


def environment(config: Config, device: torch.device) -> dict[str, Any]:
    return {
        "versions": _versions(),
        "git_commit": _git_commit(),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "precision": on_device(config.train.precision, device) if "train.precision" in config.reads else "fp32",
        "workers": distributed.workers(),
        "threads": torch.get_num_threads(),
    }


def build_result(
    config: Config, stream: Sequence[Task], trained: Sequence[dict[str, Any]], evaluated: Sequence[dict[str, Any]]
) -> dict[str, Any]:
    """The result so far, from each finished task's facts and this head's evaluation of it."""
    test = metrics.summarise([entry.get("test") for entry in evaluated])
    seconds = {phase: sum(entry["seconds"].get(phase, 0) for entry in (*trained, *evaluated)) for phase in PHASES}
    seconds["statistics"] += sum(facts["seconds"].get("remember", 0) for facts in trained)
    last, passes = evaluated[-1], None
    test["metrics"] |= {
        "fwt": metrics.forward_transfer([facts["before"] for facts in trained], trained[0]["untrained"]),
        "trainable_parameters": max(facts["trainable_parameters"] for facts in trained),
        "peak_memory_bytes": max(entry.get("peak_memory_bytes", 0) for entry in (*trained, *evaluated)),
        "stored_bytes": last.get("stored_bytes"),
    }
    if "test" in last:
        images = sum(last["test"]["images"])
        passes = last["test"]["passes"] / images
        test["metrics"]["latency_ms"] = 1000 * last["test_seconds"] / images
    if "macs" in last:
        backbone, one_pass = last["macs"]
        test["metrics"] |= {
            "macs_backbone": backbone,
            "macs_per_pass": one_pass,
            "macs_per_prediction": one_pass * passes,
        }
    has_validation = stream[0].val is not None
    tasks = stream[:1] if config.data.stream == "permuted" else stream
    return {
        "format": FORMAT,
        "config": config.effective(),
        "tasks": len(stream),
        "tasks_done": len(trained),
        "class_order": [label for task in tasks for label in task.classes],
        "task_classes": [task.class_names for task in stream],
        **test,
        "validation": metrics.summarise([entry.get("val") for entry in evaluated]) if has_validation else None,
        "routing": config.effective().get("routing.kind", "none"),
        "passes_per_image": passes,
        "seconds": seconds | {"total": sum(seconds.values())},
        "training": [{key: facts[key] for key in ("loss", "epochs", "layers")} for facts in trained],
        "environment": trained[-1]["environment"],
    }


def flat_metrics(result: dict[str, Any]) -> dict[str, float]:
    """The figures that are known, by the names that tables, MLflow and Ray Train give them."""
    accuracies = {*metrics.summarise([None])["metrics"], "fwt"}
    flat = {f"test_{name}" if name in accuracies else name: value for name, value in result["metrics"].items()}
    if result["validation"]:
        flat |= {f"val_{name}": value for name, value in result["validation"]["metrics"].items()}
    flat |= {f"seconds_{phase}": value for phase, value in result["seconds"].items()}
    flat["passes_per_image"] = result["passes_per_image"]
    return {name: value for name, value in flat.items() if value is not None}


def curve_points(result: dict[str, Any]) -> Iterator[tuple[int, str, int, float]]:
    """Everything that is known per task, as (task, name, index, value). Index 0 is none; the rest count from 1."""
    curves = {f"test_{name}": values for name, values in result["curves"].items()}
    if result["validation"]:
        curves |= {f"val_{name}": values for name, values in result["validation"]["curves"].items()}
    for task, training in enumerate(result["training"]):
        points = [(name, 0, values[task]) for name, values in curves.items()] + [("train_loss", 0, training["loss"])]
        for name, values in {"task_accuracy": result["accuracy_matrix"][task], **training["layers"]}.items():
            points += [(name, index + 1, value) for index, value in enumerate(values)]
        yield from ((task + 1, name, index, value) for name, index, value in points if value is not None)
