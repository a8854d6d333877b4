"""Data sets given as a CSV file of paths and labels."""

import csv
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from grlora.data.catalog import Catalog
from grlora.data.folders import SPLIT_NAMES, catalog_of
from grlora.errors import InputError, listed


class _Line(NamedTuple):
    file: Path
    label: str
    split: str


def _records(listing: Path) -> Iterator[tuple[int, list[str]]]:
    with listing.open(encoding="utf-8-sig", newline="") as stream:
        reader = csv.reader(stream, skipinitialspace=True, strict=True)
        try:
            yield from (
                (reader.line_num, [cell.strip() for cell in cells]) for cells in reader if "".join(cells).strip()
            )
        except UnicodeDecodeError:
            raise InputError(f"{listing} is not in UTF-8. Save it as 'CSV UTF-8'.") from None
        except csv.Error as error:
            raise InputError(f"{listing}, line {reader.line_num}: {error}. Check its quotation marks.") from None


def _lines(listing: Path) -> list[_Line]:
    records = _records(listing)
    header = [name.lower() for name in next(records, (0, []))[1]]
    if header.count("path") != 1 or header.count("label") != 1 or header.count("split") > 1:
        raise InputError(
            f"The first line of {listing} must name the columns path and label, once each and separated by commas. "
            f"It has {listed(header) or 'nothing'}."
        )
    lines: dict[Path, _Line] = {}
    for number, cells in records:
        where, values = f"{listing}, line {number}", dict(zip(header, cells, strict=False))
        if any(cells[len(header) :]):
            raise InputError(f"{where} has more cells than the first line. Put text with a comma in quotation marks.")
        if empty := [name for name in ("path", "label", "split") if name in header and not values.get(name)]:
            raise InputError(f"{where} has no {empty[0]}.")
        if (split := SPLIT_NAMES.get(values.get("split", "train").lower())) is None:
            raise InputError(f"{where}: the split {values['split']!r} must be train, val or test.")
        file = listing.parent / values["path"].replace("\\", "/")
        line = _Line(file, unicodedata.normalize("NFC", values["label"]), split)
        if lines.setdefault(file, line) != line:
            raise InputError(f"{where} lists {values['path']} again, with another label or split. Keep one.")
    return list(lines.values())


def listed_files(listing: Path) -> list[Path]:
    files = [line.file for line in _lines(listing)]
    if absent := [file for file in files if not file.is_file()]:
        raise InputError(
            f"{listing} lists files that do not exist: {listed(absent)}. Paths start from its folder, "
            "and an accent must be encoded as in the file's name (macOS and Linux differ)."
        )
    return files


def read_listing(listing: Path) -> Catalog:
    found: dict[str, dict[str, list[Path]]] = {}
    for file, label, split in sorted(_lines(listing)):
        found.setdefault(split, {}).setdefault(label, []).append(file)
    if "train" not in found:
        raise InputError(f"{listing} lists no training image.")
    return catalog_of(found, listing)
