"""Tune some settings again at every point of a grid, and run each point's best on fresh seeds.

Every point tries the same lattice of values, so all have the same budget, and together they make a surface.
"""

import itertools
import math
from contextlib import suppress
from typing import Any

from grlora.errors import InputError
from grlora.study.definition import RETUNE_STEPS, Range
from grlora.study.rows import Row, RowMaker, grouped
from grlora.study.selection import score

MOST_WIDENINGS = 3  # Of each range, on each side.


class Retuning:
    """It keeps no state: how far each range has been widened is read from the rows."""

    def __init__(self, maker: RowMaker) -> None:
        self.maker, self.definition, self.axes = maker, maker.definition, maker.definition.retune
        self.ranges = {key: axis for key, axis in self.axes.items() if isinstance(axis, Range)}
        self.steps = RETUNE_STEPS
        if self.definition.trials and self.ranges:
            listed = math.prod(len(axis) for axis in self.axes.values() if isinstance(axis, list))
            if self.definition.trials < (least := listed * 2 ** len(self.ranges)):
                raise InputError(f"retune needs two values of each range, and so at least {least} trials.")
            self.steps = math.floor((self.definition.trials / listed) ** (1 / len(self.ranges)) + 1e-9)

    def _stated(self, key: str) -> list[Any]:
        if isinstance(axis := self.axes[key], list):
            return axis
        return sorted({axis.at(step / (self.steps - 1)) for step in range(self.steps)})

    def lattice(self, rows: list[Row]) -> dict[str, list[Any]]:
        """Each key's values: those that the study states, and any others of a range that it has tried."""
        lattice = {key: self._stated(key) for key in self.axes}
        for key in self.ranges:
            tried = (row.values[key] for row in rows if row.stage == "search" and key in row.values)
            lattice[key] = sorted({*lattice[key], *tried})
        return lattice

    def rows(self, lattice: dict[str, list[Any]]) -> list[Row]:
        return [
            self.maker.row(variant, point | dict(zip(lattice, values, strict=True)), seed, "search")
            for seed in self.definition.seeds
            for variant, point in self.maker.points()
            for values in itertools.product(*lattice.values())
        ]

    def examples(self) -> list[Row]:
        """The stated lattice's rows, and one of each point as it will be reported, to meet a fault before training."""
        rows, seed = self.rows(self.lattice([])), self.definition.fresh_seeds[0]
        rows += [self.maker.row(*point, seed, "confirmation") for point in self.maker.points()]
        self.maker.require_read(rows)
        return rows

    def _bests(self, rows: list[Row]) -> list[Row]:
        """A row of each point's best setting by validation. Of equals, the one nearest the middle of the lattice."""
        lattice = self.lattice(rows)

        def merit(seeds: list[Row]) -> tuple[float, ...]:
            places = (values.index(seeds[0].values[key]) - (len(values) - 1) / 2 for key, values in lattice.items())
            return len(seeds), score(seeds), -sum(map(abs, places))

        bests = []
        for point in grouped((row for row in rows if row.stage == "search" and row.status == "finished"), "point"):
            by_values: dict[str, list[Row]] = {}
            for row in point:
                by_values.setdefault(repr([row.values[key] for key in lattice]), []).append(row)
            bests.append(max(by_values.values(), key=merit)[0])
        return bests

    def _beyond(self, axis: Range, values: list[Any], side: int) -> Any:
        """The next value past the first (`side` 0) or the last (1) of `values`, unless it has been widened enough."""
        shares = (side + (2 * side - 1) * count / (self.steps - 1) for count in range(1, MOST_WIDENINGS + 1))
        further = (axis.at(share) for share in shares)
        return next((each for each in further if not values[0] <= each <= values[-1]), None)

    def widened(self, rows: list[Row]) -> list[Row]:
        """New rows for all the points, a step past each edge on which some point's best value lies."""
        lattice, bests = self.lattice(rows), self._bests(rows)
        for (key, axis), side in itertools.product(self.ranges.items(), (0, 1)):
            chosen, values = [row.values[key] for row in bests if key not in row.unread], lattice[key]
            if values[-side] in chosen and (value := self._beyond(axis, values, side)) is not None:
                with suppress(InputError):  # The value may be one that these runs cannot take.
                    return self.rows(lattice | {key: [self.definition.catalogue.checked(key, value)]})
        return []

    def confirmations(self, rows: list[Row]) -> list[Row]:
        """Each point's best setting, and the point with nothing retuned, on fresh seeds."""
        roles = [
            (
                "best",
                row.variant,
                {key: value for key, value in row.values.items() if key not in {*self.axes} & {*row.unread}},
            )
            for row in self._bests(rows)
        ]
        roles += [("default", *each) for each in self.maker.points() if self.definition.confirm.defaults]
        return [
            self.maker.row(variant, values, seed, "confirmation", role=role)
            for seed in self.definition.fresh_seeds
            for role, variant, values in roles
        ]

    def confirmation_count(self) -> int:
        return len(self.maker.points()) * (1 + self.definition.confirm.defaults) * len(self.definition.fresh_seeds)
