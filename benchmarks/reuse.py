"""Eight head settings on one training, against one; and eight more once it has finished."""

import tempfile
from functools import partial

import torch
from common import given_settings, measure, results_of

from grlora.plan import resolve


def main() -> None:
    torch.set_num_threads(1)
    given = {"data.validation": 0.1} | given_settings(__doc__)

    def heads(*taus: float) -> list:
        return [resolve("quick", given | {"gms.weight": w, "gms.tau": tau}) for w in (1, 0.5, 2, 4) for tau in taus]

    with tempfile.TemporaryDirectory() as folder:
        results_of([resolve("quick", given | {"data.classes": 2, "data.tasks": 1})], f"{folder}/warm-up")
        runs = {"one": (heads(0.1)[:1], "a"), "eight": (heads(0.1, 1), "b"), "eight more": (heads(0.01, 10), "b")}
        costs = {
            name: measure(partial(results_of, configs, f"{folder}/{run}")) for name, (configs, run) in runs.items()
        }
    for name, (seconds, memory) in costs.items():
        print(f"{name:10} {seconds:5.1f} s  {seconds / costs['one'][0]:.2f}x  peak {memory:,.0f} MB")


if __name__ == "__main__":
    main()
