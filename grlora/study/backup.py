"""A second copy of a study's description and rows, from which a damaged or missing one is read."""

import gzip
import json
import zlib
from dataclasses import fields, replace
from typing import Any

from grlora.config.former import ADDED, former_head_keys
from grlora.plan.stored import without_folders
from grlora.store.folder import Folder
from grlora.study.files import FORMAT, PLUGINS, STUDY
from grlora.study.rows import Row

BACKUP = "backup.json.gz"


def row_file(number: int) -> str:
    return f"{number:05d}.json"


def stored_form(row: Row) -> dict[str, Any]:
    return {field.name: getattr(row, field.name) for field in fields(row) if field.name != "catalogue"}


def write_backup(folder: Folder, description: dict[str, Any], rows: list[Row]) -> None:
    content = {"study": description, "rows": list(map(stored_form, rows))}
    folder.write(BACKUP, gzip.compress(json.dumps(content).encode(), compresslevel=1))


def _read_backup(folder: Folder) -> dict[str, Any]:
    try:
        return dict(json.loads(gzip.decompress(folder.read(BACKUP))))
    except (FileNotFoundError, gzip.BadGzipFile, EOFError, zlib.error, ValueError):
        return {"rows": []}


def read_description(folder: Folder) -> dict[str, Any] | None:
    """The content of `study.json`, or None if the folder holds no study."""
    if not (folder.has(STUDY) or folder.has(BACKUP)):
        return None
    try:
        folder.read_json(STUDY)
    except (FileNotFoundError, ValueError):
        if description := _read_backup(folder).get("study"):
            return dict(description)
    return folder.read_versioned(STUDY, FORMAT)


def read_rows(folder: Folder) -> tuple[list[Row], set[int]]:
    """The rows, and the numbers of those whose own file needs writing again. One that is in neither is planned anew."""
    found = {}
    for name in (folder / "rows").names():
        if name.removesuffix(".json").isdecimal():
            try:
                row = Row(**(folder / "rows").read_json(name))
            except (ValueError, TypeError):
                continue
            found[row.number] = row
    copies = {each["number"]: Row(**each) for each in _read_backup(folder)["rows"] if each["number"] not in found}
    return sorted(map(_migrated, (found | copies).values()), key=lambda row: row.number), set(copies)


def _migrated(row: Row) -> Row:
    if "code" in row.inputs:  # Format 1 has no digest of the code.
        return row
    settings, values = without_folders(ADDED | row.settings), without_folders(row.values)
    return replace(row, settings=settings, values=values, head_keys=former_head_keys(row.settings))


def read_sources(folder: Folder) -> dict[str, str]:
    """The plug-in files that the study holds, by name. The rows have their digests."""
    names = (name for name in (folder / PLUGINS).names() if name.endswith(".py"))
    return {name: (folder / PLUGINS).read(name).decode(errors="replace") for name in names}
