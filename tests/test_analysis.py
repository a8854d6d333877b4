"""A report's statistics and wording, on made-up results whose truth is known."""

import io
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT
from hypothesis import given
from hypothesis import strategies as st
from made_up import assert_compiles, cells, grid, made_up, named, retuned
from scipy import stats

from grlora import InputError, compare
from grlora.backbones.small_nets import SMALL_NETS
from grlora.plan.builtin import SMALL_NET_METHODS, VIT_METHODS
from grlora.store.folder import Folder
from grlora.study.files import ReportOptions, read_folder
from grlora_analysis import streams
from grlora_analysis.curves import curves
from grlora_analysis.data import Study
from grlora_analysis.efficiency import efficiency
from grlora_analysis.fits import fit_power_law
from grlora_analysis.latex import latex_text
from grlora_analysis.output import Section, save
from grlora_analysis.report import write_report
from grlora_analysis.results import results
from grlora_analysis.scaling import scaling
from grlora_analysis.sensitivity import importances, searched_trials, sensitivity
from grlora_analysis.stats import pareto_front, spread
from grlora_analysis.table import Table
from grlora_analysis.tuned import tuned

NASTY = r"=1+1 <script>&_%$#{}~^\input{x} | [a](b) *ζ* ≥ αΩ é ß → 鳥"


@pytest.fixture
def drawn(monkeypatch):
    """The figures that are made, undrawn, since drawing is slow."""
    figures = []
    monkeypatch.setattr("grlora_analysis.output.Figure.savefig", lambda figure, *_, **__: figures.append(figure))
    return figures


def noisy(effect, size=0.3):
    """Accuracies with a large effect of the seed, and a small one of chance."""
    random = np.random.default_rng(1)
    return lambda values, seed: 50 + 3 * seed + effect(values) + random.normal(0, size)


def verdicts_in(study, name="results"):
    return cells(named(results(study), name), "Verdict")


@given(st.integers(0, 10**6), st.integers(2, 12))
def test_spreads_equal_scipys(seed, n):
    values = np.random.default_rng(seed).normal(60, 3, n)
    assert spread(values) == pytest.approx((stats.tmean(values), stats.tstd(values), n))


def test_a_planted_effect_is_found_and_all_the_tables_share_one_error(drawn):
    files = made_up(
        grid(rank=[1, 5, 10], other=[0, 1]), noisy(lambda v: -2 * (v["rank"] == 1)), range(5), {"rank": 10, "other": 0}
    )
    study = Study(files)
    rank, other = sensitivity(study).tables
    assert cells(rank, "Verdict") == ["worse", "within noise", "reference"] and cells(rank, "n") == [5] * 3
    assert cells(rank, "Δ test last")[0].low < -2 < cells(rank, "Δ test last")[0].high
    assert cells(other, "Verdict") == ["reference", "within noise"]
    expected = compare(files.results, reference=files.description["default_setting"], comparisons=5 + 2 + 1)
    assert cells(named(results(study), "differences"), "p") == pytest.approx(expected["p"].tolist())


def test_the_headline_reads_as_sentences():
    files = made_up(
        grid(rank=[10, 1, 20]),
        lambda v, seed: 70.0 + seed - 9 * (v["rank"] == 1) + (v["rank"] == 20) * seed / 2,
        range(3),
    )
    assert results(Study(files)).answer == (
        "Compared with rank=10 (the default), rank=1 is 9.0 points worse; rank=20 is within noise. "
        "The best by validation is rank=20, with a last test accuracy of 71.50 ± 1.50 over 3 seeds. "
        "A true difference under about 1.1 points could have been missed; "
        "about 8 seeds would settle the gap to rank=20 (+0.5)."
    )


def test_without_the_default_the_reference_is_the_best_by_validation_and_every_pair_counts():
    files = made_up(grid(rank=[1, 5, 2]), noisy(lambda v: v["rank"]), defaults={"rank": 10})
    files.results["test_last"] = 100 - files.results["val_last"]
    section = results(Study(files))
    assert cells(section.tables[0], "Verdict") == ["better", "reference", "better"]
    expected = compare(files.results, reference=str({"rank": 5}), picked=True)
    assert [each.low for each in cells(section.tables[1], "Δ test last")] == pytest.approx(expected["low"].tolist())
    assert section.answer.startswith("Compared with rank=5 (the best by validation)")


