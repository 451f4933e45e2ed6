"""Compiled: walks the chunks that a box touches, and copies between a chunk and the box.

`b` is the call's `Batch`, and the chunk at hand is `b.index`. A decoded chunk has its full
shape even where it reaches beyond the array, unless `b.clipped`.
"""

from __future__ import annotations

from typing import Any

from tpose.kernels.batch import intrinsics as c
from tpose.kernels.batch.intrinsics import compiled

_LONG_RUN = 512  # from here on, memcpy repays its call


@compiled
def restart(index: Any, low: Any, rank: int) -> None:
    """Go to the first point of a box."""
    for axis in range(rank):
        index[axis] = low[axis]


@compiled
def advance(index: Any, low: Any, high: Any, rank: int) -> bool:
    """Go to the next point of a box in C order. False after the last."""
    for axis in range(rank - 1, -1, -1):
        index[axis] += 1
        if index[axis] < high[axis]:
            return True
        index[axis] = low[axis]
    return False


@compiled
def number_of(index: Any, counts: Any, rank: int) -> int:
    """A position in C order: with counts of (3, 4), the index (2, 1) is number 9."""
    number = 0
    for axis in range(rank):
        number = number * counts[axis] + index[axis]
    return number


@compiled
def go_to(b: Any, number: int) -> None:
    """Make the chunk of this number the one at hand."""
    for axis in range(b.rank - 1, -1, -1):
        number, b.index[axis] = divmod(number, b.counts[axis])


@compiled
def is_whole(b: Any) -> bool:
    """Whether all of the chunk lies in the box."""
    for axis in range(b.rank):
        origin = b.index[axis] * b.chunks[axis]
        if origin < b.start[axis] or origin + b.chunks[axis] > b.stop[axis]:
            return False
    return True


@compiled
def is_at_edge(b: Any) -> bool:
    """Whether the chunk reaches beyond the array."""
    at_edge = False
    for axis in range(b.rank):
        at_edge |= (b.index[axis] + 1) * b.chunks[axis] > b.shape[axis]
    return at_edge


@compiled
def measure(b: Any) -> None:
    """Note the shape and the size of the chunk at hand, which `copy` and the stages go by."""
    if b.clipped:
        b.plain_bytes = b.itemsize
        for axis in range(b.rank):
            b.sides[axis] = min(b.chunks[axis], b.shape[axis] - b.index[axis] * b.chunks[axis])
            b.plain_bytes *= b.sides[axis]


@compiled
def in_place(b: Any) -> int:
    """The address of the chunk within the box if it lies there as one run, and otherwise 0."""
    address: int = b.data
    step = b.itemsize
    for depth in range(b.rank - 1, -1, -1):
        axis = b.order[depth]
        if b.chunks[axis] > 1 and b.strides[axis] != step:
            return 0
        step *= b.chunks[axis]
        address += (b.index[axis] - b.low[axis]) * b.chunk_strides[axis]
    return address if is_whole(b) and b.plain_bytes == b.chunk_bytes else 0


@compiled
def fill(b: Any, chunk: int) -> None:
    """Set every item of a chunk to the fill value."""
    c.call(b.memcpy, chunk, b.fill, b.itemsize)
    done = b.itemsize
    while done < b.chunk_bytes:
        c.call(b.memcpy, chunk + done, chunk, min(done, b.chunk_bytes - done))
        done *= 2


@compiled
def is_all_fill(b: Any, chunk: int) -> bool:
    """Whether the first item is the fill value, and every other item equals the one before."""
    if c.call_int(b.memcmp, chunk, b.fill, b.itemsize):
        return False
    return not c.call_int(b.memcmp, chunk, chunk + b.itemsize, b.chunk_bytes - b.itemsize)


@compiled
def copy(b: Any, chunk: int, into_box: bool) -> None:
    """Copy what the box and the chunk at the address `chunk` have in common."""
    extents, chunk_steps, data_steps, counters = b.extents, b.chunk_steps, b.data_steps, b.counters
    data, run, step, loops = b.data, b.itemsize, b.itemsize, 0
    extents[0] = 1
    for depth in range(b.rank - 1, -1, -1):  # the fastest axis first
        axis = b.order[depth]
        origin = b.index[axis] * b.chunks[axis]
        first = max(origin, b.start[axis])
        extent = min(origin + b.sides[axis], b.stop[axis]) - first
        chunk += (first - origin) * step
        data += (b.index[axis] - b.low[axis]) * b.chunk_strides[axis]
        data += (first - origin) * b.strides[axis]
        if loops == 0 and step == run and b.strides[axis] == run:
            run *= extent
        elif extent > 1:
            extents[loops], counters[loops] = extent, 0
            chunk_steps[loops], data_steps[loops] = step, b.strides[axis]
            loops += 1
        step *= b.sides[axis]

    while True:
        if into_box:
            _copy_runs(b.memcpy, data, data_steps[0], chunk, chunk_steps[0], extents[0], run)
        else:
            _copy_runs(b.memcpy, chunk, chunk_steps[0], data, data_steps[0], extents[0], run)
        loop = 1
        while loop < loops and counters[loop] == extents[loop] - 1:
            chunk -= counters[loop] * chunk_steps[loop]
            data -= counters[loop] * data_steps[loop]
            counters[loop] = 0
            loop += 1
        if loop >= loops:
            return
        counters[loop] += 1
        chunk += chunk_steps[loop]
        data += data_steps[loop]


@compiled
def _copy_runs(
    memcpy: int, target: int, target_step: int, source: int, source_step: int, count: int, run: int
) -> None:
    """Copy `count` runs of `run` bytes. A short run takes two moves, which may overlap."""
    while count:
        if run >= _LONG_RUN:
            c.call(memcpy, target, source, run)
        elif run >= 16:
            c.copy16(target, source)
            left = run - 16
            while left > 0:
                c.copy16(target + left, source + left)
                left -= 16
        elif run >= 8:
            c.copy8(target, source)
            c.copy8(target + run - 8, source + run - 8)
        elif run >= 4:
            c.copy4(target, source)
            c.copy4(target + run - 4, source + run - 4)
        elif run >= 2:
            c.copy2(target, source)
            c.copy2(target + run - 2, source + run - 2)
        else:
            c.copy1(target, source)
        target += target_step
        source += source_step
        count -= 1
