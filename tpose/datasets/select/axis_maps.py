"""Decides the `AxisMap` of each array: first what is selected from it, and then its order.

The code for cuts is imported only for a job that has some, so that a plain job starts sooner.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tpose import formats
from tpose.axes.arrange import arrange
from tpose.axes.axis_map import AxisMap, unchanged
from tpose.axes.cuts import Cut, Flip
from tpose.axes.parse import KEEP, REVERSE, Order
from tpose.axes.words import NEW
from tpose.core.errors import UsageError, brief, listing
from tpose.core.frozen import frozen, replace
from tpose.core.model import Dataset, parent
from tpose.core.options import AXES, FLIP
from tpose.core.relations import Relations
from tpose.datasets.request import Request
from tpose.datasets.select.following import (
    with_implied_cuts,
    with_linked_cuts,
    with_related_orders,
    with_shared_names,
    without_clashing_names,
)
from tpose.datasets.select.named_arrays import check_readable
from tpose.datasets.select.rules import Rule, arrange_all, axis_names, subject_of
from tpose.datasets.sources import Sources
from tpose.formats.base import Source


@frozen
class Arranger:
    """Applies a request to the arrays of an open source."""

    request: Request
    source: Source
    sources: Sources  # what `source` was opened from

    def alone(self, dataset: Dataset, name: str) -> AxisMap:
        """One array by itself must fit the order that is given."""
        if self.request.piece:
            return self.request.piece.maps()[name]
        self._check_has_order(dataset, name)
        lone = replace(dataset, nodes={name: dataset.arrays[name]}, relations=Relations())
        selections, rules = self._selections(lone, dataset)
        label = self._label_after(dataset, selections)
        axis_map = self._order_of_one(_selected(dataset, selections), name, label, rules)
        axis_map = axis_map.after(selections[name]) if name in selections else axis_map
        return self._reduced(dataset, {name: axis_map})[name]

    def together(self, dataset: Dataset, everything: Dataset) -> dict[str, AxisMap]:
        """Every array of `dataset`, a part of `everything`. An order is for those that it fits."""
        if self.request.piece:
            return self.request.piece.maps()
        only = next(iter(dataset.arrays)) if len(dataset.arrays) == 1 else None
        request, storage = self.request, self.request.storage
        is_dataset = only is None or formats.traits(dataset).dimensions
        is_rechunked = storage.chunks or storage.shards or storage.compress
        if is_dataset and is_rechunked and not request.all_rules:
            return replace(self, request=replace(request, order=KEEP)).together(dataset, everything)
        self._check_has_order(dataset, only)
        # An array that `--extract` has left out may be what shows that an axis is free to move.
        pinned = dataset.relations.pinned & everything.relations.pinned
        dataset = replace(dataset, relations=replace(dataset.relations, pinned=pinned))
        selections, rules = self._selections(dataset, everything)
        if selections:
            linked = with_linked_cuts(dataset, selections)
            selections = with_implied_cuts(dataset, linked, self.source)
        selected, label = _selected(dataset, selections), self._label_after(dataset, selections)
        if only is None:
            passed_over = selected.relations.order_followers | _unsplit_coordinates(selected, rules)
            axis_maps, ruled = arrange_all(selected, rules, label, passed_over)
        else:
            axis_maps, ruled = {only: self._order_of_one(selected, only, label, rules)}, set()
        found = with_related_orders(selected, axis_maps, ruled)
        every = {path: found.get(path) or unchanged(i.names) for path, i in selected.arrays.items()}
        every |= {path: every[path].after(axis_map) for path, axis_map in selections.items()}
        if selections:
            every = self._reduced(dataset, without_clashing_names(dataset, every))
        return with_shared_names(dataset, every, self.request.all_rules, ruled)

    def _reduced(self, dataset: Dataset, axis_maps: dict[str, AxisMap]) -> dict[str, AxisMap]:
        if not any(each.is_binned for each in axis_maps.values()):
            return axis_maps
        from tpose.datasets.select.bins import with_reductions

        return with_reductions(dataset, axis_maps, self.request.cuts, self.source.label)

    def _check_has_order(self, dataset: Dataset, only: str | None) -> None:
        """Only one array by itself, with no storage option, is reversed by default."""
        request, label = self.request, self.source.label
        if not request.all_rules and (only is None or request.storage.given):
            raise _no_order(label)
        if only is not None:
            check_readable(dataset.arrays[only], subject_of(label, only))

    def _label_after(self, dataset: Dataset, selections: Mapping[str, AxisMap]) -> str:
        """What messages about an order call the source, since they show the selection's shape."""
        shapes = ((each, dataset.arrays[path].true_shape) for path, each in selections.items())
        is_cut = any(each.target_shape(shape) != shape for each, shape in shapes)
        return f"the selection from {self.source.label}" if is_cut else self.source.label

    def _order_of_one(
        self, dataset: Dataset, name: str, label: str, rules: Sequence[Rule]
    ) -> AxisMap:
        if self.request.rules:
            return _by_rules(dataset, name, label, rules)
        return _by_order(dataset, name, label, rules[0].order if rules else REVERSE)

    def resolved(self, everything: Dataset) -> tuple[list[Rule], list[Cut]]:
        """The rules in the source's spelling, and the flips that they ask for."""
        named = any(rule.order.names for rule in self.request.all_rules)
        known = axis_names(everything.arrays.values()) if named else []
        return _resolved(self.request.all_rules, known)

    def _selections(
        self, dataset: Dataset, everything: Dataset
    ) -> tuple[Mapping[str, AxisMap], Sequence[Rule]]:
        """What is selected from the arrays that are cut, and the rules for what is left."""
        rules, flips = self.resolved(everything)
        if not (cuts := (*self.request.cuts, *flips)):
            return {}, rules
        from tpose.datasets.select.cuts import Scope, cut_arrays
        from tpose.datasets.select.ranges import Ranges
        from tpose.datasets.select.shared_axes import SharedAxes

        shared = SharedAxes(everything)
        ranges = Ranges(self.source, self.sources, shared)
        scope = Scope(dataset, self.source.label, shared)
        return cut_arrays(scope, cuts, rules, ranges.locate)


