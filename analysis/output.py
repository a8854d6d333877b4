"""Figures and sections, and the files that they become."""

import io
import math
import re
import textwrap
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import matplotlib
import numpy as np
import pandas as pd
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from grlora.config.text import short_hash
from grlora.store.folder import Folder
from grlora.study.files import StudyFiles
from grlora_analysis.data import Study, load
from grlora_analysis.stats import Spread
from grlora_analysis.table import Table

MOST_PANELS = 12  # Streams in one figure.
MOST_NUMBERED = 144  # Cells of a heat map.
# For names in Chinese, Japanese or Korean, if one is installed.
WIDE_FONTS = {"Noto Sans CJK JP", "Noto Sans CJK SC", "Arial Unicode MS", "Microsoft YaHei"}
STYLE = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 9,
    "axes.titleweight": "bold",
    "legend.frameon": False,
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    "text.parse_math": False,  # Users' text may hold dollar signs.
}


class Chart(NamedTuple):
    name: str
    title: str
    png: bytes
    pdf: bytes


def panels(count: int = 1, across: int = 3, width: float = 3.6, height: float = 2.8) -> tuple[Figure, list[Axes]]:
    across = min(across, count)
    down = math.ceil(count / across)
    figure = Figure(figsize=(width * across, height * down), layout=ConstrainedLayoutEngine(h_pad=0.08, w_pad=0.08))
    return figure, [figure.add_subplot(down, across, index + 1) for index in range(count)]


def title_panel(plot: Axes, title: str) -> None:
    plot.set_title(textwrap.fill(title, 36))


def share_scale(plots: Sequence[Axes]) -> None:
    """Give panels of percentages one scale, which ends where percentages do."""
    limits = [plot.get_ylim() for plot in plots if plot.has_data()] or [(0, 100)]
    low, high = min(low for low, _ in limits), max(high for _, high in limits)
    room = (min(high, 100) - max(low, 0)) / 40  # For a marker that lies on the limit.
    for plot in plots:
        plot.set_ylim(max(low, 0) - room, min(high, 100) + room)


def line_style(index: int) -> dict[str, Any]:
    return {"color": f"C{index % 10}", "marker": "osD^v"[index % 5 if index < 10 else (index + 1) % 5], "markersize": 4}


def error_bars(plot: Axes, places: Sequence[float], spreads: Sequence[Spread], **style: Any) -> Any:
    """Means of percentages, with bars of one standard deviation that stay between 0 and 100."""
    means, stds = np.array([each.mean for each in spreads]), np.array([each.std for each in spreads])
    return plot.errorbar(places, means, np.clip([means, 100 - means], 0, stds), capsize=3, **style)


def label_ticks(plot: Axes, levels: Sequence[str]) -> None:
    is_long = max(map(len, levels)) * len(levels) > 36
    texts = [level if len(level) <= 30 else f"{level[:16]}…{level[-13:]}" for level in levels]
    step = math.ceil(len(levels) / 16)
    style: dict[str, Any] = {"rotation": 30, "ha": "right", "rotation_mode": "anchor"} if is_long else {}
    plot.set_xticks(range(0, len(levels), step), texts[::step], **style)


