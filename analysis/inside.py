"""Inside the best setting: accuracy by class, confusion between tasks, and the most confident mistakes."""

import io
from typing import Any, NamedTuple

import pandas as pd

from grlora.cli import run_analysis
from grlora.errors import InputError
from grlora_analysis.data import Setting, Study
from grlora_analysis.output import Chart, Section, chart, heat_maps, panels, title_panel, writer
from grlora_analysis.sampling import predictions_of
from grlora_analysis.table import Pictured, Table
from grlora_analysis.words import counted, quoted

MOST_STREAMS = 6
MOST_MISTAKES = 10
MOST_BARS = 20
THUMBNAIL = 96


class View(NamedTuple):
    """One setting's predictions, over its seeds."""

    place: str  # Its stream, if the study has several.
    label: str
    images: pd.DataFrame


def _views(study: Study) -> list[View]:
    predictions, wanted = predictions_of(study), study.options.row
    if wanted is not None:
        run = next((run for run in study.rows if run["row"] == wanted), None)
        if run is None or not predictions.has(wanted):
            raise InputError(
                f"--row {wanted} has no predictions. Give the `row` of a finished run in results.parquet that is no "
                "tuning run. Runs from before grlora 0.4 kept none."
            )
        return [View("", f"{run['full_label']}, seed {run['seed']}", predictions.of([wanted]))]
    bests: list[Setting] = [study.best(own) or own[0] for own in study.done_by_stream.values()]
    rows = {best: [run["row"] for run in best.done if predictions.has(run["row"])] for best in bests[:MOST_STREAMS]}
    return [View(study.data_cell(b["stream"]), b["label"], predictions.of(own)) for b, own in rows.items() if own]


def by_class(images: pd.DataFrame) -> pd.DataFrame:
    """The number of predictions, the accuracy and the commonest wrong answer of each class, worst first."""
    names = images.astype({"label": str, "predicted": str})
    classes = names.groupby("label")["correct"].agg(["size", "mean"])
    wrong = names[~names["correct"]].groupby(["label", "predicted"]).size().rename("times").reset_index()
    commonest = wrong.sort_values("times", ascending=False, kind="stable").drop_duplicates("label").set_index("label")
    classes = classes.join(commonest).sort_values("mean", kind="stable")
    return classes.assign(accuracy=100 * classes["mean"], share=100 * classes["times"] / classes["size"])


def _classes_table(views: list[View], classes: list[pd.DataFrame]) -> Table:
    blocks = (
        [
            [view.place, name, None if pd.isna(predicted) else predicted, share, accuracy, size]
            for name, predicted, share, accuracy, size in own[["predicted", "share", "accuracy", "size"]].itertuples()
        ]
        for view, own in zip(views, classes, strict=True)
    )
    header = ["Data", "Class", "Most often taken for", "Taken for it (%)", "Accuracy (%)", "Predictions"]
    table = Table.of_blocks("classes", "Test accuracy of each class, worst first", header, blocks, labels=3)
    table.note, table.is_folded = "Each seed that has the class predicts each of its test images once.", True
    return table


def _classes_chart(views: list[View], classes: list[pd.DataFrame]) -> Chart:
    bars = min(MOST_BARS, max(map(len, classes)))
    figure, plots = panels(len(views), 3 if len(views) > 4 else 2, 4.4, 0.9 + 0.18 * bars)
    for view, own, plot in zip(views, classes, plots, strict=True):
        worst = own["accuracy"][:MOST_BARS]
        plot.barh(range(len(worst)), worst)
        plot.set_yticks(range(len(worst)), [name[:28] for name in worst.index])
        plot.set(xlabel="Test accuracy (%)", xlim=(0, 100), ylabel="Class", ylim=(len(worst) - 0.4, -0.6))
        title_panel(plot, view.place)
    which = f"the {MOST_BARS} worst classes" if max(map(len, classes)) > MOST_BARS else "each class"
    return chart("classes", f"Test accuracy of {which}", figure)


