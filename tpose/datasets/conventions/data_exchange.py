"""Data Exchange, for tomography: images in the default order `theta:y:x` need no `axes` attribute.

In any other order the attribute is mandatory, so a permuted array gains it. An `axes` attribute
that is already there follows the axes in `axis_attributes.py`.
"""

from __future__ import annotations

import re
from dataclasses import replace

from tpose.core.model import Dataset, Node, leaf, parent
from tpose.datasets.conventions.protocol import Change, Convention

_ANGLES = {"data": "theta", "data_dark": "theta_dark", "data_white": "theta_white"}
_GROUP = re.compile(r"exchange(_[0-9]+)?")
_MARK = "implements"  # at the root, it lists the parts of the standard that the file has


class DataExchange(Convention):
    def follow(self, change: Change, target: Dataset) -> Dataset:
        nodes = change.source.nodes
        marked = _MARK in nodes or _MARK in getattr(nodes.get(""), "attrs", ())
        if not marked or not change.keeps_groups:
            return target
        changed: dict[str, Node] = {}
        for path, info, how in change.moved():
            standard = leaf(path) in _ANGLES and _GROUP.fullmatch(parent(path)) and info.ndim == 3
            if standard and "axes" not in info.attrs and not how.added:
                axes = ":".join(how.permutation.apply([_ANGLES[leaf(path)], "y", "x"]))
                array = target.arrays[change.paths[path]]
                changed[change.paths[path]] = replace(array, attrs={**array.attrs, "axes": axes})
        return target.updated(changed)
