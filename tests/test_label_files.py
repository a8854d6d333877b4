"""Label files as people and publishers save them."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import class_counts, write_classes, write_files

from grlora.config.core import Data
from grlora.data.sources import read_path
from grlora.errors import InputError

NAMES = ["a, b", "cat", "ünï", "猫"]


@pytest.fixture
def images(workplace):
    write_classes(Path("images"), NAMES, 6)
    return read_path(Path("images").absolute())


def pairs():
    return [(file.as_posix(), file.parent.name) for file in sorted(Path("images").glob("*/*"))]


def listing(header="path,label", end="\n", between=","):
    return end.join([header, *(f'"{file}"{between}"{label}"' for file, label in pairs())]) + end


SAVED = {
    "clean": listing,
    "windows": lambda: "\ufeff" + listing(" Path , LABEL", "\r\n").replace("/", "\\"),
    "empty rows": lambda: "\n,\n" + listing(end=",,\n\n,\n").replace('","', '", "'),
    "repeated, with other accents": lambda: (listing() + listing("")).replace("ünï", "u\u0308nï"),
    "semicolons": lambda: listing("path;label", between=";"),
    "tabs": lambda: listing("path\tlabel", between="\t"),
    "title": lambda: 'My "birds", 2026\nExported on Monday; 24 rows\n\n' + listing(),
    "excel's hint": lambda: "sep=;\r\n" + listing('"Path";"Label"', "\r\n", ";"),
    "upper-case paths": lambda: listing("PATH,LABEL").replace("images/", "IMAGES/").replace(".png", ".PNG"),
    "a label in another case": lambda: listing().replace('"cat"', '"Cat"', 2),
    "other column names": lambda: listing("File Name,Class"),
    "old mac lines": lambda: listing(end="\r"),
    "no header": lambda: listing(""),
    "an index column": lambda: listing(",path,label").replace('\n"', '\n7,"'),
}


@pytest.mark.parametrize("saved", SAVED)
def test_a_file_as_people_save_it_is_the_same_data_as_its_folder(saved, images):
    Path("list.csv").write_bytes(SAVED[saved]().encode())
    catalog = read_path(Path("list.csv").absolute())
    assert catalog.fingerprint == images.fingerprint and not catalog.account.left_out


def test_a_csv_can_hold_the_split_and_names_what_it_does_not_list(images):
    lines = [f"{line},{'Test' if '/0.png' in line else 'train'}" for line in listing().splitlines()[1:-1]]
    Path("list.csv").write_text("\n".join(["path,label,split", *lines]))
    catalog = read_path(Path("list.csv"))
    assert [file.name for file in catalog.test.fetch()] == ["0.png"] * 4
    assert catalog.account.left_out == [("images/猫/5.png", "in no label file")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: listing().encode("utf-16"), "not in UTF-8"),
        (lambda: listing().encode("cp1252", "replace"), "not in UTF-8"),
        (lambda: b"", "names no images"),
        (lambda: b"path,label", "no training image"),
        (lambda: b"path,kind\nimages/cat/0.png,cat", "Set data.label_column"),
        (lambda: b"path,label,Label\nimages/cat/0.png,cat,dog", "two columns named label"),
        (lambda: b"path,label\nimages/cat/0.png,a, b", "line 2 has more cells"),
        (lambda: b"path,label\nimages/cat/0.png", "line 2 has no label"),
        (lambda: b'path,label\nimages/cat/0.png,"cat', "quotation marks"),
        (lambda: b"path,label,split\nimages/cat/0.png,cat,fold1", "train, val or test"),
        (lambda: b"path,label\nimages/cat/0.png,cat\nimages/cat/0.png,dog", "line 3 lists images/cat/0.png again"),
        (lambda: b"path,label\nabsent.png,cat", "absent.png"),
    ],
)
def test_a_faulty_file_is_refused_with_its_cause(content, message, images):
    Path("list.csv").write_bytes(content())
    with pytest.raises(InputError, match=message):
        read_path(Path("list.csv"))


PARTS = [(f"part{index % 2}/{index}.png", "cat" if index < 5 else "dog") for index in range(10)]
TABLES = {
    "metadata.csv": "file_name,label\n" + "".join(f"{file},{label}\n" for file, label in PARTS),
    "labels.tsv": "image\tcategory\n" + "".join(f"{file}\t{label}\n" for file, label in PARTS),
    "metadata.jsonl": "".join(json.dumps({"file_name": file, "label": label}) + "\n" for file, label in PARTS),
    "train.txt": "".join(f"{file} {label}\n" for file, label in PARTS),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_label_file_in_the_folder_gives_the_classes(name, tmp_path):
    (write_files(tmp_path, dict(PARTS)) / name).write_text(TABLES[name])
    assert class_counts(read_path(tmp_path)) == {"train": {"cat": 4, "dog": 4}, "test": {"cat": 1, "dog": 1}}


@pytest.mark.parametrize(
    ("name", "column", "fix"),
    [
        ("metadata.csv", "species", "data.label_column=NAME"),
        *((name, "label", name) for name in ("mine.csv", "train_log.csv", "test.csv")),
    ],
)
def test_folders_and_a_file_that_may_disagree_are_refused_with_both_readings(name, column, fix, tmp_path):
    (write_files(tmp_path, dict(PARTS)) / name).write_text(TABLES["metadata.csv"].replace("label", column))
    with pytest.raises(InputError, match=rf"(?s)two ways.*'part0', 'part1'.*{fix}"):
        read_path(tmp_path)
    assert read_path(tmp_path, Data(label_column=column)).class_names == ["cat", "dog"]
    assert read_path(tmp_path, Data(layout="top-folders")).class_names == ["part0", "part1"]


def test_a_file_that_agrees_with_the_folders_changes_nothing(images):
    Path("images/predictions.csv").write_text(listing().replace("images/", ""))
    assert read_path(Path("images")).fingerprint == images.fingerprint


def test_each_split_can_have_its_own_metadata(tmp_path):
    write_files(tmp_path, [f"{split}/{file}" for split in ("train", "test") for file, _ in PARTS])
    for split in ("train", "test"):
        (tmp_path / split / "metadata.csv").write_text(TABLES["metadata.csv"])
    assert class_counts(read_path(tmp_path)) == {split: {"cat": 5, "dog": 5} for split in ("train", "test")}


@pytest.mark.parametrize("hidden", ["path,label\ntest/0.png,-1", "path,label\ntest/0.png,", "path,size\ntest/0.png,1"])
def test_a_test_split_without_labels_gives_way_to_the_validation_split(hidden, tmp_path):
    write_files(tmp_path, ["train/0.png", "train/1.png", "val/0.png", "test/0.png"])
    tables = {"train": "path,label\n0.png,cat\n1.png,dog", "val": "path,label\n0.png,dog", "test": hidden}
    for name, text in tables.items():
        (tmp_path / f"{name}.csv").write_text(text)
    catalog = read_path(tmp_path)
    assert class_counts(catalog)["test"] == {"dog": 1} and "test/0.png" in dict(catalog.account.left_out)


@pytest.mark.parametrize("given", ["clone", "clone/dataset"])
def test_the_grocery_layout_has_its_own_classes_and_splits(given, tmp_path):
    """Uneven folders, lists of `path, label, coarse` with no header, and a validation split that lacks classes."""
    folders = ["Fruit/Apple/Pink-Lady", "Fruit/Apple/Granny-Smith", "Fruit/Kiwi", "Packages/Milk/Oat Milk"]
    lists = {
        split: [(f"{split}/{folder}/{index}.jpg", label) for label, folder in enumerate(present) for index in range(2)]
        for split, present in {"train": folders, "val": folders[:3], "test": folders}.items()
    }
    root = tmp_path / "clone/dataset"
    write_files(root, [*(file for lines in lists.values() for file, _ in lines), "iconic/Fruit/Kiwi/Kiwi_Iconic.jpg"])
    for split, lines in lists.items():
        (root / f"{split}.txt").write_text("".join(f"{file}, {label}, {label // 2}\n" for file, label in lines))
    (root / "classes.csv").write_text("Class Name (str),Class ID (int),Iconic Image Path (str)\nKiwi,2,/iconic/K.jpg\n")
    shutil.copytree(root / "iconic", tmp_path / "clone/sample_images")
    names = ["Pink-Lady", "Granny-Smith", "Kiwi", "Oat Milk"]
    assert class_counts(read_path(tmp_path / given)) == {
        "train": dict.fromkeys(names, 2),
        "val": dict.fromkeys(names[:3], 2),
        "test": dict.fromkeys(names, 2),
    }
