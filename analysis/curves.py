"""Figures over the tasks: accuracy, module selection, the accuracy matrix, and each layer's relaxed share."""

import pandas as pd
from matplotlib.ticker import MaxNLocator

from grlora.cli import run_analysis
from grlora_analysis.data import Study, column, finished
from grlora_analysis.output import Chart, Section, chart, panels, writer
from grlora_analysis.results import best_by_validation

MOST_LINES = 8


def _points(study: Study, runs: pd.DataFrame, name: str) -> pd.DataFrame:
    return study.curves[(study.curves["name"] == name) & study.curves["row"].isin(finished(runs)["row"])]


def _lines(name: str, title: str, across: str, values: dict[str, dict[str, pd.DataFrame]]) -> list[Chart]:
    """For each y label, each setting's mean over seeds, in a band of one standard deviation."""
    values = {
        label: lines for label, lines in values.items() if any(points["value"].any() for points in lines.values())
    }
    if not values:
        return []
    figure, plots = panels(len(values), width=4.6, height=3.6)
    handles = {}
    for (y_label, lines), plot in zip(values.items(), plots, strict=True):
        for index, (label, points) in enumerate(lines.items()):
            if len(points):
                by_seed = points.groupby([across, "row"])["value"].mean().groupby(level=across)
                mean, std = by_seed.mean(), by_seed.std()
                (handles[label],) = plot.plot(mean, "o-", markersize=3, color=f"C{index}")
                plot.fill_between(mean.index, mean - std, mean + std, color=f"C{index}", alpha=0.15, linewidth=0)
        plot.set(xlabel="Tasks learnt" if across == "task" else "Layer", ylabel=y_label)
        plot.xaxis.set_major_locator(MaxNLocator(integer=True))
    columns = max(1, 60 * len(plots) // (8 + max(map(len, handles))))
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=min(columns, len(handles)))
    return [chart(name, title, figure)]


def _relaxed_share(study: Study, runs: pd.DataFrame) -> pd.DataFrame:
    relaxed, frozen = (
        _points(study, runs, name).set_index(["row", "task", "index"])["value"] for name in ("relaxed", "frozen")
    )
    return (100 * relaxed / frozen[frozen > 0]).dropna().rename("value").reset_index()


def _matrix(study: Study, runs: pd.DataFrame) -> Chart:
    cells = _points(study, runs, "task_accuracy").pivot_table("value", "task", "index")
    tasks = range(1, cells.shape[1] + 1)
    figure, (plot,) = panels(width=4.6, height=3.6)
    image = plot.pcolormesh(tasks, tasks, cells.reindex(tasks), cmap="viridis")
    if len(tasks) <= 10:
        for (after, task), value in cells.stack().dropna().items():
            plot.text(
                task,
                after,
                f"{value:.0f}",
                ha="center",
                va="center",
                fontsize=7,
                color="black" if image.norm(value) > 0.55 else "white",
            )
    plot.invert_yaxis()
    plot.set(xlabel="Task tested", ylabel="Tasks learnt")
    plot.locator_params(integer=True)
    figure.colorbar(image, label="Test accuracy (%)")
    return chart("accuracy-matrix", f"Accuracy matrix of {runs['label'].iloc[0]}, mean over seeds", figure)


def curves(study: Study) -> Section:
    settings = [runs for runs in study.settings() if len(finished(runs))]
    if not settings:
        return Section("Over the tasks")
    shown, which = settings, ""
    if len(settings) > MOST_LINES and not study.is_adaptive:
        shown = sorted(settings, key=lambda runs: -column(runs, "val_last").mean())[:MOST_LINES]
        which = f", for the {MOST_LINES} best settings by validation"
    elif len(settings) > MOST_LINES:
        shown, which = [runs for runs in settings if runs["role"].iloc[0] == "best"], ", for each search's best"
    named = {runs["label"].iloc[0]: runs for runs in shown}

    def each(name: str) -> dict[str, pd.DataFrame]:
        return {label: _points(study, runs, name) for label, runs in named.items()}

    by_task = {
        "Test accuracy (%)": each("test_accuracy"),
        "Module-selection accuracy (%)": each("test_module_accuracy"),
    }
    by_layer = {
        "Relaxed share of the frozen space (%)": {label: _relaxed_share(study, runs) for label, runs in named.items()},
        "Recycled share of the update (%)": {
            label: points[points["task"] > 1].eval("value = 100 * value") for label, points in each("recycled").items()
        },
    }
    charts = _lines("curves", f"Accuracy over the tasks (mean ± std over seeds){which}", "task", by_task)
    charts += _lines("layers", f"Each layer, as a mean over the tasks after the first{which}", "index", by_layer)
    best = None if study.is_adaptive else best_by_validation(settings)  # A search lists its best first.
    return Section("Over the tasks", charts=[*charts, _matrix(study, settings[0] if best is None else best)])


if __name__ == "__main__":
    run_analysis(writer(curves), __doc__)
