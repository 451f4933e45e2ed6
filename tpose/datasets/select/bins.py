"""Decides how each array that has a binned axis is reduced.

With `--bin time=24 --reduce max`, `tas` gets the maxima, the coordinate `time` the means, and
`time_bnds` the outer bounds. An array of classes, such as a label image, has no mean or sum, so it
gets the most frequent class.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from tpose import formats
from tpose.axes.axis_map import AxisMap
from tpose.axes.cuts import Bin, Cut
from tpose.core.errors import TposeError, brief
from tpose.core.frozen import replace
from tpose.core.ml_floats import numeric
from tpose.core.model import ArrayInfo, Dataset, leaf
from tpose.core.numbers import FLOAT32, FLOAT64, as_item, is_float, is_real
from tpose.core.options import EXCLUDE, UNPACK
from tpose.core.positions import Binned
from tpose.core.quantity import PerPosition, Quantity
from tpose.core.reduction import Method, Reduction
from tpose.datasets.default_fill import default_fill, implied_missing
from tpose.datasets.select.rules import subject_of

_OPPOSITE: dict[Method, Method] = {"min": "max", "max": "min"}


def with_reductions(
    dataset: Dataset, axis_maps: Mapping[str, AxisMap], cuts: Sequence[Cut], label: str
) -> dict[str, AxisMap]:
    """The maps with a reduction in their bins. A coordinate that can have none is left without."""
    asked = next(cut.take.method for cut in cuts if isinstance(cut.take, Bin))
    relations, result = dataset.relations, dict(axis_maps)
    is_all = len(axis_maps) > 1
    bounds = {path for _, path in relations.bounds} if is_all else set()
    for path in (path for path, each in axis_maps.items() if each.is_binned):
        info, subject, ranges = dataset.arrays[path], subject_of(label, path), result[path].ranges
        is_coordinate = is_all and path in relations.coordinates
        how = None
        if path in bounds:
            has_ends = info.shape[-1:] == (2,) and not isinstance(ranges[-1], Binned)
            how = reduction_of(info, "outer", subject) if has_ends and _has_numbers(info) else None
        elif _has_numbers(info) and is_coordinate:
            how = _of_coordinate(dataset, path, axis_maps[path], subject)
        elif _has_numbers(info):
            how = reduction_of(info, method_for(dataset, path, asked), subject)
            how = _with_default_fill(how, info) if formats.traits(dataset).dimensions else how
        elif not is_coordinate:
            raise TposeError(
                f"{subject} has the type {brief(info.type_label)}, which cannot be binned.",
                f"Leave it out with {EXCLUDE(path, quoted=True)}."
                if is_all
                else "Only real numbers and times can; a slice takes every other item of any type.",
            )
        own = (replace(r, reduction=how) if isinstance(r, Binned) else r for r in ranges)
        result[path] = replace(result[path], ranges=tuple(own))
    return result


def _of_coordinate(
    dataset: Dataset, path: str, axis_map: AxisMap, subject: str
) -> Reduction | None:
    from tpose.metadata.bins import coordinate_method

    if (method := coordinate_method(dataset, path, axis_map)) is None:
        return None
    info = dataset.arrays[path]
    how = reduction_of(info, method_for(dataset, path, method), subject)
    if how.method == "mean" and info.dtype.kind in "iu" and not info.is_packed:
        how = replace(how, result=FLOAT64)
    # CF allows missing values in auxiliary coordinates only.
    may_be_unwritten = formats.traits(dataset).dimensions and info.names != (leaf(path),)
    return _with_default_fill(how, info) if may_be_unwritten else how


def _with_default_fill(how: Reduction, info: ArrayInfo) -> Reduction:
    """What netCDF has filled in takes no part, as in the means of netCDF4's masked arrays."""
    unwritten = tuple(each.item() for each in implied_missing(info))
    # Under `_Unsigned`, the default fill would be a value in the middle of the range.
    if not unwritten or unwritten[0] in how.missing or how.source != info.dtype:
        return how
    if how.missing:
        return replace(how, missing=how.missing + unwritten)
    if is_float(how.result):  # a bin of NaN alone must stay NaN
        return replace(how, missing=unwritten, implied=math.nan)
    empty = unwritten[0] if how.result == how.source else default_fill(how.result).item()
    return replace(how, missing=unwritten, implied=empty)


def _has_numbers(info: ArrayInfo) -> bool:
    is_plain = not info.packed_type and not info.stored_type
    return is_plain and (is_real(info.dtype) or info.dtype.kind in "mM")


def method_for(dataset: Dataset, path: str, asked: Method) -> Method:
    """The method that is asked for, unless it would add numbers that only name classes."""
    info = dataset.arrays[path]
    if asked not in ("mean", "sum") or is_float(info.dtype):
        return asked
    from tpose.metadata.bins import holds_classes

    return "mode" if holds_classes(dataset, path) else asked


def reduction_of(info: ArrayInfo, method: Method, subject: str) -> Reduction:
    """The reduction of an array of numbers or times."""
    if info.dtype.kind in "mM":
        if method == "sum" and info.dtype.kind == "M":
            raise TposeError(f"{subject} holds dates, which have no sum.", "Use another reduction.")
        counts = np.dtype(f"{info.dtype.str[0]}i8")
        return Reduction(method, counts, counts, (int(np.iinfo(counts).min),), subject)
    quantity = info.quantity or Quantity()
    source = result = numeric(quantity.item_type(info.dtype))
    scales = quantity.scale.values if isinstance(quantity.scale, PerPosition) else [quantity.scale]
    falls = {each is not None and each < 0 for each in scales}
    if (method == "sum" and not quantity.is_neutral) or (method in _OPPOSITE and len(falls) > 1):
        raise TposeError(
            f"{subject} is packed, so the {method} of its items is not that of its values.",
            f"Add {UNPACK('float32')}, which applies the scale and the offset first.",
        )
    if method == "sum" and is_float(source):
        result = source if source.itemsize >= FLOAT32.itemsize else FLOAT32
    elif method == "sum":
        result = np.dtype("u8" if source.kind == "u" else "i8")
    items = (as_item(each, source) for each in quantity.missing if source.kind != "b")
    missing = tuple(dict.fromkeys(i.item() for i in items if i is not None and i == i))
    of_items = _OPPOSITE.get(method, method) if True in falls else method
    return Reduction(
        of_items, source, result, missing, subject, method if of_items != method else None
    )
