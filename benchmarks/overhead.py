"""What surrounds training: help, each further trial, a large report, and growth with ten times the work."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from PIL import Image

TINY = ["--set=method=gpm", "--set=data.train_per_class=20", "--set=train.epochs=1"]


def cost(*arguments: str, memory: list[float] | None = None) -> tuple[float, float]:
    """A grlora command's seconds, and its own process's peak memory in MB. `memory` gets that at each trial's end."""
    start, peak = time.perf_counter(), 0.0
    process = psutil.Popen([sys.executable, "-m", "grlora", *arguments], stdout=subprocess.PIPE, text=True)

    def follow() -> None:
        for line in process.stdout:
            if memory is not None and line.startswith("["):
                memory.append(process.memory_info().rss / 1e6)

    threading.Thread(target=follow, daemon=True).start()
    while process.poll() is None:
        peak = max(peak, process.memory_info().rss / 1e6)
        time.sleep(0.02)
    if process.returncode:
        sys.exit(f"grlora {arguments[0]} failed.")
    return time.perf_counter() - start, peak


def trials() -> None:
    """One at a time and with pruning, so that each costs its whole overhead."""
    seconds, memory = {}, []
    for count in (20, 200):
        rates = np.random.default_rng(0).permutation(np.geomspace(0.001, 0.1, count)).round(6).tolist()
        Path("tiny.yaml").write_text(f"space: {{train.lr: {rates}}}\nprune: true")
        memory.clear()
        seconds[count], peak = cost(
            "study", "tiny.yaml", *TINY, "--max-concurrent=1", f"--output={count}", memory=memory
        )
        statuses = pd.read_parquet(f"{count}/results.parquet")["status"].value_counts().to_dict()
        print(f"{count} trials {statuses}: {seconds[count]:.0f} s, driver's peak {peak:,.0f} MB")
    print("driver after 50, 100, 150 and 200 trials:", [round(each) for each in memory[49::50]], "MB")
    print(
        f"each further trial, with its training and its part of the report: {(seconds[200] - seconds[20]) / 180:.2f} s"
    )


def report() -> None:
    """On the 200 trials, copied as five seeds."""
    for name in ("results", "curves"):
        table = pd.read_parquet(f"200/{name}.parquet")
        copies = [table.assign(row=table["row"] + 200 * seed, seed=seed) for seed in range(5)]
        pd.concat(copies, ignore_index=True).to_parquet(f"200/{name}.parquet")
    print("report on 1,000 trials: {:.1f} s, {:,.0f} MB".format(*cost("report", "200")))


def growth() -> None:
    random = np.random.default_rng(0)
    for label in range(100):
        Path(f"images/{label}").mkdir(parents=True)
        for index in range(1250 if label < 10 else 125):
            Image.fromarray(random.integers(256, size=(48, 48, 3), dtype=np.uint8)).save(f"images/{label}/{index}.png")
    fixed = ["--set=data.path=images", "--set=data.order=natural", "--set=data.tasks=2", "--set=train.epochs=1"]
    for classes, images in ((10, 100), (10, 1000), (100, 100)):
        sizes = [f"--set=data.classes={classes}", f"--set=data.train_per_class={images}"]
        output = f"{classes}x{images}"
        _, memory = cost("train", *fixed, *sizes, f"--set=data.test_per_class={images // 5}", f"--output={output}")
        seconds = pd.read_json(f"{output}/result.json", typ="series")["seconds"]["total"]
        print(f"{classes} classes of {images} images: {seconds:.1f} s without start-up, {memory:,.0f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        print(f"--help: {min(cost('--help')[0] for _ in range(3)):.2f} s")
        trials()
        report()
        growth()
