"""Data sets stored as Parquet files in the Hugging Face layout. No file needs to fit in memory."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from grlora.data.catalog import Account, Catalog, Encoded, LeftOut, Samples, Spilled, digest
from grlora.data.names import assign_splits, match_classes, split_word
from grlora.data.tree import Tree
from grlora.errors import InputError, listed
from grlora.store.cache import cache_folder

IMAGE_COLUMNS = ("image", "img")
LABEL_COLUMNS = ("label", "fine_label", "labels")
PIECE_BYTES = 2**25
MEMORY_BYTES = 2**28  # Of encoded images from one read. The rest go to a temporary file.


def _open(file: Path) -> pq.ParquetFile:
    return pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)


def image_column(file: Path) -> str | None:
    try:
        names = pq.read_schema(file).names
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{file} is not a whole Parquet file ({error}). Download or write it again.") from None
    return next((name for name in IMAGE_COLUMNS if name in names), None)


def _images(file: Path, column: str, rows: np.ndarray) -> Iterator[bytes]:
    """The images at the ascending `rows`. Row groups that hold none of them are not read."""
    with _open(file) as table:
        start = 0
        for group in range(table.num_row_groups):
            facts = table.metadata.row_group(group)
            stop = start + facts.num_rows
            if np.searchsorted(rows, start) < np.searchsorted(rows, stop):
                size = int(np.clip(PIECE_BYTES * facts.num_rows // max(facts.total_byte_size, 1), 1, 512))
                for batch in table.iter_batches(size, [group], [column], use_threads=False):
                    wanted = rows[slice(*np.searchsorted(rows, [start, start + len(batch)]))] - start
                    for cell in batch[column].take(wanted).to_pylist():
                        if not isinstance(image := cell.get("bytes") if isinstance(cell, dict) else cell, bytes):
                            raise InputError(f"Column {column!r} of {file} must hold every image's bytes.")
                        yield image
                    start += len(batch)
            start = stop


@dataclass
class _Shard:
    """One file's labelled rows."""

    name: str
    file: Path
    column: str
    rows: np.ndarray
    values: list[Any]  # The label column at those rows.
    declared: list[str]  # The names that the file gives to numbered labels.
    unlabelled: int


def _declared_names(schema: pa.Schema, column: str) -> list[str]:
    try:
        feature = json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]
        return [str(name) for name in feature.get("feature", feature)["names"]]
    except (TypeError, KeyError, ValueError, AttributeError):
        return []


def _label(cell: Any, file: Path) -> Any:
    """The cell's one label, or None if it has none."""
    if isinstance(cell, list) and len(cell) < 2:
        cell = cell[0] if cell else None
    if not isinstance(cell, str | int | float | None):
        raise InputError(f"{file} has the label {str(cell)[:40]}. Each image needs one class, as a number or a name.")
    return None if cell in (None, -1, "") or cell != cell else cell


def _shard(root: Path, name: str, label_column: str | None) -> _Shard:
    file = root / name
    with _open(file) as table:
        schema, candidates = table.schema_arrow, [label_column] if label_column else LABEL_COLUMNS
        column = next((each for each in candidates if each in schema.names), None)
        if column is None and _kind(name) in ("train", None):
            raise InputError(
                f"{file} has no column {' or '.join(candidates)}, only {listed(schema.names)}. "
                "Set data.label_column to the one that holds the classes."
            )
        cells = table.read([column])[0].to_pylist() if column else [None] * table.metadata.num_rows
    labels = [_label(cell, file) for cell in cells]
    rows = np.flatnonzero([label is not None for label in labels])
    declared = _declared_names(schema, column or "")
    values = [labels[row] for row in rows]
    return _Shard(name, file, str(image_column(file)), rows, values, declared, len(labels) - len(rows))


def _kind(name: str) -> str | None:
    return next(filter(None, map(split_word, reversed(name.split("/")))), None)


