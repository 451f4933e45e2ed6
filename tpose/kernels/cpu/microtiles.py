"""Chooses the *microtile*: the small matrix that a mover transposes in registers.

A mover covers a tile by repeating one microtile, such as 8 x 8 items of 4 bytes. A microtile's
*columns* are neighbours in the source and its *rows* are neighbours in the target: item `c` of
source row `r` becomes item `r` of target column `c`. Several short axes may make up either side.

The source may be stepped or flipped, as in `a[:, ::2]` or `a[..., ::-1]`. Where the mover looks up
each row or column in a list, a flip only reorders that list. Otherwise the microtile has a `step`
or a `pitch`, and its mover picks the wanted bytes by shuffles.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tpose.core.box import even_step
from tpose.core.collapse import Axis
from tpose.core.sizes import ceil_div
from tpose.kernels.cpu.fields import LINE

LANE = 16  # bytes that every vector unit shuffles in one cheap instruction
VECTOR = 2 * LANE
FEW = 4  # up to this many channels are sorted by shuffles of their own

# Rows and columns, by item size: enough bytes to repay the loop, few enough for the registers.
_USUAL = {1: (32, 16), 2: (16, 8), 3: (8, 8), 4: (8, 8), 6: (8, 4), 8: (8, 4)}
_USUAL_ITEMS = (8, 8)
# Rows and columns, for items longer than a vector. More would only be slow to compile.
_FEW_ITEMS = 4
_LONGEST_ITEM = 4 * VECTOR  # a longer item is moved by a loop, whose overhead it repays
_EXACT = 8  # a side up to this long gets a mover of its own
_LONG_SIDE = 256  # items in a side; more axes would only lengthen its list of offsets
_LONGEST_STEP = 4  # items; a vector of a sparser source holds too few that are wanted
_WAYS, _SETS = 8, 64  # of a common level 1 cache


class Microtile(NamedTuple):
    """The shape of a microtile and the method that moves it. A mover is generated from this."""

    size: int  # of an item; 0 for any that is moved by a loop
    rows: int
    columns: int
    # The method, one of:
    #   items       one item at a time
    #   square      a transpose by shuffles
    #   crowded     the same through a buffer, since the rows compete for one set of the cache
    #   interleave  a few planes become pixels, as from CHW to HWC
    #   split       pixels become a few planes, as from HWC to CHW
    #   pick        pixels stay pixels, as from BGR to RGB
    kind: str
    step: int = 0  # source bytes from one column to the next, if that is not the item size
    pitch: int = 0  # the same for rows that are not listed, if they do not lie back to back

    @property
    def name(self) -> str:
        """A unique name, under which the compiled mover is cached."""
        strides = f"-by{self.step},{self.pitch}" if self.step or self.pitch else ""
        return f"{self.kind}-{self.size}-{self.rows}x{self.columns}{strides}"

    @property
    def side(self) -> int:
        """Items in a lane, padded to a power of two."""
        return LANE // padded(self.size)

    @property
    def listed_rows(self) -> int:
        """How many row offsets a mover looks up. Rows that lie back to back need only the first."""
        return 1 if self.kind in ("split", "pick") else self.rows

    @property
    def listed_columns(self) -> int:
        """How many column offsets a mover looks up; see `listed_rows`."""
        return 1 if self.kind in ("interleave", "pick") else self.columns

    @property
    def fetches(self) -> int:
        """How many lines the mover prefetches at each step."""
        return max(1, ceil_div(self.size * self.rows * self.columns, 2 * LINE))


class Sides(NamedTuple):
    """A microtile, and the axes that it is laid along, fastest first."""

    microtile: Microtile
    rows: Sequence[Axis]
    columns: Sequence[Axis]


def choose(axes: Sequence[Axis], size: int) -> Sides:
    """The cheapest way to move a tile, whose axes are in the target's order, fastest first."""
    if size > _LONGEST_ITEM:
        return Sides(Microtile(0, 1, 1, "items"), (), ())
    best = min(_candidates(axes, size), key=functools.partial(_cost, items=length(axes)))
    usual = size in _USUAL and best.microtile == Microtile(size, *_USUAL[size], "square")
    if usual and _rows_collide(best):
        return best._replace(
            microtile=best.microtile._replace(columns=LINE // size, kind="crowded")
        )
    return best


def padded(count: int) -> int:
    """The next power of two."""
    return 1 << (count - 1).bit_length()


def pieces(length: int, most: int) -> list[tuple[int, int]]:
    """(start, count) of powers of two that cover `length`; the last may overlap the one before."""
    most = min(most, 1 << (length.bit_length() - 1))
    found = [(start, most) for start in range(0, length - most + 1, most)]
    if rest := length % most:
        found.append((length - padded(rest), padded(rest)))
    return found


def length(axes: Sequence[Axis]) -> int:
    """The items in a side."""
    return math.prod(axis.extent for axis in axes)


def _candidates(axes: Sequence[Axis], size: int) -> Iterator[Sides]:
    along_target = _continuing(axes, "target", size)
    by_source = sorted(
        (axis for axis in axes if axis.extent > 1), key=lambda axis: abs(axis.source)
    )
    nearest = abs(by_source[0].source) if by_source else size
    step = nearest if size < nearest <= min(_LONGEST_STEP * size, VECTOR) else 0
    along_source = _continuing(by_source, "source", step or size)
    yield from _picks(along_target, size)
    # Rows may take all the axes that they can, or stop short of one that the columns want.
    for count in range(len(along_target), -1, -1):
        if count < len(along_target) and along_target[count] not in along_source:
            continue
        rows = along_target[:count]
        clashes = [index for index, axis in enumerate(along_source) if axis in rows]
        columns = along_source[: min(clashes, default=None)]
        yield from _transposing(rows, columns, size, step if columns else 0)


def _transposing(rows: list[Axis], columns: list[Axis], size: int, step: int) -> Iterator[Sides]:
    height, width = length(rows), length(columns)
    if size > VECTOR:
        tall, wide = even_step(height, _FEW_ITEMS), even_step(width, _FEW_ITEMS)
        yield Sides(Microtile(size, tall, wide, "items"), rows, columns)
        return
    for tall, wide in _shapes(height, width, _USUAL_ITEMS):
        yield Sides(Microtile(size, tall, wide, "items", step), rows, columns)
    if height == 1 or width == 1 or size not in _USUAL:
        return
    for tall, wide in _shapes(height, width, _USUAL[size]):
        yield Sides(Microtile(size, tall, wide, "square", step), rows, columns)
    if size not in (1, 2, 4, 8):
        return
    pixels = columns[0]
    if pixels.target == height * size and (wide := _joined(height, pixels, size)):
        signed = 0 if pixels.source == size else pixels.source
        if height <= FEW or not signed:
            yield Sides(Microtile(size, height, wide, "interleave", signed), rows, columns[:1])
    pixels = rows[0]
    if tall := _joined(width, pixels, size):
        if pixels.source == width * size and not step:
            yield Sides(Microtile(size, tall, width, "split"), rows[:1], columns)
        elif width <= FEW and 0 < abs(pixels.source) <= LANE:
            yield Sides(
                Microtile(size, tall, width, "split", step, pixels.source), rows[:1], columns
            )


def _picks(along_target: Sequence[Axis], size: int) -> Iterator[Sides]:
    """Microtiles of pixels that have few channels and lie close together in the source too."""
    for count, pixels in enumerate(along_target[:2]):
        rows = along_target[:count]
        channels, pitch = length(rows), rows[0].source if rows else 0
        nbytes = channels * size
        if nbytes > LANE or max(abs(pitch) * channels, abs(pixels.source)) > 2 * VECTOR:
            return
        wide = min(padded(ceil_div(LINE, nbytes)), 1 << (pixels.extent.bit_length() - 1))
        if pixels.source and wide * nbytes >= LANE:
            yield Sides(
                Microtile(size, channels, wide, "pick", pixels.source, pitch), rows, [pixels]
            )


def _continuing(axes: Sequence[Axis], stride: str, step: int) -> list[Axis]:
    """The axes that continue each other in memory, forwards or backwards, from `step` on."""
    found: list[Axis] = []
    for axis in axes:
        if length(found) >= _LONG_SIDE and length(found) * axis.extent > 16 * _LONG_SIDE:
            break
        if abs(getattr(axis, stride)) == step and axis.extent > 1:
            found.append(axis)
            step *= axis.extent
    return found


def _shapes(height: int, width: int, most: tuple[int, int]) -> Iterator[tuple[int, int]]:
    return itertools.product(_side_lengths(height, most[0]), _side_lengths(width, most[1]))


def _side_lengths(length: int, most: int) -> tuple[int, ...]:
    """The lengths worth trying for one side of a microtile. A short axis is taken whole."""
    if length <= _EXACT or most < length < 1.5 * min(most, _EXACT):
        return (length,)
    window = min(most, 1 << (length.bit_length() - 1))
    return (window,) if length % window == 0 or length > 4 * window else (window, window // 2)


def _joined(channels: int, along: Axis, size: int) -> int:
    """The pixels in an interleaved or split microtile, or 0 if no such microtile suits."""
    if channels > FEW and channels * size >= LANE:
        return 0
    fitting = (count // size for count in (2 * VECTOR, VECTOR, LANE))
    most = min(along.extent, (2 * VECTOR if channels <= FEW else VECTOR) // size)
    return next((count for count in fitting if count <= most), 0)


def _cost(sides: Sides, items: int) -> float:
    """Instructions for each item, counting items that overlapping microtiles move twice."""
    height, width = length(sides.rows), length(sides.columns)
    bands, across = ceil_div(height, sides.microtile.rows), ceil_div(width, sides.microtile.columns)
    listed = bands * (4 + 2 * sides.microtile.listed_rows)
    return bands * across * _instructions(sides.microtile) / (height * width) + listed / items


@functools.cache
def _instructions(microtile: Microtile) -> float:
    """A rough count of the instructions that move one microtile. A store counts double."""
    size, rows, columns, kind, step, pitch = microtile
    overhead = 8 + 2 * microtile.fetches
    if kind == "pick":
        spanned = columns * max(abs(step), abs(pitch) * rows)
        return overhead + 3 * ceil_div(spanned, LANE) + 4 * ceil_div(rows * columns * size, LANE)
    if kind == "split" and pitch:
        return overhead + columns * 3 * ceil_div(rows * abs(pitch), LANE)
    if step and kind != "items":
        overhead += 2 * rows * ceil_div(columns * abs(step), LANE)
    if kind in ("interleave", "split"):
        channels, pixels = (rows, columns) if kind == "interleave" else (columns, rows)
        if channels <= FEW:
            return overhead + channels * (3 + channels) * ceil_div(pixels * size, VECTOR)
        return overhead + 2 * pixels + channels * 5 * pixels // microtile.side
    overhead += columns + rows // 2
    if size > VECTOR:
        return overhead + 3 * rows * columns * len(pieces(size, VECTOR))
    if kind == "items":
        moves = rows * columns + (rows + columns - 1) * (padded(size) != size)
        return overhead + (2 if size <= 8 else 3) * moves
    for _, tall in pieces(rows, 2 * microtile.side):
        vectors = min(tall, microtile.side)
        for _, wide in pieces(columns, microtile.side):
            shuffles = math.log2(vectors) * vectors * (1 + wide / microtile.side) / 2
            overhead += round(tall + shuffles + 2 * wide) * (1 + (padded(size) != size))
    return overhead


def _rows_collide(sides: Sides) -> bool:
    """Whether a microtile's rows would evict each other from the cache before their reuse."""
    size, rows = sides.microtile.size, sides.microtile.rows
    if length(sides.columns) * size < LINE or rows <= _WAYS:
        return False
    offsets = [0]
    for axis in sides.rows:
        steps = range(min(axis.extent, rows))
        offsets = [step * axis.source + offset for step in steps for offset in offsets]
        if len(offsets) >= rows:
            break
    sets = [line % _SETS for line in {offset // LINE for offset in offsets[:rows]}]
    return max(map(sets.count, sets)) > _WAYS
