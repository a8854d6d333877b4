"""A saved model's folder: writing it, checking it, and reading it back. Users may keep files of their own there."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from grlora.config import Config
from grlora.errors import InputError
from grlora.methods.base import BUFFER
from grlora.plan.stored import stored_config
from grlora.store.checkpoints import pack, task_name, unpack
from grlora.store.folder import PARTIAL, Folder

FORMAT = 2  # Format 1 has no `sha256`, and no statistics for batch norm.
DESCRIPTION, HEAD = "model.json", "head.safetensors"


def task_file(index: int) -> str:
    return f"{task_name(index)}.safetensors"


def model_config(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key != "data.path"}


def model_folder(path: str | Path) -> Folder:
    """A model's own folder, given that or its run's or study's."""
    folder = Folder.at(path)
    return folder / "model" if folder.has(f"model/{DESCRIPTION}") else folder


def read_description(folder: Folder) -> dict[str, Any]:
    description = folder.read_versioned(DESCRIPTION, FORMAT)
    if not description.keys() >= {"config", "weights", "tasks"}:
        raise InputError(f"{folder}/{DESCRIPTION} is damaged. Run the command that trained it again.")
    return description


def model_files(description: Mapping[str, Any]) -> list[str]:
    """Its tensors, and the user's plug-in files."""
    code = [name for name in description.get("sha256", ()) if re.fullmatch(r"[^/]+\.py", name)]
    return [*map(task_file, range(len(description["tasks"]))), HEAD, *code]


def read_file(folder: Folder, name: str, description: Mapping[str, Any]) -> Any:
    """The tensors in one of a model's files, or the text of a plug-in."""
    try:
        content = folder.read(name)
        if "sha256" in description and description["sha256"].get(name) != hashlib.sha256(content).hexdigest():
            raise OSError("its checksum is not the one in model.json")
        return content.decode() if name.endswith(".py") else unpack(content)
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"{folder}/{name} is missing or damaged ({error}). Run the command that trained it again."
        ) from None


def stored_model_config(folder: Folder, trust_code: bool, projector: str | None) -> Config:
    """The config of the model in `folder`. The arguments are those of `stored_config`."""
    description = read_description(folder)
    return stored_config(
        description["config"], lambda name: read_file(folder, name, description), folder, trust_code, projector
    )


def sound_description(folder: Folder) -> dict[str, Any] | None:
    """The description of the model in `folder`, if there is one and all its files are whole."""
    try:
        description = read_description(folder)
        for name in model_files(description):
            read_file(folder, name, description)
    except InputError:
        return None
    return description


def holds_model_of(folder: Folder, result: Mapping[str, Any]) -> bool:
    """Whether `folder` has a whole model with the settings of this result."""
    stored = sound_description(folder)
    return stored is not None and stored["config"] == model_config(result["config"])


def write_model(
    target: Folder,
    config: Config,
    settings: Mapping[str, Any],
    weights: str,
    tasks: list[list[str]],
    records: Iterable[bytes],
    head: bytes,
    precision: str | None,
) -> None:
    """Write a model from each task's checkpoint. An earlier one stays until this one is whole and has been checked."""
    method, staging = config.parts["method"], target / f".next{PARTIAL}"
    digests = {}

    def stage(name: str, content: bytes) -> None:
        staging.write(name, content)
        digests[name] = hashlib.sha256(content).hexdigest()

    try:
        for index, content in enumerate(records):
            dropped = (BUFFER, *method.unneeded(config), *(method.replaced if index < len(tasks) - 1 else ()))
            stage(task_file(index), pack({k: v for k, v in unpack(content).items() if not k.startswith(dropped)}))
        stage(HEAD, head)
        for name, source in config.sources.items():
            stage(name, source.encode())
        description = {"format": FORMAT, "config": model_config(settings), "weights": weights, "tasks": tasks}
        description |= {"precision": precision} if precision else {}
        staging.write_json(DESCRIPTION, description | {"sha256": digests})
        if (written := sound_description(staging)) is None:
            raise OSError(f"The model that was written to {staging} does not read back")
        if written != sound_description(target):
            staging.move_to(target, [*digests, DESCRIPTION])
            for name in target.names():
                if re.fullmatch(r"task-\d{3,}\.safetensors", name) and name not in digests:
                    target.remove(name)
    finally:
        staging.delete()
