"""Hand out a study's trainings one by one, and record what comes back."""

import time
from collections import Counter
from dataclasses import dataclass
from typing import Any, Protocol

from grlora.cluster.allocation import Allocation
from grlora.errors import ATTEMPTS
from grlora.runtime.versions import CODE_DIGEST
from grlora.study.definition import WORKERS
from grlora.study.entries import row_entry, study_entry
from grlora.study.files import LOGS, PROGRESS
from grlora.study.plan import Plan
from grlora.study.retention import discard_unneeded
from grlora.study.rows import Row, grouped
from grlora.tracking import PARENT, Tracker

TABLE_SECONDS = 10
PROGRESS_SECONDS = 5
MOST_LENDERS = 3  # One is enough, unless its checkpoints have just been deleted.


class Listener(Protocol):
    def say(self, line: str) -> None: ...

    def progress(self, done: float, total: float, running: dict[str, float]) -> None:
        """In trainings; `running` gives the share done of each that is under way."""


@dataclass
class _Running:
    rows: list[Row]
    is_borrowing: bool
    share: float = 0.0

    @property
    def is_learning_first_task(self) -> bool:
        return not (self.is_borrowing or self.rows[0].result)

    @property
    def heads(self) -> list[list[Row]]:
        return grouped(self.rows, "run")

    def label(self, row: Row | None = None) -> str:
        others = f" (+{len(self.rows) - 1} on the same training)" if len(self.rows) > 1 else ""
        return (row or self.rows[0]).label + others

    def outcome(self) -> str:
        best = max(self.rows, key=lambda row: row.val_last or 0)
        if best.error or not best.result:
            return f"{self.label()}: {best.error}"
        accuracy = f"validation {best.val_last:.2f} after " if best.val_last is not None else ""
        seconds = best.result["seconds"]["total"]
        return f"{self.label(best)}: {accuracy}{best.result['tasks_done']} tasks, {seconds:.0f} s"


class Schedule:
    def __init__(
        self,
        plan: Plan,
        output: str,
        workers: int,
        allocation: Allocation,
        tracker: Tracker,
        listener: Listener,
        precision: str | None = None,
    ) -> None:
        """`precision` is what `train.precision=auto` stands for in this study."""
        self.precision = precision
        self.plan, self.record, self.definition = plan, plan.record, plan.definition
        self.output, self.workers, self.allocation = output, workers, allocation
        self.tracker, self.listener = tracker, listener
        self.running: dict[str, _Running] = {}
        self._ended, self._left = 0, 0.0
        self._losses: Counter[tuple[str, int]] = Counter()
        self._began = self._clock = self._tables_due = self._progress_due = time.monotonic()

    def start_next(self, trial: str) -> dict[str, Any] | None:
        """The next job, as plain data, if one can start now."""
        busy = {each.rows[0].training for each in self.running.values()}
        while not (pending := self.plan.pending()):
            if not self.plan.grow():
                return None
        # A training waits for its first task if another is learning that now.
        learning = {each.rows[0].first_task for each in self.running.values() if each.is_learning_first_task}
        free = (rows for rows in pending if rows[0].training not in busy and rows[0].first_task not in learning)
        if (rows := next(free, None)) is None:
            return None
        running = self.running[trial] = _Running(rows, bool(self._lenders(rows[0])))
        for row in running.rows:
            row.log = f"{row.training}.log"
        self._set_status(running.rows, "running")
        self._left = len(pending) - 1 + self.plan.trainings_to_come()
        self._show()
        return self.job(running.rows)

    def _lenders(self, row: Row) -> list[str]:
        """Other trainings that have finished this row's first task. A timed study borrows nothing."""
        alike = (
            other.training
            for other in ([] if self.definition.timed else reversed(self.record.rows))
            if other.result and other.status != "pruned" and other.first_task == row.first_task
        )
        return [name for name in dict.fromkeys(alike) if name != row.training][:MOST_LENDERS]

    def job(self, rows: list[Row]) -> dict[str, Any]:
        """Without `output`, whose credentials must stay out of Tune's files."""
        return {
            "configs": [same[0].settings for same in grouped(rows, "run")],
            "sources": self.definition.catalogue.sources,
            "folder": f"trials/{rows[0].training}",
            "lenders": [f"trials/{name}" for name in self._lenders(rows[0])],
            "precision": self.precision if rows[0].settings.get("train.precision") == "auto" else None,
            "log": f"{LOGS}/{rows[0].training}",
            "owner": self.record.owner,
            "inputs": rows[0].inputs | {"code": CODE_DIGEST},
            "workers": rows[0].values.get(WORKERS, self.workers),
            "threads": self.allocation.threads,
            "gpus": self.allocation.gpus,
        }

    def report(self, trial: str, share: float, results: list[dict[str, Any]] | None) -> None:
        running = self.running[trial]
        running.share = share
        if results is not None:
            for same, result in zip(running.heads, results, strict=True):
                for row in same:
                    row.result = result
            done, tasks = results[0]["tasks_done"], results[0]["tasks"]
            if done == tasks:
                self.end(trial, "finished")
            elif self.plan.should_prune(running.rows, done, tasks):
                self.end(trial, "pruned")
            else:
                self._track(running.rows)
        self._show()

    def lose(self, trial: str) -> None:
        """Its process has died. It goes back in the queue, unless that keeps happening in one task."""
        if (running := self.running.get(trial)) is None:
            return
        first = running.rows[0]
        place = first.training, max(row.result["tasks_done"] if row.result else 0 for row in running.rows)
        self._losses[place] += 1
        if self._losses[place] == ATTEMPTS:
            self.end(trial, "failed", f"Its process died {ATTEMPTS} times in one task, perhaps for lack of memory.")
            return
        del self.running[trial]
        self._left += 1
        self._set_status(running.rows, "pending")
        self.listener.say(f"{running.label()} lost its process, and will continue from its last task.")

    def end(self, trial: str, status: str, error: str | None = None) -> None:
        if (running := self.running.pop(trial, None)) is None:
            return
        self._ended += 1
        self._set_status(running.rows, status, error)
        total = self._ended + len(self.running) + round(self._left)
        self.listener.say(f"[{self._ended}/{total}] {status} {running.outcome()}")
        if status == "failed":
            self.listener.say(f"  Its log: {self.record.folder / LOGS}/{running.rows[0].log}")
        if time.monotonic() > self._tables_due:
            self.write_tables()  # First, because it takes the predictions from the trainings' folders.
            discard_unneeded(self.record)
            self.tracker.update(PARENT, study_entry(self.record, "running"))
        self._show()

    def write_tables(self) -> None:
        start = time.monotonic()
        self.record.write_tables()
        self._tables_due = start + max(TABLE_SECONDS, 20 * (time.monotonic() - start))

    def _set_status(self, rows: list[Row], status: str, error: str | None = None) -> None:
        for row in rows:
            row.status, row.error = status, error
        self.record.save(rows)
        self._track(rows)
        now = time.monotonic()
        self.record.seconds, self._clock = self.record.seconds + now - self._clock, now

    def _track(self, rows: list[Row]) -> None:
        for row in rows:
            self.tracker.update(str(row.number), row_entry(self.record, row, row.status))

    def _show(self) -> None:
        shares = {each.label(): each.share for each in self.running.values()}
        done, total, now = self._ended + sum(shares.values()), self._ended + len(shares) + self._left, time.monotonic()
        self.listener.progress(done, total, shares)
        if now > self._progress_due:  # For `grlora status`.
            self.record.folder.write_json(PROGRESS, {"done": done, "total": total, "seconds": now - self._began})
            self._progress_due = now + PROGRESS_SECONDS
