"""Figures over the tasks: accuracy, module selection, the accuracy matrix, and each layer's relaxed share."""

from collections.abc import Callable

import pandas as pd
from matplotlib.ticker import MaxNLocator

from grlora.cli import run_analysis
from grlora_analysis.data import Setting, Study, grouped
from grlora_analysis.output import (
    MOST_PANELS,
    Chart,
    Section,
    chart,
    heat_maps,
    legend_below,
    line_style,
    panels,
    share_scale,
    title_panel,
    writer,
)
from grlora_analysis.words import quoted

MOST_LINES = 12
BEST_LINES = 8  # Where there are more than that.

Measure = Callable[[pd.DataFrame], pd.DataFrame]  # From a setting's part of curves.parquet to the points to draw.


def _named(name: str) -> Measure:
    return lambda points: points[points["name"] == name]


def _relaxed_share(points: pd.DataFrame) -> pd.DataFrame:
    relaxed, frozen = (
        _named(name)(points).set_index(["row", "task", "index"])["value"] for name in ("relaxed", "frozen")
    )
    return (100 * relaxed / frozen[frozen > 0]).dropna().rename("value").reset_index()


def _recycled_share(points: pd.DataFrame) -> pd.DataFrame:
    later = _named("recycled")(points[points["task"] > 1])
    return later.assign(value=100 * later["value"])


BY_TASK = {
    "Test accuracy (%)": _named("test_accuracy"),
    "Module-selection accuracy (%)": _named("test_module_accuracy"),
}
BY_LAYER: dict[str, Measure] = {
    "Relaxed share of the frozen space (%)": _relaxed_share,
    "Recycled share of the update (%)": _recycled_share,
}


def _points(study: Study, setting: Setting) -> pd.DataFrame:
    return study.curves[study.curves["row"].isin([run["row"] for run in setting.done])]


def _lines(
    study: Study, shown: dict[Setting, pd.DataFrame], name: str, title: str, across: str, measures: dict[str, Measure]
) -> list[Chart]:
    """A panel for each measure and stream: each setting's mean over seeds, in a band of one standard deviation."""
    values = {
        y_label: {each: measure(points) for each, points in shown.items()} for y_label, measure in measures.items()
    }
    values = {y_label: lines for y_label, lines in values.items() if any(p["value"].any() for p in lines.values())}
    if not values:
        return []
    streams = grouped(shown, lambda setting: setting["stream"])
    labels, handles = list(dict.fromkeys(setting["label"] for setting in shown)), {}
    size = (4.6, 3.3) if len(streams) < 3 else (3.2, 2.7)
    figure, plots = panels(len(values) * len(streams), 2 if len(streams) == 1 else min(len(streams), 4), *size)
    for place, (y_label, lines) in enumerate(values.items()):
        own = plots[place * len(streams) : (place + 1) * len(streams)]
        for (stream, settings), plot in zip(streams.items(), own, strict=True):
            for setting in (setting for setting in settings if len(lines[setting])):
                by_seed = lines[setting].groupby([across, "row"])["value"].mean().groupby(level=across)
                mean, std, style = by_seed.mean(), by_seed.std(), line_style(labels.index(setting["label"]))
                (handles[setting["label"]],) = plot.plot(mean, **style | {"markersize": 4 if len(mean) <= 20 else 2})
                band = (mean - std).clip(0, 100), (mean + std).clip(0, 100)
                plot.fill_between(mean.index, *band, color=style["color"], alpha=0.12, linewidth=0)
            plot.set(xlabel="Tasks learnt" if across == "task" else "Layer", ylabel=y_label)
            plot.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
            title_panel(plot, study.data_cell(stream))
        share_scale(own)
    legend_below(figure, handles)
    return [chart(name, title, figure)]


def _matrices(study: Study, by_stream: list[list[Setting]]) -> list[Chart]:
    grids = []
    for setting in (study.best(settings) or settings[0] for settings in by_stream):
        cells = _named("task_accuracy")(_points(study, setting)).pivot_table("value", "task", "index")
        if cells.size:
            title = ": ".join(filter(None, (study.data_cell(setting["stream"]), quoted(setting["label"]))))
            grids.append((title, cells.reindex(range(1, cells.shape[1] + 1))))
    if not grids:
        return []
    figure, _ = heat_maps(grids, "Task tested", "Tasks learnt", "Test accuracy (%)", digits=0)
    return [chart("accuracy-matrix", "Accuracy matrix of the best by validation, mean over seeds", figure)]


def _drawn(study: Study, by_stream: list[list[Setting]]) -> tuple[list[Setting], str]:
    """As many settings as a reader can tell apart, the same in each panel, and the words that say which."""
    settings = [setting for own in by_stream for setting in own]
    if len({setting["label"] for setting in settings}) <= MOST_LINES:
        return settings, ""
    if study.is_adaptive:
        return [setting for setting in settings if setting["role"] == "best"], ", for each search's best"
    places: dict[str, int] = {}
    for own in map(list, by_stream):
        for place in range(BEST_LINES):
            if best := study.best(own):
                own.remove(best)
                places[best["label"]] = min(place, places.get(best["label"], place))
    labels = sorted(places, key=places.__getitem__)[:BEST_LINES]
    return [
        setting for setting in settings if setting["label"] in labels
    ], f", for the {len(labels)} best by validation"


def curves(study: Study) -> Section:
    by_stream = list(study.done_by_stream.values())[:MOST_PANELS]
    settings, which = _drawn(study, by_stream)
    shown = {setting: _points(study, setting) for setting in settings}
    charts = _lines(study, shown, "curves", f"Accuracy over the tasks (mean ± std over seeds){which}", "task", BY_TASK)
    charts += _lines(
        study, shown, "layers", f"Each layer, as a mean over the tasks after the first{which}", "index", BY_LAYER
    )
    return Section("Over the tasks", charts=charts + _matrices(study, by_stream))


if __name__ == "__main__":
    run_analysis(writer(curves), __doc__)
