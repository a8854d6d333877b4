"""Folders as people and publishers lay them out: each file is placed or reported, and nothing is guessed."""

import os
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import pytest
from helpers import FROZEN, class_counts, options, write_classes, write_digits, write_files
from hypothesis import given, settings
from hypothesis import strategies as st

from grlora import load
from grlora.config.core import Data
from grlora.data.sources import read_path
from grlora.data.stream import build_stream
from grlora.errors import InputError
from grlora.plan import check, data_summary, resolve
from grlora.testing import CPU, TINY_VIT, result_of, train


def pets(*folders, count=2):
    return [f"{folder}{name}/{index}.png" for folder in folders for name in ("cat", "dog") for index in range(count)]


def sizes(catalog):
    return {split: len(samples) for split, samples in catalog.splits.items()}


@pytest.mark.parametrize(
    "folders",
    [
        ("Training/", "Testing/"),
        ("train/", "testing/"),
        ("seg_train/seg_train/", "seg_test/seg_test/"),
        ("TrainSet/", "TestSet/"),
        ("train2017/", "val2017/"),
        ("archive/Train Data/", "archive/Test Data/"),
        ("train/images/", "eval/images/"),
    ],
)
def test_splits_are_not_taken_for_classes(folders, tmp_path):
    catalog = read_path(write_files(tmp_path, pets(folders[0], count=3) + pets(folders[1])))
    assert class_counts(catalog) == {"train": {"cat": 3, "dog": 3}, "test": {"cat": 2, "dog": 2}}
    assert not catalog.account.left_out


@pytest.mark.parametrize("folder", ["images/", "Data/photos/", "wrapped/"])
def test_a_folder_that_only_wraps_the_classes_is_not_one(folder, tmp_path):
    assert read_path(write_files(tmp_path / "wrapped", pets(folder))).class_names == ["cat", "dog"]


@pytest.mark.parametrize("names", [["train", "apple"], ["train"], ["test_tube", "bullet_train"], ["Test", "tram"]])
def test_a_class_can_have_a_splits_name(names, tmp_path):
    catalog = read_path(write_files(tmp_path, [f"{name}/{index}.png" for name in names for index in range(5)]))
    assert catalog.class_names == sorted(names) and not catalog.account.left_out


def test_classes_named_like_splits_inside_splits(tmp_path):
    files = [f"{split}/{name}/0.png" for split in ("train", "test") for name in ("train", "apple")]
    assert class_counts(read_path(write_files(tmp_path, files)))["test"] == {"apple": 1, "train": 1}


