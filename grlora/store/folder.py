"""A folder on any of pyarrow's file systems, whose files appear whole or not at all."""

import json
import os
import re
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import fs

from grlora.errors import DISK_FULL, InputError, redact

PARTIAL = ".partial"
LEASE = ".lease-"


def _unguarded() -> None:
    pass


def with_advice(error: OSError) -> str:
    """pyarrow speaks TLS to an S3 endpoint unless it is told otherwise, and then reports only a failed handshake."""
    is_handshake = re.search(r"curlCode: 35|SSL connect error|wrong version number", str(error))
    return f"{error}. If the server speaks plain HTTP, add &scheme=http to the URI." if is_handshake else str(error)


@dataclass(frozen=True)
class Folder:
    system: fs.FileSystem
    path: str
    guard: Callable[[], None] = _unguarded  # Called before each change, and raises if it must not be made.

    @classmethod
    def at(cls, location: str | Path) -> "Folder":
        """The folder at a local path or a URI such as `s3://bucket/key`."""
        if "://" not in str(location):
            return cls(fs.LocalFileSystem(), Path(location).expanduser().resolve().as_posix())
        try:
            system, path = fs.FileSystem.from_uri(str(location))
        except (OSError, pa.ArrowInvalid) as error:
            raise InputError(redact(f"Cannot open {location}: {error}")) from None
        return cls(system, path.rstrip("/"))

    @property
    def is_local(self) -> bool:
        return isinstance(self.system, fs.LocalFileSystem)

    def __str__(self) -> str:
        return self.path if self.is_local else f"{self.system.type_name}://{self.path}"

    def __truediv__(self, name: str) -> "Folder":
        return replace(self, path=f"{self.path}/{name}")

    def sibling(self, location: str) -> "Folder | None":
        """The folder that prints as `location`, if it lies on this kind of file system."""
        prefix = str(self).removesuffix(self.path)
        is_alike = location.startswith(prefix) and ("://" in location) != self.is_local
        return Folder(self.system, location.removeprefix(prefix)) if is_alike else None

    def has(self, name: str) -> bool:
        try:
            return bool(self.system.get_file_info(f"{self.path}/{name}").type != fs.FileType.NotFound)
        except OSError as error:
            raise InputError(redact(f"Cannot open {self}: {with_advice(error)}")) from None

    def entries(self) -> list[fs.FileInfo]:
        return list(self.system.get_file_info(fs.FileSelector(self.path, allow_not_found=True)))

    def names(self) -> list[str]:
        """The files and folders directly inside, less those of writes that never finished."""
        return sorted(entry.base_name for entry in self.entries() if not entry.base_name.endswith(PARTIAL))

    def read(self, name: str) -> bytes:
        with self.system.open_input_stream(f"{self.path}/{name}", compression=None) as stream:
            return bytes(stream.read())

    def write(self, name: str, content: bytes) -> None:
        self.guard()
        if not self.is_local:  # An object store shows an object only once it is complete.
            with self.system.open_output_stream(f"{self.path}/{name}", compression=None) as stream:
                stream.write(content)
            return
        target = Path(self.path, name)
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".{uuid.uuid4().hex}{PARTIAL}")
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)

    def read_json(self, name: str) -> Any:
        return json.loads(self.read(name))

    def write_json(self, name: str, value: Any, indent: int | None = 1) -> None:
        self.write(name, json.dumps(value, indent=indent, ensure_ascii=False, allow_nan=False).encode())

    def copy_to(self, other: "Folder", names: list[str] | None = None) -> None:
        """Copy everything, or those of the named files and folders that exist."""
        for name in self.names() if names is None else names:
            kind = self.system.get_file_info(f"{self.path}/{name}").type
            if kind == fs.FileType.Directory:
                (self / name).copy_to(other / name)
            elif kind == fs.FileType.File:
                other.write(name, self.read(name))

    def move_to(self, other: "Folder", names: list[str]) -> None:
        self.guard()
        for name in names:
            self.system.move(f"{self.path}/{name}", f"{other.path}/{name}")

    def remove(self, name: str) -> None:
        """Delete a file, if it is there."""
        self.guard()
        with suppress(FileNotFoundError):
            self.system.delete_file(f"{self.path}/{name}")

    def remove_abandoned(self) -> None:
        """Delete what `write` left when its process was killed."""
        for file in Path(self.path).rglob(f".*{PARTIAL}") if self.is_local else ():
            if re.fullmatch(r"\.[0-9a-f]{32}", file.stem):
                file.unlink(missing_ok=True)

    def delete(self) -> None:
        """Delete the folder and all in it. Only for folders where users keep nothing."""
        self.guard()
        if self.system.get_file_info(self.path).type == fs.FileType.Directory:
            self.system.delete_dir(self.path)

    def size(self) -> int:
        entries = self.system.get_file_info(fs.FileSelector(self.path, allow_not_found=True, recursive=True))
        return sum(entry.size or 0 for entry in entries if entry.is_file)

    def read_versioned(self, name: str, supported: int) -> dict[str, Any]:
        """A JSON file of ours, unless a later release wrote it."""
        try:
            content: dict[str, Any] = self.read_json(name)
            written = int(content["format"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self}/{name} is missing or was not written by grlora ({error}).") from None
        if written > supported:
            raise InputError(
                f"{self}/{name} has format {written}, and this grlora reads up to {supported}. Upgrade grlora."
            )
        return content

    def require_empty(self) -> None:
        try:
            names = self.names()
        except OSError as error:
            raise InputError(redact(f"Cannot use {self} as an output folder: {with_advice(error)}")) from None
        if names := [name for name in names if name not in (".lock", ".DS_Store") and not name.startswith(LEASE)]:
            raise InputError(f"{self} already holds other files, such as {names[0]!r}. Choose a new --output.")

    def require_writable(self) -> None:
        name = f".{uuid.uuid4().hex}{PARTIAL}"
        try:
            self.write(name, b"")
            self.remove(name)
        except OSError as error:
            if error.errno in DISK_FULL:
                raise
            raise InputError(redact(f"Cannot write {self}: {error}")) from None


def portable(location: str | Path) -> str:
    """The location as a process in another working folder can open it."""
    return str(location) if "://" in str(location) else Folder.at(location).path
