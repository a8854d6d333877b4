"""Small runs for the tests."""

import io
import json
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from sklearn.datasets import load_digits

from grlora.backbones.small_nets import SMALL_NETS
from grlora.cluster.session import LOOPBACK
from grlora.data.stream import build_stream
from grlora.loop import Report, run_single
from grlora.methods import METHODS, VIT_METHODS, method_class
from grlora.settings import resolve
from grlora.store.folder import Folder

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

# The same network, for a folder of images.
OWN = {key: value for key, value in VIT.items() if not key.startswith("data.")}
FROZEN = {key: value for key, value in VIT.items() if key.startswith("model.")} | {"method": "frozen"}


def tiny(method="gr-lora", **changes):
    """Keyword arguments name settings with `__` for the dot."""
    base = VIT if method in VIT_METHODS and changes.get("model__name") not in SMALL_NETS else DIGITS
    return resolve("quick", base | {"method": method} | {k.replace("__", "."): v for k, v in changes.items()})


EVERY_METHOD = {name: tiny(name) for name in METHODS} | {"joint-mlp": tiny("joint", model__name="mlp")}
EVERY_METHOD["slca"] = tiny("slca", train__lr=3e-6)  # A random backbone drifts far more.


def options(settings):
    return [part for key, value in settings.items() for part in ("--set", f"{key}={value}")]


def train(config, folder, device=CPU, tasks=None):
    """The result after all the tasks, or after the first few."""
    for event in run_single(config, Folder.at(folder), device):
        if isinstance(event, Report) and event.done == (tasks or event.tasks):
            return event.results[0]
    raise AssertionError("the run did not report")


def _worker(rank, configs, workers, folder):
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=workers)
    for name, config in configs.items():
        train(config, folder / name)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def train_on_workers(configs, workers, folder):
    """Each config in a folder of its name, on gloo without Ray."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK["GLOO_SOCKET_IFNAME"])
        torch.multiprocessing.spawn(_worker, (configs, workers, folder), nprocs=workers)
    return folder


def start(config, device=CPU):
    return method_class(config)(config, device), build_stream(config, device)


def checkpoints(folder):
    return [load_file(file) for file in sorted(Path(folder, "checkpoints").glob("*.safetensors"))]


def result_of(folder):
    return json.loads(Path(folder, "result.json").read_text())


def assert_near(actual, expected, tolerance=1e-4):
    """In norm, relative to the expected tensor."""
    error = float((actual.detach().double() - expected.detach().double()).norm())
    assert error <= tolerance * float(expected.detach().double().norm()) + 1e-9, error / float(expected.norm())


def assert_same_run(several, one, workers):
    result, expected = result_of(several), result_of(one)
    assert result["environment"]["workers"] == workers
    assert result["accuracy_matrix"] == expected["accuracy_matrix"]
    assert result["passes_per_image"] == expected["passes_per_image"]
    assert [task["loss"] or 0 for task in result["training"]] == pytest.approx(
        [task["loss"] or 0 for task in expected["training"]], rel=2e-3
    )
    for found, wanted in zip(checkpoints(several), checkpoints(one), strict=True):
        for name in wanted:
            if name.startswith(("net.", "head", "own_means", "shared_means")):
                assert_near(found[name], wanted[name], 2e-3)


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


def picture(number, kind="PNG"):
    """A small image's bytes, different for each number."""
    pixels = np.random.default_rng(number).integers(256, size=(4, 4, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(buffer := io.BytesIO(), kind)
    return buffer.getvalue()


def write_files(root, names):
    """Each file gets a picture of its own."""
    for number, name in enumerate(names):
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        Path(root, name).write_bytes(picture(number))
    return Path(root)


def class_counts(catalog):
    """The number of images of each class in each split."""
    return {split: Counter(catalog.class_names[each] for each in part.labels) for split, part in catalog.splits.items()}


def write_digits(root, convert=lambda image: image, suffix="png", count=12):
    """Four of scikit-learn's digits as class folders. `convert` takes and gives a PIL image."""
    digits = load_digits()
    for label, name in enumerate(["zero", "one", "two", "three"]):
        Path(root, name).mkdir(parents=True)
        for index in np.flatnonzero(digits.target == label)[:count]:
            image = Image.fromarray(np.round(digits.images[index] * 255 / 16).astype(np.uint8))
            convert(image).save(Path(root, name, f"{index}.{suffix}"))
    return Path(root)


def blocks(page, language):
    """The code blocks in a page of the manual."""
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
