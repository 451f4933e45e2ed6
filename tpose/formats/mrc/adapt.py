"""Decides what the header of an MRC target says.

IMOD needs mapc, mapr and maps to be 1, 2 and 3, and mrcfile ignores them. So a new order of axes
turns the specimen: the target's axes are Z, Y and X again, and bring their sizes and origins along.
"""

from __future__ import annotations

import itertools
import struct
from dataclasses import replace

import numpy as np

from tpose.core.errors import TposeError
from tpose.core.model import ArrayInfo, Dataset
from tpose.core.options import FLIP
from tpose.formats.base import Losses
from tpose.formats.mrc.header import IMOD_SIGNED_BYTES, NAMES, encode_header
from tpose.formats.volume import bare_array, check_shape, lower_names, wrong_type
from tpose.metadata.headers.fields import with_item
from tpose.metadata.mrc.fields import UNIT, USUAL_AXES, MrcHeader
from tpose.storage.locations import Location

_TYPES = ("int8", "int16", "uint16", "float16", "float32", "complex64")
_IMAGE_STACKS = (".mrcs", ".st")
_TRIPLES = ("voxel_size", "flipped", "origin", "start", "grid", "cell_angles")


def adapted(dataset: Dataset, target: Location, losses: Losses) -> ArrayInfo:
    """The one array, with no attributes but its header."""
    (info,) = dataset.arrays.values()
    found = MrcHeader.find(info)
    bare = bare_array(dataset, "MRC", MrcHeader.keys() if found else (), losses, fortran=False)
    check_shape("MRC", info, range(2, 5))
    header = replace(found or _made(info, target), shape=info.shape)
    dtype = _item_type(bare, header, losses)
    if dtype == np.int8 and header.imod_flags >= 0:
        header = replace(header, imod_flags=header.imod_flags | IMOD_SIGNED_BYTES)

    header = _with_three_axes(header, losses).with_geometry(info.geometry)
    is_from_specimen = bool(found) or {"x", "y"} <= set(lower_names(info))
    header = _for_rank(_turned(header, is_from_specimen, losses), losses)
    _note_lost_labels(info, losses)
    result = replace(bare, dtype=dtype, attrs=header.attributes())
    try:
        with np.errstate(all="raise", under="ignore"):
            encode_header(result)
    except (ValueError, ArithmeticError, struct.error) as error:
        raise TposeError(
            f"the array's shape, geometry or mrc_* attributes do not fit an MRC header: {error}.",
            "Correct them in the source, or write HDF5 or Zarr.",
        ) from None
    return result


def _item_type(info: ArrayInfo, header: MrcHeader, losses: Losses) -> np.dtype:
    if info.dtype.name in _TYPES:
        return info.dtype
    if info.dtype != np.uint8:
        raise wrong_type("MRC", info, _TYPES)
    if header.imod_flags >= 0 and not header.imod_flags & IMOD_SIGNED_BYTES:
        return info.dtype  # as the source, an old IMOD file, had it
    losses.warn("the bytes of MRC are signed, so the same values are written as uint16.")
    return np.dtype(np.uint16)


def _made(info: ArrayInfo, target: Location) -> MrcHeader:
    """The header of an array from another format, whose axes may be named x, y and z."""
    names, numbers = lower_names(info)[-3:], {name: n for n, name in NAMES.items()}
    axes = tuple(numbers.get(name, 0) if names.count(name) == 1 else 0 for name in names)
    header = MrcHeader((0, *axes)[-info.ndim :], info.shape)
    lengths = dict(zip(_filled(axes), info.shape[-3:], strict=True))
    if info.ndim == 3 and target.file_label.lower().removesuffix(".gz").endswith(_IMAGE_STACKS):
        header = replace(header, space_group=0)
        lengths[_filled(axes)[0]] = 1
    return replace(header, grid=tuple(lengths.get(number, 1) for number in (1, 2, 3)))


def _filled(axes: tuple[int, ...]) -> tuple[int, ...]:
    """Up to three axes, of which the unknown ones take what is left of X, Y and Z."""
    free = (number for number in reversed(USUAL_AXES) if number not in axes)
    return tuple(number or next(free) for number in reversed(axes))[::-1]


