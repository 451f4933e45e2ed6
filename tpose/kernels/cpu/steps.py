"""Cuts a copy from or to a file into steps that stay in the level 2 cache. No I/O happens here.

One step reads some runs of the source into a buffer, permutes them, and writes runs of the target.
For images of shape (7168, 3, 224, 224) that become channels-last, a step is two images: one read
and one write of 294 KiB. For a matrix that is transposed into memory, it is 8 KiB of each of 64
rows: 64 reads, whose items land in the target in runs of 64.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tpose.core.box import Shape, even_step, with_item
from tpose.core.collapse import Axis
from tpose.core.sizes import KIB, ceil_div
from tpose.kernels.cpu.fields import LINE

# Seconds, with a warm page cache. Only their ratios matter.
_READ, _WRITE = 1e-6, 6e-6  # one system call
_READ_BYTE = 0.15e-9
_MEMORY_RUN = 60e-9  # a run in memory starts on another page, and shares its first and last line
_SPILLED_BYTE = 0.1e-9  # a byte of a buffer that has left the cache before it is used
_CACHE = 768 * KIB  # what buffers may take of a level 2 cache of 1 MiB or more

_SMALL_GAP = 4 * KIB  # reading across this much takes less time than one more call


class Runs(NamedTuple):
    """The runs of a file that hold a box, and how the box lies in a buffer that holds those."""

    start: int  # of the first run, from the box's first item
    length: int
    loops: tuple[tuple[int, int, int], ...]  # extent, step in the file, step in the buffer
    origin: int  # of the box's first item in the buffer
    strides: Shape  # in the buffer
    nbytes: int  # of the buffer

    @property
    def calls(self) -> int:
        """How many runs there are."""
        return math.prod([loop[0] for loop in self.loops])


def file_runs(shape: Sequence[int], strides: Sequence[int], size: int, *, reading: bool) -> Runs:
    """Runs go forwards through the file. A read also takes the small gaps between its items."""
    gap, length, nbytes, start, origin = _SMALL_GAP if reading else 0, size, 0, 0, 0
    loops: list[tuple[int, int, int]] = []
    in_buffer = [0] * len(shape)
    for axis in sorted(range(len(shape)), key=lambda axis: abs(strides[axis])):
        extent, step = shape[axis], abs(strides[axis])
        if extent == 1:
            continue
        if not loops and step - length <= gap:
            in_buffer[axis] = step
            length += (extent - 1) * step
        else:
            # An odd number of lines apart, runs spread over all the sets of a cache.
            in_buffer[axis] = nbytes or ceil_div(length, LINE) * LINE | LINE
            nbytes = in_buffer[axis] * extent
            loops.append((extent, step, in_buffer[axis]))
        if strides[axis] < 0:
            start -= (extent - 1) * step
            origin += (extent - 1) * in_buffer[axis]
            in_buffer[axis] *= -1
    return Runs(start, length, tuple(loops), origin, tuple(in_buffer), nbytes or length)


def step_shape(axes: Sequence[Axis], size: int, limit: int, *, reads: bool, writes: bool) -> Shape:
    """The cheapest box for a step whose buffers take at most `limit` bytes each.

    `reads` and `writes` say which ends are files. The box doubles again and again, along whichever
    end gains more by a longer run.
    """
    extents, *strides = zip(*axes, strict=True)
    orders = [sorted(range(len(axes)), key=lambda n: abs(each[n])) for each in strides]

    def cost(shape: Shape) -> float:
        """Seconds for each item."""
        seconds, buffers = 0.0, []
        for reading, in_file, steps in zip((True, False), (reads, writes), strides, strict=True):
            runs = file_runs(shape, steps, size, reading=reading and in_file)
            if in_file:
                buffers.append(runs.nbytes)
                seconds += runs.calls * (_READ + runs.length * _READ_BYTE if reading else _WRITE)
            else:
                seconds += runs.calls * _MEMORY_RUN
        seconds += max(0, sum(buffers) - _CACHE) * _SPILLED_BYTE
        return seconds / math.prod(shape) if max(buffers) <= limit else math.inf

    def doubled(shape: Shape) -> Iterator[Shape]:
        for order in orders:
            for n in itertools.islice((n for n in order if shape[n] < extents[n]), 1):
                yield with_item(shape, n, min(extents[n], 2 * shape[n]))

    best = shape = (1,) * len(axes)
    least = math.inf
    while larger := [(cost(each), each) for each in set(doubled(shape))]:
        price, shape = min(larger)
        if price == math.inf:
            break
        if price < least:
            least, best = price, shape
    return tuple(map(_without_sliver, extents, best))


def _without_sliver(extent: int, step: int) -> int:
    """A step that cuts an axis evenly, in multiples of 16 items so that vectors stay whole."""
    unit = math.gcd(step, 16)
    return min(step, ceil_div(even_step(extent, step), unit) * unit)


def regions(extents: Shape, step: Shape) -> Iterator[tuple[Shape, Shape, Shape]]:
    """The parts of a box whose steps have one shape: each one's corner, step and count of steps."""
    along = [
        [(0, size, extent // size)]
        + [(extent - extent % size, extent % size, 1)] * bool(extent % size)
        for extent, size in zip(extents, step, strict=True)
    ]
    for chosen in itertools.product(*along):
        corner, shape, counts = zip(*chosen, strict=True)
        yield corner, shape, counts
