"""Turns a task with `--split` into one with a target for each piece, once its source is open."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence

from tpose.axes.names import match_name
from tpose.axes.words import token
from tpose.core.errors import UsageError, listing
from tpose.core.frozen import replace
from tpose.core.options import SPLIT
from tpose.datasets.select.result import arranged
from tpose.datasets.split import portions
from tpose.datasets.split.division import Division, Piece
from tpose.datasets.split.portions import Portions
from tpose.formats.base import Source
from tpose.job.fields import Field, Template
from tpose.job.task import Task
from tpose.storage.locations import Location

_MOST_KEPT = 256  # open arrays, each of which may hold a temporary file

Filler = Callable[[Sequence[int]], object]
"""The value of a field, from the number of a piece's portion along each axis."""


def divided(task: Task, source: Source) -> tuple[Task, Source]:
    """The task of all pieces, and a source that opens each of its arrays only once for them."""
    source = replace(source, array=functools.lru_cache(_MOST_KEPT)(source.array))
    target, request = task.destinations[0].target, task.destinations[0].request
    template = target.location
    assert isinstance(template, Template)
    whole = arranged(source, task.sources, request, target.format, template)
    division = Division(source, *whole, task.options.splits)
    axes = [Portions(division, axis, task.sources) for axis in division.axes]
    if (count := math.prod(len(each.takes) for each in axes)) > portions.MAX_TARGETS:
        raise portions.too_many(count)
    fillers, wanted = _fillers(template.fields, axes), dict[Location, Piece]()
    for numbers in itertools.product(*(range(len(each.takes)) for each in axes)):
        location = template.filled([fill(numbers) for fill in fillers])
        if location in wanted:
            raise UsageError(
                f"two pieces would both be written to {location}.",
                "Give the target a field for each axis that is split, or {} for a piece's number.",
            )
        takes = tuple(each.takes[n] for each, n in zip(axes, numbers, strict=True))
        wanted[location] = Piece(division, takes)
    requests = [(location, replace(request, piece=piece)) for location, piece in wanted.items()]
    several = Task.of_several(list(task.sources.locations), requests, task.options, task.executor)
    return replace(task, destinations=several.destinations), source


def _fillers(fields: Sequence[Field], axes: Sequence[Portions]) -> list[Filler]:
    """`{}` is for the axes that no field names: one each in turn, or else one number for all."""
    named = {field: _axis_of(field, axes) for field in fields if field.name}
    rest = [n for n in range(len(axes)) if n not in named.values()]
    count = sum(not field.name for field in fields)
    if not rest and count:
        rest = list(range(len(axes)))
    in_turn = itertools.cycle(rest) if len(rest) in (1, count) else None

    def running(numbers: Sequence[int]) -> int:
        return functools.reduce(lambda total, n: total * len(axes[n].takes) + numbers[n], rest, 0)

    def along(axis: int, values: Sequence[object]) -> Filler:
        return lambda numbers: values[numbers[axis]]

    def filler(field: Field) -> Filler:
        if field.name:
            return along(named[field], axes[named[field]].labels)
        return along(axis := next(in_turn), axes[axis].names) if in_turn else running

    return list(map(filler, fields))


def _axis_of(field: Field, axes: Sequence[Portions]) -> int:
    """The split axis that a field such as `{Z}` or `{0}` means, by name or as typed."""
    known: dict[str, int] = {}
    for number, each in enumerate(axes):
        if isinstance(typed := each.axis.split.axis, int) and typed >= 0:
            typed += each.axis.split.one_based
        known |= dict.fromkeys(filter(None, [str(typed), each.axis.name]), number)
    if (name := match_name(str(token(field.name)), known)) is None:
        raise UsageError(
            f"the field {field.text} names no axis that is split.",
            f"Write {listing([f'{{{n}}}' for n in (*known, '')])}, or add {SPLIT(field.name)}.",
        )
    return known[name]
