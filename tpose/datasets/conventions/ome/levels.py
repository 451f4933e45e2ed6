"""One array on its way into a new OME-Zarr image, or out of the image that it was a level of."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tpose.axes.axis_map import AxisMap
from tpose.core.errors import listing
from tpose.core.model import ArrayInfo, Dataset, Group, Names
from tpose.datasets.conventions.ome.images import LEVEL, MALFORMED, image_around
from tpose.datasets.conventions.ome.multiscales import (
    SPACE,
    Entry,
    check_order,
    new_axis,
    reordered,
    target_names,
    versioned,
)
from tpose.datasets.conventions.protocol import Change
from tpose.formats.base import Warn

_VOXEL_SIZE = "element_size_um"  # as Fiji and ilastik record it: one entry for each space axis
_USUAL_ORDER = ("z", "y", "x")
_MICROMETRES = {"angstrom": 1e-4, "picometer": 1e-6, "nanometer": 1e-3, "micrometer": 1.0}
_MICROMETRES |= {"millimeter": 1e3, "centimeter": 1e4, "meter": 1e6}


def new_image(change: Change, target: Dataset) -> Dataset:
    """An image of one level. A level of another image brings its axes and its place."""
    ((path, how),) = change.hows.items()
    info = target.arrays[LEVEL]
    metadata = image_around(change.source, info)
    known = [axis["name"] for axis in metadata["multiscales"][0]["axes"]] if metadata else []
    if not set(known) <= set(info.names):
        metadata, known = None, []
    names, attrs = target_names(info.names, known), dict(info.attrs)
    if metadata is None:
        sizes = _recorded_sizes(info, _in_source_order(names, how), change.warn)
        metadata, known = {"multiscales": [_new_entry(sizes)]}, list(sizes)
        if sizes:
            del attrs[_VOXEL_SIZE]
            change.settle(path, [_VOXEL_SIZE])
    entry = reordered(metadata["multiscales"][0], names)
    check_order(entry, info, "SOURCE out.zarr")
    if unknown := [name for name in names if name in SPACE and name not in known]:
        change.warn(
            f"the pixel sizes along {', '.join(unknown)} are unknown, and are recorded as 1."
        )
    image = Group(versioned(metadata | {"multiscales": [entry]}, change.zarr_version))
    level = replace(info, names=names, attrs=attrs, nested_keys=True)
    return replace(target, nodes={"": image, LEVEL: level})


def with_voxel_sizes(change: Change, target: Dataset) -> Dataset:
    """A level that leaves its image takes its voxel sizes along; a warning names what it cannot."""
    ((path, how),) = change.hows.items()
    level = change.source.arrays[path]
    metadata = None if change.in_place else image_around(change.source, level)
    if metadata is None:
        return target
    entry, info = metadata["multiscales"][0], target.arrays[change.paths[path]]
    try:
        scales, shifted = _scales(entry)
        sizes = _in_micrometres(entry, scales)
    except MALFORMED:
        change.warn("the transformations of the image cannot be read, and are left out.")
        return target
    space = [size for size in how.follow(sizes, None) if size is not None]
    kept = change.format.keeps_attributes and len(space) in (2, 3)
    if kept and _VOXEL_SIZE not in info.attrs:
        change.settle(path, [_VOXEL_SIZE])
        attrs = {**info.attrs, _VOXEL_SIZE: space}
        target = target.updated({change.paths[path]: replace(info, attrs=attrs)})
    lost = [
        f"the scale along {axis['name']}"
        for axis, scale, size in zip(entry["axes"], scales, sizes, strict=True)
        if (scale != 1 or size is not None) and not (kept and size is not None)
    ]
    if lost or shifted:
        change.warn(
            f"the level leaves its image without {listing(lost + ['its translation'] * shifted)}; "
            "a target that ends in .ome.zarr keeps all of that."
        )
    return target


def _scales(entry: Entry) -> tuple[list[float], bool]:
    """The level's scale along each axis, and whether the level is translated at all."""
    holders = (entry["datasets"][0], entry)
    steps = [step for holder in holders for step in holder.get("coordinateTransformations") or ()]
    factors = [step["scale"] for step in steps if step["type"] == "scale"]
    scales = [math.prod(float(f[axis]) for f in factors) for axis in range(len(entry["axes"]))]
    return scales, any(any(step["translation"]) for step in steps if step["type"] == "translation")


def _in_micrometres(entry: Entry, scales: list[float]) -> list[float | None]:
    """The size along each space axis, and None elsewhere. One unknown unit leaves all unknown."""
    units = [
        _MICROMETRES.get(axis.get("unit"), math.nan) if axis.get("type") == "space" else None
        for axis in entry["axes"]
    ]
    if any(unit is not None and math.isnan(unit) for unit in units):
        return [None] * len(units)
    return [None if unit is None else unit * n for unit, n in zip(units, scales, strict=True)]


def _in_source_order(names: Names, how: AxisMap) -> Names:
    """The names that the target's axes have, for the source's axes alone."""
    return how.permutation.inverse().apply(names)[: len(names) - how.added]


def _recorded_sizes(info: ArrayInfo, source_names: Names, warn: Warn) -> dict[str, float]:
    """The voxel sizes that an array's attribute records, in micrometres, by axis name."""
    value: Any = info.attrs.get(_VOXEL_SIZE, [])
    listed = np.ravel(np.array(value, object))
    if len(listed) not in (2, 3) or not all(isinstance(n, int | float) and n > 0 for n in listed):
        return {}
    space = [name for name in source_names if name in _USUAL_ORDER]
    usual = space == [name for name in _USUAL_ORDER if name in space]
    order = list(_USUAL_ORDER) if usual else space
    sizes = dict(zip(map(str, order[::-1]), map(float, listed[::-1]), strict=False))
    if not usual and len(set(listed)) > 1:
        shown = ", ".join(f"{name} {sizes[name]:g}" for name in reversed(sizes))
        warn(f"{_VOXEL_SIZE} is read in the order of the source's axes: {shown}.")
    return sizes


def _new_entry(sizes: Mapping[str, float]) -> Entry:
    """An image with just the axes whose sizes are known."""
    scale = {"type": "scale", "scale": list(sizes.values())}
    return {
        "name": "image",
        "axes": [new_axis(name) | {"unit": "micrometer"} for name in sizes],
        "datasets": [{"path": LEVEL, "coordinateTransformations": [scale]}],
    }
