"""The answer to a study's question, in sentences."""

import math
import statistics

from grlora.comparison import BETTER, MOST_SEEDS, TOO_FEW, WITHIN_NOISE, WORSE
from grlora_analysis.data import Setting, Study, finished
from grlora_analysis.references import BEST, CHOSEN, DEFAULT, PICKED, wish_of
from grlora_analysis.sampling import predictions_of
from grlora_analysis.tuned import edge_warning, fixed_rate_remark
from grlora_analysis.verdicts import Difference, Group, verdicts
from grlora_analysis.words import counted, joined, quoted

MOST_NAMED = 3


def _name(setting: Setting) -> str:
    """Where each variant has had a search, its best goes by the variant's name."""
    if setting["label"] == "best":
        return "the search's best"
    return quoted(setting["label"].replace(", best", "") if setting["role"] == "best" else setting["label"])


def _with(group: Group, verdict: str) -> list[tuple[Setting, Difference]]:
    found = [pair for pair in group.differences() if pair[1].verdict == verdict]
    return sorted(found, key=lambda pair: -abs(pair[1].delta))


def _clauses(group: Group, verdict: str) -> list[str]:
    found = _with(group, verdict)
    if len(found) <= MOST_NAMED:
        return [f"{_name(setting)} is {abs(each.delta):.1f} points {verdict}" for setting, each in found]
    return [f"{len(found)} settings are {abs(found[-1][1].delta):.1f} to {abs(found[0][1].delta):.1f} points {verdict}"]


def _conclusion(group: Group) -> str:
    """A clause, for the caller to begin a sentence with."""
    why = group.contrast.why
    reference = _name(group.reference) + f" ({why})" * (why in (DEFAULT, PICKED))
    unclear, unknown = _with(group, WITHIN_NOISE), _with(group, TOO_FEW)
    if clear := _clauses(group, BETTER) + _clauses(group, WORSE):
        named = joined([_name(setting) for setting, _ in unclear])
        rest = named if len(unclear) <= MOST_NAMED else f"the other {len(unclear)}"
        rest = f"; {rest} {'are' if len(unclear) > 1 else 'is'} within noise" if unclear else ""
        return f"compared with {reference}, {joined(clear)}{rest}."
    if unclear:
        return f"no setting is clearly better or worse than {reference}."
    return "one seed cannot tell a difference from noise, so run more." if unknown else "nothing differs to compare."


def _best(study: Study, group: Group) -> str:
    if (best := study.best(group.settings)) is None:
        return ""
    if group.contrast.why == PICKED:
        return f"The reference has {_accuracy(best)}."
    return f"The best by validation is {_name(best)}, with {_accuracy(best)}."


def _accuracy(setting: Setting) -> str:
    return f"a last test accuracy of {setting.spread('test_last')} over {counted(len(setting.done), 'seed')}"


def _missed(opens: list[list[tuple[Setting, Difference]]]) -> str:
    """What could have been missed, given the differences within noise on each stream."""
    reaches = sorted(statistics.median(each.detectable for _, each in open_) for open_ in opens)
    if reaches[-1] >= 100:
        return "With so few seeds, even a large difference could have been missed"
    size = " to ".join(dict.fromkeys(f"{reach:.1f}" for reach in (reaches[0], reaches[-1])))
    return f"A true difference under about {size} points could have been missed"


def _power(open_: list[tuple[Setting, Difference]], is_named: bool = True) -> str:
    """What the study could have missed, and what would settle the nearest of its open differences."""
    if not open_:
        return ""
    setting, nearest = min(open_, key=lambda pair: pair[1].seeds_needed)
    if math.isinf(nearest.seeds_needed):
        return f"{_missed([open_])}; the gaps seen here would take over {MOST_SEEDS} seeds to settle."
    gap = f"the gap to {_name(setting)} ({nearest.delta:+.1f})" if is_named else "this one"
    return f"{_missed([open_])}; about {nearest.seeds_needed:.0f} seeds would settle {gap}."


def _power_over(groups: list[Group]) -> str:
    """One sentence for several streams."""
    opens = list(filter(None, (_with(group, WITHIN_NOISE) for group in groups)))
    if len(groups) < 2 or not opens:
        return ""
    return f"{_missed(opens)}; the table of differences gives the seeds that would settle each."


