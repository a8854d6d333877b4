"""The task loop: checkpoints, head settings, metrics and saved models."""

import json
from contextlib import nullcontext

import pytest
import torch
from helpers import start, tiny

from grlora import load
from grlora.config.core import Train
from grlora.data.images import PixelStore
from grlora.data.stream import build_stream
from grlora.errors import DivergedError, InputError
from grlora.loop import Report, metrics, run
from grlora.loop.fit import epoch_batches, rate_factor
from grlora.loop.optimizer import ProjectedOptimizer
from grlora.loop.run import learn
from grlora.methods.base import Learned
from grlora.methods.vit.gr_lora import GrLora
from grlora.plan import resolve
from grlora.store.folder import Folder
from grlora.testing import CPU, assert_near, checkpoints, result_of, train, without_timing


def test_no_image_of_an_old_task_is_used_for_training(tmp_path, monkeypatch):
    config, read, reads = tiny(projector__kind="irgp"), PixelStore.read, []
    owner = {task.train.store.fetch()[0].tobytes(): task.index for task in build_stream(config, CPU)}
    monkeypatch.setattr(
        PixelStore,
        "read",
        lambda store, chunks: reads.append(owner.get(store.fetch()[0].tobytes())) or read(store, chunks),
    )
    train(config, tmp_path)
    training = [task for task in reads if task is not None]
    assert training == sorted(training) and set(training) == {0, 1, 2}


def test_checkpoints_hold_no_backbone_and_do_not_grow(tmp_path):
    train(tiny(data__classes=10, data__tasks=5), tmp_path)
    sizes = [sum(tensor.numel() for tensor in task.values()) for task in checkpoints(tmp_path)]
    assert len(set(sizes[1:])) == 1 and sizes[1] < 50_000
    assert {file.suffix for file in tmp_path.rglob("*.*")} == {".json", ".parquet", ".safetensors"}


def test_a_damaged_checkpoint_is_trained_again(tmp_path):
    whole = train(tiny(), tmp_path)
    damaged = tmp_path / "checkpoints/task-002.safetensors"
    content = damaged.read_bytes()
    damaged.write_bytes(content[:1000])
    assert without_timing(train(tiny(), tmp_path)) == without_timing(whole) and damaged.read_bytes() == content


def test_head_settings_share_a_training_and_equal_separate_runs(tmp_path, monkeypatch):
    heads = [
        tiny(),
        tiny(gms__weight=0),
        tiny(gms__weight=30, gms__tau=1),
        tiny(routing__kind="exhaustive", eval__every=2),
    ]

    def results(configs):
        return [event for event in run(configs, Folder.at(tmp_path / "shared"), CPU) if isinstance(event, Report)][
            -1
        ].results

    alone = [train(config, tmp_path / str(index)) for index, config in enumerate(heads)]
    first = results(heads[:2])
    monkeypatch.setattr(GrLora, "loss", None)  # Adding head settings must train nothing.
    together = results(heads)
    assert list(map(without_timing, together)) == list(map(without_timing, alone))
    assert together[:2] == first and len({json.dumps(result["accuracy_matrix"]) for result in together}) > 2
    assert together[2]["seconds"]["train"] == together[0]["seconds"]["train"] > 0


def test_skipped_evaluations_leave_nulls(tmp_path):
    train(tiny("gpm", eval__every=0), tmp_path)
    result = result_of(tmp_path)
    assert result["accuracy_matrix"][:2] == [[None], [None, None]] and result["metrics"]["last"] > 65
    assert [result["metrics"][name] for name in ("average", "bwt", "forgetting", "omega_new")] == [None] * 4


