"""One run in a folder of its own, which ends with `result.json` and `model/`."""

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


def claim(config: Config, folder: Folder) -> dict[str, str]:
    """Check the run, and mark the folder as its own. Returns the digests of its data and weights."""
    inputs = check(config)
    identity = training_identity(config, inputs) | head_identity(config)
    if folder.has("run.json"):
        require_same(folder.read_versioned("run.json", FORMAT)["settings"], identity, folder)
    else:
        folder.require_empty()
        folder.write_json("run.json", {"format": FORMAT, "settings": identity})
    return inputs


def run_single(
    config: Config, folder: Folder, device: torch.device
) -> Generator[Progress | Report, None, None]:
    inputs = distributed.from_first(lambda: claim(config, folder))
    for event in run([config], folder, device):
        if isinstance(event, Report) and event.done == event.tasks and distributed.rank() == 0:
            export_model(folder, head_key(config), event.results[0], inputs["weights"], folder / "model")
            folder.write_json("result.json", event.results[0])
        yield event
