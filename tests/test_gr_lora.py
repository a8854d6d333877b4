import copy

import pytest
import torch
from helpers import start, tiny
from reference_gr_lora import Reference

from grlora.adapters.branches import Branches
from grlora.backbones.low_rank import LowRank, Update
from grlora.heads import cosine_logits
from grlora.loop.fit import epoch_batches
from grlora.loop.optimizer import ProjectedOptimizer
from grlora.loop.run import learn
from grlora.methods.base import FittedHead, Learned
from grlora.plan import resolve
from grlora.testing import assert_near


def whole(images):
    return next(images.shard(10_000))


@pytest.mark.parametrize(
    "config",
    [
        tiny(lms__trains="head"),
        tiny(),
        tiny(lms__weight=0.3, lora__alpha=4, lora__rank=2),
        tiny("e-gr-lora"),
        tiny("lora-drs"),
    ],
    ids=["head-only-lms", "paper", "scaled", "e-gr-lora", "lora-drs"],
)
def test_losses_gradients_weights_and_predictions_equal_the_reference(config, monkeypatch):
    config = config.replace({"routing.kind": "exhaustive"})
    method, stream = start(config)
    reference = Reference(method.backbone.model, config)
    losses, gradients = [], []
    loss_of, step = method.loss, ProjectedOptimizer.step

    def recorded_step(optimizer, factor):
        gradients.append({name: each.tensor.grad.clone() for name, each in method.learned().items()})
        step(optimizer, factor)

    monkeypatch.setattr(method, "loss", lambda *batch: losses.append(loss_of(*batch)) or losses[-1])
    monkeypatch.setattr(ProjectedOptimizer, "step", recorded_step)
    for task in stream:
        losses.clear()
        gradients.clear()
        method.begin_task(task)
        batches = [batch[:2] for epoch in range(config.train.epochs) for batch in epoch_batches(method, task, epoch)]
        expected = reference.learn(
            whole(task.train)[0],
            batches,
            method.lora.sites["qkv"].a,
            method.new_rows,
            copy.deepcopy(getattr(method, "old_modules", None)),
        )
        learn(method, task, stream)

        assert [loss.item() for loss in losses] == pytest.approx([loss for loss, _ in expected], rel=1e-3)
        for found, (_, wanted) in zip(gradients, expected, strict=True):
            for name, gradient in found.items():
                assert_near(gradient, wanted[name], 1e-2)
        assert_near(method.weights["qkv"][:, 1:] - reference.w0, reference.w - reference.w0, 1e-2)
        assert torch.equal(method.weights["qkv"][:, 0], method.backbone.pretrained["qkv"][:, 0])
        assert_near(method.head, reference.head, 1e-3)
        module = method.modules[-1]
        assert_near(module["qkv"].dense() if module else 0 * reference.w, reference.modules[-1], 1e-2)

        images, labels = whole(task.train)
        own = reference.features(images[labels == task.first], reference.w + reference.modules[-1])
        shared = reference.features(images[labels == task.first], reference.w)
        assert_near(method.statistics.own_means[task.first], own.mean(0), 1e-3)
        assert_near(method.statistics.shared_means[task.first], shared.mean(0), 1e-3)

    images, head = whole(stream[1].test)[0], method.fit_head(config)
    (confidences, labels), modules = reference.predict(images, head["head"])
    (prediction,) = method.predict(images, [FittedHead(config, head)], None)
    assert torch.equal(prediction.labels, labels)
    assert_near(prediction.confidences, confidences, 1e-3)
    assert config.method == "lora-drs" or torch.equal(prediction.modules, modules)


@pytest.mark.parametrize("kind", ["drs", "gpm"])
def test_without_lms_the_shared_and_task_updates_sum_to_plain_loras(kind):
    config = tiny(lms__weight=0, projector__kind=kind)
    method, stream = start(config)
    learn(method, stream[0], stream)
    task, before = stream[1], method.weights
    method.begin_task(task)
    a = (method.lora.sites["qkv"].a + method.lora.sites["qkv"].a_hat).detach().requires_grad_()
    b = torch.zeros(a.mT.shape, requires_grad=True)
    plain = torch.optim.Adam(
        [{"params": [a, b], "lr": config.train.lr}, {"params": [method.new_rows], "lr": config.train.head_lr}]
    )
    batches = [batch[:2] for epoch in range(config.train.epochs) for batch in epoch_batches(method, task, epoch)]
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(plain, len(batches))
    for inputs, labels in batches:
        plain.zero_grad()
        loss = method.task_loss(
            method.backbone.features(method.backbone.embed(inputs), before, Update(qkv=LowRank(b, a))), labels
        )
        (loss * len(labels) / config.train.batch_size).backward()
        plain.step()
        schedule.step()

    learn(method, task, stream)
    shared, own = (method.weights["qkv"] - before["qkv"])[:, 1:], method.modules[1]["qkv"].dense()
    assert min(shared.norm(), own.norm()) > 1e-3 * (b @ a).norm()
    assert_near(shared + own, b @ a, 5e-3)


