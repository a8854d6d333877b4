"""Turn a finished training into a saved model, if its files are whole."""

from typing import Any

from grlora.config import Config
from grlora.loop.head_stage import head_key, stored_evaluations
from grlora.saved.files import write_model
from grlora.store.checkpoints import Checkpoints
from grlora.store.folder import Folder


def is_whole(training: Folder, config: Config, tasks: int) -> bool:
    """Whether every checkpoint is sound and follows the one before, and the head was fitted to the last."""
    parent = None
    for index in range(tasks):
        if (saved := Checkpoints(training).load(index, parent)) is None:
            return False
        parent = saved[1]["sha256"]
    evaluations = stored_evaluations(training / "heads", head_key(config), tasks)
    return len(evaluations) == tasks and evaluations[-1]["checkpoint"] == parent


def export_model(training: Folder, config: Config, result: dict[str, Any], weights: str, target: Folder) -> None:
    if not is_whole(training, config, result["tasks"]):
        raise OSError(f"A checkpoint in {training} is damaged. The same command trains it again")
    records = map(Checkpoints(training).content, range(result["tasks"]))
    head = (training / "heads").read(f"{head_key(config)}.safetensors")
    precision = result["environment"].get("precision")
    write_model(target, config, result["config"], weights, result["task_classes"], records, head, precision)
