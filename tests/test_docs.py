"""The manual's examples work."""

import re
from pathlib import Path

import pytest
from helpers import ROOT, VIT, options, result_of

from grlora.config.schema import settings_table
from grlora.study.definition import load_definition


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def test_the_projector_example_runs_and_reads_its_setting(grlora):
    Path("soft.py").write_text(blocks("extending.md", "python")[0])
    arguments = blocks("extending.md", "sh")[0].split()[1:]
    assert grlora(*arguments, *options(VIT), "--output", "half")[0] == 0
    assert grlora(*arguments[:-2], *options(VIT), "--output", "whole")[0] == 0
    half, whole = (result_of(name)["training"][1]["layers"]["recycled"] for name in ("half", "whole"))
    assert all(1 > more > less > 0 for more, less in zip(half, whole, strict=True))
    assert "no effect" in grlora(*arguments, "--set", "projector.epsilon=0.9")[2]


def test_the_study_files_load(tmp_path):
    (tmp_path / "mine.yaml").write_text(blocks("studies.md", "yaml")[0])
    assert load_definition(str(tmp_path / "mine.yaml"), {}, {}, {}).trials == 40
    assert len(load_definition(str(ROOT / "benchmarks/projectors.yaml"), {}, {}, {}).variants) == 4


def test_the_settings_page_is_current():
    assert settings_table() in (ROOT / "docs/settings.md").read_text()


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))], ids=lambda page: page.name
)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
