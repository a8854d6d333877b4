"""Run a study, or a single run, from its checks to its report."""

from collections.abc import Generator
from contextlib import closing
from typing import Any, NamedTuple

import torch

from grlora.backbones.pretrained import weightless_model
from grlora.backbones.small_nets import SMALL_NETS
from grlora.cluster.allocation import Allocation, Placement, allocate, local_nodes
from grlora.cluster.session import ray_session
from grlora.config import Config
from grlora.config.text import short_hash
from grlora.errors import InputError, listed
from grlora.loop import Progress, Report, run_single
from grlora.loop.single import claim
from grlora.plan import check, continued_precision, data_summary, require_alike
from grlora.runtime.machine import default_device, limit_threads
from grlora.runtime.precision import has_bf16
from grlora.store.folder import Folder, portable
from grlora.store.lease import leased
from grlora.study.backup import BACKUP
from grlora.study.definition import WORKERS, Definition
from grlora.study.entries import row_entry, study_entry
from grlora.study.files import PROGRESS, STUDY, replace_report
from grlora.study.plan import Plan
from grlora.study.record import Record
from grlora.study.requests import RunRequest
from grlora.study.retention import discard_unneeded, export_winner
from grlora.study.schedule import Listener, Schedule
from grlora.study.selection import best_setting, score
from grlora.tracking import PARENT, Tracker, check_store, tracking_uri
from grlora.tracking.entries import TrackedRun

MOST_SUMMARIES = 3


class Ending(NamedTuple):
    outcome: Any  # A run's result, or a study's summary.
    failures: int
    tracking: str  # Where the runs are in MLflow, or why they are not there.


def is_small(config: Config) -> bool:
    """Whether a run leaves most of a GPU idle."""
    model = config.model
    return (
        model.name in SMALL_NETS
        or weightless_model(model.name, model.image_size).embed_dim * model.image_size**2 <= 192 * 128**2
    )


def allocation_for(plan: Plan, placement: Placement, nodes: list[dict[str, float]] | None = None) -> Allocation:
    workers = plan.most_workers(placement.workers)
    small = all(is_small(row.config) for row in plan.examples)
    return allocate(placement, nodes or local_nodes(workers), workers, small, plan.definition.timed)


def _require_alike(plan: Plan, placement: Placement, allocation: Allocation) -> None:
    """Rows that share a table must not differ in anything that the table does not show."""
    for row in plan.rows:
        if row.result:
            workers = row.values.get(WORKERS, placement.workers)
            require_alike(row.config, row.result["environment"], workers, allocation.gpus > 0)


def _precision(plan: Plan, placement: Placement, allocation: Allocation) -> str | None:
    """What `train.precision=auto` stands for in all the study's rows: what it began with, or the best that all have."""
    if not any(row.settings.get("train.precision") == "auto" for row in plan.examples):
        return None
    if placement.cluster:
        from grlora.cluster.preflight import all_have_bf16

        is_offered = all_have_bf16(allocation.gpus > 0)
    else:
        is_offered = has_bf16(torch.device("cuda" if allocation.gpus else "cpu"))
    begun = (row.precision for row in plan.rows if row.result and row.settings.get("train.precision") == "auto")
    return continued_precision("auto", next(begun, None), "bf16" if is_offered else "fp32")


def _nodes(placement: Placement, workers: int, listener: Listener) -> list[dict[str, float]]:
    from grlora.cluster.nodes import nodes_for
    from grlora.cluster.preflight import usable_nodes

    nodes = nodes_for(placement, workers, listener.say)
    return usable_nodes(nodes) if placement.cluster and placement.gpus_per_worker != 0 else nodes


def _introduce(configs: list[Config], kept: dict[str, Any], listener: Listener) -> None:
    """Say what the data is, and check MLflow."""
    distinct = {repr(config.data): config for config in configs}
    for line in dict.fromkeys(map(data_summary, list(distinct.values())[:MOST_SUMMARIES])):
        listener.say(line)
    if kept:
        listener.say("This output continues with the defaults that it began with. For today's, choose a new --output.")
    if remark := check_store(tracking_uri()):
        listener.say(remark)


def _lasting_folder(output: str) -> Folder:
    folder = Folder.at(output)
    if "/runtime_resources/working_dir_files/" in folder.path:
        raise InputError(
            f"{output} is in this Ray job's working folder, which Ray deletes. "
            "Give --output the absolute path of a shared folder, or an s3:// URI."
        )
    return folder


