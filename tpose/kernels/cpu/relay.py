"""Copies a strided array from or to a file in compiled code, system calls included.

Between a step's read, its permutation and its write, no Python runs and the bytes stay in the
level 2 cache (see `steps.py`). The file is never mapped, so one that is cut short meanwhile gives
an error and not a SIGBUS.
"""

from __future__ import annotations

import ctypes
import errno
import functools
import math
import operator
import os
from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tpose.core.access import Workspace
from tpose.core.box import Array, Shape
from tpose.core.collapse import Axis, collapse
from tpose.core.errors import os_errors
from tpose.core.in_file import InFile, ends_early
from tpose.core.sizes import KIB, ceil_div
from tpose.kernels import cpu
from tpose.kernels.cpu import fields as f
from tpose.kernels.cpu import native, steps, threads

_LONG_RUN = KIB  # a shorter run goes through the buffer, where one read may serve several


class _Program(NamedTuple):
    """Steps of one shape, as `fields` describes them."""

    words: array[int]
    source: int  # offsets of the first step
    target: int
    buffer_bytes: int
    kept: object  # what `words` points to


def relay(target: Array | InFile, source: Array | InFile, work: Workspace, *, limit: int) -> None:
    """See `access.Relay`. Each end that is a file takes a buffer of at most `limit` bytes."""
    if 0 in target.shape:
        return
    call = array("q", [0] * f.CALL_LENGTH)
    reads, writes = isinstance(source, InFile), isinstance(target, InFile)
    call[f.READ], call[f.WRITE] = system_calls()
    call[f.WORK] = threads.working_memory()
    (call[f.SOURCE_FILE], taken), (call[f.TARGET_FILE], into) = _place(source), _place(target)
    layout = target.shape, source.strides, target.strides, target.itemsize
    for program in _programs(*layout, limit, reads, None if writes else into % f.LINE):
        call[f.SOURCE], call[f.TARGET] = taken + program.source, into + program.target
        if program.buffer_bytes:
            call[f.BUFFER] = work.array("runs", (program.buffer_bytes,), np.dtype("u1")).ctypes.data
        while status := native.relay()(program.words.buffer_info()[0], call.buffer_info()[0]):
            number = ctypes.get_errno()
            failed = source if status in (f.READ_FAILED, f.SOURCE_ENDED) else target
            assert isinstance(failed, InFile)
            if status == f.SOURCE_ENDED:
                raise ends_early(failed.label)
            if number != errno.EINTR:  # after a signal, the same steps are taken again
                with os_errors(f"{'read' if failed is source else 'write'} {failed.label}"):
                    raise OSError(number, os.strerror(number))


@functools.cache
def system_calls() -> tuple[int, int]:
    """The addresses of the C library's `pread` and `pwrite`."""
    libc = ctypes.CDLL(None)
    read, write = (
        ctypes.cast(each, ctypes.c_void_p).value or 0 for each in (libc.pread, libc.pwrite)
    )
    return read, write


def _place(end: Array | InFile) -> tuple[int, int]:
    """A descriptor and an offset in that file, or -1 and an address."""
    return (end.descriptor, end.offset) if isinstance(end, InFile) else (-1, end.ctypes.data)


@functools.lru_cache(maxsize=32)
def _programs(
    shape: Shape,
    source: Shape,
    target: Shape,
    size: int,
    limit: int,
    reads: bool,
    phase: int | None,
) -> list[_Program]:
    """`phase` is the target's address modulo a cache line, or None if the target is a file."""
    writes = phase is None
    run, slowest_first = collapse(shape, source, target, size)
    if reads != writes and run >= _LONG_RUN:
        return [_unbuffered(slowest_first, run, reading=reads)]
    axes = [Axis(run // size, size, size), *reversed(slowest_first)]
    extents, source, target = zip(*axes, strict=True)
    step = steps.step_shape(axes, size, limit, reads=reads, writes=writes)
    return [
        _buffered(axes, size, *region, reads=reads, phase=phase)
        for region in steps.regions(extents, step)
    ]


def _unbuffered(axes: Sequence[Axis], run: int, *, reading: bool) -> _Program:
    """One step, whose runs go straight between the file and the array in memory."""
    loops = [(n, a, b) if reading else (n, b, a) for n, a, b in axes]
    nests = _nest([]), _nest(sorted(loops, key=lambda loop: abs(loop[1])))
    words = array("q", [0] * f.PROGRAM_LENGTH)
    side = f.READS if reading else f.WRITES
    words[f.STEPS], words[side + f.LOOP_NEST] = (nest.buffer_info()[0] for nest in nests)
    words[side + f.RUN_LENGTH] = run
    return _Program(words, 0, 0, 0, nests)


def _buffered(
    axes: Sequence[Axis],
    size: int,
    corner: Shape,
    shape: Shape,
    counts: Shape,
    *,
    reads: bool,
    phase: int | None,
) -> _Program:
    """`counts` steps of `shape` along each axis, from `corner` on."""
    (_, source, target), writes = zip(*axes, strict=True), phase is None
    loops = [(n, by * a, by * b) for n, by, a, b in zip(counts, shape, source, target, strict=True)]
    # In the order of the file that is written, else of the one that is read.
    nests = [_nest(sorted(loops, key=lambda loop: abs(loop[1 + writes])))]
    words, strides, nbytes = array("q", [0] * f.PROGRAM_LENGTH), [], 0
    words[f.STEPS] = nests[0].buffer_info()[0]
    for side, in_file, outside in ((f.READS, reads, source), (f.WRITES, writes, target)):
        if not in_file:
            strides.append(outside)
            continue
        runs = steps.file_runs(shape, outside, size, reading=side == f.READS)
        nests.append(_nest(runs.loops))
        words[side + f.LOOP_NEST] = nests[-1].buffer_info()[0]
        words[side + f.RUN_LENGTH], words[side + f.IN_FILE] = runs.length, runs.start
        words[side + f.IN_BUFFER], words[side + f.FIRST_ITEM] = nbytes, nbytes + runs.origin
        strides.append(runs.strides)
        nbytes += ceil_div(runs.nbytes, f.LINE) * f.LINE
    taken, into = (sum(map(operator.mul, corner, each)) for each in (source, target))
    if phase is not None:
        is_constant = not any(step % f.LINE for count, _, step in loops if count > 1)
        phase = (phase + into) % f.LINE if is_constant else None
    table = cpu.table(shape, *strides, size, stream=not writes, phase=phase)
    words[f.TILING] = table.address
    return _Program(words, taken, into, nbytes, (nests, table))


def _nest(loops: Iterable[tuple[int, int, int]]) -> array[int]:
    """Nested loops, the fastest first, each with its extent and two steps."""
    moving = [loop for loop in loops if loop[0] > 1]
    points = math.prod(loop[0] for loop in moving)
    return array("q", [points, len(moving), *(word for loop in moving for word in loop)])
