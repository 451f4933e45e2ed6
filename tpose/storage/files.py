"""Open files and pipes. Short reads and writes are continued, and an error names the file."""

from __future__ import annotations

import contextlib
import os
import select
import shutil
import stat
import threading
from collections.abc import Callable, Collection, Iterable
from threading import Event

from tpose.core.errors import TposeError, os_errors
from tpose.core.in_file import ends_early
from tpose.core.options import SCRATCH
from tpose.core.sizes import MIB, format_size
from tpose.storage import syscalls
from tpose.storage.bytes import Bytes

# Pages that `is_cached` samples: enough to tell a mostly cached file from a mostly cold one.
_SAMPLES = 16
_PATIENCE = 50  # milliseconds between looks at whether a pass has stopped

Receive = Callable[[memoryview], int]
"""A stream: it fills the memory with its next bytes and gives their number, as `File.receive`."""


def fingerprint_of(status: os.stat_result) -> str:
    """The fingerprint of a file with this status. It is empty for all but a regular file."""
    return f"{status.st_size}:{status.st_mtime_ns}" if stat.S_ISREG(status.st_mode) else ""


class File(Bytes):
    """A descriptor, with the name that messages call it by."""

    def __init__(self, descriptor: int, label: str) -> None:
        self.descriptor = descriptor
        self.label = label

    @classmethod
    def open(cls, path: str, flags: int = os.O_RDONLY, label: str | None = None) -> File:
        """Open `path`; "-" is standard input or output."""
        label = label or path
        with os_errors(f"{'write' if flags else 'read'} {label}"):
            if path == "-":
                return cls(os.dup(1 if flags else 0), label)
            return cls(os.open(path, flags, 0o666), label)

    @classmethod
    def create(cls, path: str, label: str | None = None) -> File:
        """Open `path` for writing, and empty it if it exists."""
        return cls.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, label)

    @classmethod
    def temporary(cls, folder: str | None) -> File:
        """A file with no name, so that not even a kill can leave it behind."""
        import tempfile

        label = f"scratch in {folder or tempfile.gettempdir()}"
        with os_errors(f"write {label}"), tempfile.TemporaryFile(dir=folder) as file:
            return cls(os.dup(file.fileno()), label)

    def close(self) -> None:
        """Close the file, if it is open. Network file systems report failed writes here."""
        descriptor, self.descriptor = self.descriptor, -1
        if descriptor >= 0:
            with os_errors(f"close {self.label}"):
                os.close(descriptor)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        # At exit, this module's names may be gone already.
        if self.descriptor >= 0:
            try:  # noqa: SIM105
                close(self.descriptor)
            except OSError:
                pass

    def local_descriptor(self) -> int:
        return self.descriptor

    def is_at(self, path: str) -> bool:
        return leads_to(path, self.descriptor)

    def start(self) -> int:
        return os.lseek(self.descriptor, 0, os.SEEK_CUR)

    def size(self) -> int | None:
        """The length in bytes, or None for a pipe or a device."""
        status = os.fstat(self.descriptor)
        return status.st_size if stat.S_ISREG(status.st_mode) else None

    def fingerprint(self) -> str:
        """The size and the time of modification, which change when the file does."""
        return fingerprint_of(os.fstat(self.descriptor))

    def fingerprint_with(self, others: Collection[str]) -> str:
        with os_errors(f"read the other files of {self.label}"):
            present = map(os.stat, filter(os.path.exists, sorted(others)))
            return " ".join([self.fingerprint(), *map(fingerprint_of, present)])

    def read_at(self, offset: int, count: int) -> bytes:
        """`count` bytes from `offset`, or fewer at the end of the file."""
        with os_errors(f"read {self.label}"):
            largest = syscalls.LARGEST_TRANSFER
            data = os.pread(self.descriptor, min(count, largest), offset)
            while 0 < len(data) < count:
                wanted = min(count - len(data), largest)
                if not (more := os.pread(self.descriptor, wanted, offset + len(data))):
                    break
                data += more
            return data

    def is_cached(self, offset: int, count: int) -> bool:
        """Whether a range is mostly in the page cache, by samples.

        True if the system cannot tell.
        """
        # The places are random, because sampling a page caches it and would mislead the next job.
        places = (offset + int.from_bytes(os.urandom(8)) % count for _ in range(_SAMPLES))
        missing = sum(syscalls.waits_for_disk(self.descriptor, place) for place in places)
        return missing < _SAMPLES // 2

    def prefetch(self, offsets: Iterable[int], run: int) -> None:
        """Ask the system to fetch many runs at once, so that they do not wait for each other."""
        syscalls.will_need(self.descriptor, offsets, run)

    def read_runs(self, memory: memoryview, offsets: Iterable[int], run: int) -> None:
        """Fill `memory` with `run` bytes from each of the `offsets`."""
        descriptor, end = self.descriptor, 0
        is_direct = run <= syscalls.LARGEST_TRANSFER and hasattr(os, "preadv")
        preadv = os.preadv if is_direct else syscalls.limited_preadv
        with os_errors(f"read {self.label}"):
            for offset in offsets:
                start, end = end, end + run
                while start < end:
                    if not (count := preadv(descriptor, (memory[start:end],), offset)):
                        raise ends_early(self.label)
                    start += count
                    offset += count

    def write_runs(self, memory: memoryview, offsets: Iterable[int], run: int) -> None:
        """Write `memory`, `run` bytes at each of the `offsets`."""
        descriptor, end = self.descriptor, 0
        pwrite = os.pwrite if run <= syscalls.LARGEST_TRANSFER else syscalls.limited_pwrite
        with os_errors(f"write {self.label}"):
            for offset in offsets:
                start, end = end, end + run
                while start < end:
                    count = pwrite(descriptor, memory[start:end], offset)
                    start += count
                    offset += count

    def write_at(self, offset: int, data: bytes | memoryview) -> None:
        """Write all of `data`."""
        self.write_runs(memoryview(data), (offset,), len(data))

    def receive(self, memory: memoryview, stopped: Event | None = None) -> int:
        """Read sequentially until `memory` is full or the input ends, and return the count.

        The program at a pipe's other end may stall for ever, and only the main thread gets signals.
        So a worker thread passes the event `stopped`, and the call raises once that is set.
        """
        done = 0
        with os_errors(f"read {self.label}"):
            while done < len(memory):
                if stopped:
                    self._wait(select.POLLIN, stopped)
                part = memory[done : done + syscalls.LARGEST_TRANSFER]
                try:
                    if not (count := os.readv(self.descriptor, (part,))):
                        break
                    done += count
                except BlockingIOError:  # the program at the other end made it non-blocking
                    self._wait(select.POLLIN, stopped)
        return done

    def take(self, count: int) -> bytes:
        """The next `count` bytes, or fewer at the end."""
        return take(self.receive, count)

    def send(self, data: bytes | memoryview, stopped: Event | None = None) -> None:
        """Write all of `data` at the current position. For `stopped`, see `receive`."""
        memory = memoryview(data)
        with os_errors(f"write {self.label}"), contextlib.ExitStack() as restoring:
            # A blocking write would wait until all of it fits. Other processes may share the mode.
            if stopped and os.get_blocking(self.descriptor):
                restoring.callback(os.set_blocking, self.descriptor, True)
                os.set_blocking(self.descriptor, False)
            while memory:
                with contextlib.suppress(BlockingIOError):
                    count = os.write(self.descriptor, memory[: syscalls.LARGEST_TRANSFER])
                    memory = memory[count:]
                if memory:
                    self._wait(select.POLLOUT, stopped)

    def _wait(self, event: int, stopped: Event | None) -> None:
        """Return when the pipe is ready, or has an end or an error for the next call to find."""
        poller = select.poll()
        poller.register(self.descriptor, event)
        while not (stopped and stopped.is_set()):
            if poller.poll(_PATIENCE):
                return
        raise TposeError(f"the job was stopped while it waited for {self.label}.")

    def widen_pipe(self) -> None:
        """Ask for a larger pipe buffer, where the system has the means."""
        with contextlib.suppress(OSError):
            syscalls.set_pipe_size(self.descriptor, MIB)

    def reserve(self, size: int) -> None:
        """Extend the file to `size`, and preallocate its blocks if the file system can."""
        with os_errors(f"write {self.label}"):
            if size > MIB and syscalls.allocate(self.descriptor, size):
                return
            if size > (self.size() or 0):
                os.ftruncate(self.descriptor, size)

    def truncate(self, size: int) -> None:
        """Set the file's length."""
        with os_errors(f"write {self.label}"):
            os.ftruncate(self.descriptor, size)

    def sync(self) -> None:
        """Flush the file to the disk."""
        with os_errors(f"write {self.label}"):
            syscalls.sync_file(self.descriptor)

    def spooled(self, folder: str | None) -> File:
        """Copy the rest of this pipe to a temporary file in `folder`, and close the pipe."""
        with contextlib.closing(self):
            return spool(self.receive, folder, self.label)


