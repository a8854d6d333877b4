"""One run in a folder of its own, which ends with `result.json` and `model/`."""

import uuid
from collections.abc import Generator, Mapping
from typing import Any

import torch

from grlora.config import Config
from grlora.config.former import former_defaults, quick_defaults
from grlora.loop.export import export_model
from grlora.loop.fit import Progress
from grlora.loop.head_stage import head_key
from grlora.loop.run import Report, run
from grlora.plan import (
    Catalogue,
    check,
    default_preset,
    head_identity,
    require_same,
    require_same_code,
    single_config,
    training_identity,
)
from grlora.plan.stored import without_folders
from grlora.runtime import distributed
from grlora.runtime.versions import VERSION
from grlora.store.folder import Folder

FORMAT = 3  # The earlier ones have other defaults.


def kept_defaults(folder: Folder) -> dict[str, Any]:
    """The defaults that the run in `folder` began with, where today's differ."""
    stored = folder.read_versioned("run.json", FORMAT) if folder.has("run.json") else None
    if not stored or stored["format"] == FORMAT:
        return {}
    return (former_defaults if stored["format"] == 1 else quick_defaults)(stored["settings"])


def config_for(
    preset: str | None, values: Mapping[str, Any], kept: Mapping[str, Any], catalogue: Catalogue | None = None
) -> Config:
    """The run that `values` ask for. Format 1 took the preset `quick` for any data."""
    return single_config(preset or ("quick" if kept else default_preset(values)), values, kept, catalogue)


def claim(config: Config, inputs: dict[str, str], folder: Folder) -> str:
    """Mark the folder as this run's, or check that it already is. Returns the run's id."""
    facts = config.effective(), config.head_keys, inputs
    identity = training_identity(*facts) | head_identity(*facts)
    if not folder.has("run.json"):
        folder.require_empty()
        made_by = {"version": VERSION, "code": inputs["code"]}
        folder.write_json("run.json", {"format": FORMAT, "id": uuid.uuid4().hex, "settings": identity} | made_by)
    stored = folder.read_versioned("run.json", FORMAT)
    if stored["format"] == 1:  # It has a projector's whole path, and no digest of one that is named by its module.
        unknown = {key: value for key, value in identity.items() if key == "content of the projector"}
        stored["settings"] = unknown | without_folders(stored["settings"])
    require_same(stored["settings"], identity, folder)
    require_same_code(stored.get("version"), stored.get("code"), folder)
    return str(stored["id"])


def run_single(config: Config, folder: Folder, device: torch.device) -> Generator[Progress | Report, None, None]:
    inputs = check(config)
    distributed.from_first(lambda: claim(config, inputs, folder))
    for event in run([config], folder, device):
        if isinstance(event, Report) and event.done == event.tasks and distributed.rank() == 0:
            export_model(folder, config, event.results[0], inputs["weights"], folder / "model")
            if (folder / "heads").has(predictions := f"{head_key(config)}.parquet"):  # Releases up to 0.3 kept none.
                folder.write("predictions.parquet", (folder / "heads").read(predictions))
            folder.write_json("result.json", event.results[0])
        yield event
