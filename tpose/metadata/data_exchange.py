"""Data Exchange, for tomography: images in the default order `theta:y:x` need no `axes` attribute.

In any other order the attribute is mandatory, so a permuted array gains it. An `axes` attribute
that is already there follows the axes in `axis_attributes.py`. The dark and white images share
their rows and columns with the projections, but have angles of their own.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from tpose.core.frozen import replace
from tpose.core.model import Dataset, Node, join, leaf, parent
from tpose.core.relations import Link, Relations
from tpose.metadata.imaging import ListedName
from tpose.metadata.protocol import Change, Convention

_ANGLES = {"data": "theta", "data_dark": "theta_dark", "data_white": "theta_white"}
_GROUP = re.compile(r"exchange(_[0-9]+)?")
_UNNAMED = "."  # as in NeXus
_MARK = "implements"  # at the root, it lists the parts of the standard that the file has


class DataExchange(Convention):
    def read(self, dataset: Dataset) -> Dataset:
        links, named = tuple(_links(dataset)), dict[str, Node]()
        for path, names in _images(dataset).items():
            if not any((info := dataset.arrays[path]).names) and len(set(names) - {""}) == 3:
                named[path] = replace(info, names=tuple(map(ListedName, names)), named_by_user=True)
        dataset = dataset.updated(named)
        return dataset.related(Relations(links)) if links else dataset

    def follow(self, change: Change, target: Dataset) -> Dataset:
        if not change.keeps_groups:
            return target
        changed: dict[str, Node] = {}
        for path, names in _images(change.source).items():
            axis_map, array = change.axis_maps[path], target.arrays[change.paths[path]]
            if not axis_map.moves or "axes" in array.attrs or not array.ndim:
                continue
            pairs = zip(axis_map.follow(names, ""), axis_map.names, strict=True)
            axes = ":".join(old or new or _UNNAMED for old, new in pairs)
            changed[change.paths[path]] = array.with_attrs({"axes": axes})
        return target.updated(changed)


def _links(dataset: Dataset) -> Iterator[Link]:
    arrays, images = dataset.arrays, _images(dataset)
    for path, names in images.items():
        data = join(parent(path), "data")
        for axis, name in enumerate(names):
            length, values = arrays[path].shape[axis], join(parent(path), name)
            if values in arrays and arrays[values].shape == (length,):
                yield Link(path, axis, values, is_coordinate=True)
            if path != data and name in ("y", "x") and name in images.get(data, ()):
                own = images[data].index(name)
                if arrays[data].shape[own] == length:
                    yield Link(data, own, path, axis)


def _images(dataset: Dataset) -> dict[str, list[str]]:
    """The projections, darks and whites of a Data Exchange file, with the names of their axes."""
    if _MARK not in dataset.nodes and _MARK not in dataset.attrs_of(""):
        return {}
    found = {}
    for path, info in dataset.arrays.items():
        if leaf(path) in _ANGLES and _GROUP.fullmatch(parent(path)) and info.ndim == 3:
            names = str(info.attrs.get("axes", f"{_ANGLES[leaf(path)]}:y:x")).split(":")
            if len(names) == 3:
                found[path] = [name.strip() for name in names]
    return found