def leads_to(path: str, descriptor: int) -> bool:
    """Whether a path leads to an open file. It may not, as after a rename or a `chdir`."""
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except OSError:
        return False


def take(receive: Receive, count: int) -> bytes:
    """The next `count` bytes of a stream, or fewer at its end."""
    memory = memoryview(bytearray(count))
    return bytes(memory[: receive(memory)])


def spool(receive: Receive, folder: str | None, label: str) -> File:
    """A temporary file in `folder` with all of a stream, so that it can be read in any order.

    A failed write names the scratch folder, and a read `label`.
    """
    copy, memory = File.temporary(folder), memoryview(bytearray(MIB))
    while count := receive(memory):
        copy.send(memory[:count])
    os.lseek(copy.descriptor, 0, os.SEEK_SET)
    copy.label = label
    return copy


class Appender:
    """Lets any thread add bytes at the end of a file, as to a spool of compressed pieces."""

    def __init__(self, file: File) -> None:
        self.file, self._end, self._lock = file, file.size() or 0, threading.Lock()

    def append(self, data: bytes | memoryview) -> int:
        """Write `data`, and return its offset."""
        with self._lock:
            offset, self._end = self._end, self._end + len(data)
        self.file.write_at(offset, data)
        return offset


def require_space(needs: Iterable[tuple[str, int, str]]) -> None:
    """Refuse unless each (folder, bytes, purpose) fits. Needs on the same disk are added up."""
    disks: dict[int, list[tuple[str, int, str]]] = {}
    for need in needs:
        with os_errors(f"use {need[0]} for {need[2]}"):
            disks.setdefault(os.stat(need[0]).st_dev, []).append(need)
    for shared in disks.values():
        folder, total = shared[0][0], sum(need[1] for need in shared)
        usage = shutil.disk_usage(folder)
        if usage.total and total > usage.free:  # some network file systems report nothing
            purposes = " and ".join(dict.fromkeys(need[2] for need in shared))
            elsewhere = f" {SCRATCH.usage} moves the scratch file." * ("scratch" in purposes)
            raise TposeError(
                f"not enough space in {folder}: {format_size(total)} is needed for {purposes}, "
                f"and {format_size(usage.free)} is free.",
                f"Free some space, or choose another disk.{elsewhere}",
            )