@pytest.mark.parametrize(
    ("option", "in_file", "place"),
    [
        ((), None, 1),
        (("train.lr=1e-3",), None, 3),  # The other key stays at its default.
        (("lora.rank=1", "train.lr=0.001"), None, 2),
        (("train.lr=0.001, lora.rank=1",), None, 2),
        (("best",), {"lora.rank": 1}, 3),
        ((), {"lora.rank": 1}, 0),
    ],
)
def test_users_choose_the_reference(option, in_file, place):
    space, defaults = grid(train__lr=[0.01, 0.001], lora__rank=[1, 10]), {"train.lr": 0.01, "lora.rank": 10}
    files = made_up(space, noisy(lambda v: v["lora.rank"] - 300 * v["train.lr"]), range(2), defaults, reference=in_file)
    assert verdicts_in(Study(files, options=ReportOptions(option))).index("reference") == place


def test_a_reference_that_names_nothing_is_refused_as_an_option_and_remarked_in_a_study_file(tmp_path):
    files = made_up(grid(rank=[1, 5]), noisy(lambda _: 0), reference={"rank": 7})
    assert "The reference that was asked for, rank=7, has no finished run." in results(Study(files)).answer
    with pytest.raises(InputError, match=r"names no setting.*'rank=1', 'rank=5'"):
        write_report([files], Folder.at(tmp_path), ReportOptions(("rank=7",)))


def test_unfinished_and_unread_rows_bias_no_mean(drawn):
    files = made_up(grid(rank=[1, 5], other=[0, 1]), lambda v, seed: 50.0 + 20 * v["other"])
    files.results.loc[3, ["status", "test_last", "val_last"]] = ["pruned", np.nan, np.nan]
    table = sensitivity(Study(files)).tables[0]
    assert [each.mean for each in cells(table, "Test last")] == [58, 58]
    assert cells(table, "Not finished") == ["", "1 pruned"]
    files.results.loc[3, "status"] = "failed"
    assert results(Study(files)).answer.endswith("These figures leave out 1 run that failed.")

    files = made_up(grid(tau=[1, 5], weight=[0, 1]), lambda v, seed: 50.0 + v["weight"] * v["tau"])
    files.results.loc[files.results["weight"] == 0, ["unread", "setting"]] = "tau"
    assert cells(sensitivity(Study(files)).tables[0], "Δ test last")[1].mean == 4
    assert cells(results(Study(files)).tables[0], "n") == [5, 5, 5]


def over_two_data_sets():
    """The other method leads by 4 on the birds and trails by 4 on the cars, which are far easier."""
    space = grid(data__path=["/data/birds", "/data/cars"], method=["gr-lora", "slca"])
    effect = {"/data/birds": (0, 4), "/data/cars": (43, 39)}
    return made_up(space, noisy(lambda v: effect[v["data.path"]][v["method"] == "slca"]), range(3))


def test_differences_winners_and_fronts_stay_within_a_data_set(drawn):
    study = Study(over_two_data_sets())
    section = results(study)
    assert cells(section.tables[0], "Data") == ["birds, 5 tasks"] * 2 + ["cars, 5 tasks"] * 2
    assert verdicts_in(study) == ["reference", "better", "reference", "worse"]
    birds, cars = section.answer.splitlines()
    assert birds.startswith("birds, 5 tasks: ") and "validation is slca" in birds and "validation is gr-lora" in cars
    assert cells(efficiency(study).tables[0], "Pareto") == ["", "all", "all", ""]
    assert [table.name for table in sensitivity(study).tables] == ["sensitivity-method"]


@pytest.mark.parametrize(
    "axis", [{"data__tasks": [2, 10]}, {"data__validation": [0.1, 0.5]}, {"method": ["gr-lora", "gpm"]}]
)
def test_runs_on_other_tasks_or_images_or_tested_otherwise_are_not_compared(axis):
    section = results(Study(made_up(grid(**axis), noisy(lambda v: 20 * (v == grid(**axis)[0])))))
    assert "Verdict" not in section.tables[0].header and len(set(cells(section.tables[0], "Data"))) == 2


def test_the_small_nets_are_known_without_torch():
    assert (set(SMALL_NETS), SMALL_NET_METHODS.keys() - VIT_METHODS) == (streams.SMALL_NETS, streams.SMALL_NET_METHODS)


def test_each_data_set_has_a_panel_on_one_scale_with_nothing_above_100(drawn):
    files = over_two_data_sets()
    files.curves.loc[files.curves["value"] > 92, "value"] = 100.0  # Their mean and deviation add up to more.
    curves(Study(files))
    figure = drawn[0]
    assert [plot.get_title() for plot in figure.axes] == ["birds, 5 tasks", "cars, 5 tasks"]
    assert len({plot.get_ylim() for plot in figure.axes}) == 1 and not any(plot.get_legend() for plot in figure.axes)
    assert max(path.vertices[:, 1].max() for band in figure.axes[1].collections for path in band.get_paths()) == 100


