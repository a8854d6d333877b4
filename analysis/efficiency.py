"""What each setting costs: MACs, parameters, storage, time and memory, and the accuracy-cost Pareto front."""

import pandas as pd

from grlora.cli import run_analysis
from grlora_analysis.data import Study, column, finished
from grlora_analysis.output import Chart, Section, Table, chart, panels, writer
from grlora_analysis.stats import pareto_front, spread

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
FRONTS = ("Training (s)", "GMACs a prediction", "Trainable (M)")
NOTE = (
    "MACs follow the GR-LoRA paper: linear layers, convolutions and layer norms, without the attention products. "
    "Backbone is the unchanged network; a pass adds the module and computes the last block for the class token alone. "
    "Training is all but evaluation, and counts in full for each setting that shares it. "
    "Latency is for each image in a batch. Stored leaves out the pre-trained weights, and counts a replay buffer."
)


def mean_cost(runs: pd.DataFrame, name: str) -> float:
    metric, unit = COSTS[name]
    if metric == "seconds_learning":
        return float((column(runs, "seconds_total") - column(runs, "seconds_evaluate")).mean())
    return float(column(runs, metric).mean()) / unit


def _pareto_chart(labels: list[str], accuracies: list[float], costs: dict[str, list[float]]) -> Chart:
    figure, plots = panels(len(FRONTS), width=3.4, height=3.2)
    for name, plot in zip(FRONTS, plots, strict=True):
        front = sorted(
            (c, a)
            for c, a, is_on in zip(costs[name], accuracies, pareto_front(accuracies, costs[name]), strict=True)
            if is_on
        )
        plot.step(*zip(*front, strict=True), where="post", color="grey", linewidth=1, zorder=1)
        if len(labels) > MOST_NAMED:
            plot.scatter(costs[name], accuracies, s=14)
        else:
            for index, point in enumerate(zip(costs[name], accuracies, strict=True)):
                plot.scatter(*point, marker="os"[index // 10], label=labels[index] if plot is plots[0] else None)
        plot.set(xlabel=name, ylabel="Last test accuracy (%)")
    if len(labels) <= MOST_NAMED:
        figure.legend(loc="outside lower center", ncols=4 if max(map(len, labels)) < 25 else 2)
    return chart("pareto", "Accuracy against cost, with the Pareto front", figure)


def efficiency(study: Study) -> Section:
    settings = [runs for runs in study.settings() if len(finished(runs))]
    if not settings:
        return Section("Efficiency")
    labels = [runs["label"].iloc[0] for runs in settings]
    accuracies = [spread(column(runs, "test_last")) for runs in settings]
    means = [accuracy.mean for accuracy in accuracies]
    costs = {name: [mean_cost(runs, name) for runs in settings] for name in COSTS}
    on_front = ["yes" if is_on else "" for is_on in pareto_front(means, costs["Training (s)"])]
    lines = [list(line) for line in zip(labels, accuracies, *costs.values(), on_front, strict=True)]
    devices = ", ".join(finished(study.compared)["device"].unique())
    shared = "" if study.definition["timed"] else " Runs may have shared it, so their times are rough."
    table = Table(
        "efficiency",
        "Cost of each setting",
        ["Setting", "Test last", *COSTS, "Pareto (time)"],
        lines,
        note=f"{NOTE} Measured on: {devices}.{shared}",
    )
    return Section("Efficiency", [table], [_pareto_chart(labels, means, costs)] if len(settings) > 1 else [])


if __name__ == "__main__":
    run_analysis(writer(efficiency), __doc__)
