"""Tables in a paper's layouts, over one study or several: methods by data set, an ablation, and costs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from grlora.cli import run_analysis
from grlora.config.stream import STREAM_KEYS
from grlora.store.folder import Folder
from grlora.study.files import StudyFiles
from grlora_analysis.data import KEEPS_IMAGES, Setting, Study, grouped, load, reads, settings_of
from grlora_analysis.efficiency import cost
from grlora_analysis.output import Section, nothing_or, save
from grlora_analysis.published import METHOD_TITLES, Published, changes, published, under_protocol
from grlora_analysis.references import UNLISTED
from grlora_analysis.stats import Spread
from grlora_analysis.streams import Stream, data_names, stream_names
from grlora_analysis.table import Ranked, Table
from grlora_analysis.tuned import points
from grlora_analysis.words import counted, describe, joined

METRICS = {"Last": "test_last", "Avg": "test_average"}
SWITCH_TITLES = {"align.epochs": "CA", "lms.weight": "LMS", "gms.weight": "GMS"}
ALIGNING = ("gr-lora", "e-gr-lora", "lora-drs", "single-lora", "slca")  # The methods that have CA by default.
BOLD_NOTE = "Bold is the highest mean and underlined the second, which is no verdict."


@dataclass(eq=False)
class Entry:
    """One cell of a paper's table: a setting on a stream, under a name that holds across studies."""

    study: Study
    setting: Setting
    name: str = ""

    @property
    def stream(self) -> Stream:
        stream: Stream = self.setting["stream"]
        return stream

    @property
    def identity(self) -> tuple[Any, ...]:
        """Equal for the same setting in two studies, on the same data, weights and plug-ins."""
        return self.name, self.setting["setting"], self.setting["precision"]


def _name(study: Study, setting: Setting, telling: set[str]) -> str:
    """The method or the variant, and what is not at its default. `telling` are fixed keys that studies differ in."""
    run, variant = setting.runs[0], setting["variant"]
    varied = [] if study.is_adaptive else [key for key in study.varied(variant) if key not in (*STREAM_KEYS, "method")]
    own = study.definition["variants"].get(variant, {}).keys() - {*study.varied(variant), *STREAM_KEYS, "method"}
    method = METHOD_TITLES.get(run["method"], run["method"])
    changed = changes(study, setting)
    moved = changed.keys() | {key for key in varied if key in UNLISTED and run[key] != study.default(variant, key)}
    parts = [variant if own else method, *(study.assignment(key, run) for key in varied if key in moved)]
    parts += [f"{key}={describe(changed[key])}" for key in sorted(telling & changed.keys() - {*varied, *study.retuned})]
    is_tuned = run["role"] == "best"
    return ", ".join(parts) + " (tuned)" * is_tuned + KEEPS_IMAGES * (run["method"] in study.image_keepers)


def _fixed(study: Study) -> dict[str, str]:
    """What a study changes from its preset for all its runs, apart from the stream."""
    single = {
        key: axis[0]
        for key, axis in study.definition.get("space", {}).items()
        if isinstance(axis, list) and len(axis) == 1
    }
    values = study.definition["set"] | single
    changed = {*UNLISTED, *(key for setting in study.settings for key in changes(study, setting))}
    return {key: describe(value) for key, value in values.items() if key in changed and key not in STREAM_KEYS}


def _differing(studies: Sequence[Study]) -> set[str]:
    fixed = [_fixed(study) for study in studies]
    return {key for each in fixed for key in each if len({other.get(key) for other in fixed}) > 1}


def _column(entries: list[Entry], studies: Sequence[Study]) -> list[Entry]:
    """The entries of one stream. A setting that two studies ran is one entry, with the seeds of both."""
    telling = _differing(list(dict.fromkeys(entry.study for entry in entries)))
    for entry in entries:
        entry.name = _name(entry.study, entry.setting, telling)
    merged = []
    for first, *rest in grouped(entries, lambda entry: entry.identity).values():
        runs = [run | {"label": first.setting["label"]} for entry in rest for run in entry.setting.done]
        merged.append(Entry(first.study, settings_of(first.setting.done + runs)[0], first.name))
    for same in grouped(merged, lambda entry: entry.name).values():
        is_one_study = len({entry.study for entry in same}) < len(same)
        for entry in same if len(same) > 1 else []:
            whose = f"study {studies.index(entry.study) + 1}" * (len(studies) > 1)
            entry.name += f" [{', '.join(filter(None, (whose, entry.setting['label'] * is_one_study)))}]"
    return merged


