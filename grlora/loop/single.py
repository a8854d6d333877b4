"""One run in a folder of its own, which ends with `result.json` and `model/`."""

import uuid
from collections.abc import Generator

import torch

from grlora import distributed
from grlora.checkpoints import FORMAT
from grlora.config import Config
from grlora.loop.fit import Progress
from grlora.loop.head_stage import head_key
from grlora.loop.run import Report, run
from grlora.model import export_model
from grlora.settings import check, head_identity, require_same, training_identity
from grlora.storage import Folder


def claim(config: Config, inputs: dict[str, str], folder: Folder) -> str:
    """Mark the folder as this run's, or check that it already is. Returns the run's id."""
    identity = training_identity(config, inputs) | head_identity(config)
    if not folder.has("run.json"):
        folder.require_empty()
        folder.write_json("run.json", {"format": FORMAT, "id": uuid.uuid4().hex, "settings": identity})
    stored = folder.read_versioned("run.json", FORMAT)
    require_same(stored["settings"], identity, folder)
    return str(stored["id"])


def run_single(config: Config, folder: Folder, device: torch.device) -> Generator[Progress | Report, None, None]:
    inputs = check(config)
    distributed.from_first(lambda: claim(config, inputs, folder))
    for event in run([config], folder, device):
        if isinstance(event, Report) and event.done == event.tasks and distributed.rank() == 0:
            export_model(folder, head_key(config), event.results[0], inputs["weights"], folder / "model")
            folder.write_json("result.json", event.results[0])
        yield event
