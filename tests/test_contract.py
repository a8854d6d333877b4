"""What every method promises."""

import pytest
import torch
from helpers import CPU, EVERY_METHOD, assert_same_run, checkpoints, tiny, train, train_on_workers, without_timing
from safetensors.torch import load_file

from grlora import load
from grlora.config import FIELDS
from grlora.data.stream import build_stream
from grlora.errors import InputError
from grlora.methods import method_class
from grlora.settings import effective, reads, single_config

PLAIN = EVERY_METHOD | {
    "irgp-projector": tiny(projector__kind="irgp", augment__flip=True),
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
    needs_task = method_class(config).needs_task
    if name in ("sequential-lora", "inflora"):  # Without alignment, a random backbone cannot tell tasks apart.
        assert result["accuracy_matrix"][0][0] > 60 and result["metrics"]["last"] > 20
    else:
        assert result["metrics"]["last"] > (65 if needs_task and config.data.stream == "split" else 45)
    assert (result["metrics"]["fwt"] is not None) == (needs_task and config.method != "joint")


@pytest.mark.parametrize("name", CONFIGS)
def test_it_resumes_exactly(name, unbroken, tmp_path):
    folder, result = unbroken(name)
    train(CONFIGS[name], tmp_path, tasks=2)
    assert without_timing(train(CONFIGS[name], tmp_path)) == without_timing(result)
    for resumed, whole in zip(checkpoints(tmp_path), checkpoints(folder), strict=True):
        assert all(torch.equal(resumed[key], whole[key]) for key in whole)


@pytest.mark.parametrize("name", PLAIN)
def test_two_workers_agree_with_one(name, unbroken, on_two_workers):
    assert_same_run(on_two_workers / name, unbroken(name)[0], 2)


@pytest.mark.parametrize("name", CONFIGS)
def test_its_saved_model_gives_the_evaluations_predictions_and_holds_no_image(name, unbroken):
    folder, result = unbroken(name)
    model = load(folder / "model", "cpu")
    for task, accuracy in zip(build_stream(CONFIGS[name], CPU), result["accuracy_matrix"][-1], strict=True):
        predicted = model.predict(task.test.store.fetch(), task.index + 1 if model.method.needs_task else None)
        truth = [task.class_names[label - task.first] for label in task.test.labels]
        correct = sum(each.label == label for each, label in zip(predicted, truth, strict=True))
        assert 100 * correct / len(truth) == pytest.approx(accuracy)
    saved = [tensor for file in (folder / "model").glob("*.safetensors") for tensor in load_file(file).values()]
    assert torch.uint8 not in {tensor.dtype for tensor in saved}
    buffer = sum(tensor.nbytes for key, tensor in checkpoints(folder)[-1].items() if key.startswith("buffer."))
    assert result["metrics"]["stored_bytes"] == pytest.approx(
        sum(tensor.nbytes for tensor in saved) + buffer, abs=3e4, rel=2e-3
    )


@pytest.mark.parametrize("name", CONFIGS)
def test_its_saved_model_answers_alone_as_in_company(name, unbroken):
    model = load(unbroken(name)[0] / "model", "cpu")
    images, task = build_stream(CONFIGS[name], CPU)[1].test.store.fetch()[:8], 2 if model.method.needs_task else None
    together, alone = model.predict(images, task), [model.predict([image], task)[0] for image in images]
    assert [each.label for each in alone] == [each.label for each in together]
    assert [each.confidence for each in alone] == pytest.approx([each.confidence for each in together], abs=1e-4)


@pytest.mark.parametrize("name", EVERY_METHOD)
def test_it_refuses_the_settings_that_it_does_not_read(name):
    config = EVERY_METHOD[name]
    unread = FIELDS.keys() - reads(config)
    assert unread
    for key in unread:
        with pytest.raises(InputError, match=f"{key} would have no effect"):
            single_config("quick", effective(config) | {key: config.flat()[key]})
