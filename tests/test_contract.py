"""What every method, head, router and projector promises: `grlora.testing`, on the built-in ones and the examples."""

import pytest
import torch
from helpers import EVERY_METHOD, EXAMPLES, tiny
from safetensors.torch import load_file

from grlora import testing
from grlora.errors import InputError
from grlora.plan import single_config
from grlora.plan.builtin import HEADS
from grlora.plan.catalogue import builtin_settings
from grlora.testing import assert_same_run, checkpoints, train, train_on_workers

EVERY_SITE = ["value", "proj", "fc1", "fc2"]
PLAIN = EVERY_METHOD | {
    "irgp-projector": tiny(projector__kind="irgp", augment__flip=True),
    **{f"{name}-head": tiny(head__kind=name) for name in HEADS if name != "cosine"},
    "random-features": tiny("frozen", head__kind="ridge", ridge__features=200),
    "joint-ridge": tiny("joint", head__kind="ridge", ridge__penalty=0.01),
    "every-site": tiny(
        lora__targets=EVERY_SITE, train__optimizer="adamw", train__weight_decay=0.1, train__warmup=0.2, train__lr=3e-4
    ),
    "every-site-irgp": tiny(lora__targets=EVERY_SITE, projector__kind="irgp", augment__rand_operations=1),
    "own-head": tiny("lora-drs", head__kind=f"{EXAMPLES}/nearest_mean.py:NearestMean"),
    "own-router": tiny(routing__kind=f"{EXAMPLES}/top_tasks.py:TopTasks"),
    "own-projector": tiny(projector__kind=f"{EXAMPLES}/soft.py:Soft"),
    **{f"permuted-{name}": tiny(name, data__stream="permuted", model__name="mlp") for name in ("trgp", "er", "joint")},
}
CONFIGS = PLAIN | {
    f"dropout-{name}": tiny(name, model__name="alexnet", model__image_size=20, train__epochs=2, train__lr=0.01)
    for name in ("irgp", "er")
}
CONFIGS |= {
    f"resnet-{name}": tiny(name, model__name="resnet18", model__image_size=9, train__epochs=3, train__lr=0.02)
    for name in ("trgp", "joint", "single-task")
}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """Each config's folder and result, trained when it is first asked for."""
    done = {}

    def get(name):
        if name not in done:
            folder = tmp_path_factory.mktemp("run")
            done[name] = folder, train(CONFIGS[name], folder)
        return done[name]

    return get


@pytest.fixture(scope="module")
def on_two_workers(tmp_path_factory):
    return train_on_workers(PLAIN, 2, tmp_path_factory.mktemp("ddp"))


@pytest.mark.parametrize("name", CONFIGS)
def test_it_learns(name, unbroken):
    config, result = CONFIGS[name], unbroken(name)[1]
    needs_task = config.parts["method"].needs_task
    # Without alignment, or with all of B shared, a random backbone cannot tell tasks apart.
    if name in ("sequential-lora", "inflora", "own-projector"):
        assert result["accuracy_matrix"][0][0] > 60 and result["metrics"]["last"] > 20
    else:
        assert result["metrics"]["last"] > (65 if needs_task and config.data.stream == "split" else 45)
    assert (result["metrics"]["fwt"] is not None) == (needs_task and config.method != "joint")


@pytest.mark.parametrize("name", CONFIGS)
def test_it_resumes_exactly(name, unbroken, tmp_path):
    testing.assert_resumes_exactly(CONFIGS[name], unbroken(name)[0], tmp_path)


@pytest.mark.parametrize("name", PLAIN)
def test_two_workers_agree_with_one(name, unbroken, on_two_workers):
    assert_same_run(on_two_workers / name, unbroken(name)[0], 2)


@pytest.mark.parametrize("name", CONFIGS)
def test_its_saved_model_gives_the_evaluations_predictions_and_holds_no_image(name, unbroken):
    folder, result = unbroken(name)
    testing.assert_model_predicts_as_evaluated(CONFIGS[name], folder)
    saved = [tensor for file in (folder / "model").glob("*.safetensors") for tensor in load_file(file).values()]
    assert torch.uint8 not in {tensor.dtype for tensor in saved}
    buffer = sum(tensor.nbytes for key, tensor in checkpoints(folder)[-1].items() if key.startswith("buffer."))
    assert result["metrics"]["stored_bytes"] == pytest.approx(
        sum(tensor.nbytes for tensor in saved) + buffer, abs=3e4, rel=2e-3
    )


@pytest.mark.parametrize("name", CONFIGS)
def test_it_reads_what_it_declares(name):
    testing.assert_reads_what_it_declares(CONFIGS[name])


@pytest.mark.parametrize("name", EVERY_METHOD)
def test_it_refuses_the_settings_that_it_does_not_read(name):
    config = EVERY_METHOD[name]
    unread = builtin_settings().keys() - config.reads
    assert unread
    for key in unread:
        with pytest.raises(InputError, match=f"{key} would have no effect"):
            single_config("quick", config.effective() | {key: builtin_settings()[key].default})


class TestTheExampleMethod(testing.Contract):
    settings = {"method": f"{EXAMPLES}/distil.py:Distil", "distil.weight": 2}  # noqa: RUF012
