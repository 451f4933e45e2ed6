"""One file in a bucket or on a web server, as `Bytes`.

Headers are read in many small steps, so `read_at` fetches more than it is asked for and keeps it.
Values come through `fetch` and `read_runs`, which take little more than is wanted. Every answer
names the version of the file, and one that is not the version that was opened fails the job.

`read_at` takes no lock. h5py calls it while it holds its own lock, which any other thread may need
in order to collect garbage.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import itertools
import os
import re
import threading
import weakref
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from tpose.core.errors import MissingError, TposeError, changed_while_read
from tpose.core.in_file import ends_early
from tpose.core.sizes import KIB, MIB, ceil_div
from tpose.storage.bucket.clients import root_of
from tpose.storage.bucket.failures import RequestError
from tpose.storage.bucket.ranges import Answer
from tpose.storage.bucket.read_ahead import BLOCK, LEAST, MOST, ReadAhead
from tpose.storage.bucket.store import Remote
from tpose.storage.bytes import Bytes, Cursor
from tpose.storage.fetching import in_flight
from tpose.storage.files import File
from tpose.storage.inflation import Data
from tpose.storage.locations import Location

_FIRST = 64 * KIB  # fetched on opening; it holds the whole header of most files
_BLOCKS = 5000  # in the cache, which takes 12 MiB with its keys
_SMALL = 512 * KIB  # a run of values that takes less time to send than to ask for
# Runs share a request across a gap that is no longer than a run or `_GAP`. A request that is
# mostly gaps is kept short, since the plan has no memory for it.
_GAP, _LONGEST, _LONGEST_SPARSE = 16 * KIB, 4 * MIB, 256 * KIB
_FINGERPRINT = re.compile(r"([0-9]+)@[0-9a-f]{16}")

# Making a client takes longer than a request, so the open files of one server share theirs.
_servers: weakref.WeakValueDictionary[object, Remote] = weakref.WeakValueDictionary()
_connecting = threading.Lock()
# One cache serves all files, since a set may have thousands open. It has the blocks by a file's
# token and their number, with the oldest first. Each single operation on it is atomic.
_kept: OrderedDict[tuple[int, int], bytes] = OrderedDict()
_tokens = itertools.count()


def server_of(location: Location) -> tuple[Remote, str]:
    """The bucket or the web server of a URL, and the rest of that URL."""
    root, key = root_of(location)
    # The environment holds the endpoint and the credentials, and a forked process needs its own.
    state = root, os.getpid(), *os.environ.items()
    with _connecting:
        server = _servers[state] = _servers.get(state) or Remote(root)
    return server, key


def is_fingerprint(text: str) -> bool:
    """Whether a source's fingerprint is that of one file whose server serves ranges."""
    return _FINGERPRINT.fullmatch(text) is not None


