"""How far a difference could move on other test images of the same classes."""

import math
from functools import lru_cache

import numpy as np
import pandas as pd
from scipy import special

from grlora_analysis.data import Setting, Study
from grlora_analysis.stats import CONFIDENCE


class Predictions:
    """Each row's result on each test image."""

    def __init__(self, predictions: pd.DataFrame | None) -> None:
        self.table = pd.DataFrame(columns=["row", "task", "image", "correct"]) if predictions is None else predictions
        self._places = self.table.groupby("row").indices
        self._tasks, self._images = self.table["task"].to_numpy(int), self.table["image"].to_numpy(np.uint64)
        self._correct = self.table["correct"].to_numpy(float)
        self._sorted: dict[int, np.ndarray] = {}

    def has(self, row: int) -> bool:
        return row in self._places

    def of(self, rows: list[int]) -> pd.DataFrame:
        return self.table.iloc[np.concatenate([self._places[row] for row in rows])]

    def _in_order(self, row: int) -> np.ndarray:
        if row not in self._sorted:
            places = self._places[row]
            self._sorted[row] = places[np.lexsort((self._images[places], self._tasks[places]))]
        return self._sorted[row]

    def margin(self, setting: Setting, reference: Setting) -> float:
        """Half the 95% interval of the difference in last accuracy, in points. NaN without paired predictions.

        Seeds share test images, so an image's parts in the difference are added over seeds before they are squared.
        """
        others = {run["seed"]: run["row"] for run in reference.done}
        pairs = [(run["row"], others[run["seed"]]) for run in setting.done if run["seed"] in others]
        if not pairs or not all(self.has(row) for pair in pairs for row in pair):
            return math.nan
        images, parts = [], []
        for own, other in (map(self._in_order, pair) for pair in pairs):
            if not np.array_equal(self._images[own], self._images[other]):
                return math.nan
            tasks = np.unique(self._tasks[own], return_inverse=True)[1]
            sizes, differences = np.bincount(tasks), self._correct[own] - self._correct[other]
            centred = differences - (np.bincount(tasks, differences) / sizes)[tasks]
            # Last accuracy is a mean over tasks, so an image of a small task weighs more.
            parts.append(centred / np.sqrt(sizes * np.maximum(sizes - 1, 1))[tasks] / len(sizes) / len(pairs))
            images.append(self._images[own])
        totals = np.bincount(pd.factorize(np.concatenate(images))[0], np.concatenate(parts))
        return float(100 * special.ndtri((1 + CONFIDENCE) / 2) * np.linalg.norm(totals)) or math.nan


@lru_cache(maxsize=1)
def predictions_of(study: Study) -> Predictions:
    return Predictions(study.files.predictions)