def peaked(values, seed):
    """Rank 1 needs four times the rate of rank 10, and is then as good."""
    best = {1: 0.008, 10: 0.002, 20: 0.001}[values["lora.rank"]]
    return 70.0 + seed - 4 * abs(np.log2(values["train.lr"] / best)) + 0.2 * (seed * values["lora.rank"] % 3)


def test_a_retuned_study_is_judged_by_its_tuned_runs_beside_the_fixed_ones(drawn):
    study = Study(retuned({1: 0.008, 10: 0.002, 20: 0.001}, peaked, tune_on={"tasks": 2}))
    answer, (chosen, surface) = results(study).answer, tuned(study).tables
    assert answer.startswith(
        "With train.lr tuned for each setting, no setting is clearly better or worse than lora.rank=10"
    )
    assert "span 0.0 points when tuned, and 8.0 at train.lr=0.002" in answer and "only the first 2 tasks" in answer
    assert "For lora.rank=20, the chosen value lies on the edge" in answer
    assert cells(chosen, "Chosen train.lr") == ["0.008", "0.002", "0.001"]
    assert cells(chosen, "On the edge") == ["", "", "lowest train.lr"]
    assert [each.mean for each in cells(chosen, "Test fixed")] == pytest.approx([64.2, 72.2, 68.2])
    assert surface.rows[0] == ["lora.rank=1", 58, 62, 66, 70, 66]
    assert [each.name for each in tuned(study).charts] == ["tuned", "surface-train.lr"]


def test_without_fixed_runs_the_nearest_tuning_run_stands_in_by_validation(drawn):
    files = retuned({1: 0.008, 10: 0.002}, peaked, has_default=False)
    files.description["variants"][""]["defaults"]["train.lr"] = 0.0029  # By ratio, 0.004 is nearer than 0.002.
    chosen = tuned(Study(files)).tables[0]
    assert [each.mean for each in cells(chosen, "Val fixed")] == [66, 66] and "Test fixed" not in chosen.header
    assert "train.lr=0.004: the tuning run nearest" in chosen.note
    assert [plot.get_ylabel().split()[1] for plot in drawn[0].axes] == ["test", "validation"]


@pytest.mark.parametrize("status", ["pending", "failed"])
@pytest.mark.parametrize("stages", [["confirmation"], ["confirmation", "search"]])
def test_a_study_with_nothing_to_compare_yet_still_has_a_report(stages, status, drawn, tmp_path):
    files = retuned({1: 0.008, 10: 0.002}, peaked)
    files.results.loc[files.results["stage"].isin(stages), ["status", "val_last", "test_last"]] = status, np.nan, np.nan
    answer = write_report([files], Folder.at(tmp_path)).answer
    assert ("No run has finished." if "search" in stages else "Nothing has been confirmed") in answer
    assert (tmp_path / "tables/surface-train.lr.csv").exists() == ("search" not in stages)


@pytest.mark.parametrize(
    ("roles", "option", "opening"),
    [
        (["best", "runner-up 1", "default"], (), "The search beat the defaults on fresh seeds"),
        (["best", "runner-up 1"], (), "On fresh seeds, compared with the search's best, runner-up 1 is 5."),
        (
            ["best", "runner-up 1", "default"],
            ("runner-up 1",),
            "On fresh seeds, compared with runner-up 1, the search's",
        ),
    ],
)
def test_a_search_is_judged_on_its_fresh_seeds(roles, option, opening):
    files = made_up(grid(lr=range(len(roles))), noisy(lambda v: -5.5 * v["lr"]), search="tpe")
    files = files._replace(results=files.results.assign(stage="confirmation", role=roles * 5))
    assert results(Study(files, options=ReportOptions(option))).answer.startswith(opening)


def test_importance_finds_the_planted_key():
    random = np.random.default_rng(0)
    space = [{"idle": random.random(), "lr": random.random(), "kind": random.choice(["a", "b"])} for _ in range(40)]
    study = Study(
        made_up(space, lambda v, _: 60 - 30 * (v["lr"] - 0.5) ** 2 + random.normal(0, 0.3), [0], search="tpe")
    )
    shares = importances(searched_trials(study, ""), ["idle", "lr", "kind"])
    assert shares["lr"] > 0.7 and shares.sum() == pytest.approx(1)


