"""The manual's examples work."""

import re
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import yaml
from helpers import EXAMPLES, ROOT, VIT, blocks, options, write_classes

from grlora import load
from grlora.plan.catalogue import settings_table
from grlora.study.definition import load_definition
from grlora.testing import result_of
from grlora.tracking import MlflowClient, tracking_uri


def test_the_projector_example_runs_and_reads_its_setting(grlora):
    shutil.copy(EXAMPLES / "soft.py", "soft.py")
    arguments = Path("soft.py").read_text().splitlines()[2].split()[1:]
    assert grlora(*arguments, *options(VIT), "--output", "half")[0] == 0
    assert grlora(*arguments[:-2], *options(VIT), "--output", "whole")[0] == 0
    half, whole = (result_of(name)["training"][1]["layers"]["recycled"] for name in ("half", "whole"))
    assert all(1 > more > less > 0 for more, less in zip(half, whole, strict=True))
    assert "no effect" in grlora(*arguments, "--set", "projector.epsilon=0.9")[2]


def test_the_examples_of_own_data_and_models_run(grlora, capsys):
    Path("list.csv").write_text(blocks("data.md", "csv")[0])
    write_classes(Path("new_birds"), ["owl"], 4)
    Path("photos").mkdir()
    for index in range(4):
        shutil.copy(f"new_birds/owl/{index}.png", f"photos/00{index + 1}.jpg")
    shutil.copy("photos/001.jpg", "wren.jpg")
    settings = {key: value for key, value in VIT.items() if not key.startswith("data.")} | {"data.path": "list.csv"}
    assert grlora("train", "--preset", "folder", *options(settings), "--output", "runs/birds")[0] == 0
    for command in blocks("models.md", "sh")[:2]:
        assert grlora(*command.split(">")[0].split()[1:])[0] == 0
    assert sorted(load("runs/more_birds").class_names) == ["owl", "tit, blue", "wren"]
    client = MlflowClient(tracking_uri())
    (run,) = client.search_runs([client.get_experiment_by_name("grlora").experiment_id])
    for example in blocks("models.md", "python"):
        with mock.patch.object(sys, "path", list(sys.path)):
            exec(example.replace("RUN_ID", run.info.run_id), {})
        assert "wren" in capsys.readouterr().out


def test_the_study_files_load(tmp_path):
    (tmp_path / "mine.yaml").write_text(blocks("studies.md", "yaml")[0])
    assert load_definition(str(tmp_path / "mine.yaml"), {}, {}, {}).trials == 40
    retuned, elsewhere, sampled = (
        load_definition(yaml.safe_load(text), {}, {}, {}) for text in blocks("studies.md", "yaml")[1:]
    )
    assert retuned.retune and elsewhere.tune_on.tasks == 3 and sampled.search == "GPSampler"
    assert all(
        any(load_definition(str(file), {}, {}, {}).spaces.values()) for file in (ROOT / "benchmarks").glob("*.yaml")
    )


def test_the_settings_page_is_current():
    assert settings_table() in (ROOT / "docs/settings.md").read_text()


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))], ids=lambda page: page.name
)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
