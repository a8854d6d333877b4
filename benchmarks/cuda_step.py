"""GR-LoRA's training step on a GPU against a plain fp32 one: ViT-B/16, random weights, generated JPEG files."""

import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import timm
import torch
from common import PlainLora, at_second_task, fastest, given_settings, measure, our_epoch, plain_epoch
from PIL import Image
from torchvision import datasets, transforms

from grlora.plan import resolve

CLASSES, IMAGES, PLAIN_IMAGES = 10, 7680, 1920  # The plain epoch is shorter because it is slow.
CUDA = torch.device("cuda:0")


def write_images(root: Path) -> None:
    """Textured 500 by 375 images, the usual size in ImageNet. Only the second task is large."""

    def write(file: Path, seed: int) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        noise = np.random.default_rng(seed).integers(256, size=(94, 125, 3), dtype=np.uint8)
        Image.fromarray(noise).resize((500, 375), Image.Resampling.BICUBIC).save(file, quality=85)

    files = [root / f"train/b{index % CLASSES}/{index}.jpg" for index in range(IMAGES)]
    files += [root / f"train/a{index % CLASSES}/{index}.jpg" for index in range(64)]
    files += [root / f"test/{task}{label}/0.jpg" for task in "ab" for label in range(CLASSES)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(write, files, range(len(files))))


def baseline(root: Path, name: str) -> Callable[[], None]:
    """Eager fp32 LoRA, fed by eight DataLoader processes that augment image by image."""
    model = timm.create_model(name, num_classes=2 * CLASSES).requires_grad_(False)
    model.head.requires_grad_()
    for block in model.blocks:
        block.attn.qkv = PlainLora(block.attn.qkv, 10)
    augment = [transforms.RandomResizedCrop(224, (0.05, 1)), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    images = torch.utils.data.Subset(
        datasets.ImageFolder(root / "train", transforms.Compose(augment)), range(64, 64 + PLAIN_IMAGES)
    )
    loader = torch.utils.data.DataLoader(
        images, 64, shuffle=True, num_workers=8, pin_memory=True, persistent_workers=True
    )
    return plain_epoch(
        model.to(CUDA), lambda: ((x.to(CUDA, non_blocking=True), y.to(CUDA, non_blocking=True)) for x, y in loader)
    )


def device_seconds(epoch: Callable[[], None]) -> float:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        measure(epoch)
    return sum(event.device_time for event in profile.events() if not event.name.startswith("Memcpy")) / 1e6


def main(root: Path) -> None:
    write_images(root)
    settings = {"data.path": str(root), "data.tasks": 2, "data.order": "natural", "model.weights": "random"}
    settings |= {"train.epochs": 1, "lms.weight": 0} | given_settings(__doc__)
    epochs = {"plain fp32": baseline(root, resolve("imagenet-r", settings).model.name)}
    for name, changes in {"bf16": {}, "streamed": {}, "compiled": {"train.compile": True}}.items():
        method, task = at_second_task(resolve("imagenet-r", settings | changes), CUDA)
        if "streamed" in name:  # As a task too large for memory: every epoch decodes its files again.
            task.train.store.release()
            task.train.store.budget = 0
        epochs[name] = our_epoch(method, task)
    held = torch.cuda.memory_allocated() / 1e6  # All the contestants' weights and decoded images.
    best = fastest(epochs, 2, CUDA)
    step = {name: 64 * best[name][0] / (PLAIN_IMAGES if "plain" in name else IMAGES) for name in best}
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for name, (seconds, memory) in best.items():
        print(
            f"{name:20} {1000 * step[name]:6.1f} ms a step  {step['plain fp32'] / step[name]:5.2f}x  "
            f"device busy {device_seconds(epochs[name]) / seconds:4.0%}  a step takes {memory - held:,.0f} MB",
            flush=True,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
