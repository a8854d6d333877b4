"""Accuracy for each setting, how the settings differ, and the runs that did not finish."""

import math
from typing import Any

from grlora.cli import run_analysis
from grlora.comparison import MOST_SEEDS
from grlora_analysis.data import Setting, Study, finished, grouped, reads, settings_of, unfinished_note
from grlora_analysis.headline import headline, progress_note
from grlora_analysis.output import Section, writer
from grlora_analysis.published import published
from grlora_analysis.sampling import predictions_of
from grlora_analysis.streams import stream_names
from grlora_analysis.table import Table
from grlora_analysis.tuned import protocol_note
from grlora_analysis.verdicts import Difference, Group, verdicts
from grlora_analysis.words import describe

MOST_TRIALS = 15
ACCURACIES = {
    "Val last": "val_last",
    "Test last": "test_last",
    "Test average": "test_average",
    "BWT": "test_bwt",
    "Ω new": "test_omega_new",
}
METRICS_NOTE = (
    "Last is the accuracy after the last task, and average its mean over the tasks. BWT is the change in old tasks' "
    "accuracy, and Ω new the accuracy on each task just after it was learnt. n counts seeds."
)
TUNING_NOTE = " The verdicts are about the values that were chosen. Tuning on other seeds could choose others."
DIFFERENCES_NOTE = (
    "p is corrected in the same way. Detectable is the true difference that this study would find four times in five, "
    "and seeds to settle is how many would make the Δ seen here detectable. Both are rough with few seeds."
)
SAMPLING_NOTE = (
    " Test set ± is how far Δ could move (95%) on other test images of the same classes. More seeds cannot remove it, "
    "and the verdict leaves it out."
)


def accuracies(setting: Setting) -> list[Any]:
    return [len(setting.done), *(setting.spread(name) for name in ACCURACIES.values())]


def settings_table(study: Study) -> Table:
    found = verdicts(study)
    contrasts = {setting: group.contrast for group in found.groups for setting in group.settings}

    def line(setting: Setting) -> list[Any]:
        paper = published(study, setting)
        return [
            study.data_cell(setting["stream"]),
            setting["label"],
            *(describe(setting[key]) if reads(setting.runs[0], key) else "" for key in study.retuned),
            *accuracies(setting),
            *(contrasts[setting].cells(setting["setting"]) if setting in contrasts else [None, ""]),
            f"{paper.last.mean:.2f} ({paper.source})" if paper else "",
            unfinished_note(setting.runs),
        ]

    title = (
        "Confirmation on fresh seeds" if study.is_adaptive else "Tuned, on fresh seeds" if study.retuned else "Accuracy"
    )
    header = ["Data", "Setting", *study.retuned, "n", *ACCURACIES]
    header += ["Δ test last", "Verdict", "Published last", "Not finished"]
    blocks = (list(map(line, settings)) for settings in study.by_stream.values())
    note = f"{METRICS_NOTE} {found.note}".strip() + TUNING_NOTE * bool(study.retuned and found.count)
    return Table.of_blocks("results", f"{title} (%, mean ± std over seeds)", header, blocks, labels=2, note=note)


def searched_table(study: Study) -> Table:
    """Each variant's best setting against one of them, when each has had a search of its own."""

    def line(group: Group, setting: Setting) -> list[Any]:
        trials = len({run["trial"] for run in study.searched if run["variant"] == setting["variant"]})
        labels = [study.data_cell(setting["stream"]), setting["label"]]
        return [*labels, trials, *accuracies(setting), *group.contrast.cells(setting["setting"])]

    found = verdicts(study)
    header = ["Data", "Setting", "Trials", "n", *ACCURACIES, "Δ test last", "Verdict"]
    blocks = ([line(group, setting) for setting in group.settings] for group in found.searched_groups)
    title = "Each one's best, on fresh seeds (%, mean ± std)"
    return Table.of_blocks("tuned", title, header, blocks, labels=2, note=found.note)


def differences_table(study: Study) -> Table:
    def line(group: Group, setting: Setting, each: Difference) -> list[Any]:
        needed = each.seeds_needed
        return [
            *(study.data_cell(setting["stream"]), setting["label"], group.reference["label"]),
            *(each.interval, each.p, each.verdict, "over 100" if each.detectable > 100 else each.detectable),
            None if math.isnan(needed) else f"over {MOST_SEEDS}" if math.isinf(needed) else int(needed),
            predictions_of(study).margin(setting, group.reference),
        ]

    found = verdicts(study)
    header = ["Data", "Setting", "Reference", "Δ test last", "p", "Verdict", "Detectable", "Seeds to settle"]
    blocks = ([line(group, *pair) for pair in group.differences()] for group in (*found.searched_groups, *found.groups))
    table = Table.of_blocks("differences", "How sure each difference is", [*header, "Test set ±"], blocks, labels=3)
    table.note = f"{found.note} {DIFFERENCES_NOTE}" + SAMPLING_NOTE * ("Test set ±" in table.header)
    return table


def trials_table(study: Study) -> Table:
    """A search's best trials. Test figures are left out, because nothing may be chosen by them."""
    settings = settings_of(finished(study.searched)) if study.is_adaptive else []
    streams = stream_names(setting["stream"] for setting in settings)
    settings.sort(key=lambda setting: (-len(setting.done), -round(setting.spread("val_last").mean, 9)))
    keys = list(dict.fromkeys(key for variant in study.description["variants"] for key in study.varied(variant)))

    def line(setting: Setting) -> list[Any]:
        values = [describe(setting[key]) if reads(setting.runs[0], key) else "" for key in keys]
        return [streams[setting["stream"]] * (len(streams) > 1), setting["label"], *values, setting.spread("val_last")]

    best_heads = [same[0] for same in grouped(settings, lambda setting: setting["label"]).values()]
    blocks = (list(map(line, own[:MOST_TRIALS])) for own in grouped(best_heads, lambda each: each["stream"]).values())
    note = (
        "The first are the best and the runners-up. Each is shown with its best head setting. "
        "An empty cell is a key that the trial does not read."
    )
    header = ["Data", "Trial", *keys, "Val last"]
    return Table.of_blocks("trials", "The best trials, by validation accuracy", header, blocks, labels=2, note=note)


def unfinished_table(study: Study) -> Table:
    def label(run: dict[str, Any]) -> str:
        return ", ".join([run["full_label"], *(f"{k}={describe(run[k])}" for k in study.retuned if reads(run, k))])

    ended = (run for run in study.rows if run["status"] in ("pruned", "failed"))
    best_heads = (
        max(same, key=lambda run: run.get("val_reached") or 0)
        for same in grouped(ended, lambda run: (label(run), run["seed"], run["status"])).values()
    )
    lines = [
        [label(run), run["status"], run["error"], run["seed"], int(run.get("tasks_done") or 0), run.get("val_reached")]
        for run in best_heads
    ]
    header = ["Setting", "Status", "Cause", "Seed", "Tasks done", "Val then"]
    return Table("unfinished", "Pruned and failed runs", header, lines, 3, "No mean takes these in.")


def results(study: Study) -> Section:
    makers = (searched_table, settings_table, differences_table, trials_table, unfinished_table)
    answer = "\n".join(filter(None, (progress_note(study) + headline(study), protocol_note(study))))
    return Section("Results", [make(study) for make in makers], answer=answer)


if __name__ == "__main__":
    run_analysis(writer(results), __doc__)
