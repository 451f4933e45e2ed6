"""Makes an MRC header follow cuts and flips, and notes which of X, Y and Z each axis now is.

The attributes are defined in `fields.py`. They still describe the specimen as it lay in
the source. Only an MRC target turns the specimen, because its axes have to be Z, Y and X again.
"""

from __future__ import annotations

import base64

import numpy as np

from tpose.axes.axis_map import AxisMap
from tpose.core.box import Array
from tpose.core.errors import Warn
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo
from tpose.core.positions import Binned, Positions, stride_of
from tpose.metadata.headers.convention import HeaderConvention, regrouped
from tpose.metadata.mrc.fields import UNKNOWN_STATISTICS, MrcHeader, rounded
from tpose.metadata.mrc.target import without_symmetry


class Mrc(HeaderConvention[MrcHeader]):
    kind = MrcHeader

    def followed(
        self, header: MrcHeader, info: ArrayInfo, axis_map: AxisMap, result: ArrayInfo, warn: Warn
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
        if not (axis_map.changes or is_joined) and header.placement() == result.placement:
            return header
        strides = dict(zip(header.axes, map(stride_of, positions), strict=True))
        flipped = {number for number, stride in strides.items() if stride and stride.step < 0}
        new = replace(
            header,
            axes=axis_map.follow(header.axes, 0),
            shape=result.shape,
            flipped=tuple(was ^ (n in flipped) for n, was in enumerate(header.flipped, 1)),
        )
        new = _placed(new, header, info, result, warn)
        if any(number and not stride for number, stride in strides.items()):
            new = without_symmetry(new, warn)
        for number in lost:
            new = without_symmetry(new.without_axis(number), warn)
        return new


def _placed(
    header: MrcHeader, old: MrcHeader, info: ArrayInfo, result: ArrayInfo, warn: Warn
) -> MrcHeader:
    """The header at the result's place, which goes into the starts, the origin or both.

    Crystallographic programs read only the starts, and others prefer the origin.
    """
    before, was = replace(old, shape=info.shape).measured(info.placement)
    steps, corner = header.measured(result.placement)
    # Both are counted in the source's voxels, whose size `--spacing` may have replaced.
    is_known = (before != 0) & (steps != 0)
    strides = np.where(is_known, abs(steps), 1) / np.where(is_known, abs(before), 1)
    offsets = is_known * (corner - was) / np.where(is_known, abs(before), 1)

    # The grid of an electron microscope's map is its box. That of a crystal is its unit cell.
    is_box = np.equal(old.grid, old.lengths)
    is_skewed = old.cell_angles != MrcHeader.cell_angles
    is_cell = old.is_crystal or is_skewed or (old.space_group == 1 and not is_box.all())
    grid = np.where(is_box & (not is_cell), header.lengths, old.grid / strides)
    if not _are_whole(grid):
        header = without_symmetry(header, warn)
    grid = np.maximum(1, grid.round()).astype(int)
    header = replace(header.with_steps(steps), grid=tuple(grid.tolist()))

    start = (old.start + offsets) / strides
    uses_starts = any(old.start) or (is_cell and (old.is_crystal or not any(old.origin)))
    if uses_starts and not _are_whole(start):
        header, uses_starts = without_symmetry(header, warn), False
        warn("the starts would be no whole numbers of voxels, and are left out for the origin.")
    origin = header.edges @ corner * (any(old.origin) or not uses_starts)
    start = (start * uses_starts).round().astype(int)
    return replace(header, start=tuple(start.tolist()), origin=rounded(origin))


def _are_whole(numbers: Array) -> bool:
    return np.allclose(numbers, numbers.round(), rtol=0, atol=1e-3)


def _with_records(
    header: MrcHeader, positions: tuple[Positions, ...], is_lost: bool, warn: Warn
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
        if 0 < size * count <= len(data) and not isinstance(taken, Binned):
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
