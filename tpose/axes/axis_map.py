"""All that a job does to the axes of one array, as one value.

The steps come in this order. The example is `--slice 1=::-1 --axes 'n c (h p=4) -> n h (p c)'`
on an array of shape (10, 3, 32):

    step      field         example                          shape afterwards
    select    ranges        (None, range(2, -1, -1), None)   (10, 3, 32)
    split     factors       (None, None, (8, 4))             (10, 3, 8, 4), the "parts"
    append    added         0 new parts of length 1          (10, 3, 8, 4)
    permute   permutation   (0, 2, 3, 1)                     (10, 8, 4, 3)
    merge     groups        (1, 1, 2)                        (10, 8, 12)

An entry of `ranges` may also be a list of positions, or bins (see `core/positions.py`).

A cut by the name of a part, as `--slice p=:2`, takes positions that no `range` can express. It goes
into `part_cuts`, and `factors` then has the lengths that it leaves: (8, 2).

A reader is wrapped to select and split, and a writer to merge (see `arrays/indexed.py`). So the
planner, the scheduler and the kernels see nothing but a permutation of the parts.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

from tpose.axes.part_cuts import PartCuts
from tpose.axes.permutation import Permutation
from tpose.core.box import Shape
from tpose.core.errors import UsageError
from tpose.core.frozen import frozen, replace
from tpose.core.model import ArrayInfo, Names
from tpose.core.placement import Placement
from tpose.core.positions import Binned, Picked, Positions, drops_axis, takes_all, unbinned
from tpose.core.quantity import Quantity

if TYPE_CHECKING:
    from tpose.core.reduction import Reduction

T = TypeVar("T")


@frozen
class AxisMap:
    """From the axes of a stored array to those of its target. An empty tuple skips its step."""

    permutation: Permutation  # of the parts
    names: Names  # of the target's axes
    added: int = 0
    # For each stored axis, the positions that are taken, or None for all of them in order.
    ranges: tuple[Positions | None, ...] = ()
    # For each stored axis, the lengths of its parts, or None if the axis is one part.
    # An axis of length 1 that has no parts is dropped, as by an integer index.
    factors: tuple[Shape | None, ...] = ()
    groups: tuple[int, ...] = ()  # for each target axis, how many of the permuted parts it merges
    # For each stored axis, the uneven cuts of its parts, which count within its range; or None.
    part_cuts: tuple[PartCuts | None, ...] = ()

    def __post_init__(self) -> None:
        """Give a step that does nothing one spelling, so that equal maps compare equal."""
        factors = tuple(None if each and len(each) == 1 else each for each in self.factors)
        if all(each is None for each in factors):
            factors = ()
        object.__setattr__(self, "factors", factors)
        for field in ("ranges", "part_cuts"):
            if all(each is None for each in getattr(self, field)):
                object.__setattr__(self, field, ())
        if all(count == 1 for count in self.groups):
            object.__setattr__(self, "groups", ())

    @classmethod
    def selecting(
        cls, shape: Shape, names: Names, index: Sequence[Positions | int | None]
    ) -> AxisMap:
        """The map of a NumPy index with an entry for each axis, and None for each new axis."""
        own = [i for i in index if i is not None]
        taken = [range(i, i + 1) if isinstance(i, int) else i for i in own]
        known = [name for name, i in zip(names, own, strict=True) if not drops_axis(i)]
        kept, added = itertools.count(), itertools.count(len(known))
        parts = [next(added if i is None else kept) for i in index if not drops_axis(i)]
        return cls(
            Permutation(parts),
            tuple(known[part] if part < len(known) else None for part in parts),
            len(parts) - len(known),
            ranges=tuple(None if r == range(n) else r for r, n in zip(taken, shape, strict=True)),
            factors=tuple(() if drops_axis(i) else None for i in own),
        )

    @property
    def source_rank(self) -> int:
        """The number of stored axes."""
        return len(self.factors) or len(self.permutation) - self.added

    @property
    def selects(self) -> bool:
        """Whether an axis is cut or flipped."""
        return bool(self.ranges or self.part_cuts)

    @cached_property
    def uneven_axes(self) -> tuple[int, ...]:
        """The stored axes that are taken by a list of positions, or binned."""
        return tuple(n for n, each in enumerate(self.ranges) if isinstance(each, Picked | Binned))

    @property
    def is_binned(self) -> bool:
        """Whether any axis is."""
        return any(isinstance(each, Binned) for each in self.ranges)

    @property
    def reduction(self) -> Reduction | None:
        """How its bins are reduced, once `datasets/select/bins.py` has decided that."""
        return next((each.reduction for each in self.ranges if isinstance(each, Binned)), None)

    @property
    def reshapes(self) -> bool:
        """Whether an axis is split or dropped, or several are merged."""
        return bool(self.factors or self.groups)

    @property
    def moves(self) -> bool:
        """Whether the target's axes are other than the source's, or lie in another order."""
        return bool(self.added) or self.reshapes or not self.permutation.is_identity

    @property
    def changes(self) -> bool:
        """Whether the target is anything but a copy of the source."""
        return self.moves or self.selects

    def is_complete(self, shape: Shape) -> bool:
        """Whether every item of an array reaches the target, as it does after a flip."""
        is_as_long = self.selected_shape(shape) == tuple(shape)
        positions = self.positions(shape) if self.uneven_axes else ()
        return is_as_long and all(takes_all(positions[n], shape[n]) for n in self.uneven_axes)

    @cached_property
    def part_sources(self) -> tuple[int | None, ...]:
        """For each part, before the permutation, its stored axis; None for an added part."""
        factors = self.factors or (None,) * self.source_rank
        counts = (1 if each is None else len(each) for each in factors)
        stored = [axis for axis, count in enumerate(counts) for _ in range(count)]
        return (*stored, *[None] * self.added)

    @cached_property
    def target_parts(self) -> tuple[tuple[int, ...], ...]:
        """For each target axis, the numbers of the parts that it merges, slowest first."""
        parts = iter(self.permutation)
        counts = self.groups or (1,) * len(self.permutation)
        return tuple(tuple(itertools.islice(parts, count)) for count in counts)

    @cached_property
    def sources(self) -> tuple[int | None, ...]:
        """For each target axis, the stored axis that it is; None if it is new, split or merged."""
        stored = self.part_sources
        alone = (stored[parts[0]] if len(parts) == 1 else None for parts in self.target_parts)
        return tuple(axis if stored.count(axis) == 1 else None for axis in alone)

    @cached_property
    def regrouped_axes(self) -> tuple[int, ...]:
        """The stored axes that are split or merged, as opposed to kept whole or dropped."""
        having_parts = (axis for axis in dict.fromkeys(self.part_sources) if axis is not None)
        return tuple(axis for axis in having_parts if axis not in self.sources)

    def follow(self, values: Sequence[T], new: T) -> tuple[T, ...]:
        """One value for each stored axis, in the target's order. Other target axes get `new`."""
        return tuple(new if axis is None else values[axis] for axis in self.sources)

    def positions(self, shape: Shape) -> tuple[Positions, ...]:
        """The positions that are taken along each axis of a stored array, before `part_cuts`."""
        pairs = zip(self.ranges or (None,) * len(shape), shape, strict=True)
        return tuple(range(extent) if taken is None else taken for taken, extent in pairs)

    def positions_read(self, shape: Shape) -> tuple[range | Picked, ...]:
        """The same positions, before any bins are made of them."""
        return tuple(map(unbinned, self.positions(shape)))

    def selected_shape(self, shape: Shape) -> Shape:
        """The shape after the selection, in which a dropped axis still has length 1."""
        if not self.selects:
            return tuple(shape)
        pairs = zip(self.positions(shape), self.part_cuts or (None,) * len(shape), strict=True)
        return tuple(cuts.size if cuts else len(taken) for taken, cuts in pairs)

    def split(self, shape: Shape) -> tuple[Shape, ...]:
        """For each axis of a stored array, the lengths of its parts."""
        pairs = zip(self.factors or (None,) * len(shape), self.selected_shape(shape), strict=True)
        return tuple((extent,) if parts is None else parts for parts, extent in pairs)

    def strides(self, shape: Shape) -> Iterator[tuple[int, Shape]]:
        """For each axis of a stored array, the first position taken and the step of each part.

        Lists and bins come first, so along the `uneven_axes` these count in what those have left.
        """
        every = self.positions(shape), self.split(shape), self.part_cuts or (None,) * len(shape)
        for positions, lengths, cuts in zip(*every, strict=True):
            taken = positions if isinstance(positions, range) else range(len(positions))
            if cuts:
                own = iter(cuts.steps)
                steps = [next(own) if length > 1 else 1 for length in lengths]
            else:
                steps = [math.prod(lengths[depth + 1 :]) for depth in range(len(lengths))]
            first = taken[cuts.start] if cuts else taken.start
            yield first, tuple(taken.step * step for step in steps)

    def parts_shape(self, shape: Shape) -> Shape:
        """The shape that the permutation applies to."""
        return (*itertools.chain(*self.split(shape)), *[1] * self.added)

    def target_shape(self, shape: Shape) -> Shape:
        """The shape of the result."""
        if not (self.selects or self.reshapes):  # a join asks this for each of its sources
            return self.follow(shape, 1)
        lengths = self.parts_shape(shape)
        return tuple(math.prod(lengths[part] for part in parts) for parts in self.target_parts)

    def after(self, selection: AxisMap) -> AxisMap:
        """The map that does `selection` (see `selecting`), then this one, which cuts nothing."""
        if not selection.changes:
            return self
        own = self.factors or (None,) * self.source_rank
        by_stored = dict(zip(selection.sources, own, strict=True))
        factors = tuple(by_stored.get(axis, ()) for axis in range(selection.source_rank))
        # The parts of an axis that the selection adds become added parts, which come last.
        is_new = [axis is None or selection.sources[axis] is None for axis in self.part_sources]
        renumbered = sorted(range(len(is_new)), key=is_new.__getitem__)
        permutation = Permutation(map(renumbered.index, self.permutation))
        both = AxisMap(permutation, self.names, sum(is_new), selection.ranges, factors, self.groups)
        for axis, cuts in enumerate(selection.part_cuts):
            both = both.split_as(axis, cuts.counts) if cuts else both
        return replace(both, part_cuts=selection.part_cuts)

    def split_as(self, axis: int, counts: Shape) -> AxisMap:
        """The same result, with a stored axis split as its `part_cuts` need.

        Labels (300,) beside frames (300, y, x) are not split by the frames' pattern. To lose the
        same positions, they are split, cut and merged again.
        """
        factors = list(self.factors or (None,) * self.source_rank)
        if (own := factors[axis]) is not None:
            if tuple(length for length in own if length > 1) != counts:
                raise UsageError(
                    "a part of a split axis is cut, and another rule splits that axis differently.",
                    "Split the axis in one command, and cut the result in a second.",
                )
            return self
        factors[axis], whole, more = counts, self.part_sources.index(axis), len(counts) - 1

        def renumbered(part: int) -> range:
            first = part + more * (part > whole)
            return range(first, first + 1 + more * (part == whole))

        merged = [[n for part in parts for n in renumbered(part)] for parts in self.target_parts]
        permutation, groups = Permutation(itertools.chain(*merged)), tuple(map(len, merged))
        return replace(self, permutation=permutation, factors=tuple(factors), groups=groups)

    def with_last_axis(self, name: str | None) -> AxisMap:
        """The same map for an array that has one more axis, which stays last."""
        last = len(self.permutation) - self.added
        parts = [part if part < last else part + 1 for part in self.permutation]
        return AxisMap(
            Permutation([*parts, last]),
            (*self.names, name),
            self.added,
            (*self.ranges, None),
            (*self.factors, None),
            (*self.groups, 1),
        )

    def apply(self, info: ArrayInfo) -> ArrayInfo:
        """The description of the result: everything that belongs to an axis follows the axis."""
        if info.packed_shape is not None:
            return info
        shape = self.target_shape(info.shape)
        chunks = self._mapped_extents(info.chunks, info.shape) if info.chunks else None
        shards = self._mapped_extents(info.shards, info.shape) if info.shards else None
        if chunks and shards:  # a shard holds a whole number of chunks
            shards = tuple(max(c, s - s % c) for s, c in zip(shards, chunks, strict=True))
        info = info.reduced(self.reduction)
        return replace(
            info,
            shape=shape,
            names=self.names,
            named_by_user=info.named_by_user or not any(info.names),
            fortran=False,
            moved=self.changes,
            chunks=chunks,
            shards=shards,
            limits=self._limits(info, shape) if info.limits else None,
            scales=self.follow(info.scales, ()) if info.scales else None,
            placement=self.placed(info.placement, info.shape) if info.placement else None,
            quantity=self._quantity(info.quantity, info.shape) if info.quantity else None,
        )

    def placed(self, placement: Placement, shape: Shape) -> Placement | None:
        """The placement of the result. Coordinates along an axis that is split or merged end."""
        return placement.without(self._ended(shape)).taken(self.positions(shape), self.sources)

    def _quantity(self, quantity: Quantity, shape: Shape) -> Quantity:
        return quantity.without(self._ended(shape)).taken(self.positions(shape), self.sources)

    def _ended(self, shape: Shape) -> set[int]:
        """The axes whose positions have no axis in the result. One position is as if dropped."""
        positions = self.positions(shape)
        cut = {axis for axis, cuts in enumerate(self.part_cuts) if cuts}
        return cut | {axis for axis in self.regrouped_axes if len(positions[axis]) != 1}

    def _limits(self, info: ArrayInfo, shape: Shape) -> tuple[int | None, ...]:
        """An axis that may grow still may; any other is limited to its new length."""
        pairs = zip(info.limits or (), info.shape, strict=True)
        growing = self.follow([0 if limit == extent else limit for limit, extent in pairs], 0)
        return tuple(n if limit == 0 else limit for limit, n in zip(growing, shape, strict=True))

    def _mapped_extents(self, source_extents: Shape, shape: Shape) -> Shape:
        """The target's chunks or shards that are most like those of the source."""
        extents: list[int] = []
        for size, parts, extent in zip(source_extents, self.split(shape), shape, strict=True):
            if parts == (extent,):
                extents.append(size)
                continue
            for depth, length in enumerate(parts):
                extents.append(max(1, min(length, size // max(1, math.prod(parts[depth + 1 :])))))
        extents += [1] * self.added
        return tuple(math.prod(extents[part] for part in parts) for parts in self.target_parts)


def unchanged(names: Names) -> AxisMap:
    """The map of an array that is copied as it is."""
    return AxisMap(Permutation(range(len(names))), names)
