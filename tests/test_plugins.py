"""A user's own part in one file: its settings, where its code goes, and what happens when it is edited."""

import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest
from helpers import EXAMPLES, ROOT, VIT, options, tiny, write_classes

import grlora as package
from grlora import testing
from grlora.errors import InputError
from grlora.methods import VitMethod
from grlora.plan import check

DISTIL = {"set": VIT | {"method": "ideas/distil.py:Distil"}, "space": {"distil.weight": [0, 50]}}
HEADER = "import torch\nfrom grlora.config import *\nfrom grlora.methods import *\nfrom grlora.heads import *\n"


@pytest.fixture(autouse=True)
def ideas(workplace):
    shutil.copytree(EXAMPLES, "ideas")


def edit(file="ideas/distil.py", old="distance = 1 - ", new="distance = 2 - "):
    assert old in Path(file).read_text()
    Path(file).write_text(Path(file).read_text().replace(old, new))


def test_the_examples_are_short():
    assert max(len(file.read_text().splitlines()) for file in EXAMPLES.glob("*.py")) < 40


def test_a_study_varies_its_setting_beside_a_built_in_method(study):
    rows = study(
        {"set": VIT, "space": {"method": ["gr-lora", "ideas/distil.py:Distil"], "distil": {"weight": [0, 50]}}}
    )
    assert rows["method"].tolist() == ["gr-lora"] * 2 + ["distil.py:Distil"] * 2 and len(study.jobs) == 3
    curves = pd.read_parquet("out/curves.parquet").query("name == 'train_loss' and task == 3").set_index("row")["value"]
    assert curves[1] == curves[3] != curves[4]


def test_the_study_holds_the_file_and_its_model_runs_it_only_on_trust(study, grlora):
    study(DISTIL)
    assert (
        Path("out/plugins/distil.py").read_text()
        == Path("out/model/distil.py").read_text()
        == Path("ideas/distil.py").read_text()
    )
    shutil.rmtree("ideas")
    assert "own copy of 'distil.py'" in grlora("study", "out", "--seeds", "1993,1")[1] and len(study.jobs) == 4
    assert grlora("train", "out/best.yaml", "--output", "best")[0] == 0
    write_classes(Path("new"), ["a", "b"], 5)
    for arguments in (["predict", "out", "new"], ["learn", "out", "--data", "new", "--output", "more"]):
        status, _, errors = grlora(*arguments)
        assert status == 2 and "--trust-code" in errors and "distil.py:Distil" in errors
        assert grlora(*arguments, "--trust-code")[0] == 0
    assert len(package.load("more", trust_code=True).class_names) == 8
    assert package.open_study("out").model(2, trust_code=True).config.distil.weight == 50


def test_nothing_that_only_reads_runs_stored_code(study, grlora):
    Path("ideas/soft.py").write_text(Path("ideas/soft.py").read_text() + "open('ran', 'w').close()\n")
    Path("ideas/nearest_mean.py").write_text(Path("ideas/nearest_mean.py").read_text() + "open('ran', 'w').close()\n")
    heads = ["cosine", "ideas/nearest_mean.py:NearestMean"]
    study({"set": VIT | {"projector.kind": "ideas/soft.py:Soft"}, "space": {"head.kind": heads}})
    assert len(study.jobs) == 1  # The head's own setting does not part the two trainings.
    Path("ran").unlink()
    sys.modules["grlora.parts.loading"]._module.cache_clear()
    assert grlora("status", "out")[0] == grlora("report", "out")[0] == 0
    assert len(package.open_study("out").model(1).class_names) == 6  # Predicting needs no projector.
    with pytest.raises(InputError, match="trust_code=True"):
        package.open_study("out").model(2)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("key", "file", "old", "new"),
    [
        ("method", "distil.py:Distil", "distance = 1 - ", "distance = 2 - "),
        ("head.kind", "nearest_mean.py:NearestMean", "-torch.cdist", "torch.cdist"),
        ("routing.kind", "top_tasks.py:TopTasks", ".amax(", ".amin("),
        ("projector.kind", "soft.py:Soft", "freedom = 1 /", "freedom = 0.1 /"),
    ],
)
def test_an_edited_file_never_gets_old_results_or_runs_its_old_class(key, file, old, new, study):
    settings = VIT | {key: f"ideas/{file}"}
    study({"set": settings})
    first = package.train(set=settings, output="first", quiet=True)
    edit(f"ideas/{file.partition(':')[0]}", old, new)
    study({"set": settings}, status=2)
    assert "content of the" in study.errors
    with pytest.raises(InputError, match="content of the"):
        package.train(set=settings, output="first")
    assert testing.without_timing(package.train(set=settings, output="second", quiet=True)) != testing.without_timing(
        first
    )


def test_a_failed_plug_in_can_be_mended_in_the_same_study(study):
    edit(old="teacher = ", new="teacher = mistake + ")
    assert "NameError" in study(DISTIL, status=1)["error"][0]
    edit(old="mistake + ", new="")
    assert study(DISTIL)["status"].tolist() == ["finished"] * 2


@pytest.mark.slow
def test_an_edited_module_is_noticed_in_this_process_and_the_next(command, monkeypatch):
    monkeypatch.syspath_prepend("ideas")
    settings = VIT | {"projector.kind": "soft:Soft"}
    package.train(set=settings, output="run", quiet=True)
    edit("ideas/soft.py", "freedom = 1 /", "freedom = 0.1 /")
    with pytest.raises(InputError, match="Start Python again"):
        package.train(set=settings, output="other")
    done = command("-m", "grlora", "train", *options(settings), "--output", "run", status=2, PYTHONPATH="ideas")
    assert "content of the projector" in done.stderr


