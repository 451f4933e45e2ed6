"""What a job takes along one axis: evenly spaced positions, a list of them, or bins of either.

    --slice 2:11:3                 range(2, 11, 3)           the positions 2, 5, 8
    --slice '0=[3,1,1]'            Picked([3, 1, 1])
    --slice 2:7 --bin 0=2          Binned(range(2, 7), 2)    the runs (2, 3), (4, 5) and (6,)

Only a `range` has a start and a step. Code that makes a label follow asks `stride_of` for those,
or `entries_at` for the entries of a list, and leaves the label out if the answer is None.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, overload

import numpy as np

from tpose.core.box import Array
from tpose.core.frozen import frozen, replace
from tpose.core.sizes import ceil_div

if TYPE_CHECKING:
    from tpose.core.reduction import Reduction

T = TypeVar("T")

_AT_ONCE = 1 << 16  # positions, where a temporary array of all would double a long list's memory


class Picked:
    """Positions that are not evenly spaced, and may repeat. `positions_of` makes them."""

    def __init__(self, array: Array) -> None:
        self.array = np.ascontiguousarray(array, np.int64).view()
        self.array.flags.writeable = False
        self._visits: dict[int, tuple[int, int]] = {}

    @cached_property
    def digest(self) -> str:
        """Stands for the positions wherever they are compared, and in the resume journal."""
        import hashlib

        return hashlib.sha256(self.array.astype("<i8", copy=False).data).hexdigest()[:32]

    @cached_property
    def direction(self) -> int:
        """1 if every position is above the one before it, -1 if below, and otherwise 0."""
        before, after = self.array[:-1], self.array[1:]
        return int((before < after).all()) - int((before > after).all())

    def visits(self, size: int) -> tuple[int, int]:
        """How often the list enters a chunk of `size` positions, and how many chunks it touches."""
        if size not in self._visits:
            entered, count = 1, int(self.array.max()) // size + 1
            seen = np.zeros(count if count <= 8 * len(self) else 0, bool)
            for start in range(0, len(self), _AT_ONCE):
                chunks = self.array[start : start + _AT_ONCE + 1] // size
                entered += int(np.count_nonzero(np.diff(chunks)))
                seen[chunks if len(seen) else []] = True
            touched = np.count_nonzero(seen) or len(np.unique(self.array // size))
            self._visits[size] = entered, int(touched)
        return self._visits[size]

    def __len__(self) -> int:
        return len(self.array)

    @overload
    def __getitem__(self, index: int) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> range | Picked: ...
    def __getitem__(self, index: int | slice) -> int | range | Picked:
        taken = self.array[index]
        return positions_of(taken) if isinstance(index, slice) else int(taken)

    def __iter__(self) -> Iterator[int]:
        return map(int, self.array)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Picked) and self.digest == other.digest)

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"Picked({len(self)} positions, {self.digest})"


class Wrapped(Picked):
    """Positions on an axis that is a circle of `period` positions, as longitudes may be.

    They are evenly spaced if counted beyond the edge: `range(-2, 2)` of 360 is 358, 359, 0 and 1.
    Each time round, the coordinate changes by `turn`.
    """

    def __init__(self, unwrapped: range, period: int, turn: int) -> None:
        super().__init__(as_array(unwrapped) % period)
        self.unwrapped, self.period, self.turn = unwrapped, period, turn

    @cached_property
    def digest(self) -> str:
        return f"{self.unwrapped} around {self.period} by {self.turn}"

    @property
    def shifts(self) -> Array:
        """What is added to the coordinate at each position."""
        found: Array = as_array(self.unwrapped) // self.period * self.turn
        return found

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Wrapped(self.unwrapped[index], self.period, self.turn)
        return super().__getitem__(index)


@frozen
class Binned:
    """Runs of `size` of the positions `taken`, each reduced to one. The last may be shorter."""

    taken: range | Picked
    size: int
    # Arrays that share an axis have equal bins, however each is reduced.
    reduction: Reduction | None = field(default=None, compare=False)
    drops: bool = field(default=False, compare=False)  # in an index: one bin, whose axis goes

    def __len__(self) -> int:
        return ceil_div(len(self.taken), self.size)


Positions = range | Picked | Binned


class Stride(NamedTuple):
    """The new position `i` lies at the old position `start + i * step`."""

    start: float  # the centre of a bin may lie between two positions
    step: int


def positions_of(numbers: Array) -> range | Picked:
    """These positions, as a range if they are evenly spaced."""
    if len(numbers) < 2:
        return range(int(numbers[0]), int(numbers[0]) + 1) if len(numbers) else range(0)
    first, step = int(numbers[0]), int(numbers[1]) - int(numbers[0])
    runs = (numbers[at : at + _AT_ONCE + 1] for at in range(0, len(numbers), _AT_ONCE))
    if step and all((np.diff(run.astype(np.int64)) == step).all() for run in runs):
        return range(first, int(numbers[-1]) + (1 if step > 0 else -1), step)
    return Picked(numbers)


def as_array(taken: range | Picked) -> Array:
    """The positions as int64."""
    if isinstance(taken, Picked):
        return taken.array
    return np.arange(taken.start, taken.stop, taken.step, dtype=np.int64)


def unbinned(taken: Positions) -> range | Picked:
    """The positions that are read, before any bins are made of them."""
    return taken.taken if isinstance(taken, Binned) else taken


def dropping(taken: Positions) -> int | Binned:
    """The index that takes this one position or bin, and leaves no axis."""
    return replace(taken, drops=True) if isinstance(taken, Binned) else taken[0]


def drops_axis(index: Positions | int | None) -> bool:
    """Whether an entry of an index leaves no axis."""
    return isinstance(index, int) or (isinstance(index, Binned) and index.drops)


def _unwrapped(taken: Positions) -> range | Picked:
    inner = unbinned(taken)
    return inner.unwrapped if isinstance(inner, Wrapped) else inner


def within(taken: range | Picked, places: range | Picked) -> range | Picked:
    """The positions that `taken` has at these places."""
    if isinstance(places, range):
        stop = places.stop if places.stop >= 0 else None
        return taken[places.start : stop : places.step]
    if isinstance(taken, Picked):
        return positions_of(taken.array[places.array])
    return (
        places
        if (taken.start, taken.step) == (0, 1)
        else Picked(taken.start + taken.step * places.array)
    )


def span_of(taken: Positions) -> range:
    """A range that has every position that is read."""
    inner = unbinned(taken)
    return inner if isinstance(inner, range) else range(inner.array.min(), inner.array.max() + 1)


def stride_of(taken: Positions) -> Stride | None:
    """None for a list, and for bins of one. A short last bin is placed as if it were whole."""
    if not isinstance(inner := _unwrapped(taken), range):
        return None
    if not isinstance(taken, Binned):
        return Stride(inner.start, inner.step)
    span = max(0, min(taken.size, len(inner)) - 1) * inner.step
    return Stride(inner.start + (span / 2 if span % 2 else span // 2), inner.step * taken.size)


def is_falling(taken: Positions) -> bool:
    """Whether there are several positions, and they run backwards, as after a flip."""
    inner = _unwrapped(taken)
    return len(inner) > 1 and (inner.step if isinstance(inner, range) else inner.direction) < 0


def has_gaps(taken: Positions) -> bool:
    """Whether neighbours in the result are anything but single neighbours in the source."""
    return not isinstance(taken, range) or (abs(taken.step) > 1 and len(taken) > 1)


def takes_all(taken: Positions, length: int) -> bool:
    """Whether each position of an axis is taken once, in whichever order."""
    if isinstance(taken, Binned) or len(taken) != length:
        return False
    if isinstance(taken, range):
        return True
    seen = np.zeros(length, bool)
    seen[taken.array] = True
    return bool(seen.all())


def place_of(position: Any, taken: Positions) -> int | None:
    """The first place in the result that holds a position of the source, if any does."""
    inner, size = unbinned(taken), taken.size if isinstance(taken, Binned) else 1
    if isinstance(inner, range):
        return inner.index(position) // size if position in inner else None
    if not isinstance(position, int | float):
        return None
    return next((int(place) // size for place in np.flatnonzero(inner.array == position)), None)


def entries_at(entries: Sequence[T], taken: Positions) -> list[T] | None:
    """What is left of a list along an axis. None if the entries within a bin differ."""
    found = [entries[position] for position in unbinned(taken)]
    if not isinstance(taken, Binned):
        return found
    first = found[:: taken.size]
    is_same = all(entry == first[n // taken.size] for n, entry in enumerate(found))
    return first if is_same else None


def coordinates_at(values: Sequence[Any], taken: Positions) -> list[Any] | None:
    """As `entries_at`, but a bin of numbers has their mean."""
    if not isinstance(taken, Binned) or not len(taken) or isinstance(values[0], str):
        return entries_at(values, taken)
    return means(np.asarray(values, float)[as_array(taken.taken)], taken.size).tolist()  # type: ignore[no-any-return]


def values_at(values: Array, taken: Positions) -> Array:
    """The coordinates at these positions. A bin has the mean of numbers, or the first name."""
    found: Array = values[as_array(read := unbinned(taken))]
    if isinstance(read, Wrapped):
        found = found + read.shifts.astype(found.dtype if found.dtype.kind == "f" else np.int64)
    if not isinstance(taken, Binned):
        return found
    return means(found, taken.size) if found.dtype.kind in "iuf" else found[:: taken.size]


def means(values: Array, size: int) -> Array:
    """The mean of each run of `size` values."""
    starts = np.arange(0, len(values), size)
    return np.add.reduceat(values, starts, dtype=float) / np.diff(starts, append=len(values))