def _sampling(study: Study, reference: Setting, pairs: list[tuple[Setting, Difference]]) -> str:
    """Verdicts are about seeds. This warns where other test images could undo one."""
    fragile = [
        _name(setting)
        for setting, each in pairs
        if each.verdict in (BETTER, WORSE) and abs(each.delta) < predictions_of(study).margin(setting, reference)
    ]
    named = joined(fragile) if len(fragile) <= MOST_NAMED else f"{len(fragile)} settings"
    return f"The test set is too small to be sure that this holds on other images for {named}." if fragile else ""


def _opening(study: Study, setting: Setting, condition: str, clause: str) -> str:
    """`clause` must begin with a word of ours, since it may be capitalised."""
    place = study.data_cell(setting["stream"])
    sentence = ", ".join(filter(None, (condition, clause)))
    sentence = sentence[0].upper() + sentence[1:]
    return f"{place}: {sentence}" if place else sentence


def _comparison(study: Study, group: Group, condition: str, is_alone: bool) -> str:
    if not group.contrast.count:
        only = group.settings[0]
        return _opening(study, only, condition, f"the only setting, {_name(only)}, has {_accuracy(only)}.")
    sentences = [
        _opening(study, group.reference, condition, _conclusion(group)),
        _best(study, group),
        _sampling(study, group.reference, group.differences()),
        _power(_with(group, WITHIN_NOISE)) if is_alone else "",
        fixed_rate_remark(study, group.settings),
    ]
    return " ".join(filter(None, sentences))


def _search(study: Study, group: Group) -> str:
    best = next((setting for setting in group.settings if setting["role"] == "best"), None)
    if best is None or group.contrast.why != DEFAULT:
        return _comparison(study, group, "on fresh seeds", is_alone=True)
    search = " for ".join(filter(None, ("the search", best["variant"])))
    if (difference := group.contrast.differences.get(best["setting"])) is None:
        return _opening(study, best, "", f"{search} chose the defaults, with {_accuracy(best)}.")
    outcome = {BETTER: "beat", WORSE: "did worse than"}.get(difference.verdict, "did not clearly beat")
    clause = (
        f"{search} {outcome} the defaults on fresh seeds: {best.spread('test_last')} against "
        f"{group.reference.spread('test_last')}, a difference of {difference.interval} ({difference.verdict})."
    )
    pairs = [(best, difference)]
    power = _power(pairs, is_named=False) if difference.verdict == WITHIN_NOISE else ""
    return " ".join(filter(None, (_opening(study, best, "", clause), _sampling(study, group.reference, pairs), power)))


def _missing_reference(study: Study, groups: list[Group]) -> str:
    wish = wish_of(study)
    lacking = [group for group in groups if group.contrast.count and group.contrast.why != CHOSEN]
    if not any(wish) or wish.names == [BEST] or not lacking:
        return ""
    places = joined([study.data_cell(group.reference["stream"]) for group in lacking])
    return f"The reference that was asked for, {wish}, has no finished run{f' on {places}' if places else ''}."


def progress_note(study: Study) -> str:
    left = sum(run["status"] in ("pending", "running") and run["role"] != "superseded" for run in study.rows)
    return f"The study has {counted(left, 'row')} still to finish, so this may change.\n" if left else ""


def _failures(study: Study) -> str:
    """A setting that diverges on some seeds looks better than it is."""
    count = sum(run["status"] == "failed" for setting in study.settings for run in setting.runs)
    return f"These figures leave out {counted(count, 'run')} that failed." if count and study.done_by_stream else ""


def headline(study: Study) -> str:
    found = verdicts(study)
    groups = found.searched_groups or found.groups
    if study.is_adaptive and not found.searched_groups:
        lines = [_search(study, group) for group in groups]
    else:
        condition = f"with {joined(study.retuned)} tuned for each setting" if study.retuned else ""
        condition = "after a search for each" if study.is_adaptive else condition
        lines = [*(_comparison(study, group, condition, len(groups) == 1) for group in groups), _power_over(groups)]
    if not study.done_by_stream:
        lines = [
            "Nothing has been confirmed on fresh seeds yet." if finished(study.searched) else "No run has finished."
        ]
    elif not groups:
        lines = ["No two of the searches' results are on one data set and stream, so none are compared."]
    return "\n".join(filter(None, [*lines, _failures(study), edge_warning(study), _missing_reference(study, groups)]))
