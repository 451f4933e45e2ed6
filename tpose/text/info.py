"""What a source holds, as a tree or as JSON."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from tpose.core.errors import brief, listing
from tpose.core.frozen import frozen
from tpose.core.model import ArrayInfo, Dataset, Extra, Group, Node, leaf, parent
from tpose.core.options import VERBOSE
from tpose.datasets.extents import Extent, extents
from tpose.datasets.sources import opened
from tpose.formats.base import Reading
from tpose.storage.locations import Location
from tpose.text.arrays import describe_array, spacing, summarise
from tpose.text.attributes import json_value, shown

_MOST_ATTRIBUTES = 24  # of one node, without --verbose
_VALUE_WIDTH = 120
# These say what the numbers mean, so they are shown however many others there are.
_ESSENTIAL = {"units", "unit", "calendar", "scale_factor", "add_offset", "_FillValue"}


def read_info(location: Location, reading: Reading) -> SourceInfo:
    """Open a source, and read the ends of its coordinates."""
    with contextlib.closing(opened(location, reading)) as source:
        warnings = list(source.warnings)
        found = extents(source, warnings.append)
        return SourceInfo(str(location), source.dataset, found, tuple(warnings))


@frozen
class SourceInfo:
    """What `--info` has read of a source."""

    label: str
    dataset: Dataset
    extents: Mapping[str, Extent]
    warnings: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        """For `--json`."""
        dataset = self.dataset
        groups = {name: node for name, node in dataset.nodes.items() if isinstance(node, Group)}
        return {
            "source": self.label,
            "format": dataset.format,
            "version": dataset.version,
            "arrays": [self._array(name, info) for name, info in dataset.arrays.items()],
            "groups": [{"name": name, **_attributes(node)} for name, node in groups.items()],
        }

    def _array(self, name: str, info: ArrayInfo) -> dict[str, Any]:
        extent, geometry = self.extents.get(name), self.dataset.arrays[name].geometry or ()
        return {
            "name": name,
            **describe_array(info),
            "spacing": [asdict(each) if each else None for each in geometry] or None,
            **_attributes(info),
            "ends": json_value(extent.ends) if extent else None,
            "end_dates": extent.dates if extent else None,
        }

    def lines(self, *, verbose: bool) -> Iterator[str]:
        """A line for each node, with its coordinate values, spacing and attributes below it."""
        dataset, children = self.dataset, defaultdict(list)
        for name in filter(None, dataset.nodes):
            children[parent(name) if parent(name) in dataset.nodes else ""].append(name)

        def below(group: str, indent: str) -> Iterator[str]:
            margin = indent + ("│ " if children[group] else "  ")
            yield from (margin + line for line in self._facts(group, verbose=verbose))
            for name in children[group]:
                is_last = name == children[group][-1]
                twig, trunk = ("└── ", "    ") if is_last else ("├── ", "│   ")
                title = leaf(name) if group else name
                yield f"{indent}{twig}{title}{_headline(dataset.nodes[name])}"
                yield from below(name, indent + trunk)

        kind = f"{dataset.format} {dataset.version}" if dataset.version else dataset.format
        root = dataset.nodes.get("")
        yield f"{self.label} [{kind}]{_headline(root).removeprefix('/') if root else ''}"
        yield from below("", "")

    def _facts(self, name: str, *, verbose: bool) -> Iterator[str]:
        node = self.dataset.nodes.get(name)
        if node is None or isinstance(node, Extra):
            return
        if isinstance(node, ArrayInfo):
            if extent := self.extents.get(name):
                yield _extent(extent, is_single=node.shape in ((), (1,)))
            if sizes := spacing(node):
                yield f"spacing: {sizes}"
        hidden = []
        for number, (key, value) in enumerate(node.attrs.items()):
            if verbose or number < _MOST_ATTRIBUTES or key in _ESSENTIAL:
                yield f"{brief(key)} = {shown(value, None if verbose else _VALUE_WIDTH)}"
            else:
                hidden.append(key)
        if hidden:
            yield f"and {listing(hidden, 3)}, which {VERBOSE} shows"


def _attributes(node: ArrayInfo | Group) -> dict[str, Any]:
    return {"attributes": list(node.attrs), "attribute_values": json_value(node.attrs)}


def _extent(extent: Extent, *, is_single: bool) -> str:
    count = 1 if is_single else 2
    text = " .. ".join(shown(end, 40) for end in extent.ends[:count])
    if extent.dates:
        midnights = all(date.endswith("T00:00:00") for date in extent.dates)
        dates = (date.removesuffix("T00:00:00") if midnights else date for date in extent.dates)
        text += f" ({' .. '.join(list(dates)[:count])})"
    return f"{'value' if is_single else 'values'}: {text}"


def _headline(node: Node) -> str:
    if isinstance(node, Extra):
        return f"  {node.kind}" + (f" to {node.points_to}" if node.points_to else "")
    if isinstance(node, ArrayInfo):
        return f"  {summarise(node)}" + (f"  (unreadable: {node.problem})" if node.problem else "")
    return "/"
