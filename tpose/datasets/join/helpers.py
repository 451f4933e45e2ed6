"""Shares the inspection of many sources among processes.

Describing a file is all interpreter work, and h5py has one lock besides, so threads would gain
nothing. A helper is a fresh interpreter that runs this module. `multiprocessing` would import the
caller's script again in each, or fork a process that may have threads.

Helpers only save time. If one fails for any reason, this process inspects that batch itself, and
so reports the same refusal as it would have alone.
"""

from __future__ import annotations

import contextlib
import math
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path

from tpose.core.errors import TposeError
from tpose.core.options import SPELLING, spelled_as
from tpose.core.sizes import MIB
from tpose.datasets.join.inspection import Findings, Inspector
from tpose.formats.base import Source
from tpose.storage.locations import Location

OpenOne = Callable[[Location], Source]

START_SECONDS = 0.4  # seconds that a helper takes to start, and so the least work that is worth one
BATCH_SECONDS = 0.05  # seconds
_HELPER_MEMORY = 96 * MIB
_MOST_HELPERS = 15  # this process could not add up the findings of more
_SAMPLE = 4  # sources that are timed to see whether helpers would pay


def inspections(
    inspector: Inspector,
    first: Source,
    locations: Sequence[Location],
    open_one: OpenOne,
    cores: int,
    memory: int,
) -> Generator[Findings, None, None]:
    """The findings of all sources in order. Helpers may take `memory` bytes together."""
    yield inspector.inspect(locations[0], first)
    seconds, rest = math.inf, locations[1 + _SAMPLE :]
    for location in locations[1 : 1 + _SAMPLE]:
        started = time.perf_counter()
        findings = inspected(inspector, open_one, location)
        seconds = min(seconds, time.perf_counter() - started)
        yield findings
    worthwhile = int(seconds * len(rest) / START_SECONDS) - 1 if rest else 0
    held, opening = first.index_memory()
    index = 2 * held + opening  # each process has the first source open, and opens another
    fitting = (memory - index) // (_HELPER_MEMORY + index)
    count = min(cores - 1, fitting, _MOST_HELPERS, worthwhile)
    if count < 1 or inspector.grows or not all(map(_is_same_elsewhere, locations)):
        yield from (inspected(inspector, open_one, location) for location in rest)
        return
    size = math.ceil(BATCH_SECONDS / seconds)
    batches = [rest[start : start + size] for start in range(0, len(rest), size)]
    shared = _SharedInspection(inspector, locations[0], open_one, batches)
    with contextlib.closing(shared):
        shared.start(count)
        yield from shared


def _is_same_elsewhere(location: Location) -> bool:
    """Whether another process finds the same file there, which it does not at /dev/fd/5."""
    path = location.path
    return os.path.exists(path) and not path.startswith(("/dev/fd/", "/dev/std", "/proc/"))


def inspected(inspector: Inspector, open_one: OpenOne, location: Location) -> Findings:
    """Open a source, inspect it, and close it."""
    with contextlib.closing(open_one(location)) as source:
        return inspector.inspect(location, source)


class _SharedInspection:
    """Yields the findings of `batches` of sources in order. `open_one` must be picklable."""

    def __init__(
        self,
        inspector: Inspector,
        first: Location,
        open_one: OpenOne,
        batches: Sequence[Sequence[Location]],
    ) -> None:
        self._inspector, self._open_one, self._batches = inspector, open_one, batches
        self._setup = open_one, first, inspector.join, inspector.room, SPELLING.get()
        self._untaken = iter(range(len(batches)))
        self._done: dict[int, list[Findings] | None] = {}  # None is left for this process
        self._changed = threading.Condition()
        self._helpers: list[subprocess.Popen[bytes]] = []
        self._threads: list[threading.Thread] = []

    def start(self, count: int) -> None:
        """Start up to `count` helpers, each with a thread that feeds it."""
        paths = [str(Path(__file__).parents[3]), *map(str, sys.path)]
        with contextlib.suppress(OSError, RuntimeError):  # the system allows no more
            for _ in range(count):
                helper = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__],
                    env={**os.environ, "PYTHONPATH": os.pathsep.join(paths)},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                )
                self._helpers.append(helper)
                thread = threading.Thread(
                    target=self._feed, name="tpose-feeder", args=(helper,), daemon=True
                )
                thread.start()
                self._threads.append(thread)

    def _feed(self, helper: subprocess.Popen[bytes]) -> None:
        def ask(question: object) -> list[Findings]:
            assert helper.stdin and helper.stdout
            pickle.dump(question, helper.stdin)
            helper.stdin.flush()
            answer: list[Findings] = pickle.load(helper.stdout)
            return answer

        with contextlib.suppress(Exception):  # the helper has ended
            ask(self._setup)  # no batch waits for a helper that is still starting
            for number in self._untaken:
                findings = None
                try:
                    findings = ask(self._batches[number])
                finally:
                    with self._changed:
                        self._done[number] = findings
                        self._changed.notify()

    def __iter__(self) -> Iterator[Findings]:
        for number, batch in enumerate(self._batches):
            while number not in self._done:
                self._work_or_wait(number)
            yield from self._done.pop(number) or self._inspected(batch)

    def _work_or_wait(self, wanted: int) -> None:
        if (number := next(self._untaken, None)) is None:
            with self._changed:
                self._changed.wait_for(lambda: wanted in self._done)
            return
        try:
            self._done[number] = list(self._inspected(self._batches[number]))
        except TposeError:  # an earlier source may be refused too, and comes first
            self._done[number] = None

    def _inspected(self, batch: Sequence[Location]) -> Iterator[Findings]:
        return (inspected(self._inspector, self._open_one, location) for location in batch)

    def close(self) -> None:
        """End the helpers."""
        for helper in self._helpers:
            helper.kill()
        for thread in self._threads:
            thread.join()
        for helper in self._helpers:
            with contextlib.suppress(OSError), helper:  # closes its pipes, and waits for it
                pass


def _serve() -> None:
    """Answer batches until the input ends. Anything that a library prints is kept out of them."""
    questions, answers = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    open_one, location, join, room, spelling = pickle.load(questions)
    with spelled_as(spelling), contextlib.closing(open_one(location)) as first:
        inspector = Inspector(first, join, room)
        batch: list[Location] = []  # its empty answer says that this process is ready
        while True:
            pickle.dump([inspected(inspector, open_one, each) for each in batch], answers)
            answers.flush()
            batch = pickle.load(questions)


if __name__ == "__main__":
    _serve()
