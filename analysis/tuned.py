"""A retuned grid: the tuned curve beside the fixed one, the chosen values, and the surface that they came from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import pandas as pd
from matplotlib.patches import Rectangle

from grlora.cli import run_analysis
from grlora.config.stream import STREAM_KEYS
from grlora.config.text import setting_text
from grlora_analysis.data import Setting, Study, finished, grouped, reads, settings_of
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
from grlora_analysis.words import counted, describe, joined, quoted

NOTHING = spread([])


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _distance(value: Any, default: Any) -> float:
    """By ratio where it can be, since rates are spaced that way."""
    if not (_is_number(value) and _is_number(default)):
        return float(value != default)
    return abs(math.log(value / default)) if value > 0 and default > 0 else abs(value - default)


@dataclass(eq=False)
class Point:
    """One setting of the grid, with all that was run at it."""

    study: Study
    tried: list[Setting]  # The tuning runs.
    best: Setting | None  # On fresh seeds, like `fixed`.
    fixed: Setting | None

    @property
    def any(self) -> Setting:
        return self.best or self.fixed or self.tried[0]

    @property
    def keys(self) -> list[str]:
        return [key for key in self.study.retuned if reads(self.any.runs[0], key) and self.any[key] is not None]

    def chosen(self) -> Setting | None:
        """The tuning runs that have the chosen values."""
        best = self.best
        return next((each for each in self.tried if best and all(each[key] == best[key] for key in self.keys)), None)

    def nearest_default(self) -> Setting | None:
        defaults = {key: self.study.default(self.any["variant"], key) for key in self.keys}
        return min(self.tried, key=lambda each: sum(_distance(each[k], v) for k, v in defaults.items()), default=None)

    def edges(self) -> list[str]:
        """Such as "highest train.lr", for each chosen value with none tried beyond it."""
        found = []
        for key in self.keys if self.best else []:
            values = sorted({each[key] for each in self.tried if _is_number(each[key])})
            ends = {values[0]: "lowest", values[-1]: "highest"} if len(values) > 1 else {}
            if self.best and self.best[key] in ends:
                found.append(f"{ends[self.best[key]]} {key}")
        return found


@lru_cache(maxsize=1)
def points(study: Study) -> list[Point]:
    def at(runs: list[Any], stage: str, role: str | None = None) -> list[Setting]:
        return settings_of(run for run in runs if run["stage"] == stage and role in (None, run["role"]))

    found = []
    current = (run for run in study.rows if run["role"] != "superseded") if study.retuned else ()
    for runs in grouped(current, lambda run: run["point"]).values():
        best, fixed = (next(iter(at(runs, "confirmation", role)), None) for role in ("best", "default"))
        found.append(Point(study, at(runs, "search"), best, fixed))
    return found


def _figure(setting: Setting | None, metric: str) -> Spread:
    return setting.spread(metric) if setting else NOTHING


def _fixed_name(study: Study, settings: Sequence[Setting | None]) -> str:
    """Such as "train.lr=0.002". Methods can differ in their defaults, and then no value is named."""
    parts = []
    for key in study.retuned:
        values = {describe(each[key]) for each in settings if each and reads(each.runs[0], key)}
        parts.append(f"{key}={values.pop()}" if len(values) == 1 else f"each one's default {key}")
    return ", ".join(parts)


def fixed_rate_remark(study: Study, settings: Sequence[Setting]) -> str:
    """How much of the gap between the settings was due to not tuning. It gives no verdict."""
    wanted = {setting["point"] for setting in settings} if study.retuned else set()
    pairs = [(each.best, each.fixed) for each in points(study) if each.any["point"] in wanted]
    means = [[_figure(each, "test_last").mean for each in side] for side in zip(*pairs, strict=True)]
    if len(pairs) < 2 or any(math.isnan(mean) for side in means for mean in side):
        return ""
    tuned, fixed = (max(side) - min(side) for side in means)
    name = _fixed_name(study, [each for _, each in pairs])
    return f"The settings span {tuned:.1f} points when tuned, and {fixed:.1f} at {name}."


def edge_warning(study: Study) -> str:
    on_edge = [quoted(point.any["full_label"]) for point in points(study) if point.edges()]
    named = joined(on_edge) if len(on_edge) <= 3 else counted(len(on_edge), "setting")
    return f"For {named}, the chosen value lies on the edge of those tried, so a wider range may do better." * bool(
        named
    )


def protocol_note(study: Study) -> str:
    """What the tuning saw, if that is not the stream that is reported."""
    protocol = study.definition.get("tune_on") or {}
    parts = [f"only the first {counted(protocol['tasks'], 'task')}"] if protocol.get("tasks") else []
    if changes := protocol.get("set"):
        parts.append(", ".join(f"{key}={setting_text(value)}" for key, value in changes.items()))
    if study.definition.get("confirm", {}).get("disjoint_classes"):
        parts.append("other classes")
    if not parts:
        return ""
    return f"Tuning used {joined(parts)}, so its validation figures do not compare with the reported runs'."


def _table(study: Study, confirmed: list[Point], has_fixed: bool) -> Table:
    def line(point: Point) -> list[Any]:
        best, nearest = point.any, None if has_fixed else point.nearest_default()
        return [
            study.data_cell(best["stream"]),
            best["label"],
            *(describe(best[key]) if key in point.keys else "" for key in study.retuned),
            ", ".join(point.edges()),
            len(point.tried),
            _figure(point.chosen(), "val_last"),
            _figure(nearest, "val_last"),
            _figure(best, "test_last"),
            _figure(point.fixed, "test_last"),
        ]

    header = ["Data", "Setting", *(f"Chosen {key}" for key in study.retuned), "On the edge", "Tried"]
    header += ["Val tuned", "Val fixed", "Test tuned", "Test fixed"]
    fixed = _fixed_name(study, [point.fixed if has_fixed else point.nearest_default() for point in confirmed])
    note = (
        f"Fixed is {fixed}{'' if has_fixed else ': the tuning run nearest to the default'}. Val is from the tuning "
        "runs, and flatters the chosen values, since it chose them. Test is from fresh seeds."
    )
    blocks = [list(map(line, same)) for same in grouped(confirmed, lambda point: point.any["stream"]).values()]
    title = "Chosen values, and last accuracy (%) with and without tuning"
    return Table.of_blocks("tuned", title, header, blocks, labels=3 + len(study.retuned), note=note)


def _ticks(study: Study, settings: list[Setting]) -> tuple[str, list[str], bool]:
    """The axis's name, a tick for each setting, and whether they lie along one numeric key."""
    keys = {key for each in settings for key in study.varied(each["variant"]) if key not in STREAM_KEYS}
    if len(keys) == 1 and len({each["variant"] for each in settings}) == 1:
        key = keys.pop()
        return key, [study.level(key, each[key]) for each in settings], all(_is_number(each[key]) for each in settings)
    return "", [each["label"] for each in settings], False