def test_metrics_follow_their_formulas():
    images, correct = [10, 20, 50], [[9], [10, 16], [6, 14, 25]]
    history = [{"images": images[: len(row)], "correct": row, "routed": row} for row in correct]
    assert metrics.summarise(history)["metrics"] == pytest.approx(
        {
            "last": (60 + 70 + 50) / 3,
            "average": (90 + 90 + 60) / 3,
            "last_weighted": 100 * 45 / 80,
            "average_weighted": (90 + 100 * 26 / 30 + 100 * 45 / 80) / 3,
            "bwt": (60 - 90 + 70 - 80) / 2,
            "forgetting": (100 - 60 + 80 - 70) / 2,
            "omega_new": (80 + 50) / 2,
            "module_accuracy": 100 * 45 / 80,
        }
    )
    assert metrics.forward_transfer([11, 30, 20], [11, 10, 16]) == 12


def test_one_class_a_task_with_three_images_still_learns(tmp_path):
    result = train(tiny(data__classes=4, data__tasks=4, data__train_per_class=3), tmp_path)
    assert [task["epochs"] for task in result["training"]] == [0, 2, 2, 2] and result["metrics"]["last"] > 50


def test_divergence_is_an_error_and_leaves_no_checkpoint(tmp_path):
    with pytest.raises(DivergedError, match=r"task 1.*train\.lr"):
        train(tiny("gpm", train__lr=1e12), tmp_path)
    assert not checkpoints(tmp_path)


def test_a_model_from_a_newer_format_or_other_weights_is_refused(tmp_path):
    train(tiny(), tmp_path)
    file = tmp_path / "model/model.json"
    description = json.loads(file.read_text())
    for change, message in [({"format": 99}, "Upgrade grlora"), ({"weights": "0123"}, "other weights")]:
        file.write_text(json.dumps(description | change))
        with pytest.raises(InputError, match=message):
            load(file.parent)
    file.write_text(json.dumps(description | {"config": description["config"] | {"projector.kind": "absent.py:Code"}}))
    assert len(load(file.parent).class_names) == 6  # Loading never runs code that a model names.


@pytest.mark.parametrize("batch_size", [25, 12, 5])
def test_every_image_of_an_epoch_counts_alike(batch_size):
    """At a tiny rate an epoch's steps add up to the gradient of all 26 images' losses, however they are batched."""
    config = tiny("gpm", train__epochs=1, train__batch_size=batch_size, train__lr=1e-4)
    method, stream = start(config)
    method.begin_task(stream[0])
    layer = method.layers[0]
    before, (gradient,) = (
        layer.weight.detach().clone(),
        torch.autograd.grad(method.loss(*next(stream[0].train.shard(99))), layer.weight),
    )
    learn(method, stream[0], stream)
    assert_near(before - layer.weight, 1e-4 * 26 / batch_size * gradient, 0.02)


def test_a_task_smaller_than_a_batch_takes_whole_steps():
    method, stream = start(tiny("gpm", train__batch_size=1000))
    assert [weight for _, _, weight in epoch_batches(method, stream[0], 0)] == [1]


@pytest.mark.parametrize("optimizer", [{}, {"momentum": 0.9}, {"optimizer": "adam"}])
def test_a_penalty_acts_on_a_projected_tensor(optimizer):
    settings, mask = Train(**{"optimizer": "sgd"} | optimizer), torch.tensor([1.0, 0, 1])
    ours, plain = (torch.nn.Parameter(torch.tensor([1.0, 2, -3])) for _ in range(2))
    projected = ProjectedOptimizer({"x": Learned(ours, 0.1, penalty=0.5, project=mask.mul)}, settings)
    reference = (
        torch.optim.Adam([plain], 0.1)
        if settings.optimizer == "adam"
        else torch.optim.SGD([plain], 0.1, settings.momentum)
    )
    for _ in range(3):
        (0.1 * ours.sum()).backward()
        projected.step(1.0)
        reference.zero_grad()
        (0.1 * plain.sum() + 0.5 * plain.square().sum()).backward()
        reference.step()
    assert ours.tolist() == pytest.approx([plain[0].item(), 2, plain[2].item()])


