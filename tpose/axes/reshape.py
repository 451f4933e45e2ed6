"""Ties a pattern to one array: finds the length of every part, and the names of the result."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NoReturn

from tpose.axes.axis_map import AxisMap
from tpose.axes.pattern import Parts, Pattern, Side, names_in
from tpose.axes.permutation import Permutation
from tpose.axes.words import REST
from tpose.core.box import Shape
from tpose.core.errors import brief
from tpose.core.model import MAX_RANK, Names, Placeholder
from tpose.core.options import SLICE

Fail = Callable[[str, str], NoReturn]
"""Raises the error for a cause and a remedy. It adds the pattern and the shape to the cause."""


def pattern_map(pattern: Pattern, shape: Shape, names: Names, subject: str, fail: Fail) -> AxisMap:
    """What `pattern` does to an array that messages call `subject`."""
    left, right = expanded(pattern, len(shape), subject, fail)
    _check_recorded_names(left, names, subject, fail)
    lengths = dict(pattern.lengths)
    factors = tuple(
        part_lengths(parts, extent, lengths, subject, fail)
        for parts, extent in zip(left, shape, strict=True)
    )
    # An axis written 1 or () on the right is made of one new part.
    right = [parts or (f"{len(shape) + number}",) for number, parts in enumerate(right)]
    stored, wanted = names_in(tuple(left)), names_in(tuple(right))
    every = stored + [label for label in wanted if label not in stored]
    if len(every) > MAX_RANK:
        fail(f"gives more than {MAX_RANK} axes to {subject}", "Add fewer new axes.")
    return AxisMap(
        Permutation(map(every.index, wanted)),
        _target_names(left, right, names, subject, fail),
        len(every) - len(stored),
        factors=factors,
        groups=tuple(map(len, right)),
    )


def expanded(
    pattern: Pattern, rank: int, subject: str, fail: Fail
) -> tuple[list[Parts], list[Parts]]:
    """Both sides, in which `...` has become axes with the labels "0", "1" and so on."""
    if pattern.word and rank == 1:
        return [(pattern.word,)], [(pattern.word,)]
    count = len(pattern.left) - pattern.left.count(REST)
    if count > rank or (count < rank and REST not in pattern.left):
        fail(
            f"names {count} source {'axis' if count == 1 else 'axes'}, but {subject} has {rank}",
            "Give one name, or one group in parentheses, for each axis on the left.",
        )
    if any(REST in axis for axis in pattern.left if not isinstance(axis, str)):
        fail(f"splits an axis of {subject} into ...", "Name each part, as in (h w=4).")
    rest = [str(number) for number in range(rank - count)]

    def axes(side: Side) -> list[Parts]:
        found: list[Parts] = []
        for axis in side:
            if isinstance(axis, str):
                found += [(label,) for label in rest]
            else:
                found.append(tuple(n for name in axis for n in (rest if name == REST else [name])))
        return found

    return axes(pattern.left), axes(pattern.right)


def part_lengths(
    parts: Parts, extent: int, lengths: Mapping[str, int], subject: str, fail: Fail
) -> Shape:
    """The lengths of the parts of one axis, of which `lengths` may lack one."""
    missing = [name for name in parts if name not in lengths]
    known = math.prod(lengths[name] for name in parts if name in lengths)
    if len(missing) > 1:
        example = _spelled(parts, {**dict.fromkeys(missing[1:], "N"), **lengths})
        fail(
            f"lacks the lengths of {brief(' and '.join(missing))}, which share an axis of "
            f"length {extent} in {subject}",
            f"Write all but one of them inline, as in {example}.",
        )
    if not parts and extent != 1:
        fail(
            f"has 1 for an axis of length {extent} in {subject}",
            f"Give that axis a name, or take one position of it with {SLICE}.",
        )
    if missing and (not known or extent % known):
        remedy = f"Write inline lengths that divide {extent}"
        if 0 < known < extent:
            remedy += f", or cut the axis to {extent - extent % known} with {SLICE}"
        fail(
            f"has {_spelled(parts, lengths)}, but {known} does not divide {extent}, the length of "
            f"that axis in {subject}",
            f"{remedy}.",
        )
    if not missing and known != extent:
        fail(
            f"has {_spelled(parts, lengths)}, which makes {known}, for an axis of length {extent} "
            f"in {subject}",
            "Correct the inline lengths, or leave one out to have it worked out.",
        )
    return tuple(lengths[name] if name in lengths else extent // known for name in parts)


def _spelled(parts: Parts, lengths: Mapping[str, object]) -> str:
    return brief(f"({' '.join(f'{n}={lengths[n]}' if n in lengths else n for n in parts)})")


def _check_recorded_names(left: list[Parts], names: Names, subject: str, fail: Fail) -> None:
    """A pattern may call the axes what it likes, but not by the names of other axes."""
    whole = [parts[0].lower() for parts in left if len(parts) == 1]
    for parts, name in zip(left, names, strict=True):
        if name and name.lower() in whole and name.lower() not in map(str.lower, parts):
            fail(
                f"disagrees with the names that {subject} records",
                "Put the recorded order on the left, or give the new order alone.",
            )


def _target_names(
    left: list[Parts], right: list[Parts], names: Names, subject: str, fail: Fail
) -> Names:
    """A whole axis keeps its recorded name. A merged axis joins those of its parts with `_`."""
    names = tuple(None if isinstance(name, Placeholder) else name for name in names)
    recorded = {p[0]: name for p, name in zip(left, names, strict=True) if len(p) == 1 and name}
    split = {label for parts in left if len(parts) > 1 for label in parts}

    def name_of(label: str) -> str | None:
        taken = label.isdigit() or (label in names and label not in split)
        return recorded.get(label) or (None if taken else label)

    found = [list(map(name_of, parts)) for parts in right]
    target = tuple("_".join(filter(None, each)) if all(each) else None for each in found)
    for parts, name in zip(right, target, strict=True):
        if name and target.count(name) > 1 and (len(parts) > 1 or parts[0] in split):
            fail(f"would give {subject} two axes named {brief(name)}", "Choose another name.")
    return target
