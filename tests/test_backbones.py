"""Each kind of backbone equals timm's, before training and under each kind of adapter."""

import copy

import pytest
import timm
import torch
from helpers import tiny

from grlora.adapters import Insertion
from grlora.backbones.block import site_modules
from grlora.backbones.low_rank import LowRank, Update
from grlora.backbones.vit import Backbone
from grlora.errors import InputError
from grlora.plan import check, resolve
from grlora.testing import CPU, assert_near, train

ATTENTION, ALL = ["query", "key", "value", "proj"], ["query", "key", "value", "proj", "fc1", "fc2"]
KINDS = [
    ("test_vit", 32, ["key", "value"]),
    ("test_vit", 32, ["fc2"]),
    ("test_vit2", 32, ["query", "value", "fc1"]),  # Average pooling, registers and layer scale.
    ("test_vit3", 32, ALL),  # Attention pooling.
    ("test_vit4", 32, ["key"]),
    ("vit_small_patch14_dinov2", 28, ALL),
    ("vit_xsmall_patch16_clip_224", 32, ALL),
    ("deit_tiny_distilled_patch16_224", 32, ALL),
    ("deit3_small_patch16_224", 32, ["value"]),
    ("eva02_tiny_patch14_224", 28, ATTENTION),  # Rotary positions and a gated MLP.
    ("eva02_base_patch16_clip_224", 32, ATTENTION),  # Separate layers for queries, keys and values.
    ("vit_small_patch16_dinov3", 32, ALL),
]


def shaken(name, size, targets, precision="fp32"):
    """A backbone whose biases and layer scales are far from their starting values, which would hide a mistake."""
    torch.manual_seed(0)
    model = timm.create_model(name, img_size=size, num_classes=0, depth=2).eval().requires_grad_(False)
    for tensor in model.parameters():
        tensor.add_(torch.randn_like(tensor), alpha=0.3 if tensor.ndim == 1 else 0.03)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("grlora.backbones.vit.load_vit", lambda settings: model)
        return Backbone(tiny(train__precision=precision), CPU, targets), torch.randn(3, 3, size, size)


def random_update(backbone):
    shapes = {site: backbone.pretrained[site][:, parts].shape for site, parts in backbone.targets.items()}
    return Update(
        {
            site: LowRank(torch.randn(*shape[:3], 4), 0.02 * torch.randn(*shape[:2], 4, shape[3]))
            for site, shape in shapes.items()
        }
    )


@pytest.mark.parametrize(("name", "size", "targets"), KINDS)
def test_it_equals_timms_before_training_and_after_merging(name, size, targets):
    check(tiny(model__name=name, model__image_size=size, lora__targets=targets))
    backbone, images = shaken(name, size, targets)
    tokens, update, merged = backbone.embed(images), random_update(backbone), copy.deepcopy(backbone.model)
    assert_near(backbone.features(tokens, backbone.pretrained), backbone.model(images), 1e-5)

    for site, part in update.items():
        for block, changes in zip(merged.blocks, part.dense(), strict=True):
            pieces = [piece for layer in site_modules(block, site) for piece in layer.weight.split(changes.shape[1])]
            for index, change in zip(backbone.targets[site], changes, strict=True):
                pieces[index] += change
    expected = merged(images)
    assert not torch.allclose(expected, backbone.model(images), atol=1e-3)
    assert_near(backbone.features(tokens, backbone.pretrained, update), expected)
    assert_near(backbone.features(tokens, backbone.merged(backbone.pretrained, update)), expected)
    bank, chosen = backbone.bank([random_update(backbone), update]), torch.tensor([1, 0, 1])
    assert_near(backbone.infer_each(tokens, backbone.pretrained, bank, torch.arange(3), chosen)[::2], expected[::2])


@pytest.mark.parametrize(("name", "size", "targets"), KINDS)
def test_its_features_and_gradients_in_bf16_are_near_those_in_fp32(name, size, targets):
    found = []
    for precision in ("fp32", "bf16"):
        backbone, images = shaken(name, size, targets, precision)
        update, scale = random_update(backbone), torch.full([1], 0.1, requires_grad=True)
        ups = [part.up.requires_grad_() for part in update.values()]
        for insertions in ({}, {0: Insertion(torch.randn(1, 2, backbone.width), bottleneck=scale.mul)}):
            features = backbone.features(backbone.embed(images), backbone.pretrained, update, insertions)
            found.append([features, *torch.autograd.grad(features[:, ::2].sum(), ups)])
    for exact, rounded in zip(found[0] + found[1], found[2] + found[3], strict=True):
        assert_near(rounded, exact, 0.06)


def test_pretrained_weights_equal_timms_at_another_image_size():
    config = resolve("quick", {})
    backbone, images = Backbone(config, CPU), torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    theirs = timm.create_model(config.model.name, pretrained=True, img_size=32, num_classes=0).eval()
    assert_near(backbone.features(backbone.embed(images), backbone.pretrained), theirs(images), 1e-5)


@pytest.mark.parametrize("name", ["test_vit", "test_vit2"])
def test_prompts_prefixes_and_bottlenecks_follow_their_equations(name):
    backbone, images = shaken(name, 32, [])
    model, tokens, width = backbone.model, backbone.embed(images), backbone.width
    prompts, keys, values = torch.randn(1, 2, width), torch.randn(3, 5, width), torch.randn(3, 5, width)
    bottleneck, (first, last) = torch.nn.Linear(width, width), model.blocks
    insertions = {0: Insertion(prompts=prompts), 1: Insertion(prefix=(keys, values), bottleneck=bottleneck)}

    x = first(torch.cat([tokens, prompts.expand(3, -1, -1)], dim=1))
    query, key, value = last.attn.qkv(last.norm1(x)).chunk(3, dim=2)
    parts = (query, torch.cat([keys, key], dim=1), torch.cat([values, value], dim=1))
    heads = zip(*(part.chunk(last.attn.num_heads, dim=2) for part in parts), strict=True)
    mixed = torch.cat([(q @ k.mT / q.shape[2] ** 0.5).softmax(dim=2) @ v for q, k, v in heads], dim=2)
    x = x + last.ls1(last.attn.proj(mixed))
    x = x + last.ls2(last.mlp(last.norm2(x))) + bottleneck(x)
    expected = model.forward_head(model.norm(x[:, :-2]), pre_logits=True)
    assert_near(backbone.features(tokens, backbone.pretrained, insertions=insertions), expected, 1e-5)


@pytest.mark.parametrize("method", ["gr-lora", "slca"])
def test_an_eva_trains(method, tmp_path):
    config = tiny(method, model__name="eva02_tiny_patch14_224", model__image_size=14, data__tasks=2, train__lr=1e-5)
    assert train(config, tmp_path)["metrics"]["last"] > 40


def test_a_gated_mlp_is_refused_as_a_target():
    with pytest.raises(InputError, match="gated MLP"):
        check(tiny(model__name="eva02_tiny_patch14_224", model__image_size=28, lora__targets=["fc1"]))