def _with_three_axes(header: MrcHeader, losses: Losses) -> MrcHeader:
    """The header whose X, Y and Z are the array's last axes. One before those counts volumes."""
    if len(header.axes) == 4 and (number := header.axes[0]):
        losses.metadata.append(f"the size and origin of {NAMES[number]}, which now counts volumes")
        header = header.without_axis(number)
    return replace(header, axes=(0, *_filled(header.axes[-3:]))[-len(header.axes) :])


def _turned(header: MrcHeader, is_from_specimen: bool, losses: Losses) -> MrcHeader:
    """The header with no flipped axis, whose `axes` are in the order of `stored_axes`."""
    old = header.axes[-3:]
    stored = header.stored_axes if old == header.stored_axes[-len(old) :] else USUAL_AXES
    new = stored[-len(old) :]
    flips = sum(header.flipped[number - 1] for number in old)
    if is_from_specimen and (_exchanges(old) + _exchanges(new) + flips) % 2:
        losses.warn(
            "the result is the mirror image of the specimen, and an MRC header cannot say so; "
            f"one more or one fewer {FLIP} keeps its handedness."
        )
    elif flips and not is_from_specimen:
        losses.metadata.append("the direction of a flipped axis")
    old = _filled((0, *old)[-3:])
    if header.has_section_records and old[0] != header.stored_axes[0]:
        losses.warn("the extended header describes the source's sections, and is left out.")
        header = header.without_records()
    if old == stored and not flips:
        return replace(header, stored_axes=stored)

    if header.is_crystal:
        header = _without_symmetry(header, losses)
    if any(header.tilt_angles):
        losses.warn("IMOD's tilt angles describe the source's axes, and are left out.")
        header = replace(header, tilt_angles=MrcHeader.tilt_angles)
    # Alpha lies between Y and Z, and becomes its supplement if just one of them is flipped.
    angles = tuple(
        180 - angle if (sum(header.flipped) - flipped) % 2 else angle
        for angle, flipped in zip(header.cell_angles, header.flipped, strict=True)
    )
    header = replace(header, cell_angles=angles, flipped=MrcHeader.flipped)
    sources = [old[stored.index(number)] for number in (1, 2, 3)]
    moved = {name: tuple(getattr(header, name)[n - 1] for n in sources) for name in _TRIPLES}
    axes = (0, *stored)[-len(header.axes) :]
    return replace(header, axes=axes, stored_axes=stored, **moved)  # type: ignore[arg-type]


def _exchanges(axes: tuple[int, ...]) -> int:
    return sum(first > second for first, second in itertools.combinations(axes, 2))


def _without_symmetry(header: MrcHeader, losses: Losses) -> MrcHeader:
    losses.warn(
        f"the symmetry of space group {header.space_group} no longer holds, and is left out."
    )
    return header.without_symmetry()


def _for_rank(header: MrcHeader, losses: Losses) -> MrcHeader:
    """Readers take the number of axes from the space group, nz and mz."""
    shape = header.shape
    if len(shape) == 2:
        header = _without_symmetry(header, losses) if header.is_crystal else header
        return replace(header, space_group=0)
    if len(shape) == 4:
        if header.is_crystal and header.grid[2] != shape[1]:
            header = _without_symmetry(header, losses)
        header = replace(header, grid=with_item(header.grid, 2, shape[1]))
    if len(shape) == 4 or shape[0] == 1:
        return replace(header, space_group=max(1, header.space_group))
    return header


def _note_lost_labels(info: ArrayInfo, losses: Losses) -> None:
    if not info.named_by_user and not {*NAMES.values(), *"ijk", ""} >= set(lower_names(info)):
        losses.metadata.append("axis names")
    for axis, each in enumerate(info.geometry or ()):
        counts_volumes = axis < info.ndim - 3
        if each and (counts_volumes or (each.unit and each.converted(UNIT) is None)):
            losses.metadata.append(f"the step of axis {info.names[axis] or axis}")
