"""The commands that train."""

import sys
from typing import Any

import torch

from grlora.cli.display import duration, resumable, shortened, show_summary, show_table
from grlora.cluster.allocation import Allocation, Placement, allocate, local_nodes
from grlora.config import Config
from grlora.data.sources import looking_once
from grlora.loop.result import flat_metrics
from grlora.plan import check, data_summary
from grlora.store.folder import Folder
from grlora.study.estimate import Estimator
from grlora.study.plan import Plan
from grlora.study.requests import request_run, request_study
from grlora.study.runner import Ending, allocation_for, run_once, run_study

MOST_LISTED = 100


def _show_files(folder: Folder, names: list[str], ending: Ending) -> None:
    print(f"\nFiles:  {shortened(folder)}  ({', '.join(name for name in names if folder.has(name))})")
    print(f"MLflow: {ending.tracking}")


def _show_estimate(trainings: list[list[Config]], count: float, workers: int, allocation: Allocation) -> None:
    """`trainings` stand for `count` like them."""
    print(f"\nUp to {allocation.concurrent} at a time, with {workers} worker(s) of {allocation} each.")
    if not trainings:
        return
    device = torch.device("cuda:0" if allocation.gpus else "cpu")
    torch.set_num_threads(allocation.threads)
    estimator = Estimator(device)
    sample = trainings[:: -(-len(trainings) // MOST_LISTED)]
    seconds, stored = (count * sum(column) / len(sample) for column in zip(*map(estimator.cost, sample), strict=True))
    wall = duration(seconds / workers / min(allocation.concurrent, count))
    print(f"About {wall} and {stored / 1e6:,.0f} MB of checkpoints, from a short measurement on this machine.")
    print("Start-up adds to that; pruning and early stopping save.")


@looking_once()
def _dry_run(plan: Plan, placement: Placement) -> None:
    definition, pending = plan.definition, plan.pending()
    print(f"{data_summary(plan.examples[0].config)}\n")
    if definition.is_adaptive:
        show_table(
            ["variant", "key", "values"],
            [(name, *axis) for name, space in definition.spaces.items() for axis in space.items()],
            3,
        )
    else:
        show_table(
            ["row", "status", "setting"], [(row.number, row.status, row.label) for row in plan.rows[:MOST_LISTED]], 3
        )
    count = len(pending) + plan.trainings_to_come()
    print(f"\n{len(plan.rows)} rows so far; " if definition.is_tuned else f"\n{len(plan.rows)} rows; ", end="")
    print(
        f"{count:.0f} trainings to run"
        + (f", or as many as {definition.hours:g} hours allow." if definition.hours else ".")
    )
    trainings = [[row.config for row in rows] for rows in pending]
    if definition.is_adaptive:
        trainings = [[row.config] * definition.heads_per_trial for row in plan.examples]
    _show_estimate(trainings, count, placement.workers, allocation_for(plan, placement))


def study(
    name: str,
    options: dict[str, Any],
    settings: dict[str, Any],
    space: dict[str, Any],
    output: str | None,
    placement: Placement,
    dry_run: bool,
) -> None:
    definition, output = request_study(name, options, settings, space, output)
    if dry_run:
        _dry_run(Plan(definition, Folder.at(output)), placement)
        return
    with resumable(f"{definition.name} on {definition.preset}") as display:
        ending = run_study(definition, output, placement, display)
    show_summary(ending.outcome)
    _show_files(Folder.at(output), ["report.html", "tables", "results.parquet", "best.yaml", "model"], ending)
    if ending.failures:
        print(f"{ending.failures} run(s) failed. The same command tries them again.", file=sys.stderr)
        sys.exit(1)


def train(
    preset: str | None, settings: dict[str, Any], output: str | None, placement: Placement, dry_run: bool
) -> None:
    request = request_run(preset, settings, output)
    config = request.config
    if dry_run:
        check(config)
        print(data_summary(config))
        _show_estimate(
            [[config]],
            1,
            placement.workers,
            allocate(placement, local_nodes(placement.workers), placement.workers, False),
        )
        return
    with resumable(request.name) as display:
        ending = run_once(request, placement, display)
    metrics = flat_metrics(ending.outcome)
    shown = ("val_last", "test_last", "test_average", "test_bwt", "test_omega_new", "passes_per_image", "seconds_total")
    print()
    show_table(["metric", "value"], [(key, f"{metrics[key]:.2f}") for key in shown if key in metrics])
    _show_files(Folder.at(request.output), ["result.json", "model"], ending)
