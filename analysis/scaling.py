"""Error, time and memory against images, tasks, backbone size and workers, with power laws fitted to them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullLocator

from grlora.cli import run_analysis
from grlora.config.stream import STREAM_KEYS
from grlora_analysis.data import Run, Study, finished, grouped, measured, settings_of
from grlora_analysis.efficiency import cost, run_cost
from grlora_analysis.fits import PowerLaw, fit_power_law, held_out
from grlora_analysis.output import (
    MOST_PANELS,
    Chart,
    Section,
    chart,
    legend_below,
    line_style,
    panels,
    title_panel,
    writer,
)
from grlora_analysis.stats import spread
from grlora_analysis.streams import Stream, stream_names
from grlora_analysis.table import Table
from grlora_analysis.words import joined

MOST_LINES = 12
MOST_SENTENCES = 6
# For each key that is a size: what it is in a sentence, and on an axis.
SIZES = {
    "data.train_per_class": ("the images", "Training images in each class"),
    "data.tasks": ("the tasks", "Tasks"),
    "data.classes": ("the classes", "Classes"),
    "model.name": ("the backbone's MACs", "Backbone GMACs"),
    "model.image_size": ("the image's side", "Image side (pixels)"),
    "workers": ("the workers", "Workers"),
}
ERROR, TRAINING = "Test error (%)", "Training (s)"
MEASURES: dict[str, Callable[[Run], float]] = {
    ERROR: lambda run: 100 - run["test_last"],
    TRAINING: lambda run: run_cost(run, TRAINING),
    "Evaluation (s)": lambda run: run["seconds_evaluate"],
    "Peak memory (MB)": lambda run: run_cost(run, "Peak memory (MB)"),
}


@dataclass(eq=False)
class Series:
    """Runs that differ in one size and in nothing else."""

    key: str
    title: str  # The key, with the variant if others vary it too.
    place: str  # Its stream apart from the key, and below its setting. Each is empty if the key has no other.
    label: str
    levels: dict[str, list[Run]]

    def size(self, run: Run) -> float:
        """NaN for a size that is no number, such as all the images."""
        size = run_cost(run, "Backbone GMACs") if self.key == "model.name" else run[self.key]
        return float(size or math.nan)

    def points(self, measure: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Sizes, seeds and figures."""
        runs = [run for runs in self.levels.values() for run in runs if not math.isnan(self.size(run))]
        sizes, seeds, figures = (
            np.array([(self.size(r), r["seed"], MEASURES[measure](r)) for r in runs]).reshape(-1, 3).T
        )
        return sizes, seeds, figures

    @cached_property
    def laws(self) -> dict[str, PowerLaw]:
        """Workers have their speed-up instead."""
        laws = {measure: fit_power_law(*self.points(measure)) for measure in MEASURES if self.key != "workers"}
        return {measure: law for measure, law in laws.items() if law}


def _series(study: Study) -> Iterator[Series]:
    for key in SIZES if not study.is_adaptive else ():
        runs = [run for run in finished(study.reported) if key in study.varied(run["variant"])]
        left_out, has_variants = (*STREAM_KEYS, key), len({run["variant"] for run in runs}) > 1
        apart: dict[tuple[str, Stream, str], list[Run]] = {}
        for run in runs:
            label = study.label(run, left_out, has_variants)
            apart.setdefault((run["variant"], run["stream"].without(key), label), []).append(run)
        streams, labels = stream_names(stream for _, stream, _ in apart), {label for *_, label in apart}
        for (variant, stream, label), own in apart.items():
            levels = study.by_level(key, (run for setting in settings_of(own) for run in setting.runs))
            if len(levels) > 1:
                place = streams[stream] * (len(streams) > 1)
                yield Series(key, study.axis_title(key, variant), place, label * (len(labels) > 1), levels)


def _speed_ups(series: Series) -> dict[str, tuple[float, float]]:
    """For each number of workers, the speed-up over the fewest, and the efficiency in percent."""
    seconds = {level: measured(runs, "seconds_total").mean for level, runs in series.levels.items()}
    fewest = min(seconds, key=int)
    speed_ups = {level: seconds[fewest] / each for level, each in seconds.items()}
    return {level: (each, 100 * each * int(fewest) / int(level)) for level, each in speed_ups.items()}


def _table(same: list[Series]) -> Table:
    def block(series: Series) -> list[list[Any]]:
        parallel = _speed_ups(series) if series.key == "workers" else {}
        return [
            [
                series.place,
                series.label,
                level,
                cost(runs, "Backbone GMACs").mean if series.key == "model.name" else None,
            ]
            + [measured(runs, "test_last")]
            + [spread(map(MEASURES[name], runs)).mean for name in costs]
            + [*parallel.get(level, (None, None))]
            for level, runs in series.levels.items()
        ]

    key, title, costs = same[0].key, same[0].title, [name for name in MEASURES if name != ERROR]
    header = ["Data", "Setting", key, "Backbone GMACs", "Test last", *costs, "Speed-up", "Efficiency (%)"]
    note = "Speed-up is of training and evaluation together, without start-up. Memory is one worker's."
    note *= key == "workers"
    return Table.of_blocks(f"scaling-{title}", f"Scaling with {title}", header, map(block, same), labels=3, note=note)


