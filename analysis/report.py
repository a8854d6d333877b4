"""Every table and figure, and one self-contained report.html that opens with the answer."""

import base64
import json
from collections import Counter
from collections.abc import Sequence
from importlib.resources import files
from typing import NamedTuple

import jinja2

from grlora.cli import run_analysis
from grlora.store.folder import Folder
from grlora.study.files import ReportOptions, StudyFiles
from grlora_analysis.curves import curves
from grlora_analysis.data import Study, load
from grlora_analysis.efficiency import efficiency
from grlora_analysis.headline import progress_note
from grlora_analysis.inside import inside
from grlora_analysis.output import Section, build, save
from grlora_analysis.paper import paper_tables
from grlora_analysis.references import require_reference
from grlora_analysis.results import ACCURACIES, accuracies, results
from grlora_analysis.scaling import scaling
from grlora_analysis.sensitivity import sensitivity
from grlora_analysis.streams import stream_names
from grlora_analysis.table import Table, cell_text
from grlora_analysis.tuned import tuned
from grlora_analysis.verdicts import verdicts

ANALYSES = (results, tuned, sensitivity, scaling, curves, inside, efficiency)
MOST_PRINTED = 24


class Page(NamedTuple):
    study: Study
    facts: dict[str, str]
    sections: list[Section]
    summary: Section  # The answer, and the tables that a terminal shows.


def _together(studies: list[Study]) -> Table:
    streams = stream_names(stream for study in studies for stream in study.streams)
    blocks = (
        [
            [f"{place}. {study.name}", streams[each["stream"]], each["label"], *accuracies(each)]
            for each in study.settings
        ]
        for place, study in enumerate(studies, 1)
    )
    title, header = (
        "Accuracy in all the studies (%, mean ± std over seeds)",
        ["Study", "Data", "Setting", "n", *ACCURACIES],
    )
    return Table.of_blocks("all-studies", title, header, blocks, labels=3, is_folded=True)


def _facts(study: Study) -> dict[str, str]:
    definition = study.definition

    def seeds(runs: list) -> str:
        return ", ".join(map(str, dict.fromkeys(run["seed"] for run in runs)))

    return {
        "Preset": definition["preset"],
        "Data": "; ".join(study.streams.values()) if len(study.streams) <= 4 else f"{len(study.streams)} streams",
        "Changed": ", ".join(
            f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in definition["set"].items()
        ),
        "Search": definition["search"] + (", with pruning" if definition["prune"] else ""),
        "Tuning seeds": seeds(study.searched),
        "Seeds": seeds(study.reported),
        "Rows": ", ".join(f"{count} {status}" for status, count in Counter(r["status"] for r in study.rows).items()),
        "Routing": ", ".join(dict.fromkeys(filter(None, (run.get("routing") for run in study.rows)))),
    }


def _for_terminal(main: Section, by_key: Section, by_size: Section | None) -> list[Table]:
    """The main table, or the shorter ones by key when it is long; and failures."""
    tables = [table for table in main.tables if table.name in ("tuned", "results")][:1]
    if by_size:
        tables = [table for table in by_size.tables if table.name != "scaling-fits"]
    elif tables and len(tables[0].rows) > MOST_PRINTED and by_key.tables:
        tables = by_key.tables
    narrow = [table.without("Test average", "BWT", "Ω new") for table in tables]
    return narrow + [table for table in main.tables if table.name == "unfinished" and "Cause" in table.header]


def _page(study: Study, folder: Folder) -> Page:
    sections = {analysis: build(analysis, study, folder) for analysis in ANALYSES}
    main, by_size = sections[results], sections[scaling]
    # Such a study asks how things grow, not which setting is best.
    is_about_size = bool(by_size.answer) and (study.definition["timed"] or not verdicts(study).count)
    answer = progress_note(study) + by_size.answer if is_about_size else main.answer
    by_size.remark = "" if is_about_size else by_size.answer
    summary = Section("", _for_terminal(main, sections[sensitivity], by_size if is_about_size else None), answer=answer)
    order = sorted(sections.values(), key=lambda section: not (is_about_size and section is by_size))
    return Page(study, _facts(study), order, summary)


def write_report(sources: Sequence[StudyFiles], folder: Folder, options: ReportOptions | None = None) -> Section:
    studies = load(sources, options)
    require_reference(studies)
    pages = [_page(study, folder) for study in studies]
    summary, paper = pages[0].summary, paper_tables(studies, folder)
    if len(studies) > 1:
        own = (" ".join(page.summary.answer.splitlines()) for page in pages)
        answers = (f"{place}. {studies[place - 1].name}. {answer}" for place, answer in enumerate(own, 1))
        save(together := Section("", [_together(studies)]), folder)
        summary = Section("", paper.tables[:1], answer="\n".join(answers))
        paper.tables += together.tables
    else:
        # Over several streams, a paper's table is the quickest view of the results.
        pages[0].sections.insert(2 if len(studies[0].streams) > 1 else len(ANALYSES), paper)
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"base64": lambda content: base64.b64encode(content).decode(), "text": cell_text}
    template = environment.from_string(files("grlora_analysis").joinpath("report.html").read_text("utf-8"))
    folder.write("report.html", template.render(pages=pages, summary=summary, paper=paper).encode())
    return summary


if __name__ == "__main__":
    run_analysis(write_report, __doc__)
