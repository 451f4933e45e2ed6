"""Decides what `--slice`, `--range`, `--flip` and `--shuffle` take from each array of a dataset.

A name is for every array that has an axis of that name. A number, a slice by position, or a name on
the left of a pattern is for the arrays that the order fits, and spreads from them to the axes that
are the same (see `sharing.py`).
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

from tpose.axes.axis_map import AxisMap
from tpose.axes.cuts import Bin, Cut, Flip, NewAxis, Shuffle
from tpose.axes.lists import Listing
from tpose.axes.names import describe, match_name
from tpose.axes.selection import Placed, Subject, place_labels, selection
from tpose.axes.words import REST
from tpose.core.errors import TposeError, UsageError, brief, listing
from tpose.core.frozen import frozen, replace
from tpose.core.model import ArrayInfo, Dataset, Node
from tpose.core.options import AXES, BIN, EXTRACT, FLIP, RANGE, SHUFFLE, SLICE
from tpose.core.positions import Picked
from tpose.datasets.select.placed import axis_of_coordinate
from tpose.datasets.select.rules import Rule, axis_names, fitted, subject_of
from tpose.datasets.select.shared_axes import AxisOf, SharedAxes, is_unnamed
from tpose.datasets.select.sharing import Sharing

_VERBS: dict[type, str] = {Flip: "flips", Bin: "bins"}

Locate = Callable[[Subject, AxisOf, Cut], range | Picked]
"""Gives the positions that a `--range` takes along an axis."""


@frozen
class Scope:
    """The arrays that a job writes, of the source that messages call `label`."""

    dataset: Dataset
    label: str
    shared: SharedAxes  # of the whole source, whose coordinates a job need not write
    is_trial: bool = False  # whether only the ranks matter, so that unclear axes are let pass

    def subject(self, path: str) -> Subject:
        """An array as messages show it."""
        info = self.dataset.arrays[path]
        return Subject(subject_of(self.label, path), info.true_shape, info.true_names)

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
    # A pattern describes what is left once an index by number has dropped or added axes.
    by_patterns = not any(isinstance(cut.axis, int) and _changes_rank(cut) for cut in cuts)
    sharing = Sharing(scope.dataset, rules, scope.shared)
    placer = _Placer(scope, labels, sharing, by_patterns=by_patterns)
    numbered, labelled, dropped = [], [], set[str]()
    for cut in cuts:
        if cut.axis == REST and cut.take == slice(None):
            continue
        if isinstance(cut.axis, int):
            numbered.append(cut)
        elif label := _pattern_label(cut.axis, scope, labels):
            labelled.append(replace(cut, axis=label))
        elif (name := placer.by_name(cut)) and cut.drops_axis:
            dropped.add(name)
    rules = [_without(rule, dropped, placer.placed) for rule in rules]
    if numbered or labelled:
        meant = _meant(scope, placer.placed, numbered, rules, sharing)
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
    if len(scope.arrays) > 1 and not scope.is_trial:
        placer.check_others(selections, rules)
    return selections, rules


def _changes_rank(cut: Cut) -> bool:
    return cut.drops_axis or isinstance(cut.take, NewAxis)


def _located(locate: Locate, subject: Subject, path: str, axis: int, cut: Cut) -> range | Picked:
    return locate(subject, (path, axis), cut)


def _pattern_label(typed: str, scope: Scope, labels: list[str]) -> str | None:
    """The name on the left of a pattern that is meant, unless a recorded name matches as well."""
    recorded = match_name(typed, axis_names(scope.arrays.values()))
    label = match_name(typed, labels)
    return None if recorded == typed or (recorded and label != typed) else label


def _without(rule: Rule, names: set[str], placed: Mapping[str, list[Placed]]) -> Rule:
    """A rule may still name an axis that an integer has removed."""
    if not (pattern := rule.order.pattern):
        return replace(rule, order=rule.order.without(names))
    folded = {name.casefold() for name in names}
    if not (labels := {label for label in pattern.labels if label.casefold() in folded}):
        return rule
    having = (path for path, own in placed.items() if any(_changes_rank(x.cut) for x in own))
    return replace(rule, order=rule.order.without(labels), only=frozenset(having))


def _after_labels(rule: Rule, cuts: Sequence[Cut], meant: Mapping[str, Rule | None]) -> Rule:
    """A pattern describes the source, so it changes with the axes that are cut by its names."""
    if not (pattern := rule.order.pattern):
        return rule
    lengths = dict(pattern.lengths)
    sliced = {str(cut.axis): cut.take for cut in cuts if isinstance(cut.take, slice)}
    shorter = {n: len(range(lengths[n])[take]) for n, take in sliced.items() if n in lengths}
    listed = ((str(cut.axis), cut.take) for cut in cuts if isinstance(cut.take, Listing))
    shorter |= {name: len(take.positions) for name, take in listed if name in lengths}
    dropped = {str(cut.axis) for cut in cuts if cut.drops_axis}
    order = replace(rule.order, pattern=pattern.with_lengths(shorter).without(dropped))
    if not dropped.intersection(pattern.source_names):
        return replace(rule, order=order)
    return replace(rule, order=order, only=frozenset(p for p, own in meant.items() if own == rule))


def _meant(
    scope: Scope,
    named: Mapping[str, list[Placed]],
    numbered: list[Cut],
    rules: Sequence[Rule],
    sharing: Sharing,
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
    return dict.fromkeys(sharing.largest(ranks)) | ordered


def _with_axes_left(info: ArrayInfo, subject: Subject, placed: list[Placed]) -> ArrayInfo:
    """An array with the rank and the names that it will have, which decide what order fits it."""
    dropped = {each.axis for each in placed if each.cut.drops_axis}
    added = sum(isinstance(each.cut.take, NewAxis) for each in placed)
    kept = [axis for axis in range(len(subject.shape)) if axis not in dropped]
    shape = (*(subject.shape[axis] for axis in kept), *[1] * added)
    return ArrayInfo(shape, info.dtype, (*(subject.names[axis] for axis in kept), *[None] * added))


def _is_cut(selection: AxisMap, axis: int) -> bool:
    """Whether a selection takes anything but all the positions of an axis, in their order."""
    steps = (selection.ranges, selection.part_cuts)
    return any(each[axis] is not None for each in steps if each)


class _Placer:
    """Collects the cuts of each array. `labels` are the names on the left of the patterns."""

    def __init__(
        self, scope: Scope, labels: list[str], sharing: Sharing, *, by_patterns: bool
    ) -> None:
        self._scope, self._labels, self._sharing = scope, labels, sharing
        self._by_patterns = by_patterns
        self.placed: dict[str, list[Placed]] = {}
        self._reached: dict[Cut, dict[AxisOf, Placed]] = {}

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
        if cut.is_by_value:
            found = ((p, axis_of_coordinate(i, typed, name)) for p, i in scope.arrays.items())
            axes = [(path, axis) for path, axis in found if axis is not None] or axes
        guessing = [each for each in axes if name and self._sharing.is_named_by_axes(each, name)]
        if not self._spread(Placed(cut, 0), axes, guessing):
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
            names = dict.fromkeys(subjects[path].names[axis] for path, axis in axes)
            called = [name for name in names if name and not is_unnamed(name)]
            if len(called) > 1:
                usual = (RANGE, "=30..60") if cut.is_by_value else (SLICE, "=0:10")
                option, value = {Flip: (FLIP, ""), Shuffle: (SHUFFLE, ""), Bin: (BIN, "=2")}.get(
                    type(cut.take), usual
                )
                raise UsageError(
                    f"{cut.text} means different axes in {self._scope.label}: {listing(called)}.",
                    f"Name the axis, as in {option(brief(called[0]) + value)}.",
                )
            self._spread(Placed(cut, 0), axes, axes)

    def by_labels(self, cuts: list[Cut], meant: Mapping[str, Rule | None]) -> None:
        found: dict[Placed, list[AxisOf]] = {}
        for path, rule in meant.items() if cuts else ():
            if rule and (pattern := rule.order.pattern):
                subject, others = self._scope.subject(path), self.placed.get(path, [])
                for each in place_labels(subject, cuts, pattern, rule.order.text, others):
                    found.setdefault(replace(each, axis=0), []).append((path, each.axis))
        axes_of_others: dict[Cut, list[AxisOf]] = {}
        for each, axes in found.items():
            axes_of_others.setdefault(each.cut, []).extend(axes)
        for each, axes in found.items():
            guessing = [axis for axis in axes if (rule := meant[axis[0]]) and rule.glob is None]
            self._spread(each, axes, guessing, axes_of_others.get(each.cut, []))
        for cut in cuts:
            if not any(each.cut is cut for each in found):
                raise UsageError(
                    f"{cut.text} names an axis of a pattern that fits no array of "
                    f"{self._scope.label}.",
                    f"It has {self._shown_arrays()}.",
                )

    def _spread(
        self,
        placed: Placed,
        axes: list[AxisOf],
        guessing: list[AxisOf],
        labelled: Sequence[AxisOf] = (),
    ) -> bool:
        """Put a cut on these axes and on all that are the same. Says whether any is written.

        Axes in `guessing` reach unnamed first axes too. Patterns have named all in `labelled`.
        """
        sharing, written = self._sharing, all(path in self._scope.arrays for path, _ in axes)
        same = sharing.along(axes, by_patterns=self._by_patterns and written and not labelled)
        leading = set(guessing).intersection(same)
        same += sharing.along(sharing.guessed(leading, [*same, *labelled]), by_patterns=False)
        for path, axis in dict.fromkeys(same):
            self.placed.setdefault(path, []).append(replace(placed, axis=axis))
            self._reached.setdefault(placed.cut, {}).setdefault((path, axis), placed)
        return bool(same)

    def check_others(self, selections: Mapping[str, AxisMap], rules: Sequence[Rule]) -> None:
        """Refuse a cut that may be meant for an array that it does not reach."""
        arrays = self._scope.arrays
        selected = {path: each.apply(arrays[path]) for path, each in selections.items()}
        taken = fitted(self._scope.dataset.updated(selected), rules)
        indexes = (cut for cut in self._reached if isinstance(cut.axis, int) and _changes_rank(cut))
        dropped = {axis for cut in indexes for axis in self._reached[cut]}
        for cut, reached in self._reached.items():
            if not any(_is_cut(selections[path], axis) for path, axis in reached):
                continue
            first = next(iter(reached.values()))
            lengths = dict(first.lengths)
            parts = (f"{part}={lengths[part]}" if part in lengths else part for part in first.parts)
            self._sharing.check_others(
                list(reached),
                f"{cut.text} {_VERBS.get(type(cut.take), 'cuts')}",
                taken=taken,
                number=cut.axis if isinstance(cut.axis, int) else None,
                name=f"({' '.join(parts)})" if first.part else "".join(first.parts) or None,
                dropped=dropped,
                one_based=cut.one_based,
            )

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
