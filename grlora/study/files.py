"""The files of a study that analysis reads, from its folder or from MLflow. This needs no torch."""

import hashlib
import io
import re
import tempfile
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import pyarrow as pa

from grlora.errors import InputError
from grlora.store.folder import Folder

FORMAT = 3  # Format 2 has no `retune` and no predictions. Format 1 also has other defaults, and no backup.
UNRECORDED = "0.3 or earlier"  # The version that began a study which does not name one.
STUDY, RESULTS, CURVES = "study.json", "results.parquet", "curves.parquet"
PREDICTIONS = "predictions.parquet"
LOGS, PLUGINS, PROGRESS = "logs", "plugins", "progress.json"
WRITTEN = ".written.json"  # The digest of each table and figure that the study wrote last.


class StudyFiles(NamedTuple):
    description: dict[str, Any]
    results: pd.DataFrame
    curves: pd.DataFrame
    predictions: pd.DataFrame | None = None  # Releases up to 0.3 kept none.


class ReportOptions(NamedTuple):
    """What `grlora report` can be asked for."""

    reference: tuple[str, ...] = ()  # KEY=VALUE, a variant's or a setting's name, or "best".
    row: int | None = None  # The row to look inside, in place of the best setting.
    images: tuple[Folder, ...] = ()  # Each study's folder, if the report is to show pictures of its mistakes.


def read_folder(folder: Folder) -> StudyFiles:
    if not folder.has(RESULTS):
        raise InputError(f"{folder} has no {RESULTS}. Give a study's folder, or the id of its MLflow parent run.")
    description, results, curves = (
        folder.read_versioned(STUDY, FORMAT),
        _read_table(folder, RESULTS),
        _read_table(folder, CURVES),
    )
    return StudyFiles(
        description, results, curves, _read_table(folder, PREDICTIONS) if folder.has(PREDICTIONS) else None
    )


def _read_table(folder: Folder, name: str) -> pd.DataFrame:
    try:
        return pd.read_parquet(io.BytesIO(folder.read(name)))
    except (OSError, pa.ArrowException):
        raise InputError(f"{folder}/{name} is missing or damaged. The study's own command writes it again.") from None


def mlflow_run_id(source: str) -> str | None:
    match = re.fullmatch(r"(?:runs:/)?([0-9a-f]{32})/?", source)
    return match[1] if match and not Folder.at(match[1]).has(STUDY) else None


def read_study(source: str) -> StudyFiles:
    if not (run_id := mlflow_run_id(source)):
        return read_folder(Folder.at(source))
    from grlora.tracking import run_artifacts

    with run_artifacts(run_id, [STUDY, RESULTS, CURVES], optional=[PREDICTIONS]) as folder:
        return read_folder(folder)


def write_report(studies: list[StudyFiles], output: Folder, options: ReportOptions | None = None) -> Any:
    """Every table and figure. Returns a summary with the `answer` and the main `tables`."""
    return entry_points(group="grlora.reports")["builtin"].load()(studies, output, options)


def written_files(folder: Folder) -> dict[str, str]:
    try:
        listed = dict(folder.read_json(WRITTEN))
    except (FileNotFoundError, ValueError, TypeError):
        return {}
    return {name: digest for name, digest in listed.items() if re.fullmatch(r"(tables|figures)/[^/]+", name)}


def published_files(folder: Folder) -> list[str]:
    """What goes to MLflow. The user's own files in the folder do not."""
    return [STUDY, RESULTS, CURVES, PREDICTIONS, "best.yaml", "report.html", *written_files(folder)]


def replace_report(folder: Folder, options: ReportOptions | None = None) -> Any:
    """`write_report` for the study in `folder`. Outdated tables and figures go, unless they were edited."""
    with tempfile.TemporaryDirectory(prefix="grlora-") as staging:
        summary = write_report([read_folder(folder)], Folder.at(staging), options)
        Folder.at(staging).copy_to(folder)
        files = {file.relative_to(staging).as_posix(): file for file in Path(staging).glob("*/*")}
        written = {name: hashlib.sha256(file.read_bytes()).hexdigest() for name, file in files.items()}
    for name, digest in written_files(folder).items():
        if name not in written and folder.has(name) and hashlib.sha256(folder.read(name)).hexdigest() == digest:
            folder.remove(name)
    folder.write_json(WRITTEN, written)
    return summary
