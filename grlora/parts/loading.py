"""Load a part's class from `module:Class`, or from the text of a user's `file.py:Class`."""

import hashlib
import inspect
import linecache
import pkgutil
import sys
import types
from functools import cache
from pathlib import Path, PurePath

from grlora.config.text import short_hash
from grlora.errors import InputError, explain

MAX_BYTES = 2**20

_first_seen: dict[str, str] = {}  # The digest of each user's module when this process first used it.


def file_of(reference: str) -> str | None:
    """The file in a reference such as `ideas/mine.py:Mine`, or None if it names no file."""
    origin = reference.rpartition(":")[0]
    return origin if origin.endswith(".py") else None


def without_folder(reference: str) -> str:
    """Settings hold a user's file by its name alone, so that a run is the same wherever the file lies."""
    return PurePath(reference).name if file_of(reference) else reference


def read_source(file: str) -> str:
    try:
        with Path(file).expanduser().open("rb") as stream:
            content = stream.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise ValueError("it is larger than 1 MiB, the limit for a plug-in")
        return content.decode()
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"Cannot read {file}: {getattr(error, 'strerror', error)}.") from None


def source_digest(source: str) -> str:
    return short_hash(source.encode().hex())


@cache
def _module(name: str, source: str) -> types.ModuleType:
    """Cached by its text, so an edited file is a new module, and what runs is exactly what was hashed."""
    digest = hashlib.sha256(source.encode()).hexdigest()[:8]
    module, location = types.ModuleType(f"grlora_plugin_{digest}"), f"<plug-in {digest}>/{name}"
    linecache.cache[location] = len(source), None, source.splitlines(True), location  # For tracebacks.
    sys.modules[module.__name__] = module
    exec(compile(source.removeprefix("\ufeff"), location, "exec"), vars(module))
    return module


def load_class(reference: str, source: str | None) -> object:
    """What `reference` names. `source` is the text of its file, if it names one."""
    origin, _, name = reference.rpartition(":")
    try:
        return pkgutil.resolve_name(reference) if source is None else getattr(_module(origin, source), name, None)
    except InputError:
        raise
    except Exception as error:  # It is the user's code, so anything can be wrong with it.
        raise InputError(f"Cannot load {reference}: {explain(error)}") from error


def module_digest(part: type) -> str:
    """Of the file that a user's `module:Class` is defined in."""
    digest = source_digest(read_source(inspect.getfile(part)))
    if _first_seen.setdefault(part.__module__, digest) != digest:
        raise InputError(f"{part.__module__} was edited after this process imported it. Start Python again.")
    return digest
