"""What methods, heads, routers and projectors have in common, and how one is found by its name."""

from grlora.parts.part import Part

__all__ = ["Part"]