def _resolved(rules: Sequence[Rule], known: list[str]) -> tuple[list[Rule], list[Cut]]:
    """The rules with the source's spelling of each name, and the flips that `--axes -lat` means."""
    resolved, flips = [], []
    for rule in rules:
        order, names = rule.order.resolved(known)
        if names and rule.glob is not None:
            raise UsageError(
                f"{order.text} flips {brief(names[0])} in some arrays, but not in all.",
                f"Leave out the minus, and add {FLIP(brief(names[0]))}.",
            )
        resolved.append(replace(rule, order=order))
        flips += [Cut(name, Flip(), order.text) for name in names]
    return resolved, flips


def _unsplit_coordinates(dataset: Dataset, rules: Sequence[Rule]) -> set[str]:
    """A pattern such as `(day hour=24) -> day hour` is for the data, not for its coordinates."""
    if not any(rule.order.pattern and rule.order.pattern.splits for rule in rules):
        return set()
    found = dataset.relations.coordinates
    return {path for path, info in dataset.arrays.items() if path in found and info.ndim == 1}


def check_new_names(dataset: Dataset, axis_maps: Mapping[str, AxisMap], label: str) -> None:
    """Refuse to name a split or merged axis as another axis of its group with another length."""
    lengths: dict[tuple[str, str], dict[int, str]] = {}
    new = []
    for path, info in dataset.arrays.items():
        axis_map = axis_maps[path]
        for name, length, axis in zip(
            axis_map.names, axis_map.target_shape(info.true_shape), axis_map.sources, strict=True
        ):
            if name and (axis is None or info.names[axis : axis + 1] == (name,)):
                lengths.setdefault((parent(path), name), {}).setdefault(length, path)
                new += [(parent(path), name)] * bool(axis is None and axis_map.regrouped_axes)
    recorded = set(axis_names(dataset.arrays.values()))
    for group, name in new:
        if name in recorded and len(lengths[group, name]) > 1:
            shown = listing([f"{n} in {path}" for n, path in lengths[group, name].items()])
            raise UsageError(
                f"the axis {brief(name)} of {label} would have several lengths: {shown}.",
                f"Give the new axis another name than {brief(name)} in the pattern.",
            )


def _selected(dataset: Dataset, selections: Mapping[str, AxisMap]) -> Dataset:
    arrays = dataset.arrays
    cut = {path: axis_map.apply(arrays[path]) for path, axis_map in selections.items()}
    if not cut:
        return dataset
    unpinned = (path for path, each in selections.items() if not _keeps_last_axis(each))
    relations = replace(dataset.relations, pinned=dataset.relations.pinned.difference(unpinned))
    return replace(dataset.updated(cut), relations=relations)


def _keeps_last_axis(axis_map: AxisMap) -> bool:
    return axis_map.sources[-1:] == (axis_map.source_rank - 1,)


def _by_order(dataset: Dataset, name: str, label: str, order: Order) -> AxisMap:
    info, subject = dataset.arrays[name], subject_of(label, name)
    if formats.traits(dataset).trailing_axes:
        order = _with_trailing_axes(order, info.ndim)
    return arrange(order, info.true_shape, info.true_names, subject)


def _by_rules(dataset: Dataset, name: str, label: str, rules: Sequence[Rule]) -> AxisMap:
    """What the rules would do to one array if the whole source were converted."""
    axis_maps = with_related_orders(dataset, *arrange_all(dataset, rules, label))
    return axis_maps.get(name) or unchanged(dataset.arrays[name].names)


def _with_trailing_axes(order: Order, rank: int) -> Order:
    """In MATLAB every array has any number of last axes of length 1."""
    if order.inverse or not order.rank or sorted(order.numbers) != list(range(order.rank)):
        return order
    tokens = [NEW if isinstance(t, int) and t >= rank else t for t in order.tokens or ()]
    while order.rank > rank and tokens and tokens[-1] == NEW:
        tokens.pop()
    return replace(order, tokens=tuple(tokens))


def _no_order(label: str) -> UsageError:
    return UsageError(
        f"no order of axes is given for {label}.",
        f"Give {AXES}: an order like 0,2,3,1, or reverse, or ... to keep the order.",
    )
