"""The threads of one pass: how they start, report, fail and are waited for."""

from __future__ import annotations

import contextlib
import contextvars
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from tpose.axes.permutation import Permutation
from tpose.core.access import LazyArray, Workspace, Writer
from tpose.core.errors import TposeError
from tpose.core.frozen import frozen
from tpose.kernels import Backend, Host
from tpose.planning.passes import Pass

Watch = Callable[[int, list[int]], None]
"""Called on the job's thread with the bytes moved and the units finished since the last call."""


@frozen
class Pace:
    """How the threads of a pass take turns."""

    tick: float = 0.1  # seconds between reports
    cached_block: int = 16 << 20  # a thread stays with a block of up to this many bytes


@frozen
class Route:
    """The two ends of a pass. `permutation` leads from the reader's axes to the writer's."""

    reader: LazyArray
    writer: Writer
    permutation: Permutation
    dtype: np.dtype[Any]


class Crew:
    """Runs a subclass's `_move` on each of a plan's threads. `lock` guards their shared state."""

    def __init__(self, plan: Pass, route: Route, backend: Backend, pace: Pace) -> None:
        self.plan, self.route, self.backend, self.pace = plan, route, backend, pace
        self.relay = backend.relay(plan.buffer_bytes) if isinstance(backend, Host) else None
        # Always write `with self.lock`: a signal during `with self.changed` can leave the lock
        # held.
        self.lock = threading.RLock()
        self.changed = threading.Condition(self.lock)
        self.working: list[threading.Event] = []  # one for each started thread, set when it ends
        self.failure: BaseException | None = None
        self.stopped = threading.Event()  # set with `failure`
        self.moved = 0  # bytes read plus bytes written, since the last report
        self.finished: list[int] = []  # units, since the last report

    def run(self, watch: Watch) -> None:
        """When this returns or raises, no thread touches the writer any more."""
        self._run_threads(watch)
        if self.failure:
            with contextlib.suppress(Exception):  # finished units are still worth keeping
                self._report(watch)
            raise self.failure
        self._report(watch)

    def _move(self, work: Workspace) -> None:
        """One thread's share of the pass. It ends early once `failure` is set."""
        raise NotImplementedError

    def _work(self, ended: threading.Event) -> None:
        # The thread registers itself, since a signal may interrupt the code that starts it.
        self.working.append(ended)
        try:
            self._move(Workspace(self.backend.copy, self.stopped, self.relay))
        except BaseException as error:
            self._fail(error)
        finally:
            ended.set()

    def _run_threads(self, watch: Watch) -> None:
        # Events rather than Thread.join, which can lose track of a thread when interrupted.
        try:
            for ended in self._start_threads():
                while not ended.wait(self.pace.tick) and not self.failure:
                    self._report(watch)
        except BaseException as error:
            self._fail(error)
        finally:
            self._wait_for_threads()

    def _wait_for_threads(self) -> None:
        """Wait, however long a disk takes and however many signals come.

        The caller closes the files next, and a late write would land in whichever file then has
        the descriptor's number. A thread that waits for a pipe gives up once `stopped` is set.
        """
        while True:
            try:
                for ended in self.working:
                    ended.wait()
                return
            except BaseException as signal:
                self._fail(signal)
                self.failure = signal

    def _start_threads(self) -> list[threading.Event]:
        """Start as many of the plan's threads as the system allows, and return their events."""
        events: list[threading.Event] = []
        with contextlib.suppress(RuntimeError):
            for _ in range(self.plan.threads):
                ended = threading.Event()
                run = contextvars.copy_context().run  # errors spell options as the caller does
                threading.Thread(target=run, args=(self._work, ended), daemon=True).start()
                events.append(ended)
        if not events:
            raise TposeError(
                "cannot start a thread.", "Raise the limit on processes (ulimit -u) or on memory."
            )
        return events

    def _report(self, watch: Watch) -> None:
        with self.lock:
            moved, finished = self.moved, self.finished
            self.moved, self.finished = 0, []
        watch(moved, finished)

    def _fail(self, error: BaseException) -> None:
        with self.lock:
            self.failure = self.failure or error
            self.stopped.set()
            self.changed.notify_all()
