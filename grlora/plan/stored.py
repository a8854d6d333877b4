"""Rebuild a config from stored settings, which must not be able to run code unless the user trusts them."""

from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any

from grlora.config import Config
from grlora.errors import InputError, listed
from grlora.parts.loading import file_of, without_folder
from grlora.plan.builtin import SLOTS
from grlora.plan.catalogue import Catalogue


def without_folders(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: without_folder(value) if key in SLOTS and value else value for key, value in settings.items()}


def own_parts(settings: Mapping[str, Any]) -> dict[str, str]:
    """The references to a user's own code among the settings, by their keys."""
    return {key: str(settings[key]) for key in SLOTS if key in settings and ":" in str(settings[key])}


def stored_config(
    settings: Mapping[str, Any],
    read: Callable[[str], str],
    place: object,
    trust_code: bool,
    projector: str | None = None,
) -> Config:
    """The config of a stored model or row.

    Args:
        read: Returns the text of a plug-in file that was stored with it, given the file's name.
        place: Where it is stored, for messages.
        trust_code: Whether to run the code that it names.
        projector: Stands in for a projector of the user's own. With a built-in one, the config can only predict.
    """
    values, own = without_folders(settings), own_parts(without_folders(settings))
    is_replaced = bool(projector and own.pop("projector.kind", None))
    if own and not trust_code:
        raise InputError(
            f"{place} runs code of its own: {listed(list(own.values()))}. Read it, and if you trust it, "
            "add --trust-code, or trust_code=True in Python."
        )
    files = filter(None, map(file_of, own.values()))
    catalogue = Catalogue({PurePath(file).name: read(file) for file in files})
    if is_replaced:
        values["projector.kind"] = projector
        catalogue.parts(values)
        values = {key: value for key, value in values.items() if key in catalogue.settings}
    return catalogue.config(values)
