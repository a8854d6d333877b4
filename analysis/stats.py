"""Means over seeds, and paired differences with their confidence intervals."""

import math
from typing import NamedTuple

import pandas as pd
from scipy import stats

CONFIDENCE = 0.95


class Spread(NamedTuple):
    mean: float
    std: float  # With n − 1; NaN for one value.
    n: int


def spread(values: pd.Series) -> Spread:
    return Spread(float(values.mean()), float(values.std(ddof=1)), len(values))


class Difference(NamedTuple):
    mean: float
    low: float
    high: float
    n: int

    @property
    def verdict(self) -> str:
        if math.isnan(self.low):
            return "too few seeds to tell"
        if self.low > 0 or self.high < 0:
            return "better" if self.mean > 0 else "worse"
        return "within noise"

    def __str__(self) -> str:
        interval = "" if math.isnan(self.low) else f" [{self.low:+.2f}, {self.high:+.2f}]"
        return f"{self.mean:+.2f}{interval}" if self.n else "–"


def paired(values: pd.Series, reference: pd.Series) -> Difference:
    """Student's interval for the mean difference, over the seeds that both series have in their index."""
    mean, std, n = spread((values - reference).dropna())
    if n < 2:
        return Difference(mean, math.nan, math.nan, n)
    if n == 2 and std < 1e-9 < abs(mean):
        # Accuracies are counts, so two differences are often equal by chance. That gives no interval.
        return Difference(mean, math.nan, math.nan, n)
    margin = stats.t.ppf((1 + CONFIDENCE) / 2, n - 1) * std / math.sqrt(n)
    return Difference(mean, mean - margin, mean + margin, n)


def pareto_front(accuracies: list[float], costs: list[float]) -> list[bool]:
    """Whether each point has no other that is at least as accurate and as cheap, and better in one."""
    points = list(zip(accuracies, costs, strict=True))
    return [
        not any(a >= accuracy and c <= cost and (a, c) != (accuracy, cost) for a, c in points)
        for accuracy, cost in points
    ]
