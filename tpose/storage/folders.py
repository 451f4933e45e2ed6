"""Searches folders whatever the letter case, removes them, and makes them durable."""

from __future__ import annotations

import bisect
import contextlib
import functools
import os
import shutil
from collections.abc import Iterator
from contextvars import ContextVar

from tpose.core.errors import TposeError, os_errors
from tpose.storage.files import File
from tpose.storage.syscalls import sync_file_system

_LISTED_FOR: ContextVar[object] = ContextVar("listed for", default=None)


@contextlib.contextmanager
def listed_once() -> Iterator[None]:
    """Within the block, `names_from` does not list a folder again when that has changed.

    A folder job changes its target with each file, so listing it anew would take quadratic time.
    """
    token = _LISTED_FOR.set(object())
    try:
        yield
    finally:
        _LISTED_FOR.reset(token)


def names_from(folder: str, first: str) -> Iterator[str]:
    """The names in a folder, sorted without regard to letter case, from `first` on."""
    try:
        state = _LISTED_FOR.get() or os.stat(folder or ".").st_mtime_ns
        names = _listing(os.path.abspath(folder), state)
    except OSError:  # such a folder is reported by whoever opens a file in it
        return iter(())
    start = bisect.bisect_left(names, first.lower(), key=str.lower)
    return map(names.__getitem__, range(start, len(names)))


@functools.lru_cache(maxsize=4)  # a job turns from the source's folder to the target's and back
def _listing(folder: str, state: object) -> list[str]:
    return sorted(os.listdir(folder), key=lambda name: (name.lower(), name))


def remove(path: str) -> None:
    """Remove a file or a folder, if it is there."""
    with contextlib.suppress(FileNotFoundError):
        if os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        else:
            os.unlink(path)


def sync_folder(path: str) -> None:
    """Flush a folder, so that a rename in it survives a crash. Some file systems cannot."""
    with contextlib.suppress(OSError, TposeError):
        folder = File.open(path)
        folder.sync()
        folder.close()


def sync_disk(folder: str) -> None:
    """Flush the file system that holds a folder, which is faster than flushing each chunk."""
    with contextlib.closing(File.open(folder)) as file, os_errors(f"write in {folder}"):
        sync_file_system(file.descriptor)
