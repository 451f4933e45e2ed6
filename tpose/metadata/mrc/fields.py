"""An MRC header as attributes.

Its axes 1, 2 and 3 are X, Y and Z, and every triple here is in that order. A usual volume has
`mrc_axes = [3, 2, 1]`. MRC has no negative voxel size, so a flipped axis keeps the bounding box
that it had, and is marked in `mrc_flipped`.
"""

from __future__ import annotations

import base64
from typing import Self

import numpy as np

from tpose.core.box import Array, with_item
from tpose.core.frozen import frozen, replace
from tpose.core.placement import Frame, Linear, Placement
from tpose.metadata.headers.fields import Header

NAMES = {0: "volume", 1: "x", 2: "y", 3: "z"}  # by the header's number for an axis
UNIT = "angstrom"
CELL = Frame("specimen", "unit cell")
"""As in the PDB, x runs along the cell's first edge, and y lies in the plane of the first two."""
NO_CELL = "Made from an image in another format, whose orientation it does not keep."
"""The label of a file that may have been a scan, so that its cell never becomes NIfTI's affine."""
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

    @property
    def edges(self) -> Array:
        """The directions of the cell's three edges, as columns. Impossible angles count as 90."""
        alpha, beta, gamma = np.cos(np.radians(self.cell_angles)).round(12) + 0.0
        cosines = np.array([[1, gamma, beta], [gamma, 1, alpha], [beta, alpha, 1]])
        return np.linalg.cholesky(cosines).T if np.linalg.det(cosines) > 1e-9 else np.eye(3)

    @property
    def sizes(self) -> Array:
        """The voxel sizes. The cell is float32, in which 13.48 would be 13.4799995."""
        return np.array([float(f"{size:.7g}") for size in self.voxel_size])

    @property
    def lengths(self) -> Array:
        """The number of voxels along X, Y and Z."""
        lengths = dict(zip(self.axes, self.shape, strict=True))
        return np.array([lengths.get(number, 1) for number in (1, 2, 3)])

    @property
    def corner(self) -> Array:
        """The lowest voxel's place along each edge.

        As in ChimeraX, the starts give it only if the origin is zero.
        """
        if any(self.origin):
            return np.linalg.solve(self.edges, self.origin)
        return np.array(self.start) * self.sizes  # type: ignore[no-any-return]

    def placement(self) -> Placement | None:
        """An edge that the array lacks has a column after the array's own."""
        columns = (*self.axes, *(number for number in (1, 2, 3) if number not in self.axes))
        flipped, is_whole = np.array(self.flipped, bool), all(self.voxel_size)
        edges = self.edges if is_whole else np.eye(3)
        steps = edges * np.where(flipped, -self.sizes, self.sizes) + 0.0
        first = edges @ (self.corner + flipped * (self.lengths - 1) * self.sizes)
        frame = Frame("specimen") if NO_CELL in self.labels else CELL
        rows = tuple(
            Linear(
                NAMES[row + 1],
                UNIT,
                float(first[row]),
                tuple(float(steps[row, number - 1]) if number else 0.0 for number in columns),
                frame if is_whole else None,
            )
            for row in range(3)
            if self.voxel_size[row]
        )
        return Placement(len(self.axes), rows) if rows else None

    def measured(self, placement: Placement | None) -> tuple[Array, Array]:
        """The signed step and the lowest voxel's place along each edge. A step of 0 is unknown.

        The placement is that of the header's array, and a size with no unit counts as angstroms.
        """
        placement = placement or Placement(len(self.axes))
        rows = [row.converted(UNIT) or row for row in placement.in_frame("specimen")]
        steps, first = np.zeros(3), np.zeros(3)
        if len(rows) == 3 and all(self.voxel_size):
            along = np.linalg.solve(self.edges, [[sum(row.steps), row.origin] for row in rows])
            steps, first = along.T
        else:
            named = {row.name: row for row in placement.rows if row.unit == UNIT}
            for number in {1, 2, 3} - {*self.axes}:  # an edge that is dropped keeps its row
                if row := named.get(NAMES[number]):
                    steps[number - 1], first[number - 1] = sum(row.steps), row.origin
            for axis, number in enumerate(self.axes):
                each = placement.sampling(axis) if number else None
                if each := each.converted(UNIT) if each and each.unit else each:
                    steps[number - 1], first[number - 1] = each.step, each.origin
        return steps, first + np.minimum(0, (self.lengths - 1) * steps)

    def with_steps(self, steps: Array) -> Self:
        """The header with these signed voxel sizes. An unknown one keeps its mark of a flip."""
        flipped = np.where(steps, (steps < 0) & np.isin([1, 2, 3], self.axes), self.flipped)
        return replace(self, voxel_size=rounded(abs(steps)), flipped=tuple(map(int, flipped)))


def rounded(values: Array) -> tuple[float, ...]:
    """Numbers without the noise of arithmetic."""
    return tuple(float(f"{round(value, 9):.12g}") + 0.0 for value in values.tolist())
