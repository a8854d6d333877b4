import pytest
import torch
import torch.nn.functional as F
from helpers import start, tiny
from hypothesis import given, settings
from hypothesis import strategies as st

from grlora.backbones.small_nets import Layer, build_body, layers_of
from grlora.loop.fit import epoch_batches
from grlora.loop.run import learn
from grlora.projectors import subspace
from grlora.projectors.constraint import Constraint
from grlora.projectors.relaxation import Relaxation
from grlora.testing import assert_near, train

PERMUTED = {"data__stream": "permuted", "train__epochs": 3}


@pytest.mark.parametrize(
    ("name", "size", "inputs"),
    [
        ("alexnet", 32, [48, 576, 512, 1024, 2048]),
        ("lenet", 32, [75, 500, 3200, 800]),
        ("resnet18", 84, [27, *[180] * 5, 20, 360, 360, 360, 360, 40, 720, 720, 720, 720, 80, 1440, 1440, 1440]),
    ],
)
def test_the_nets_have_the_papers_layers(name, size, inputs):
    body, features = build_body(name, 3, size)
    assert [layer.weight.shape[1] for layer in layers_of(body)] == inputs
    assert body(torch.zeros(1, 3, size, size)).shape == (1, features)


@given(st.integers(0, 10**6), st.sampled_from([0, 1, 3]), st.lists(st.integers(0, 2), max_size=2))
def test_a_constrained_layer_has_the_dense_forms_outputs_and_gradients(seed, kernel, sizes):
    torch.manual_seed(seed)
    layer = Layer(6, 5, kernel, 2, 1)
    frozen = torch.linalg.qr(torch.randn(layer.weight.shape[1], 4)).Q
    constraint = Constraint(layer, subspace.remover(frozen))
    weight = layer.weight
    for place, size in enumerate(sizes):
        part = Relaxation(layer.weight, frozen)
        part.grow(frozen[:, place : place + size])
        part.offset.data.normal_()
        constraint.relaxations.append(part)
        weight = weight + layer.weight.detach() @ part.basis @ part.offset @ part.basis.T
    inputs = torch.randn((4, 6, 5, 5) if kernel else (4, 6), requires_grad=True)
    found, expected = constraint(inputs), layer.output(inputs, weight)
    assert_near(found, expected)
    assert_near(layer.rows(inputs) @ weight.T, expected.movedim(1, -1).reshape(-1, 5))
    wanted = [layer.weight, inputs, *(part.offset for part in constraint.relaxed)]
    gradients, dense = (torch.autograd.grad(each.sin().sum(), wanted) for each in (found, expected))
    for gradient, reference in zip(gradients, [dense[0] - dense[0] @ frozen @ frozen.T, *dense[1:]], strict=True):
        assert_near(gradient, reference)


def forward(images, weights):
    inputs = [images.flatten(1).double()]
    for weight in weights[:-1]:
        inputs.append(F.relu(inputs[-1] @ weight.T))
    return inputs[-1] @ weights[-1].T, inputs


def top_directions(rows, needed):
    _, values, directions = torch.linalg.svd(rows, full_matrices=False)
    return directions[: next(k for k in range(len(values) + 1) if (values[:k] ** 2).sum() >= needed)].T


