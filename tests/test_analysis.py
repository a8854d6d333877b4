"""The statistics, on made-up results whose truth is known."""

import io
import itertools
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from grlora.store.folder import Folder
from grlora.study.files import StudyFiles
from grlora_analysis.data import Study
from grlora_analysis.efficiency import COSTS
from grlora_analysis.latex import latex_text
from grlora_analysis.output import Section, Table, save
from grlora_analysis.report import write_report
from grlora_analysis.results import published, results
from grlora_analysis.scaling import scaling
from grlora_analysis.sensitivity import axis_table, importances, searched_trials
from grlora_analysis.stats import paired, pareto_front, spread

NASTY = r"=1+1 <script>&_%$#{}~^\input{x} | [a](b) *ζ* ≥ αΩ é ß → 鳥"


def made_up(space, accuracy, seeds=range(5), defaults=None, search="grid", variant=""):
    """A study whose accuracies are `accuracy(values, seed)`."""
    lines = []
    for number, (seed, values) in enumerate(itertools.product(seeds, space)):
        line = {"row": number, "variant": variant, **values, "seed": seed, "setting": str(values), "trial": number}
        line |= {"stage": "grid" if search == "grid" else "search", "role": None, "status": "finished", "error": None}
        line |= {
            "method": "gr-lora",
            "unread": "",
            "changed": "{}",
            "device": "cpu",
            "seconds_total": 9.0,
            "seconds_evaluate": 1.0,
        }
        lines.append(
            line
            | {metric: 1.0 for metric, _ in COSTS.values()}
            | dict.fromkeys(["val_last", "test_last"], accuracy(values, seed))
        )
    names = [("val_accuracy", 0), ("test_accuracy", 0), ("task_accuracy", 1)]
    curves = pd.DataFrame(
        [(line["row"], 1, *name, line["val_last"]) for line in lines for name in names],
        columns=["row", "task", "name", "index", "value"],
    )
    definition = {
        "name": "made up",
        "question": variant,
        "preset": "quick",
        "search": search,
        "set": {},
        "variants": {variant: {"fixed": [1]}},
        "prune": False,
        "timed": False,
        "seeds": list(seeds),
    }
    description = {
        "definition": definition,
        "keys": list(space[0]),
        "variants": {variant: {"defaults": defaults or space[0]}},
    }
    return StudyFiles(description | {"default_setting": str(defaults or space[0])}, pd.DataFrame(lines), curves)


def grid(**axes):
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def cells(table, name):
    return [row[table.header.index(name)] for row in table.rows]


@given(st.integers(0, 10**6), st.integers(2, 12))
def test_spreads_and_paired_intervals_equal_scipys(seed, n):
    first, second = map(pd.Series, np.random.default_rng(seed).normal(60, 3, (2, n)))
    assert spread(first) == pytest.approx((stats.tmean(first), stats.tstd(first), n))
    difference, test = paired(first, second[::-1]), stats.ttest_rel(first, second)
    assert (difference.low, difference.high) == pytest.approx(tuple(test.confidence_interval(0.95)))
    assert (difference.verdict == "within noise") == (test.pvalue > 0.05)


def test_one_seed_or_two_equal_differences_give_no_verdict():
    assert paired(pd.Series([70.0]), pd.Series([60.0])).verdict == "too few seeds to tell"
    assert paired(pd.Series([61.0, 66.0]), pd.Series([60.0, 65.0])).verdict == "too few seeds to tell"


def test_a_planted_effect_is_found_under_larger_differences_between_seeds():
    random = np.random.default_rng(1)
    study = Study(
        made_up(
            grid(rank=[1, 5, 10], other=[0, 1]),
            lambda v, seed: 50 + 8 * seed - 2 * (v["rank"] == 1) + random.normal(0, 0.3),
            defaults={"rank": 10, "other": 0},
        )
    )
    rank, other = map(axis_table, study.axes())
    assert cells(rank, "Verdict") == ["worse", "within noise", "default"] and cells(rank, "n") == [5] * 3
    assert cells(rank, "Δ test last")[0].low < -2 < cells(rank, "Δ test last")[0].high
    assert cells(other, "Verdict") == ["default", "within noise"]
    assert "Worse than rank=10, other=0: rank=1" in results(study).answer


def test_with_no_effect_about_one_comparison_in_twenty_is_called():
    random, called = np.random.default_rng(0), 0
    for _ in range(200):
        (axis,) = Study(made_up(grid(rank=[1, 5]), lambda _, seed: 50 + seed + random.normal(), range(3))).axes()
        called += cells(axis_table(axis), "Verdict")[1] != "within noise"
    assert 3 <= called <= 19


def test_without_the_default_the_reference_is_the_best_by_validation():
    files = made_up(grid(rank=[1, 5]), lambda v, seed: 50 + v["rank"] + seed / v["rank"], defaults={"rank": 10})
    files.results["test_last"] = 100 - files.results["val_last"]
    (axis,) = Study(files).axes()
    assert cells(axis_table(axis), "Verdict")[1] == "best by validation"
    assert results(Study(files)).answer.startswith("Best by validation: rank=5")


