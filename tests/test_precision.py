"""The faster routines give what the plain ones do, and stored results keep their precision."""

import json
from pathlib import Path

import pytest
import torch
from helpers import VIT, start, tiny

from grlora import load
from grlora.backbones import kernels
from grlora.backbones.vit import Backbone
from grlora.plan import resolve
from grlora.runtime import precision
from grlora.saved import model
from grlora.study import runner
from grlora.testing import CPU, assert_near, checkpoints, train, without_timing


@pytest.fixture
def give_bf16(monkeypatch):
    """From the call on, this CPU is taken to have bf16, which torch then emulates."""

    def give(has_bf16=True):
        for module in (precision, model, runner):
            monkeypatch.setattr(module, "has_bf16", lambda device: has_bf16)

    return give


def drawn(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def test_attention_in_bf16_has_the_gradients_of_its_equation():
    *inputs, outer = drawn((2, 3, 5, 16), (2, 3, 9, 16), (2, 3, 9, 16), (2, 3, 5, 16))
    inputs[1] += 20  # Trained keys share a large offset.
    low = [each.bfloat16().requires_grad_() for each in inputs]
    query, key, value = exact = [each.detach().double().requires_grad_() for each in low]
    found, expected = kernels.attention(*low), (query @ key.mT / 4).softmax(dim=3) @ value
    assert_near(found, expected, 0.01)
    for ours, wanted in zip(
        *(torch.autograd.grad(y, x, outer) for y, x in ((found, low), (expected, exact))), strict=True
    ):
        assert_near(ours, wanted, 0.02)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_training_through_onednn_gives_the_same_run(tmp_path, monkeypatch):
    results = []
    for is_used in (False, True):
        monkeypatch.setattr(kernels, "is_mkl_held_back", lambda is_used=is_used: is_used)
        results.append(train(tiny(lora__targets=["key", "fc2"]), tmp_path / str(is_used)))
    assert results[0]["metrics"]["macs_per_pass"] == results[1]["metrics"]["macs_per_pass"]
    for plain, fast in zip(checkpoints(tmp_path / "False"), checkpoints(tmp_path / "True"), strict=True):
        for name in ("head", "own_means", "shared.up"):
            assert_near(fast[name], plain[name], 2e-3)


@pytest.mark.parametrize("name", ["bf16", "bf16-mixed"])
def test_a_pretrained_vits_features_in_bf16_are_close_to_those_in_fp32(name):
    _, stream = start(resolve("quick", {}))
    images = next(stream[0].test.shard(4))[0]
    low, exact = (Backbone(resolve("quick", {"train.precision": each}), CPU) for each in (name, "fp32"))
    features = low.infer(low.embed(images), low.pretrained)
    assert features.dtype == torch.float32 and not torch.equal(features, exact.model(images))
    assert_near(features, exact.model(images), 0.06)


def test_auto_is_bf16_where_the_cpu_has_it_and_the_model_keeps_that(tmp_path, give_bf16):
    give_bf16()
    result = train(tiny(data__classes=4, data__tasks=2), tmp_path)
    assert result["environment"]["precision"] == "bf16" and result["config"]["train.precision"] == "auto"
    assert {tensor.dtype for task in checkpoints(tmp_path) for tensor in task.values()} == {torch.float32}
    assert load(tmp_path).method.backbone.dtype == torch.bfloat16
    give_bf16(False)
    assert load(tmp_path).method.backbone.dtype == torch.float32
    assert train(tiny(data__classes=4, data__tasks=2), tmp_path) == result  # A finished run still opens.


def test_what_began_in_fp32_stays_so_on_a_cpu_with_bf16(tmp_path, give_bf16):
    whole = train(tiny(), tmp_path / "whole")
    train(tiny(), tmp_path / "moved", tasks=1)
    give_bf16()
    assert without_timing(train(tiny(), tmp_path / "moved")) == without_timing(whole)
    description = json.loads((tmp_path / "whole/model/model.json").read_text())
    assert description.pop("precision") == "fp32"
    (tmp_path / "whole/model/model.json").write_text(json.dumps(description))  # As releases up to 0.3 wrote it.
    assert {load(tmp_path / name).method.backbone.dtype for name in ("whole", "moved")} == {torch.float32}


def test_a_studys_new_rows_take_the_precision_of_its_first(study, give_bf16):
    content = {"set": VIT | {"data.classes": 4, "data.tasks": 2}, "seeds": [1]}
    study(content)
    give_bf16()
    assert study(content | {"seeds": [1, 2]})["precision"].tolist() == ["fp32", "fp32"]
    assert study(content, "new")["precision"].tolist() == ["bf16"]
    give_bf16(False)
    study(content | {"seeds": [1, 2]}, "new", status=2)
    assert "computed in bf16" in study.errors and len(list(Path("new/rows").iterdir())) == 1


def test_earlier_releases_had_bf16_only_on_a_gpu_or_on_request():
    cases = [("auto", "cpu"), ("auto", "NVIDIA H100"), ("bf16", "cpu"), ("fp32", "NVIDIA H100")]
    found = [precision.recorded(setting, {"device": device}) for setting, device in cases]
    assert found == ["fp32", "bf16-mixed", "bf16-mixed", "fp32"]
