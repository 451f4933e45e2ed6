"""Decides what the header of a NIfTI target says, and refuses an order that it cannot have."""

from __future__ import annotations

import numpy as np

from tpose.axes.names import describe
from tpose.core.errors import TposeError, Warn
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo
from tpose.core.options import AXES
from tpose.core.placement import UNCALIBRATED, Placement
from tpose.metadata.imaging import forwards, lower_names
from tpose.metadata.nifti.fields import (
    CIFTI_EXTENSION,
    CIFTI_INTENTS,
    NAMES,
    OF_SPECIMEN,
    SPACE,
    SPACES,
    TIME,
    WORLD,
    NiftiHeader,
)

_TIME_NAMES = ("t", "time")
_ALIGNED = 2  # in nifti1.h, "aligned to another file's" coordinates, or to anatomy
_IDENTITY = tuple(map(tuple, np.eye(4).tolist()))


def header_for(info: ArrayInfo, lose: Warn) -> NiftiHeader:
    """The header that came with the array, or a new one. `lose` names what neither can hold."""
    found = NiftiHeader.find(info)
    header = found or _made(info.placement or Placement(info.ndim))
    if header.intent_code in CIFTI_INTENTS and CIFTI_EXTENSION not in header.extension_codes:
        raise TposeError(
            "the source is CIFTI, whose XML describes its axes and cannot follow a change of them.",
            "Write HDF5, Zarr or .npy, or use wb_command -cifti-transpose.",
        )
    meanings = _meanings(info, found)
    if (order := _nearest(meanings)) != list(range(info.ndim)):
        raise _wrong_order(info, order)
    axes = tuple(range(1, info.ndim + 1))
    if not found or found.axes != axes:
        header = found.in_array_order() if found else header
        header = replace(header, axes=axes, shape=info.shape).with_placement(info.placement)
    if header.space_unit and info.placement and not header.affines and _lacks_a_size(info):
        header = header.with_placement(info.placement.without(range(len(SPACE))))
    for number, sampling in zip(axes[3:], forwards(info)[3:], strict=True):
        if header.pixdim[number - 1] < 0:  # only an affine can say that an axis runs backwards
            header = header.with_step(number, sampling)
    if not info.named_by_user and not {*NAMES, *WORLD, *_TIME_NAMES, ""} >= {*lower_names(info)}:
        lose("axis names")
    return header


def _lacks_a_size(info: ArrayInfo) -> bool:
    """Whether an axis of space has no step. All three share a unit, so it would pass for 1 mm."""
    sides = zip(lower_names(info)[:3], info.shape, info.geometry or (), strict=False)
    return any(
        name in (*NAMES[:3], *WORLD) and length > 1 and each in (None, UNCALIBRATED)
        for name, length, each in sides
    )


def _made(placement: Placement) -> NiftiHeader:
    """Readers take any affine for an anatomical orientation, so voxel sizes alone get none.

    A unit cell gets one all the same if it is skewed or off the origin, which nothing else can say.
    A crystal or a molecule has no left or right that this could get wrong, and keeps its hand.
    """
    if rows := placement.in_frame("anatomy"):
        space = rows[0].frame and rows[0].frame.definition
        code = next((code for code, name in SPACES.items() if name == space), _ALIGNED)
        return NiftiHeader(sform=_IDENTITY, sform_code=code, qform=_IDENTITY, qform_code=code)
    from tpose.metadata.mrc.fields import CELL

    rows = tuple(row for row in placement.rows if row.frame == CELL)
    if any(row.origin or np.count_nonzero(row.steps) > 1 for row in rows):
        return NiftiHeader(sform=_IDENTITY, sform_code=_ALIGNED, descrip=OF_SPECIMEN)
    return NiftiHeader()


def nearest_order(info: ArrayInfo) -> list[int | None]:
    """The order that NIfTI allows and that is most like the array's own. None is a new axis."""
    return _nearest(_meanings(info, NiftiHeader.find(info)))


def _meanings(info: ArrayInfo, header: NiftiHeader | None) -> tuple[int, ...]:
    """NIfTI's number for each axis, with any of 1 to 3 for space, and 0 where any will do."""
    if header:
        return header.axes
    return tuple(
        TIME if name in _TIME_NAMES or (each and each.is_time)
        else 1 if name in WORLD or (each and each.is_length)
        else 0
        for name, each in zip(lower_names(info), info.samplings, strict=True)
    )  # fmt: skip


def _nearest(meanings: tuple[int, ...]) -> list[int | None]:
    """If an axis is out of place, space comes first, time fourth, and the others fill the rest."""
    if all(n in (0, place) or {n, place} <= {*SPACE} for place, n in enumerate(meanings, 1)):
        return list(range(len(meanings)))
    spatial = [axis for axis, number in enumerate(meanings) if number in SPACE]
    later = {number: axis for axis, number in enumerate(meanings) if number >= TIME}
    others = [axis for axis, number in enumerate(meanings) if not number]
    order: list[int | None] = [*spatial[:3]]
    for place in range(len(order) + 1, max(later, default=0) + 1):
        takes_other = others and (place > TIME or not spatial)
        order.append(later[place] if place in later else others.pop(0) if takes_other else None)
    order += others
    # No order helps an array with two axes of time, or four of space. It gets an empty one.
    return order if len(order) - order.count(None) == len(meanings) else []


def _wrong_order(info: ArrayInfo, order: list[int | None]) -> TposeError:
    names = ["new" if axis is None else info.names[axis] or "" for axis in order]
    remedy = "Put the spatial axes first and time fourth"
    if names and all(names):
        remedy += f", as in {AXES(','.join(names))}"
    elif all(names[:3]) and names and not any(names[3:]):  # as in a stack
        remedy += f", as in {AXES(','.join([*names[:3], '...']))}"
    return TposeError(
        "the first three axes of NIfTI are space and the fourth is time, so it cannot hold "
        f"{describe(info.shape, info.names)}.",
        f"{remedy}; or write HDF5, Zarr or .npy.",
    )
