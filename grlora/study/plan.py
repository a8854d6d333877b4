"""Which rows a study has, and which it gains next."""

from dataclasses import replace

from grlora.errors import InputError
from grlora.store.folder import Folder
from grlora.study.definition import WORKERS, Definition
from grlora.study.optuna_parts import Pruning
from grlora.study.record import Record, kept_defaults, kept_preset
from grlora.study.retention import requeue_winner
from grlora.study.retuning import Retuning
from grlora.study.rows import Row, RowMaker, grouped
from grlora.study.search import Search, contains
from grlora.study.selection import should_prune


class Plan:
    """Making one checks the whole study against its folder, and writes nothing."""

    def __init__(self, definition: Definition, folder: Folder) -> None:
        self.definition, self.maker = (
            definition,
            RowMaker(definition, kept_preset(folder, definition.preset), kept_defaults(folder)),
        )
        self.searches = [Search(self.maker, variant) for variant in definition.spaces if definition.is_adaptive]
        self.retuning = Retuning(self.maker) if definition.retune else None
        # A search's rows are not known yet, so it is checked and sized at the ends of its ranges.
        if self.retuning:
            self.examples = self.retuning.examples()
        else:
            self.examples = self.maker.boundary_rows() if self.searches else self.maker.grid()
        name = definition.prune
        self._pruning = Pruning(name, definition.prune_options) if isinstance(name, str) else None
        self._is_confirming = not definition.is_tuned
        self._requeued: set[int] = set()
        self.reload(folder)

    def reload(self, folder: Folder) -> None:
        self.record = Record(folder, self.maker)
        if self.retuning:
            self.record.extend(self.retuning.rows(self.retuning.lattice(self.rows)))
        else:
            self.record.extend(self._searched_again() if self.searches else [replace(row) for row in self.examples])

    @property
    def rows(self) -> list[Row]:
        return self.record.rows

    def most_workers(self, default: int) -> int:
        return max(row.values.get(WORKERS, default) for row in self.examples)

    def _searched_again(self) -> list[Row]:
        """The stored trials under today's definition, which may have more seeds."""
        rows = []
        stored = [row for row in self.rows if row.stage == "search"]
        for first, *_ in grouped(stored, "variant", "trial", "setting"):
            space = self.definition.spaces.get(first.variant, {})
            for key, value in first.values.items():
                if not contains(space.get(key), value):
                    raise InputError(
                        f"{self.record.folder} has tried {key}={value}, which is outside this space. "
                        "Widen the space, or choose a new --output."
                    )
            rows += [
                self.maker.row(first.variant, first.values, seed, "search", trial=first.trial)
                for seed in self.definition.seeds
            ]
        return rows

    def _open_searches(self) -> list[tuple[int, Search]]:
        """Those with budget left, each with its number of trials so far."""
        definition = self.definition
        if definition.hours and self.record.seconds > 3600 * definition.hours:
            return []
        counted = [(len({row.trial for row in search.own(self.rows)}), search) for search in self.searches]
        return [
            (count, search)
            for count, search in counted
            if not search.is_exhausted and count < (definition.trials or count + 1)
        ]

    def grow(self) -> bool:
        """Add work, and return whether there was any to add.

        That is the next trial's rows, or those of a wider range; then the confirmation runs; and last the winner
        again, if its model needs that.
        """
        while searches := self._open_searches():
            if rows := min(searches, key=lambda each: each[0])[1].next_trial(self.rows):
                self.record.adopt(rows, [])
                self.record.save(rows)
                return True
        if any(row.status in ("pending", "running") for row in self._due()):
            return False
        if self._is_confirming:
            return requeue_winner(self.record, self._requeued)
        if self.retuning and (rows := self.retuning.widened(self.rows)):
            self.record.adopt(rows, [])
            self.record.save(rows)
            return True
        self._is_confirming = True
        choosers: list[Search] | list[Retuning] = [self.retuning] if self.retuning else self.searches
        wanted = [row for chooser in choosers for row in chooser.confirmations(self.rows)]
        for row in self.record.adopt(wanted, [row for row in self.rows if row.stage == "confirmation"]):
            row.role = "superseded"  # The search has since been extended, and found better.
            row.status = "finished" if row.status == "finished" else "pending"
        self.record.save(row for row in self.rows if row.stage == "confirmation")
        return True

    def should_prune(self, training: list[Row], task: int, tasks: int) -> bool:
        if self._pruning:
            return self._pruning.should_prune(training, self.rows, task)
        return bool(self.definition.prune) and should_prune(training, self.rows, task, tasks)

    def _due(self) -> list[Row]:
        """Stored confirmations wait until the search has ended again."""
        return [row for row in self.rows if row.stage != "confirmation" or self._is_confirming]

    def pending(self) -> list[list[Row]]:
        """The rows of each training that has work left."""
        return grouped((row for row in self._due() if row.status == "pending"), "training")

    def trainings_to_come(self) -> float:
        """How many are not rows yet. An estimate, when the budget is in hours."""
        if self._is_confirming:
            return 0
        if self.retuning:
            return self.retuning.confirmation_count()
        definition, trials = self.definition, 0.0
        for count, _ in self._open_searches():
            by_time = (
                count * 3600 * definition.hours / max(self.record.seconds, 1) if definition.hours else float("inf")
            )
            trials += max(1, min(definition.trials or by_time, by_time) - count)
        confirmations = (
            len(self.searches) * (definition.confirm.top + definition.confirm.defaults) * len(definition.fresh_seeds)
        )
        return trials * len(definition.seeds) + confirmations