@pytest.mark.parametrize("name", ["gpm", "irgp"])
def test_training_equals_algorithm_2_with_dense_projectors(name):
    config = tiny(name, projector__zeta=0.7, projector__beta=0.5, projector__search_energy=0.9, **PERMUTED)
    method, stream = start(config)
    zeta, beta, epsilon, lr = 0.7, 0.5, config.projector.epsilon, config.train.lr
    weights = [layer.weight.detach().double() for layer in method.shared_layers(stream[0])]
    frozen = [weight.new_zeros(weight.shape[1], 0) for weight in weights]
    for task in stream:
        relaxed, scales = [u[:, :0] for u in frozen], [torch.eye(0).double() for _ in frozen]
        is_searching = name == "irgp" and task.index > 0

        def scaled(weights, relaxed, scales):
            return [w + w @ v @ (s - torch.eye(len(s))) @ v.T for w, v, s in zip(weights, relaxed, scales, strict=True)]

        for epoch in range(3):
            if epoch and is_searching:
                images, labels = task.train.sample(
                    config.projector.search_images, task.random(config.seed, "search", epoch)
                )
                current = [w.detach().requires_grad_() for w in scaled(weights, relaxed, scales)]
                is_searching = False
                for i, gradient in enumerate(
                    torch.autograd.grad(F.cross_entropy(forward(images, current)[0], labels), current)
                ):
                    rest = frozen[i] @ frozen[i].T - relaxed[i] @ relaxed[i].T
                    left, values, _ = torch.linalg.svd(
                        rest @ top_directions(gradient, 0.9 * gradient.square().sum()), full_matrices=False
                    )
                    new = left[:, values >= zeta]
                    relaxed[i], scales[i] = (
                        torch.cat([relaxed[i], new], 1),
                        torch.block_diag(scales[i], torch.eye(new.shape[1])),
                    )
                    is_searching |= new.shape[1] > 0
            for images, labels, _ in epoch_batches(start(config)[0], task, epoch):
                tensors = [each.detach().requires_grad_() for each in weights + scales]
                loss = F.cross_entropy(forward(images, scaled(tensors[:3], relaxed, tensors[3:]))[0], labels)
                loss = loss * len(labels) / config.train.batch_size
                loss = loss + beta * sum((s - torch.eye(len(s))).square().sum() for s in tensors[3:])
                gradients = torch.autograd.grad(loss, tensors)
                weights = [w - lr * (g - g @ u @ u.T) for w, g, u in zip(weights, gradients, frozen, strict=False)]
                scales = [s.detach() - lr * g for s, g in zip(scales, gradients[3:], strict=True)]
        weights = scaled(weights, relaxed, scales)
        for i, rows in enumerate(forward(task.train.sample(300, task.random(0, "any"))[0], weights)[1]):
            rest = rows - rows @ frozen[i] @ frozen[i].T
            frozen[i] = torch.cat(
                [frozen[i], top_directions(rest, rest.square().sum() - (1 - epsilon) * rows.square().sum())], 1
            )

        facts = learn(method, task, stream)
        assert facts["layers"]["relaxed"] == [v.shape[1] for v in relaxed]
        assert any(facts["layers"]["relaxed"]) == (name == "irgp" and task.index > 0)
        for layer, weight, found, basis in zip(method.layers, weights, method.frozen, frozen, strict=True):
            assert_near(layer.weight, weight)
            assert_near(found @ found.T, basis @ basis.T, 1e-3)


@settings(max_examples=12)
@given(
    st.integers(0, 1000),
    st.sampled_from(["gpm", "irgp"]),
    st.sampled_from(["mlp", "lenet"]),
    st.sampled_from([{}, {"train__momentum": 0.9}, {"train__optimizer": "adam"}]),
)
def test_frozen_unrelaxed_inputs_give_the_same_layer_output_after_training(seed, name, net, optimizer):
    config = tiny(
        name, seed=seed, model__name=net, train__lr=0.005, train__epochs=2, projector__epsilon=0.9, **optimizer
    )
    method, stream = start(config)
    learn(method, stream[0], stream)
    before = [layer.weight.detach().clone() for layer in method.layers]
    bases = method.frozen
    learn(method, stream[1], stream)
    for constraint, old, frozen in zip(method.constraints, before, bases, strict=True):
        held = constraint.relaxations[0].remaining if constraint.relaxations else frozen
        assert not torch.equal(constraint.layer.weight, old)
        assert_near(constraint.layer.weight @ held, old @ held, 1e-5)