@pytest.mark.parametrize("routing", ["exhaustive", "shortlist"])
def test_predictions_do_not_depend_on_the_batch(routing):
    config = tiny(routing__kind=routing, routing__candidates=2)
    method, stream = start(config)
    for task in stream:
        learn(method, task, stream)
    heads, images = (
        [FittedHead(config, method.fit_head(config))],
        torch.cat([whole(task.test)[0][:6] for task in stream]),
    )
    (together,) = method.predict(images, heads, None)
    alone = [method.predict(image[None], heads, None)[0] for image in images]
    assert torch.equal(together.labels, torch.cat([each.labels for each in alone]))
    assert_near(together.confidences, torch.cat([each.confidences for each in alone]))
    assert together.passes == sum(each.passes for each in alone) <= 3 * len(images)


@pytest.mark.parametrize(
    ("trains_a", "rank", "millions"), [(True, 10, 0.74), (True, 20, 1.48), (True, 5, 0.38), (False, 10, 0.38)]
)
def test_trainable_parameters_on_vit_b_are_the_papers(trains_a, rank, millions):
    import numpy as np

    from grlora.backbones.pretrained import weightless_model
    from grlora.projectors import Sharing

    config = resolve("cifar100", {"lora.rank": rank})
    model = weightless_model(config.model.name, 224)
    layers, width = len(model.blocks), model.embed_dim
    projector = torch.empty(layers, width, width)
    branches = Branches(
        config,
        torch.empty(layers, 2, width, width),
        rank,
        1,
        Sharing(projector, projector),
        True,
        np.random.default_rng(0),
    )
    learned = [*branches.learned(trains_a).values(), Learned(torch.empty(10, width), 0)]
    assert round(sum(each.tensor.numel() for each in learned) / 1e6, 2) == millions


def test_vit_b_counts_the_papers_macs():
    from grlora.backbones.macs import count_macs
    from grlora.backbones.pretrained import weightless_model

    model = weightless_model("vit_base_patch16_224.augreg_in21k", 224)
    assert round(count_macs(lambda: model(torch.empty(1, 3, 224, 224, device="meta"))) / 1e9, 2) == 16.86


def test_under_gpm_the_shared_weight_keeps_its_response_to_frozen_inputs():
    method, stream = start(tiny(projector__kind="gpm"))
    learn(method, stream[0], stream)
    before = method.weights
    learn(method, stream[1], stream)
    for layer, change in enumerate(method.weights["qkv"] - before["qkv"]):
        assert (change @ method.memory["qkv"][0][str(layer)]).norm() < 1e-3 * change.norm()


def test_lms_sends_no_gradient_into_the_scale_matrix():
    gradients = []
    for weight in (0, 5):
        method, stream = start(tiny(projector__kind="irgp", projector__zeta=0.5, lms__weight=weight))
        learn(method, stream[0], stream)
        method.begin_task(stream[1])
        assert method.between_epochs(stream[1], 0)
        learned = method.learned()
        method.loss(*whole(stream[1].train)).backward()
        gradients.append({name: each.tensor.grad for name, each in learned.items()})
    scales = [name for name in gradients[0] if name.startswith("scale")]
    assert scales and all(torch.equal(gradients[0][name], gradients[1][name]) for name in scales)
    assert not torch.allclose(gradients[0]["b"], gradients[1]["b"])


def test_merging_a_relaxed_task_leaves_its_outputs_unchanged():
    method, stream = start(tiny(projector__kind="irgp", projector__zeta=0.5, projector__beta=0.01))
    learn(method, stream[0], stream)
    before, tokens = method.weights, method.backbone.embed(whole(stream[1].test)[0])
    facts = learn(method, stream[1], stream)
    assert sum(facts["layers"]["relaxed"]) > 0 and method.lora.sites["qkv"].relaxed().dense().norm() > 0
    trained = method.backbone.infer(tokens, before, method.lora.whole() + method.lora.relaxed())
    assert_near(method.backbone.infer(tokens, method.weights, method.modules[1]), trained, 1e-5)


@pytest.mark.parametrize("name", ["gr-lora", "single-lora"])
def test_a_shortlist_of_everything_has_exhaustive_routings_features_and_modules(name):
    config = tiny(name, routing__margin=1e9)
    method, stream = start(config)
    for task in stream:
        learn(method, task, stream)
    tokens = method.backbone.embed(whole(stream[1].test)[0])
    listed, everything = method._shortlisted(tokens, config), method._exhaustive(tokens)
    assert_near(listed.features[listed.rows], everything.features[everything.rows], 1e-5)
    assert torch.equal(*(each.decide(cosine_logits(each.features, method.head))[2] for each in (listed, everything)))


def test_single_lora_shares_nothing():
    method, stream = start(tiny("single-lora"))
    for task in stream:
        learn(method, task, stream)
    assert torch.equal(method.weights["qkv"], method.backbone.pretrained["qkv"])
    assert all(module["qkv"].dense().norm() > 0 for module in method.modules)
