"""Everything that chooses among trials. It sees validation accuracy and nothing else."""

import math
import statistics
from collections.abc import Iterable, Sequence

from grlora.config.stream import stream_values
from grlora.study.rows import Row, grouped

FEWEST_PEERS = 2


def score(seeds: Sequence[Row]) -> float:
    """A setting's mean last validation accuracy, rounded so that a tie is a tie."""
    return round(statistics.fmean(row.val_last or 0.0 for row in seeds), 9)


def ranked_settings(rows: Iterable[Row]) -> list[list[Row]]:
    """The finished runs of each setting, best first. Settings that finished on more seeds come first."""
    finished = [row for row in rows if row.status == "finished" and row.stage != "confirmation"]
    distinct = [same[0] for same in grouped(finished, "variant", "run")]
    return sorted(
        grouped(distinct, "variant", "setting"), key=lambda seeds: (-len(seeds), -score(seeds), seeds[0].number)
    )


def best_setting(rows: Sequence[Row]) -> list[Row]:
    """The finished runs of the best setting on the study's first stream. Across streams, the easiest would win."""
    ranked = ranked_settings(rows)
    first = min((seeds[0] for seeds in ranked), key=lambda row: row.number, default=None)
    return next(
        (each for each in ranked if first and stream_values(each[0].settings) == stream_values(first.settings)), []
    )


def rungs(tasks: int, every: int) -> set[int]:
    """The tasks after which a trial may be pruned: a quarter and half of the way, but never the first."""
    wanted = (max(2, math.ceil(tasks * share)) for share in (0.25, 0.5))
    return {rung for each in wanted if (rung := math.ceil(each / every) * every) < tasks}


def best_after(training: Iterable[Row], task: int) -> float | None:
    curves = [row.result["validation"]["curves"]["accuracy"] for row in training if row.result]
    return max(
        (curve[task - 1] for curve in curves if len(curve) >= task and curve[task - 1] is not None), default=None
    )


def expected_scores(trials: Sequence[Sequence[Row]]) -> list[float]:
    """Each trial's last validation accuracy. A pruned one is expected to lose what finished ones did from there."""
    bests = [max(grouped(trial, "setting"), key=score) for trial in trials]
    finished = [row for seeds in bests for row in seeds if row.status == "finished"]

    def expected(row: Row) -> float:
        if row.status == "failed" or row.result is None:
            return 0.0
        task = row.result["tasks_done"]
        losses = [(best_after([other], task) or 0.0) - score([other]) for other in finished]
        return score([row]) - (statistics.median(losses) if losses else 0.0)

    return [statistics.fmean(map(expected, seeds)) for seeds in bests]


def _stream(row: Row) -> tuple[object, ...]:
    return row.variant, row.seed, row.config.data


def peers(first: Row, rows: Iterable[Row]) -> list[Row]:
    """The rows that a pruner may compare `first` with."""
    return [row for row in rows if row.stage == first.stage and _stream(row) == _stream(first)]


def should_prune(training: Sequence[Row], rows: Iterable[Row], task: int, tasks: int) -> bool:
    """Asynchronous successive halving: at a rung, go on only in the better half of all that have reached it.

    A training counts by its best head setting, against those on the same seed and stream.
    The decision needs only the rows, so a resumed study keeps its rungs.
    """
    first = training[0]
    if first.stage == "confirmation" or task not in rungs(tasks, first.config.eval.every):
        return False
    bests = {group[0].training: best_after(group, task) for group in grouped(peers(first, rows), "training")}
    own = bests.pop(first.training)
    others = [best for best in bests.values() if best is not None]
    return own is not None and len(others) >= FEWEST_PEERS and own < statistics.median([*others, own])
