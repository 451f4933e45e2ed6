"""Reads and writes of a pipe that another thread can stop.

The program at the other end may stall for ever, and only the main thread gets signals. A worker
thread therefore never sleeps in `read` or `write`. It waits in `poll`, a moment at a time, and
gives up once its pass has stopped.
"""

from __future__ import annotations

import contextlib
import os
import select
import threading

from tpose.core.errors import TposeError, os_errors
from tpose.storage.files import File
from tpose.storage.syscalls import LARGEST_TRANSFER

_PATIENCE = 50  # milliseconds between looks at whether the pass has stopped


def pipe_behind(method: object) -> File | None:
    """If `method` is the `receive` or `send` of a pipe, socket or device, return that file."""
    owner = getattr(method, "__self__", None)
    return owner if isinstance(owner, File) and owner.size() is None else None


def receive(pipe: File, memory: memoryview, stopped: threading.Event) -> int:
    """As `File.receive`, but raises once `stopped` is set."""
    done = 0
    with os_errors(f"read {pipe.label}"):
        while done < len(memory):
            _wait(pipe, select.POLLIN, stopped)
            with contextlib.suppress(BlockingIOError):
                if not (count := os.readv(pipe.descriptor, (memory[done:][:LARGEST_TRANSFER],))):
                    break
                done += count
    return done


def send(pipe: File, memory: memoryview, stopped: threading.Event) -> None:
    """As `File.send`, but raises once `stopped` is set."""
    with os_errors(f"write {pipe.label}"):
        # A blocking write would wait until all of it fits. Other processes may share the mode.
        blocking = os.get_blocking(pipe.descriptor)
        os.set_blocking(pipe.descriptor, False)
        try:
            while memory:
                _wait(pipe, select.POLLOUT, stopped)
                with contextlib.suppress(BlockingIOError):
                    memory = memory[os.write(pipe.descriptor, memory[:LARGEST_TRANSFER]) :]
        finally:
            os.set_blocking(pipe.descriptor, blocking)


def _wait(pipe: File, event: int, stopped: threading.Event) -> None:
    """Return when the pipe is ready, or has an end or an error for the next call to find."""
    poller = select.poll()
    poller.register(pipe.descriptor, event)
    while not stopped.is_set():
        if poller.poll(_PATIENCE):
            return
    raise TposeError(f"the job was stopped while it waited for {pipe.label}.")