def _curves(study: Study, confirmed: list[Point], has_fixed: bool) -> Chart:
    streams = list(grouped(confirmed, lambda point: point.any["stream"]).items())[:MOST_PANELS]
    fixed = _fixed_name(study, [point.fixed if has_fixed else point.nearest_default() for point in confirmed])
    names = [
        f"{joined(study.retuned)} tuned for each",
        f"fixed at {fixed}" + ", the nearest tried to the default" * (not has_fixed),
    ]
    shown = []
    for stream, own in streams:
        shown.append((stream, own, "test", [(point.best, point.fixed) for point in own]))
        if not has_fixed:
            shown.append((stream, own, "val", [(point.chosen(), point.nearest_default()) for point in own]))
    figure, plots = panels(len(shown), 3 if has_fixed else 2, 5 if len(shown) == 1 else 4, 3.3)
    handles = {}
    for (stream, own, split, pairs), plot in zip(shown, plots, strict=True):
        across, ticks, is_line = _ticks(study, [point.any for point in own])
        for side, settings in enumerate(zip(*pairs, strict=True)):
            if any(settings):
                places = [place + 0.08 * side - 0.04 for place in range(len(own))]
                style = ("o-", "s--")[side] if is_line else "os"[side]
                spreads = [_figure(each, f"{split}_last") for each in settings]
                handles[names[side]] = error_bars(plot, places, spreads, fmt=style, color=f"C{side}")
        label_ticks(plot, ticks)
        y_label = "Last test accuracy (%)" if split == "test" else "Last validation accuracy in tuning (%)"
        plot.set(xlabel=across, ylabel=y_label)
        title_panel(plot, study.data_cell(stream))
    share_scale(plots)
    legend_below(figure, handles)
    return chart("tuned", "Tuned against fixed (mean ± std over seeds)", figure)


