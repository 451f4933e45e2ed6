"""Keeps machine code on disk, where nobody but the user can have put it.

Loading machine code runs it. So a folder serves only if its path is absolute, it is the user's own,
and nobody else may write to it. Without such a folder, each run compiles in memory.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
from pathlib import Path

_DIGEST = hashlib.sha256().digest_size


def folder(key: str) -> Path | None:
    """The folder for the code of one version and processor, or None if there is no safe one."""
    caches = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(caches):  # the XDG specification says to ignore it then
        caches = os.path.expanduser("~/.cache")
    top = Path(os.path.expanduser(os.environ.get("TPOSE_CACHE_DIR") or Path(caches, "tpose")))
    if not top.is_absolute():
        return None
    for each in (top, top / key):
        try:
            each.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not _is_private(each.stat()):
                return None
        except OSError:
            return None
    return top / key


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def read(path: Path) -> bytes | None:
    """The cached code, unless it is missing or damaged."""
    try:
        with open(path, "rb") as file:
            # Whoever may write to a folder further up could have swapped ours since it was checked.
            content = file.read() if _is_private(os.fstat(file.fileno())) else b""
    except OSError:
        return None
    code = content[_DIGEST:]
    return code if hashlib.sha256(code).digest() == content[:_DIGEST] else None


def store(path: Path, code: bytes) -> None:
    """Store the code atomically. A cache that cannot be written costs only time."""
    partial = path.with_suffix(f".{os.urandom(8).hex()}")
    try:
        with contextlib.suppress(OSError):
            partial.touch(mode=0o600, exist_ok=False)
            partial.write_bytes(hashlib.sha256(code).digest() + code)
            partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
