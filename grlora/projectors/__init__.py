"""Projectors decide which part of an update may change the weights that all tasks share."""

from grlora.projectors.base import Layers, Projector, Sharing

__all__ = ["Layers", "Projector", "Sharing"]
