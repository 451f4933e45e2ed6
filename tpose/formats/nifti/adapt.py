"""Decides what the header of a NIfTI target says, and refuses what it cannot say."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from nibabel.spatialimages import HeaderDataError

from tpose.axes.names import describe
from tpose.core.errors import TposeError
from tpose.core.model import ArrayInfo, Dataset
from tpose.core.options import AXES
from tpose.formats.base import Losses
from tpose.formats.nifti.header import NAMES, TYPES, encode_header
from tpose.formats.volume import bare_array, check_shape, lower_names, packing, wrong_type
from tpose.metadata.headers.fields import with_item
from tpose.metadata.nifti.fields import CIFTI_EXTENSION, CIFTI_INTENTS, SPACE, TIME, NiftiHeader

_LONGEST_IN_VERSION_1 = 32767
_WORLD = ("x", "y", "z")
_TIME_NAMES = ("t", "time")
_UNNAMED = "an unnamed axis"


def adapted(dataset: Dataset, losses: Losses) -> ArrayInfo:
    """The one array, with no attributes but its header and its scale."""
    (info,) = dataset.arrays.values()
    found, scale = NiftiHeader.find(info), packing(info)
    kept = [*(NiftiHeader.keys() if found else ()), *scale]
    bare = bare_array(dataset, "NIfTI", kept, losses, fortran=True)
    check_shape("NIfTI", info, range(1, NiftiHeader.RANK + 1))
    if bare.dtype.newbyteorder("=") not in TYPES:
        raise wrong_type("NIfTI", info, TYPES.values())

    header = _carried(found, info) if found else _made(info)
    for number in range(TIME, info.ndim + 1):
        header = _forwards(header, number, info.shape[number - 1], losses)
    if max(info.shape) > _LONGEST_IN_VERSION_1:
        header = replace(header, version=2)
    if header.version == 1 and any(float(np.float32(each)) != each for each in scale.values()):
        losses.metadata.append("every digit of the scale and offset (they become float32)")
    _note_lost_labels(info, header, losses)
    result = replace(bare, attrs=replace(header, shape=info.shape).attributes() | scale)
    try:
        with np.errstate(all="raise", under="ignore"):
            encode_header(result)
    except (ValueError, LookupError, ArithmeticError, HeaderDataError) as error:
        raise TposeError(
            f"the array's geometry or nifti_* attributes do not fit a NIfTI header: {error}.",
            "Correct them in the source, or write HDF5 or Zarr.",
        ) from None
    return result


def _carried(header: NiftiHeader, info: ArrayInfo) -> NiftiHeader:
    """The header that came with the array."""
    if header.intent_code in CIFTI_INTENTS and CIFTI_EXTENSION not in header.extension_codes:
        raise TposeError(
            "the source is CIFTI, whose XML describes its axes and cannot follow a change of them.",
            "Write HDF5, Zarr or .npy, or use wb_command -cifti-transpose.",
        )
    header = header.in_array_order()
    if any(number not in (0, place) for place, number in enumerate(header.axes, 1)):
        raise _wrong_order(info, header.axes)
    return replace(header, axes=tuple(range(1, info.ndim + 1))).with_geometry(info.geometry)


def _made(info: ArrayInfo) -> NiftiHeader:
    """The header of an array from another format. Axes named x, y and z point those ways."""
    names = lower_names(info)
    geometry = info.geometry or (None,) * info.ndim
    meanings = [
        TIME if name in _TIME_NAMES or (each and each.is_time)
        else 1 if name in _WORLD or (each and each.is_length)
        else 0
        for name, each in zip(names, geometry, strict=True)
    ]  # fmt: skip
    if TIME in meanings[:3] + meanings[TIME:] or 1 in meanings[3:]:
        raise _wrong_order(info, tuple(meanings))
    header = NiftiHeader(tuple(range(1, info.ndim + 1)), info.shape).with_geometry(info.geometry)
    spatial = {number: each for number, each in zip(SPACE, geometry, strict=False) if each}
    if not spatial:
        return header
    labels = [*names, "", ""][:3]
    free = (row for row, axis in enumerate(_WORLD) if axis not in labels)
    rows = (
        _WORLD.index(name) if name in _WORLD and name not in labels[:place] else next(free)
        for place, name in enumerate(labels)
    )
    return header.placed(spatial, tuple(rows))


def _wrong_order(info: ArrayInfo, meanings: tuple[int, ...]) -> TposeError:
    """`meanings` has NIfTI's number for each axis, with any of 1 to 3 for space."""
    labels = [name or _UNNAMED for name in info.names]
    spatial = [label for label, n in zip(labels, meanings, strict=True) if n in SPACE]
    later = {n: label for label, n in zip(labels, meanings, strict=True) if n >= TIME}
    others = [label for label, n in zip(labels, meanings, strict=True) if not n]
    order = spatial[:3]
    for place in range(len(order) + 1, max(later, default=0) + 1):
        takes_other = others and (place > TIME or not spatial)
        order.append(later.get(place) or (others.pop(0) if takes_other else "new"))
    order += others
    remedy = "Put the spatial axes first and time fourth"
    if all(info.names) and len(order) - order.count("new") == info.ndim:
        remedy += f", as in {AXES(','.join(order))}"
    elif len(spatial) == len(SPACE) and not later and _UNNAMED not in spatial:  # as in a stack
        remedy += f", as in {AXES(','.join([*spatial, '...']))}"
    return TposeError(
        "the first three axes of NIfTI are space and the fourth is time, so it cannot hold "
        f"{describe(info.shape, info.names)}.",
        f"{remedy}; or write HDF5, Zarr or .npy.",
    )


def _forwards(header: NiftiHeader, number: int, length: int, losses: Losses) -> NiftiHeader:
    """Only the affines can say that an axis runs backwards."""
    if (step := header.pixdim[number - 1]) >= 0:
        return header
    losses.warn(f"axis {NAMES[number - 1]} now runs backwards, which NIfTI cannot record.")
    if number == TIME:
        header = replace(header, toffset=header.toffset + (length - 1) * step)
    return replace(header, pixdim=with_item(header.pixdim, number - 1, -step))


def _note_lost_labels(info: ArrayInfo, header: NiftiHeader, losses: Losses) -> None:
    usual = {*NAMES, *_WORLD, *_TIME_NAMES, ""}
    if not info.named_by_user and not usual >= set(lower_names(info)):
        losses.metadata.append("axis names")
    for number, each in enumerate(info.geometry or (), 1):
        unit = header.space_unit if number in SPACE else header.time_unit if number == TIME else ""
        if each and each.unit and each.converted(unit) is None:
            losses.metadata.append(f"the unit {each.unit} of axis {NAMES[number - 1]}")
        if each and each.origin and number > TIME:
            losses.metadata.append(f"the origin of axis {NAMES[number - 1]}")
