"""Live bars on a terminal, and plain lines anywhere else."""

import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn
from rich.table import Table

from grlora.store.folder import Folder

QUIET_SECONDS = 60  # The longest that piped output goes without a line.


def _console() -> Console:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 10_000
    return console


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def shortened(folder: Folder) -> str:
    path = Path(folder.path)
    return str(path.relative_to(Path.cwd())) if folder.is_local and path.is_relative_to(Path.cwd()) else str(folder)


class Display:
    """Use as a context manager."""

    def __init__(self, title: str) -> None:
        self._console = _console()
        columns = (
            TextColumn("{task.description:.60}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TextColumn("{task.fields[left]}"),
        )
        self._bars = Progress(
            *columns, console=self._console, transient=True, refresh_per_second=2, disable=not self._console.is_terminal
        )
        self._whole = self._bars.add_task(title, total=None, left="")
        self._parts: dict[str, TaskID] = {}
        self._first: tuple[float, float] | None = None
        self._left, self._said = "", time.monotonic()

    def __enter__(self) -> "Display":
        self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bars.stop()

    def say(self, line: str) -> None:
        self._said = time.monotonic()
        self._console.print(
            f"{line} ({self._left})" if self._left and not self._console.is_terminal else line, soft_wrap=True
        )

    def progress(self, done: float, total: float, running: dict[str, float]) -> None:
        now = time.monotonic()
        if self._first is None and done:  # Start-up says nothing about the rate.
            self._first = now, done
        if self._first and done > self._first[1]:
            left = (total - done) * (now - self._first[0]) / (done - self._first[1])
            self._left = f"{duration(left)} left" if left >= 1 else ""
        self._bars.update(self._whole, completed=done, total=total, left=self._left)
        for label in self._parts.keys() - running.keys():
            self._bars.remove_task(self._parts.pop(label))
        for label, share in running.items():
            if label not in self._parts:
                self._parts[label] = self._bars.add_task(f"  {label}", total=1, left="")
            self._bars.update(self._parts[label], completed=share)
        if not self._console.is_terminal and now - self._said > QUIET_SECONDS:
            self.say(f"{done / total:.0%} done")


@contextmanager
def resumable(title: str) -> Iterator[Display]:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # As a scheduler such as Slurm stops a job.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with Display(title) as display:
            yield display
    except KeyboardInterrupt:
        print("Stopped. The same command continues from here.", file=sys.stderr)
        sys.exit(130)


def show_table(header: Sequence[str], lines: Sequence[Sequence[Any]], labels: int = 1) -> None:
    """The first `labels` columns are text, and the rest figures."""
    console = _console()
    table = Table(box=box.SIMPLE_HEAD if console.is_terminal else None, show_edge=False, pad_edge=False)
    for index, name in enumerate(header):
        table.add_column(name, justify="left" if index < labels else "right", overflow="fold")
    for line in lines:
        table.add_row(*map(str, line))
    console.print(table)


def show_summary(summary: Any) -> None:
    for table in summary.tables:
        print(f"\n{table.title}")
        show_table(table.full_header, table.text_rows(), table.labels)
    if summary.answer:
        print()
        _console().print(summary.answer)  # It breaks lines between words, on a terminal alone.
