"""Decides which order, if any, each array of a dataset takes.

With `--rule '*.weight=OIHW:HWIO'`, the array `conv.weight (64, 3, 7, 7)` takes that order, and
`fc.weight (10, 512)` takes none: the glob matches, but the order does not *fit* its rank. An order
by axis names fits any array that has two or more of those axes.
"""

from __future__ import annotations

import re
from collections.abc import Container, Iterable
from fnmatch import fnmatchcase
from typing import Any

from tpose.axes.arrange import arrange
from tpose.axes.axis_map import AxisMap, unchanged
from tpose.axes.names import describe
from tpose.axes.parse import Order, parse_order
from tpose.axes.words import NEW, REST
from tpose.core.box import Shape
from tpose.core.errors import UsageError, brief, listing
from tpose.core.frozen import frozen, replace
from tpose.core.model import ArrayInfo, Dataset, Names, resolve
from tpose.core.options import RULE


@frozen
class Rule:
    """An order for the arrays whose names match. `--axes` is the rule with no glob."""

    glob: str | None
    order: Order
    only: frozenset[str] | None = None  # the arrays that it was for, before a cut shortened it


def parse_rules(given: Any, *, inverse: bool, one_based: bool) -> tuple[Rule, ...]:
    """From "GLOB=AXES", a list of those, or a mapping from globs to orders."""
    if hasattr(given, "items"):
        pairs = given.items()
    else:
        texts = [given] if isinstance(given, str) else given or ()
        pairs = [_glob_and_order(str(text)) for text in texts]
    rules = []
    for glob, axes in pairs:
        if not str(glob).strip():
            raise UsageError(
                f"{RULE(brief(axes))} does not say which arrays it is for.",
                f"Write it like {RULE('*.weight=OIHW:HWIO', quoted=True)}.",
            )
        order = parse_order(axes, inverse=inverse, one_based=one_based, glob=str(glob))
        if order:
            rules.append(Rule(str(glob).strip(), order))
    return tuple(rules)


def _glob_and_order(text: str) -> tuple[str, str]:
    """Split at the last `=` outside parentheses, since a glob may hold one, and so may a group."""
    depth = 0
    for match in reversed(list(re.finditer("[()=]", text))):
        depth = max(0, depth + (match[0] == ")") - (match[0] == "("))
        if match[0] == "=" and not depth:
            return text[: match.start()], text[match.end() :]
    return "", text


def subject_of(label: str, path: str) -> str:
    """What messages call an array of the source `label`."""
    return label if not path or label.endswith(path) else f"{label}:{path}"


def axis_names(infos: Iterable[ArrayInfo]) -> list[str]:
    """The distinct axis names of some arrays, in the order in which they first appear."""
    return list(dict.fromkeys(name for info in infos for name in info.names if name))


def has_name(path: str, glob: str) -> bool:
    """Whether a glob matches the path of a node, with or without a leading slash."""
    return path == glob.strip("/") or fnmatchcase(path, glob) or fnmatchcase(f"/{path}", glob)


def matching(dataset: Dataset, glob: str) -> list[str]:
    """The arrays that have a name which the glob matches; `*` matches `/` too."""
    found = (resolve(dataset, name) for name in dataset.nodes if has_name(name, glob))
    return [name for name in dict.fromkeys(found) if name in dataset.arrays]


def arrange_all(
    dataset: Dataset, rules: Iterable[Rule], label: str, followers: Container[str] = ()
) -> tuple[dict[str, AxisMap], set[str]]:
    """The arrangement of each array that a rule fits, and the arrays that a glob has named.

    The first rule that fits wins. Unless a glob names them, pinned arrays keep their last axis
    last, and `followers` are passed over because they take their order from another array.
    """
    axis_maps: dict[str, AxisMap] = {}
    ruled, pinned = set[str](), dataset.relations.pinned
    for rule in rules:
        names = _named_by(rule, dataset, followers)
        _check_names(rule.order, [dataset.arrays[name] for name in names], label)
        # An array that an earlier rule has taken need not suit this order, as with (band, band).
        taken = {
            name: axis_map
            for name in names
            if name not in axis_maps
            and (axis_map := _fit(rule, dataset.arrays[name], name in pinned, f"{label}:{name}"))
        }
        earlier = (name for name in names if name in axis_maps)
        if not taken and not any(_would_fit(rule, dataset.arrays[n], n in pinned) for n in earlier):
            raise _no_match(rule, dataset, label)
        by_rank = {len(axis_map.permutation): name for name, axis_map in taken.items()}
        if rule.order.numbers and len(by_rank) > 1:
            shown = [f"{name} {dataset.arrays[name].shape}" for name in by_rank.values()]
            raise UsageError(
                f"{rule.order.text} would match arrays of different ranks: {listing(shown)}.",
                f"Give a full list of numbers, axis names, or a {RULE} for each rank.",
            )
        axis_maps |= taken
        if rule.glob is not None:
            ruled.update(taken)
    return axis_maps, ruled


