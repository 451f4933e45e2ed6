"""Reads an array once for the pieces of a split that share its chunks, or interleave in its file.

With chunks of (64, 256, 256), each of 64 planes would decode the same chunks again. So a first pass
copies a *window* of the result to scratch, uncompressed and with the split axes slowest, and each
piece reads one run of that. A window is the pieces that share chunks: here 64 planes, and after a
shuffle all of them. The next window overwrites it, mostly within the page cache.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tpose import formats
from tpose.arrays.contiguous import FileReader
from tpose.axes.axis_map import AxisMap
from tpose.axes.part_cuts import PartCuts
from tpose.axes.permutation import Permutation
from tpose.core.access import Access, LazyArray
from tpose.core.box import Shape, slab
from tpose.core.frozen import replace
from tpose.core.made import Made
from tpose.core.model import ArrayInfo, Dataset
from tpose.core.positions import Positions, as_array, unbinned
from tpose.core.sizes import KIB, MIB
from tpose.datasets.split.division import Division, Piece, Take
from tpose.engine.transfer import Transfer
from tpose.executors.base import Resources
from tpose.formats.base import Source
from tpose.job.target import Target
from tpose.planning.costs import CostModel
from tpose.storage.files import File
from tpose.storage.locations import Location

LEAST_WASTE = 128 * KIB  # for each piece; less takes no time beside making a file
LEAST_WINDOW = 16 * MIB
_PAGE = 4 * KIB  # what is read of a contiguous file for even one item
_SLACK = 1.1  # windows may read this much more than one pass would
_MOST_ARRAYS = 128  # each holds an open file

TARGET = Target(Location("scratch"), formats.load("raw"), piped=False, path="scratch")
"""A window is written to scratch like a target in the format `raw`."""


class _Unwritten(File):
    """Stands for the scratch file while the pieces are planned."""

    def is_cached(self, offset: int, count: int) -> bool:
        return True


@dataclass
class FirstPass:
    """The windows of one array, and the scratch file that holds one of them at a time."""

    division: Division
    order: Shape  # the parts of the whole job's map, as they lie in scratch
    windows: Sequence[Transfer]
    window_of: Mapping[Take, tuple[int, Mapping[int, range]]]  # see `_windows`
    file: File
    resources: Resources | None = None  # once the passes of its windows are planned
    held: int | None = None  # the window that is in the file

    @property
    def scratch(self) -> int:
        """The length of the scratch file, which is that of the largest window."""
        return max(window.target.nbytes for window in self.windows)

    @property
    def peak_memory(self) -> int:
        """The most memory that filling a window is expected to take."""
        assert self.resources is not None
        return self.resources.overhead + max(p.memory for w in self.windows for p in w.passes)

    def close(self) -> None:
        """Give the scratch file back."""
        self.file.close()

    def number(self, piece: Piece | None) -> int:
        """The window that a piece lies in."""
        assert piece is not None
        return self.window_of[piece.takes[0]][0]

    def stored(self, number: int) -> LazyArray:
        """The values of a window, which can be read once the scratch file holds that window."""
        return FileReader(self.file, 0, self.windows[number].target)

    def dataset(self, number: int) -> Dataset:
        """A window as the dataset of a target with no header."""
        return Dataset(TARGET.format.name, {"": self.windows[number].target})

    def redirected(self, array: Transfer, piece: Piece) -> Transfer:
        """A piece's array, as it is taken from its window and not from the source."""
        number, window = self.window_of[piece.takes[0]]
        taken, gone = self.division.parts_taken(array.name, piece.takes)
        ranges = {
            part: range(own.start - start, own.stop - start)
            for part, own in taken.items()
            for start in [window[part].start if part in window else 0]
        }
        kept = [part for part in self.order if part not in gone]
        places = [kept.index(part) for part in sorted(kept)]
        axes = AxisMap(
            Permutation(places[n] if n < len(places) else n for n in array.axes.permutation),
            array.axes.names,
            array.axes.added,
            ranges=tuple(map(ranges.get, self.order)),
            factors=tuple(() if part in gone else None for part in self.order),
            groups=array.axes.groups,
        )
        return replace(array, source=self.windows[number].target, axes=axes)


def used_by(passes: Mapping[str, FirstPass], arrays: Sequence[Transfer]) -> dict[str, FirstPass]:
    """Those of the first `passes` that these arrays are read through, by array."""
    return {a.name: passes[a.name] for a in arrays if a.name in passes and not Made.find(a.source)}


def redirected(
    passes: Mapping[str, FirstPass], source: Source, arrays: Sequence[Transfer], piece: Piece | None
) -> tuple[Source, tuple[Transfer, ...]]:
    """A source that has a piece's windows in place of those arrays, and the transfers from it."""
    assert piece is not None
    own = used_by(passes, arrays)

    def array(name: str) -> LazyArray:
        return own[name].stored(own[name].number(piece)) if name in own else source.array(name)

    moved = tuple(own[a.name].redirected(a, piece) if a.name in own else a for a in arrays)
    return replace(source, array=array), moved


