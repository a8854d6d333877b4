"""How accuracy depends on each varied setting: paired differences, importances and heat maps."""

import itertools
import warnings

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator

from grlora.cli import run_analysis
from grlora_analysis.data import Axis, Study, describe, finished, reading, unfinished_note
from grlora_analysis.output import Chart, Section, Table, chart, panels, writer
from grlora_analysis.results import PAIRED_NOTE
from grlora_analysis.stats import paired, spread

FEWEST_TRIALS = 6
HEAT_MAPS = [("projector.zeta", "projector.beta"), ("gms.weight", "gms.tau"), ("lms.weight", "gms.weight")]


def seed_means(axis: Axis, metric: str) -> pd.DataFrame:
    """Seeds by values. Each is a mean over the same combinations of the other keys, so that the values compare.

    A combination counts for a seed only if it finished with every value that finished on that seed.
    """
    rows, levels = finished(axis.rows), axis.rows["level"].unique()
    if not len(rows):
        return pd.DataFrame(columns=levels, dtype=float)
    context = rows[axis.others].map(repr).agg("|".join, axis=1) if axis.others else ""
    cells = rows.assign(context=context).pivot_table(metric, ["seed", "context"], "level")
    means = {seed: part.dropna(axis=1, how="all").dropna().mean() for seed, part in cells.groupby(level="seed")}
    return pd.DataFrame(means).T.reindex(columns=levels)


def axis_table(axis: Axis) -> Table:
    val, test = seed_means(axis, "val_last"), seed_means(axis, "test_last")
    ran = [level for level in test if test[level].count()]
    reference = axis.default if axis.default in ran else max(ran, key=lambda level: val[level].mean(), default=None)
    lines = []
    for level, rows in axis.rows.groupby("level", sort=False):
        difference, verdict = None, ""
        if level == reference:
            verdict = "default" if level == axis.default else "best by validation"
        elif level in ran:
            difference = paired(test[level], test[reference])
            verdict = difference.verdict
        accuracies = [spread(means[level].dropna()) for means in (val, test)]
        lines.append([level, accuracies[1].n, *accuracies, difference, verdict, unfinished_note(rows)])
    header = [axis.key, "n", "Val last", "Test last", "Δ test last", "Verdict", "Not finished"]
    averaged = f" Each seed's figure is a mean over {', '.join(axis.others)}." if axis.others else ""
    return Table(
        f"sensitivity-{axis.title}",
        f"Last accuracy (%) against {axis.title}",
        header,
        lines,
        note=PAIRED_NOTE + averaged,
    )


def _axes_chart(axes: list[Axis]) -> Chart:
    figure, plots = panels(len(axes))
    for axis, plot in zip(axes, plots, strict=True):
        for name, shift in (("val", -0.06), ("test", 0.06)):
            means = seed_means(axis, f"{name}_last")
            places = np.arange(means.shape[1]) + shift
            is_number = pd.api.types.is_numeric_dtype(axis.rows[axis.key])
            plot.errorbar(places, means.mean(), means.std(), fmt="o-" if is_number else "o", capsize=3, label=name)
        label_ticks(plot, list(means.columns))
        plot.set(xlabel=axis.title, ylabel="Last accuracy (%)")
    plots[0].legend()
    return chart("sensitivity", "Last accuracy against each setting (mean ± std over seeds)", figure)


def label_ticks(plot: Axes, levels: list[str]) -> None:
    is_long = sum(map(len, levels)) > 30
    plot.set_xticks(
        range(len(levels)), [level[:22] for level in levels], rotation=20 * is_long, ha="right" if is_long else "center"
    )


def _heat_maps(axes: list[Axis]) -> list[Chart]:
    charts = []
    for down, across in itertools.permutations(axes, 2):
        if down.variant != across.variant or (down.key, across.key) not in HEAT_MAPS:
            continue
        rows = finished(down.rows.join(across.rows["level"].rename("across"), how="inner"))
        if not len(rows):
            continue
        cells = rows.pivot_table("test_last", "level", "across").reindex(
            index=rows["level"].unique(), columns=rows["across"].unique()
        )
        figure, (plot,) = panels(width=4.2, height=3.2)
        image = plot.imshow(cells, cmap="viridis", aspect="auto")
        for (y, x), value in np.ndenumerate(cells.to_numpy()):
            plot.text(
                x,
                y,
                "" if np.isnan(value) else f"{value:.1f}",
                ha="center",
                va="center",
                color="black" if image.norm(value) > 0.55 else "white",
            )
        plot.set_xticks(range(cells.shape[1]), cells.columns)
        plot.set_yticks(range(cells.shape[0]), cells.index)
        plot.set(xlabel=across.key, ylabel=down.key)
        figure.colorbar(image, label="Last test accuracy (%)")
        charts.append(
            chart(
                f"heat-map-{down.key}-{across.title}",
                f"{down.key} by {across.key}, mean over the finished runs",
                figure,
            )
        )
    return charts


def searched_trials(study: Study, variant: str) -> pd.DataFrame:
    """One line for each trial and seed: its best head setting, and validation accuracy where it last was."""
    rows = study.runs[(study.runs["stage"] == "search") & (study.runs["variant"] == variant)]
    rows = rows[rows["status"].isin(["finished", "pruned"])]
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
        values = reading(trials, key)[key].reindex(trials.index)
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
        rows = reading(trials, key)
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
        lines = [[key, 100 * share, len(reading(trials, key))] for key, share in shares.items()]
        header, title = ["Key", "Importance (%)", "Trainings that read it"], f"Parameter importance {variant}".strip()
        section.tables.append(Table(f"importance-{variant}", title, header, lines, note=note))
        if shown := [key for key in shares.index if len(reading(finished(trials), key))]:
            section.charts.append(_search_chart(study, variant, finished(trials), shown))
    return section


def sensitivity(study: Study) -> Section:
    if study.is_adaptive:
        return _search_section(study)
    axes = [axis for axis in study.axes() if len(finished(axis.rows))]
    return Section(
        "Sensitivity", [axis_table(axis) for axis in axes], ([_axes_chart(axes)] if axes else []) + _heat_maps(axes)
    )


if __name__ == "__main__":
    run_analysis(writer(sensitivity), __doc__)