def confusion(images: pd.DataFrame, column: str) -> pd.DataFrame:
    """For each task, the percentage of its images that `column` gives to each task."""
    tasks = range(1, int(images["task"].max()) + 1)
    counts = images.groupby(["task", column]).size().unstack(fill_value=0)
    return 100 * counts.reindex(index=tasks, columns=tasks, fill_value=0).div(counts.sum(axis=1), axis=0)


def _confusions(views: list[View]) -> tuple[list[Table], list[Chart]]:
    """A method that is told each image's task has no confusion to show, and one without modules has no routes."""
    kinds = {
        "task-confusion": ("predicted_task", "Task of the predicted class", "Confusion between tasks"),
        "routes": ("module", "Task whose module was used", "Where each task's images were routed"),
    }
    tables, charts = [], []
    for name, (column, across, title) in kinds.items():
        mixed = [
            view for view in views if (view.images[column].ne(view.images["task"]) & view.images[column].gt(0)).any()
        ]
        if grids := [(view.place, confusion(view.images, column)) for view in mixed]:
            tasks = range(1, 1 + max(len(grid) for _, grid in grids))
            blocks = ([[place, *line] for line in grid.reindex(columns=tasks).itertuples()] for place, grid in grids)
            title += " (% of each task's test images)"
            table = Table.of_blocks(name, title, ["Data", "True task", *map(str, tasks)], blocks, labels=2)
            table.note, table.is_folded = f"Columns: {across.lower()}. Seeds are pooled by a task's place.", True
            tables.append(table)
            charts.append(chart(name, title, heat_maps(grids, across, "True task", "Share of images (%)", 0)[0]))
    return tables, charts


def _thumbnails(study: Study, mistakes: pd.DataFrame) -> dict[int, bytes]:
    """By the image's digest."""
    from grlora.study.predictions import pictures  # It needs torch, which the rest of a report does without.

    assert study.images
    found = {}
    for row, own in mistakes.groupby("row"):
        digests = [int(digest) for digest in own["image"]]
        for digest, picture in zip(digests, pictures(study.images, int(str(row)), digests), strict=True):
            small, buffer = picture.convert("RGB"), io.BytesIO()
            small.thumbnail((THUMBNAIL, THUMBNAIL))
            small.save(buffer, "PNG")
            found[digest] = buffer.getvalue()
    return found


def _mistakes_table(study: Study, views: list[View]) -> Table:
    def block(view: View) -> list[list[Any]]:
        wrong = view.images[~view.images["correct"]].sort_values("confidence", ascending=False, kind="stable")
        worst = wrong.drop_duplicates("image")[:MOST_MISTAKES]
        pictures = _thumbnails(study, worst) if study.images else {}
        return [
            [
                view.place,
                Pictured(each["source"], pictures[each["image"]]) if pictures else each["source"],
                *(each["label"], each["predicted"], 100 * each["confidence"], each["task"], each["predicted_task"]),
                *(each["module"] or None, each["row"]),
            ]
            for each in worst.to_dict("records")
        ]

    header = ["Data", "Image", "Class", "Predicted", "Confidence (%)", "Task", "Predicted task", "Module", "Row"]
    note = "Each image is listed once." + " To see the pictures, run grlora report with --images." * (not study.images)
    return Table.of_blocks(
        "mistakes",
        "The most confident mistakes",
        header,
        map(block, views),
        labels=4,
        note=note,
        is_folded=len(views) > 2 and not study.images,
    )


def inside(study: Study) -> Section:
    if not (views := _views(study)):
        if study.images:
            raise InputError(f"--images has nothing to show: {study.name} holds no predictions for single images.")
        return Section("Inside a run")
    classes = [by_class(view.images) for view in views]
    tables, charts = _confusions(views)
    names = [quoted(view.label) + f" on {view.place}" * bool(view.place) for view in views]
    seeds = counted(max(view.images["row"].nunique() for view in views), "seed")
    which = f"row {study.options.row}" if study.options.row is not None else f"the best by validation, over {seeds}"
    return Section(
        "Inside a run",
        [_classes_table(views, classes), *tables, _mistakes_table(study, views)],
        [_classes_chart(views, classes), *charts],
        remark=f"This is the last evaluation of {which}: {'; '.join(names)}.",
    )


if __name__ == "__main__":
    run_analysis(writer(inside), __doc__)