def test_the_pareto_front_ignores_time_and_workers_have_their_efficiency(drawn):
    assert pareto_front([60, 70, 65, 70, 60], [1, 3, 4, 5, 1]) == [True, True, False, False, True]
    files = made_up(grid(workers=[1, 4]), lambda v, _: 50.0 - v["workers"])
    files.results.loc[files.results["workers"] == 4, "seconds_total"] = 3.0
    (table,) = scaling(Study(files)).tables
    assert cells(table, "Speed-up") == [1, 3] and cells(table, "Efficiency (%)") == [100, 75]
    assert cells(efficiency(Study(files)).tables[0], "Pareto") == ["all", ""]


def test_a_power_law_on_one_seed_equals_scipys_regression():
    sizes, figures = np.array([10.0, 20, 40, 80]), np.array([31.0, 24, 16, 13])
    law, line = fit_power_law(sizes, np.zeros(4), figures), stats.linregress(np.log(sizes), np.log(figures))
    assert (law.slope, law.slope_margin) == pytest.approx((line.slope, stats.t.isf(0.025, 2) * line.stderr))
    assert np.log(law.at(1)[2]) == pytest.approx(line.intercept + stats.t.isf(0.025, 2) * line.intercept_stderr)
    assert fit_power_law(sizes, np.zeros(4), figures - 13) is None


def test_each_method_has_its_own_law_and_one_that_bends_misses_the_largest_size(drawn):
    random = np.random.default_rng(0)

    def accuracy(values, seed):
        images = values["data.train_per_class"]
        error = 100 / images**0.5 if values["method"] == "gr-lora" else 100 / min(images, 40) ** 0.25
        return 100 - error * (1 + seed / 5) * random.normal(1, 0.005)

    files = made_up(grid(method=["gr-lora", "frozen"], data__train_per_class=[10, 20, 40, 160]), accuracy, range(3))
    section = scaling(Study(files))
    fits = pd.read_csv(io.StringIO(named(section, "scaling-fits").csv())).query("Figure == 'Test error (%)'")
    straight, bent = fits.to_dict("records")
    assert straight["Exponent low"] < -0.5 < straight["Exponent high"] < -0.49 and abs(straight["Miss (%)"]) < 2
    assert bent["Setting"] == "frozen" and bent["Miss (%)"] == pytest.approx(100 * (4**-0.25 - 1), abs=2)
    assert section.answer.startswith("gr-lora: Doubling the images multiplies the test error by 0.71 [")


@pytest.mark.parametrize("archive", sorted((ROOT / "tests/released").glob("*.zip")), ids=lambda archive: archive.stem)
def test_a_study_of_each_release_has_its_stream_and_its_default(archive, tmp_path):
    shutil.unpack_archive(archive, tmp_path)
    study = Study(read_folder(Folder.at(tmp_path / "study")))
    assert list(study.streams.values()) == ["digits, 2 tasks"]
    assert verdicts_in(study) == ["too few seeds to tell", "reference"]


def test_a_report_on_several_studies_is_self_contained_and_keeps_text_as_text(tmp_path):
    studies = [
        made_up(grid(lora_rank=[1, 5]), lambda v, seed: 50.0 - v["lora_rank"] * seed, variant=name)
        for name in (NASTY, "")
    ]
    write_report(studies, Folder.at(report := tmp_path))
    page = (report / "report.html").read_text()
    assert "<script>" not in page and "&lt;script&gt;" in page and "href=" not in page
    assert (
        page.index("best by validation") < page.index("<table>") and page.count('src="') == page.count('src="data:') > 0
    )
    table = pd.read_csv(report / "tables/all-studies.csv")
    assert table["Setting"][0] == f"'{NASTY}, lora_rank=1" and table["Test last"].tolist() == [48, 40] * 2
    assert "\\<script>" in (report / "tables/all-studies.md").read_text()
    assert_compiles(report)


def test_a_table_keeps_its_numbers_in_csv():
    table = Table("t", "T", ["Setting", "Empty", "Last"], [["a", None, spread(pd.Series([1.0, 2.0]))]])
    assert pd.read_csv(io.StringIO(table.csv())).iloc[0].to_dict() == {
        "Setting": "a",
        "Last": 1.5,
        "Last std": pytest.approx(0.5**0.5),
    }
    assert table.markdown() == "| Setting | Last |\n|---|--:|\n| a | 1.50 ± 0.71 |\n"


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