def _surface(study: Study, key: str) -> tuple[Table, Chart] | None:
    """Each point by each value of `key`, at the best of the other retuned keys."""
    reading = [point for point in points(study) if key in point.keys and any(each.done for each in point.tried)]
    if not reading:
        return None
    values = list(dict.fromkeys(each[key] for point in reading for each in point.tried))
    values = sorted(values) if all(map(_is_number, values)) else values
    columns = [describe(value) for value in values]
    if len(set(columns)) < len(columns):
        columns = [study.level(key, value) for value in values]

    def line(point: Point) -> list[float]:
        scores = grouped((each for each in point.tried if each.done), lambda each: each[key])
        return [max((each.spread("val_last").mean for each in scores.get(v, [])), default=math.nan) for v in values]

    # Before confirmation, the stream that a point will be reported on is not known.
    blocks = list(grouped(reading, lambda point: point.any["stream"] if point.best else None).items())
    lines = [
        [[study.data_cell(stream) if stream else "", p.any["label" if stream else "full_label"], *line(p)] for p in own]
        for stream, own in blocks
    ]
    others = [other for other in study.retuned if other != key]
    title = f"Last validation accuracy (%) in tuning, by {key}" + f", at the best {joined(others)}" * bool(others)
    note = "An empty cell was not tried, or did not finish."
    table = Table.of_blocks(f"surface-{key}", title, ["Data", "Setting", *columns], lines, labels=2, note=note)
    grids = [
        (block[0][0], pd.DataFrame([each[2:] for each in block], [each[1] for each in block], columns))
        for block in lines[:MOST_PANELS]
    ]
    figure, plots = heat_maps(grids, key, "", "Last validation accuracy (%)")
    for (_, own), plot in zip(blocks, plots, strict=False):
        for row, point in enumerate(own):
            if point.best and point.best[key] in values:
                corner = values.index(point.best[key]) - 0.47, row - 0.47
                plot.add_patch(Rectangle(corner, 0.94, 0.94, fill=False, edgecolor="red", linewidth=1.5))
    return table, chart(f"surface-{key}", f"{title}. The chosen values are boxed", figure)


def tuned(study: Study) -> Section:
    if not study.retuned or not finished(study.rows):
        return Section("Tuning")
    tables, charts = [], []
    if confirmed := [point for point in points(study) if point.best and point.best.done]:
        has_fixed = any(point.fixed for point in confirmed)
        tables.append(_table(study, confirmed, has_fixed))
        charts.append(_curves(study, confirmed, has_fixed))
    for table, surface in filter(None, (_surface(study, key) for key in study.retuned)):
        table.is_folded = True
        tables.append(table)
        charts.append(surface)
    return Section("Tuning", tables, charts, edge_warning(study))


if __name__ == "__main__":
    run_analysis(writer(tuned), __doc__)