class RemoteFile(Bytes):
    """A file at a URL. If its server serves no ranges, it is copied to the folder `scratch`.

    With the `fingerprint` from an earlier visit, opening takes no request.
    """

    is_remote = True

    def __init__(self, url: str, scratch: str | None = None, fingerprint: str = "") -> None:
        self.location = Location(url)
        self.label, self._scratch = self.location.file_label, scratch
        self._server, self._key = server_of(self.location)
        self._token = next(_tokens)
        self._beside: dict[str, RemoteFile | None] = {}
        self._pattern = ReadAhead()
        self._read_to = self._streak = 0
        self._copy: File | None = None
        self._is_fresh = not fingerprint
        if not fingerprint:
            first = self._ask(0, _FIRST) or self._spool()
            fingerprint = _fingerprint(first)
            self._keep(0, first.data)
        self._version, self._size = fingerprint, int(fingerprint.partition("@")[0])

    def size(self) -> int:
        return self._size

    def fingerprint(self) -> str:
        """The server is asked, except the first time, when it has only just answered."""
        if self._copy:
            return f"a copy of {self._version}"
        is_fresh, self._is_fresh = self._is_fresh, False
        return self._version if is_fresh or not self._size else _fingerprint(self._ask(0, 1))

    def fingerprint_with(self, others: Collection[str]) -> str:
        """The others are among the files that `beside` has opened."""
        found = {each.label: each for each in self._beside.values() if each}
        files = [self, *(found[label] for label in sorted(others) if label in found)]
        return " ".join(in_flight(RemoteFile.fingerprint, files))

    def local_descriptor(self) -> int | None:
        return self._copy.descriptor if self._copy else None

    def local_path(self, path: str) -> str:
        return f"/dev/fd/{self.download()}"

    def is_at(self, path: str) -> bool:
        return self.label == Location(path).file_label

    def stream(self) -> io.BufferedReader:
        return io.BufferedReader(HeaderCursor(self), 1)  # `read_at` has the buffer

    def close(self) -> None:
        for key in [*_kept]:
            if key[0] == self._token:
                _kept.pop(key, None)
        if self._copy:
            self._copy.close()

    def read_at(self, offset: int, count: int) -> bytes:
        if self._copy:
            return self._copy.read_at(offset, count)
        stop, pieces = min(offset + count, self._size), []
        while offset < stop:
            within = offset % BLOCK
            data = _kept.get((self._token, offset // BLOCK)) or self._read_ahead(offset, stop)
            pieces.append(data[within : within + stop - offset])
            offset += len(pieces[-1])
        self._pattern.note(stop - count, stop)
        return b"".join(pieces)

    def is_cached(self, offset: int, count: int) -> bool:
        blocks = range(offset // BLOCK, ceil_div(min(offset + count, self._size), BLOCK))
        return bool(self._copy) or all((self._token, each) in _kept for each in blocks)

    def prefetch(self, offsets: Iterable[int], run: int) -> None:
        """Fetch some parts of a header at once, for `read_at` to find."""
        wanted = [at for at in offsets if not self.is_cached(at, run)]
        del wanted[_BLOCKS // 2 // (run // BLOCK + 2) :]
        in_flight(lambda at: self._fetch_blocks(at, at + run), wanted)

    def _read_ahead(self, offset: int, stop: int) -> bytes:
        """The block of `offset`, and what follows it."""
        offsets, run = self._pattern.after_miss(offset, min(stop - offset, _LONGEST))
        if len(offsets) > 1:
            self.prefetch(offsets, run)
            if found := _kept.get((self._token, offset // BLOCK)):
                return found
        # What is read from the end of a file, such as a zip's directory, is read backwards.
        start = max(0, min(offset, self._size - LEAST)) // BLOCK * BLOCK
        return self._fetch_blocks(start, offset + run)[offset - offset % BLOCK - start :]

    def _fetch_blocks(self, start: int, stop: int) -> bytes:
        start -= start % BLOCK
        return self._keep(start, self.fetch(start, ceil_div(stop - start, BLOCK) * BLOCK))

    def _keep(self, start: int, data: Data) -> bytes:
        content = bytes(data)
        for at in range(0, len(content), BLOCK):
            _kept[self._token, (start + at) // BLOCK] = content[at : at + BLOCK]
        while len(_kept) > _BLOCKS:
            _kept.popitem(last=False)
        return content

    def fetch(self, offset: int, count: int) -> Data:
        if self._copy:
            return self._copy.read_at(offset, count)
        if (count := min(count, self._size - offset)) <= 0:
            return b""
        if count <= _SMALL:  # a header's request may have brought it
            numbers = range(offset // BLOCK, ceil_div(offset + count, BLOCK))
            blocks = [_kept.get((self._token, each), b"") for each in numbers]
            if all(blocks):
                return b"".join(blocks)[offset % BLOCK :][:count]
        answer = self._ask(offset, count)
        if answer is None or _fingerprint(answer) != self._version:
            raise self._changed()
        if len(answer.data) != count:
            raise ends_early(self.label)
        return answer.data

    def read_runs(self, memory: memoryview, offsets: Iterable[int], run: int) -> None:
        if self._copy:
            self._copy.read_runs(memory, offsets, run)
            return
        if 0 < len(memory) == run <= _SMALL:
            self._read_small(memory, next(iter(offsets)))
            return

        def request(parts: list[tuple[int, int, int]]) -> None:
            first, last, count = parts[0][0], parts[-1][0], parts[-1][2]
            data = memoryview(self.fetch(first, last + count - first))
            if len(data) < last + count - first:
                raise ends_early(self.label)
            for offset, at, count in parts:
                memory[at : at + count] = data[offset - first : offset - first + count]

        waiting, parts_waiting = [], 0
        for parts in _requests(offsets, run):
            waiting.append(parts)
            if (parts_waiting := parts_waiting + len(parts)) > 4096:  # the list takes memory too
                in_flight(request, waiting)
                waiting, parts_waiting = [], 0
        in_flight(request, waiting)

    def _read_small(self, memory: memoryview, offset: int) -> None:
        """Small arrays that are read in their order share requests, as a checkpoint's tensors do.

        No more is fetched ahead than has been read in that order, one read after the other.
        """
        stop = offset + len(memory)
        streak = self._streak if 0 <= offset - self._read_to <= _GAP else 0
        self._streak = 0  # a read on another thread would fetch the same bytes ahead
        if streak and not self.is_cached(offset, len(memory)):
            self._fetch_blocks(offset, stop + min(streak, MOST))
        if len(data := self.fetch(offset, len(memory))) < len(memory):
            raise ends_early(self.label)
        memory[:] = memoryview(data)
        self._read_to, self._streak = stop, streak + len(memory)

    def _ask(self, offset: int, count: int) -> Answer | None:
        """None if the server serves no ranges."""
        with self._present():
            return self._server.part(self._key, offset, count)

    def download(self) -> int:
        """Copy the file to scratch, and give the descriptor. The copy is read from now on."""
        if not self._copy and _fingerprint(self._spool()) != self._version:
            raise self._changed()
        assert self._copy
        return self._copy.descriptor

    def _changed(self) -> TposeError:
        return changed_while_read(self.label)

    def _spool(self) -> Answer:
        self._copy = File.temporary(self._scratch)
        with self._present():
            found = self._server.download(self._key, self._copy)
        self._copy.label = self.label
        return found

    @contextlib.contextmanager
    def _present(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise MissingError(
                f"{self.label} does not exist.", "Check the spelling of the URL.", self.label
            ) from None

    def beside(self, names: Sequence[str]) -> list[RemoteFile | None]:
        """Each is opened once, so that all reads of it are held to one version."""
        new = [name for name in names if name not in self._beside]
        found = existing([self.location.beside(name) for name in new], self._scratch)
        self._beside.update(zip(new, found, strict=True))
        return [self._beside[name] for name in names]


def existing(
    locations: Sequence[Location | None], scratch: str | None = None
) -> list[RemoteFile | None]:
    """Open files that may be absent, all at once.

    A server that may not be listed answers 403 for an absent file, and some answer with a web page.
    """

    def opened(location: Location | None) -> RemoteFile | None:
        if location is None:
            return None
        try:
            file = RemoteFile(location.path, scratch)
        except MissingError:
            return None
        except RequestError as error:
            # A signature in a URL is for one file, and is a bad one for the files beside it.
            if error.is_forbidden or (error.status in (400, 401, 403) and "?" in location.path):
                return None
            raise
        return None if is_web_page(file) else file

    return in_flight(opened, locations)


def is_web_page(file: Bytes) -> bool:
    """Whether a server has sent HTML, as for a folder."""
    return file.read_at(0, 256).lstrip().lower().startswith((b"<!doctype html", b"<html", b"<pre"))


class HeaderCursor(Cursor):
    """Reads through the cache. It has no descriptor, so a library seeks no local file beside it."""

    def fileno(self) -> int:
        raise io.UnsupportedOperation("fileno")

    def readinto(self, memory: Any) -> int:
        data = self._data.read_at(self._position, min(len(memory), _LONGEST))
        memory[: len(data)] = data
        self._position += len(data)
        return len(data)


def _fingerprint(answer: Answer | None) -> str:
    if answer is None:
        return ""
    return f"{answer.size}@{hashlib.sha256(answer.version.encode()).hexdigest()[:16]}"


def _requests(offsets: Iterable[int], run: int) -> Iterator[list[tuple[int, int, int]]]:
    """For each request, its parts: an offset in the file, an offset in memory, and a length.

    Unlike the chunks of `fetching.py`, runs come in order and may be millions. So they are never
    all held, and a request is bounded by its length, and not by its share of unwanted bytes.
    """
    parts: list[tuple[int, int, int]] = []
    start = end = wanted = 0
    for number, first in enumerate(offsets):
        for within in range(0, run, _LONGEST):
            offset, count = first + within, min(_LONGEST, run - within)
            longest = min(_LONGEST, max(_LONGEST_SPARSE, 2 * (wanted + count)))
            is_near = 0 <= offset - end <= max(_GAP, run) and offset + count - start <= longest
            if parts and (not is_near or len(parts) == 1024):
                yield parts
                parts, wanted = [], 0
            start = start if parts else offset
            parts.append((offset, number * run + within, count))
            end, wanted = offset + count, wanted + count
    if parts:
        yield parts
