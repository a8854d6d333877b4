"""What MLflow shows of a study and of its rows."""

from dataclasses import replace

from grlora.plan import LOCATING
from grlora.study.definition import WORKERS
from grlora.study.files import LOGS, published_files
from grlora.study.record import Record
from grlora.study.rows import Row
from grlora.tracking import Entry
from grlora.tracking.entries import run_entry
from grlora.tracking.views import NOTE, description


def row_entry(record: Record, row: Row, status: str) -> Entry:
    tags = {"row": row.number, "stage": row.stage, "variant": row.variant, "role": row.role, "error": row.error}
    log = (record.folder / LOGS, [row.log]) if row.log and status != "running" else None
    return replace(run_entry(row.label, status, row.settings, row.result, tags), identity=row.run, files=log)


def _columns(record: Record) -> list[tuple[str, str]]:
    """The varied keys and the accuracies. A key that is no param, such as a path, is a tag."""
    keys = [("tags" if key in (*LOCATING, WORKERS) else "params", key) for key in record.keys]
    keys = [column for column in keys if column[1] not in ("data.source", "data.path")]  # Dataset shows these.
    roles = [("tags", "role")] if any(row.role for row in record.rows) else []
    accuracies = [("metrics", "val_last"), ("metrics", "test_last")]
    first = [*accuracies, *keys[:3], ("attributes", "Dataset")]  # These fit on a laptop's screen.
    return [*first, *keys[3:], ("params", "seed"), *roles, ("metrics", "test_average")]


def study_entry(record: Record, status: str, answer: str = "") -> Entry:
    definition = record.definition
    tags = {"folder": str(record.folder), "preset": definition.preset, "search": definition.search}
    tags[NOTE] = description(definition.question, *answer.splitlines())
    name, model = f"{definition.name} on {definition.preset}", record.folder / "model" if answer else None
    # Until the study has written its report again, the one in the folder may hold pictures from `report --images`.
    files = [file for file in published_files(record.folder) if answer or file != "report.html"]
    return Entry(
        name, status, tags=tags, files=(record.folder, files), model=model, columns=_columns(record), conclusion=answer
    )