@pytest.mark.parametrize(
    ("files", "top", "inner"),
    [
        (pets("part0/", "part1/"), ["part0", "part1"], ["cat", "dog"]),
        (pets("2024/"), ["2024"], ["cat", "dog"]),
        ([*pets("train/pets/"), "train/owl/0.png", "train/owl/1.png"], ["owl", "pets"], ["cat", "dog", "owl"]),
        (pets("indoor/", "outdoor/", "test/"), ["indoor", "outdoor", "test"], ["cat", "dog"]),
    ],
)
def test_nested_folders_are_refused_with_both_readings(files, top, inner, tmp_path):
    with pytest.raises(InputError, match="two ways") as refusal:
        read_path(write_files(tmp_path, files))
    assert all(repr(name) in str(refusal.value) for name in top + inner)
    assert read_path(tmp_path, Data(layout="top-folders")).class_names == top
    assert read_path(tmp_path, Data(layout="inner-folders")).class_names == inner


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["train/0.png", "train/1.png", "test/0.png"], "splits whose images have no labels"),
        (["cat/train/0.png", "cat/test/0.png", "dog/train/0.png", "dog/test/0.png"], "two ways"),
        ([*pets(""), "train/steam/0.png"], "two ways"),
        ([*pets("train/"), "test/owl/0.png"], "no training image: 'owl'"),
        (["cat/0.dng", "dog/0.dng"], r"not an image type \(.dng\)"),
        ([os.fsdecode(b"caf\xe9/0.png"), "tea/0.png"], "not named in UTF-8"),
    ],
)
def test_what_cannot_be_read_in_one_way_is_refused(files, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_path(write_files(tmp_path, files))


def test_what_no_split_takes_is_named(workplace, grlora):
    others = ["train/owl/0.dng", "train/cat/notes.txt", "train/cat/IMG_1", "train/loose.png", "extra/cat/0.png"]
    others += ["predict/0.png", "train/cat/.DS_Store", "train/cat/._0.png", os.fsdecode(b"train/dog/\xe9.xmp")]
    root = write_files("data", pets("train/", "test/", "dev/") + others)
    (root / "train/dog/up").symlink_to("..")
    (root / "train/dog/gone.png").symlink_to("nowhere")
    catalog = read_path(root)
    assert sizes(catalog) == {"train": 4, "val": 4, "test": 4}
    assert {each.name for each in catalog.account.left_out} == {*others, "train/dog/up/", "train/dog/gone.png"}
    status, output, _ = grlora("data", "data")
    assert status == 0 and "11 file(s) left out" in output and "train/owl/0.dng: not an image type (.dng)" in output
    assert ["cat", "2", "2", "2"] in [line.split() for line in output.splitlines()]
    status, output, _ = grlora("train", *options(FROZEN | {"data.path": "data"}))
    assert output.startswith("Data: 2 classes; 4 training, 4 validation, 4 test images; 11 file(s) left out: ")


def test_splits_match_their_classes_by_name(tmp_path):
    files = ["train/Café/0.png", "train/a/0.png", "train/A/0.png", "test/cafe\u0301/0.png", "test/a/0.png"]
    catalog = read_path(write_files(tmp_path, files))
    assert catalog.class_names == ["A", "Café", "a"] and class_counts(catalog)["test"] == {"Café": 1, "a": 1}


@pytest.mark.parametrize(("split", "word"), [("test", "test"), ("val", "validation")])
@pytest.mark.parametrize("target", ["train/cat/copy.png", "train/dog/renamed.jpg"])
def test_copies_of_training_images_are_counted_and_stay(split, word, target, workplace, grlora):
    root = write_files("data", pets("train/", "val/", "test/"))
    shutil.copy(root / split / "cat/1.png", root / target)
    assert sizes(read_path(root)) == {"train": 5, "val": 4, "test": 4}
    assert f"1 {word} image(s) are copies" in data_summary(resolve("folder", {"data.path": "data"}))
    assert f"data/{split}/cat/1.png" in grlora("data", "data")[1]


def test_a_changed_file_is_read_again(tmp_path):
    first = read_path(write_files(tmp_path, pets("")))
    assert read_path(tmp_path) is first
    assert read_path(write_files(tmp_path, pets("")[::-1])).fingerprint != first.fingerprint


FOLDERS = st.sampled_from(["train", "Test", "val", "extra", "images", "cat", "dog", "test_tube", ".git", "a b"])
FILES = st.sampled_from(["0.png", "1.JPG", "2.jpeg", "3.dng", "notes.txt", "labels.csv", ".hidden.png", "raw"])
PATHS = st.builds(lambda folders, file: "/".join([*folders, file]), st.lists(FOLDERS, max_size=3), FILES)


@settings(max_examples=300)
@given(
    st.sets(PATHS, max_size=6),
    st.sampled_from([[], [""], ["train/", "test/"], ["data/Training/", "data/dev/"]]),
    st.sampled_from(["auto", "top-folders", "inner-folders"]),
)
def test_each_file_of_any_tree_is_used_once_or_reported(strays, splits, layout):
    files = sorted({*strays, *pets(*splits)})
    with tempfile.TemporaryDirectory() as folder:
        try:
            catalog = read_path(write_files(folder, files), Data(layout=layout))
        except InputError:
            assert strays or not splits
            return
    found = Counter()
    for samples in catalog.splits.values():
        for file, label in zip(samples.fetch(), samples.labels, strict=True):
            found[file.relative_to(folder).as_posix()] += 1
            assert catalog.class_names[label] in file.parts
    for name, _ in catalog.account.left_out:
        found.update(file for file in files if file == name or (name.endswith("/") and file.startswith(name)))
    assert found == Counter(files)


def test_tasks_without_validation_images_stay_out_of_the_validation_mean(workplace):
    for split, names in {"train": "abcd", "test": "abcd", "val": "c"}.items():
        write_classes(Path("data", split), list(names), 4, seed=len(split))
    given = {"data.path": "data", "data.order": "natural"}
    validation = train(resolve("folder", FROZEN | given), "run")["validation"]
    assert validation["accuracy_matrix"] == [[None], [None, 100]] and validation["metrics"]["last"] == 100
    with pytest.raises(InputError, match="validation images of every task"):
        check(resolve("folder", TINY_VIT | given | {"train.schedule": "plateau"}))


@pytest.mark.parametrize("second", ["abcd", "abxy", "ABCD"])
def test_domains_are_scored_by_class_name(second, workplace):
    for seed, (domain, names) in enumerate({"photo": "abcd", "sketch": second}.items()):
        write_classes(Path("data", domain), [f"{name.lower()}s" for name in names], 10, seed)
        for name in filter(str.isupper, names):
            Path("data", domain, f"{name.lower()}s").rename(Path("data", domain, f"{name}s"))
    given = FROZEN | {"data.path": "data", "data.datasets": ["photo", "sketch"]}
    with pytest.raises(InputError, match=r"data\.stream=domains"):
        check(resolve("folder", given | {"data.stream": "datasets"}))
    assert train(resolve("folder", given | {"data.stream": "domains"}), "run")["metrics"]["last"] == 100
    assert load("run").predict("data/photo/bs/0.png")[0].label.lower() == "bs"


@pytest.mark.parametrize("preset", [[], ["--preset", "quick"]])
def test_the_toy_presets_limits_never_apply_to_a_users_images(preset, grlora):
    write_digits("data", count=60)
    output = grlora("train", *preset, *options(FROZEN | {"data.path": "data", "data.tasks": 2}), "--output", "run")[1]
    assert output.startswith("Data: 4 classes; 192 training, 48 test images;")


def test_a_study_file_and_learn_take_all_of_a_users_images(study, grlora):
    write_digits("data", count=60)
    study({"set": FROZEN | {"data.path": "data"}})
    assert study.output.startswith("Data: 4 classes; 172 training, 20 validation, 48 test images;")
    study({"set": FROZEN}, "digits")
    assert "192 training, 48 test images;" in grlora("learn", "digits", "--data", "data", "--output", "more")[1]


@pytest.mark.parametrize("name", ["010", "no", "001", "1.10", "1e3", "null", "2020-01-01", "1_000", "12:30", "~"])
def test_class_names_stay_as_typed(name, grlora, study):
    write_classes(Path("data"), [name, "8", "1", "False"], 3)
    arguments = [*options(FROZEN | {"data.path": "data"}), "--set", f"data.task_classes=[[1, 8], [{name}]]"]
    assert grlora("train", *arguments, "--output", "run")[0] == 0
    assert result_of("run")["task_classes"] == [["1", "8"], [name]]
    Path("mine.yaml").write_text(f"set:\n  data:\n    path: data\n    order: [{name}, 8]\n")
    assert grlora("train", "mine.yaml", *options(FROZEN), "--output", "ordered")[0] == 0
    assert [task.class_names for task in build_stream(load("ordered").config.replace({"data.path": "data"}), CPU)] == [
        [name],
        ["8"],
    ]
