"""Says which arrays share an axis that a job cuts, flips or joins, where the file may not say.

Beyond what the file records (see `shared_axes.py`), two arrays share an axis to which their
patterns give one name: W of `images` with `NHWC:NCHW`, and of `masks` with `NHW:NHW`. There is one
guess: axis 0 is shared with every unnamed first axis of its length, as labels go with images.
Any other unnamed axis of that length may be the same axis or not, so the user has to say.
"""

from __future__ import annotations

import glob
import itertools
import string
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import cached_property

from tpose.axes.arrange import arrange
from tpose.axes.names import describe
from tpose.axes.words import REST
from tpose.core.errors import UsageError, listing
from tpose.core.model import Dataset, Names
from tpose.core.options import AXES, RULE
from tpose.datasets.select.rules import Rule, fitted
from tpose.datasets.select.shared_axes import AxisOf, SharedAxes, is_unnamed

_MOST_OFFERED = 4  # arrays for which one message spells out rules


class Sharing:
    """Which axes of the arrays of a job go together, given its `rules`.

    `shared` may be that of a whole source, of which `dataset` is a part.
    """

    def __init__(
        self, dataset: Dataset, rules: Sequence[Rule], shared: SharedAxes | None = None
    ) -> None:
        self._dataset, self._rules = dataset, rules
        self._shared = shared or SharedAxes(dataset)
        followers = dataset.relations.cut_followers
        self._arrays = {p: info for p, info in dataset.arrays.items() if p not in followers}

    @cached_property
    def fits(self) -> dict[str, Rule]:
        """The order or the rule that takes each array, before any cut."""
        return fitted(self._dataset, self._rules)

    def is_kept(self, path: str) -> bool:
        """Whether an array's own rule is `...`, which leaves it as it is."""
        rule = self.fits.get(path)
        return rule is not None and rule.glob is not None and rule.order.keeps

    def largest(self, ranks: Mapping[str, int]) -> list[str]:
        """What a number is for where no order says: the arrays of the highest of these ranks."""
        highest = max(ranks.values())
        found = [path for path, rank in ranks.items() if rank == highest]
        return [path for path in found if not self.is_kept(path)] or found

    def is_named_by_axes(self, axis: AxisOf, name: str | None) -> bool:
        """Whether it is the pattern of `--axes`, and not a rule, that gives an axis this name."""
        rule, labels = self.fits.get(axis[0]), self._labels.get(axis[0], ())
        return rule is not None and rule.glob is None and labels[axis[1] : axis[1] + 1] == (name,)

    @cached_property
    def _labels(self) -> dict[str, Names]:
        """What the pattern of each array calls its axes."""
        return {
            path: _labels(rule, len(self._arrays[path].true_shape))
            for path, rule in self.fits.items()
            if rule.order.pattern and path in self._arrays
        }

    def along(self, axes: Sequence[AxisOf], *, by_patterns: bool = True) -> list[AxisOf]:
        """These axes, and all that are known to be the same.

        Where a number stands for axes that patterns call differently, it counts in the array of the
        highest rank. Patterns do not count if they describe what an index leaves of the arrays.
        """
        if by_patterns and self._labels and axes:
            ranks = {path: self._rank(path) for path, _ in axes}
            highest = max(ranks.values())
            leading = [each for each in axes if ranks[each[0]] == highest]
            names = {(name, self._length(each)) for each in leading for name in self._names(each)}
            following = {
                path: axis
                for path, labels in self._labels.items()
                for axis, label in enumerate(labels)
                if ranks.get(path) != highest and (label, self._length((path, axis))) in names
                if self._is_unnamed((path, axis))
            }
            axes = [*(each for each in axes if each[0] not in following), *following.items()]
        packed = [(p, n) for p, n in axes if p in self._arrays and self._arrays[p].packed_shape]
        same = packed + self._shared.same_as(each for each in axes if each not in packed)
        return [each for each in same if each[0] in self._arrays]

    def guessed(self, leading: Iterable[AxisOf], known: Iterable[AxisOf]) -> list[AxisOf]:
        """The first axes that go with those of `leading`, in arrays that have no `known` axis."""
        lengths, own = {self._length(each) for each in leading if each[1] == 0}, dict(known)
        return [
            (path, 0)
            for path, info in (self._arrays.items() if lengths else ())
            if path not in own and info.ndim and info.packed_shape is None
            if is_unnamed(info.names[0]) and info.shape[0] in lengths
            if not self._shared.describes(path) and not self.is_kept(path)
        ]

    def check_others(
        self,
        axes: Sequence[AxisOf],
        action: str,
        *,
        taken: Mapping[str, Rule] | None = None,
        number: int | None = None,
        name: str | None = None,
        dropped: Container[AxisOf] = (),
        among: Container[str] | None = None,
        one_based: bool = False,
    ) -> None:
        """Refuse a job in which another array may or may not have the axis that `action` changes.

        The orders in `taken` fit what is left once the `dropped` axes are gone. The user may have
        given the axis by `number`, or by a pattern's `name` for it, such as "W" or "(tp=2 o)".
        If the job writes only some arrays, they are `among`.
        """
        taken = self.fits if taken is None else taken
        leaders: dict[int, AxisOf] = {}
        for each in axes:
            leaders.setdefault(self._length(each), each)
        own = dict(axes)
        unclear: dict[str, AxisOf] = {}  # with the axis that each array may share
        for path, info in self._arrays.items():
            rule = taken.get(path)
            is_taken = rule is not None and (rule.glob is not None or not rule.order.keeps)
            if path in own or is_taken or (among is not None and path not in among):
                continue
            for axis, length in enumerate(info.true_shape):
                if length > 1 and length in leaders and self._is_unknown((path, axis)):
                    unclear.setdefault(path, leaders[length])
        if not unclear:
            return
        offered, leader = list(unclear)[:_MOST_OFFERED], next(iter(unclear.values()))
        has_axes = any(rule.glob is None and rule.order.typed for rule in self._rules)
        orders: dict[str, str | None] = {}
        for path in offered:
            orders |= self._orders(path, unclear[path], number, name, dropped, one_based=one_based)
        follow = " ".join(_rule(path, str(order)) for path, order in orders.items())
        if number is not None and not has_axes and not _moves(taken.get(leader[0])):
            follow += f" {AXES(REST)}"  # or else the number would be for the new rules alone
        if not all(orders.values()):
            follow = self._by_name(offered, leader, is_index=bool(dropped))
        stay = " ".join(_rule(path, REST) for path in offered)
        if len(unclear) > len(offered):
            follow += ", and such rules for the others"
            stay = (
                f"{stay}, and such rules for the others,"
                if has_axes
                else RULE(f"*={REST}", quoted=True)
            )
        infos = {path: self._arrays[path] for path in unclear}
        shown = [f"{path} {describe(info.true_shape, info.names)}" for path, info in infos.items()]
        raise UsageError(
            f"{action} an axis of length {self._length(leader)} in {leader[0]}, and nothing says "
            f"whether that is an axis of {listing(shown, _MOST_OFFERED)} too.",
            f"If it is, add {follow}; if not, add {stay} for no change there.",
        )

    def _orders(
        self,
        path: str,
        leader: AxisOf,
        number: int | None,
        name: str | None,
        dropped: Container[AxisOf],
        *,
        one_based: bool,
    ) -> dict[str, str | None]:
        """The rules that make an array share the leader's axis, and change nothing else."""
        shape, length = self._arrays[path].true_shape, self._length(leader)
        left = [axis for axis in range(len(shape)) if (path, axis) not in dropped]
        candidates = [n for n in left if shape[n] == length and self._is_unknown((path, n))]
        theirs = [(leader[0], axis) for axis in range(self._rank(leader[0]))]
        names = {axis: next(filter(str.isidentifier, self._names(axis)), None) for axis in theirs}
        used = {name, *names.values(), *(x for labels in self._labels.values() for x in labels)}
        fresh = (letter for letter in string.ascii_lowercase if letter not in used)
        orders: dict[str, str | None] = {}
        is_index = any(axis in dropped for axis in theirs)
        if not (name := name or (None if is_index else names[leader])):
            if number is not None and number + len(shape) * (number < 0) in candidates:
                rank = len(left) - (leader in dropped)
                return {path: ",".join(str(axis + one_based) for axis in range(rank)) or None}
            order = self._plain_order(leader[0])
            if is_index or order is None or len(shape) >= len(theirs):
                return {path: None}
            names = {axis: known or next(fresh, f"a{axis[1]}") for axis, known in names.items()}
            name, own = names[leader], list(map(str, names.values()))
            orders[leader[0]] = _pattern(own, [own[axis] for axis in order])
        # The array's axes are most likely the leader's, in their order, with some left out.
        rest = iter(theirs)
        like = {n: next((a for a in rest if self._length(a) == shape[n]), None) for n in left}
        shared = next((n for n in candidates if like[n] == leader), candidates[0])
        labels = []
        for axis, other in like.items():
            label = names[other] if other and other != leader else None
            label = label if self._is_unnamed((path, axis)) else self._names((path, axis))[0]
            label = label if label and label.isidentifier() else next(fresh, f"b{axis}")
            labels.append(str(name) if axis == shared else label)
        return orders | {path: _pattern(labels, labels)}

    def _by_name(self, paths: list[str], leader: AxisOf, *, is_index: bool) -> str:
        """The way on where a number cannot stand for the axis in all arrays."""
        path, axis = leader
        own = [(path, n) for n in range(self._rank(path))]
        order = None if is_index and _moves(self.fits.get(path)) else self._plain_order(path)
        if order is None or any(map(self._names, own)):
            return "rules whose patterns give the axis one name in both, and use that name"
        used = {name for labels in self._labels.values() for name in labels}
        letters = (letter for letter in string.ascii_lowercase if letter not in used)
        fresh = itertools.chain(letters, (f"a{number}" for number in itertools.count()))
        labels = [next(fresh) for _ in own]
        rules = [_rule(path, _pattern(labels, [labels[n] for n in order]))]
        for other in paths:
            theirs = [(other, n) for n in range(self._rank(other))]
            alike = (e for e in theirs if self._length(e) == self._length(leader))
            shared = next(filter(self._is_unknown, alike), None)
            names = [
                labels[axis] if each == shared else next(iter(self._names(each)), next(fresh))
                for each in theirs
            ]
            rules.append(_rule(other, _pattern(names, names)))
        return f"{' '.join(rules)}, and write {labels[axis]} in place of the axis's number"

    def _plain_order(self, path: str) -> Sequence[int] | None:
        """The permutation of an array that has no rule of its own, if that is all it undergoes."""
        info, rule = self._arrays[path], self.fits.get(path)
        if rule is None:
            return range(self._rank(path))
        axis_map = arrange(rule.order, info.true_shape, info.true_names)
        is_plain = rule.glob is None and not axis_map.added and not axis_map.reshapes
        return list(axis_map.permutation) if is_plain else None

    def _rank(self, path: str) -> int:
        return len(self._dataset.arrays[path].true_shape)

    def _length(self, axis: AxisOf) -> int:
        return self._dataset.arrays[axis[0]].true_shape[axis[1]]

    def _names(self, axis: AxisOf) -> list[str]:
        """What the file calls an axis, and then what its pattern does."""
        path, number = axis
        info = self._dataset.arrays[path]
        both = () if info.packed_shape else info.names, self._labels.get(path, ())
        return [name for names in both for name in names[number : number + 1] if name]

    def _is_unnamed(self, axis: AxisOf) -> bool:
        info = self._arrays[axis[0]]
        return info.packed_shape is not None or is_unnamed(info.names[axis[1]])

    def _is_unknown(self, axis: AxisOf) -> bool:
        """Whether neither a name nor a convention says what an axis is."""
        path, number = axis
        is_pinned = path in self._dataset.relations.pinned and number == self._rank(path) - 1
        return self._is_unnamed(axis) and not is_pinned and not self._shared.is_linked(axis)


def _labels(rule: Rule, rank: int) -> Names:
    labels = rule.order.labels or ()
    if REST not in labels:
        return tuple(label or None for label in labels) if len(labels) == rank else ()
    rest = [None] * (rank - len(labels) + 1)
    return tuple(x or None for label in labels for x in (rest if label == REST else [label]))


def _pattern(left: list[str], right: list[str]) -> str:
    if all(len(label) == 1 for label in left):
        return f"{''.join(left)}:{''.join(right)}"
    return f"{' '.join(left)} -> {' '.join(right)}"


def _moves(rule: Rule | None) -> bool:
    return rule is not None and not rule.order.keeps


def _rule(path: str, order: str) -> str:
    return RULE(f"{glob.escape(path)}={order}", quoted=True)