def first_passes(
    pieces: Sequence[Piece], arrays: Iterable[Transfer], costs: CostModel
) -> dict[str, FirstPass]:
    """By array, the first passes that save more time than they take. None is planned yet.

    `arrays` has the transfers of all the pieces.
    """
    division, by_name = pieces[0].division, dict[str, list[AxisMap]]()
    for array in arrays:
        if not Made.find(array.source) and not array.source.dtype.hasobject and array.source.nbytes:
            by_name.setdefault(array.name, []).append(array.axes)
    following = {path for axis in division.axes for path, _ in axis.followers}
    names = {path for axis in division.axes for path in axis.axes} - following
    takes = list(dict.fromkeys(piece.takes[0] for piece in pieces))
    found: dict[str, FirstPass] = {}
    for name in sorted(names & by_name.keys(), key=lambda n: -division.dataset.arrays[n].nbytes):
        info, access = division.dataset.arrays[name], division.source.array(name).access
        read = _BytesTouched(info, access)
        once, apart = read(division.whole[name]), sum(map(read, by_name[name]))
        if apart - once < LEAST_WASTE * len(by_name[name]) or len(found) == _MOST_ARRAYS:
            continue
        stored = division.source.stored_bytes(name) if access.chunks else None
        if stored is not None and stored * apart / once < info.nbytes / 50:
            continue  # nearly all its chunks are absent, and scratch would have to hold them too
        first = _first_pass(division, name, takes, read, access)
        # Scratch that is overwritten costs half as much as scratch that is new to the page cache.
        price = costs.scratch_byte / min(2, len(first.windows))
        saved = apart - sum(read(window.axes) for window in first.windows)
        if saved * access.byte_cost > price * sum(each.target.nbytes for each in first.windows):
            found[name] = first
    return found


def _first_pass(
    division: Division, name: str, takes: Sequence[Take], read: _BytesTouched, access: Access
) -> FirstPass:
    info, whole = division.dataset.arrays[name], division.whole[name]
    sources = whole.part_sources
    split = (p for a in division.axes if name in a.axes for p in whole.target_parts[a.axes[name]])
    stored = [part for axis in access.order for part, own in enumerate(sources) if own == axis]
    order = tuple(part for part in dict.fromkeys([*split, *stored]) if sources[part] is not None)
    windows, window_of = list[Transfer](), dict[Take, tuple[int, Mapping[int, range]]]()
    for number, (members, taken) in enumerate(_windows(division, name, takes, read).items()):
        unnamed = (None,) * len(order)
        axes = replace(
            division.cut(name, taken),
            permutation=Permutation(order),
            names=unnamed,
            added=0,
            groups=(),
        )
        dtype = info.reduced(axes.reduction).dtype
        copy = ArrayInfo(axes.target_shape(info.shape), dtype, unnamed)
        windows.append(Transfer(name, "", info, copy, axes))
        window_of |= {takes[n]: (number, taken) for n in members}
    return FirstPass(division, order, windows, window_of, _Unwritten(-1, TARGET.label))


def _windows(
    division: Division, name: str, takes: Sequence[Take], read: Callable[[AxisMap], int]
) -> dict[range, dict[int, range]]:
    """Runs of the `takes` along the first split, each with what it takes from the parts."""
    first, whole, info = division.axes[0], division.whole[name], division.dataset.arrays[name]
    once = read(whole)
    if name not in first.axes or len(whole.target_parts[first.axes[name]]) != 1:
        return {range(len(takes)): {}}
    (part,) = whole.target_parts[first.axes[name]]
    runs = [range(take, take + 1) if isinstance(take, int) else take for take in takes]
    # As many pieces as end on the edge of a chunk are tried first, and then twice as many.
    chunk = (info.chunks or (1,) * info.ndim)[whole.part_sources[part] or 0]
    count = chunk // math.gcd(chunk, len(runs[0]))
    count = count if count * len(runs[0]) <= 8 * chunk else 1
    nbytes = math.prod(whole.target_shape(info.shape)) * info.dtype.itemsize
    while count < len(runs):
        if count * nbytes >= LEAST_WINDOW * len(runs):
            groups = (range(at, min(at + count, len(runs))) for at in range(0, len(runs), count))
            found = {g: {part: range(runs[g[0]].start, runs[g[-1]].stop)} for g in groups}
            if sum(read(division.cut(name, taken)) for taken in found.values()) <= _SLACK * once:
                return found
        count *= 2
    return {range(len(takes)): {}}


class _BytesTouched:
    """Counts the bytes of the chunks, or of a contiguous file's pages, that a map touches."""

    def __init__(self, info: ArrayInfo, access: Access) -> None:
        self._info, size = info, info.dtype.itemsize
        self._grain = access.chunks or slab(info.shape, access.order, max(1, _PAGE // size))
        self._touched = functools.lru_cache(maxsize=4 * info.ndim)(_touched)

    def __call__(self, axes: AxisMap) -> int:
        shape, grain = self._info.shape, self._grain
        counts = map(
            self._touched, axes.positions(shape), axes.part_cuts or [None] * len(shape), grain
        )
        return math.prod(counts) * math.prod(grain) * self._info.dtype.itemsize


def _touched(positions: Positions, cuts: PartCuts | None, chunk: int) -> int:
    taken = unbinned(positions)
    if cuts and taken is positions:
        steps = (step * np.arange(n) for n, step in zip(cuts.counts, cuts.steps, strict=True))
        places = functools.reduce(np.add.outer, steps, np.array(cuts.start)).ravel()
        return len(np.unique(as_array(taken)[places] // chunk))
    if not taken:
        return 0
    if isinstance(taken, range):
        return min(len(taken), abs(taken[-1] // chunk - taken[0] // chunk) + 1)
    if len(taken) < 1 << 20:
        return len(np.unique(taken.array // chunk))
    return min(len(taken), int(taken.array.max() - taken.array.min()) // chunk + 1)
