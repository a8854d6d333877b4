"""How many `cifar100-mini` trainings one GPU finishes in an hour, by the number that share it."""

import multiprocessing
import tempfile
import time
from functools import partial
from typing import Any

import torch
from common import given_settings, results_of

from grlora.plan import resolve

SHARERS = (1, 4, 8, 12, 16)


def train(settings: dict[str, Any], seed: int) -> float:
    """Returns the MB of the GPU's memory that are in use, by all processes."""
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        results_of([resolve("cifar100-mini", settings | {"seed": seed})], folder)
    free, total = torch.cuda.mem_get_info()
    return (total - free) / 1e6


if __name__ == "__main__":
    work = partial(train, given_settings(__doc__))
    with multiprocessing.get_context("spawn").Pool(max(SHARERS)) as pool:
        used = max(pool.map(work, range(max(SHARERS)), chunksize=1))  # This also warms every process up.
        print(f"{torch.cuda.get_device_name()}: {used / max(SHARERS):,.0f} MB a process", flush=True)
        for sharers in SHARERS:
            start = time.perf_counter()
            pool.map(work, range(sharers), chunksize=1)
            seconds = time.perf_counter() - start
            print(f"{sharers:2} at a time: {seconds:.1f} s each, {3600 * sharers / seconds:,.0f} an hour", flush=True)
