"""Data sets stored as Parquet files in the Hugging Face layout."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds

from grlora.data.catalog import Catalog, Encoded, Samples, digest
from grlora.data.folders import SPLIT_NAMES
from grlora.errors import InputError

IMAGE_COLUMNS = ("image", "img")
LABEL_COLUMNS = ("label", "fine_label", "labels")


def _column(schema: pa.Schema, candidates: Sequence[str], root: Path) -> str:
    for name in candidates:
        if name in schema.names:
            return name
    raise InputError(f"The Parquet files in {root} have no column {' or '.join(candidates)}, only {schema.names}.")


def _split_of(file: Path, root: Path) -> str:
    words = re.split(r"[^a-z]+", str(file.relative_to(root)).lower())  # A file given alone has none, and is split.
    return next((SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES), "train")


def _samples(dataset: ds.Dataset, column: str, labels: list[int], root: Path) -> Samples:
    is_struct = pa.types.is_struct(dataset.schema.field(column).type)
    content = {"bytes": ds.field(column, "bytes") if is_struct else ds.field(column)}
    digests: list[int] = []
    for batch in dataset.to_batches(columns=content, batch_size=1024, batch_readahead=1, fragment_readahead=1):
        images = batch["bytes"].to_pylist()
        if not all(isinstance(image, bytes) for image in images):
            raise InputError(f"Column {column!r} of the Parquet files in {root} must hold every image's bytes.")
        digests += map(digest, images)

    def read(rows: np.ndarray) -> list[Encoded]:
        return list(dataset.take(rows, columns=content)["bytes"].to_pylist())

    return Samples.of(labels, digests, read)


def read_parquet(root: Path, files: Sequence[Path]) -> Catalog:
    by_split: dict[str, list[str]] = {}
    for file in files:
        by_split.setdefault(_split_of(file, root), []).append(str(file))
    if "train" not in by_split:
        raise InputError(f"{root} has no training file. Name it train-*.parquet.")
    datasets = {split: ds.dataset(paths, format="parquet") for split, paths in by_split.items()}
    schema = datasets["train"].schema
    image_column, label_column = _column(schema, IMAGE_COLUMNS, root), _column(schema, LABEL_COLUMNS, root)
    values = {split: dataset.to_table([label_column])[0].to_pylist() for split, dataset in datasets.items()}

    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    declared = dict(enumerate(features.get(label_column, {}).get("names", [])))
    classes = sorted(set(values["train"]) - {None, -1})
    label_of = {value: label for label, value in enumerate(classes)}
    splits = {}
    for split, dataset in datasets.items():
        if strange := set(values[split]) - label_of.keys():
            raise InputError(
                f"The {split} split in {root} has the label {strange.pop()!r}, which is no training class."
            )
        splits[split] = _samples(dataset, image_column, [label_of[value] for value in values[split]], root)
    return Catalog.from_splits([str(declared.get(value, value)) for value in classes], splits)
