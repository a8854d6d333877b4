"""What MLflow shows of a run and of a study."""

from dataclasses import replace
from typing import Any

from grlora.loop.result import curve_points, flat_metrics
from grlora.settings import LOCATING
from grlora.study.files import published_files
from grlora.study.record import Record
from grlora.study.rows import Row
from grlora.tracking import Entry


def _metric_name(name: str, index: int) -> str:
    """MLflow's charts are grouped by what comes before a slash, and the groups are sorted."""
    if name == "task_accuracy":
        return f"test accuracy by task/{index:02d}"
    if name.endswith("_accuracy"):
        return f"accuracy/{name.removesuffix('_accuracy')}"
    return f"{name} by layer/{index:02d}" if index else name


def run_entry(
    name: str, status: str, settings: dict[str, Any], result: dict[str, Any] | None, tags: dict[str, Any]
) -> Entry:
    tags = {key: value for key, value in tags.items() if value}
    # A path may change between a start and a resume, and a param may not.
    params = {key: value for key, value in settings.items() if key not in LOCATING}
    tags |= {key: settings[key] for key in settings.keys() - params.keys() if settings[key]}
    if result is None:
        return Entry(name, status, params, tags)
    environment = result["environment"]
    tags |= {f"version.{package}": version for package, version in environment["versions"].items()}
    tags |= {"class_order": result["class_order"], "device": environment["device"], "workers": environment["workers"]}
    tags |= {"mlflow.source.git.commit": environment["git_commit"]} if environment["git_commit"] else {}
    steps = [(_metric_name(curve, index), task, value) for task, curve, index, value in curve_points(result)]
    metrics = flat_metrics(result) if status == "finished" else {}
    return Entry(name, status, params, tags, steps, metrics, {} if status == "running" else {"result.json": result})


def row_entry(row: Row, status: str) -> Entry:
    tags = {"row": row.number, "stage": row.stage, "variant": row.variant, "role": row.role, "error": row.error}
    return replace(run_entry(row.label, status, row.settings, row.result, tags), identity=row.run)


def study_entry(record: Record, status: str, answer: str = "") -> Entry:
    definition = record.definition
    tags = {"folder": str(record.folder), "preset": definition.preset, "search": definition.search}
    tags["mlflow.note.content"] = "\n\n".join(filter(None, (definition.question, answer)))
    name, model = f"{definition.name} on {definition.preset}", record.folder / "model" if answer else None
    return Entry(name, status, tags=tags, files=(record.folder, published_files(record.folder)), model=model)
