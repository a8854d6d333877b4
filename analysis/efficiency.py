"""What each setting costs: MACs, parameters, storage, time and memory, and the accuracy-cost Pareto front."""

from collections.abc import Iterable
from typing import Any

from grlora.cli import run_analysis
from grlora_analysis.data import Run, Setting, Study, finished
from grlora_analysis.output import (
    Chart,
    Section,
    chart,
    legend_below,
    line_style,
    panels,
    share_scale,
    title_panel,
    writer,
)
from grlora_analysis.stats import Spread, pareto_front, spread
from grlora_analysis.table import Table

MOST_STREAMS = 4
MOST_NAMED = 12
COSTS = {
    "Backbone GMACs": ("macs_backbone", 1e9),
    "GMACs a pass": ("macs_per_pass", 1e9),
    "Passes": ("passes_per_image", 1),
    "GMACs a prediction": ("macs_per_prediction", 1e9),
    "Trainable (M)": ("trainable_parameters", 1e6),
    "Stored (MB)": ("stored_bytes", 1e6),
    "Training (s)": ("seconds_learning", 1),
    "Latency (ms)": ("latency_ms", 1),
    "Peak memory (MB)": ("peak_memory_bytes", 1e6),
}
# These are counted. A front of measured times would reward whichever run had the machine to itself.
FRONTS = {"GMACs a prediction": "MACs", "Trainable (M)": "trainable", "Stored (MB)": "stored"}
NOTE = (
    "MACs follow the GR-LoRA paper: linear layers, convolutions and layer norms, without the attention products. "
    "Backbone is the unchanged network; a pass adds the module and computes the last block for the class token alone. "
    "Training is all but evaluation, and counts in full for each setting that shares it. "
    "Latency is for each image in a batch. Stored leaves out the pre-trained weights, and counts a replay buffer. "
    "Pareto names the costs, of MACs, trainable and stored, for which "
    " no other setting is both as cheap and as accurate. It describes the means, and "
    "is no verdict."
)


def run_cost(run: Run, name: str) -> float:
    metric, unit = COSTS[name]
    if metric == "seconds_learning":
        return float(run["seconds_total"] - run["seconds_evaluate"])
    return float("nan") if run.get(metric) is None else run[metric] / unit


def cost(runs: Iterable[Run], name: str) -> Spread:
    return spread(run_cost(run, name) for run in finished(runs))


def _points(settings: list[Setting], name: str) -> list[tuple[float, float, bool]]:
    """Each setting's cost and accuracy, and whether it is on the front. Costs within three digits count as equal."""
    costs = [float(f"{cost(setting.done, name).mean:.3g}") for setting in settings]
    means = [setting.spread("test_last").mean for setting in settings]
    return list(zip(costs, means, pareto_front(means, costs), strict=True))


def _pareto_chart(study: Study, by_stream: list[list[Setting]]) -> Chart:
    labels = list(dict.fromkeys(setting["label"] for settings in by_stream for setting in settings))
    figure, plots = panels(len(FRONTS) * len(by_stream), len(FRONTS), 3.3, 2.7)
    handles = {}
    for (settings, name), plot in zip(((each, name) for each in by_stream for name in FRONTS), plots, strict=True):
        points = _points(settings, name)
        if front := sorted(point[:2] for point in points if point[2]):
            plot.step(*zip(*front, strict=True), where="post", color="grey", linewidth=1, zorder=1)
        if len(labels) > MOST_NAMED:
            plot.scatter(*list(zip(*points, strict=True))[:2], s=14)
        for setting, point in zip(settings, points, strict=True) if len(labels) <= MOST_NAMED else ():
            style = line_style(labels.index(setting["label"])) | {"markersize": 6, "linestyle": ""}
            (handles[setting["label"]],) = plot.plot(*point[:2], **style)
        plot.set(xlabel=name, ylabel="Last test accuracy (%)")
        plot.locator_params(axis="x", nbins=4)
        title_panel(plot, study.data_cell(settings[0]["stream"]))
    share_scale(plots)
    if handles:
        legend_below(figure, handles)
    return chart("pareto", "Accuracy against cost, with the Pareto front in grey", figure)


def _block(study: Study, settings: list[Setting]) -> list[list[Any]]:
    fronts = {short: _points(settings, name) for name, short in FRONTS.items() if len(settings) > 1}

    def line(place: int, setting: Setting) -> list[Any]:
        on_front = [short for short, points in fronts.items() if points[place][2]]
        return [
            *(study.data_cell(setting["stream"]), setting["label"], setting.spread("test_last")),
            *(cost(setting.done, name).mean for name in COSTS),
            "all" if len(on_front) == len(FRONTS) else ", ".join(on_front),
        ]

    return [line(*each) for each in enumerate(settings)]


def efficiency(study: Study) -> Section:
    by_stream = list(study.done_by_stream.values())
    devices = ", ".join(dict.fromkeys(run["device"] for run in finished(study.reported)))
    shared = "" if study.definition["timed"] else " Runs may have shared it, so their times are rough."
    header, note = ["Data", "Setting", "Test last", *COSTS, "Pareto"], f"{NOTE} Measured on: {devices}.{shared}"
    blocks = (_block(study, settings) for settings in by_stream)
    table = Table.of_blocks("efficiency", "Cost of each setting", header, blocks, labels=2, note=note)
    several = [settings for settings in by_stream if len(settings) > 1][:MOST_STREAMS]
    return Section("Efficiency", [table], [_pareto_chart(study, several)] if several else [])


if __name__ == "__main__":
    run_analysis(writer(efficiency), __doc__)
