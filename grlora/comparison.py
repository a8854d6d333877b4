"""Differences between settings, paired by seed, with verdicts that hold over a whole table. This needs no torch."""

import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from grlora.errors import InputError, unknown

BETTER, WORSE, WITHIN_NOISE, TOO_FEW = "better", "worse", "within noise", "too few seeds to tell"
POWER = 0.8
MOST_SEEDS = 100
# The levels of two F tests of a setting's noise against the others'. benchmarks/verdicts.py shows what they give.
STANDS_ALONE = 0.04  # Its own comparison then borrows no variance.
LEAVES_POOL = 0.03  # Over all the settings. It then widens no other setting's interval.
FEWEST_DEGREES = 3  # A pool is never trimmed to fewer degrees of freedom.


class _Pool(NamedTuple):
    variance: float  # Of the difference between two settings on one seed.
    degrees: int
    is_noisy: np.ndarray  # For each setting.


def _step(values: np.ndarray, differences: np.ndarray) -> float:
    """What one test image is worth, judged from the smallest gap between figures, and at most 1% of their size."""
    size = float(np.nanmax(np.abs(values))) or 100.0
    gaps = np.concatenate([np.diff(np.unique(each[~np.isnan(each)])) for each in (values, differences)])
    return float(gaps[gaps > 1e-9 * size].min(initial=size / 100))


def _residuals(values: np.ndarray) -> tuple[np.ndarray, int]:
    """What is left of (settings, seeds) after a least-squares effect for each of both, and its degrees of freedom."""
    known = ~np.isnan(values)
    shares = known / known.sum(1, keepdims=True)
    centred = np.nan_to_num(values - np.nanmean(values, 1, keepdims=True))
    effects, _, rank, _ = np.linalg.lstsq(np.diag(known.sum(0)) - known.T @ shares, centred.sum(0), rcond=1e-9)
    residuals = centred - known * (effects - (shares @ effects)[:, None])
    return residuals, int(known.sum() - len(values) - rank) if len(values) > 1 else 0


def _pool(values: np.ndarray, floor: float) -> _Pool:
    """The variance that the settings share, without those that are plainly noisier than the rest."""
    known = ~np.isnan(values)
    residuals, degrees = _residuals(values)
    total, company, own_degrees = (residuals**2).sum(), known.sum(0), known.sum(1) - 1
    own = (residuals**2 * company / np.maximum(company - 1, 1)).sum(1)  # What the total would lose without each.
    left = degrees - own_degrees
    others = np.maximum((total - own) / np.maximum(left, 1), floor / 2)
    p = np.where(left > 0, special.fdtrc(own_degrees, np.maximum(left, 1), own / own_degrees / others), 1)
    worst = int(p.argmin())
    if p[worst] < LEAVES_POOL / len(values) and left[worst] >= FEWEST_DEGREES:
        rest = _pool(np.delete(values, worst, 0), floor)
        return rest._replace(is_noisy=np.insert(rest.is_noisy, worst, True))
    return _Pool(max(2 * total / max(degrees, 1), floor), degrees, p < STANDS_ALONE)


