"""Run one training on a Ray cluster: in this process, or on Ray Train workers.

A job is plain data: `configs` and `sources`, the text of their plug-in files; `output`, and inside it the training's
`folder` (None for a single run) and the stem of its `log`; `owner` and `inputs`, the id and digests that the driver
saw; and `workers`, `threads` and `gpus`. A study's job also has the `precision` and `lenders` that `run` takes.
"""

import tempfile
import threading
from collections.abc import Generator, Mapping
from contextlib import closing
from functools import partial
from typing import Any

import ray
import ray.train
import ray.train.torch
import torch
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from grlora.cluster import private
from grlora.cluster.rendezvous import PrivateTorchConfig
from grlora.config import Config
from grlora.errors import ATTEMPTS, DivergedError, InputError
from grlora.loop import Progress, Report, run, run_single
from grlora.loop.log import logged
from grlora.plan import config_from, input_digests
from grlora.runtime import distributed
from grlora.store.folder import Folder

# Running again would only meet these again. Anything else may come from a lost worker.
LASTING_ERRORS = (InputError, DivergedError, MemoryError, torch.OutOfMemoryError, OSError)


def single_job(
    config: Config, output: str, owner: str, inputs: dict[str, str], workers: int, threads: int, gpus: float
) -> dict[str, Any]:
    """The job of a run that has `output` to itself."""
    job = {
        "configs": [config.effective()],
        "sources": dict(config.sources),
        "output": output,
        "folder": None,
        "log": "train",
        "owner": owner,
    }
    return job | {"inputs": inputs, "workers": workers, "threads": threads, "gpus": gpus}


def require_same_files(job: Mapping[str, Any]) -> None:
    """Refuse a node that sees other files than the driver does."""
    node, output = f"The node at {ray.util.get_node_ip_address()}", Folder.at(job["output"])
    try:
        marker = "run.json" if job["folder"] is None else "study.json"
        if not output.has(marker) or output.read_json(marker)["id"] != job["owner"]:
            raise FileNotFoundError("it is not the driver's folder there")
        output.require_writable()
    except (FileNotFoundError, PermissionError, InputError) as error:
        raise InputError(
            f"{node} cannot use {output}: {error}. Give --output a folder that every node shares, or an s3:// URI."
        ) from None
    try:
        seen = input_digests(config_from(job["configs"][0], job["sources"]))
    except InputError as error:
        cause = str(error).split(". ")[0].rstrip(".")
        raise InputError(f"{node} lacks an input: {cause}. Put it where every node sees it, or on S3.") from None
    if other := [name for name, digest in job["inputs"].items() if seen[name] != digest]:
        raise InputError(f"{node} sees other {other[0]} than the driver saw. Give every node the same files.")


def job_events(job: Mapping[str, Any], device: torch.device) -> Generator[Progress | Report, None, None]:
    """Run a job in this process."""
    require_same_files(job)  # The node may have joined after the driver's own check.
    torch.set_num_threads(job["threads"])
    configs, output = [config_from(values, job["sources"]) for values in job["configs"]], Folder.at(job["output"])
    if job["folder"]:
        events = run(
            configs, output / job["folder"], device, job["precision"], [output / name for name in job["lenders"]]
        )
    else:
        events = run_single(configs[0], output, device)
    yield from logged(events, output, job["log"])


class _Relay:
    """Carries events from the first worker to whoever runs the trainer, and the order to stop back."""

    def __init__(self) -> None:
        self._events: list[Any] = []
        self._is_stopped = False

    def post(self, event: Any) -> bool:
        self._events.append(event)
        return self._is_stopped

    def take(self) -> list[Any]:
        events, self._events = self._events, []
        return events

    def stop(self) -> None:
        self._is_stopped = True


def _group_key(job: Mapping[str, Any]) -> str:
    return f"grlora/{ray.get_runtime_context().get_job_id()}/{job['owner']}/{job['folder']}"


def _free_abandoned_group(job: Mapping[str, Any]) -> None:
    """If the process that ran the trainer died, its workers' resources are still reserved."""
    if group := private.take_remembered(_group_key(job)):
        ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID(group)))


def _relayed_worker(config: dict[str, Any]) -> None:
    if group := ray.util.get_current_placement_group():
        private.remember(_group_key(config["job"]), group.id.binary())

    def post(event: Any) -> bool:
        return bool(ray.get(config["relay"].post.remote(event)))

    try:
        with closing(job_events(config["job"], ray.train.torch.get_device())) as events:
            for event in events:
                if distributed.from_first(partial(post, event)):
                    return
    except LASTING_ERRORS as error:
        post(error)
        raise


def _fit(job: Mapping[str, Any], relay: Any, failures: list[BaseException]) -> None:
    gpus = job["gpus"]
    try:
        with tempfile.TemporaryDirectory(prefix="grlora-") as unused_storage:
            private.Trainer(
                _relayed_worker,
                train_loop_config={"job": dict(job), "relay": relay},
                scaling_config=ray.train.ScalingConfig(
                    num_workers=job["workers"],
                    use_gpu=gpus > 0,
                    resources_per_worker={"CPU": job["threads"]} | ({"GPU": gpus} if gpus else {}),
                ),
                # NCCL refuses two workers on one GPU.
                torch_config=PrivateTorchConfig(backend="nccl" if gpus >= 1 else "gloo"),
                run_config=ray.train.RunConfig(storage_path=unused_storage),
            ).fit()
    except Exception as error:
        failures.append(error)


def distributed_events(job: Mapping[str, Any]) -> Generator[Progress | Report, None, None]:
    """`job_events` on Ray Train workers. It resumes after a lost worker, and closing it stops them."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    losses = 0
    while True:
        _free_abandoned_group(job)
        relay: Any = ray.remote(_Relay).options(num_cpus=0, scheduling_strategy=here).remote()
        failures: list[BaseException] = []
        thread = threading.Thread(target=_fit, args=(job, relay, failures), daemon=True)
        thread.start()
        try:
            is_running = True
            while is_running:
                thread.join(0.2)
                is_running = thread.is_alive()
                for event in ray.get(relay.take.remote()):
                    if isinstance(event, BaseException):
                        thread.join()
                        raise event
                    if isinstance(event, Report) and event.is_new:
                        losses = 0
                    yield event
        except GeneratorExit:
            # Train frees its placement group only if `fit` returns.
            ray.get(relay.stop.remote())
            thread.join()
            raise
        if not failures:
            return
        if (losses := losses + 1) == ATTEMPTS:
            raise ChildProcessError(f"Its workers failed {ATTEMPTS} times in one task. Last: {failures[0]}")
