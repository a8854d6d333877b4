"""Read one file of image paths and labels: CSV or TSV with a header, JSON lines, or a list without a header."""

import csv
import json
import re
import unicodedata
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from grlora.data.tree import is_image
from grlora.errors import InputError, listed

SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl")
# In order of preference, and without case, spaces or underscores.
PATH_COLUMNS = ("path", "filename", "filepath", "imagepath", "file", "image", "imagename")
LABEL_COLUMNS = ("label", "labels", "class", "classname", "category")
TITLE_LINES = 20
MAX_BYTES = 2**28


class Line(NamedTuple):
    number: int
    path: str
    label: str
    split: str | None  # As it is written; None without such a column.


class Table(NamedTuple):
    """A file's cells, below any title."""

    file: Path
    header: list[str] | None
    records: list[tuple[int, list[str]]]  # With their line numbers.

    def column(self, *names: str) -> int | None:
        keys = [column_key(name) for name in self.header or ()]
        name = next((name for name in names if name in keys), None)
        if name is not None and keys.count(name) > 1:
            raise InputError(f"{self.file} has two columns named {name}. Keep one.")
        return None if name is None else keys.index(name)

    def label_column(self, chosen: str | None) -> int | None:
        if self.header is None:
            return 1
        return self.column(column_key(chosen)) if chosen else self.column(*LABEL_COLUMNS)


def column_key(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()


def _records(file: Path, lines: list[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    if delimiter == " ":  # A path may hold spaces, so the columns are the words after it.
        for number, line in enumerate(lines[start:], start + 1):
            words = line.split()
            last = next((index for index, word in enumerate(words) if is_image(word)), 0)
            if words:
                yield number, [" ".join(words[: last + 1]), *words[last + 1 :]]
        return
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield start + reader.line_num, [cell.strip().strip("\0") for cell in cells]
    except csv.Error as error:
        raise InputError(f"{file}, line {start + reader.line_num}: {error}. Check its quotation marks.") from None


def _json_table(file: Path, lines: list[str]) -> Table:
    objects = []
    for number, line in enumerate(lines, 1):
        try:
            objects += [(number, dict(json.loads(line).items()))] if line.strip() else []
        except (ValueError, AttributeError, RecursionError):
            raise InputError(f"{file}, line {number} is not a JSON object.") from None
    header = list(objects[0][1]) if objects else []
    cells = [(number, [each.get(key) for key in header]) for number, each in objects]
    return Table(file, header, [(number, ["" if cell is None else str(cell) for cell in row]) for number, row in cells])


def read_table(file: Path) -> Table | None:
    """The file's cells, or None if it has no column of image paths."""
    if file.stat().st_size > MAX_BYTES:
        raise InputError(f"{file} is larger than 256 MiB, the limit for a label file.")
    try:
        with file.open(encoding="utf-8-sig", newline="") as stream:
            lines = list(stream)
    except UnicodeDecodeError:
        raise InputError(f"{file} is not in UTF-8. Save it as 'CSV UTF-8'.") from None
    if file.suffix.lower() == ".jsonl":
        table = _json_table(file, lines)
        return None if table.column(*PATH_COLUMNS) is None else table
    starts = islice((index for index, line in enumerate(lines) if line.strip(" \t\r\n,;")), TITLE_LINES)
    for start in starts:
        for delimiter in ",;\t ":
            first = csv.reader([lines[start][: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True)
            cells = [cell.strip() for cell in next(first)]
            if delimiter != " " and len(cells) > 1 and {*map(column_key, cells)} & {*PATH_COLUMNS}:
                (_, header), *records = _records(file, lines, start, delimiter)
                return Table(file, header, records)
            paths = cells[:-1] if delimiter == " " else cells[:1]
            if len(cells) > 1 and any(map(is_image, paths)):
                return Table(file, None, list(_records(file, lines, start, delimiter)))
    return None


def lines_of(table: Table, label_column: str | None) -> list[Line]:
    file, header = table.file, table.header
    path, label = table.column(*PATH_COLUMNS) if header else 0, table.label_column(label_column)
    if path is None or label is None:
        raise InputError(
            f"{file} needs the columns path and {label_column or 'label'}, but has {listed(header or [])}. "
            "Set data.label_column to the one that holds the classes."
        )
    split, lines = table.column("split"), []
    for number, cells in table.records:
        if header and any(cells[len(header) :]):
            raise InputError(f"{file}, line {number} has more cells than the header. Put such text in quotation marks.")
        cells = cells + [""] * (len(header or "..") - len(cells))
        if not cells[path] or "\0" in cells[path] or (split is not None and not cells[split]):
            raise InputError(f"{file}, line {number} has no {'split' if split and not cells[split] else 'path'}.")
        name = unicodedata.normalize("NFC", cells[label])
        lines.append(Line(number, cells[path].replace("\\", "/"), name, None if split is None else cells[split]))
    return lines
