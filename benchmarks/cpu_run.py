"""A whole `cifar100-mini` run, and `predict` with its model, against an earlier release: one core each, three seeds."""

import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from releases import parser, python, train_on_one_core

SEEDS = (1993, 1996, 1997)
PREDICT = """
import sys, time
import grlora, pyarrow.parquet as pq
images = [cell["bytes"] for cell in pq.read_table(sys.argv[1])["img"].to_pylist()]
model, images = grlora.load("run"), images[:: len(images) // 1000]
start = time.perf_counter()
model.predict(images)
print(1000 * (time.perf_counter() - start) / len(images))
"""


def measure(baseline: Path | None, data: Path, settings: dict[str, Any]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as name:
        result = train_on_one_core(baseline, "cifar100-mini", {"data.path": data} | settings, Path(name))
        arguments = ["-c", PREDICT, next(data.glob("test*.parquet"))]
        predicting = python(baseline, arguments, Path(name), OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    figures = result["seconds"] | {"predict ms": float(predicting), "last": result["metrics"]["last"]}
    return figures | {"peak MB": result["metrics"]["peak_memory_bytes"] / 1e6}


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--data", type=Path, required=True, help="CIFAR-100's Parquet files")
    options.add_argument("--jobs", type=int, default=1, help="runs at a time; each needs a core of its own")
    options.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="for both releases")
    given = options.parse_args()
    changes = dict(each.split("=", 1) for each in given.set)
    with ThreadPoolExecutor(given.jobs) as pool:
        started = {
            name: [pool.submit(measure, where, given.data.absolute(), changes | {"seed": seed}) for seed in SEEDS]
            for name, where in (("baseline", given.baseline), ("grlora", None))
        }
    before, after = ([each.result() for each in runs] for runs in started.values())
    print(f"{'':12}{'baseline':>10}{'grlora':>10}{'ratio':>8}")
    for name in after[0]:
        old, new = (statistics.fmean(run[name] for run in runs) for runs in (before, after))
        print(f"{name:12}{old:10.2f}{new:10.2f}{old / new:8.2f}")
    print("last by seed", *(f"{old['last']:.2f}/{new['last']:.2f}" for old, new in zip(before, after, strict=True)))


if __name__ == "__main__":
    main()
