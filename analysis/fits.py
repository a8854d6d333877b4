"""Power laws: a figure as a constant times size to some exponent."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from grlora_analysis.stats import CONFIDENCE, Interval


class PowerLaw(NamedTuple):
    """A line through the logarithms."""

    centre: float  # The mean of log size.
    height: float  # The line there.
    slope: float
    height_margin: float  # Half of each one's confidence interval, or NaN if no degree of freedom is left.
    slope_margin: float

    @property
    def exponent(self) -> Interval:
        return Interval(self.slope, self.slope - self.slope_margin, self.slope + self.slope_margin, "+.3f")

    @property
    def doubling(self) -> Interval:
        """What doubling the size multiplies the figure by."""
        mean, low, high = (2 ** min(each, 99) for each in self.exponent[:3])
        return Interval(mean, low, high, ".2f")

    def at(self, sizes: ArrayLike) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The fitted figures, and the low and high ends of their confidence band."""
        offsets = np.log(sizes) - self.centre
        line, margin = self.height + self.slope * offsets, np.hypot(self.height_margin, self.slope_margin * offsets)
        return np.exp(line), np.exp(line - margin), np.exp(line + margin)


def fit_power_law(sizes: np.ndarray, seeds: np.ndarray, figures: np.ndarray) -> PowerLaw | None:
    """Least squares, with a constant for each seed, since a seed's class order shifts all its figures.

    None if a figure has no logarithm, or no seed has two sizes.
    """
    if not len(figures) or not (figures > 0).all():
        return None
    x, y, groups = np.log(sizes), np.log(figures), np.unique(seeds, return_inverse=True)[1]
    counts = np.bincount(groups)
    dx, dy = (each - (np.bincount(groups, each) / counts)[groups] for each in (x, y))
    if (spread := dx @ dx) < 1e-12:
        return None
    slope, degrees = dx @ dy / spread, len(y) - len(counts) - 1
    squares = ((dy - slope * dx) ** 2).sum()
    # A perfect fit of counts is luck, and gives no interval.
    scale = math.sqrt(squares / degrees) if degrees and squares > 1e-20 else math.nan
    margin = special.stdtrit(degrees, (1 + CONFIDENCE) / 2) * scale
    return PowerLaw(x.mean(), y.mean(), slope, margin / math.sqrt(len(y)), margin / math.sqrt(spread))


def held_out(sizes: np.ndarray, seeds: np.ndarray, figures: np.ndarray) -> tuple[float, float] | None:
    """What a fit without the largest size predicts for it, and what was measured: geometric means over seeds."""
    is_largest = sizes == sizes.max()
    kept = np.isin(seeds, seeds[is_largest]) & ~is_largest
    law = fit_power_law(sizes[kept], seeds[kept], figures[kept])
    if law is None:
        return None
    measured = figures[is_largest & np.isin(seeds, seeds[kept])]
    return float(law.at(sizes.max())[0]), float(np.exp(np.log(measured).mean()))
