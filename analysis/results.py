"""Accuracy for each setting, the answer to the study's question, and the runs that did not finish."""

import json
from functools import cache
from importlib.resources import files

import pandas as pd

from grlora.cli import run_analysis
from grlora_analysis.data import Study, column, describe, finished, unfinished_note
from grlora_analysis.output import Section, Table, writer
from grlora_analysis.stats import paired, spread

MOST_TRIALS = 15
ACCURACIES = {
    "Val last": "val_last",
    "Test last": "test_last",
    "Test average": "test_average",
    "BWT": "test_bwt",
    "Ω new": "test_omega_new",
}
PAIRED_NOTE = (
    "Δ is the mean paired difference by seed, with its 95% confidence interval. "
    "Of twenty comparisons with no real difference, about one will exclude zero."
)


@cache
def _published() -> dict[tuple[str, str, str], str]:
    with files("grlora_analysis").joinpath("published.csv").open() as stream:
        return {
            (row.preset, row.method, row.changed): f"{row.last:.2f} ({row.source})"
            for row in pd.read_csv(stream).itertuples()
        }


def published(study: Study, runs: pd.DataFrame) -> str:
    """The paper's last accuracy, if these runs follow its protocol apart from the images held out."""
    changed = json.loads(runs["changed"].iloc[0])
    if "data.validation" not in study.definition["set"] and "data.validation" not in study.description["keys"]:
        changed.pop("data.validation", None)
    return _published().get(
        (study.definition["preset"], runs["method"].iloc[0], json.dumps(changed, sort_keys=True)), ""
    )


def by_seed(runs: pd.DataFrame) -> pd.Series:
    return finished(runs).set_index("seed")["test_last"]


def best_by_validation(settings: list[pd.DataFrame]) -> pd.DataFrame | None:
    done = [runs for runs in settings if len(column(runs, "val_last"))]
    return max(done, key=lambda runs: (len(finished(runs)), round(column(runs, "val_last").mean(), 9)), default=None)


def _reference(study: Study, settings: list[pd.DataFrame], runs: pd.DataFrame) -> pd.DataFrame | None:
    """What a setting is compared with: its search's default, or in a grid the default or else the best."""
    if study.is_adaptive:
        same = (each for each in settings if each["variant"].iloc[0] == runs["variant"].iloc[0])
        return next((each for each in same if each["role"].iloc[0] == "default"), None)
    defaults = (each for each in settings if each["setting"].iloc[0] == study.description["default_setting"])
    return next((each for each in defaults if len(finished(each))), best_by_validation(settings))


def settings_table(study: Study) -> Table:
    settings, lines = list(study.settings()), []
    shared = _reference(study, settings, settings[0]) if settings else None
    for runs in settings:
        reference = _reference(study, settings, runs) if study.is_adaptive else shared
        is_reference = reference is not None and reference["setting"].iloc[0] == runs["setting"].iloc[0]
        difference, verdict = None, "reference" if is_reference else ""
        if reference is not None and not is_reference and len(finished(runs)):
            difference = paired(by_seed(runs), by_seed(reference))
            verdict = difference.verdict
        accuracies = [spread(column(runs, name)) for name in ACCURACIES.values()]
        lines.append(
            [
                runs["label"].iloc[0],
                len(finished(runs)),
                *accuracies,
                difference,
                verdict,
                published(study, runs),
                unfinished_note(runs),
            ]
        )
    title = "Confirmation on fresh seeds" if study.is_adaptive else "Accuracy"
    header = ["Setting", "n", *ACCURACIES, "Δ test last", "Verdict", "Published last", "Not finished"]
    return Table("results", f"{title} (%, mean ± std over seeds)", header, lines, note=PAIRED_NOTE)


def tuned_table(study: Study) -> Table:
    """Each variant's best setting against the first variant's, when each has had a search of its own."""
    bests = [runs for runs in study.settings() if runs["role"].iloc[0] == "best" and len(finished(runs))]
    lines = []
    for runs in bests if len(bests) > 1 else []:
        variant, difference = runs["variant"].iloc[0], None
        if runs is not bests[0]:
            difference = paired(by_seed(runs), by_seed(bests[0]))
        trials = study.rows.loc[study.rows["variant"] == variant, "trial"].nunique()
        accuracies = [spread(column(runs, name)) for name in ACCURACIES.values()]
        verdict = difference.verdict if difference else "reference"
        lines.append([runs["label"].iloc[0], trials, len(finished(runs)), *accuracies, difference, verdict])
    header = ["Setting", "Trials", "n", *ACCURACIES, "Δ test last", "Verdict"]
    return Table("tuned", "Each one's best, on fresh seeds (%, mean ± std)", header, lines, note=PAIRED_NOTE)


