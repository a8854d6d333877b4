"""How accuracy depends on each varied setting: paired differences, importances and heat maps."""

import itertools
import warnings
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import LogLocator

from grlora.cli import run_analysis
from grlora_analysis.data import Axis, Study, grouped, measured, reads, unfinished_note
from grlora_analysis.output import (
    MOST_PANELS,
    Chart,
    Section,
    chart,
    error_bars,
    heat_maps,
    label_ticks,
    legend_below,
    panels,
    share_scale,
    title_panel,
    writer,
)
from grlora_analysis.stats import Spread, spread
from grlora_analysis.table import Table
from grlora_analysis.verdicts import seed_means, verdicts
from grlora_analysis.words import describe

FEWEST_TRIALS = 6
HEAT_MAPS = [("projector.zeta", "projector.beta"), ("gms.weight", "gms.tau"), ("lms.weight", "gms.weight")]


def _spreads(axis: Axis, metric: str) -> list[Spread]:
    return [spread(seeds.values()) for seeds in seed_means(axis, metric).values()]


def key_table(study: Study, axes: list[Axis]) -> Table:
    """One key, with a block for each stream."""

    def block(axis: Axis) -> list[list[Any]]:
        figures = zip(axis.levels.items(), _spreads(axis, "val_last"), _spreads(axis, "test_last"), strict=True)
        return [
            [
                study.data_cell(axis.stream),
                level,
                test.n,
                val,
                test,
                *found.axis_cells(axis, level),
                unfinished_note(runs),
            ]
            for (level, runs), val, test in figures
        ]

    first, found = axes[0], verdicts(study)
    header = ["Data", first.key, "n", "Val last", "Test last", "Δ test last", "Verdict", "Not finished"]
    note = found.note + f" Each seed's figure is a mean over {', '.join(first.others)}." * bool(first.others)
    name, title = f"sensitivity-{first.title}", f"Last accuracy (%) against {first.title}"
    table = Table.of_blocks(name, title, header, map(block, axes), labels=2, note=note.strip())
    table.is_folded = not first.others  # The main table then has the same figures.
    return table


def _axes_chart(study: Study, by_key: list[list[Axis]]) -> Chart:
    axes = [axis for own in by_key for axis in own[:MOST_PANELS]]
    streams = max(map(len, by_key))
    figure, plots = panels(len(axes), min(streams, 4) if streams > 1 else 3, height=3)
    handles = {}
    for axis, plot in zip(axes, plots, strict=True):
        is_number = all(type(runs[0][axis.key]) in (int, float) for runs in axis.levels.values())
        for index, (name, metric) in enumerate({"Test": "test_last", "Validation": "val_last"}.items()):
            spreads = _spreads(axis, metric)
            if any(each.n for each in spreads):
                places = list(np.arange(len(spreads)) + 0.12 * index - 0.06)
                style = ("o-", "s:")[index] if is_number else "os"[index]
                handles[name] = error_bars(plot, places, spreads, fmt=style, color=("C0", "grey")[index], markersize=5)
        label_ticks(plot, list(axis.levels))
        plot.set(xlabel=axis.title, ylabel="Last accuracy (%)", xlim=(-0.4, len(axis.levels) - 0.6))
        title_panel(plot, study.data_cell(axis.stream))
    share_scale(plots)
    legend_below(figure, handles)
    return chart("sensitivity", "Last accuracy against each setting (mean ± std over seeds)", figure)


def _crossed(study: Study, down: Axis, across: Axis) -> pd.DataFrame:
    cells = {
        level: {other: measured(both, "test_last").mean for other, both in study.by_level(across.key, runs).items()}
        for level, runs in down.levels.items()
    }
    return pd.DataFrame(cells).T.reindex(columns=list(across.levels)).dropna(how="all").dropna(axis=1, how="all")


def _heat_maps(study: Study) -> list[Chart]:
    pairs = [
        (down, across)
        for down, across in itertools.permutations(study.axes, 2)
        if (down.variant, down.stream) == (across.variant, across.stream) and (down.key, across.key) in HEAT_MAPS
    ]
    charts = []
    for same in grouped(pairs, lambda pair: (pair[0].title, pair[1].title)).values():
        down, across = same[0]
        grids = [(study.data_cell(pair[0].stream), _crossed(study, *pair)) for pair in same[:MOST_PANELS]]
        if grids := [(title, grid) for title, grid in grids if grid.size]:
            figure, _ = heat_maps(grids, across.key, down.key, "Last test accuracy (%)")
            title = f"{down.key} by {across.key}, mean over the finished runs"
            charts.append(chart(f"heat-map-{down.key}-{across.title}", title, figure))
    return charts


