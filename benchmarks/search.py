"""The compute that each search needs to come within a point of the best setting in a table of real runs.

A forest is fitted to the table's validation curves, and stands in for training. Each trial also meets the noise of one
of the real runs. A training that is pruned after t of T tasks costs t / T, which overstates it.
"""

import argparse
import statistics
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.ensemble import ExtraTreesRegressor

from grlora import open_study
from grlora.config.files import load_preset
from grlora.study.definition import Range, load_definition
from grlora.study.rows import Row, RowMaker
from grlora.study.search import Search
from grlora.study.selection import should_prune
from grlora.testing import TINY_VIT

TABLE, TASKS, MOST_COMPUTE = Path(__file__).with_name("search_table.csv"), 4, 60
CURVE = [f"val_{task}" for task in range(1, TASKS + 1)]
SPACE = load_definition("joint_search", {}, {}, {}).space
SEARCHES = ["random", "tpe+prune", "gp+prune"]


def write_table(folder: str) -> None:
    study = open_study(folder)
    rows = study.results.query("stage == 'search' and status == 'finished'").set_index("row")
    curves = study.curves.query("name == 'val_accuracy'").pivot(index="row", columns="task", values="value")
    table = rows[[*SPACE]].join(curves.set_axis(CURVE, axis=1).round(2))
    table.to_csv(TABLE, index=False, float_format="%.4g")


def coordinates(values: dict[str, Any]) -> list[float]:
    """A key that the run does not read lies in the middle of its range."""
    found = []
    for key, axis in SPACE.items():
        if isinstance(axis, Range):
            value = axis.at(0.5) if pd.isna(values.get(key)) else values[key]
            found.append(np.log(value) if axis.log else value)
        else:
            found += [values[key] == each for each in axis]
    return found


class Surrogate:
    def __init__(self, table: pd.DataFrame) -> None:
        points, curves = [coordinates(row) for row in table.to_dict("records")], table[CURVE].to_numpy()
        options = {"min_samples_leaf": 2, "bootstrap": True, "oob_score": True, "random_state": 0}
        self.forest = ExtraTreesRegressor(60, **options).fit(points, curves)
        fitted = self.forest.predict(points)
        # The forest peaks at the very points that it was fitted to, which no search could find again.
        self.best = self.forest.oob_prediction_[:, -1].max()
        # The errors of collapsed runs are the forest's own, and not the noise that a search meets near the best.
        is_good = np.minimum(curves[:, -1], fitted[:, -1]) > np.median(curves[:, -1])
        self.noise = (curves - fitted)[is_good] - (curves - fitted)[is_good].mean(axis=0)

    def curves(self, rows: list[Row]) -> np.ndarray:
        return self.forest.predict([coordinates(row.values) for row in rows])


def compute_needed(name: str, seed: int, surrogate: Surrogate) -> float:
    """In whole trainings, until one has finished whose true accuracy is within a point of the best."""
    kind, _, prunes = name.partition("+")
    settings = TINY_VIT | {"data.tasks": TASKS}  # Nothing is trained, so any stream of as many tasks will do.
    definition = load_definition("joint_search", {"search": kind, "seeds": [seed]}, settings, {})
    search, random = Search(RowMaker(definition, load_preset("quick"), {}), ""), np.random.default_rng(seed)
    rows: list[Row] = []
    spent = 0.0
    while spent < MOST_COMPUTE:
        rows += (training := search.next_trial(rows))
        true, status = surrogate.curves(training), "finished"
        seen = true + random.choice(surrogate.noise)
        for task in range(1, TASKS + 1):
            spent += 1 / TASKS
            for row, curve in zip(training, seen[:, :task].tolist(), strict=True):
                validation = {"metrics": {"last": curve[-1]}, "curves": {"accuracy": curve}}
                row.result = {"tasks_done": task, "validation": validation}
            if prunes and should_prune(training, rows, task, TASKS):
                status = "pruned"
                break
        for row in training:
            row.status = status
        if status == "finished" and true[:, -1].max() >= surrogate.best - 1:
            break
    return min(spent, MOST_COMPUTE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--study", help="first write the table from this study of search_table.yaml")
    parser.add_argument("--repeats", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("searches", nargs="*", default=SEARCHES)
    given = parser.parse_args()
    torch.set_num_threads(1)
    if given.study:
        write_table(given.study)
    surrogate = Surrogate(table := pd.read_csv(TABLE))
    print(
        f"{len(table)} trainings; best {surrogate.best:.2f}, noise {surrogate.noise[:, -1].std():.2f}, "
        f"out-of-bag R² {surrogate.forest.oob_score_:.2f}. A search stops at {MOST_COMPUTE} trainings."
    )
    for name in given.searches:
        needed = [compute_needed(name, given.first_seed + seed, surrogate) for seed in range(given.repeats)]
        low, median, high = statistics.quantiles(needed, n=4)
        print(f"{name:14} median {median:5.1f}  quartiles {low:5.1f} to {high:5.1f}", flush=True)


if __name__ == "__main__":
    main()
