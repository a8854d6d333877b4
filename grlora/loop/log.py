"""A training's log: what it printed, how far it got, and its whole traceback if it failed."""

import io
import socket
import time
import traceback
from collections.abc import Generator
from contextlib import closing, redirect_stderr, redirect_stdout, suppress

from grlora.errors import InputError, redact
from grlora.loop.fit import Progress
from grlora.loop.run import Report
from grlora.runtime import distributed
from grlora.runtime.versions import VERSION
from grlora.store.folder import Folder

MOST_CHARACTERS = 2**20  # A longer log keeps its end.
FLUSH_SECONDS = 5

Events = Generator[Progress | Report, None, None]


class _Log(io.StringIO):
    """Object stores cannot append, so each flush writes the whole text."""

    def __init__(self, folder: Folder, name: str) -> None:
        super().__init__()
        self._folder, self._name = folder, name
        self._saved, self.due = "", 0.0
        with suppress(OSError):  # An earlier attempt's text stays.
            self._saved = folder.read(name).decode(errors="replace").strip("\0")

    def note(self, line: str) -> None:
        self.write(f"[{time.strftime('%Y-%m-%d %H:%M:%S')}] {line}\n")

    def save(self) -> None:
        if new := self.getvalue():
            self._saved = (self._saved + "\n".join(map(redact, new.split("\n"))))[-MOST_CHARACTERS:]
            self.truncate(self.seek(0))
            with suppress(OSError, InputError):  # A fault in the log must not hide the training's own.
                self._folder.write(self._name, self._saved.encode(errors="backslashreplace"))
        self.due = time.monotonic() + FLUSH_SECONDS


def logged(events: Events, folder: Folder, stem: str) -> Events:
    """Pass on a training's events, and keep its output in `stem.log`. Further DDP workers have logs of their own."""
    rank = distributed.rank()
    log = _Log(folder, f"{stem}.worker-{rank}.log" if rank else f"{stem}.log")
    log.note(f"Started on {socket.gethostname()} with grlora {VERSION}.")
    log.save()
    with closing(events):
        try:
            while True:
                with redirect_stdout(log), redirect_stderr(log):
                    event = next(events, None)
                if event is None:
                    return
                if isinstance(event, Report):
                    log.note(f"Task {event.done} of {event.tasks} {'trained' if event.is_new else 'read back'}.")
                if isinstance(event, Report) or time.monotonic() > log.due:
                    log.save()
                yield event
        except Exception:
            log.note(f"Failed.\n{traceback.format_exc()}")
            raise
        finally:
            log.save()
