"""From what a user asks for, on the command line or in Python, to a run or a study and its output folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from grlora.config import Config
from grlora.config.text import short_hash
from grlora.loop.single import config_for, kept_defaults
from grlora.plan import default_preset
from grlora.store.folder import Folder
from grlora.study.backup import read_description, read_rows, read_sources
from grlora.study.definition import SEARCH_ONLY, Definition, builtin_studies, load_definition
from grlora.study.files import UNRECORDED

PATH_KEYS = ("data.path", "model.weights")
# The files of these built-in studies changed in 0.4. One that began earlier continues from its own definition.
REWRITTEN = ("rank_sweep", "joint_search")


class RunRequest(NamedTuple):
    config: Config
    kept: dict[str, Any]  # The defaults that a stored run began with, where today's differ.
    name: str
    output: str


def _default_output(name: str, preset: str, settings: Mapping[str, Any]) -> str:
    return f"runs/{name}-{preset}" + (f"-{short_hash(repr(sorted(settings.items())))[:6]}" if settings else "")


def request_run(preset: str | None, settings: Mapping[str, Any], output: str | None) -> RunRequest:
    shown_preset = preset or default_preset(settings)
    output = output or _default_output(
        config_for(preset, settings, {}).method.rpartition(":")[2], shown_preset, settings
    )
    kept = kept_defaults(Folder.at(output))
    config = config_for(preset, settings, kept)
    return RunRequest(config, kept, f"{config.method} on {shown_preset}", output)


def _stored_content(folder: Folder, description: dict[str, Any]) -> dict[str, Any]:
    """A stored study as a study file would hold it."""
    content = description["definition"]
    # The user's paths started from a folder that we may not be in now. The rows have them in full.
    for row in read_rows(folder)[0][:1]:
        for key in content["set"].keys() & row.settings.keys() & {*PATH_KEYS}:
            if row.settings[key] and Path(row.settings[key]).exists():
                content["set"][key] = row.settings[key]
    is_tuned = content["search"] != "grid" or content.get("retune")
    return {key: value for key, value in content.items() if is_tuned or key not in SEARCH_ONLY}


def request_study(
    study: str | Mapping[str, Any],
    options: Mapping[str, Any],
    settings: Mapping[str, Any],
    space: Mapping[str, Any],
    output: str | None,
) -> tuple[Definition, str]:
    """`study` is a built-in study's name, a study file, the content of one, or the folder of a stored study."""
    sources = None
    is_location = isinstance(study, str) and study not in builtin_studies() and not Path(study).is_file()
    if is_location and (description := read_description(folder := Folder.at(str(study)))):
        study, output = _stored_content(folder, description), output or str(study)
        sources = read_sources(folder)
    if output is None:
        fresh = load_definition(study, options, settings, space)
        output = _default_output(fresh.name, fresh.preset, settings)
    stored = read_description(Folder.at(output))
    preset = stored["definition"]["preset"] if stored else None
    if stored and study in REWRITTEN and stored.get("began_with", UNRECORDED) == UNRECORDED:
        study = _stored_content(Folder.at(output), stored) if stored["definition"]["name"] == study else study
    return load_definition(study, options, settings, space, preset, sources), output
