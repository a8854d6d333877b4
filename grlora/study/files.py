"""The files of a study that analysis reads, from its folder or from MLflow. This needs no torch."""

import io
import re
from importlib.metadata import entry_points
from typing import Any, NamedTuple

import pandas as pd

from grlora.errors import InputError
from grlora.storage import Folder

FORMAT = 1
STUDY, RESULTS, CURVES = "study.json", "results.parquet", "curves.parquet"
PUBLISHED = [STUDY, RESULTS, CURVES, "best.yaml", "report.html", "tables", "figures"]


class StudyFiles(NamedTuple):
    description: dict[str, Any]
    results: pd.DataFrame
    curves: pd.DataFrame


def read_folder(folder: Folder) -> StudyFiles:
    if not folder.has(RESULTS):
        raise InputError(f"{folder} has no {RESULTS}. Give a study's folder, or the id of its MLflow parent run.")
    tables = (pd.read_parquet(io.BytesIO(folder.read(name))) for name in (RESULTS, CURVES))
    return StudyFiles(folder.read_versioned(STUDY, FORMAT), *tables)


def mlflow_run_id(source: str) -> str | None:
    match = re.fullmatch(r"(?:runs:/)?([0-9a-f]{32})/?", source)
    return match[1] if match and not Folder.at(match[1]).has(STUDY) else None


def read_study(source: str) -> StudyFiles:
    if not (run_id := mlflow_run_id(source)):
        return read_folder(Folder.at(source))
    from grlora.tracking import run_artifacts

    with run_artifacts(run_id, [STUDY, RESULTS, CURVES]) as folder:
        return read_folder(folder)


def write_report(studies: list[StudyFiles], output: Folder) -> Any:
    """Every table and figure. Returns a summary with the `answer` and the main `tables`."""
    return entry_points(group="grlora.reports")["builtin"].load()(studies, output)
