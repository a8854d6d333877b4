import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import tiny, write_classes
from PIL import Image
from torchvision.transforms import functional

from grlora.data.catalog import Samples
from grlora.data.decode import collate, decode
from grlora.data.sources import read_path
from grlora.data.stream import build_stream
from grlora.data.superclasses import SUPERCLASSES
from grlora.data.views import NOISE_COLUMNS, Views, _random_extents
from grlora.errors import InputError
from grlora.plan import check, resolve
from grlora.testing import CPU, assert_near, train


def photo(width, height, seed=0):
    coarse = np.random.default_rng(seed).integers(256, size=(6, 6, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def viewed(config, images, noise=None):
    views = Views(config, CPU)
    return views(collate([decode(image, views) for image in images], views), noise)


def test_the_test_view_is_the_papers_resize_and_centre_crop():
    images = [photo(512, 384), photo(256, 320, 1), photo(64, 64, 2), photo(1600, 1280, 3)]
    for view, image in zip(viewed(resolve("imagenet-r", {}), images), images, strict=True):
        resized = functional.resize(image, 256, functional.InterpolationMode.BICUBIC)
        assert (view - functional.to_tensor(functional.center_crop(resized, 224))).abs().mean() < 0.005


def test_a_training_view_is_a_resized_crop_and_a_flip():
    config, image = (resolve("imagenet-r", {"augment.crop_ratio": 1, "augment.crop_scale": 0.125}), photo(400, 200))
    noise = torch.zeros(1, NOISE_COLUMNS)
    noise[0, 1:3] = torch.tensor([1.0, 0.5])
    expected = image.resize((224, 224), Image.Resampling.BILINEAR, (150, 100, 250, 200))
    assert (viewed(config, [image], noise)[0] - functional.to_tensor(expected).flip(2)).abs().max() < 0.01


def test_random_crops_fit_and_keep_their_limits():
    generator = torch.Generator().manual_seed(0)
    aspects = torch.exp(torch.randn(5000, generator=generator))
    extents = _random_extents(aspects, torch.rand(5000, NOISE_COLUMNS - 3, generator=generator), 0.05, 4 / 3)
    ratios, areas = aspects * extents[:, 1] / extents[:, 0], extents.prod(1)[(aspects - 1).abs() < 0.3]
    assert extents.max() <= 1 and ratios.min() > 0.7499 and ratios.max() < 1.3334
    assert 0.05 <= areas.min() < 0.1 and areas.max() > 0.9


def test_exif_rotation_and_other_modes_are_read_as_they_look():
    config, image, rotated = tiny(), photo(40, 30), io.BytesIO()
    exif = Image.Exif()
    exif[0x0112] = 6
    image.rotate(90, expand=True).save(rotated, "PNG", exif=exif)
    deep = Image.fromarray(np.asarray(image.convert("L")).astype(np.uint16) * 257)
    views = viewed(
        config, [image, rotated.getvalue(), image.convert("RGBA"), image.convert("CMYK"), image.convert("L"), deep]
    )
    assert all(torch.equal(views[0], view) for view in views[1:4]) and torch.equal(views[4], views[5])


@pytest.fixture(scope="module")
def hundred(tmp_path_factory):
    """A hundred classes as Parquet, in the Hugging Face layout."""
    root, names = tmp_path_factory.mktemp("parquet"), sorted(name for group in SUPERCLASSES for name in group)
    features = {"img": {"_type": "Image"}, "fine_label": {"names": names}}
    for seed, (file, copies) in enumerate({"train-0": 2, "train-1": 2, "test-0": 1}.items()):
        images = []
        for index in range(100 * copies):
            photo(8, 8, 1000 * seed + index).save(buffer := io.BytesIO(), "PNG")
            images.append({"bytes": buffer.getvalue(), "path": None})
        table = pa.table({"img": images, "fine_label": list(range(100)) * copies})
        pq.write_table(
            table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})}),
            root / f"{file}.parquet",
        )
    return root


def test_the_class_order_is_the_fields(hundred):
    stream = build_stream(resolve("cifar100", {"data.path": str(hundred)}), CPU)
    assert stream[0].classes == [68, 56, 78, 8, 23, 84, 90, 65, 74, 76] and stream[0].class_names[0] == "road"
    inputs, labels = next(stream[1].train.shard(100))
    source = read_path(hundred).train
    wanted = viewed(resolve("cifar100", {}), source[source.labels == stream[1].classes[3]].fetch())
    assert_near(inputs[labels == 13].sum(0), wanted.sum(0))


