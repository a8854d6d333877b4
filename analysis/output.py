"""Tables and figures, and the files that they become."""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from grlora.config.text import csv_text, short_hash
from grlora.store.folder import Folder
from grlora.study.files import StudyFiles
from grlora_analysis.data import Study, load
from grlora_analysis.latex import latex_text
from grlora_analysis.stats import Difference, Spread

STYLE = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    "text.parse_math": False,  # Users' text may hold dollar signs.
}


def _text(cell: Any) -> str:
    if isinstance(cell, Spread):
        return "–" if not cell.n else f"{cell.mean:.2f}" + (f" ± {cell.std:.2f}" if cell.n > 1 else "")
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return "–"
    if isinstance(cell, float):
        return f"{cell:.2g}" if 0 < abs(cell) < 0.1 else f"{cell:.{0 if abs(cell) > 100 else 2}f}"
    return str(cell)


def _fields(name: str, cell: Any) -> dict[str, Any]:
    """A cell as the numbers that a CSV holds."""
    if isinstance(cell, Spread):
        return {name: cell.mean, f"{name} std": cell.std}
    if isinstance(cell, Difference):
        return {name: cell.mean, f"{name} low": cell.low, f"{name} high": cell.high}
    return {name: csv_text(cell) if isinstance(cell, str) else cell}


@dataclass
class Table:
    name: str
    title: str
    header: list[str]
    rows: list[list[Any]]
    labels: int = 1  # The first columns, which hold text.
    note: str = ""

    def __post_init__(self) -> None:
        """Drop the columns that are empty in every row."""
        kept = [i for i in range(len(self.header)) if any(_text(row[i]) not in ("", "–") for row in self.rows)]
        self.labels = sum(index < self.labels for index in kept)
        self.header, *self.rows = ([row[index] for index in kept] for row in (self.header, *self.rows))

    def without(self, *names: str) -> "Table":
        rows = [
            [None if name in names else cell for name, cell in zip(self.header, row, strict=True)] for row in self.rows
        ]
        return replace(self, rows=rows)

    def text_rows(self) -> list[list[str]]:
        return [[_text(cell) for cell in row] for row in self.rows]

    def markdown(self) -> str:
        def line(cells: Iterable[str]) -> str:
            escaped = (
                re.sub(r"[\\|*`<&~$]|\](?=\()|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(cell.split()))
                for cell in cells
            )
            return f"| {' | '.join(escaped)} |\n"

        rule = "|" + "---|" * self.labels + "--:|" * (len(self.header) - self.labels) + "\n"
        return line(self.header) + rule + "".join(map(line, self.text_rows()))

    def latex(self) -> str:
        """A booktabs `tabular`, for the paper's own `table` and caption."""

        def line(cells: Iterable[str]) -> str:
            return " & ".join(map(latex_text, cells)) + " \\\\\n"

        columns = "l" * self.labels + "r" * (len(self.header) - self.labels)
        body = f"\\toprule\n{line(self.header)}\\midrule\n{''.join(map(line, self.text_rows()))}\\bottomrule\n"
        comment = latex_text(f"{self.title}. {self.note}".strip())
        return f"% {comment}\n\\begin{{tabular}}{{{columns}}}\n{body}\\end{{tabular}}\n"

    def csv(self) -> str:
        records = [
            {k: v for name, cell in zip(self.header, row, strict=True) for k, v in _fields(name, cell).items()}
            for row in self.rows
        ]
        buffer = io.StringIO()
        names = list(dict.fromkeys(name for record in sorted(records, key=len, reverse=True) for name in record))
        writer = csv.DictWriter(buffer, names, lineterminator="\n")
        writer.writerow({name: csv_text(name) for name in names})
        writer.writerows({name: value for name, value in record.items() if value == value} for record in records)
        return buffer.getvalue()


class Chart(NamedTuple):
    name: str
    title: str
    png: bytes
    pdf: bytes


def panels(count: int = 1, across: int = 3, width: float = 3.6, height: float = 2.8) -> tuple[Figure, list[Axes]]:
    across = min(across, count)
    down = math.ceil(count / across)
    figure = Figure(figsize=(width * across, height * down), layout="constrained")
    return figure, [figure.add_subplot(down, across, index + 1) for index in range(count)]


def chart(name: str, title: str, figure: Figure) -> Chart:
    png, pdf = io.BytesIO(), io.BytesIO()
    figure.savefig(png, format="png", dpi=160)
    figure.savefig(pdf, format="pdf")
    return Chart(name, title, png.getvalue(), pdf.getvalue())


@dataclass
class Section:
    title: str
    tables: list[Table] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)
    answer: str = ""

    def __post_init__(self) -> None:
        self.tables = [table for table in self.tables if table.rows]


def build(analysis: Callable[[Study], Section], study: Study, folder: Folder) -> Section:
    """Run one analysis, and write its files."""
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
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


def writer(analysis: Callable[[Study], Section]) -> Callable[[Sequence[StudyFiles], Folder], Section]:
    """An analysis of one study, as a script runs it on several."""

    def write(studies: Sequence[StudyFiles], folder: Folder) -> Section:
        sections = [build(analysis, study, folder) for study in load(studies)]
        tables, charts = ([t for each in sections for t in each.tables], [c for each in sections for c in each.charts])
        answer = "\n".join(filter(None, (each.answer for each in sections)))
        return Section("", tables, charts, answer if tables or charts else "There is nothing of this kind to show yet.")

    return write