def _fits_table(study: Study, every: list[Series]) -> Table:
    def line(series: Series, measure: str, law: PowerLaw) -> list[Any]:
        predicted, found = held_out(*series.points(measure)) or (math.nan, math.nan)
        miss = 100 * (predicted / found - 1)
        return [series.key, series.place, series.label, measure, law.exponent, law.doubling, predicted, found, miss]

    header = [
        "Size",
        "Data",
        "Setting",
        "Figure",
        "Exponent",
        "Factor for a doubling",
        "Predicted",
        "Measured",
        "Miss (%)",
    ]
    note = (
        "Each figure is fitted as a constant for each seed times size to the exponent, with a 95% interval of its own. "
        "With three sizes or more, the law is tested: fitted again without the largest, it predicts that one. "
        "A backbone's size is its MACs. An error of zero cannot be fitted."
    ) + " Runs may have shared the machine, so their times are rough." * (not study.definition["timed"])
    blocks = ([line(series, *each) for each in series.laws.items()] for series in every)
    return Table.of_blocks(
        "scaling-fits", "Power laws", header, blocks, labels=4, note=note, is_folded=len(every) > MOST_SENTENCES
    )


def _draw(plot: Axes, series: Series, measure: str, style: dict[str, Any]) -> Any:
    sizes, _, figures = series.points(measure)
    (handle,) = plot.plot(sizes, figures, linestyle="", alpha=0.8, **style)
    if law := series.laws.get(measure):
        along = np.geomspace(sizes.min(), sizes.max(), 20)
        line, low, high = (np.minimum(each, 100 if measure == ERROR else np.inf) for each in law.at(along))
        plot.plot(along, line, color=style["color"], linewidth=1)
        plot.fill_between(along, low, high, color=style["color"], alpha=0.12, linewidth=0)
    return handle


def _ticks(sizes: np.ndarray) -> list[float]:
    """The sizes, less those whose labels would run into the one before."""
    ticks = [sizes.min()]
    for size in np.unique(sizes):
        if size / ticks[-1] > (sizes.max() / sizes.min()) ** 0.28:
            ticks.append(size)
    return ticks


def _log_scale(plot: Axes, low: float, high: float) -> None:
    """With plain numbers, and enough of them."""
    steps = (1,) if high / low > 300 else (1, 2, 5) if high / low > 5 else (1, 1.5, 2, 3, 5, 7)
    plot.set(yscale="log", ylim=(low, high))
    plot.yaxis.set_major_locator(LogLocator(subs=steps))
    plot.yaxis.set_major_formatter("{x:g}")
    plot.yaxis.set_minor_locator(NullLocator())


def _chart(every: list[Series]) -> Chart:
    """A row of panels for each key and stream, and a column, on one scale, for each measure."""
    rows = list(grouped(every, lambda series: (series.key, series.place)).values())[:MOST_PANELS]
    figure, plots = panels(len(MEASURES) * len(rows), len(MEASURES), 2.7, 2.3)
    labels, handles = list(dict.fromkeys(series.label for series in every))[:MOST_LINES], {}
    for column, measure in enumerate(MEASURES):
        figures = np.concatenate([series.points(measure)[2] for series in every])
        for same, plot in zip(rows, plots[column :: len(MEASURES)], strict=True):
            for series in (series for series in same if series.label in labels):
                handles[series.label] = _draw(plot, series, measure, line_style(labels.index(series.label)))
            sizes = _ticks(np.concatenate([series.points(measure)[0] for series in same]))
            plot.set(xscale="log", xlabel=SIZES[same[0].key][1], ylabel=measure)
            plot.set_xticks(sizes, [f"{size:.0f}" if size >= 100 else f"{size:.3g}" for size in sizes])
            plot.xaxis.set_minor_locator(NullLocator())
            title_panel(plot, same[0].place)
            if (figures > 0).all():
                _log_scale(plot, figures.min() / 1.4, min(1.4 * figures.max(), 100 if measure == ERROR else np.inf))
    if named := {label: handle for label, handle in handles.items() if label}:
        legend_below(figure, named)
    return chart("scaling", "Error, time and memory against size: each run, and each power law's 95% band", figure)


def _trend(series: Series) -> str:
    whose = " on ".join(filter(None, (series.label, series.place)))
    whose += ": " * bool(whose)
    if series.key == "workers":
        speed_ups = _speed_ups(series)
        fewest, most = min(speed_ups, key=int), max(speed_ups, key=int)
        return f"{whose}{most} workers are {speed_ups[most][0]:.2f} times as fast as {fewest}."
    nouns = {ERROR: "the test error", TRAINING: "the training time"}
    factors = [
        f"{noun} by {series.laws[measure].doubling}" for measure, noun in nouns.items() if measure in series.laws
    ]
    return f"{whose}Doubling {SIZES[series.key][0]} multiplies {joined(factors)}." if factors else ""


def scaling(study: Study) -> Section:
    every = list(_series(study))
    by_key = list(grouped(every, lambda series: series.title).values())
    trends = list(filter(None, map(_trend, every)))
    if len(trends) > MOST_SENTENCES:
        trends[MOST_SENTENCES - 1 :] = [f"The table of power laws has the other {len(trends) - MOST_SENTENCES + 1}."]
    drawn = [series for series in every if len(series.points(ERROR)[0])]
    tables = [*map(_table, by_key), _fits_table(study, every)]
    return Section("Scaling", tables, [_chart(drawn)] if drawn else [], "\n".join(trends))


if __name__ == "__main__":
    run_analysis(writer(scaling), __doc__)
