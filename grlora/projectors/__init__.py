"""Projectors decide which part of an update may change the weights that all tasks share."""

import pkgutil
import runpy
from functools import cache

from grlora.errors import InputError, unknown
from grlora.projectors.base import Layers, Projector, Sharing
from grlora.projectors.drs import Drs
from grlora.projectors.gpm import Gpm, Irgp

__all__ = ["PROJECTORS", "Layers", "Projector", "Sharing", "projector_class"]

PROJECTORS: dict[str, type[Projector]] = {"drs": Drs, "gpm": Gpm, "irgp": Irgp}


@cache
def projector_class(kind: str) -> type[Projector]:
    """A built-in projector, or a user's, named as `file.py:Class` or `module:Class`."""
    if kind in PROJECTORS:
        return PROJECTORS[kind]
    origin, _, name = kind.rpartition(":")
    if not origin:
        raise unknown("projector.kind", kind, [*PROJECTORS, "file.py:Class"])
    try:
        found = runpy.run_path(origin).get(name) if origin.endswith(".py") else pkgutil.resolve_name(kind)
    except (OSError, ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise InputError(f"Cannot load projector.kind={kind}: {error}") from None
    if not (isinstance(found, type) and issubclass(found, Projector)):
        raise InputError(f"projector.kind={kind} must name a subclass of grlora.projectors.Projector.")
    return found
