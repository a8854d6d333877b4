"""The commands that write tables and figures."""

from collections.abc import Callable
from typing import Any

from grlora.cli.display import shortened, show_summary
from grlora.errors import InputError
from grlora.store.folder import Folder
from grlora.study.files import ReportOptions, mlflow_run_id, read_study, replace_report, write_report


def _is_in_place(sources: list[str], output: str | None) -> bool:
    return output is None and len(sources) == 1 and not mlflow_run_id(sources[0])


def _show(summary: Any, folder: Folder) -> None:
    show_summary(summary)
    print(f"\nWritten to {shortened(folder)}")


def show_analysis(write: Callable[..., Any], sources: list[str], output: str | None) -> None:
    """`write` takes the studies and the output folder."""
    folder = Folder.at(sources[0] if _is_in_place(sources, output) else output or "report")
    _show(write([read_study(source) for source in sources], folder), folder)


def show_report(sources: list[str], output: str | None, reference: list[str], row: int | None, images: bool) -> None:
    if images and any(map(mlflow_run_id, sources)):
        raise InputError("--images reads the data through a study's folder. Give that, and not its MLflow run.")
    options = ReportOptions(tuple(reference), row, tuple(map(Folder.at, sources)) if images else ())
    if _is_in_place(sources, output):
        _show(replace_report(Folder.at(sources[0]), options), Folder.at(sources[0]))
    else:
        show_analysis(lambda studies, folder: write_report(studies, folder, options), sources, output)
