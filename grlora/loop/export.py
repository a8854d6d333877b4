"""Turn a finished training into a saved model, if its files are whole."""

from typing import Any

from grlora.loop.head_stage import head_key, stored_evaluations
from grlora.saved.files import write_model
from grlora.store.checkpoints import Checkpoints
from grlora.store.folder import Folder


def is_whole(training: Folder, result: dict[str, Any]) -> bool:
    """Whether every checkpoint is sound and follows the one before, and the head was fitted to the last."""
    parent, tasks = None, result["tasks"]
    for index in range(tasks):
        if (saved := Checkpoints(training).load(index, parent)) is None:
            return False
        parent = saved[1]["sha256"]
    evaluations = stored_evaluations(training / "heads", head_key(result["config"]), tasks)
    return len(evaluations) == tasks and evaluations[-1]["checkpoint"] == parent


def export_model(training: Folder, result: dict[str, Any], weights: str, target: Folder) -> None:
    if not is_whole(training, result):
        raise OSError(f"A checkpoint in {training} is damaged. The same command trains it again")
    records = map(Checkpoints(training).content, range(result["tasks"]))
    head = (training / "heads").read(f"{head_key(result['config'])}.safetensors")
    write_model(target, result["config"], weights, result["task_classes"], records, head)
