"""Parquet data sets: labels are matched by name, each row is placed or reported, and nothing needs to fit in memory."""

import json
import tempfile
import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import FROZEN, class_counts, picture, write_files
from hypothesis import given, settings
from hypothesis import strategies as st

from grlora.config.core import Data
from grlora.data.catalog import Spilled
from grlora.data.sources import read_path
from grlora.errors import InputError
from grlora.plan import check, resolve
from grlora.testing import train

PETS = ["cat", "dog", "owl"]


def write(file, labels, names=None, images=None, column="label", **layout):
    """By default each image is a picture of its own. Returns the images."""
    file.parent.mkdir(parents=True, exist_ok=True)
    images = images or [picture([row, *file.name.encode(), *file.parent.name.encode()]) for row in range(len(labels))]
    table = pa.table({"image": [{"bytes": image, "path": None} for image in images], column: labels})
    features = {"huggingface": json.dumps({"info": {"features": {column: {"names": names}}}})} if names else None
    pq.write_table(table.replace_schema_metadata(features), file, **layout)
    return images


def labelled(catalog):
    pairs = ((part.fetch(), part.labels) for part in catalog.splits.values())
    return [(image, catalog.class_names[label]) for pair in pairs for image, label in zip(*pair, strict=True)]


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        ([2, 2, 0], PETS[::-1]),
        ([0, 0, 1], ["cat", "owl"]),
        (["cat", "cat", "owl"], None),
        ([0, 0, 2], None),
        ([[0], [0], [2]], PETS),
        ([0.0, 0.0, 2.0], PETS),
        ([0, 0, 1], ["Cat", "OWL"]),
    ],
)
def test_test_labels_are_matched_by_name(labels, names, tmp_path):
    write(tmp_path / "train.parquet", [0, 1, 2], PETS)
    write(tmp_path / "test.parquet", labels, names)
    assert class_counts(read_path(tmp_path))["test"] == {"cat": 2, "owl": 1}


def test_two_configs_are_matched_by_name_and_classes_keep_the_order_of_their_numbers(tmp_path):
    write(tmp_path / "a/train-0.parquet", [0, 1, 1], ["zebra", "cat"])
    write(tmp_path / "b/train-0.parquet", [0, 1, 2], ["cat", "zebra", "owl"])
    write(tmp_path / "b/test-0.parquet", [0], ["cat", "zebra", "owl"])
    catalog = read_path(tmp_path)
    assert catalog.class_names == ["zebra", "cat", "owl"]
    assert class_counts(catalog)["train"] == {"zebra": 2, "cat": 3, "owl": 1}


@pytest.mark.parametrize(
    ("others", "origins", "left_out"),
    [
        (["dev-0", "test-0"], {"val": "dev-0", "test": "test-0"}, []),
        (["eval-0"], {"test": "eval-0"}, []),
        (["validation-0", "eval-0"], {"val": "validation-0", "test": "eval-0"}, []),
        (["test-0", "extra-0"], {"test": "test-0"}, ["extra-0"]),
        (["Testing/0", "train_extra", "challenge"], {"test": "Testing/0"}, ["challenge", "train_extra"]),
        (["val", "test", "dev"], {"val": "val", "test": "test"}, ["dev"]),
    ],
)
def test_each_file_is_in_a_named_split_or_reported(others, origins, left_out, tmp_path):
    for name in ["train-0", *others]:
        write(tmp_path / f"{name}.parquet", [0, 1])
    account = read_path(tmp_path).account
    assert account.origins == {split: f"{name}.parquet" for split, name in (origins | {"train": "train-0"}).items()}
    assert [each.name for each in account.left_out] == [f"{name}.parquet" for name in left_out]