def trials_table(study: Study) -> Table:
    """A search's best trials. Test figures are left out, because nothing may be chosen by them."""
    searched = finished(study.runs[study.runs["stage"] == "search"])
    settings = [runs for _, runs in searched.groupby(["variant", "setting"], sort=False)] if len(searched) else []
    settings.sort(key=lambda runs: (-len(runs), -round(runs["val_last"].mean(), 9)))
    best_heads = {runs["label"].iloc[0]: runs for runs in reversed(settings)}
    keys = list(dict.fromkeys(key for variant in study.description["variants"] for key in study.varied(variant)))
    lines = []
    for runs in [runs for runs in settings if best_heads[runs["label"].iloc[0]] is runs][:MOST_TRIALS]:
        row = runs.iloc[0]
        values = ["" if key in row["unread"].split(",") else describe(row[key]) for key in keys]
        lines.append([row["label"], *values, spread(runs["val_last"])])
    note = (
        "The first are the best and the runners-up. Each is shown with its best head setting. "
        "An empty cell is a key that the trial does not read."
    )
    return Table("trials", "The best trials, by validation accuracy", ["Trial", *keys, "Val last"], lines, note=note)


def unfinished_table(study: Study) -> Table:
    rows = study.runs[study.runs["status"].isin(["pruned", "failed"])]
    rows = rows.reindex(columns=["label", "status", "error", "seed", "tasks_done", "val_reached"])
    best_heads = rows.sort_values("val_reached", ascending=False).drop_duplicates(["label", "seed", "status"])
    lines = best_heads.sort_index().fillna({"tasks_done": 0}).astype({"tasks_done": int}).to_numpy().tolist()
    header = ["Setting", "Status", "Cause", "Seed", "Tasks done", "Val then"]
    return Table("unfinished", "Pruned and failed runs", header, lines, 3, "No mean takes these in.")


def _figure(runs: pd.DataFrame, metric: str) -> str:
    mean, std, n = spread(column(runs, metric))
    return f"{mean:.2f} ± {std:.2f}" if n > 1 else f"{mean:.2f}"


def _verdicts(table: Table) -> str:
    verdicts: dict[str, list[str]] = {}
    for row in table.rows:
        verdicts.setdefault(row[table.header.index("Verdict")], []).append(row[0])
    reference = verdicts["reference"][0]
    clear = [
        f"{verdict.capitalize()} than {reference}: {'; '.join(labels[:4])}{' and more' * (len(labels) > 4)}."
        for verdict in ("better", "worse")
        if (labels := verdicts.get(verdict))
    ]
    if clear:
        rest = ["No other difference stands out from the noise."] * (len(verdicts) > len(clear) + 1)
        return " ".join([*clear, *rest])
    if "within noise" in verdicts:
        return f"Every difference from {reference} is within noise at this number of seeds."
    return "Run more seeds to tell differences from noise."


def _grid_answer(study: Study, table: Table) -> str:
    settings = list(study.settings())
    if (best := best_by_validation(settings)) is None:
        return "No run has finished."
    seeds = len(finished(best))
    answer = (
        f"Best by validation: {best['label'].iloc[0]}, with a last test accuracy of {_figure(best, 'test_last')} "
        f"over {seeds} seed{'s' * (seeds > 1)}."
    )
    if "Verdict" not in table.header or len(settings) == 1:
        return answer
    return f"{answer} {_verdicts(table)}"


def _search_answer(study: Study) -> str:
    settings, answers = list(study.settings()), []
    for best in (runs for runs in settings if runs["role"].iloc[0] == "best" and len(finished(runs))):
        default = _reference(study, settings, best)
        if default is not None and len(finished(default)):
            difference = paired(by_seed(best), by_seed(default))
            outcome = {"better": "beat", "worse": "did worse than"}.get(difference.verdict, "did not clearly beat")
            search = " for ".join(filter(None, ("The search", best["variant"].iloc[0])))
            answers.append(
                f"{search} {outcome} the defaults on fresh seeds: {_figure(best, 'test_last')} against "
                f"{_figure(default, 'test_last')}, a difference of {difference} ({difference.verdict})."
            )
    return " ".join(answers) or "The search has no confirmed result yet."


def progress_note(study: Study) -> str:
    left = int(study.rows["status"].isin(["pending", "running"]).sum())
    return f"So far, with {left} row(s) still to finish: " if left else ""


def results(study: Study) -> Section:
    table, tuned = settings_table(study), tuned_table(study)
    if tuned.rows:
        answer = f"After a search for each. {_verdicts(tuned)}"
    else:
        answer = _search_answer(study) if study.is_adaptive else _grid_answer(study, table)
    tables = [tuned, table, trials_table(study), unfinished_table(study)]
    return Section("Results", tables, answer=progress_note(study) + answer)


if __name__ == "__main__":
    run_analysis(writer(results), __doc__)
