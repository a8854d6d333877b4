"""Bound a study's disk use. Checkpoints go; results never do."""

from grlora.study.record import Record
from grlora.study.rows import ENDED, Row, grouped
from grlora.study.selection import ranked_settings


def winner(rows: list[Row]) -> Row | None:
    """The run whose model the study keeps: the best setting's first confirmation, or its best seed."""
    if not (ranked := ranked_settings(rows)):
        return None
    best = ranked[0]
    confirmed = (
        row for row in rows if row.role == "best" and row.variant == best[0].variant and row.status == "finished"
    )
    return next(confirmed, max(best, key=lambda row: row.val_last or 0))


def discard_unneeded(record: Record) -> None:
    """Drop pruned trainings, and then the worst settings' until the rest fit in `keep_gb`."""
    trials = record.folder / "trials"
    present = set(trials.names())
    place = {seeds[0].setting: index for index, seeds in enumerate(ranked_settings(record.rows))}
    finished = []
    for rows in grouped((row for row in record.rows if row.training in present), "training"):
        if all(row.status == "pruned" for row in rows):
            (trials / rows[0].training).delete()
        elif all(row.status in ENDED for row in rows) and (done := [row for row in rows if row.status == "finished"]):
            finished.append(
                (min(0 if row.role == "best" else place.get(row.setting, len(place)) for row in done), done[0])
            )
    kept = 0
    for rank, row in sorted(finished, key=lambda each: each[0]):
        kept += (trials / row.training).size()
        if rank and kept > record.definition.keep_gb * 1e9:
            (trials / row.training).delete()
