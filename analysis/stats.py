"""Means over seeds, intervals, and the Pareto front."""

import math
from collections.abc import Iterable
from typing import NamedTuple

CONFIDENCE = 0.95


class Spread(NamedTuple):
    mean: float
    std: float  # With n − 1; NaN for one value.
    n: int

    def __str__(self) -> str:
        return "–" if not self.n else f"{self.mean:.2f}" + (f" ± {self.std:.2f}" if self.n > 1 else "")


def spread(values: Iterable[float]) -> Spread:
    known = [value for value in values if not math.isnan(value)]
    mean = math.fsum(known) / len(known) if known else math.nan
    variance = math.fsum((value - mean) ** 2 for value in known) / (len(known) - 1) if len(known) > 1 else math.nan
    return Spread(mean, math.sqrt(variance), len(known))


class Interval(NamedTuple):
    mean: float
    low: float  # NaN, like `high`, if there is too little to give one.
    high: float
    style: str = "+.2f"

    def __str__(self) -> str:
        bounds = "" if math.isnan(self.low) else f" [{self.low:{self.style}}, {self.high:{self.style}}]"
        return "–" if math.isnan(self.mean) else f"{self.mean:{self.style}}{bounds}"


def pareto_front(accuracies: list[float], costs: list[float]) -> list[bool]:
    """Whether each point has no other that is at least as accurate and as cheap, and better in one."""
    points = list(zip(accuracies, costs, strict=True))
    return [
        not math.isnan(cost) and not any(a >= accuracy and c <= cost and (a, c) != (accuracy, cost) for a, c in points)
        for accuracy, cost in points
    ]
