"""Work that is done once: a first task, a fixed network's features, and looking at the files."""

import json
from pathlib import Path

import pytest
import torch
from helpers import FROZEN, VIT, tiny, write_digits

from grlora import open_study
from grlora.backbones.vit import Backbone
from grlora.cluster.allocation import Allocation
from grlora.data.stream import build_stream
from grlora.data.tree import Tree
from grlora.errors import InputError
from grlora.methods import GrLora
from grlora.methods.vit.frozen import Frozen
from grlora.plan import config_from, resolve
from grlora.store.folder import Folder
from grlora.study.definition import load_definition
from grlora.study.plan import Plan
from grlora.study.predictions import pictures
from grlora.study.schedule import Schedule
from grlora.testing import CPU, DIGITS, checkpoints, train, without_timing

TWO_TASKS = VIT | {"data.classes": 4, "data.tasks": 2}
LATER = {
    "vit": {
        "set": TWO_TASKS,
        "variants": {
            "drs": {"lms.weight": [0, 1]},
            "irgp": {"projector.kind": "irgp", "projector.zeta": [0.3, 0.9], "projector.epsilon": [0.8]},
            "gpm": {"projector.kind": "gpm"},
        },
    },
    "small-net": {
        "set": DIGITS | {"method": "irgp"},
        "space": {"projector.zeta": [0.3, 0.9], "projector.beta": [0, 9]},
    },
}


def first_facts():
    return [json.loads(file.read_text()) for file in Path("out/trials").glob("*/checkpoints/task-001.json")]


@pytest.mark.parametrize("content", LATER.values(), ids=LATER)
def test_a_first_task_is_trained_once_and_gives_exactly_the_separate_runs(content, study):
    rows = study(content)
    assert sum("borrowed_from" not in facts for facts in first_facts()) == 1 < len(rows)
    for row in rows.itertuples():
        stored = json.loads(Path(f"out/rows/{row.row:05d}.json").read_text())
        alone = train(config_from(stored["settings"]), f"alone-{row.row}")
        assert without_timing(stored["result"]) == without_timing(alone)
        for shared, own in zip(checkpoints(f"out/trials/{row.training}"), checkpoints(f"alone-{row.row}"), strict=True):
            assert shared.keys() == own.keys() and all(torch.equal(shared[name], own[name]) for name in own)


class Silent:
    def __getattr__(self, name):
        return lambda *_: None


def scheduled(content):
    plan = Plan(load_definition(content, {}, {}, {}), Folder.at("out"))
    return Schedule(plan, "out", 1, Allocation(1, 0, 1), Silent(), Silent())


def test_trainings_wait_for_a_first_task_that_is_under_way(workplace):
    schedule = scheduled(LATER["small-net"] | {"seeds": [1, 2]})
    one, two, three = (schedule.start_next(name) for name in "abc")
    assert [job["configs"][0]["seed"] for job in (one, two)] == [1, 2] and three is None
    schedule.report("a", 0.3, [train(config_from(one["configs"][0]), "run", tasks=1)])
    assert [schedule.start_next(name)["lenders"] for name in "cd"] == [[one["folder"]]] * 2


@pytest.mark.parametrize(
    "content",
    [
        {"set": VIT, "space": {"train.lr": [0.01, 0.02]}},
        {"set": DIGITS | {"method": "gpm"}, "space": {"projector.epsilon": [0.8, 0.9]}},
        {"set": VIT | {"method": "mine.py:Mine"}, "space": {"lms.weight": [1, 2]}},
    ],
)
def test_first_tasks_that_could_differ_are_not_shared(content, workplace):
    Path("mine.py").write_text("from grlora.methods import GrLora\nclass Mine(GrLora): pass")
    assert len({row.first_task for row in scheduled(content).plan.rows}) == 2


def test_a_users_subclass_inherits_no_promise():
    class Mine(GrLora):
        shares_first_task = True

    class Changed(Frozen):
        pass

    assert GrLora.shares_first_task and Frozen.is_fixed and Mine.shares_first_task
    assert not (Changed.is_fixed or Changed.shares_first_task)


def test_a_frozen_network_sees_each_image_once(tmp_path, monkeypatch):
    config, seen, embed = tiny("frozen", head__kind="ridge", data__validation=0.2), [], Backbone.embed
    monkeypatch.setattr(Backbone, "embed", lambda self, images: seen.append(len(images)) or embed(self, images))
    once = train(config, tmp_path / "once")
    images = sum(len(part) for task in build_stream(config, CPU) for part in (task.train, task.val, task.test))
    assert sum(seen) == images + 1  # One more counts the MACs.
    monkeypatch.setattr(Frozen, "is_fixed", False)
    assert without_timing(train(config, tmp_path / "again")) == without_timing(once)


def test_a_study_looks_at_its_files_once(workplace, monkeypatch):
    walks, walk = [], Tree.walk
    monkeypatch.setattr(Tree, "walk", lambda path: walks.append(path) or walk(path))
    settings = FROZEN | {"data.path": str(write_digits(Path("digits")))}
    scheduled({"set": settings, "space": {"data.tasks": [1, 2]}, "seeds": [1, 2, 3]})
    assert len(walks) == 1


def test_predictions_are_the_saved_models_and_outlive_the_checkpoints(study):
    settings = TWO_TASKS | {"data.path": str(write_digits(Path("digits"), count=20))}
    rows = study({"set": settings, "space": {"lora.rank": [1, 2]}, "keep_gb": 0})
    stored, (kept,) = open_study("out"), Path("out/trials").iterdir()
    for row in rows.itertuples():
        answers = stored.predictions(row.row)
        assert 100 * answers.groupby("task")["correct"].mean().mean() == pytest.approx(row.test_last)
        assert 100 * (answers["module"] == answers["task"]).mean() == pytest.approx(row.test_module_accuracy)
        assert [Path(source).parent.name for source in answers["source"]] == answers["label"].tolist()
        if row.training == kept.name:
            again = stored.model().predict(pictures(Folder.at("out"), row.row, answers["image"].tolist()))
            assert [each.label for each in again] == answers["predicted"].tolist()
            assert [each.confidence for each in again] == pytest.approx(answers["confidence"].tolist(), abs=1e-3)
    with pytest.raises(InputError, match="no predictions"):
        stored.predictions(9)


def test_stopping_early_gives_the_whole_runs_first_tasks(tmp_path):
    whole, short = (resolve("quick", DIGITS | {"method": "gpm", "data.stop_after": count}) for count in (None, 2))
    assert train(short, tmp_path / "short")["accuracy_matrix"] == train(whole, tmp_path / "all")["accuracy_matrix"][:2]
