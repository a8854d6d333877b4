"""The controls and baselines, against their equations."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import start, tiny

from grlora.data.stream import Task
from grlora.loop.run import learn
from grlora.projectors.gpm import frozen_bases
from grlora.testing import assert_near, checkpoints, train

PERMUTED = {"data__stream": "permuted", "train__epochs": 1}


def everything(images):
    return next(images.shard(10_000))


def after(config, tasks):
    method, stream = start(config)
    for task in stream[:tasks]:
        learn(method, task, stream)
    return method, stream


def step_gradients(method, inputs, labels):
    method.loss(method.prepare(inputs), labels).backward()
    method.adjust_gradients()
    return [each.tensor.grad for each in method.learned().values()]


def plain_mlp_loss(weights, inputs, labels, reduction="mean"):
    hidden = F.relu(F.relu(inputs.flatten(1) @ weights[0].T) @ weights[1].T)
    return F.cross_entropy(hidden @ weights[2].T, labels, reduction=reduction)


def weights_of(method):
    return [each.tensor.detach().clone().requires_grad_() for each in method.learned().values()]


@pytest.mark.parametrize("net", ["mlp", "lenet"])
def test_the_fisher_is_the_expected_squared_gradient_of_each_image(net):
    method, stream = start(tiny("ewc", model__name=net, data__train_per_class=3))
    method.begin_task(stream[0])
    weights, (images, _) = [layer.weight for layer in method.layers], everything(stream[0].train)
    expected = [torch.zeros_like(weight) for weight in weights]
    for image in images:
        for log_probability in method.active(image[None]).log_softmax(dim=1)[0]:
            gradients = torch.autograd.grad(log_probability, weights, retain_graph=True)
            for total, gradient in zip(expected, gradients, strict=True):
                total += log_probability.detach().exp() * gradient**2 / len(images)
    for found, wanted in zip(method.fisher(stream[0]), expected, strict=True):
        assert_near(found, wanted)


def test_ewc_has_the_gradient_of_its_penalty():
    (method, stream), fishers = start(tiny("ewc", ewc__weight=7, **PERMUTED)), []
    for task in stream[:2]:
        learn(method, task, stream)
        fishers.append(method.fisher(task))
    method.begin_task(stream[2])
    anchors = weights_of(method)
    for layer in method.layers:
        layer.weight.data += 0.05 * torch.randn(layer.weight.shape, generator=torch.Generator().manual_seed(0))
    weights, batch = weights_of(method), everything(stream[2].train)
    penalty = sum(
        (fisher * (weight - anchor.detach()) ** 2).sum()
        for each in fishers
        for weight, fisher, anchor in zip(weights, each, anchors, strict=True)
    )
    expected = torch.autograd.grad(plain_mlp_loss(weights, *batch) + 7 / 2 * penalty, weights)
    for found, wanted in zip(step_gradients(method, *batch), expected, strict=True):
        assert_near(found, wanted)


def test_owm_projects_as_recursive_least_squares_does():
    (method, stream), projectors = start(tiny("owm", owm__alpha=0.05, **PERMUTED)), None
    for task in stream[:2]:
        learn(method, task, stream)
        weights, batches = weights_of(method), task.train.split(10)
        projectors = projectors or [torch.eye(weight.shape[1]).double() for weight in weights]
        for inputs, _ in task.train.batches(batches):
            inputs = inputs.flatten(1)
            for projector, weight in zip(projectors, weights, strict=True):
                mean = inputs.mean(dim=0).double()
                pulled = projector @ mean
                projector -= pulled.outer(pulled) / (0.05 * len(batches) + mean @ pulled)
                inputs = F.relu(inputs @ weight.detach().T)
    method.begin_task(stream[2])
    batch = everything(stream[2].train)
    plain = torch.autograd.grad(plain_mlp_loss(weights, *batch), weights)
    for found, gradient, projector in zip(step_gradients(method, *batch), plain, projectors, strict=True):
        assert_near(found, gradient.double() @ projector, 1e-3)


def test_the_reservoir_is_a_uniform_sample_of_the_old_images():
    shares = np.zeros(3)
    for seed in range(12):
        method, stream = after(tiny("er", replay__images=30, train__epochs=1, seed=seed), 3)
        shares += np.bincount(method.buffer["labels"] // 2) / 30 / 12
    assert shares == pytest.approx([1 / 3] * 3, abs=0.06)
    inputs, labels = everything(Task.joined(stream).train)
    distances = torch.cdist(
        stream[0].train.store.views.from_bytes(method.buffer["pixels"]).flatten(1), inputs.flatten(1)
    )
    assert distances.amin(dim=1).max() < 0.01 and len(set(distances.argmin(dim=1).tolist())) == 30
    assert torch.equal(labels[distances.argmin(dim=1)], method.buffer["labels"])


def test_replay_takes_each_old_image_to_its_own_tasks_head():
    method, stream = after(tiny("er", replay__batch_size=1000), 2)
    method.begin_task(stream[2])
    losses = []
    for task in stream:
        inputs, labels = everything(task.train)
        losses.append(F.cross_entropy(method.logits(inputs, task), labels - task.first))
    assert_near(method.loss(inputs, labels), (losses[2] + (losses[0] + losses[1]) / 2) / 2)


def test_a_gem_removes_only_a_conflicting_part_of_the_gradient():
    method, stream = after(tiny("a-gem", replay__batch_size=1000, **PERMUTED), 1)
    method.begin_task(stream[1])
    weights, (inputs, labels), signs = weights_of(method), everything(stream[0].train), set()

    def flat(gradients):
        return torch.cat([each.flatten() for each in gradients])

    reference = flat(torch.autograd.grad(plain_mlp_loss(weights, inputs, labels), weights))
    for targets in (labels, (labels + 1) % 6):
        gradient = flat(torch.autograd.grad(plain_mlp_loss(weights, inputs, targets), weights))
        signs.add(bool(gradient @ reference < 0))
        method.net.zero_grad()
        expected = gradient - min(0, gradient @ reference) / (reference @ reference) * reference
        assert_near(flat(step_gradients(method, inputs, targets)), expected)
    assert signs == {True, False}


@pytest.mark.parametrize("stream", ["split", "permuted"])
def test_joined_tasks_hold_each_tasks_images(stream):
    _, tasks = start(tiny("gpm", data__stream=stream))
    columns = zip(*(everything(task.train) for task in tasks), strict=True)
    assert all(map(torch.equal, everything(Task.joined(tasks).train), map(torch.cat, columns)))


def test_joint_trains_once_at_the_end(tmp_path):
    result = train(tiny("joint"), tmp_path)
    assert [task["epochs"] for task in result["training"]] == [0, 0, 2]
    assert result["metrics"]["bwt"] is None and len(checkpoints(tmp_path)[2]["head"]) == 6


def test_single_task_forgets_nothing(tmp_path):
    assert train(tiny("single-task", **PERMUTED), tmp_path)["metrics"]["bwt"] == 0


def test_frozen_takes_the_nearest_class_mean_of_timms_own_features(tmp_path):
    method, stream = start(tiny("frozen"))
    whole, features = Task.joined(stream), method.backbone.model
    (inputs, labels), (tests, truth) = everything(whole.train), everything(whole.test)
    means = torch.stack([features(inputs[labels == label]).mean(dim=0) for label in range(6)])
    expected = (F.cosine_similarity(features(tests)[:, None], means, dim=2).argmax(dim=1) == truth).float().mean()
    assert train(tiny("frozen"), tmp_path)["metrics"]["last"] == pytest.approx(100 * float(expected))


def test_sequential_lora_continues_one_update_of_its_rank():
    method, stream = after(tiny("sequential-lora", lora__rank=2, lora__alpha=6), 2)
    change = (method.weights["qkv"] - method.backbone.pretrained["qkv"])[:, 1:]
    method.begin_task(stream[2])
    assert_near(method.lora.shared()["qkv"].dense(), change)
    assert set(torch.linalg.matrix_rank(change, rtol=1e-3).flatten().tolist()) == {2}


def test_inflora_changes_only_the_main_directions_outside_the_frozen_space():
    method, stream = after(tiny("inflora", lora__rank=3, projector__epsilon=0.8), 1)
    before, bases, covariances = (
        method.weights,
        frozen_bases(method.memory["qkv"]),
        method.covariances(stream[1], method.weights),
    )
    learn(method, stream[1], stream)
    for change, basis, covariance in zip(
        (method.weights["qkv"] - before["qkv"])[:, 1:], bases, covariances, strict=True
    ):
        outside = torch.eye(len(basis)) - basis @ basis.T
        main = torch.linalg.eigh(outside @ covariance.float() @ outside).eigenvectors[:, -3:]
        assert change.norm() > 0
        assert_near(change @ main @ main.T, change, 1e-2)


def test_slca_takes_sgd_steps_on_the_whole_timm_model_and_leaves_the_shared_one_alone():
    changes = {"train__epochs": 1, "train__batch_size": 100, "train__lr": 0.01, "augment__crop_scale": 1}
    method, stream = start(tiny("slca", **changes))
    model = copy.deepcopy(start(tiny())[0].backbone.model).requires_grad_()
    untouched, (inputs, labels) = copy.deepcopy(model.state_dict()), everything(stream[0].train)
    method.begin_task(stream[0])
    F.cross_entropy(20 * F.cosine_similarity(model(inputs)[:, None], method.new_rows, dim=2), labels).backward()
    torch.optim.SGD(model.parameters(), 0.01).step()
    learn(method, stream[0], stream)
    assert_near(method.backbone.infer(method.backbone.embed(inputs), method.weights), model(inputs), 1e-3)
    assert all(
        torch.equal(each, untouched[name]) for name, each in start(tiny())[0].backbone.model.state_dict().items()
    )
