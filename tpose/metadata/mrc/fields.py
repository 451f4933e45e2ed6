"""An MRC header as attributes.

Its axes 1, 2 and 3 are X, Y and Z, and every triple here is in that order. A usual volume has
`mrc_axes = [3, 2, 1]`. MRC has no negative voxel size, so a flipped axis keeps the bounding box
that it had, and is marked in `mrc_flipped`.
"""

from __future__ import annotations

import base64
from dataclasses import replace
from typing import Self

from tpose.core.frozen import frozen
from tpose.core.geometry import Geometry, Sampling
from tpose.metadata.headers.fields import Header, with_item

UNIT = "angstrom"
USUAL_AXES = (3, 2, 1)  # of sections, rows and columns
UNKNOWN_STATISTICS = (0.0, -1.0, -2.0, -1.0)  # as MRC2014 marks them
SYMMETRY_RECORDS = ("CCP4", "MRCO")


@frozen
class MrcHeader(Header):
    """Lengths are in angstroms."""

    PREFIX = "mrc_"
    RANK = 3

    stored_axes: tuple[int, ...] = USUAL_AXES  # maps, mapr and mapc of the file that it came from
    voxel_size: tuple[float, ...] = (0.0, 0.0, 0.0)  # 0 is unknown
    flipped: tuple[int, ...] = (0, 0, 0)
    origin: tuple[float, ...] = (0.0, 0.0, 0.0)  # of the lowest corner, with the sign of MRC2014
    start: tuple[int, ...] = (0, 0, 0)  # the lowest corner again, in voxels
    grid: tuple[int, ...] = (1, 1, 1)  # mx, my and mz: the voxels along the unit cell
    cell_angles: tuple[float, ...] = (90.0, 90.0, 90.0)
    space_group: int = 1  # 0 for images; without the 400 that marks a stack of volumes
    statistics: tuple[float, ...] = UNKNOWN_STATISTICS  # dmin, dmax, dmean and rms
    labels: tuple[str, ...] = ()
    extended_type: str = ""
    extended_header: str = ""  # in base 64
    record_layout: tuple[int, ...] = (0, 0)  # IMOD's nint and nreal
    imod_flags: int = -1  # -1 if IMOD has not stamped the file
    tilt_angles: tuple[float, ...] = (0.0,) * 6  # IMOD's original and current ones
    extra: str = ""  # any other bytes in the header's spare room, in base 64

    def check(self) -> None:
        super().check()
        if sorted(self.stored_axes) != [1, 2, 3] or min(self.grid) < 1:
            raise ValueError("the stored axes or the grid are not valid")
        base64.b64decode(self.extended_header, validate=True)
        base64.b64decode(self.extra, validate=True)

    @property
    def is_crystal(self) -> bool:
        """Whether the map has a symmetry, which ties its axes to those of the unit cell."""
        return self.space_group > 1

    @property
    def has_section_records(self) -> bool:
        """Whether there is an extended header, other than a list of symmetry operators."""
        return bool(self.extended_header) and self.extended_type not in SYMMETRY_RECORDS

    def without_records(self) -> Self:
        """The header with no extended header."""
        return replace(self, extended_type="", extended_header="", record_layout=(0, 0))

    def without_symmetry(self) -> Self:
        """The header in space group P1."""
        header = self if self.has_section_records else self.without_records()
        return replace(header, space_group=1)

    def without_axis(self, number: int) -> Self:
        """The header with no size or position along X, Y or Z."""
        blank = MrcHeader()
        cleared = {
            name: with_item(getattr(self, name), number - 1, getattr(blank, name)[0])
            for name in ("voxel_size", "flipped", "origin", "start", "grid")
        }
        return replace(self, **cleared)  # type: ignore[arg-type]

    def sampling(self, number: int) -> Sampling | None:
        """As in ChimeraX, the starts give the position only if the origin is zero."""
        if not (size := self.voxel_size[number - 1]):
            return None
        size = float(f"{size:.7g}")  # the cell is float32, and 13.48 would be 13.4799995
        lowest = self.origin[number - 1] if any(self.origin) else self.start[number - 1] * size
        if self.flipped[number - 1]:
            return Sampling(-size, UNIT, lowest + (self.shape[self.axes.index(number)] - 1) * size)
        return Sampling(size, UNIT, lowest)

    def with_geometry(self, geometry: Geometry | None) -> Self:
        """A size with no unit counts as angstroms. An axis that had no size gets its origin too."""
        header = self
        for number, given in self.given(geometry).items():
            if (sampling := given.converted(UNIT) if given.unit else given) is None:
                continue
            index, length = number - 1, self.shape[self.axes.index(number)]
            if not self.voxel_size[index] and not (self.origin[index] or self.start[index]):
                lowest = sampling.origin + min(0, (length - 1) * sampling.step)
                header = replace(header, origin=with_item(header.origin, index, lowest))
                if sampling.step < 0:
                    header = replace(header, flipped=with_item(header.flipped, index, 1))
            sizes = with_item(header.voxel_size, index, abs(sampling.step))
            header = replace(header, voxel_size=sizes)
        return header
