"""The time that a ζ by β grid saves by sharing a first task that holds half the classes."""

import tempfile
from functools import partial

import torch
from common import given_settings, measure

from grlora.loop import Report, run
from grlora.plan import resolve
from grlora.runtime.machine import default_device
from grlora.store.folder import Folder
from grlora.testing import without_timing

GRID = [{"projector.zeta": zeta, "projector.beta": beta} for zeta in (0.5, 0.9) for beta in (0.1, 1, 10)]


def main(scratch: Folder) -> None:
    torch.set_num_threads(1)
    settings = {"projector.kind": "irgp", "data.first_task": 5, "data.tasks": 3} | given_settings(__doc__)
    configs = [resolve("quick", settings | point) for point in GRID]
    results: dict[str, list[dict]] = {"separate": [], "shared": []}
    seconds = dict.fromkeys(results, 0.0)

    def train(way: str, index: int) -> None:
        lenders = [scratch / "shared-0"] if way == "shared" else []
        events = run([configs[index]], scratch / f"{way}-{index}", default_device(), lenders=lenders)
        results[way].append(without_timing([each for each in events if isinstance(each, Report)][-1].results[0]))

    for index in range(len(GRID)):
        for way in results:
            seconds[way] += measure(partial(train, way, index))[0]
    print(f"{len(GRID)} settings: {seconds['separate']:.0f} s separately and {seconds['shared']:.0f} s shared")
    print(f"{1 - seconds['shared'] / seconds['separate']:.0%} saved; equal: {results['shared'] == results['separate']}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Folder.at(folder))
