"""Decides which order, if any, each array of a dataset takes."""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from tpose.core.arrangement import Arrangement, arrange, describe, unchanged
from tpose.core.errors import UsageError, brief, listing
from tpose.core.model import ArrayInfo, Dataset, Extra, ancestors, join
from tpose.core.permutation import Permutation
from tpose.core.spelling import NEW, REST, Order, parse_order
from tpose.datasets import cf


@dataclass(frozen=True)
class Rule:
    """An order for the arrays whose names match. `--axes` is the rule with no glob."""

    glob: str | None
    order: Order


def parse_rules(given: Any, *, inverse: bool, one_based: bool) -> tuple[Rule, ...]:
    """From "GLOB=AXES", a list of those, or a mapping from globs to orders."""
    texts = [given] if isinstance(given, str) else given or ()
    pairs = (
        given.items() if hasattr(given, "items") else (str(t).rpartition("=")[::2] for t in texts)
    )
    rules = []
    for glob, axes in pairs:
        if not str(glob).strip():
            raise UsageError(
                f"--rule {brief(axes)} does not say which arrays it is for.",
                "Write it like --rule '*.weight=OIHW:HWIO'.",
            )
        order = parse_order(axes, inverse=inverse, one_based=one_based)
        if order:
            text = order.text.replace("--axes ", f"--rule {brief(glob)}=", 1)
            rules.append(Rule(str(glob).strip(), replace(order, text=text)))
    return tuple(rules)


def resolve(dataset: Dataset, name: str) -> str:
    """The node that a path leads to, through any links on the way."""
    for _ in range(16):  # HDF5's own limit, which ends a loop
        links = ((path, dataset.nodes.get(path)) for path in (*ancestors(name), name))
        hops = (
            (p, n.points_to) for p, n in links if isinstance(n, Extra) and n.points_to is not None
        )
        if (hop := next(hops, None)) is None:
            break
        name = join(hop[1], name[len(hop[0]) + 1 :])
    return name


def matching(dataset: Dataset, glob: str) -> list[str]:
    """The arrays that have a name which the glob matches; `*` matches `/` too."""
    found = (
        resolve(dataset, name)
        for name in dataset.nodes
        if name == glob.strip("/") or fnmatchcase(name, glob) or fnmatchcase(f"/{name}", glob)
    )
    return [name for name in dict.fromkeys(found) if name in dataset.arrays]


def arrange_all(
    dataset: Dataset, rules: Iterable[Rule], label: str, followers: Container[str] = ()
) -> dict[str, Arrangement]:
    """The arrangement of each array that a rule matches. The first such rule wins.

    `followers` take their order from another array, unless a rule names them.
    """
    pinned, hows = cf.pinned(dataset), dict[str, Arrangement]()
    for rule in rules:
        names = (
            [n for n in dataset.arrays if n not in followers]
            if rule.glob is None
            else matching(dataset, rule.glob)
        )
        _check_names(rule.order, [dataset.arrays[name] for name in names], label)
        fitted = {
            name: how
            for name in names
            if (how := _fit(rule, dataset.arrays[name], name in pinned, f"{label}:{name}"))
        }
        if not fitted:
            shown = [f"{n or '/'} {describe(i.shape, i.names)}" for n, i in dataset.arrays.items()]
            raise UsageError(
                f"{rule.order.text} matches no array of {label}.", f"It has {listing(shown, 6)}."
            )
        taken = {name: how for name, how in fitted.items() if name not in hows}
        by_rank = {len(how.permutation): name for name, how in taken.items()}
        if rule.order.numbers and len(by_rank) > 1:
            shown = [f"{name} {dataset.arrays[name].shape}" for name in by_rank.values()]
            raise UsageError(
                f"{rule.order.text} would match arrays of different ranks: {listing(shown)}.",
                "Give a full list of numbers, axis names, or a --rule for each rank.",
            )
        hows |= taken
    return hows


def _check_names(order: Order, infos: list[ArrayInfo], label: str) -> None:
    known = list(dict.fromkeys(name for info in infos for name in info.names if name))
    if infos and (unknown := [name for name in order.names if name not in known]):
        raise UsageError(
            f"{order.text} names {listing(unknown)}, which no array of {label} has as an axis.",
            f"The axes are {listing(known, 30)}."
            if known
            else "It records no names: give numbers, or both orders as in NCHW:NHWC.",
        )


def _fit(rule: Rule, info: ArrayInfo, pinned: bool, subject: str) -> Arrangement | None:
    order, shape = rule.order, info.packed_shape or info.shape
    names = info.names if info.packed_shape is None else (None,) * len(shape)
    if order.keeps:
        return unchanged(names)
    if order.numbers or order.labels is not None or (order.tokens is not None and not order.names):
        if not _has_room(order, len(shape)) or not set(order.names) <= set(names):
            return None
        how = arrange(order, shape, names, subject)
        # Only a rule that names the array may move a vertex or string axis.
        stays = not pinned or rule.glob is not None or how.permutation[-1] == len(shape) - 1
        return how if stays else None

    free = len(shape) - pinned
    if len(order.tokens or ()) == 1 and order.names[0] in names[:free] and free > 1:
        return arrange(order, shape, names, subject)  # explains why one name is not enough
    if (own := _own_part(order, names[:free])) is None or free < 2:
        return None
    how = arrange(own, shape[:free], names[:free], subject)
    if not pinned:
        return how
    axes = [axis + (axis >= free) for axis in how.permutation]
    return Arrangement(Permutation([*axes, free]), (*how.names, names[-1]), how.added)


def _has_room(order: Order, rank: int) -> bool:
    if order.rank is not None:
        return order.rank == rank
    listed = [token for token in order.labels or order.tokens or () if token not in (REST, NEW)]
    return rank >= max(2, len(listed)) and all(-rank <= axis < rank for axis in order.numbers)


def _own_part(order: Order, names: tuple[str | None, ...]) -> Order | None:
    """An order by names, cut down to those that an array has."""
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
