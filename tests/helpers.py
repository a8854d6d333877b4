"""Small runs for the tests."""

import io
import re
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

from grlora.data.stream import build_stream
from grlora.plan import resolve
from grlora.plan.builtin import SMALL_NET_METHODS, VIT_METHODS
from grlora.testing import CPU, DIGITS, TINY_VIT

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "docs/examples"
VIT = DIGITS | TINY_VIT
FROZEN = {key: value for key, value in VIT.items() if key.startswith("model.")} | {"method": "frozen"}


def tiny(method="gr-lora", **changes):
    """Keyword arguments name settings with `__` for the dot."""
    is_small = method not in VIT_METHODS and ":" not in method
    base = DIGITS if is_small or changes.get("model__name") in ("mlp", "alexnet", "lenet", "resnet18") else VIT
    return resolve("quick", base | {"method": method} | {k.replace("__", "."): v for k, v in changes.items()})


EVERY_METHOD = {name: tiny(name) for name in VIT_METHODS | SMALL_NET_METHODS} | {
    "joint-mlp": tiny("joint", model__name="mlp")
}
EVERY_METHOD["slca"] = tiny("slca", train__lr=3e-6)  # A random backbone drifts far more.


def options(settings):
    return [part for key, value in settings.items() for part in ("--set", f"{key}={value}")]


def start(config, device=CPU):
    return config.parts["method"](config, device), build_stream(config, device)


def write_classes(root, names, count, seed=0):
    """A folder for each class, of noisy images in the class's own colour and of mixed sizes."""
    random = np.random.default_rng(seed)
    for name in names:
        (root / name).mkdir(parents=True)
        colour = np.random.default_rng(list(name.encode())).integers(200, size=3)
        for index in range(count):
            pixels = colour + random.integers(56, size=(*random.integers(20, 60, 2), 3))
            Image.fromarray(pixels.astype(np.uint8)).save(root / name / f"{index}.png")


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


def install(origin, command):
    """Install grlora into `site`, from a wheel or a git URL. Returns the environment that uses it."""
    shutil.copytree(ROOT, "source", ignore=shutil.ignore_patterns(".*", "build", "runs", "ml*", "*.egg-info"))
    if origin == "wheel":
        command("-m", "pip", "wheel", "--quiet", "--no-deps", "./source")
        (package,) = Path().glob("*.whl")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        for arguments in (["init"], ["add", "."], [*identity, "commit", "--message=all"]):
            subprocess.run(["git", "-C", "source", *arguments], check=True, capture_output=True)
        package = f"git+{Path('source').absolute().as_uri()}"
    command("-m", "pip", "install", "--quiet", "--no-deps", "--target", "site", package)
    shutil.rmtree("source")
    return {"PYTHONPATH": str(Path("site").absolute())}