@pytest.mark.parametrize(
    "hidden", [{"labels": [-1, -1]}, {"labels": pa.nulls(2, pa.int64())}, {"labels": [0, 1], "column": "id"}]
)
def test_a_test_split_without_labels_gives_way_to_the_validation_split(hidden, tmp_path):
    write(tmp_path / "train.parquet", [0, 1, -1], PETS)
    write(tmp_path / "validation.parquet", [1], PETS)
    write(tmp_path / "test.parquet", **hidden)
    catalog = read_path(tmp_path)
    assert class_counts(catalog) == {"train": {"cat": 1, "dog": 1}, "test": {"dog": 1}}
    assert catalog.account.left_out == [("test.parquet", "it has no labels"), ("train.parquet: 1 row(s)", "no label")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"labels": [[0, 1], [1]]}, "needs one class"),
        ({"labels": [{"id": 0}, {"id": 1}]}, "needs one class"),
        ({"labels": [0, 3], "names": PETS}, "names only 3 classes"),
        ({"labels": [0, 1], "column": "species"}, "Set data.label_column"),
        ({"labels": [0, 1], "images": [None, None]}, "every image's bytes"),
    ],
)
def test_a_faulty_file_is_refused_with_its_cause(content, message, tmp_path):
    write(tmp_path / "train.parquet", **content)
    with pytest.raises(InputError, match=message):
        read_path(tmp_path)


def test_a_cut_file_a_broken_image_and_a_second_reading_are_named(tmp_path):
    file = tmp_path / "train.parquet"
    write(file, [0, 0, 1, 1], images=[picture(0), picture(1), b"junk", picture(2)], column="species")
    with pytest.raises(InputError, match=r"train\.parquet, row 3: not an image"):
        check(resolve("folder", FROZEN | {"data.path": str(tmp_path), "data.label_column": "species"}))
    with pytest.raises(InputError, match="two ways"):
        read_path(write_files(tmp_path, ["cat/0.png", "cat/1.png", "dog/0.png"]))
    assert read_path(tmp_path, Data(layout="top-folders")).class_names == ["cat", "dog"]
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(InputError, match="not a whole Parquet file"):
        read_path(file)


NAMES = st.sampled_from(["train-1", "b/train-0", "test-0", "test/1", "dev-0", "validation", "eval", "extra-0", "other"])
CONTENTS = st.tuples(st.permutations(PETS), st.lists(st.integers(-1, 2), min_size=1, max_size=9), st.integers(1, 5))


@settings(max_examples=100)
@given(st.dictionaries(NAMES, CONTENTS, max_size=5))
def test_each_row_of_any_set_is_used_once_with_its_own_class_or_reported(files):
    files |= {"train-0": (PETS, [0, 1, 2] * 2, 4)}
    with tempfile.TemporaryDirectory() as folder:
        written = {
            f"{name}.parquet": (
                write(Path(folder, f"{name}.parquet"), labels, names, row_group_size=group),
                labels,
                names,
            )
            for name, (names, labels, group) in files.items()
        }
        catalog = read_path(Path(folder))
        found, reported = labelled(catalog), dict(catalog.account.left_out)
    expected = []
    for name, (images, labels, names) in written.items():
        if name not in reported:
            expected += [(image, names[label]) for image, label in zip(images, labels, strict=True) if label >= 0]
            assert (-1 in labels) == (f"{name}: {labels.count(-1)} row(s)" in reported)
    assert Counter(found) == Counter(expected)


def test_a_task_that_is_kept_on_disk_trains_alike(tmp_path, monkeypatch):
    write(tmp_path / "data/all.parquet", [0, 1, 2] * 10, row_group_size=7)
    config = resolve("folder", {"data.path": str(tmp_path / "data"), "method": "gpm", "train.epochs": 1})
    held = train(config, tmp_path / "held")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("grlora.data.parquet.MEMORY_BYTES", 300)
    assert isinstance(read_path(tmp_path / "data").train.fetch()[-1], Spilled)
    assert train(config, tmp_path / "spilled")["training"] == held["training"]


@pytest.mark.slow
def test_a_task_of_over_two_gib_is_read_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    count, padding = 2300, bytes(2**20)  # Decoders ignore what follows a PNG's end.
    file, schema = tmp_path / "data/train.parquet", pa.schema({"image": pa.binary(), "label": pa.int64()})
    write(tmp_path / "data/test.parquet", [0, 1])
    with pq.ParquetWriter(file, schema, write_batch_size=8, use_dictionary=False) as writer:
        for rows in np.array_split(np.arange(count), 10):
            writer.write_table(pa.table([[picture(row) + padding for row in rows], rows % 2], schema=schema))
    tracemalloc.start()
    result = train(resolve("folder", FROZEN | {"data.path": str(file.parent), "data.tasks": 1}), tmp_path / "run")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result["tasks_done"] == 1 and len(read_path(file.parent).train) == count and peak < 2**30
