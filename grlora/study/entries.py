"""What MLflow shows of a study and of its rows."""

from dataclasses import replace

from grlora.study.files import LOGS, published_files
from grlora.study.record import Record
from grlora.study.rows import Row
from grlora.tracking import Entry
from grlora.tracking.entries import run_entry


def row_entry(record: Record, row: Row, status: str) -> Entry:
    tags = {"row": row.number, "stage": row.stage, "variant": row.variant, "role": row.role, "error": row.error}
    log = (record.folder / LOGS, [row.log]) if row.log and status != "running" else None
    return replace(run_entry(row.label, status, row.settings, row.result, tags), identity=row.run, files=log)


def study_entry(record: Record, status: str, answer: str = "") -> Entry:
    definition = record.definition
    tags = {"folder": str(record.folder), "preset": definition.preset, "search": definition.search}
    tags["mlflow.note.content"] = "\n\n".join(filter(None, (definition.question, answer)))
    name, model = f"{definition.name} on {definition.preset}", record.folder / "model" if answer else None
    return Entry(name, status, tags=tags, files=(record.folder, published_files(record.folder)), model=model)
