"""Accuracy, time and memory against tasks, backbone, images and workers."""

from grlora.cli import run_analysis
from grlora_analysis.data import Axis, Study, column, finished
from grlora_analysis.efficiency import mean_cost
from grlora_analysis.output import Section, Table, chart, panels, writer
from grlora_analysis.sensitivity import label_ticks
from grlora_analysis.stats import spread

SIZES = ("data.tasks", "data.classes", "data.train_per_class", "model.name", "model.image_size", "workers")
HEADER = ["Test last", "Training (s)", "Evaluation (s)", "Peak memory (MB)"]


def _lines(axis: Axis) -> list[list]:
    return [
        [
            level,
            spread(column(runs, "test_last")),
            mean_cost(runs, "Training (s)"),
            column(runs, "seconds_evaluate").mean(),
            mean_cost(runs, "Peak memory (MB)"),
        ]
        for level, runs in finished(axis.rows).groupby("level", sort=False)
    ]


def _table(axis: Axis) -> Table:
    header, lines, note = [axis.key, *HEADER], _lines(axis), ""
    if axis.key == "workers":
        fewest = min(lines, key=lambda line: int(line[0]))
        for line in lines:
            speed_up = (fewest[2] + fewest[3]) / (line[2] + line[3])
            line += [speed_up, 100 * speed_up * int(fewest[0]) / int(line[0])]
        header += ["Speed-up", "Efficiency (%)"]
        note = "Speed-up is of training and evaluation together, without start-up. Memory is one worker's."
    return Table(f"scaling-{axis.title}", f"Scaling with {axis.title}", header, lines, note=note)


def _trend(axis: Axis) -> str:
    lines = _lines(axis)
    (start, accuracy, *costs), (end, final, *later) = lines[0], lines[-1]
    return (
        f"From {axis.key}={start} to {end}: last test accuracy {accuracy.mean:.2f} to {final.mean:.2f}, "
        f"time ×{sum(later[:2]) / sum(costs[:2]):.2f}, peak memory ×{later[2] / costs[2]:.2f}."
    )


def scaling(study: Study) -> Section:
    axes = [axis for axis in study.axes() if axis.key in SIZES and len(finished(axis.rows))]
    if not axes:
        return Section("Scaling")
    figure, plots = panels(3 * len(axes), 3, 3.2, 2.3)
    for index, axis in enumerate(axes):
        levels, accuracies, training, evaluation, memory = zip(*_lines(axis), strict=True)
        accuracy_plot, time_plot, memory_plot = plots[3 * index : 3 * index + 3]
        accuracy_plot.errorbar(
            range(len(levels)), [a.mean for a in accuracies], [a.std for a in accuracies], fmt="o-", capsize=3
        )
        time_plot.plot(training, "o-", label="training")
        time_plot.plot(evaluation, "o-", label="evaluation")
        time_plot.legend()
        memory_plot.plot(memory, "o-")
        accuracy_plot.set_ylabel("Last test accuracy (%)")
        time_plot.set(ylabel="Seconds", ylim=0)
        memory_plot.set(ylabel="Peak memory (MB)", ylim=(0, 1.1 * max(memory)))
        for plot in (accuracy_plot, time_plot, memory_plot):
            label_ticks(plot, list(levels))
            plot.set_xlabel(axis.key)
    charts = [chart("scaling", "Accuracy, time and memory", figure)]
    return Section("Scaling", [_table(axis) for axis in axes], charts, "\n".join(map(_trend, axes)))


if __name__ == "__main__":
    run_analysis(writer(scaling), __doc__)