def test_superclasses_are_tasks_in_the_chosen_order(hundred):
    stream = build_stream(resolve("cifar100-sup", {"data.path": str(hundred), "data.superclass_order": 2}), CPU)
    assert len(stream) == 20 and stream[0].class_names == ["crocodile", "dinosaur", "lizard", "snake", "turtle"]


@pytest.mark.parametrize(
    ("changes", "sizes"),
    [
        ({"data.tasks": 3}, [4, 3, 3]),
        ({"data.tasks": 3, "data.first_task": 6}, [6, 2, 2]),
        ({"data.task_classes": [[7, 1], [4]]}, [2, 1]),
        ({"data.tasks": 10}, [1] * 10),
    ],
)
def test_classes_are_divided_into_tasks(changes, sizes):
    assert [len(task.classes) for task in build_stream(resolve("quick", changes), CPU)] == sizes


def test_the_two_class_pools_are_disjoint_on_every_seed():
    def classes(pool, seed):
        return {
            c
            for task in build_stream(resolve("quick", {"data.class_pool": pool, "seed": seed}), CPU)
            for c in task.classes
        }

    assert classes("tuning", 1) == classes("tuning", 2) == set(range(10)) - classes("confirmation", 3)


def test_validation_is_held_out_by_class_and_by_content():
    labels, digests = [0] * 21 + [1] * 3 + [2], [*range(20), 0, 50, 51, 52, 60]
    kept, held = Samples.of(labels, digests, None).hold_out(0.1)
    assert sorted(held.digests) == [0, 0, 1, 50] and not set(kept.digests) & set(held.digests)
    assert sorted(Samples.of(labels[::-1], digests[::-1], None).hold_out(0.1)[1].digests) == [0, 0, 1, 50]


def test_training_validation_and_test_images_are_disjoint():
    for changes, sizes in [({"data.validation": 0.1}, [72, 8, 60]), ({"data.val_per_class": 7}, [80, 14, 60])]:
        task = build_stream(resolve("quick", changes), CPU)[0]
        splits = [{image.tobytes() for image in part.store.fetch()} for part in (task.train, task.val, task.test)]
        assert list(map(len, splits)) == sizes and len(set().union(*splits)) == sum(sizes)


def test_a_permuted_stream_shuffles_the_same_images_differently():
    first, second = (
        next(task.test.shard(9))[0].flatten(1) for task in build_stream(tiny("gpm", data__stream="permuted"), CPU)[:2]
    )
    assert not torch.equal(first, second) and torch.equal(first.sort().values, second.sort().values)


def test_streamed_images_train_as_kept_ones_do(tmp_path, monkeypatch):
    config = tiny(augment__flip=True)
    kept = train(config, tmp_path / "kept")
    monkeypatch.setattr("grlora.data.stream.decoded_budget", lambda device: 0)
    assert train(config, tmp_path / "streamed")["training"] == kept["training"]


@pytest.mark.parametrize("preset", ["imagenet-r", "imagenet-a", "cub200", "mini-imagenet", "mixture"])
def test_the_papers_presets_run_on_small_trees_in_their_layouts(preset, tmp_path):
    with pytest.raises(InputError, match=r"Lay (it|them) out as .*<class>/<image>"):
        check(resolve(preset, {}))
    changes = {"data.path": str(tmp_path / "data"), "train.epochs": 1, "data.tasks": 2, "model.image_size": 32}
    changes |= (
        {"model.name": "test_vit", "model.weights": "random"}
        if preset in ("imagenet-r", "imagenet-a", "cub200")
        else {}
    )
    changes |= {"data.datasets": ["first", "second"]}
    for part in ["first", "second"] if preset == "mixture" else [""]:
        for split in [""] if preset == "imagenet-a" else ["train", "test"]:
            write_classes(tmp_path / "data" / part / split, ["n01", "n02", "n03", "n04"], 3, seed=len(part + split))
    result = train(resolve(preset, changes), tmp_path / "run")
    assert len(result["class_order"]) == (8 if preset == "mixture" else 4) and result["metrics"]["last"] >= 25


def test_rand_augment_depends_on_an_images_own_noise_alone():
    config, images = tiny(augment__rand_operations=2, augment__crop_scale=1), [photo(32, 32)] * 6
    noise, state = torch.rand(6, NOISE_COLUMNS, generator=torch.Generator().manual_seed(0)), torch.get_rng_state()
    views = viewed(config, images, noise)
    assert len(views.unique(dim=0)) == 6 and torch.equal(viewed(config, images[:1], noise[4:5])[0], views[4])
    assert torch.equal(torch.get_rng_state(), state) and torch.equal(viewed(config, images), viewed(tiny(), images))