def _class_names(shard: _Shard, shards: Sequence[_Shard]) -> list[str]:
    """Each row's class. A file that names none of its numbers follows the others, if they agree."""
    declared = shard.declared
    if not declared and not all(isinstance(value, str) for value in shard.values):
        lists = {tuple(other.declared) for other in shards if other.declared}
        if len(lists) > 1:
            raise InputError(f"{shard.file} has no names for its labels, and the other files disagree on them.")
        declared = list(next(iter(lists), ()))
    names = dict(enumerate(declared))
    if names and (strange := [value for value in shard.values if not isinstance(value, str) and value not in names]):
        raise InputError(f"{shard.file} has the label {strange[0]!r}, but names only {len(names)} classes.")
    return [names.get(value, str(value)) for value in shard.values]


def _samples(shards: Sequence[_Shard], labels: list[int]) -> Samples:
    digests = [digest(image) for shard in shards for image in _images(shard.file, shard.column, shard.rows)]
    owners = np.repeat(np.arange(len(shards)), [len(shard.rows) for shard in shards])
    rows_in_file = np.concatenate([shard.rows for shard in shards])

    def read(rows: np.ndarray) -> list[Encoded]:
        distinct, places = np.unique(rows, return_inverse=True)
        found: list[Encoded] = []
        held, spill = 0, None
        for owner in np.unique(owners[distinct]):
            shard = shards[owner]
            for image in _images(shard.file, shard.column, rows_in_file[distinct[owners[distinct] == owner]]):
                if (held := held + len(image)) <= MEMORY_BYTES:
                    found.append(image)
                    continue
                # It has no name, so it goes with its last image. The system's own folder is often in memory.
                spill = spill or tempfile.TemporaryFile(dir=cache_folder())  # noqa: SIM115
                found.append(Spilled(spill, spill.tell(), len(image)))
                spill.write(image)
        if spill:
            spill.flush()
        return [found[place] for place in places]

    return Samples.of(labels, digests, read, lambda row: f"{shards[owners[row]].file}, row {rows_in_file[row] + 1}")


def _kinds(tables: Sequence[str]) -> dict[str, str | None]:
    """Files whose names say nothing are for training, unless others are named for it. One file is split by itself."""
    kinds = {name: _kind(name) if len(tables) > 1 else None for name in tables}
    return kinds if "train" in kinds.values() else {name: kind or "train" for name, kind in kinds.items()}


def read_parquet(tree: Tree, tables: Sequence[str], label_column: str | None) -> Catalog:
    """`tables` are the tree's Parquet files that hold images."""
    kinds = _kinds(tables)
    shards = [_shard(tree.root, name, label_column) for name in tables if kinds[name] not in (None, "extra")]
    reasons = dict.fromkeys(tables, "in no train, val or test split")
    reasons |= {shard.name: "it has no labels" for shard in shards if not shard.values}
    splits = assign_splits(kinds[shard.name] for shard in shards if shard.values)
    if "train" not in splits:
        raise InputError(f"{tree.root} has no training file with labels. Name it train-*.parquet.")
    shards = [shard for shard in shards if shard.values and kinds[shard.name] in splits]
    by_split = {split: [shard for shard in shards if kinds[shard.name] == kind] for kind, split in splits.items()}

    left_out = tree.left_out((shard.name for shard in shards), reasons, "not in a Parquet file")
    left_out += [LeftOut(f"{each.name}: {each.unlabelled:,} row(s)", "no label") for each in shards if each.unlabelled]
    origins = {split: ", ".join(shard.name for shard in parts) for split, parts in by_split.items()}
    account = Account("Parquet files", origins, left_out)
    found = {
        split: [name for each in parts for name in _class_names(each, shards)] for split, parts in by_split.items()
    }
    classes = match_classes(found, tree.root, account.notes)
    # Classes keep the order of their numbers, on which the field's class orders are built.
    values = [value for shard in by_split["train"] for value in shard.values]
    first_values = dict(zip(reversed(found["train"]), reversed(values), strict=True))
    names = sorted(
        set(classes.values()), key=lambda name: (isinstance(first_values[name], str), first_values[name], name)
    )
    label_of = {name: label for label, name in enumerate(names)}
    samples = {split: _samples(by_split[split], [label_of[classes[name]] for name in found[split]]) for split in found}
    return Catalog.from_splits(names, samples, account)