def test_stored_statistics_are_those_of_the_tasks_training_images():
    method, stream = start(tiny("trgp", model__name="alexnet", model__image_size=20, train__epochs=1))
    for task in stream[:2]:
        learn(method, task, stream)
        inputs, _ = next(task.train.shard(99))
        expected = method.logits(inputs, task).softmax(dim=1).amax(dim=1)
        assert_near(torch.cat([method.predict(each[None], [None], task)[0].confidences for each in inputs]), expected)


def test_a_papers_preset_evaluates_by_batch_but_its_model_does_not(tmp_path):
    config = tiny("gpm", model__name="alexnet", model__image_size=20, eval__batch_norm="batch", data__tasks=1)
    train(config, tmp_path)
    model, images = load(tmp_path), build_stream(config, CPU)[0].test.store.fetch()[:6]
    assert [model.predict([image], 1)[0].label for image in images] == [each.label for each in model.predict(images, 1)]
    assert {resolve(name, {}).eval.batch_norm for name in ("cifar100-split", "mini-imagenet", "mixture")} == {"batch"}


@pytest.mark.parametrize(
    ("config", "earlier", "message"),
    [
        (tiny("gpm", model__name="alexnet", model__image_size=20, train__epochs=1), {"workers": 2}, "--workers 2"),
        (tiny(), {"precision": "bf16"}, "computed in bf16"),
        (tiny(), {"device": "NVIDIA H100", "precision": None}, "computed in bf16-mixed"),
        (tiny(train__precision="fp32"), {"device": "NVIDIA H100", "workers": 2}, None),
    ],
)
def test_a_run_continues_only_where_that_changes_no_more_than_rounding(config, earlier, message, tmp_path):
    train(config, tmp_path, tasks=1)
    file = tmp_path / "checkpoints/task-001.json"
    facts = json.loads(file.read_text())
    file.write_text(json.dumps(facts | {"environment": facts["environment"] | earlier}))
    with pytest.raises(InputError, match=message) if message else nullcontext():
        assert train(config, tmp_path)["tasks_done"] == 3


@pytest.mark.parametrize("is_projected", [False, True])
@pytest.mark.parametrize(
    ("name", "kind"), [("adamw", torch.optim.AdamW), ("adam", torch.optim.Adam), ("sgd", torch.optim.SGD)]
)
def test_weight_decay_equals_torchs_and_is_projected(name, kind, is_projected):
    mask = torch.tensor([1.0, not is_projected, 1])
    ours, plain = (torch.nn.Parameter(torch.tensor([1.0, 2, -3])) for _ in range(2))
    learned = Learned(ours, 0.1, penalty=0.05, project=mask.mul if is_projected else None)
    optimizer, reference = (
        ProjectedOptimizer({"x": learned}, Train(optimizer=name, weight_decay=0.3)),
        kind([plain], 0.05, weight_decay=0.3),
    )
    for _ in range(4):
        ours.sin().sum().backward()
        optimizer.step(0.5)
        reference.zero_grad()
        (plain.sin().sum() + 0.05 * plain.square().sum()).backward()
        reference.step()
    assert ours.tolist() == pytest.approx(torch.where(mask > 0, plain, 2).tolist())


def test_weight_decay_leaves_the_frozen_space_alone():
    method, stream = start(tiny("gpm", train__weight_decay=0.1))
    learn(method, stream[0], stream)
    frozen, before = method.frozen[0], method.layers[0].weight.detach().clone()
    learn(method, stream[1], stream)
    assert_near(method.layers[0].weight @ frozen, before @ frozen)


def test_the_rate_warms_up_and_then_follows_its_schedule():
    assert [rate_factor(Train(warmup=0.5), step, 6) for step in range(6)] == pytest.approx(
        [0.25, 0.5, 0.75, 1, 0.75, 0.25]
    )
    assert [rate_factor(Train(warmup=0.9, schedule="constant"), step, 2) for step in range(2)] == [0.5, 1]
