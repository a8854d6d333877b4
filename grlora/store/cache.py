"""Copies of remote inputs, made once for all the trials on a machine."""

import hashlib
import os
import shutil
from functools import cache
from pathlib import Path

from filelock import FileLock
from pyarrow import fs

from grlora.errors import InputError
from grlora.store.folder import PARTIAL, Folder, with_advice


def cache_folder() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "grlora").expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _fetch(source: Folder) -> Path:
    system = source.system
    entries = [system.get_file_info(source.path)]
    if entries[0].type == fs.FileType.NotFound:
        raise FileNotFoundError("there is nothing there")
    if not entries[0].is_file:
        entries = system.get_file_info(fs.FileSelector(source.path, recursive=True))
    files = sorted((entry.path, entry.size, entry.mtime_ns) for entry in entries if entry.is_file)
    copy = cache_folder() / hashlib.sha256(repr((source.path, files)).encode()).hexdigest()[:16]
    name = Path(source.path).name
    with FileLock(copy.with_suffix(".lock")):
        if not copy.exists():
            partial = copy.with_suffix(PARTIAL)
            shutil.rmtree(partial, ignore_errors=True)
            for path, _, _ in files:
                if ".." in Path(path).parts:
                    raise OSError(f"{path} would leave the folder")
                (partial / name / Path(path).relative_to(source.path)).parent.mkdir(parents=True, exist_ok=True)
            fs.copy_files(source.path, str(partial / name), source_filesystem=system)
            partial.rename(copy)
    return copy / name


@cache
def local_path(location: str) -> Path:
    """A local path as it is; for a URI, this machine's copy of the file or folder."""
    if "://" not in location:
        return Path(location)
    source = Folder.at(location)
    try:
        return Path(source.path) if source.is_local else _fetch(source)
    except OSError as error:
        raise InputError(f"Cannot fetch {location}: {with_advice(error)}") from None
