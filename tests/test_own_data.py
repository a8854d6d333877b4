"""A user's own images in, and a usable model out."""

import base64
import csv
import io
import json
import shutil
import sys
import urllib.request
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import options, tiny, write_classes
from PIL import Image
from safetensors.torch import load_file, save_file
from services import free_port, mlflow_runs

from grlora import load
from grlora.backbones.pretrained import load_vit
from grlora.data.sources import read_path
from grlora.data.stream import build_stream
from grlora.errors import InputError
from grlora.plan import check, resolve
from grlora.testing import CPU, TINY_VIT, train

NAMES = ["a, b", "cat", "ünï", "猫"]


@pytest.fixture
def images(workplace):
    write_classes(Path("images"), NAMES, 6)
    return read_path(Path("images").absolute())


def test_every_unreadable_image_is_named_before_training(images, grlora):
    Image.effect_noise((200, 200), 60).save(whole := io.BytesIO(), "JPEG")
    broken = {"cut.JPG": whole.getvalue()[:-3000], "empty.png": b"", "phone.HEIC": b"ftypheic"}
    for name, content in broken.items():
        Path("images/cat", name).write_bytes(content)
    status, _, errors = grlora(
        "study", "rank_sweep", "--preset", "folder", *options(TINY_VIT | {"data.path": "images"})
    )
    assert status == 2 and all(name in errors for name in broken) and not Path("runs").exists()


def test_copies_of_an_image_stay_on_one_side_of_each_split(images):
    for file in list(Path("images").glob("*/*")):
        shutil.copy(file, file.with_name(f"{file.stem}-copy.png"))
    for changes in ({"data.validation": 0.2}, {"data.train_per_class": 5, "data.val_per_class": 4}):
        for task in build_stream(resolve("folder", changes | {"data.path": "images"}), CPU):
            parts = [{file.read_bytes() for file in part.store.fetch()} for part in (task.train, task.val, task.test)]
            assert len(set().union(*parts)) == sum(map(len, parts))


def test_very_unbalanced_classes_are_all_learnt(workplace):
    for name, count in {"many": 150, "few": 3, "some": 12, "one": 1}.items():
        write_classes(Path("images"), [name], count, seed=count)
    tasks = [["many", "few"], ["some", "one"]]
    result = train(resolve("folder", TINY_VIT | {"data.path": "images", "data.task_classes": tasks}), "run")
    assert result["metrics"]["last"] == 100
    assert [each.label for each in load("run").predict(["images/few/0.png", "images/one/0.png"])] == ["few", "one"]


def test_a_single_array_is_one_image_and_transparency_is_white(tmp_path):
    train(tiny(), tmp_path)
    model, pixels = load(tmp_path), np.zeros((20, 20, 4), np.uint8)
    pixels[5:15, 8:12, 3] = 255
    on_white = np.repeat(255 - pixels[:, :, 3:], 3, axis=2)
    assert model.predict(pixels) == model.predict([on_white]) != model.predict(pixels[:, :, :3])


@pytest.mark.parametrize(
    "settings",
    [
        TINY_VIT,
        TINY_VIT | {"projector.kind": "irgp"},
        TINY_VIT | {"method": "slca"},
        TINY_VIT | {"head.kind": "ridge", "ridge.features": 50},
        TINY_VIT | {"method": "frozen"},
        {"method": "trgp", "train.epochs": 2},
    ],
    ids=["gr-lora", "irgp-projector", "slca", "ridge", "frozen", "trgp"],
)
def test_learning_more_classes_equals_an_unbroken_run(settings, grlora):
    tasks = [["a", "b"], ["c", "d"], ["e"], ["f", "g"]]
    for folder, names in {"old": "abcd", "new": "e", "newer": "fg"}.items():
        write_classes(Path(folder), list(names), 8)
        shutil.copytree(folder, "all", dirs_exist_ok=True)
    train(resolve("folder", settings | {"data.path": "all", "data.task_classes": tasks}), "whole")
    train(resolve("folder", settings | {"data.path": "old", "data.task_classes": tasks[:2]}), "first")
    shutil.rmtree("old")
    assert grlora("learn", "first/model", "--data", "new", "--output", "second")[0] == 0
    status, output, _ = grlora("learn", "second", "--data", "newer", "--output", "third")
    assert status == 0 and "7 classes" in output
    for file in Path("whole/model").glob("*.safetensors"):
        found, wanted = load_file(Path("third/model", file.name)), load_file(file)
        assert found.keys() == wanted.keys() and all(torch.equal(found[name], wanted[name]) for name in wanted)
    assert load("third").class_names == list("abcdefg")


