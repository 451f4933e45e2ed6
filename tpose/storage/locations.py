"""Where arrays are: a path, and perhaps a name inside it."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Mapping
from dataclasses import field
from typing import Any

from tpose.core.errors import UsageError, brief
from tpose.core.frozen import frozen

STORE_DOCUMENTS = ("zarr.json", ".zarray", ".zgroup")
"""A folder that has a file of one of these names is a Zarr store: one source, and not many."""

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+]+://")
# A user and password, in which a slash may be left unescaped; or a query, which may be a signature.
_SECRETS = re.compile(r"(?<=://)(?:[^/]*@|[^/\[:]*:(?![0-9]+/)[^@]*@)|\?.*")
_WEB = re.compile("https?://", re.IGNORECASE)
_LONGEST = 8192


@frozen
class Location:
    """`in.h5:/images` is `Location("in.h5", "images")`. No `name` means the whole file."""

    path: str
    name: str | None = None

    @property
    def is_remote(self) -> bool:
        """Whether the path is a URL."""
        return "://" in self.path and _URL.match(self.path) is not None

    @property
    def is_pipe(self) -> bool:
        """Whether the path is a pipe or a device, which can be read or written only once."""
        # Standard output counts even where the shell has pointed it at a file.
        if self.path in ("-", "/dev/stdout", "/dev/fd/1"):
            return True
        try:
            mode = os.stat(self.path).st_mode
        except OSError:
            return False
        return not stat.S_ISREG(mode) and not stat.S_ISDIR(mode)

    @property
    def is_local_file(self) -> bool:
        """Whether the path leads to a regular file of this machine. Nothing is opened."""
        return self.path != "-" and not self.is_remote and os.path.isfile(self.path)

    @property
    def may_exist(self) -> bool:
        """False if nothing is at the path. A server is not asked."""
        return self.is_remote or os.path.exists(self.path)

    @property
    def file_label(self) -> str:
        """The path, without any password or signature that a URL carries."""
        if not self.is_remote:
            return self.path
        return _SECRETS.sub("", self.path)

    @property
    def file_name(self) -> str:
        """The last part of the path, without the escapes of a web address."""
        from urllib.parse import unquote

        name = self.file_label.rpartition("/")[2]
        return unquote(name) if _WEB.match(self.path) else name

    def beside(self, name: str) -> Location | None:
        """The place of `name` in this one's folder, with any secrets. None if it leads out."""
        if not self.is_remote:
            leads_out = not name or os.path.isabs(name) or ".." in name.split("/")
            folder = os.path.dirname(self.path) or "."
            return None if leads_out else Location(os.path.join(folder, name))
        from urllib.parse import quote

        parts = [part for part in name.split("/") if part != "."]
        if not parts or {"", ".."} & set(parts) or re.search(r"[\\?\0]|%2[EeFf]", name):
            return None
        path, mark, query = self.path.partition("?")
        inner = "/".join(map(quote, map(os.fsencode, parts)) if _WEB.match(path) else parts)
        folder = path.rpartition("/")[0] if path.count("/") > 2 else path
        return Location(f"{folder}/{inner}{mark}{query}")

    def absolute(self) -> Location:
        """The same place, as seen from any working directory."""
        return self if self.is_remote else Location(os.path.abspath(self.path), self.name)

    def resolved(self) -> Location:
        """The same place, with every link followed."""
        return self if self.is_remote else Location(os.path.realpath(self.path), self.name)

    def __str__(self) -> str:
        return self.file_label if self.name is None else f"{self.file_label}:{self.name}"


@frozen
class ObjectLocation(Location):
    """An array object that the library was given. Its `path` only names it in messages."""

    array: Any = field(default=None, compare=False, repr=False)
    origins: tuple[Location, ...] = ()  # the files behind it, as far as it tells

    @property
    def is_pipe(self) -> bool:
        return False

    @property
    def is_local_file(self) -> bool:
        return False

    def absolute(self) -> Location:
        return self


def is_array_object(given: object) -> bool:
    """Whether a source is an array or a mapping of arrays, and not a path or a list of paths."""
    if isinstance(given, str | bytes | os.PathLike):  # NumPy's strings have a shape too
        return False
    is_dataset = isinstance(given, Mapping) and not hasattr(given, "children")  # as xarray's trees
    return is_dataset or (hasattr(given, "shape") and hasattr(given, "dtype"))


def parse_location(given: object, suffixes: tuple[str, ...], *, any_file: bool) -> Location:
    """Split `a.h5:/x` after a known suffix or, with `any_file`, after any path that exists."""
    text = os.fsdecode(given) if isinstance(given, str | bytes | os.PathLike) else None
    if not text or "\0" in text or len(text) > _LONGEST or not _is_encodable(text):
        raise UsageError(
            f"{brief(repr(given))} is not a path.",
            "Name a file. A source may also be an array, and tpose.transpose returns one.",
        )
    text = text.removeprefix("file://")
    if text.startswith("~") and not os.path.lexists(text):
        text = os.path.expanduser(text)
    if ":" not in text or os.path.lexists(text):
        return Location(_trimmed(text))
    url = _URL.match(text)
    start, end = 0, len(text)
    if url:  # a host may have a port, and a query may hold anything
        start, end = text.find("/", url.end()), len(text.partition("?")[0])
    for colon in re.finditer(":", text[:end]):
        if colon.start() > start >= 0:
            path = _trimmed(text[: colon.start()])
            if path.lower().endswith(suffixes) or (any_file and not url and os.path.lexists(path)):
                shown = Location(text).file_label
                return Location(path + text[end:], _name(text[colon.end() : end], shown) or None)
    return Location(_trimmed(text))


def _is_encodable(text: str) -> bool:
    try:
        os.fsencode(text)
    except UnicodeError:
        return False
    return True


def _trimmed(path: str) -> str:
    return path.rstrip("/") or path


def _name(inner: str, text: str) -> str:
    parts = [part for part in inner.split("/") if part not in ("", ".")]
    if ".." in parts:
        raise UsageError(f"{brief(text)} has .. in the array's name.", "Give its full name.")
    return "/".join(parts)