def _columns(studies: Sequence[Study]) -> dict[Stream, list[Entry]]:
    """By data set in the order given, and then by the number of tasks."""
    entries = [
        Entry(study, setting)
        for study in studies
        for setting in (*study.settings, *(point.fixed for point in points(study) if point.fixed))
        if setting.done and setting["role"] in (None, "best", "default")
    ]
    by_stream = grouped(entries, lambda entry: entry.stream)
    names = data_names(by_stream)
    order = sorted(by_stream, key=lambda stream: (list(names.values()).index(names[stream]), stream.tasks))
    return {stream: _column(by_stream[stream], studies) for stream in order}


def _accuracies(entries: list[Entry]) -> dict[str, list[Any]]:
    """Last and Avg by each entry's name, with the best two marked. Those that keep old images do not compete."""
    cells: dict[str, list[Any]] = {entry.name: [] for entry in entries}
    rivals = [entry for entry in entries if KEEPS_IMAGES not in entry.name]
    for metric in METRICS.values():
        means = {entry: round(each.mean, 2) for entry in rivals if (each := entry.setting.spread(metric)).n}
        top = sorted(set(means.values()), reverse=True)[: min(2, len(means) - 1)]
        for entry in entries:
            figure: Spread = entry.setting.spread(metric)
            cells[entry.name].append(Ranked(figure, 1 + top.index(means[entry])) if means.get(entry) in top else figure)
    return cells


def _published_beside(entries: list[Entry]) -> dict[str, Published]:
    """Every method's figures for the column's protocol, if one of its runs keeps to that protocol."""
    for entry in entries:
        if published(entry.study, entry.setting) or changes(entry.study, entry.setting).keys() <= {"data.tasks"}:
            stream = {key: value for key, value in changes(entry.study, entry.setting).items() if key in STREAM_KEYS}
            return under_protocol(entry.study, stream)
    return {}


def _published_name(method: str) -> str:
    return f"{METHOD_TITLES.get(method, method)} (published)"


def _note(studies: Sequence[Study], columns: dict[Stream, list[Entry]], papers: Sequence[Published]) -> str:
    seeds = sorted({len(entry.setting.done) for entries in columns.values() for entry in entries})
    over = counted(seeds[0], "seed") if len(seeds) == 1 else f"{seeds[0]} to {seeds[-1]} seeds"
    note = f"Test accuracy (%), mean ± std over {over}. {BOLD_NOTE}"
    if any(KEEPS_IMAGES in entry.name for entries in columns.values() for entry in entries):
        note += " Methods that keep old images do not compete for it."
    if differing := sorted(_differing(studies)):
        note += f" The studies differ in {joined(differing)}."
    if sources := sorted({paper.source for paper in papers}):
        note += f" Published figures are from {joined(sources)}, on that paper's own seeds and code."
    return note


def accuracy_table(studies: Sequence[Study], columns: dict[Stream, list[Entry]]) -> Table:
    """Methods down; data sets, numbers of tasks, and Last and Avg across."""
    cells = [_accuracies(entries) for entries in columns.values()]
    papers = [_published_beside(entries) for entries in columns.values()]
    ours = [
        [name, *(cell for column in cells for cell in column.get(name, [None] * len(METRICS)))]
        for name in dict.fromkeys(name for column in cells for name in column)
    ]
    theirs = [
        [
            _published_name(method),
            *(cell for own in papers for cell in (own[method][1:3] if method in own else [None] * 2)),
        ]
        for method in dict.fromkeys(method for own in papers for method in own)
    ]
    names, counts = data_names(columns), {stream.tasks for stream in columns}
    over = [(names[s], counted(s.tasks, "task"))[: 1 + (len(counts) > 1)] for s in columns for _ in METRICS]
    title = "Last and average accuracy" + f", {counted(min(counts), 'task')}" * (len(counts) == 1)
    note = _note(studies, columns, [paper for own in papers for paper in own.values()])
    header = ["Method", *[*METRICS] * len(columns)]
    return Table.of_blocks("paper-accuracy", title, header, [ours, theirs], note=note, over=[(), *over])


def _switches(entries: Sequence[Entry]) -> list[str]:
    """The keys that the studies only switch on and off."""
    found = []
    for key in dict.fromkeys(key for entry in entries for key in entry.study.description["keys"]):
        values = {entry.setting[key] for entry in entries} - {None}
        if 0 in values and len(values) == 2:
            found.append(key)
    if found and set(found) <= SWITCH_TITLES.keys():  # As in the GR-LoRA paper's table, which always shows CA.
        return [key for key in SWITCH_TITLES if key in ("align.epochs", *found)]
    return found


