"""Makes an MRC header follow cuts and flips, and notes which of X, Y and Z each axis now is.

The attributes are defined in `fields.py`. They still describe the specimen as it lay in
the source. Only an MRC target turns the specimen, because its axes have to be Z, Y and X again.
"""

from __future__ import annotations

import base64
from dataclasses import replace

import numpy as np

from tpose.axes.axis_map import AxisMap
from tpose.core.errors import Warn
from tpose.core.model import ArrayInfo
from tpose.metadata.headers.convention import HeaderConvention, regrouped
from tpose.metadata.headers.fields import with_item
from tpose.metadata.mrc.fields import UNKNOWN_STATISTICS, MrcHeader


class Mrc(HeaderConvention[MrcHeader]):
    kind = MrcHeader

    def followed(
        self, header: MrcHeader, info: ArrayInfo, axis_map: AxisMap, warn: Warn
    ) -> MrcHeader:
        lost, positions = regrouped(header.axes, axis_map), axis_map.positions(info.shape)
        is_joined = header.shape != info.shape
        if header.statistics != UNKNOWN_STATISTICS and (
            is_joined or not axis_map.is_complete(info.shape)
        ):
            warn("dmin, dmax, dmean and rms were those of the source, and are marked as unknown.")
            header = replace(header, statistics=UNKNOWN_STATISTICS)
        if header.has_section_records and (axis_map.changes or is_joined):
            header = _with_records(header, positions, is_joined or bool(lost), warn)
        header = _selected(header, info, positions, warn)
        if lost:
            warn("an axis is split or merged, so its voxel size and origin are left out.")
            for number in lost:
                header = header.without_axis(number)
            header = _without_symmetry(header, warn)
        return replace(
            header, axes=axis_map.follow(header.axes, 0), shape=axis_map.target_shape(info.shape)
        )


def _selected(
    header: MrcHeader, info: ArrayInfo, positions: tuple[range, ...], warn: Warn
) -> MrcHeader:
    """A cut moves whichever of the starts and the origin the source uses."""
    offsets, steps = np.zeros(3, int), np.ones(3, int)
    for axis, (number, taken) in enumerate(zip(header.axes, positions, strict=True)):
        if not (number and taken):
            continue
        index, flipped = number - 1, header.flipped[number - 1]
        ends = taken[0], taken[-1]
        offsets[index] = info.shape[axis] - 1 - max(ends) if flipped else min(ends)
        steps[index], grid = abs(taken.step), header.grid[index]
        if grid == header.shape[axis] and not header.is_crystal:
            grid = len(taken)
        elif grid % taken.step == 0:
            grid //= abs(taken.step)
        else:  # the unit cell is no whole number of the new voxels
            header = _without_symmetry(header, warn)
        header = replace(
            header,
            grid=with_item(header.grid, index, grid),
            flipped=with_item(header.flipped, index, flipped ^ (taken.step < 0)),
        )
    sizes, start, origin = map(np.array, (header.voxel_size, header.start, header.origin))
    uses_both = start.any() and origin.any()
    agree = uses_both and np.allclose(origin, start * sizes, rtol=1e-5, atol=0)
    if agree or (start.any() and not origin.any()):
        start, origin = start + offsets, origin + agree * offsets * sizes
    else:
        origin = origin + offsets * sizes
        if uses_both and offsets.any():
            warn("the source has both starts and an origin; only the origin follows the cut.")
    if (start % steps).any():  # starts are whole numbers of voxels
        start, origin = 0 * start, origin if agree else origin + start * sizes
    return replace(
        header,
        voxel_size=tuple((sizes * steps).tolist()),
        start=tuple((start // steps).tolist()),
        origin=tuple(origin.tolist()),
    )


def _without_symmetry(header: MrcHeader, warn: Warn) -> MrcHeader:
    if not header.is_crystal:
        return header
    warn(f"the symmetry of space group {header.space_group} no longer holds, and is left out.")
    return header.without_symmetry()


def _with_records(
    header: MrcHeader, positions: tuple[range, ...], is_lost: bool, warn: Warn
) -> MrcHeader:
    """The extended header with the records of the sections that are taken, in their new order."""
    section = header.stored_axes[0]
    if not is_lost and section not in header.axes:  # one image
        return header
    data = base64.b64decode(header.extended_header)
    if not is_lost and len(header.axes) <= header.RANK:
        axis = header.axes.index(section)
        size, count, taken = _record_size(header, data), header.shape[axis], positions[axis]
        if size > 0 and taken == range(count):
            return header
        if 0 < size * count <= len(data):
            records = b"".join(data[n * size : (n + 1) * size] for n in taken)
            return replace(header, extended_header=base64.b64encode(records).decode())
    warn("the extended header cannot follow the sections, and is left out.")
    return header.without_records()


def _record_size(header: MrcHeader, data: bytes) -> int:
    """The bytes for each section, or 0 if the layout is unknown."""
    integers, reals = header.record_layout
    if header.extended_type in ("FEI1", "FEI2"):  # each record begins with its size
        return int.from_bytes(data[:4], "little")
    return {"SERI": integers, "AGAR": 4 * (integers + reals)}.get(header.extended_type, 0)