def test_unfinished_and_unread_rows_bias_no_mean():
    files = made_up(grid(rank=[1, 5], other=[0, 1]), lambda v, seed: 50.0 + 20 * v["other"])
    files.results.loc[3, ["status", "test_last", "val_last"]] = ["pruned", np.nan, np.nan]
    table = axis_table(next(Study(files).axes()))
    assert [each.mean for each in cells(table, "Test last")] == [58, 58] and cells(table, "Not finished") == [
        "",
        "1 pruned",
    ]

    files = made_up(grid(tau=[1, 5], weight=[0, 1]), lambda v, seed: 50.0 + v["weight"] * v["tau"])
    files.results.loc[files.results["weight"] == 0, ["unread", "setting"]] = "tau"
    assert cells(axis_table(next(Study(files).axes())), "Δ test last")[1].mean == 4
    assert cells(results(Study(files)).tables[0], "n") == [5, 5, 5]


def test_importance_finds_the_planted_key():
    random = np.random.default_rng(0)
    space = [{"idle": random.random(), "lr": random.random(), "kind": random.choice(["a", "b"])} for _ in range(40)]
    study = Study(
        made_up(space, lambda v, _: 60 - 30 * (v["lr"] - 0.5) ** 2 + random.normal(0, 0.3), [0], search="tpe")
    )
    shares = importances(searched_trials(study, ""), ["idle", "lr", "kind"])
    assert shares["lr"] > 0.7 and shares.sum() == pytest.approx(1)


def test_the_pareto_front_and_parallel_efficiency():
    assert pareto_front([60, 70, 65, 70, 60], [1, 3, 4, 5, 1]) == [True, True, False, False, True]
    files = made_up(grid(workers=[1, 4]), lambda *_: 50.0)
    files.results.loc[files.results["workers"] == 4, "seconds_total"] = 3.0
    (table,) = scaling(Study(files)).tables
    assert cells(table, "Speed-up") == [1, 3] and cells(table, "Efficiency (%)") == [100, 75]


def test_a_published_figure_is_shown_only_for_its_own_protocol():
    study = Study(made_up(grid(rank=[10]), lambda *_: 50.0))
    study.definition["preset"] = "cifar100"
    assert (
        published(study, study.rows.assign(changed='{"data.tasks": 20, "data.validation": 0.1}'))
        == "91.46 (GR-LoRA Table 1)"
    )
    assert published(study, study.rows.assign(changed='{"train.epochs": 1}')) == ""


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    studies = [
        made_up(grid(lora_rank=[1, 5]), lambda v, seed: 50.0 - v["lora_rank"] * seed, variant=name)
        for name in (NASTY, "")
    ]
    write_report(studies, Folder.at(folder))
    return folder


def test_a_report_on_several_studies_is_self_contained_and_keeps_text_as_text(report):
    page = (report / "report.html").read_text()
    assert "<script>" not in page and "&lt;script&gt;" in page and "href=" not in page
    assert (
        page.index("Best by validation") < page.index("<table>") and page.count('src="') == page.count('src="data:') > 0
    )
    table = pd.read_csv(report / "tables/all-studies.csv")
    assert table["Setting"][0] == f"'{NASTY}, lora_rank=1" and table["Test last"].tolist() == [48, 40] * 2
    assert "\\<script>" in (report / "tables/all-studies.md").read_text()


def test_a_table_keeps_its_numbers_in_csv():
    table = Table("t", "T", ["Setting", "Empty", "Last"], [["a", None, spread(pd.Series([1.0, 2.0]))]])
    assert pd.read_csv(io.StringIO(table.csv())).iloc[0].to_dict() == {
        "Setting": "a",
        "Last": 1.5,
        "Last std": pytest.approx(0.5**0.5),
    }
    assert table.markdown() == "| Setting | Last |\n|---|--:|\n| a | 1.50 ± 0.71 |\n"


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex and booktabs")
def test_the_latex_compiles(report):
    tables = "\n\n".join(f"\\input{{tables/{file.name}}}" for file in (report / "tables").glob("*.tex"))
    (report / "paper.tex").write_text(
        f"\\documentclass{{article}}\\usepackage{{booktabs}}\\begin{{document}}\n{tables}\n\\end{{document}}"
    )
    done = subprocess.run(
        ["pdflatex", "-halt-on-error", "paper.tex"],
        cwd=report,
        capture_output=True,
        text=True,
        errors="replace",
        stdin=subprocess.DEVNULL,
    )
    assert done.returncode == 0, done.stdout[-2000:]


@given(st.text(st.characters(exclude_categories=["Cs"])))
def test_latex_is_ascii(text):
    assert Table("name", text, ["Setting"], [[f"a{text}"]]).latex().isascii()


def test_latex_names_what_it_can():
    assert latex_text("≥ α λ Σ ü") == r"$\geq$ $\alpha$ $\lambda$ $\Sigma$ \"{u}" and "U+9CE5" in latex_text("鳥")


@pytest.mark.parametrize("names", [["a/b", "a b"], ["A", "a"], ["鳥" * 100 + "1", "鳥" * 100 + "2"], ["+", "?", "-"]])
def test_tables_whose_names_look_alike_each_get_a_file(names, tmp_path):
    save(Section("", [Table(f"t-{name}", "", ["Name"], [[f"x{name}"]]) for name in names]), Folder.at(tmp_path))
    files = list(tmp_path.glob("tables/*.csv"))
    assert len({file.name.casefold() for file in files}) == len(names)
    assert sorted(pd.read_csv(file)["Name"][0] for file in files) == sorted(f"x{name}" for name in names)