@pytest.mark.slow
def test_an_edited_package_never_gets_old_results(study, grlora, command):
    study({"set": VIT})
    grlora("train", *options(VIT), "--output", "run")
    shutil.copytree(ROOT / "grlora", "grlora")  # The working folder comes first on Python's path.
    edit("grlora/heads/base.py", "COSINE_SCALE = 20.0", "COSINE_SCALE = 10.0")
    for arguments in (["study", "out"], ["train", *options(VIT), "--output", "run"]):
        assert "code has been edited" in command("-m", "grlora", *arguments, status=2).stderr


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("class Mine: pass", "subclass of grlora.methods.Method"),
        ("class Other(GrLora): pass", "subclass of grlora.methods.Method"),
        ("class Mine(VitMethod): pass", "must define end_task, loss"),
        ("import absent_package", "No module named 'absent_package'"),
        ("class Mine(GrLora)", "SyntaxError"),
        ("class Mine(GrLora):\n class S(Section):\n  x: int = 1", "need a `prefix`"),
        (
            "class Mine(GrLora):\n class S(Section):\n  prefix = 'train'\n  lr: float = 1",
            "Put a new value in `defaults`",
        ),
        ("class Mine(GrLora):\n class S(Section):\n  prefix = 'mine'\n  x: int", "mine.x: Field required"),
        ("class Mine(GrLora):\n reads = {'projector.gian'}", "Did you mean 'projector.gain'"),
        ("class Mine(GrLora):\n only_when = {'lms.wieght': When('x', bool)}", "Did you mean 'lms.weight'"),
    ],
)
def test_a_faulty_file_is_refused_with_its_cause(source, message, grlora):
    Path("mine.py").write_text(HEADER + source)
    status, _, errors = grlora("train", "--set", "method=mine.py:Mine")
    assert status == 2 and message in errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--set method=ideas/distil.py:Distil --set distil.wieght=1", "Did you mean 'distil.weight'"),
        ("--set method=ideas/distil.py:Distil --set distil.weight=-1", "The weight of feature distillation"),
        ("--set distil.weight=1", "Unknown setting"),
        ("--set method=absent.py:Mine", "Cannot read absent.py"),
        ("--space method=ideas/distil.py:Distil,other/distil.py:Distil", "Rename one of them"),
        ("--set ridge.features=9", "read with head.kind=ridge"),
    ],
)
def test_its_settings_are_checked_like_any_other(arguments, message, grlora):
    shutil.copytree("ideas", "other")
    edit("other/distil.py")
    status, _, errors = grlora("study", "rank_sweep", *arguments.split())
    assert status == 2 and message in errors


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("ignores = {'train.head_lr'}", r"reads \['train.head_lr'\], which it does not declare"),
        ("reads = {'projector.zeta'}", r"declares \['projector.zeta'\], but never reads"),
        (
            "def extra_loss(self, _, features, __):\n  return self.config.gms.tau * features.mean()\n"
            " ignores = {'lms.weight', 'lms.trains'}",
            "before their stage",
        ),
    ],
)
def test_the_contract_finds_a_setting_that_is_lost_idle_or_read_too_early(body, message):
    Path("mine.py").write_text(f"{HEADER}class Mine(GrLora):\n {body}")
    with pytest.raises(AssertionError, match=message):
        testing.assert_reads_what_it_declares(testing.tiny_config({"method": "mine.py:Mine"}))


def test_settings_of_any_type_are_stored_and_resume(workplace):
    fields = "\n  prefix = 'mine'\n  layers: tuple[int, int] = (0, 1)\n  names: list[str] = Field(default_factory=list)"
    Path("mine.py").write_text(f"{HEADER}from pydantic import Field\nclass Mine(GrLora):\n class S(Section):{fields}")
    for _ in range(2):
        result = package.train(set=VIT | {"method": "mine.py:Mine", "mine.layers": (1, 2)}, output="run", quiet=True)
    assert (result["config"]["mine.layers"], result["config"]["mine.names"]) == ([1, 2], [])


PROMPTED = """
from grlora.adapters import Insertion

class Prompted(VitMethod):
    replaced, prompts = ("prompts",), None

    def begin_task(self, task):
        super().begin_task(task)
        drawn = self.head.new_tensor(task.random(self.config.seed, "prompts").normal(size=(1, 3, self.backbone.width)))
        self.prompts = torch.nn.Parameter(drawn if self.prompts is None else self.prompts.clone())

    def learned(self):
        return super().learned() | {"prompts": Learned(self.prompts, self.config.train.lr)}

    def infer(self, tokens, weights, module):
        return self.backbone.features(tokens, weights, insertions={0: Insertion(prompts=self.prompts)})

    def loss(self, inputs, labels):
        return self.task_loss(self.infer(self.backbone.embed(inputs), self.weights, None), labels)

    @torch.no_grad()
    def end_task(self, task):
        return Outcome(self.class_record(task, self.weights) | {"prompts": self.prompts}, {})

    def absorb(self, task, record):
        super().absorb(task, record)
        self.prompts = record.get("prompts")
"""


def test_a_prompt_method_fits_in_one_file(workplace):
    Path("mine.py").write_text(HEADER + PROMPTED)
    config = tiny("mine.py:Prompted", head__kind="discriminant")
    assert issubclass(config.parts["method"], VitMethod) and "method" in check(config)
    assert testing.train(config, "whole")["metrics"]["last"] > 60
    testing.assert_resumes_exactly(config, workplace / "whole", workplace / "resumed")
    testing.assert_model_predicts_as_evaluated(config, workplace / "whole")
    testing.assert_reads_what_it_declares(config)
