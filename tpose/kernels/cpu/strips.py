"""Cuts a tile into *strips*, each of which is moved and written before the next.

Memory is fastest in long runs, which make a tile larger than the level 1 cache. A strip fits that
cache, and short turns of shuffling and of writing keep the memory busy throughout. A tile of 64
rows by 256 columns of float32, for example, has eight strips of 64 by 32.
"""

from __future__ import annotations

from typing import NamedTuple

from tpose.core.collapse import Axis
from tpose.core.sizes import ceil_div
from tpose.kernels.cpu.microtiles import length, padded

_LEAST_BYTES = 8 << 10  # in a strip
_LEAST_WIDTH = 128  # bytes that a strip takes from each row of the source
_LONG_RUN = 16 << 10  # a longer run of the target is cut too, although its pieces then share lines


class Strips(NamedTuple):
    """Strips of one shape. Together, `run` and `outer` are a strip's box."""

    run: list[Axis]  # the axes of a run of the target
    outer: list[Axis]
    repeats: list[Axis]  # from strip to strip, fastest first
    origin: tuple[int, int]  # offsets of the first strip in the source and in the target


def whole(run: list[Axis], outer: list[Axis]) -> list[Strips]:
    """A tile as its only strip."""
    return [Strips(run, outer, [], (0, 0))]


def cut(run: list[Axis], outer: list[Axis], size: int) -> list[Strips]:
    """The strips of a tile, whose items have `size` bytes. The last along an axis may be wider."""
    box, kept = run + outer, len(run)  # every strip has the first `kept` axes whole
    if length(run) * size > _LONG_RUN:
        kept = max(index for index, axis in enumerate(run) if axis.extent > 1)
    wanted = max(ceil_div(_LEAST_BYTES, length(box[:kept]) * size), ceil_div(_LEAST_WIDTH, size))
    order = sorted(range(kept, len(box)), key=lambda index: abs(box[index].source))
    for place, index in enumerate(order):
        axis, step = box[index], padded(wanted)
        if axis.extent < 2 * step:
            wanted = ceil_div(wanted, axis.extent)
            continue
        slower = order[place + 1 :]
        count, rest = divmod(axis.extent, step)
        usual = count - bool(rest)
        found = []
        for first, many, extent in [(0, usual, step), (usual, 1, step + rest)][: 1 + bool(rest)]:
            extents = {**dict.fromkeys(slower, 1), index: extent}
            strip = [a._replace(extent=extents.get(n, a.extent)) for n, a in enumerate(box)]
            along = Axis(many, step * axis.source, step * axis.target)
            repeats = [along, *(box[n] for n in slower)]
            origin = first * along.source, first * along.target
            found.append(Strips(strip[: len(run)], strip[len(run) :], repeats, origin))
        return found
    return whole(run, outer)
