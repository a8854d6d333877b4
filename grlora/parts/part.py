"""The base of everything that a setting can name: a method, a head, a router or a projector."""

from functools import reduce
from operator import or_
from typing import Any, ClassVar

from grlora.config import Section, When


class Part:
    """A part declares its settings beside its code. A run has those of its parts, and refuses any other.

    Each `Section` that is a class attribute of the part, or of a class that it inherits from, is one of its own.

    Attributes:
        reads: Keys of other parts' built-in settings that this one reads too.
        ignores: Keys that it would inherit, but does not read.
        only_when: Conditions of its own for inherited keys.
        defaults: Values that it prefers for any setting. Presets and users override them.
    """

    reads: ClassVar[set[str]] = set()
    ignores: ClassVar[set[str]] = set()
    only_when: ClassVar[dict[str, When]] = {}
    defaults: ClassVar[dict[str, Any]] = {}

    def __init_subclass__(cls, **options: Any) -> None:
        """A subclass adds to these attributes, and keeps what it inherits."""
        super().__init_subclass__(**options)
        for name in ("reads", "ignores", "only_when", "defaults"):
            setattr(cls, name, reduce(or_, (vars(each)[name] for each in reversed(cls.__mro__) if name in vars(each))))

    @classmethod
    def sections(cls) -> list[type[Section]]:
        """Its own sections, the most derived class's first."""
        members = (member for each in cls.__mro__ for member in vars(each).values())
        return list(dict.fromkeys(each for each in members if isinstance(each, type) and issubclass(each, Section)))
