"""One run's checked settings, with the parts that it uses."""

from collections.abc import Mapping
from typing import Any, Protocol, cast

from grlora.config.core import Augment, Data, Eval, Model, Train
from grlora.config.section import Declared, S, Section


class Assembler(Protocol):
    def config(self, values: Mapping[str, Any]) -> "Config": ...


class Config:
    """`config.train.lr` is the setting `train.lr`. It cannot be changed; `replace` makes another.

    Attributes:
        parts: The class of each part, by the key that names it, such as `head.kind`.
        offered: The settings of those parts and of the core, with their conditions.
        reads: Those of them that can change this run. The others have no effect on it.
        sources: The text of each user's file among the parts, by its name.
    """

    data: Data
    model: Model
    augment: Augment
    eval: Eval
    train: Train

    def __init__(
        self,
        sections: Mapping[str, Section],
        offered: Mapping[str, Declared],
        parts: Mapping[str, Any],
        sources: Mapping[str, str],
        assembler: Assembler,
    ) -> None:
        self._values = {
            each.key(name): value for each in sections.values() for name, value in each.model_dump(mode="json").items()
        }
        vars(self).update({prefix: section for prefix, section in sections.items() if prefix})
        self.method: str = self._values["method"]
        self.seed: int = self._values["seed"]
        self.offered, self.parts, self.sources, self._assembler = offered, parts, sources, assembler
        self.reads = frozenset(key for key, each in offered.items() if not each.when or each.when.holds(self._values))

    def of(self, section: type[S]) -> S:
        """The values of a part's section, with their types."""
        return cast(S, vars(self)[section.prefix])

    def flat(self) -> dict[str, Any]:
        return dict(self._values)

    def effective(self) -> dict[str, Any]:
        """The settings that the run reads, by their dotted keys."""
        return {key: value for key, value in self._values.items() if key in self.reads}

    @property
    def head_keys(self) -> list[str]:
        """The settings that it reads and that never change training. Runs that differ only in them share one."""
        return sorted(key for key in self.reads if self.offered[key].stage == "head")

    def replace(self, changes: Mapping[str, Any]) -> "Config":
        return self._assembler.config({**self._values, **changes})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and (self._values, self.sources) == (other._values, other.sources)

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"Config({self.effective()})"

    def __reduce__(self) -> tuple[Any, ...]:
        return self._assembler.config, (self._values,)
