"""Makes the attributes that speak of an array's values follow `--bin`.

After `--bin time=24 --reduce sum`, CF's `cell_methods` ends in "time: sum", a `valid_range` is
gone, and the `_FillValue` of integers has the sum's 64 bits.
"""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from tpose.axes.axis_map import AxisMap
from tpose.core.errors import TposeError, Warn, listing
from tpose.core.frozen import replace
from tpose.core.made import Made
from tpose.core.model import ArrayInfo, Dataset, Group, leaf, parent
from tpose.core.numbers import is_among, is_float
from tpose.core.options import EXCLUDE, UNPACK
from tpose.core.placement import BAND_WIDTHS
from tpose.core.positions import Binned
from tpose.core.quantity import Quantity
from tpose.core.reduction import Method, Reduction
from tpose.metadata.cf.longitudes import is_longitude, means_across_jumps
from tpose.metadata.cf.references import named_by
from tpose.metadata.imaging import Kind, axis_kinds
from tpose.metadata.ome import multiscales
from tpose.metadata.ome.images import image_around
from tpose.metadata.protocol import AxisMaps, Change, Convention

_OF_CLASSES = {"flag_values", "flag_masks", "flag_meanings", "class names", "class lookup"}
_NIFTI_LABELS = (1002, 1003)  # intent codes
_LIMITS = re.compile(r"valid_(range|min|max)|nifti_cal_(min|max)|ColorMap|SATURATE|SATLEVEL")
_IN_CF = {"min": "minimum", "max": "maximum"}
_OF_CF = {"cell_methods", "standard_name", "units"}


def holds_classes(dataset: Dataset, path: str) -> bool:
    """Whether an array's integers only name classes, as those of a label image do."""
    info, group = dataset.arrays[path], dataset.nodes.get(parent(path))
    around = image_around(info) or {}
    if isinstance(group, Group):
        around = around | multiscales.split(group.attrs)[0]
    is_label = "image-label" in around or leaf(parent(parent(path))) == "labels"
    # A palette of 16 bits is a microscope's tint for intensities.
    has_palette = "ColorMap" in info.attrs and info.dtype.itemsize == 1
    is_atlas = np.isin(info.attrs.get("nifti_intent_code", 0), _NIFTI_LABELS).any()
    is_named = "enum" in info.marks or not _OF_CLASSES.isdisjoint(info.attrs)
    return bool(is_label or has_palette or is_atlas or is_named)


def coordinate_method(dataset: Dataset, path: str, axis_map: AxisMap) -> Method | None:
    """How a coordinate is binned, or None if it cannot be. The areas or volumes of cells add up."""
    if leaf(path) == BAND_WIDTHS:
        return None
    if not any(path in named_by(dataset, each, "cell_measures") for each in dataset.arrays):
        return "mean"
    pairs = zip(axis_kinds(dataset.arrays[path]), axis_map.ranges, strict=True)
    in_time = {kind is Kind.TIME for kind, taken in pairs if isinstance(taken, Binned)}
    return None if len(in_time) > 1 else "mean" if True in in_time else "sum"


class Bins(Convention):
    def left_out(self, dataset: Dataset, axis_maps: AxisMaps, warn: Warn) -> set[str]:
        gone = {path for path, each in axis_maps.items() if each.is_binned and not each.reduction}
        if gone:
            warn(f"left out, since they cannot be binned: {listing(sorted(gone))}.")
        return gone

    def follow(self, change: Change, target: Dataset) -> Dataset:
        for path, source, axis_map in change.changed():
            if (how := axis_map.reduction) is None:
                continue
            name = change.paths[path]
            if how.method == "sum" or how.result != how.source:
                target = _widened(target, name, how, change.warn)
            is_coordinate = change.keeps_groups and path in change.source.relations.coordinates
            if is_coordinate and how.method == "mean" and is_longitude(path, source):
                target = _with_mean_longitudes(change, path, target)
            if not is_coordinate and how.method != "outer":
                has_cf = "cell_methods" in source.attrs or (
                    change.format.follows_cf and not _OF_CF.isdisjoint(source.attrs)
                )
                info = target.arrays[name]
                info = _with_cell_method(info, source, axis_map, how) if has_cf else info
                target = target.updated({name: info})
        return target


def _with_mean_longitudes(change: Change, path: str, target: Dataset) -> Dataset:
    """Plain means are wrong where a bin spans the jump from 180 to -180, or from 360 to 0."""
    source, axis_map = change.source.arrays[path], change.axis_maps[path]
    info, quantity = target.arrays[change.paths[path]], source.quantity or Quantity()
    if not info.nbytes:
        return target
    items = change.whole(path)
    scale: Any = quantity.scale if np.isscalar(quantity.scale) else 1
    missing = axis_map.reduction.missing if axis_map.reduction else ()
    degrees = np.where(is_among(items, missing), np.nan, items * np.float64(scale))
    if (means := means_across_jumps(degrees, axis_map.positions(source.shape))) is None:
        return target
    if quantity.is_packed or not is_float(info.dtype):
        raise TposeError(
            f"a bin of {path} spans a jump of 360 degrees, and its type may not hold the mean.",
            f"Add {UNPACK('float64')} if it is packed, or else {EXCLUDE(path, quoted=True)}.",
        )
    means[np.isnan(means)] = quantity.missing[0] if quantity.missing else np.nan
    parts = means.reshape(axis_map.parts_shape(source.shape)).transpose(tuple(axis_map.permutation))
    values = parts.reshape(info.shape).astype(info.dtype, order="C")
    return target.updated({change.paths[path]: replace(info, details=Made(values))})


def _widened(dataset: Dataset, path: str, how: Reduction, warn: Warn) -> Dataset:
    """For sums, which outgrow any limit, and for the means of integer coordinates."""
    from tpose.arrays.steps.cast import Cast
    from tpose.metadata.values import revalued

    info = dataset.arrays[path]
    if void := [key for key in info.attrs if how.method == "sum" and _LIMITS.fullmatch(key)]:
        subject = path or "the array"
        warn(f"{subject} is {how}, so the limits of its values are left out: {listing(void)}.")
        dataset = dataset.updated({path: info.without_attrs(void)})
    if how.result == how.source and (how.marks == how.missing or how.implied is not None):
        return dataset
    pairs = zip(map(how.source.type, how.missing), map(how.result.type, how.marks), strict=True)
    return revalued(dataset, path, Cast(how.source, how.result, missing=tuple(pairs)), warn)


def _with_cell_method(
    info: ArrayInfo, source: ArrayInfo, axis_map: AxisMap, how: Reduction
) -> ArrayInfo:
    before = info.attrs.get("cell_methods", "")
    pairs = zip(source.names, axis_map.ranges, strict=True)
    names = [f"{name}: " for name, taken in pairs if name and isinstance(taken, Binned)]
    if not names or not isinstance(before, str):
        return info
    added = "".join(names) + _IN_CF.get(how.of_values, how.of_values)
    return info.with_attrs({"cell_methods": f"{before} {added}".strip()})
