"""Shares the inspection of many sources among processes.

Describing a file is all interpreter work, and h5py has one lock besides, so threads would gain
nothing. A helper is a fresh interpreter that gets one share of the sources and answers once.

No library's pool serves. `multiprocessing` and `concurrent.futures` either run the caller's script
again in each worker, which breaks a script without a `__main__` guard, or fork a process that may
have threads. loky does neither, but its workers import modules from the working folder, and it
starts two more interpreters, its resource trackers, which stay until the caller exits and which the
memory cap would have to hold.

Helpers only save time. One that fails, or runs short of memory, answers for the sources so far.
This process inspects the others itself, and so reports the same refusal as it would have alone.
"""

from __future__ import annotations

import contextlib
import gc
import math
import os
import pickle
import sys
import time
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tpose.core import machine
from tpose.core.errors import TposeError
from tpose.core.options import SPELLING, spelled_as
from tpose.core.sizes import MIB
from tpose.datasets.join.inspection import Findings, Inspector
from tpose.formats.base import Source
from tpose.storage.fetching import in_flight
from tpose.storage.locations import Location

if TYPE_CHECKING:
    import subprocess

OpenOne = Callable[[Location], Source]

START_SECONDS = 0.25  # that a helper takes to start, and so the least work that is worth one
_HELPER_MEMORY = 96 * MIB
_MARGIN = 8 * MIB  # a helper stops this far below its part of the cap
_MOST_HELPERS = 15  # this process could not add up the findings of more
_AT_ONCE, _REMOTE_MEMORY = 16, 4 * MIB  # remote sources that are open together, and what each takes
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
    if locations[0].is_remote and not inspector.grows:
        at_once = max(1, min(_AT_ONCE, memory // (_REMOTE_MEMORY + sum(first.index_memory()))))
        for start in range(1, len(locations), at_once):
            yield from _on_threads(inspector, open_one, locations[start : start + at_once])
        return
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
    # This process takes the first share, and more of them while the helpers start.
    size = max(1, (len(rest) - int(START_SECONDS / seconds)) // (count + 1))
    own = max(0, len(rest) - count * size)
    shares = [rest[start : start + size] for start in range(own, len(rest), size)]
    limit = (memory - index) // count - index - _MARGIN
    setup = open_one, locations[0], inspector.join, inspector.room, SPELLING.get(), limit
    with contextlib.ExitStack() as stack:
        helpers = [_started(stack, (*setup, share)) for share in shares]
        for helper, share in zip([None, *helpers], [rest[:own], *shares], strict=True):
            answers = _answers(helper)
            for location in share:
                yield next(answers, None) or inspected(inspector, open_one, location)


def _on_threads(
    inspector: Inspector, open_one: OpenOne, locations: Sequence[Location]
) -> Iterator[Findings]:
    """Sources at URLs are mostly waited for. A refusal is that of the first source, in order."""

    def attempt(location: Location) -> Findings | TposeError:
        try:
            return inspected(inspector, open_one, location)
        except TposeError as error:
            return error

    with warnings.catch_warnings(action="ignore"):  # threads would undo each other's filters
        found = in_flight(attempt, locations)
    for each in found:
        if isinstance(each, TposeError):
            raise each
        yield each


def _is_same_elsewhere(location: Location) -> bool:
    """Whether another process finds the same file there, which it does not at /dev/fd/5."""
    path = location.path
    return os.path.exists(path) and not path.startswith(("/dev/fd/", "/dev/std", "/proc/"))


def inspected(inspector: Inspector, open_one: OpenOne, location: Location) -> Findings:
    """Open a source, inspect it, and close it."""
    if findings := inspector.of_twin(location):
        return findings
    with contextlib.closing(open_one(location)) as source:
        return inspector.inspect(location, source)


def _started(stack: contextlib.ExitStack, question: object) -> subprocess.Popen[bytes] | None:
    """A helper that ends with `stack`, or None if it cannot be started."""
    import subprocess
    import tempfile

    paths = [str(Path(__file__).parents[3]), *map(str, sys.path)]
    with (
        contextlib.suppress(OSError, pickle.PicklingError, AttributeError),
        tempfile.TemporaryFile() as file,
    ):
        pickle.dump(question, file)
        file.seek(0)
        helper = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(paths), "OPENBLAS_NUM_THREADS": "1"},
            stdin=file,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        stack.enter_context(helper)
        stack.callback(helper.kill)
        return helper
    return None


def _answers(helper: subprocess.Popen[bytes] | None) -> Iterator[Findings]:
    with contextlib.suppress(EOFError, pickle.UnpicklingError):
        while helper and helper.stdout:
            yield pickle.load(helper.stdout)


def _serve() -> None:
    """Inspect one share. Anything that a library prints is kept out of the answer."""
    output, parent, answer = os.fdopen(os.dup(1), "wb"), os.getppid(), bytearray()
    os.dup2(2, 1)
    gc.set_threshold(100_000)  # as in the command; describing a file leaves little garbage
    open_one, location, join, room, spelling, limit, share = pickle.load(sys.stdin.buffer)
    with (
        contextlib.suppress(Exception),
        spelled_as(spelling),
        contextlib.closing(open_one(location)) as first,
    ):
        inspector = Inspector(first, join, room)
        for each in share:
            if machine.resident_memory() > limit or os.getppid() != parent:
                break
            answer += pickle.dumps(inspected(inspector, open_one, each))
    with output:  # written last, since the parent reads only once it has done its own share
        output.write(answer)


if __name__ == "__main__":
    _serve()