def _mark(entry: Entry, key: str) -> str:
    setting, values = entry.setting, entry.setting["values"]
    if key in entry.study.description["keys"]:
        return "✓" if reads(setting.runs[0], key) and setting[key] else "×"
    if key != "align.epochs" or ":" in setting["method"]:
        return ""
    is_cosine = values.get("head.kind", "cosine") == "cosine"
    return "✓" if is_cosine and values.get(key, setting["method"] in ALIGNING) else "×"


def _beside(entry: Entry) -> list[Spread | None]:
    paper = published(entry.study, entry.setting)
    return [paper.last, paper.average] if paper else [None, None]


def _places(columns: dict[Stream, list[Entry]]) -> tuple[dict[Stream, str], str]:
    """Each stream's cell in the column "Data"; or, if there is one stream, the words for the title."""
    names = stream_names(columns)
    return (names, "") if len(names) > 1 else (dict.fromkeys(names, ""), "".join(f" on {n}" for n in names.values()))


def ablation_table(studies: Sequence[Study], columns: dict[Stream, list[Entry]]) -> Table:
    """A tick or a cross for each part, for the studies that switch parts off."""
    ablations = [study for study in studies if _switches([Entry(study, setting) for setting in study.settings])]
    columns = _columns(ablations) if len(ablations) < len(studies) else columns
    switches = _switches([entry for entries in columns.values() for entry in entries])
    if not switches:
        return Table("paper-ablation", "", [], [])
    places, where = _places(columns)

    def block(entries: list[Entry]) -> list[list[Any]]:
        cells, marks = _accuracies(entries), {entry: [_mark(entry, key) for key in switches] for entry in entries}
        names = {entry: METHOD_TITLES.get(entry.setting["method"], entry.setting["method"]) for entry in entries}
        is_enough = len({(names[entry], *marks[entry]) for entry in entries}) == len(entries)
        return [
            [places[e.stream], names[e] if is_enough else e.name, *marks[e], *cells[e.name], *_beside(e)]
            for e in entries
        ]

    header = ["Data", "Method", *(SWITCH_TITLES.get(key, key) for key in switches), *METRICS, *METRICS]
    over = [(), (), *[("Components",)] * len(switches), (), (), ("Published",), ("Published",)]
    papers = [paper for entries in columns.values() for e in entries if (paper := published(e.study, e.setting))]
    note, blocks = _note(ablations, columns, papers), map(block, columns.values())
    return Table.of_blocks(
        "paper-ablation", f"What each part adds{where}", header, blocks, labels=2, note=note, over=over
    )


def cost_table(studies: Sequence[Study], columns: dict[Stream, list[Entry]]) -> Table:
    places, where = _places(columns)
    blocks, papers = [], []
    for stream, entries in columns.items():
        cells, costs = _accuracies(entries), ("GMACs a pass", "Passes", "Trainable (M)")
        blocks.append(
            [[places[stream], e.name, *(cost(e.setting.done, c).mean for c in costs), *cells[e.name]] for e in entries]
        )
        named = {_published_name(method): paper for method, paper in _published_beside(entries).items()}
        for entry in entries:
            if (paper := published(entry.study, entry.setting)) and paper not in named.values():
                named[f"{entry.name} (published)"] = paper
        named = {name: paper for name, paper in named.items() if not math.isnan(paper.gmacs)}
        blocks.append(
            [[places[stream], n, p.gmacs, None, p.trainable_millions, p.last, p.average] for n, p in named.items()]
        )
        papers += [paper._replace(source="GR-LoRA Table 4") for paper in named.values()]
    note = (
        f"{_note(studies, columns, papers)} MACs are for one pass, in which ours compute the last block for the class "
        "token alone. Passes are for each image. LP is the learnable parameters."
    )
    header = ["Data", "Method", "MACs (G)", "Passes", "LP (M)", *METRICS]
    return Table.of_blocks("paper-cost", f"Cost and accuracy{where}", header, blocks, labels=2, note=note)


def paper_tables(studies: Sequence[Study], folder: Folder) -> Section:
    """Write the tables over all the studies together."""
    columns = _columns(studies)
    makers = (accuracy_table, ablation_table, cost_table) if columns else ()
    section = Section("Tables for a paper", [make(studies, columns) for make in makers])
    save(section, folder)
    return section


def write(sources: Sequence[StudyFiles], folder: Folder) -> Section:
    return nothing_or(paper_tables(load(sources), folder))


if __name__ == "__main__":
    run_analysis(write, __doc__)
