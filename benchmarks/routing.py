"""Shortlist routing against exhaustive routing at 50 tasks, on the same trainings."""

import statistics
import tempfile

from common import given_settings, results_of

from grlora.plan import resolve

STREAM = {"data.classes": 100, "data.tasks": 50, "data.train_per_class": 30, "data.val_per_class": None}
STREAM |= {"data.test_per_class": 100, "lms.trains": "all", "train.epochs": 4, "train.batch_size": 20, "eval.every": 0}
KINDS = ("exhaustive", "shortlist")


def main() -> None:
    given = given_settings(__doc__)
    seeds, runs = [given["seed"]] if "seed" in given else [1993, 1996, 1997], []
    for seed in seeds:
        configs = [resolve("cifar100-mini", STREAM | given | {"seed": seed, "routing.kind": kind}) for kind in KINDS]
        with tempfile.TemporaryDirectory() as folder:
            runs.append(results_of(configs, folder))
    latencies = []
    for kind, results in zip(KINDS, zip(*runs, strict=True), strict=True):
        accuracies = [result["metrics"]["last"] for result in results]
        latencies.append(statistics.fmean(result["metrics"]["latency_ms"] for result in results))
        print(
            f"{kind:10}  last {statistics.fmean(accuracies):.2f} {[round(each, 2) for each in accuracies]}  "
            f"{statistics.fmean(result['passes_per_image'] for result in results):5.2f} passes  "
            f"{latencies[-1]:.3f} ms an image  {latencies[0] / latencies[-1]:.1f}x  "
            f"peak {max(result['metrics']['peak_memory_bytes'] for result in results) / 1e6:,.0f} MB"
        )


if __name__ == "__main__":
    main()