def legend_below(figure: Figure, handles: Mapping[str, Any]) -> None:
    """A legend that covers no data. The figure grows to hold it."""
    width, height = figure.get_size_inches()
    labels = [textwrap.fill(label, int(14 * width) - 8) for label in handles]
    across = max(1, min(len(labels), int(14 * width) // (8 + max(map(len, labels)))))
    figure.set_size_inches(width, height + 0.19 * math.ceil(sum(1 + each.count("\n") for each in labels) / across))
    # Matplotlib would leave out a label that starts with an underscore.
    figure.legend(handles.values(), [f" {each}" for each in labels], loc="outside lower center", ncols=across)


def heat_maps(
    grids: Sequence[tuple[str, pd.DataFrame]], across: str, down: str, unit: str, digits: int = 1
) -> tuple[Figure, list[Axes]]:
    """A panel for each title and its cells, all on one colour scale."""
    cells = np.concatenate([grid.to_numpy(float).ravel() for _, grid in grids])
    low, high = np.nanmin(cells), max(np.nanmax(cells), np.nanmin(cells) + 0.1)
    longest = max(len(str(name)) for _, grid in grids for name in grid.index)
    width = 1.6 + 0.07 * min(longest, 40) + 0.42 * np.clip(max(grid.shape[1] for _, grid in grids), 5, 12)
    height = 1.3 + 0.26 * np.clip(max(len(grid) for _, grid in grids), 6, 24)
    across_panels = 2 if width > 4.6 or len(grids) == 4 else 3
    figure, plots = panels(len(grids), across_panels, float(width), float(height))
    for (title, grid), plot in zip(grids, plots, strict=True):
        values = grid.to_numpy(float)
        colours = plot.imshow(values, vmin=low, vmax=high, cmap="viridis", aspect="auto", interpolation="none")
        for (y, x), value in np.ndenumerate(values) if values.size <= MOST_NUMBERED and values.shape[1] <= 12 else ():
            if not np.isnan(value):
                colour = "black" if value > low + 0.55 * (high - low) else "white"
                text = plot.text(x, y, f"{value:.{digits}f}", ha="center", va="center", fontsize=8, color=colour)
                text.set_in_layout(False)
        label_ticks(plot, [str(name) for name in grid.columns])
        step = math.ceil(len(grid) / 24)
        plot.set_yticks(range(0, len(grid), step), [str(name)[:60] for name in grid.index[::step]])
        plot.set(xlabel=across, ylabel=down)
        title_panel(plot, title)
    figure.colorbar(colours, ax=plots, label=unit, aspect=20 * math.ceil(len(grids) / across_panels))
    return figure, plots


def chart(name: str, title: str, figure: Figure) -> Chart:
    png, pdf = io.BytesIO(), io.BytesIO()
    figure.savefig(png, format="png", dpi=160)
    figure.set_layout_engine("none")  # Laying out is half the cost of drawing, and once is enough.
    figure.savefig(pdf, format="pdf")
    return Chart(name, title, png.getvalue(), pdf.getvalue())


@dataclass
class Section:
    title: str
    tables: list[Table] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)
    answer: str = ""
    remark: str = ""  # A paragraph under the title.

    def __post_init__(self) -> None:
        self.tables = [table for table in self.tables if table.rows]


def build(analysis: Callable[[Study], Section], study: Study, folder: Folder) -> Section:
    """Run one analysis, and write its files."""
    fonts = ["DejaVu Sans", *sorted(WIDE_FONTS & set(font_manager.get_font_names()))]
    with matplotlib.rc_context(STYLE | {"font.family": fonts}), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The tables have the name whole.
        section = analysis(study)
    if study.image_keepers:
        for table in section.tables:
            table.note = f"{table.note} Old images are kept by: {', '.join(study.image_keepers)}.".strip()
    save(section, folder, study.prefix)
    return section


def _stems(names: Sequence[str]) -> list[str]:
    """A file name for each, which differs from the others even where the file system ignores case."""
    plain = [re.sub(r"[^\w.]+", "-", name).strip("-").encode()[:120].decode(errors="ignore") for name in names]
    uses = Counter(stem.casefold() for stem in plain)
    return [
        stem if uses[stem.casefold()] == 1 else f"{stem}-{short_hash(name)[:6]}"
        for name, stem in zip(names, plain, strict=True)
    ]


def save(section: Section, folder: Folder, prefix: str = "") -> None:
    for table, stem in zip(section.tables, _stems([prefix + each.name for each in section.tables]), strict=True):
        for suffix, text in {"md": table.markdown(), "tex": table.latex(), "csv": table.csv()}.items():
            (folder / "tables").write(f"{stem}.{suffix}", text.encode())
    for each, stem in zip(section.charts, _stems([prefix + each.name for each in section.charts]), strict=True):
        (folder / "figures").write(f"{stem}.png", each.png)
        (folder / "figures").write(f"{stem}.pdf", each.pdf)


def nothing_or(section: Section) -> Section:
    """What a script prints."""
    return section if section.tables or section.charts else Section("", answer="There is nothing of this kind to show.")


def writer(analysis: Callable[[Study], Section]) -> Callable[[Sequence[StudyFiles], Folder], Section]:
    """An analysis of one study, as a script runs it on several."""

    def write(studies: Sequence[StudyFiles], folder: Folder) -> Section:
        sections = [build(analysis, study, folder) for study in load(studies)]
        tables, charts = ([t for each in sections for t in each.tables], [c for each in sections for c in each.charts])
        answer = "\n".join(filter(None, (each.answer for each in sections)))
        return nothing_or(Section("", tables, charts, answer))

    return write
