"""Finds the axes that `--split` names in a job's result, and gives each piece its `AxisMap`s.

A split reaches the same arrays as a cut does (see `select/sharing.py`). The maps of the whole job
are worked out once, since they may hold a shuffle of millions of positions.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tpose.axes import pieces
from tpose.axes.axis_map import AxisMap
from tpose.axes.names import describe, match_name
from tpose.axes.splits import Split
from tpose.core.box import Array
from tpose.core.errors import UsageError, brief, listing
from tpose.core.frozen import frozen, replace
from tpose.core.model import Dataset
from tpose.core.options import AXES, EXCLUDE, SPLIT
from tpose.core.positions import dropping
from tpose.datasets.select.following import with_implied_cuts, with_linked_cuts
from tpose.datasets.select.rules import Rule
from tpose.datasets.select.shared_axes import AxisOf, SharedAxes, is_unnamed
from tpose.datasets.select.sharing import Sharing
from tpose.formats.base import Source

Take = int | range
"""What a piece takes along an axis of the result. An integer drops the axis."""


@frozen
class SplitAxis:
    """One axis that is split, in all the arrays that have it."""

    split: Split
    name: str | None
    length: int
    axes: Mapping[str, int]  # by array, its number in the result
    # If it is a part or a merge of stored axes: the other arrays' stored axes that are the same as
    # one of those, as labels (300,) are beside frames with the pattern `(t z=5) y x -> t z y x`.
    followers: Mapping[AxisOf, AxisOf]


class Division:
    """The arrays of a job with their `whole` maps, and the axes along which they are split."""

    def __init__(
        self,
        source: Source,
        dataset: Dataset,
        whole: Mapping[str, AxisMap],
        rules: Sequence[Rule],
        splits: Sequence[Split],
    ) -> None:
        self.source, self.dataset, self.whole = source, dataset, whole
        self.shared = SharedAxes(source.dataset)
        self._sharing, self._rules = Sharing(dataset, rules, self.shared), rules
        self._shapes = {
            path: whole[path].target_shape(info.true_shape)
            for path, info in dataset.arrays.items()
            if path not in dataset.relations.cut_followers
        }
        self.axes = tuple(map(self._found, splits))
        every = [pair for axis in self.axes for pair in axis.axes.items()]
        if len(set(every)) < len(every):
            raise UsageError(f"{SPLIT} names one axis twice.", "Name each axis once.")

    def _found(self, split: Split) -> SplitAxis:
        axes = self._by_name(split) if isinstance(split.axis, str) else self._by_number(split)
        followers = self._followers(split, axes)
        for (path, axis), (leader, stored) in list(followers.items()):
            own, other = self.whole[path].sources, self.whole[leader].sources
            if other[axes[leader]] == stored and axis in own:
                axes[path] = own.index(axis)
                del followers[path, axis]
        lengths = {self._shapes[path][axis]: path for path, axis in axes.items()}
        if len(lengths) > 1:
            shown = listing([f"{length} in {path}" for length, path in lengths.items()], 4)
            raise UsageError(
                f"{split.text} means an axis of several lengths in {self.source.label}: {shown}.",
                f"Name the axis where it is meant, as in {AXES('NHWC:NCHW')} "
                f"with {SPLIT('N')}, or leave arrays out with {EXCLUDE}.",
            )
        for path in axes:
            if (info := self.dataset.arrays[path]).packed_shape is not None:
                raise UsageError(
                    f"{path} has the type {info.type_name}, whose items may not be whole bytes, "
                    "so it cannot be split.",
                    f"Leave it out with {EXCLUDE}.",
                )
        self._check_others(split, axes, followers)
        name = next(filter(None, (self.whole[p].names[axis] for p, axis in axes.items())), None)
        return SplitAxis(split, name, next(iter(lengths)), axes, followers)

    def _by_name(self, split: Split) -> dict[str, int]:
        typed, maps = str(split.axis), {path: self.whole[path] for path in self._shapes}
        known = list(dict.fromkeys(name for own in maps.values() for name in own.names if name))
        if name := match_name(typed, known):
            return {path: own.names.index(name) for path, own in maps.items() if name in own.names}
        same = self.shared.same_as((path, 0) for path in self.shared.coordinates_called(typed))
        if axes := {
            p: maps[p].sources.index(n) for p, n in same if p in maps and n in maps[p].sources
        }:
            return axes
        raise UsageError(
            f"{split.text} names no axis of the result: {self._shown()}.",
            f"The axes are {listing(known, 30)}; a number works too."
            if known
            else f"It records no names: give a number, or name the axes as in {AXES('NCHW:NHWC')}.",
        )

    def _by_number(self, split: Split) -> dict[str, int]:
        """A number is for the arrays that an order takes, or else for those of the highest rank."""
        number, fits, shapes = int(split.axis), self._sharing.fits, self._shapes
        pinned = self.dataset.relations.pinned
        data = [p for p in shapes if not self.shared.describes(p) and p not in pinned] or [*shapes]
        meant = [
            path
            for path in data
            if (path in fits and not fits[path].order.keeps)
            or not self.whole[path].permutation.is_identity
        ]
        if not meant or any(rule.glob is None and rule.order.keeps for rule in self._rules):
            meant += self._sharing.largest({path: len(shapes[path]) for path in data})
        axes: dict[str, int] = {}
        names: dict[int, dict[str | None, None]] = {}
        for path in sorted(meant, key=lambda path: -len(shapes[path])):
            if -(rank := len(shapes[path])) <= number < rank:
                own = self.whole[path].names
                # In an array of a lower rank, a name says more than the number.
                leading = next(iter(names.get(max(names, default=0), ())), None)
                if leading and rank < max(names) and not any(map(is_unnamed, own)):
                    axes |= {path: own.index(leading)} if leading in own else {}
                    continue
                axes[path] = number % rank
                names.setdefault(rank, {}).update(
                    {} if is_unnamed(own[number]) else {own[number]: None}
                )
        if not axes:
            raise UsageError(
                f"{split.text} names no axis of the result: {self._shown()}.",
                f"Count the result's axes from {int(split.one_based)}, or give a name.",
            )
        if len(called := [str(name) for name in names[max(names)]]) > 1:
            raise UsageError(
                f"{split.text} means different axes in {self.source.label}: {listing(called)}.",
                f"Name the axis, as in {SPLIT(brief(called[0]))}.",
            )
        return axes

    def _shown(self) -> str:
        paths = [path for path in self._shapes if not self.shared.describes(path)] or self._shapes
        shown = (f"{p} {describe(self._shapes[p], self.whole[p].names)}".strip() for p in paths)
        return listing(list(shown), 4)

    def _stored(self, path: str, axis: int) -> list[AxisOf]:
        """The stored axes of which an axis of the result is made."""
        own = self.whole[path]
        sources = dict.fromkeys(own.part_sources[part] for part in own.target_parts[axis])
        return [(path, each) for each in sources if each is not None]

    def _followers(self, split: Split, axes: Mapping[str, int]) -> dict[AxisOf, AxisOf]:
        """For each stored axis that is the same as one that is split, that one."""
        sharing, found = self._sharing, dict[AxisOf, AxisOf]()
        leaders = [each for path, axis in axes.items() for each in self._stored(path, axis)]
        alike: dict[object, list[AxisOf]] = {}  # asking once for each of 10,000 tensors is slow
        for path, axis in leaders:
            key = self.whole[path], self.dataset.arrays[path].true_shape, axis
            alike.setdefault(key, []).append((path, axis))
        for group in alike.values():
            rules = (sharing.fits.get(path) for path, _ in group)
            is_for_all = any(rule and rule.glob is None and rule.order.pattern for rule in rules)
            same = sharing.along(group, by_patterns=isinstance(split.axis, int))
            if is_for_all or isinstance(split.axis, int):
                guessed = sharing.guessed(group, [*leaders, *found, *same])
                same += sharing.along(guessed, by_patterns=False)
            found = {each: group[0] for each in same if each[0] not in axes} | found
        return found

    def _check_others(
        self, split: Split, axes: Mapping[str, int], followers: Mapping[AxisOf, AxisOf]
    ) -> None:
        """Refuse an array that may have the axis. A part, as in `(tp o)`, is only where named."""
        stored = ((path, self.whole[path].sources[axis]) for path, axis in axes.items())
        reached = [(path, axis) for path, axis in stored if axis is not None]
        if reached and len(self._shapes) > 1:
            self._sharing.check_others(
                reached,
                f"{split.text} divides",
                number=split.axis if isinstance(split.axis, int) else None,
                among=self._shapes.keys() - axes.keys() - {path for path, _ in followers},
                one_based=split.one_based,
            )

    def parts_taken(self, path: str, takes: Sequence[Take]) -> tuple[dict[int, range], set[int]]:
        """What a piece takes from the parts of an array's whole map, and which it drops."""
        taken, gone, shape = dict[int, range](), set[int](), self.dataset.arrays[path].true_shape
        for axis, take in zip(self.axes, takes, strict=False):
            if path in axis.axes:
                taken |= (own := pieces.parts_taken(self.whole[path], shape, axis.axes[path], take))
                gone.update(own if isinstance(take, int) else ())
        return taken, gone

    def cut(self, path: str, taken: Mapping[int, range]) -> AxisMap:
        """The map of an array that takes only this from its parts, and drops none."""
        result = whole = self.whole[path]
        shape = self.dataset.arrays[path].true_shape
        for axis in {whole.part_sources[part] for part in taken}:
            if axis is not None:
                cut = pieces.stored_cut(whole, shape, axis, taken)
                result = pieces.narrowed(result, shape, axis, cut)
        return result

    def maps(self, takes: Sequence[Take]) -> dict[str, AxisMap]:
        """The map of every array in the piece that takes this along each axis that is split."""
        arrays, maps = self.dataset.arrays, dict(self.whole)
        parts = {p: self.parts_taken(p, takes) for axis in self.axes for p in axis.axes}
        for path, (taken, gone) in parts.items():
            maps[path] = pieces.without_parts(self.cut(path, taken), arrays[path].true_shape, gone)
        followers = {own: other for axis in self.axes for own, other in axis.followers.items()}
        for (path, axis), (leader, stored) in followers.items():
            shape = arrays[leader].true_shape
            cut = pieces.stored_cut(self.whole[leader], shape, stored, parts[leader][0])
            maps[path] = pieces.narrowed(maps[path], arrays[path].true_shape, axis, cut)
            if stored not in maps[leader].part_sources:
                maps[path] = self._dropping(path, maps[path], axis)
        return self._with_derived_cuts(maps) if len(maps) > 1 else maps

    def _dropping(self, path: str, axes: AxisMap, axis: int) -> AxisMap:
        gone = [part for part, source in enumerate(axes.part_sources) if source == axis]
        return pieces.without_parts(axes, self.dataset.arrays[path].true_shape, gone)

    def _with_derived_cuts(self, maps: dict[str, AxisMap]) -> dict[str, AxisMap]:
        """Cut the axes that have positions of their own, as smaller levels and bin edges do."""
        arrays = self.dataset.arrays
        own = {p: self._selection(p, axes) for p, axes in maps.items() if axes.changes}
        derived = with_implied_cuts(self.dataset, with_linked_cuts(self.dataset, own), self.source)
        for path, selection in derived.items():
            if selection is own.get(path):
                continue
            shape = arrays[path].true_shape
            pairs = zip(selection.positions(shape), maps[path].positions(shape), strict=True)
            for axis, (new, old) in enumerate(pairs):
                if new != old and maps[path].factors and maps[path].factors[axis]:
                    raise UsageError(
                        f"{path} cannot follow {SPLIT}, since a pattern splits its axis as well.",
                        "Rearrange in one command, and split the result in a second.",
                    )
                if new != old:
                    maps[path] = pieces.with_positions(maps[path], len(shape), axis, new)
                if axis not in selection.part_sources:
                    maps[path] = self._dropping(path, maps[path], axis)
        return maps

    def _selection(self, path: str, axes: AxisMap) -> AxisMap:
        """What a map takes from an array, without its order."""
        shape = self.dataset.arrays[path].true_shape
        index = [
            taken if axis in axes.part_sources else dropping(taken)
            for axis, taken in enumerate(axes.positions(shape))
        ]
        selection = AxisMap.selecting(shape, (None,) * len(shape), index)
        return replace(selection, part_cuts=axes.part_cuts)


class Piece:
    """What one target gets. It is no record, so that a receipt for `--resume` has only its text."""

    def __init__(self, division: Division, takes: tuple[Take, ...]) -> None:
        self.division, self.takes = division, takes

    @property
    def label(self) -> str:
        """What it takes along the axes that are split, such as "[40:80, 2]"."""
        shown = (
            each if isinstance(each, int) else f"{each.start}:{each.stop}" for each in self.takes
        )
        return f"[{', '.join(map(str, shown))}]"

    def maps(self) -> dict[str, AxisMap]:
        """The map of each array."""
        return self.division.maps(self.takes)

    def part_of(self, values: Array, path: str) -> Array:
        """This piece of values that broadcast against the parts of an array's whole map."""
        taken, gone = self.division.parts_taken(path, self.takes)
        for part, own in taken.items():
            values = values.take(own, part) if values.shape[part] > 1 else values
        return values.squeeze(tuple(gone))

    def __repr__(self) -> str:
        return repr(self.takes)
