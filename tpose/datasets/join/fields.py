"""Stacks the matches of a path with fields, and gives the new axes the fields' names and values.

`img_t{t}_{c}.tif` over six planes (Y, X) gives (t: 3, c: 2, Y, X). In a target with coordinates,
`t` and `c` become arrays. In an image, `c` names the channels, and numbers give a step.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from tpose import formats
from tpose.arrays.in_memory import InMemory
from tpose.core.access import LazyArray
from tpose.core.errors import UsageError, brief
from tpose.core.frozen import replace
from tpose.core.made import LONE, Made, made
from tpose.core.model import ArrayInfo, Group, Node
from tpose.core.placement import EXACT, Linear, Listed, Placement, sampling_of
from tpose.datasets.globs import natural_key
from tpose.datasets.join.axes import Join
from tpose.datasets.join.grid import nested
from tpose.datasets.merge.source import BARE_ARRAYS
from tpose.datasets.tree import Branch, WithFields
from tpose.formats.base import Source
from tpose.metadata import conventions
from tpose.metadata.imaging import channel_axes, with_channel_names

_INTEGER, _DECIMAL = (
    re.compile(r"[+-]?[0-9]{1,18}"),
    re.compile(r"[+-]?[0-9]{1,15}(\.[0-9]{1,15})?"),
)

_CROWDED = (
    "Give each part of the path that varies a field, or write * for all fields to stack the files "
    "along one axis."
)


def by_fields(locations: Sequence[WithFields], join: Join) -> tuple[Branch, dict[str, list[Any]]]:
    """The tree of stacks, and each field's values in their order."""
    names = [name for name, _ in locations[0].fields]
    columns = [_typed([each.fields[n][1] for each in locations]) for n in range(len(names))]
    pairs = sorted(zip(zip(*columns, strict=True), locations, strict=True), key=_order)
    joins = [replace(join, name=name, sort=False) for name in names]
    cells, ordered = zip(*pairs, strict=True)
    tree = nested(
        ordered, cells, joins, lambda axis, value: f"{names[axis]}={brief(value)}", _CROWDED
    )
    values = (list(dict.fromkeys(each)) for each in zip(*cells, strict=True))
    return tree, dict(zip(names, values, strict=True))


def _typed(texts: list[str]) -> list[Any]:
    for pattern, kind in (_INTEGER, int), (_DECIMAL, float):
        if all(map(pattern.fullmatch, texts)):
            return list(map(kind, texts))
    return texts


def _order(pair: tuple[tuple[Any, ...], WithFields]) -> list[Any]:
    return [natural_key(each) if isinstance(each, str) else each for each in pair[0]]


def with_values(source: Source, fields: dict[str, list[Any]], *, may_list: bool) -> Source:
    """The stack with the values of its fields. Only if it `may_list` do they become arrays."""
    dataset = source.dataset
    if not may_list:
        placed: dict[str, Node] = {p: _placed(info, fields) for p, info in dataset.arrays.items()}
        return replace(source, dataset=dataset.updated(placed))
    lone = LONE if "" in dataset.arrays else None
    if taken := next((name for name in fields if name in (*dataset.nodes, lone)), None):
        source.close()
        raise UsageError(
            f"the field {{{taken}}} has the name of an array of {source.location}.",
            "Give the field another name.",
        )
    nodes = {path or lone or "": node for path, node in dataset.nodes.items()}
    if formats.traits(dataset).sequence:  # whose arrays would be taken to follow each other
        dataset = replace(dataset, format=BARE_ARRAYS)
    arrays: dict[str, LazyArray] = {}
    for name, values in fields.items():
        info = made(np.array(values), (name,), {})
        arrays[name] = InMemory(Made.of(info).values, replace(info, details=None))
        nodes[name] = arrays[name].info

    def array(path: str) -> LazyArray:
        return arrays[path] if path in arrays else source.array("" if path == lone else path)

    return replace(
        source,
        dataset=conventions.read_again(replace(dataset, nodes={"": Group(), **nodes})),
        array=array,
        stored_bytes=lambda path: source.stored_bytes("" if path == lone else path),
    )


def _placed(info: ArrayInfo, fields: dict[str, list[Any]]) -> ArrayInfo:
    for axis, name in enumerate(info.names):
        if name not in fields:
            continue
        values, placement = fields[name], info.placement or Placement(info.ndim)
        even = sampling_of(np.array(values), EXACT)
        is_count = len(values) == 1 or (even and even.step == 1)
        if not isinstance(values[0], str) and (is_count or placement.along(axis)):
            continue  # the numbers only count the files, or the files say where they lie
        if [axis] == channel_axes(info):
            info = with_channel_names(info, axis, list(map(str, values)))
        elif even:
            along = tuple(even.step * (n == axis) for n in range(placement.width))
            row = Linear(name, None, even.origin, along)
            info = replace(info, placement=replace(placement, rows=(*placement.rows, row)))
        else:
            info = info.with_lists([Listed(name, None, axis, tuple(values))])
    return info
