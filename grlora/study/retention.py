"""Keep the winner's model, and bound a study's disk use. Checkpoints go; results never do."""

import re
from dataclasses import replace

from grlora.loop.export import export_model, is_whole
from grlora.runtime.versions import VERSION
from grlora.saved.files import holds_model_of
from grlora.store.folder import Folder
from grlora.study.record import Record
from grlora.study.rows import ENDED, Row, grouped
from grlora.study.selection import best_setting, ranked_settings


def winner(rows: list[Row]) -> Row | None:
    """The run whose model the study keeps: the best setting's first confirmation, or its best seed."""
    if not (best := best_setting(rows)):
        return None
    own = (row for row in rows if (row.variant, row.point) == (best[0].variant, best[0].point))
    confirmed = (row for row in own if row.role == "best" and row.status == "finished")
    return next(confirmed, max(best, key=lambda row: row.val_last or 0))


def _is_exportable(record: Record, row: Row) -> bool:
    return bool(row.result and is_whole(record.folder / "trials" / row.training, row.config, row.result["tasks"]))


def requeue_winner(record: Record, requeued: set[int]) -> bool:
    """Queue the winner again, once, if its files are damaged or its model cannot be had. Returns whether it did."""
    row = winner(record.rows)
    if not row or not row.result or row.number in requeued or _is_exportable(record, row):
        return False
    # Users delete `trials/` to save space. Only a training of this version can be mended where it lies.
    is_damaged = row.version == VERSION and (record.folder / "trials").has(f"{row.training}/checkpoints")
    if not is_damaged and holds_model_of(record.folder / "model", row.result):
        return False
    requeued.add(row.number)
    record.rows[record.rows.index(row)] = replace(row, status="pending", version=VERSION)
    return True


def export_winner(record: Record) -> None:
    if (row := winner(record.rows)) and row.result and _is_exportable(record, row):
        training = record.folder / "trials" / row.training
        export_model(training, row.config, row.result, row.inputs["weights"], record.folder / "model")


def _discard(training: Folder) -> None:
    """Delete a training's own files, and each of its folders that they leave empty."""
    for part in (training / "checkpoints", training / "features", training / "heads", training):
        for name in part.names():
            if re.fullmatch(r"(task-\d{3,}|[0-9a-f]{12})\.(json|safetensors|parquet)", name):
                part.remove(name)
        if not part.names():
            part.delete()


def discard_unneeded(record: Record) -> None:
    """Drop pruned trainings, and then the worst settings' until the rest fit in `keep_gb`."""
    trials = record.folder / "trials"
    present = set(trials.names())
    place = {seeds[0].setting: index for index, seeds in enumerate(ranked_settings(record.rows))}
    place |= {row.setting: 0 for row in best_setting(record.rows)}
    finished = []
    for rows in grouped((row for row in record.rows if row.training in present), "training"):
        if all(row.status == "pruned" for row in rows):
            _discard(trials / rows[0].training)
        elif all(row.status in ENDED for row in rows) and (done := [row for row in rows if row.status == "finished"]):
            finished.append(
                (min(0 if row.role == "best" else place.get(row.setting, len(place)) for row in done), done[0])
            )
    kept = 0
    for rank, row in sorted(finished, key=lambda each: each[0]):
        kept += (trials / row.training).size()
        if rank and kept > record.definition.keep_gb * 1e9:
            _discard(trials / row.training)
