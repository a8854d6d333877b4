"""Small runs for the tests."""

import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file

from grlora.checkpoints import unpack
from grlora.data.stream import build_stream
from grlora.loop import Report, run_single
from grlora.loop.run import learn_task
from grlora.methods import VIT_METHODS, method_class
from grlora.models.small_nets import SMALL_NETS
from grlora.settings import resolve
from grlora.storage import Folder

ROOT = Path(__file__).parents[1]
CPU = torch.device("cpu")
DIGITS = {"data.classes": 6, "data.tasks": 3, "data.train_per_class": 13, "data.test_per_class": 10}
# timm's smallest ViT, with seeded random weights.
VIT = DIGITS | {
    "model.name": "test_vit",
    "model.weights": "random",
    "model.image_size": 32,
    "train.epochs": 2,
    "lms.trains": "all",
    "train.batch_size": 12,
}


def tiny(method="gr-lora", **changes):
    """Keyword arguments name settings with `__` for the dot."""
    base = VIT if method in VIT_METHODS and changes.get("model__name") not in SMALL_NETS else DIGITS
    return resolve("quick", base | {"method": method} | {k.replace("__", "."): v for k, v in changes.items()})


def options(settings):
    return [part for key, value in settings.items() for part in ("--set", f"{key}={value}")]


def train(config, folder, device=CPU, tasks=None):
    """The result after all the tasks, or after the first few."""
    for event in run_single(config, Folder.at(folder), device):
        if isinstance(event, Report) and event.done == (tasks or event.tasks):
            return event.results[0]
    raise AssertionError("the run did not report")


def start(config, device=CPU):
    return method_class(config)(config, device), build_stream(config, device)


def learn(method, task, stream):
    steps = learn_task(method, task, stream)
    try:
        while True:
            next(steps)
    except StopIteration as end:
        content, facts = end.value
    method.absorb(task, {name: tensor.to(method.device) for name, tensor in unpack(content).items()})
    return facts


def checkpoints(folder):
    return [load_file(file) for file in sorted(Path(folder, "checkpoints").glob("*.safetensors"))]


def result_of(folder):
    return json.loads(Path(folder, "result.json").read_text())


def assert_near(actual, expected, tolerance=1e-4):
    """In norm, relative to the expected tensor."""
    error = float((actual.detach().double() - expected.detach().double()).norm())
    assert error <= tolerance * float(expected.detach().double().norm()) + 1e-9, error / float(expected.norm())


def write_classes(root, names, count, seed=0):
    """A folder for each class, of noisy images in the class's own colour and of mixed sizes."""
    random = np.random.default_rng(seed)
    for name in names:
        (root / name).mkdir(parents=True)
        colour = np.random.default_rng(list(name.encode())).integers(200, size=3)
        for index in range(count):
            pixels = colour + random.integers(56, size=(*random.integers(20, 60, 2), 3))
            Image.fromarray(pixels.astype(np.uint8)).save(root / name / f"{index}.png")


def without_timing(result):
    timed = ("latency_ms", "peak_memory_bytes")
    metrics = {name: value for name, value in result["metrics"].items() if name not in timed}
    return {key: result[key] for key in ("accuracy_matrix", "validation", "training", "passes_per_image")} | metrics
