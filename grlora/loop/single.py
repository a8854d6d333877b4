"""One run in a folder of its own, which ends with `result.json` and `model/`."""

import uuid
from collections.abc import Generator, Mapping
from typing import Any

import torch

from grlora import distributed
from grlora.config import Config
from grlora.config.former import former_defaults
from grlora.loop.export import export_model
from grlora.loop.fit import Progress
from grlora.loop.run import Report, run
from grlora.settings import (
    check,
    default_preset,
    effective,
    head_identity,
    require_same,
    single_config,
    training_identity,
)
from grlora.store.folder import Folder

FORMAT = 2  # Format 1 has other defaults.


def kept_defaults(folder: Folder) -> dict[str, Any]:
    """The defaults that the run in `folder` began with, where today's differ."""
    stored = folder.read_versioned("run.json", FORMAT) if folder.has("run.json") else None
    return former_defaults(stored["settings"]) if stored and stored["format"] == 1 else {}


def config_for(preset: str | None, values: Mapping[str, Any], kept: Mapping[str, Any]) -> Config:
    """The run that `values` ask for. Format 1 took the preset `quick` for any data."""
    return single_config(preset or ("quick" if kept else default_preset(values)), values, kept)


def claim(config: Config, inputs: dict[str, str], folder: Folder) -> str:
    """Mark the folder as this run's, or check that it already is. Returns the run's id."""
    identity = training_identity(config, inputs) | head_identity(effective(config))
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
            export_model(folder, event.results[0], inputs["weights"], folder / "model")
            folder.write_json("result.json", event.results[0])
        yield event