def _no_match(rule: Rule, dataset: Dataset, label: str) -> UsageError:
    """The error for a rule that fits nothing. It shows any arrays that the glob matches."""
    named = [] if rule.glob is None else matching(dataset, rule.glob)
    arrays = {name: dataset.arrays[name] for name in named} or dataset.arrays
    shown = listing([f"{n or '/'} {describe(i.shape, i.names)}" for n, i in arrays.items()], 6)
    return UsageError(
        f"{rule.order.text} matches no array of {label}.",
        f"Give an order that fits what its glob matches: {shown}." if named else f"It has {shown}.",
    )


def fitted(dataset: Dataset, rules: Iterable[Rule]) -> dict[str, Rule]:
    """The first rule that fits each array. Faults in a rule are left for `arrange_all`."""
    found: dict[str, Rule] = {}
    known, pinned = axis_names(dataset.arrays.values()), dataset.relations.pinned
    for rule in (replace(each, order=each.order.resolved(known)[0]) for each in rules):
        for name in _named_by(rule, dataset, ()):
            if name not in found and _would_fit(rule, dataset.arrays[name], name in pinned):
                found[name] = rule
    return found


def _named_by(rule: Rule, dataset: Dataset, followers: Container[str]) -> list[str]:
    if rule.glob is None:
        names = [name for name in dataset.arrays if name not in followers]
    else:
        names = matching(dataset, rule.glob)
    return [name for name in names if rule.only is None or name in rule.only]


def _would_fit(rule: Rule, info: ArrayInfo, pinned: bool) -> bool:
    """Whether the order is meant for this array, even if it could not be applied."""
    try:
        return _fit(rule, info, pinned, "the array") is not None
    except UsageError:
        return True


def _check_names(order: Order, infos: list[ArrayInfo], label: str) -> None:
    known = axis_names(infos)
    if infos and (unknown := [name for name in order.names if name not in known]):
        raise UsageError(
            f"{order.text} names {listing(unknown)}, which no array of {label} has as an axis.",
            f"The axes are {listing(known, 30)}."
            if known
            else "It records no names: give numbers, or both orders as in NCHW:NHWC.",
        )


def _fit(rule: Rule, info: ArrayInfo, pinned: bool, subject: str) -> AxisMap | None:
    """The array's map, or None if the order does not fit. A `pinned` last axis stays last."""
    order, shape = rule.order, info.true_shape
    names = info.true_names
    if order.keeps:
        return unchanged(names)
    by_place = (
        order.numbers or order.labels is not None or (order.tokens is not None and not order.names)
    )
    if not by_place:
        return _fit_by_name(order, shape, names, pinned, subject)
    if not _fits_rank(order, len(shape)) or not set(order.names) <= set(names):
        return None
    axis_map = arrange(order, shape, names, subject)
    # Only a rule that names the array may move a vertex or string axis.
    allowed = not pinned or rule.glob is not None or axis_map.sources[-1:] == (len(shape) - 1,)
    return axis_map if allowed else None


def _fit_by_name(
    order: Order, shape: Shape, names: Names, pinned: bool, subject: str
) -> AxisMap | None:
    """Apply an order by names to whichever of those axes the array has."""
    free = len(shape) - 1 if pinned else len(shape)
    if free < 2:
        return None
    if len(order.tokens or ()) == 1 and order.names[0] in names[:free]:
        return arrange(order, shape, names, subject)  # explains why one name is not enough
    if (own := _with_only(order, names[:free])) is None:
        return None
    axis_map = arrange(own, shape[:free], names[:free], subject)
    return axis_map.with_last_axis(names[-1]) if pinned else axis_map


def _fits_rank(order: Order, rank: int) -> bool:
    if order.rank is not None:
        return order.rank == rank
    listed = [token for token in order.labels or order.tokens or () if token not in (REST, NEW)]
    return rank >= max(2, len(listed)) and all(-rank <= axis < rank for axis in order.numbers)


def _with_only(order: Order, names: Names) -> Order | None:
    """An order by names, reduced to `names`. None if too little of it is left."""
    if order.swaps:
        swaps = tuple(pair for pair in order.swaps if set(pair) <= set(names))
        return replace(order, swaps=swaps) if swaps else None
    if order.tokens is None:
        return order
    tokens = tuple(token for token in order.tokens if token in (*names, REST, NEW))
    own = replace(order, tokens=tokens)
    if NEW in tokens:
        fits = tokens == order.tokens and (REST in tokens or len(own.names) == len(names))
    else:
        fits = len(tokens) > 1
    return own if fits else None
