"""Data sets whose classes and splits are given by label files."""

import os
import posixpath
import unicodedata
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from grlora.data.catalog import Account
from grlora.data.label_file import Line, Table, lines_of
from grlora.data.names import assign_splits, split_word
from grlora.data.tree import Placed, Tree
from grlora.errors import InputError, listed

NO_LABEL = ("", "-1")


class _Entry(NamedTuple):
    file: str  # Relative to the data set's folder.
    label: str
    kind: str | None  # Of its split.
    table: Table
    number: int


class _Finder:
    """Finds listed files as Windows and macOS do, which ignore letter case and how an accent is encoded."""

    def __init__(self) -> None:
        self._names = cache(self._list)

    @staticmethod
    def _key(name: str) -> str:
        return unicodedata.normalize("NFC", name).casefold()

    def _list(self, folder: Path) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        for name in os.listdir(folder) if os.path.isdir(folder) else ():  # noqa: PTH112, PTH208
            names.setdefault(self._key(name), []).append(name)
        return names

    def __call__(self, folder: Path, path: str) -> Path | None:
        # Unlike Path's, os.path's tests answer False for a name that is too long.
        if os.path.isfile(folder / path):  # noqa: PTH113
            return folder / path
        for part in Path(path).parts:
            alike = self._names(folder).get(self._key(part), [])
            folder /= alike[0] if len(alike) == 1 else part
        return folder if os.path.isfile(folder) else None  # noqa: PTH113


def named_split(file: Path, root: Path) -> str:
    """The kind of split that a label file's name, or else its folder's, speaks of."""
    parts = [file.stem, *reversed(file.relative_to(root).parts[:-1])]
    return next(filter(None, map(split_word, parts)), "train")


def _kind(table: Table, line: Line, root: Path, is_alone: bool) -> str | None:
    if line.split is None:
        return "train" if is_alone else named_split(table.file, root)
    if (kind := split_word(line.split)) is None:
        raise InputError(f"{table.file}, line {line.number}: the split {line.split!r} must be train, val or test.")
    return kind


def _entries(root: Path, tables: Sequence[Table], label_column: str | None) -> Iterator[_Entry]:
    find, absent = _Finder(), []
    for table in tables:
        folder = table.file.parent
        # Kaggle's train.csv names the files in train/.
        folders = [folder, folder / table.file.stem, folder / "images"]
        for line in lines_of(table, label_column):
            if file := next(filter(None, (find(each, line.path) for each in folders)), None):
                name = Path(os.path.relpath(file, root)).as_posix()
                yield _Entry(name, line.label, _kind(table, line, root, len(tables) == 1), table, line.number)
            else:
                absent.append(line.path)
        if absent:
            raise InputError(
                f"{table.file} lists files that do not exist: {listed(absent)}. Paths start from its folder."
            )


def _folder_names(entries: list[_Entry]) -> dict[str, str]:
    """Lists without a header number their classes. Where each number has a folder to itself, that is its name."""
    if not all(entry.table.header is None and entry.label.isdigit() for entry in entries):
        return {}
    pairs = {(entry.label, posixpath.basename(posixpath.dirname(entry.file))) for entry in entries}
    names = dict(pairs)
    return names if len(pairs) == len(names) == len({*names.values()} - {""}) else {}


def place_by_labels(
    root: Path, tables: Sequence[Table], label_column: str | None, tree: Tree | None
) -> tuple[list[Placed], Account]:
    """Each listed image's class and split. Without a `tree`, the files beside the listed ones are accounted for."""
    entries: dict[str, _Entry] = {}
    for entry in _entries(root, tables, label_column):
        if entries.setdefault(entry.file, entry)[:3] != entry[:3]:
            raise InputError(
                f"{entry.table.file}, line {entry.number} lists {entry.file} again, with another label or split. "
                "Keep one."
            )
    # Published test splits often hide their labels. Anywhere else, a missing one is a slip.
    labelled = {"train"} | {entry.kind for entry in entries.values() if entry.label not in NO_LABEL}
    kept = [entry for entry in entries.values() if entry.kind in labelled]
    if slip := next((entry for entry in kept if not entry.label), None):
        raise InputError(f"{slip.table.file}, line {slip.number} has no label.")
    splits = assign_splits(entry.kind for entry in kept)
    sources = ", ".join(table.file.relative_to(root).as_posix() for table in tables)
    if "train" not in splits:
        raise InputError(f"{root / sources} lists no training image.")
    kept = [entry for entry in kept if entry.kind in splits]
    names = _folder_names(kept)
    placed = [Placed(entry.file, names.get(entry.label, entry.label), splits[entry.kind]) for entry in kept]
    reasons = {
        file: "in no train, val or test split" if entry.kind in labelled else "its split has no labels"
        for file, entry in entries.items()
    }
    origins: dict[str, dict[str, None]] = {}
    for entry in kept:
        origins.setdefault(splits[entry.kind], {})[entry.table.file.relative_to(root).as_posix()] = None
    used = [*(image.file for image in placed), *(table.file.relative_to(root).as_posix() for table in tables)]
    left_out = (tree or _neighbours(root, list(entries))).left_out(used, reasons, "in no label file")
    return placed, Account("label files", {split: ", ".join(files) for split, files in origins.items()}, left_out)


def _neighbours(root: Path, listed_files: list[str]) -> Tree:
    folders = sorted({posixpath.dirname(file) for file in listed_files})
    files = (
        posixpath.join(folder, each.name) for folder in folders for each in os.scandir(root / folder) if each.is_file()
    )
    return Tree(root, tuple(files))
