"""Every table and figure, and one self-contained report.html that opens with the answer."""

import base64
import json
from collections.abc import Sequence
from importlib.resources import files

import jinja2

from grlora.cli import run_analysis
from grlora.store.folder import Folder
from grlora.study.files import StudyFiles
from grlora_analysis.curves import curves
from grlora_analysis.data import Study, column, finished, load
from grlora_analysis.efficiency import efficiency
from grlora_analysis.output import Section, Table, build, save
from grlora_analysis.results import ACCURACIES, progress_note, results
from grlora_analysis.scaling import scaling
from grlora_analysis.sensitivity import sensitivity
from grlora_analysis.stats import spread

ANALYSES = (results, sensitivity, scaling, curves, efficiency)
MOST_PRINTED = 24


def _together(studies: list[Study]) -> Table:
    lines = [
        [study.prefix.split("-")[0] + ". " + study.name, runs["label"].iloc[0], len(finished(runs))]
        + [spread(column(runs, name)) for name in ACCURACIES.values()]
        for study in studies
        for runs in study.settings()
    ]
    return Table(
        "all-studies",
        "Accuracy in all the studies (%, mean ± std over seeds)",
        ["Study", "Setting", "n", *ACCURACIES],
        lines,
        2,
    )


def _facts(study: Study) -> dict[str, str]:
    definition, rows = study.definition, study.rows
    return {
        "Preset": definition["preset"],
        "Changed": ", ".join(
            f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in definition["set"].items()
        ),
        "Search": definition["search"] + (", with pruning" if definition["prune"] else ""),
        "Seeds": ", ".join(map(str, definition["seeds"])),
        "Rows": ", ".join(f"{count} {status}" for status, count in rows["status"].value_counts().items()),
        "Routing": ", ".join(rows["routing"].dropna().unique()) if "routing" in rows else "",
    }


def _for_terminal(sections: list[Section], is_timed: bool) -> list[Table]:
    """The main table, or the shorter ones by key when it is long; and failures."""
    main, by_key, by_size = (section.tables for section in sections[:3])
    tables = [table for table in main if table.name in ("tuned", "results")][:1]
    if tables and len(tables[0].rows) > MOST_PRINTED and by_key:
        tables = by_key
    narrow = [table.without("Test average", "BWT", "Ω new") for table in (by_size if is_timed else []) or tables]
    return narrow + [table for table in main if table.name == "unfinished" and "Cause" in table.header]


def _sections(study: Study, folder: Folder) -> list[Section]:
    sections = [build(analysis, study, folder) for analysis in ANALYSES]
    main, by_size = sections[0], sections[2]
    if by_size.answer and study.definition["timed"]:  # It asks how things grow, not which size is best.
        main.answer = progress_note(study) + by_size.answer
    return sections


def write_report(sources: Sequence[StudyFiles], folder: Folder) -> Section:
    studies = load(sources)
    pages = [(study, _facts(study), _sections(study, folder)) for study in studies]
    summary = Section("", _for_terminal(pages[0][2], studies[0].definition["timed"]), answer=pages[0][2][0].answer)
    if len(studies) > 1:
        answers = (f"{study.name}: {sections[0].answer}" for study, _, sections in pages)
        summary = Section("", [_together(studies)], answer="\n".join(answers))
        save(summary, folder)
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    template = environment.from_string(files("grlora_analysis").joinpath("report.html").read_text("utf-8"))
    folder.write("report.html", template.render(pages=pages, summary=summary).encode())
    return summary


if __name__ == "__main__":
    run_analysis(write_report, __doc__)
