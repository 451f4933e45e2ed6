"""Decides what `--slice`, `--range` and `--flip` take from each array of a dataset.

A name is for every array that has an axis of that name. A number, a slice by position, or a name on
the left of a pattern is for the arrays that the order fits, and spreads from them to the axes that
are the same (see `shared_axes.py`). Axis 0 also spreads to an unnamed first axis of equal length,
as labels go with images.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from tpose.axes.axis_map import AxisMap
from tpose.axes.cuts import Cut, Flip, Interval, NewAxis
from tpose.axes.names import describe, match_name
from tpose.axes.selection import Placed, Subject, place_labels, selection
from tpose.axes.words import REST
from tpose.core.errors import TposeError, UsageError, brief, listing
from tpose.core.frozen import frozen
from tpose.core.model import ArrayInfo, Dataset, Node
from tpose.core.options import AXES, EXTRACT, FLIP, RANGE, SLICE
from tpose.datasets.select.rules import Rule, axis_names, fitted, subject_of
from tpose.datasets.select.shared_axes import AxisOf, SharedAxes

Locate = Callable[[Subject, AxisOf, Cut], range]
"""Gives the positions that a `--range` takes along an axis."""


@frozen
class Scope:
    """The arrays that a job writes, of the source that messages call `label`."""

    dataset: Dataset
    label: str
    shared: SharedAxes  # of the whole source, whose coordinates a job need not write

    def subject(self, path: str) -> Subject:
        """An array as messages show it. The items of a packed type have no names for their axes."""
        info = self.dataset.arrays[path]
        names = info.names if info.packed_shape is None else (None,) * len(info.true_shape)
        return Subject(subject_of(self.label, path), info.true_shape, names)

    @functools.cached_property
    def arrays(self) -> dict[str, ArrayInfo]:
        """The arrays that a cut may be for."""
        followers = self.dataset.relations.cut_followers
        return {p: info for p, info in self.dataset.arrays.items() if p not in followers}


def cut_arrays(
    scope: Scope, cuts: Sequence[Cut], rules: Sequence[Rule], locate: Locate
) -> tuple[dict[str, AxisMap], list[Rule]]:
    """The selection from each array that is cut, and the rules for what is left of the arrays."""
    patterns = filter(None, (rule.order.pattern for rule in rules))
    labels = [name for pattern in patterns for name in pattern.source_names]
    placer = _Placer(scope, labels)
    numbered, labelled, dropped = [], [], set[str]()
    for cut in cuts:
        if cut.axis == REST and cut.take == slice(None):
            continue
        if isinstance(cut.axis, int):
            numbered.append(cut)
        elif label := _pattern_label(cut.axis, scope, labels):
            labelled.append(replace(cut, axis=label))
        elif (name := placer.by_name(cut)) and isinstance(cut.take, int):
            dropped.add(name)
    rules = [_without(rule, dropped, scope) for rule in rules]
    if numbered or labelled:
        meant = _meant(scope, placer.placed, numbered, rules)
        for cut in numbered:
            placer.by_number(cut, meant)
        placer.by_labels(labelled, meant)
        rules = [_after_labels(rule, labelled, meant) for rule in rules]
    selections = {}
    for path, placed in placer.placed.items():
        subject = scope.subject(path)
        axis_map = selection(subject, placed, functools.partial(_located, locate, subject, path))
        if axis_map.changes and scope.arrays[path].packed_shape is not None:
            raise TposeError(
                f"{subject.label} has the type {scope.arrays[path].type_name}, whose items may "
                "not be whole bytes, so it cannot be cut.",
                f"Choose the other arrays with {EXTRACT}.",
            )
        selections[path] = axis_map
    return selections, rules


def _located(locate: Locate, subject: Subject, path: str, axis: int, cut: Cut) -> range:
    return locate(subject, (path, axis), cut)


def _pattern_label(typed: str, scope: Scope, labels: list[str]) -> str | None:
    """The name on the left of a pattern that is meant, unless a recorded name matches as well."""
    recorded = match_name(typed, axis_names(scope.arrays.values()))
    label = match_name(typed, labels)
    return None if recorded == typed or (recorded and label != typed) else label


def _without(rule: Rule, names: set[str], scope: Scope) -> Rule:
    """A rule may still name an axis that an integer has removed."""
    if not (pattern := rule.order.pattern):
        return replace(rule, order=rule.order.without(names))
    folded = {name.casefold() for name in names}
    if not (labels := {label for label in pattern.labels if label.casefold() in folded}):
        return rule
    having = (path for path, info in scope.arrays.items() if names.intersection(info.names))
    return replace(rule, order=rule.order.without(labels), only=frozenset(having))


def _after_labels(rule: Rule, cuts: Sequence[Cut], meant: Mapping[str, Rule | None]) -> Rule:
    """A pattern describes the source, so it changes with the axes that are cut by its names."""
    if not (pattern := rule.order.pattern):
        return rule
    lengths = dict(pattern.lengths)
    sliced = {str(cut.axis): cut.take for cut in cuts if isinstance(cut.take, slice)}
    shorter = {n: len(range(lengths[n])[take]) for n, take in sliced.items() if n in lengths}
    dropped = {str(cut.axis) for cut in cuts if isinstance(cut.take, int)}
    order = replace(rule.order, pattern=pattern.with_lengths(shorter).without(dropped))
    if not dropped.intersection(pattern.source_names):
        return replace(rule, order=order)
    return replace(rule, order=order, only=frozenset(p for p, own in meant.items() if own == rule))


def _meant(
    scope: Scope, named: Mapping[str, list[Placed]], numbered: list[Cut], rules: Sequence[Rule]
) -> dict[str, Rule | None]:
    """The arrays that an order would fit once they are cut; else those of the highest rank."""
    trial: dict[str, Node] = {}
    for path in scope.arrays:
        subject = scope.subject(path)
        if all(map(subject.has_axis_of, numbered)):
            placed = [*named.get(path, ()), *(Placed(c, subject.axis_of(c)) for c in numbered)]
            trial[path] = _with_axes_left(scope.arrays[path], subject, placed)
    others = {p: node for p, node in scope.dataset.nodes.items() if p not in scope.dataset.arrays}
    fits = fitted(replace(scope.dataset, nodes=others | trial), rules)
    if len(scope.arrays) == 1:  # it must fit the order, and a message will say why it does not
        last = rules[-1] if rules and rules[-1].glob is None else None
        return {path: fits.get(path, last) for path in scope.arrays}
    pinned = scope.dataset.relations.pinned
    data = [p for p in scope.arrays if not scope.shared.describes(p) and p not in pinned]
    data = data or list(scope.arrays)
    ordered: dict[str, Rule | None] = {
        path: rule
        for path, rule in fits.items()
        if not rule.order.keeps and (rule.glob is not None or not scope.shared.describes(path))
    }
    if ordered and not any(rule.glob is None and rule.order.keeps for rule in rules):
        return ordered
    ranks = {path: len(scope.arrays[path].true_shape) for path in data}
    highest = max(ranks.values())
    return dict.fromkeys(path for path in data if ranks[path] == highest) | ordered


def _with_axes_left(info: ArrayInfo, subject: Subject, placed: list[Placed]) -> ArrayInfo:
    """An array with the rank and the names that it will have, which decide what order fits it."""
    dropped = {each.axis for each in placed if isinstance(each.cut.take, int)}
    added = sum(isinstance(each.cut.take, NewAxis) for each in placed)
    kept = [axis for axis in range(len(subject.shape)) if axis not in dropped]
    shape = (*(subject.shape[axis] for axis in kept), *[1] * added)
    return ArrayInfo(shape, info.dtype, (*(subject.names[axis] for axis in kept), *[None] * added))


class _Placer:
    """Collects the cuts of each array. `labels` are the names on the left of the patterns."""

    def __init__(self, scope: Scope, labels: list[str]) -> None:
        self._scope, self._labels = scope, labels
        self.placed: dict[str, list[Placed]] = {}

    def by_name(self, cut: Cut) -> str | None:
        """Place a cut by the name of an axis, which is returned, or by that of a coordinate."""
        scope, typed = self._scope, str(cut.axis)
        name = match_name(typed, axis_names(scope.arrays.values()))
        axes = [
            (path, axis)
            for path, info in scope.arrays.items()
            for axis, each in enumerate(info.names)
            if name and each == name
        ]
        axes = axes or [(path, 0) for path in scope.shared.coordinates_called(typed)]
        if not self._spread(Placed(cut, 0), axes):
            raise self._unknown_name(cut)
        return name

    def by_number(self, cut: Cut, meant: Iterable[str]) -> None:
        subjects = {path: self._scope.subject(path) for path in meant}
        axes = [(path, subject.axis_of(cut)) for path, subject in subjects.items()]
        if isinstance(cut.take, NewAxis):
            places = {subjects[path].shape: axis for path, axis in axes}
            for path, info in self._scope.arrays.items():
                # An array of errors, say, must keep the shape of its signal.
                is_meant = path in subjects or self._scope.shared.describes(path)
                if is_meant and info.true_shape in places:
                    self.placed.setdefault(path, []).append(Placed(cut, places[info.true_shape]))
        elif cut.take != slice(None):
            called = list(dict.fromkeys(filter(None, (subjects[p].names[n] for p, n in axes))))
            if len(called) > 1:
                examples = {Flip: (FLIP, ""), Interval: (RANGE, "=30..60")}
                option, value = examples.get(type(cut.take), (SLICE, "=0:10"))
                raise UsageError(
                    f"{cut.text} means different axes in {self._scope.label}: {listing(called)}.",
                    f"Name the axis, as in {option(brief(called[0]) + value)}.",
                )
            self._spread(Placed(cut, 0), self._with_unnamed_first(axes))

    def by_labels(self, cuts: list[Cut], meant: Mapping[str, Rule | None]) -> None:
        found: dict[Placed, list[AxisOf]] = {}
        for path, rule in meant.items() if cuts else ():
            if rule and (pattern := rule.order.pattern):
                subject, others = self._scope.subject(path), self.placed.get(path, [])
                for each in place_labels(subject, cuts, pattern, rule.order.text, others):
                    found.setdefault(replace(each, axis=0), []).append((path, each.axis))
        for each, axes in found.items():
            self._spread(each, self._with_unnamed_first(axes))
        for cut in cuts:
            if not any(each.cut is cut for each in found):
                raise UsageError(
                    f"{cut.text} names an axis of a pattern that fits no array of "
                    f"{self._scope.label}.",
                    f"It has {self._shown_arrays()}.",
                )

    def _with_unnamed_first(self, axes: list[AxisOf]) -> list[AxisOf]:
        scope, own = self._scope, {path for path, _ in axes}
        lengths = {scope.subject(path).shape[0] for path, axis in axes if axis == 0}
        return axes + [
            (path, 0)
            for path, info in scope.arrays.items()
            if path not in own and info.ndim and info.packed_shape is None
            if info.names[0] is None and info.shape[0] in lengths
            if not scope.shared.describes(path)
        ]

    def _spread(self, placed: Placed, axes: list[AxisOf]) -> bool:
        """Put a cut on these axes and on all that are the same. Says whether any is written."""
        scope = self._scope
        packed = [(p, n) for p, n in axes if p in scope.arrays and scope.arrays[p].packed_shape]
        same = packed + scope.shared.same_as(each for each in axes if each not in packed)
        written = [(path, axis) for path, axis in same if path in scope.arrays]
        for path, axis in written:
            self.placed.setdefault(path, []).append(replace(placed, axis=axis))
        return bool(written)

    def _shown_arrays(self) -> str:
        """The shapes of the first few arrays, without the coordinates if there are others."""
        scope = self._scope
        paths = [path for path in scope.arrays if not scope.shared.describes(path)] or scope.arrays
        infos = {path or "/": scope.arrays[path] for path in paths}
        return listing([f"{path} {describe(i.shape, i.names)}" for path, i in infos.items()], 4)

    def _unknown_name(self, cut: Cut) -> UsageError:
        scope, name = self._scope, brief(cut.axis)
        known = axis_names(scope.arrays.values())
        if len(scope.arrays) > 1:
            known += [each for each in scope.shared.coordinate_names() if self._is_written(each)]
            cause = f"no array of {scope.label} has as an axis: {self._shown_arrays()}"
        else:
            subject = scope.subject(next(iter(scope.arrays)))
            cause = f"is no axis of {subject.label}: {describe(subject.shape, subject.names)}"
        known = list(dict.fromkeys(known + self._labels))
        return UsageError(
            f"{cut.text} names {name!r}, which {cause}.",
            f"The axes are {listing(known, 30)}; a number works too."
            if known
            else f"It records no names: give a number, or name the axes as in {AXES('NCHW:NHWC')}.",
        )

    def _is_written(self, coordinate: str) -> bool:
        scope = self._scope
        return any(path in scope.arrays for path in scope.shared.coordinates_called(coordinate))
