"""A table, as text, Markdown, LaTeX and CSV."""

import csv
import io
import itertools
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from grlora.config.text import csv_text
from grlora_analysis.latex import latex_text
from grlora_analysis.stats import Interval, Spread


class Ranked(NamedTuple):
    """The best (1) or second best (2) of its column."""

    cell: Any
    place: int


class Pictured(NamedTuple):
    """Text, with a picture beside it in report.html alone."""

    cell: str
    png: bytes


def cell_text(cell: Any) -> str:
    if isinstance(cell, Ranked | Pictured):
        return cell_text(cell.cell)
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return "–"
    if isinstance(cell, float):
        return f"{cell:.2g}" if 0 < abs(cell) < 0.1 else f"{cell:.{0 if abs(cell) > 100 else 2}f}"
    return str(cell)


def _fields(name: str, cell: Any) -> dict[str, Any]:
    """A cell as the numbers that a CSV holds."""
    if isinstance(cell, Ranked | Pictured):
        return _fields(name, cell.cell)
    if isinstance(cell, Spread):
        return {name: cell.mean, f"{name} std": cell.std}
    if isinstance(cell, Interval):
        return {name: cell.mean, f"{name} low": cell.low, f"{name} high": cell.high}
    return {name: csv_text(cell) if isinstance(cell, str) else cell}


def _markdown_text(text: str) -> str:
    return re.sub(r"[\\|*`<&~$]|\](?=\()|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def _marked(cells: Iterable[Any], escape: Callable[[str], str], *marks: str) -> list[str]:
    """`marks` are the formats of the best and the second best."""
    return [
        marks[cell.place - 1] % escape(cell_text(cell)) if isinstance(cell, Ranked) else escape(cell_text(cell))
        for cell in cells
    ]


@dataclass
class Table:
    name: str
    title: str
    header: list[str]
    rows: list[list[Any]]
    labels: int = 1  # The first columns, which hold text.
    note: str = ""
    over: list[tuple[str, ...]] = field(default_factory=list)  # For each column, the headings above it, from the top.
    rules: set[int] = field(default_factory=set)  # The rows that begin a new block.
    is_folded: bool = False  # In report.html, because a figure shows the same, or it is long.

    def __post_init__(self) -> None:
        """Drop the columns that are empty in every row."""
        kept = [i for i in range(len(self.header)) if any(cell_text(row[i]) not in ("", "–") for row in self.rows)]
        self.labels = sum(index < self.labels for index in kept)
        self.over = [self.over[index] for index in kept] if self.over else []
        self.header, *self.rows = ([row[index] for index in kept] for row in (self.header, *self.rows))

    @classmethod
    def of_blocks(
        cls, name: str, title: str, header: list[str], blocks: Iterable[list[list[Any]]], **rest: Any
    ) -> "Table":
        """With a rule between the blocks of rows, unless each is a single row."""
        blocks = [block for block in blocks if block]
        rules = set(itertools.accumulate(map(len, blocks[:-1]))) if any(len(block) > 1 for block in blocks) else set()
        return cls(name, title, header, [row for block in blocks for row in block], rules=rules, **rest)

    def without(self, *names: str) -> "Table":
        rows = [
            [None if name in names else cell for name, cell in zip(self.header, row, strict=True)] for row in self.rows
        ]
        return replace(self, rows=rows)

    @property
    def full_header(self) -> list[str]:
        """Each column's name with the headings above it, for the formats that have one line of header."""
        over = self.over or [()] * len(self.header)
        return [", ".join([*filter(None, above), name]) for above, name in zip(over, self.header, strict=True)]

    def spans(self) -> list[list[tuple[str, int]]]:
        """Each line of the headings above the header, as texts with the number of columns that they cover."""
        return [
            [
                (above[depth] if len(above) > depth else "", len(list(columns)))
                for above, columns in itertools.groupby(self.over, lambda above: above[: depth + 1])  # noqa: B023
            ]
            for depth in range(max(map(len, self.over), default=0))
        ]

    def text_rows(self) -> list[list[str]]:
        return [[cell_text(cell) for cell in row] for row in self.rows]

    def markdown(self) -> str:
        def line(cells: Iterable[Any]) -> str:
            return f"| {' | '.join(_marked(cells, _markdown_text, '**%s**', '*%s*'))} |\n"

        rule = "|" + "---|" * self.labels + "--:|" * (len(self.header) - self.labels) + "\n"
        return line(self.full_header) + rule + "".join(map(line, self.rows))

    def latex(self) -> str:
        """A booktabs `tabular`, for the paper's own `table` and caption."""

        def line(cells: Iterable[Any]) -> str:
            return " & ".join(_marked(cells, latex_text, r"\textbf{%s}", r"\underline{%s}")) + " \\\\\n"

        head = ""
        for spans in self.spans():
            ends = itertools.accumulate(width for _, width in spans)
            head += " & ".join(f"\\multicolumn{{{width}}}{{c}}{{{latex_text(text)}}}" for text, width in spans)
            rules = (
                f"\\cmidrule(lr){{{end - n + 1}-{end}}}" for (text, n), end in zip(spans, ends, strict=True) if text
            )
            head += f" \\\\\n{''.join(rules)}\n"
        columns = "l" * self.labels + "r" * (len(self.header) - self.labels)
        lines = "".join("\\midrule\n" * (index in self.rules) + line(row) for index, row in enumerate(self.rows))
        body = f"\\toprule\n{head}{line(self.header)}\\midrule\n{lines}\\bottomrule\n"
        comment = latex_text(f"{self.title}. {self.note}".strip())
        return f"% {comment}\n\\begin{{tabular}}{{{columns}}}\n{body}\\end{{tabular}}\n"

    def csv(self) -> str:
        header = self.full_header
        columns = [[_fields(name, row[index]) for row in self.rows] for index, name in enumerate(header)]
        names = [name for cells in columns for name in max(cells, key=len)]
        buffer = io.StringIO()
        writer = csv.DictWriter(buffer, names, lineterminator="\n")
        writer.writerow({name: csv_text(name) for name in names})
        for cells in zip(*columns, strict=True):
            writer.writerow({name: value for cell in cells for name, value in cell.items() if value == value})
        return buffer.getvalue()