@settings(max_examples=12)
@given(
    st.integers(0, 1000), st.sampled_from(["irgp", "irgp-exp", "trgp", "trgp-reg"]), st.sampled_from(["mlp", "lenet"])
)
def test_consolidation_leaves_the_outputs_unchanged(seed, name, net):
    config = tiny(
        name, seed=seed, model__name=net, train__lr=0.01, train__epochs=1, projector__zeta=0.3, projector__trust=0.1
    )
    method, stream = start(config)
    learn(method, stream[0], stream)
    images, end_task, trained = next(stream[1].test.shard(100))[0], method.end_task, []
    method.end_task = lambda task: trained.append(method.active(images)) or end_task(task)
    facts = learn(method, stream[1], stream)
    assert any(facts["layers"]["relaxed"]) and any(facts["layers"]["recycled"])  # Searched, even in one epoch.
    assert_near(method.logits(images, stream[1]), trained[0], 1e-5)


@pytest.mark.parametrize("name", ["gpm", "irgp", "irgp-exp", "trgp"])
def test_a_frozen_space_that_fills_the_layer_is_survived(name, tmp_path):
    result = train(tiny(name, projector__epsilon=1, data__train_per_class=40, **PERMUTED), tmp_path)
    assert result["training"][-1]["layers"]["frozen"][0] == 64
    forgotten = result["accuracy_matrix"][0][0] - result["accuracy_matrix"][-1][0]
    assert forgotten <= (5 if name == "irgp" else 0)  # Only IRGP may change an old task's outputs.


def test_irgp_exp_relaxes_its_share_or_by_zeta(tmp_path):
    layers = train(tiny("irgp-exp", projector__share=0.25), tmp_path / "share")["training"][-1]["layers"]
    assert layers["relaxed"] == [round(frozen / 4) for frozen in layers["frozen"]]
    counts = [
        sum(
            train(tiny("irgp-exp", projector__relax_by="zeta", projector__zeta=zeta), tmp_path / str(zeta))["training"][
                1
            ]["layers"]["relaxed"]
        )
        for zeta in (0.3, 0.99)
    ]
    assert counts[0] > counts[1]


def test_convolutions_have_their_own_zeta(tmp_path):
    config = tiny("irgp", model__name="lenet", train__lr=0.01, projector__zeta=0.3, projector__zeta_conv=1)
    relaxed = train(config, tmp_path, tasks=2)["training"][1]["layers"]["relaxed"]
    assert relaxed[1] == 0 < min(relaxed[2:])


def test_plateau_stops_early_and_keeps_the_best_weights(tmp_path):
    changes = {"train__schedule": "plateau", "train__patience": 1, "train__lr": 0.5, "train__min_lr": 0.2}
    changes |= {"train__last_batch": "full"}  # Its noisy steps make the loss stall.
    changes |= {"data__stream": "permuted"}  # Six classes a task, so that validation is not perfect.
    method, stream = start(tiny("irgp", data__validation=0.3, train__epochs=200, projector__zeta=0.3, **changes))
    for task in stream[:2]:
        seen, measure = [], type(method).validation_loss
        validation = next(task.val.shard(256))

        def recorded(inputs, labels, seen=seen, measure=measure, validation=validation):
            loss = measure(method, inputs, labels)
            seen += [loss.item()] * torch.equal(inputs, validation[0])
            return loss

        method.validation_loss = recorded
        assert learn(method, task, stream)["epochs"] == len(seen) < 200
        assert F.cross_entropy(method.logits(validation[0], task), validation[1] - task.first).item() == pytest.approx(
            min(seen), rel=1e-3
        )


@pytest.mark.parametrize("net", ["alexnet", "resnet18"])
def test_batch_norm_is_frozen_after_the_first_task_and_takes_a_batch_of_one(net):
    method, stream = start(tiny("irgp", model__name=net, model__image_size=20, train__epochs=1, train__batch_size=25))
    learn(method, stream[0], stream)
    norms = {name: tensor.clone() for name, tensor in method.net.state_dict().items() if tensor.ndim == 1}
    learn(method, stream[1], stream)
    assert norms and all(torch.equal(method.net.state_dict()[name], tensor) for name, tensor in norms.items())
