import json

import pandas as pd
import pytest
import torch
from helpers import EVERY_METHOD, ROOT, VIT, options, start, tiny

from grlora import load
from grlora.errors import InputError
from grlora.loop.fit import epoch_batches
from grlora.loop.optimizer import ProjectedOptimizer
from grlora.loop.run import learn
from grlora.plan import resolve
from grlora.testing import assert_near, checkpoints, result_of, train

pytestmark = pytest.mark.cuda
CUDA = torch.device("cuda:0")
CONFIGS = EVERY_METHOD | {
    "irgp-projector": tiny(projector__kind="irgp"),
    "every-site": tiny(lora__targets=["key", "proj", "fc1", "fc2"], train__optimizer="adamw", train__weight_decay=0.1),
    "rand-augment": tiny(augment__rand_operations=1),
    "eva": tiny(model__name="eva02_tiny_patch14_224", model__image_size=14),
    **{name: tiny(head__kind=name) for name in ("discriminant", "fecam", "ridge")},
}


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_full_precision_training_agrees_with_the_cpus(config, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    config = config.replace({"train.precision": "fp32"})
    cpu, cuda = train(config, tmp_path / "cpu"), train(config, tmp_path / "cuda", CUDA)
    assert [task["loss"] for task in cuda["training"]] == pytest.approx(
        [task["loss"] for task in cpu["training"]], rel=1e-2
    )
    assert cuda["metrics"]["macs_backbone"] == cpu["metrics"]["macs_backbone"]
    images = list(torch.randint(256, (40, 8, 8), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)).numpy())
    task = 2 if config.parts["method"].needs_task else None
    there, here = (load(tmp_path / "cuda/model", device).predict(images, task) for device in ("cuda", "cpu"))
    assert [each.label for each in there] == [each.label for each in here]


@pytest.mark.parametrize("net", ["alexnet", "lenet", "resnet18"])
def test_convolutional_nets_learn(net, tmp_path):
    config = tiny("irgp", model__name=net, model__image_size=20, train__lr=0.01, train__epochs=10, train__batch_size=13)
    assert train(config, tmp_path, CUDA)["metrics"]["last"] > 70


def test_bf16_is_the_default_and_statistics_stay_in_full_precision(tmp_path):
    method, stream = start(tiny(), CUDA)
    exact, _ = start(tiny(train__precision="fp32"), CUDA)
    assert method.backbone.dtype == torch.bfloat16
    assert_near(method.covariances(stream[0], method.weights), exact.covariances(stream[0], exact.weights), 0.03)
    train(tiny(), tmp_path, CUDA)
    assert {tensor.dtype for task in checkpoints(tmp_path) for tensor in task.values()} == {torch.float32}


def test_a_step_never_waits_for_the_device():
    method, stream = start(tiny(augment__flip=True, projector__kind="irgp", projector__zeta=0.5), CUDA)
    learn(method, stream[0], stream)
    method.begin_task(stream[1])
    method.between_epochs(stream[1], 0)
    optimizer = ProjectedOptimizer(method.learned(), method.config.train)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for inputs, labels, _ in epoch_batches(method, stream[1], 0):
            method.loss(inputs, labels).backward()
            optimizer.step(1.0)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert method.lora.sites["qkv"].b.any()


@pytest.mark.slow
def test_compiled_training_agrees_and_later_tasks_do_not_recompile():
    changes = {"data__classes": 10, "data__tasks": 5}
    (method, stream), (eager, _) = (start(tiny(train__compile=True, **changes), CUDA), start(tiny(**changes), CUDA))
    for task in stream:
        with torch._dynamo.config.patch(error_on_recompile=task.index > 1):
            loss = learn(method, task, stream)["loss"]
        assert loss == pytest.approx(learn(eager, task, stream)["loss"], rel=0.1)


@pytest.mark.slow
def test_two_workers_on_one_gpu_agree_with_one(command, workplace):
    settings = VIT | {"train.precision": "fp32", "projector.kind": "irgp"}
    arguments = ["--workers", 2, "--gpus-per-worker", 0.5, "--output", "two"]
    command("-m", "grlora", "train", *options(settings), *arguments, CUDA_VISIBLE_DEVICES="0")
    one, two = train(resolve("quick", settings), workplace / "one", CUDA), result_of("two")
    assert two["environment"]["device"] == one["environment"]["device"] and two["environment"]["workers"] == 2
    assert two["metrics"]["last"] == pytest.approx(one["metrics"]["last"], abs=0.5)


@pytest.mark.slow
def test_a_users_trainer_runs_on_nccl_with_every_gpu(command, workplace):
    gpus = torch.cuda.device_count()
    command(
        ROOT / "tests/user_trainer.py",
        workplace,
        gpus,
        1,
        json.dumps(VIT),
        CUDA_VISIBLE_DEVICES=",".join(map(str, range(gpus))),
    )
    last = json.loads((workplace / "reports.json").read_text())[-1]
    assert result_of(last["path"])["environment"]["device"] == torch.cuda.get_device_name()


def test_streamed_images_train_as_kept_ones_do(tmp_path, monkeypatch):
    config = tiny(projector__kind="irgp", train__precision="fp32", train__epochs=3)
    monkeypatch.setattr("grlora.data.images.CHUNK_VALUES", 1)
    kept = train(config, tmp_path / "kept", CUDA)
    monkeypatch.setattr("grlora.data.stream.decoded_budget", lambda device: 0)
    streamed = train(config, tmp_path / "streamed", CUDA)
    assert [task["loss"] for task in streamed["training"]] == pytest.approx(
        [task["loss"] for task in kept["training"]], rel=1e-3
    )


def test_batch_norm_predicts_alone_as_in_company(tmp_path):
    config = tiny("irgp", model__name="alexnet", model__image_size=20, train__epochs=3, train__lr=0.01)
    train(config, tmp_path, CUDA)
    model, images = load(tmp_path, "cuda"), start(config)[1][0].test.store.fetch()
    together = [each.confidence for each in model.predict(images, 1)]
    assert [model.predict([image], 1)[0].confidence for image in images] == pytest.approx(together, abs=1e-2)


def test_a_run_begun_in_bf16_is_not_continued_in_fp32(tmp_path):
    train(tiny(), tmp_path, CUDA, tasks=1)
    with pytest.raises(InputError, match="computed in bf16"):
        train(tiny(), tmp_path)


@pytest.mark.slow
def test_a_study_finds_the_gpu(command):
    arguments = ["study", "rank_sweep", *options(VIT | {"train.lr": 0.002}), "--seeds", 1, "--output", "out"]
    assert "0.25 GPU" in command("-m", "grlora", *arguments, CUDA_VISIBLE_DEVICES="0").stdout
    assert set(pd.read_parquet("out/results.parquet")["device"]) == {torch.cuda.get_device_name()}