def test_learn_refuses_what_it_cannot_do(images, grlora):
    train(resolve("folder", TINY_VIT | {"data.path": "images"}), "run")
    train(tiny("er"), "replay")
    write_classes(Path("new"), ["cat", "dog"], 5)
    write_classes(Path("fine"), ["dog"], 5)
    description = json.loads(Path("run/model/model.json").read_text())
    shutil.copytree("run/model", "custom")
    description["config"]["projector.kind"] = "code.py:Mine"
    del description["sha256"]  # As in format 1, which holds no code.
    Path("custom/model.json").write_text(json.dumps(description))
    for arguments, message in [
        ("run --data new --output out", "already has 'cat'"),
        ("run --data fine --output out --set lora.rank=3", "part of the model"),
        ("run/model --data fine --output run/model", "already holds other files"),
        ("run --data fine --output run", "other settings"),
        ("replay --data fine --output out", "old images"),
        ("custom --data fine --output out", "If you trust it"),
    ]:
        status, _, errors = grlora("learn", *arguments.split())
        assert status == 2 and message in errors and not Path("out").exists()


def test_local_weights_need_no_network_and_others_are_refused(images, command):
    weights = load_vit(tiny().model).state_dict()
    save_file(weights, "mine.safetensors")
    save_file({name: 2 * tensor for name, tensor in weights.items()}, "other.safetensors")
    train(resolve("folder", TINY_VIT | {"data.path": "images", "model.weights": "mine.safetensors"}), "run")
    Path("mine.safetensors").rename("moved.safetensors")
    done = command("-m", "grlora", "predict", "run", "images", "--weights", "moved.safetensors", HF_HUB_OFFLINE="1")
    lines, model = list(csv.DictReader(io.StringIO(done.stdout))), load("run", weights="moved.safetensors")
    assert [line["label"] for line in lines] == [
        each.label for each in model.predict(sorted(Path("images").glob("*/*")))
    ]
    with pytest.raises(InputError, match="other weights"):
        load("run", weights="other.safetensors")


def test_missing_weights_and_credentials_in_settings_are_refused(command):
    done = command("-m", "grlora", "train", status=2, HF_HUB_OFFLINE="1", HF_HUB_CACHE="empty")
    assert "Could not download the weights" in done.stderr
    with pytest.raises(InputError, match="in the environment") as refusal:
        check(resolve("folder", {"data.path": "s3://me:word@bucket/images"}))
    assert "word" not in str(refusal.value)


@pytest.mark.slow
def test_a_studys_winner_is_an_mlflow_model_without_a_pickle(images, services, command):
    settings = options(TINY_VIT | {"data.path": "images"})
    command(
        "-m",
        "grlora",
        "study",
        "rank_sweep",
        "--preset",
        "folder",
        *settings,
        "--seeds",
        1,
        "--set",
        "train.lr=0.002",
        "--output",
        "out",
    )
    client, parent, _ = mlflow_runs()
    uri, files = f"runs:/{parent.info.run_id}/model", sorted(Path("images").glob("*/0.png"))
    expected = load("out/model").predict(files)
    copy = Path(client.download_artifacts(parent.info.run_id, "model", str(services.folder)))
    assert not {file.suffix for file in copy.rglob("*")} & {".pkl", ".pyc", ".pt", ".png"}

    from mlflow import pyfunc

    path = list(sys.path)
    found = pyfunc.load_model(uri).predict(pd.DataFrame({"image": [file.read_bytes() for file in files]}))
    sys.path[:] = path
    assert list(found.itertuples(index=False)) == expected

    port = free_port()
    serve = ["mlflow", "models", "serve", "-m", uri, "--env-manager", "local", "--host", "127.0.0.1"]
    services.server(port, *serve, MLFLOW_TRACKING_URI=client.tracking_uri)
    records = [{"image": base64.b64encode(file.read_bytes()).decode()} for file in files]
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/invocations",
        json.dumps({"dataframe_records": records}).encode(),
        {"Content-Type": "application/json"},
    )
    with urllib.request.urlopen(request) as response:
        assert [each["label"] for each in json.load(response)["predictions"]] == NAMES