def _reading(trials: pd.DataFrame, key: str) -> pd.DataFrame:
    return trials.loc[[reads({"unread": unread}, key) for unread in trials["unread"]]]


def searched_trials(study: Study, variant: str) -> pd.DataFrame:
    """One line for each trial and seed: its best head setting, and validation accuracy where it last was."""
    rows = study.files.results.query("stage == 'search' and status in ('finished', 'pruned')")
    rows = rows[rows["variant"] == variant]
    if not len(rows):
        return rows
    # A pruned trial's accuracy is over fewer classes, so compare it with the others after the same task.
    accuracy = study.curves[(study.curves["name"] == "val_accuracy") & study.curves["row"].isin(rows["row"])]
    ranks = (
        accuracy.assign(rank=accuracy.groupby("task")["value"].rank(pct=True)).sort_values("task").groupby("row").last()
    )
    rows = rows.assign(standing=(ranks["task"] + ranks["rank"]).reindex(rows["row"]).to_numpy())
    return rows.loc[rows.groupby(["trial", "seed"])["standing"].idxmax()]


def importances(trials: pd.DataFrame, keys: list[str]) -> pd.Series:
    """Each key's share of the variation in the trials' standing, as a forest of random trees explains it."""
    from sklearn.ensemble import ExtraTreesRegressor

    features = {}
    for key in keys:
        values = _reading(trials, key)[key].reindex(trials.index)
        ranks = (
            values.rank() if pd.api.types.is_numeric_dtype(values) else pd.Series(pd.factorize(values)[0], values.index)
        )
        features[key] = ranks.fillna(ranks.median()).fillna(0)  # Where it is not read, it should explain nothing.
    forest = ExtraTreesRegressor(300, min_samples_leaf=2, random_state=0)
    with warnings.catch_warnings(action="ignore"):
        forest.fit(pd.DataFrame(features), trials["standing"].rank())
    return pd.Series(forest.feature_importances_, keys).sort_values(ascending=False)


def _search_chart(study: Study, variant: str, trials: pd.DataFrame, keys: list[str]) -> Chart:
    figure, plots = panels(len(keys), 4, 2.7, 2.2)
    for key, plot in zip(keys, plots, strict=True):
        rows = _reading(trials, key)
        is_number = pd.api.types.is_numeric_dtype(rows[key])
        plot.scatter(rows[key] if is_number else rows[key].map(describe), rows["val_last"], s=14)
        axis = (study.definition["space"] | study.definition["variants"].get(variant, {}))[key]
        if isinstance(axis, dict) and axis["log"]:
            plot.set_xscale("log")
            plot.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
            plot.xaxis.set_major_formatter("{x:g}")
            plot.tick_params(which="minor", labelbottom=False)
            plot.set_xlim(axis["low"] / 1.2, axis["high"] * 1.2)
        plot.set(xlabel=key, ylabel="Val last (%)")
    share_scale(plots)
    return chart(f"search-{variant}", f"Finished trials against each key {variant}".strip(), figure)


def _search_section(study: Study) -> Section:
    section = Section("Sensitivity")
    for variant in study.description["variants"]:
        trials, keys = searched_trials(study, variant), study.varied(variant)
        if len(trials) < FEWEST_TRIALS or not keys:
            continue
        shares = importances(trials, keys)
        note = (
            f"From a forest fitted to the validation ranks of {len(trials)} trainings, with pruned ones ranked below "
            "those that went further. A key that few of them read cannot show its importance."
        )
        lines = [[key, 100 * share, len(_reading(trials, key))] for key, share in shares.items()]
        header, title = ["Key", "Importance (%)", "Trainings that read it"], f"Parameter importance {variant}".strip()
        section.tables.append(Table(f"importance-{variant}", title, header, lines, note=note))
        done = trials[trials["status"] == "finished"]
        if shown := [key for key in shares.index if len(_reading(done, key))]:
            section.charts.append(_search_chart(study, variant, done, shown))
    return section


def sensitivity(study: Study) -> Section:
    if study.is_adaptive:
        return _search_section(study)
    by_key = list(grouped(study.axes, lambda axis: axis.title).values())
    if not by_key or (study.retuned and len(by_key) == 1):  # The section on tuning shows that one curve.
        return Section("Sensitivity", [key_table(study, axes) for axes in by_key])
    charts = [_axes_chart(study, by_key), *_heat_maps(study)]
    return Section("Sensitivity", [key_table(study, axes) for axes in by_key], charts)


if __name__ == "__main__":
    run_analysis(writer(sensitivity), __doc__)