def _run_trials(plan: Plan, output: str, placement: Placement, tracker: Tracker, listener: Listener) -> None:
    workers = plan.most_workers(placement.workers)
    with ray_session(placement.cluster, workers):
        from grlora.cluster.nodes import Capacity
        from grlora.cluster.preflight import check_nodes
        from grlora.study.tune import run_trials

        allocation = allocation_for(plan, placement, _nodes(placement, workers, listener))
        _require_alike(plan, placement, allocation)
        precision = _precision(plan, placement, allocation)
        schedule = Schedule(plan, portable(output), placement.workers, allocation, tracker, listener, precision)
        if placement.cluster:
            distinct = {short_hash(row.inputs): row for row in plan.examples}
            check_nodes([schedule.job([row]) | {"output": schedule.output} for row in distinct.values()])
        capacity = Capacity(allocation, workers, 1 if plan.definition.timed else placement.max_concurrent)
        listener.say(f"Running up to {capacity()} at a time; each worker has {allocation}.")
        run_trials(schedule, capacity)


def _conclude(record: Record) -> Any:
    """Write the best setting, its model and the report. Returns the report's summary."""
    if best := best_setting(record.rows):
        record.write_best(best, score(best))
    export_winner(record)
    discard_unneeded(record)
    return replace_report(record.folder)


def run_study(definition: Definition, output: str, placement: Placement, listener: Listener) -> Ending:
    folder = _lasting_folder(output)
    plan = Plan(definition, folder)
    if not placement.cluster:
        allocation = allocation_for(plan, placement)
        if plan.pending():  # Now, before new rows are written. On a cluster it has to wait for the nodes.
            _require_alike(plan, placement, allocation)
            _precision(plan, placement, allocation)
    _introduce([row.config for row in plan.examples], plan.maker.kept, listener)
    if stored := sorted(definition.catalogue.given):
        listener.say(f"Using the study's own copy of {listed(stored)}, from its plugins folder.")
    with leased(folder, STUDY, BACKUP) as folder:
        plan.reload(folder)
        record, status, summary = plan.record, "stopped", None
        record.write_description()
        record.write_plugins()
        record.save(row for row in record.rows if row.number in record.restored or row.status == "pending")
        folder.remove(PROGRESS)
        record.write_tables()
        tracker = Tracker(record.owner, folder, study_entry(record, "running"))
        for row in record.rows:
            if row.status != "pending":
                tracker.update(str(row.number), row_entry(record, row, row.status))
        try:
            while not plan.pending() and plan.grow():
                pass
            if plan.pending():
                _run_trials(plan, output, placement, tracker, listener)
            record.is_concluded = True
            record.write_tables()
            summary = _conclude(record)
            failures = sum(row.has_failed for row in record.rows)
            status = "failed" if failures else "finished"
        finally:
            for row in record.rows:
                if row.status == "running":
                    row.status = "pending"
                    tracker.update(str(row.number), row_entry(record, row, "stopped"))
            try:
                if summary is None:
                    record.write_tables()
            finally:
                tracker.update(PARENT, study_entry(record, status, summary.answer if summary else ""))
                tracking = tracker.close()
    return Ending(summary, failures, tracking)


def _single_events(
    config: Config,
    output: str,
    folder: Folder,
    placement: Placement,
    owner: str,
    inputs: dict[str, str],
    listener: Listener,
) -> Generator[Progress | Report, None, None]:
    if placement.workers == 1 and not placement.cluster:
        device = torch.device("cpu") if placement.gpus_per_worker == 0 else default_device()
        limit_threads(placement.threads)
        yield from run_single(config, folder, device)
        return
    with ray_session(placement.cluster, placement.workers):
        from grlora.cluster.jobs import distributed_events, single_job
        from grlora.cluster.preflight import check_nodes

        allocation = allocate(
            placement, _nodes(placement, placement.workers, listener), placement.workers, is_small=False
        )
        job = single_job(
            config, portable(output), owner, inputs, placement.workers, allocation.threads, allocation.gpus
        )
        if placement.cluster:
            check_nodes([job])
        yield from distributed_events(job)


def run_once(request: RunRequest, placement: Placement, listener: Listener) -> Ending:
    config, folder = request.config, _lasting_folder(request.output)
    inputs = check(config)
    if not placement.cluster:
        allocate(placement, local_nodes(placement.workers), placement.workers, is_small=False)
    _introduce([config], request.kept, listener)
    with leased(folder, "run.json") as folder:
        owner = claim(config, inputs, folder)
        events = _single_events(config, request.output, folder, placement, owner, inputs, listener)
        with TrackedRun(config, request.name, folder, owner).running() as tracked, closing(events):
            for event in events:
                listener.progress(event.done, event.tasks, {})
                if isinstance(event, Report):
                    tracked.report(event.results[0])
                    accuracy = event.results[0]["metrics"]["last"]
                    outcome = "trained" if accuracy is None else f"test accuracy {accuracy:.2f}"
                    listener.say(f"[{event.done}/{event.tasks}] {outcome}")
    return Ending(tracked.result, 0, tracked.whereabouts)