def _noise(values: np.ndarray, trainings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each setting, the variance of its difference from the first on one seed, and the degrees of freedom.

    Settings with the same number in `trainings` share most of their noise. So the first one's companions are pooled
    with each other, and the rest through one setting of each training.
    """
    differences = values - values[0]
    counts = (~np.isnan(differences)).sum(1)
    variances, degrees = np.full(len(values), np.nan), counts - 1.0
    usable = np.flatnonzero(counts > 1)
    if len(usable) < 2:
        return variances, degrees
    floor = _step(values, differences) ** 2 / 2  # That of two differences which are one image apart.
    variances[usable] = np.maximum(np.nanvar(differences[usable], axis=1, ddof=1), floor)
    is_companion = trainings[usable] == trainings[0]
    companions, distinct = usable[is_companion], np.sort(usable[np.unique(trainings[usable], return_index=True)[1]])
    for served, members in ((companions[1:], companions), (usable[~is_companion], distinct)):
        if len(served):
            pool = _pool(values[members], floor)
            is_alone = special.fdtrc(degrees[served], pool.degrees, variances[served] / pool.variance) < STANDS_ALONE
            is_alone |= np.isin(served, members[pool.is_noisy]) | pool.is_noisy[0]
            variances[served] = np.where(is_alone, np.maximum(variances[served], pool.variance), pool.variance)
            degrees[served] = np.where(is_alone, degrees[served], pool.degrees)
    return variances, degrees


def _critical(degrees: np.ndarray, level: float) -> np.ndarray:
    distinct, places = np.unique(degrees, return_inverse=True)
    return -special.stdtrit(distinct, level / 2)[places].reshape(degrees.shape)


def _detectable(variances: np.ndarray, degrees: np.ndarray, seeds: np.ndarray, level: float) -> np.ndarray:
    """The true difference that gets a verdict with the chance POWER, by a normal approximation to the noncentral t."""
    critical = _critical(degrees, level)
    errors = critical * (1 - 1 / (4 * degrees)) + special.ndtri(POWER) * np.sqrt(1 + critical**2 / (2 * degrees))
    return errors * np.sqrt(variances / seeds)


def _seeds_needed(
    delta: np.ndarray, variances: np.ndarray, degrees: np.ndarray, seeds: np.ndarray, level: float
) -> np.ndarray:
    """For each comparison, the fewest seeds beyond its own at which `delta` is detectable."""
    more = np.arange(2, MOST_SEEDS + 1)[:, None]
    reach = _detectable(variances, degrees * (more - 1) / (seeds - 1), more, level)
    return np.where((more > seeds) & (reach <= np.abs(delta)), more, np.inf).min(0)


def _trainings(settings: np.ndarray, names: pd.Series | None) -> np.ndarray:
    """A number for each setting, equal for those that shared a training on any seed."""
    numbers = np.arange(settings.max() + 1)
    first: dict[Any, int] = {}
    for setting, name in zip(settings, names, strict=True) if names is not None else ():
        if not pd.isna(name) and (other := first.setdefault(name, setting)) != setting:
            numbers[numbers == numbers[setting]] = numbers[other]
    return numbers


def _by_seed(frame: pd.DataFrame, by: str, value: str, reference: Any) -> tuple[list[Any], np.ndarray, np.ndarray]:
    """The settings with the reference first, their values as (settings, seeds), and their trainings."""
    for name in (by, value, "seed"):
        if name not in frame:
            raise unknown("column", name, map(str, frame.columns))
    if not pd.api.types.is_numeric_dtype(frame[value]):
        raise InputError(f"The column {value!r} must hold numbers.")
    frame = frame[np.isfinite(frame[value].to_numpy(float, na_value=np.nan))]
    settings, distinct = pd.factorize(frame[by], use_na_sentinel=False)
    names = list(distinct)
    if not names:
        raise InputError(f"No row has a value of {value!r} to compare.")
    if reference is not None and reference not in names:
        raise InputError(f"No row with {by}={reference!r} has a {value}. Choose from: {', '.join(map(repr, names))}.")
    seeds, found = pd.factorize(frame["seed"], use_na_sentinel=False)[0], frame[value].to_numpy(float)
    values = np.full((len(names), seeds.max() + 1), np.nan)
    values[settings, seeds] = found
    if len(clashes := np.flatnonzero(values[settings, seeds] != found)):
        raise InputError(
            f"{by}={names[settings[clashes[0]]]} has several values on seed {frame['seed'].iloc[clashes[0]]}. "
            "Keep one row for each setting and seed, or average them first."
        )
    first = 0 if reference is None else names.index(reference)
    order = [first, *(place for place in range(len(names)) if place != first)]
    return [names[place] for place in order], values[order], _trainings(settings, frame.get("training"))[order]


def count_comparisons(settings: int, is_picked: bool) -> int:
    """Any pair could have been shown, if the results picked the reference."""
    return math.comb(settings, 2) if is_picked else max(settings - 1, 0)


def compare(
    frame: pd.DataFrame,
    by: str = "setting",
    value: str = "test_last",
    reference: Any = None,
    *,
    picked: bool = False,
    comparisons: int | None = None,
    alpha: float = 0.05,
    lower_is_better: bool = False,
) -> pd.DataFrame:
    """Compare each setting with a reference, over the seeds that both have.

    These are t tests with the variance pooled over the settings, and Bonferroni's correction. A setting that is
    plainly noisier than the rest is judged by its own variance.

    Args:
        frame: One row for each setting and `seed`, all on one data set and stream. Rows without a value are left out.
            A column `training`, as `results.parquet` has, tells which settings share a training and its noise.
        by: The column that names the settings.
        value: The column to compare.
        reference: A value of `by`. The default is the first.
        picked: Whether the reference was picked by looking at these runs, even at their validation accuracy.
        comparisons: How many comparisons share `alpha`, if not just this frame's.
        alpha: The chance of any false verdict among the comparisons.
        lower_is_better: For a cost or an error.

    Returns:
        A row for each setting but the reference, with these columns.
        `by`, and `n`: the setting, and the number of seeds that it shares with the reference.
        `delta`, `low`, `high`: the mean difference, and an interval. All the intervals hold together at 1 − alpha.
        `p`: corrected for the number of comparisons.
        `verdict`: "better", "worse", "within noise", or with one seed "too few seeds to tell".
        `detectable`: the true difference that would get a verdict four times in five.
        `seeds_needed`: if within noise, the seeds that would make `delta` detectable; infinite if over 100.

    Raises:
        InputError: If a column or the reference is missing, or a setting has two values on one seed.
    """
    if not 0 < alpha < 1 or (comparisons is not None and comparisons < 1):
        raise InputError(f"alpha={alpha} must lie between 0 and 1, and comparisons={comparisons} must be at least 1.")
    names, values, trainings = _by_seed(frame, by, value, reference)
    comparisons = comparisons or max(count_comparisons(len(names), picked), 1)
    level, differences = alpha / comparisons, values[1:] - values[0]
    variances, degrees = (each[1:] for each in _noise(values, trainings))
    seeds = (~np.isnan(differences)).sum(1)
    with np.errstate(divide="ignore", invalid="ignore"):
        delta, error = np.nansum(differences, 1) / seeds, np.sqrt(variances / seeds)
        detectable = _detectable(variances, degrees, seeds, level)
    margin = _critical(degrees, level) * error
    p = np.minimum(2 * comparisons * special.stdtr(degrees, -np.abs(delta) / error), 1)
    verdicts = np.select(
        [seeds < 2, p >= alpha, (delta > 0) != lower_is_better], [TOO_FEW, WITHIN_NOISE, BETTER], WORSE
    )
    needed, is_open = np.full(len(delta), np.nan), verdicts == WITHIN_NOISE
    needed[is_open] = _seeds_needed(delta[is_open], variances[is_open], degrees[is_open], seeds[is_open], level)
    columns = {by: names[1:], "delta": delta, "low": delta - margin, "high": delta + margin, "p": p}
    return pd.DataFrame(columns | {"verdict": verdicts, "n": seeds, "detectable": detectable, "seeds_needed": needed})
