"""Finds the part of a request that is meant for one source, where a job has many sources.

"Meant for" is weaker than "works on": a pattern whose lengths do not divide an array of its rank is
meant for that array, so that the job fails rather than passing the array over.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence

from tpose.axes.cuts import Cut, NewAxis
from tpose.axes.names import match_name
from tpose.axes.words import REST
from tpose.core.errors import TposeError
from tpose.core.frozen import frozen
from tpose.core.model import Dataset, leaf
from tpose.datasets.request import Request
from tpose.datasets.select.rules import Rule, axis_names, fitted, matching


@frozen
class Fit:
    """What a request has to do with one dataset."""

    rules: tuple[Rule, ...]  # the `--rule`s that fit some array
    has_order: bool  # whether `--axes` does
    cuts: tuple[Cut, ...]  # those by the name of an axis that it has, and those by number
    ruled_ranks: frozenset[int]  # of the arrays that a `--rule` rearranges
    without_rule: Mapping[str, int]  # the rank of each array that nothing fits

    @property
    def unruled(self) -> tuple[str, ...]:
        """The arrays that nothing fits, though a rule rearranges others of their rank."""
        return tuple(name for name, rank in self.without_rule.items() if rank in self.ruled_ranks)


def fit(dataset: Dataset, request: Request) -> Fit:
    """Try each rule by itself, so that one which an earlier rule hides still counts as fitting."""
    followers = dataset.relations.order_followers
    described = dataset.relations.describers | followers
    given = request.all_rules
    cuts = tuple(cut for cut in request.cuts if _has_axis(dataset, given, cut))
    selected, rules = _with_ranks_after(dataset, cuts, given)
    fitting, taken, ranks = [], set[str](), set[int]()
    for own, rule in zip(given, rules, strict=True):
        names = _arrays_of(selected, rule)
        if rule.glob is None:  # the labels of an OME-Zarr image take their order from the image
            names = {name for name in names if name not in followers}
        if names:
            fitting.append(own)
            if rule.glob is not None and not rule.order.keeps:
                ranks.update(len(selected.arrays[name].true_shape) for name in names - taken)
            taken |= names
    if not fitting:  # a number is an axis of the arrays that an order fits
        cuts = tuple(cut for cut in cuts if _is_by_name(cut))
    rest = {n: len(i.true_shape) for n, i in selected.arrays.items() if n not in taken}
    return Fit(
        tuple(rule for rule in fitting if rule.glob is not None),
        any(rule.glob is None for rule in fitting),
        cuts,
        frozenset(ranks),
        {name: rank for name, rank in rest.items() if name not in described},
    )


def _arrays_of(dataset: Dataset, rule: Rule) -> set[str]:
    """The arrays that a rule fits. There are none if it names an axis that they all lack."""
    paths = dataset.arrays if rule.glob is None else matching(dataset, rule.glob)
    known = axis_names(dataset.arrays[path] for path in paths)
    if not set(rule.order.resolved(known)[0].names) <= set(known):
        return set()
    return set(fitted(dataset, [rule]))


def _is_by_name(cut: Cut) -> bool:
    return isinstance(cut.axis, str) and cut.axis != REST


def _has_axis(dataset: Dataset, rules: Sequence[Rule], cut: Cut) -> bool:
    """A name may be that of an axis, of a coordinate, or on the left of a pattern that fits."""
    if not _is_by_name(cut):
        return True
    names = axis_names(dataset.arrays.values())
    names += [leaf(path) for path, info in dataset.arrays.items() if info.ndim == 1]
    for rule in rules:
        if rule.order.pattern and fitted(dataset, [rule]):
            names += rule.order.pattern.source_names
    return match_name(str(cut.axis), names) is not None


def _with_ranks_after(
    dataset: Dataset, cuts: Sequence[Cut], rules: Sequence[Rule]
) -> tuple[Dataset, Sequence[Rule]]:
    """An order is for what an index like `--slice 5` leaves of an array."""
    if reshaping := [cut for cut in cuts if cut.drops_axis or isinstance(cut.take, NewAxis)]:
        from tpose.datasets.select.cuts import Scope, cut_arrays
        from tpose.datasets.select.shared_axes import SharedAxes

        scope = Scope(dataset, "", SharedAxes(dataset), is_trial=True)
        with contextlib.suppress(TposeError):  # the source's own job will report it
            axis_maps, left = cut_arrays(scope, reshaping, rules, lambda *_: range(0))
            cut = {
                path: axis_map.apply(dataset.arrays[path]) for path, axis_map in axis_maps.items()
            }
            return dataset.updated(cut), left
    return dataset, rules
