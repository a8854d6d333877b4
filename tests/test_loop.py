"""The task loop: checkpoints, head settings, metrics and saved models."""

import json

import pytest
from helpers import CPU, checkpoints, result_of, tiny, train, without_timing

from grlora import load, metrics
from grlora.data.images import PixelStore
from grlora.data.stream import build_stream
from grlora.errors import DivergedError, InputError
from grlora.loop import Report, run
from grlora.methods.gr_lora import GrLora
from grlora.storage import Folder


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
    assert {file.suffix for file in tmp_path.rglob("*.*")} == {".json", ".safetensors"}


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
