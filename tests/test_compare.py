"""`grlora.compare` against plain references, and its error rates in simulated studies."""

import runpy
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, blocks
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from grlora import InputError, compare


def frame_of(values):
    """From (settings, seeds)."""
    return pd.DataFrame(values).rename_axis(index="setting", columns="seed").stack().rename("test_last").reset_index()


def even_noise(settings, seeds):
    """Noise of about one size for each setting, so that none stands out."""
    return np.sin(np.outer(np.arange(1, settings + 1), np.arange(seeds)) * 1.7 + np.arange(settings)[:, None] ** 2)


@given(st.integers(0, 10**6), st.integers(2, 12))
def test_two_settings_give_scipys_paired_t_test(seed, n):
    values = np.random.default_rng(seed).normal(60, 3, (2, n))
    (found,) = compare(frame_of(values).sample(frac=1, random_state=seed), reference=0).itertuples()
    test = stats.ttest_rel(values[1], values[0])
    assert (found.low, found.high, found.p) == pytest.approx((*test.confidence_interval(0.95), test.pvalue))
    assert (found.verdict == "within noise") == (test.pvalue > 0.05)


@pytest.mark.parametrize(("picked", "count"), [(False, 4), (True, 10)])
@pytest.mark.parametrize("missing", [[], [3, 9]])
def test_many_settings_share_the_residual_variance_of_a_two_way_regression(picked, count, missing):
    frame = frame_of(60 + even_noise(5, 4) + [0, 9, -4, 2] + np.array([[0], [6], [-6], [0], [0]])).drop(missing)
    design = pd.get_dummies(frame[["setting", "seed"]].astype(str)).to_numpy(float)
    fit, _, rank, _ = np.linalg.lstsq(design, frame["test_last"])
    degrees = len(frame) - rank
    variance = 2 * ((frame["test_last"] - design @ fit) ** 2).sum() / degrees
    by_seed = frame.pivot(index="seed", columns="setting", values="test_last")
    differences = by_seed.drop(columns=0).sub(by_seed[0], axis=0)
    error = np.sqrt(variance / differences.count().to_numpy())
    found = compare(frame, reference=0, picked=picked)
    assert found["delta"].tolist() == pytest.approx(differences.mean().tolist())
    assert (found["high"] - found["delta"]).tolist() == pytest.approx(stats.t.isf(0.025 / count, degrees) * error)
    assert found["p"].tolist() == pytest.approx(
        np.minimum(1, 2 * count * stats.t.sf(abs(found["delta"]) / error, degrees))
    )
    assert found["verdict"].tolist() == ["better", "worse", "within noise", "within noise"]
    assert compare(frame, reference=0, lower_is_better=True)["verdict"].tolist()[:2] == ["worse", "better"]


def test_the_detectable_difference_and_the_seeds_needed_have_the_stated_power():
    values = 60 + even_noise(4, 3)
    values[1] += 1.2 - (values[1] - values[0]).mean()
    found = compare(frame_of(values)).iloc[0]
    deviation = (found["high"] - found["delta"]) / stats.t.isf(0.025 / 3, 6) * 3**0.5

    def power(difference, seeds):
        degrees = 3 * (seeds - 1)
        return stats.nct.sf(stats.t.isf(0.025 / 3, degrees), degrees, difference * seeds**0.5 / deviation)

    assert power(found["detectable"], 3) == pytest.approx(0.8, abs=0.01)
    assert power(1.2, found["seeds_needed"] - 1) < 0.8 < power(1.2, found["seeds_needed"])


@given(st.integers(2, 5), st.integers(2, 5), st.data())
def test_counts_never_give_an_interval_of_zero_width(settings, seeds, data):
    counts = data.draw(st.lists(st.integers(198, 200), min_size=settings * seeds, max_size=settings * seeds))
    found = compare(frame_of(np.reshape(counts, (settings, seeds)) / 2))
    assert (found["high"] - found["low"] > 0.2).all() and found["p"].between(0, 1).all()


def test_one_image_on_every_seed_is_noise_and_a_hundred_are_not():
    base = np.array([200, 210, 190])
    found = compare(frame_of(np.array([base, base + 1, base, base + 100]) / 3))
    assert found["verdict"].tolist() == ["within noise", "within noise", "better"]
    assert compare(frame_of([[70.0], [60.0]]))["verdict"].tolist() == ["too few seeds to tell"]


def test_a_noisy_setting_neither_borrows_the_others_variance_nor_spoils_it():
    values = 60 + even_noise(6, 3) / 2 + [[0], [4], [0], [0], [0], [0]]
    values[2] += [2, 25, 12]
    found = compare(frame_of(values)).set_index("setting")
    assert found["verdict"][[1, 2]].tolist() == ["better", "within noise"]
    assert found["high"][2] == pytest.approx(stats.ttest_rel(values[2], values[0]).confidence_interval(0.99).high)


def test_settings_that_share_a_training_count_as_one_against_other_trainings():
    trainings = 60 + even_noise(2, 3)
    frame = frame_of(trainings.repeat(6, 0) + even_noise(12, 3) / 50)
    found = compare(frame.assign(training=(frame["setting"] // 6).astype(str) + frame["seed"].astype(str)))
    widths, alone = found["high"] - found["low"], compare(frame_of(trainings), comparisons=11).iloc[0]
    assert widths[:5].max() < 0.3 and widths[5:].tolist() == pytest.approx([alone["high"] - alone["low"]] * 6, rel=0.1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"value": "test_lats"}, "Did you mean 'test_last'"),
        ({"reference": 7}, "Choose from: 0, 1"),
        ({"by": "kind"}, "several values on seed"),
        ({"value": "kind"}, "must hold numbers"),
        ({"alpha": 5}, "between 0 and 1"),
    ],
)
def test_bad_input_is_refused_with_its_fix(arguments, message):
    with pytest.raises(InputError, match=message):
        compare(frame_of(even_noise(2, 2)).assign(kind="same"), **arguments)


def test_comparing_and_reporting_import_no_training_library():
    code = (
        "import sys, grlora, grlora_analysis.report; grlora.compare; print({'torch', 'ray', 'mlflow'} & {*sys.modules})"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def test_simulated_studies_seldom_show_a_false_verdict_and_mostly_find_a_real_one():
    """A short form of benchmarks/verdicts.py, with limits that allow for its fewer studies."""
    benchmark = runpy.run_path(str(ROOT / "benchmarks/verdicts.py"))
    simulate, small = benchmark["simulate"], benchmark["Design"]((4,), 3)
    assert simulate(small, 400) <= 7 and simulate(replace(small, gap=3), 300) >= 80
    assert simulate(replace(small, shape=(4, 4, 3), is_shared=True), 120) <= 7
    assert simulate(replace(small, shape=(48,), is_picked=True), 150) <= 7
    assert simulate(replace(small, shape=(48,), noisy=2), 150) <= 10


def test_the_manuals_example_prints_what_the_manual_shows(capsys):
    exec(blocks("verdicts.md", "python")[0], {})
    assert capsys.readouterr().out.split() == blocks("verdicts.md", "text")[0].split()
