"""Keep two processes from writing one output, on a disk, a shared file system or S3.

None of these has a lock that the others have. So each writer puts down a file of its own, and goes ahead only if
it then sees no other. It renews the file as it works, and a file that is no longer renewed expires.
"""

import os
import random
import socket
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from grlora.errors import DISK_FULL, InputError, redact
from grlora.store.folder import LEASE, Folder

RENEW_SECONDS = 5.0
EXPIRY_SECONDS = 60.0
TRIES = 4  # Two writers that start together both withdraw, and try again at different times.


def _machine() -> str:
    """Equal for processes that see each other's ids. Containers can share a host's name but not its processes."""
    facts = [socket.gethostname()]
    with suppress(OSError):
        facts += [
            Path("/proc/sys/kernel/random/boot_id").read_text().strip(),
            str(Path("/proc/self/ns/pid").readlink()),
        ]
    return " ".join(facts)


def _is_running(holder: dict[str, Any]) -> bool | None:
    """None if this machine cannot tell."""
    if holder.get("machine") != _machine():
        return None
    try:
        return psutil.Process(holder["pid"]).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class _Lease:
    def __init__(self, folder: Folder) -> None:
        self.folder, self.name = folder, f"{LEASE}{uuid.uuid4().hex}"
        self._holder = {"machine": _machine(), "host": socket.gethostname(), "pid": os.getpid()}
        self._renewed, self._renewing = 0.0, threading.Lock()

    def _write(self) -> None:
        now = time.time()
        self.folder.write_json(self.name, self._holder | {"renewed": now})
        self._renewed = now

    def _rivals(self) -> dict[str, dict[str, Any]]:
        """The other leases that still hold. Ages are by the storage's clock, because machines' clocks differ."""
        times = {
            entry.base_name: entry.mtime_ns for entry in self.folder.entries() if entry.base_name.startswith(LEASE)
        }
        now, rivals = times.pop(self.name, 0), {}
        for name, written in times.items():
            try:
                holder = dict(self.folder.read_json(name))
            except FileNotFoundError:
                continue
            except (ValueError, TypeError):
                holder = {}
            if _is_running(holder) is False or now - written > 1e9 * EXPIRY_SECONDS:
                self.folder.remove(name)
            else:
                rivals[name] = holder
        return rivals

    def acquire(self) -> None:
        """A holder that cannot be seen from here is watched, until it either renews its lease or lets it expire."""
        first_seen: dict[str, dict[str, Any]] = {}
        tries = 0
        while True:
            self._write()
            if not (rivals := self._rivals()):
                return
            self.folder.remove(self.name)
            tries += 1
            for name, holder in rivals.items():
                is_alive = _is_running(holder) or first_seen.setdefault(name, holder) != holder
                who = f"process {holder.get('pid')} on {holder.get('host')}"
                if is_alive and tries >= TRIES:
                    raise InputError(
                        f"Another process is writing {self.folder} ({who}). Wait for it, or choose a new --output."
                    )
                if tries == TRIES:
                    wait = f"Waiting up to {EXPIRY_SECONDS:.0f} s to see whether {who} still writes {self.folder}."
                    print(wait, file=sys.stderr, flush=True)
            time.sleep(random.uniform(0.05, 0.3 if tries < TRIES else 1))

    def renew(self) -> None:
        with self._renewing:
            if not self.folder.has(self.name):
                raise InputError(f"Another process took over {self.folder} while this one was suspended or cut off.")
            self._write()

    def require_held(self) -> None:
        """Called before each write, in case this process has slept through its lease."""
        if time.time() - self._renewed > EXPIRY_SECONDS / 2:
            self.renew()

    def keep(self, released: threading.Event) -> None:
        while not released.wait(RENEW_SECONDS):
            with suppress(OSError, InputError):  # If the fault lasts, the next write meets it.
                self.renew()


@contextmanager
def leased(folder: Folder, *markers: str) -> Iterator[Folder]:
    """Hold a folder that is empty or has one of our files `markers`. Write through the folder that this gives."""
    if not any(map(folder.has, markers)):
        folder.require_empty()
    lease, released = _Lease(folder), threading.Event()
    keeper = threading.Thread(target=lease.keep, args=(released,), daemon=True)
    try:
        try:
            lease.acquire()
        except OSError as error:
            if error.errno in DISK_FULL:
                raise
            raise InputError(redact(f"Cannot write {folder}: {error.strerror or error}.")) from None
        folder.remove_abandoned()
        keeper.start()
        yield replace(folder, guard=lease.require_held)
    finally:
        released.set()
        if keeper.is_alive():
            keeper.join()
        with suppress(OSError):
            folder.remove(lease.name)


def is_leased(folder: Folder) -> bool:
    """Whether a process seems to be writing the folder. This changes nothing, so it trusts this machine's clock."""
    for entry in folder.entries():
        if entry.base_name.startswith(LEASE) and time.time() - entry.mtime_ns / 1e9 < EXPIRY_SECONDS:
            with suppress(FileNotFoundError, ValueError):
                if _is_running(folder.read_json(entry.base_name)) is not False:
                    return True
    return False
