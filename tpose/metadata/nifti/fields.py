"""A NIfTI header as attributes. The fields have the names that `nifti1.h` gives them.

NIfTI's axes 1 to 3 are space and 4 is time. An fMRI series in the order (t, k, j, i) has
`nifti_axes = [4, 1, 2, 3]`: the columns of its affines belong to the array's spatial axes in the
order in which the array has them, here k, j, i.
"""

from __future__ import annotations

import base64
from typing import Self

import numpy as np

from tpose.core.box import Array, with_item
from tpose.core.frozen import frozen, replace
from tpose.core.placement import UNCALIBRATED, Frame, Linear, Placement, Sampling
from tpose.core.units import is_length, unit_factor
from tpose.metadata.headers.fields import Header, as_tuples

NAMES = ("i", "j", "k", "t", "u", "v", "w")
WORLD = ("x", "y", "z")
SPACE, TIME = (1, 2, 3), 4
SPACE_UNITS = {"meter": 1, "millimeter": 2, "micrometer": 3}  # with their codes in `xyzt_units`
TIME_UNITS = {
    "second": 8,
    "millisecond": 16,
    "microsecond": 24,
    "hertz": 32,
    "ppm": 40,
    "rad/s": 48,
}
CIFTI_EXTENSION, CIFTI_INTENTS = 32, range(3000, 3100)

SPACES = {1: "scanner", 2: "aligned", 3: "talairach", 4: "mni", 5: "template"}  # by their codes
OF_SPECIMEN = "The affine is that of a unit cell, and gives no anatomical orientation."
"""The `descrip` of a map that has become NIfTI, which has no code for such an affine."""

Matrix = tuple[tuple[float, ...], ...]
_NO_AFFINE: Matrix = ((0.0,) * 4,) * 4


@frozen
class NiftiHeader(Header):
    """An affine counts only if its code is not 0."""

    PREFIX = "nifti_"
    RANK = 7

    version: int = 1
    sform: Matrix = _NO_AFFINE
    sform_code: int = 0
    qform: Matrix = _NO_AFFINE
    qform_code: int = 0
    pixdim: tuple[float, ...] = (1.0,) * 7  # from the fourth on, negative once the axis is flipped
    space_unit: str = ""
    time_unit: str = ""
    toffset: float = 0.0
    dim_info: tuple[int, ...] = (0, 0, 0)  # the frequency, phase and slice axes
    slice_code: int = 0
    slice_start: int = 0
    slice_end: int = 0
    slice_duration: float = 0.0
    intent_code: int = 0
    intent_parameters: tuple[float, ...] = (0.0, 0.0, 0.0)
    intent_name: str = ""
    cal_min: float = 0.0
    cal_max: float = 0.0
    descrip: str = ""
    aux_file: str = ""
    extension_codes: tuple[int, ...] = ()
    extensions: tuple[str, ...] = ()  # in base 64

    def check(self) -> None:
        super().check()
        for extension, _ in zip(self.extensions, self.extension_codes, strict=True):
            base64.b64decode(extension, validate=True)
        if not set(self.dim_info) <= {0, *SPACE}:
            raise ValueError("dim_info names no spatial axis")
        if self.space_unit not in ("", *SPACE_UNITS) or self.time_unit not in ("", *TIME_UNITS):
            raise ValueError("a unit is not one of NIfTI's")

    @property
    def affines(self) -> dict[str, Array]:
        """The affines that count, by field. Readers prefer the first."""
        codes = {"sform": self.sform_code, "qform": self.qform_code}
        return {name: np.array(getattr(self, name)) for name, code in codes.items() if code}

    def in_array_order(self) -> Self:
        """The header with its spatial axes numbered in the order in which the array has them.

        A spatial axis that the array lacks goes to an axis of no meaning among the first three,
        such as one that was added.
        """
        lacking = [number for number in SPACE if number not in self.axes]
        spare = [a for a, number in enumerate(self.axes[:3]) if not number][: len(lacking)]
        axes = [lacking.pop(0) if a in spare else number for a, number in enumerate(self.axes)]
        return self.renumbered(tuple(axes))

    def renumbered(self, axes: tuple[int, ...]) -> Self:
        """The header of an array with these axes, whose spatial ones then become 1, 2, 3."""
        order = [number for number in axes if number in SPACE]
        order += [number for number in SPACE if number not in order]
        new = {old: place for place, old in enumerate(order, 1)}
        return replace(
            self,
            axes=tuple(new.get(number, number) for number in axes),
            dim_info=tuple(new.get(number, 0) for number in self.dim_info),
        )

    def placement(self) -> Placement | None:
        """A spatial axis that the array lacks has a column after the array's own."""
        columns = (*self.axes, *(number for number in SPACE if number not in self.axes))
        unit, rows = self.space_unit or None, list[Linear]()
        if leading := self._leading:
            frame = Frame("anatomy", SPACES.get(getattr(self, f"{leading}_code"), "aligned"))
            frame = Frame("specimen") if self.descrip == OF_SPECIMEN else frame
            for name, row in zip(WORLD, getattr(self, leading), strict=False):
                steps = tuple(row[number - 1] if number in SPACE else 0.0 for number in columns)
                rows.append(Linear(name, unit, row[3], steps, frame))
        for own in columns:
            if own and not (leading and own in SPACE) and (each := self._sampling(own)):
                steps = tuple(each.step if number == own else 0.0 for number in columns)
                later = None if own in SPACE else NAMES[own - 1]
                rows.append(Linear(later, each.unit, each.origin, steps))
        return Placement(len(self.axes), tuple(rows)) if rows else None

    @property
    def _leading(self) -> str | None:
        """The affine that is the placement. A singular sform gives way to a qform."""
        affines = self.affines
        if len(affines) == 2 and np.linalg.matrix_rank(affines["sform"][:3, :3]) < 3:
            return "qform"
        return next(iter(affines), None)

    def _sampling(self, number: int) -> Sampling | None:
        """What `pixdim` says. Sizes of 1 with no unit are what writers put for unknown ones."""
        step, origin = self.pixdim[number - 1], self.toffset if number == TIME else 0.0
        unit = self.space_unit if number in SPACE else self.time_unit if number == TIME else ""
        sizes = set(self.pixdim[:3]) if number in SPACE else {abs(step)}
        is_known = step and (unit or origin or sizes != {1})
        return Sampling(step, unit or None, origin) if is_known else None

    def with_placement(self, placement: Placement | None) -> Self:
        """The header that says as much of a placement as it can. Its `axes` must be the array's."""
        placement = placement or Placement(len(self.axes))
        header = self._in_space(placement)
        for number in range(TIME, self.RANK + 1):
            if number in self.axes:
                header = header.with_step(number, placement.sampling(self.axes.index(number)))
            else:
                header = replace(header, pixdim=with_item(header.pixdim, number - 1, 1.0))
        moments = (row for row in placement.rows if row.name == NAMES[TIME - 1])
        if TIME not in self.axes and (moment := next(moments, None)):
            header = replace(header, toffset=(moment.converted(self.time_unit) or moment).origin)
        return header

    def _in_space(self, placement: Placement) -> Self:
        columns = self._spatial_columns(placement)
        found = [None if column is None else placement.sampling(column) for column in columns]
        listed = {each.axis for each in placement.lists if is_length(each.unit)}
        if any(self.axes[n] in SPACE and not placement.along(n) for n in listed if n is not None):
            found = [None] * 3  # they share a unit, so an uneven axis would pass for steps of 1
        lengths = [each.unit for each in found if each and each.is_length]
        unit = _space_unit(lengths[0]) if lengths else ""
        sizes = [abs((each.converted(unit) or each).step) if each else 1.0 for each in found]
        rows = placement.in_frame("anatomy") or placement.in_frame("specimen")
        affines = dict.fromkeys(("sform", "qform"), _NO_AFFINE)
        if not (leading := self._leading) or len(rows) != len(WORLD):
            header = replace(self, sform_code=0, qform_code=0)
        else:
            header, new = self, _affine([row.converted(unit) or row for row in rows], columns)
            # The other affine moves to the new grid by the same matrix as the leading one.
            factor = unit_factor(self.space_unit, unit) or 1.0
            old = {n: np.diag([factor] * 3 + [1]) @ each for n, each in self.affines.items()}
            for name, affine in old.items():
                is_same = np.array_equal(affine, old[leading])
                moved = new if is_same else affine @ np.linalg.lstsq(old[leading], new)[0].round(12)
                affines[name] = as_tuples(moved + 0.0)
            if self.qform_code:
                sizes = np.linalg.norm(np.array(affines["qform"])[:3, :3], axis=0).tolist()
        pixdim = (*(float(f"{size:.12g}") for size in sizes), *self.pixdim[3:])
        sform, qform = affines.values()
        return replace(header, sform=sform, qform=qform, pixdim=pixdim, space_unit=unit)

    def _spatial_columns(self, placement: Placement) -> list[int | None]:
        """For axes 1 to 3, the placement's column. A dropped axis stands in for one without any."""

        def is_spatial(column: int) -> bool:
            each = placement.sampling(column)
            is_later = any(row.name in NAMES[3:] for row in placement.along(column))
            return each is not None and (each.is_length or not (each.unit or is_later))

        dropped = filter(is_spatial, range(placement.rank, placement.width))
        own = (self.axes.index(number) if number in self.axes else None for number in SPACE)
        return [n if n is not None and is_spatial(n) else next(dropped, None) for n in own]

    def with_step(self, number: int, sampling: Sampling | None) -> Self:
        """The header with this sampling along time or a later axis, or with none."""
        if sampling is None:
            if self._sampling(number) is None:
                return self
            # The slices' duration still needs the unit, and only a step of 0 is then unknown.
            is_timed = number == TIME and self.slice_duration and self.time_unit
            sampling = Sampling(0.0, self.time_unit) if is_timed else UNCALIBRATED
        if sampling.is_time and sampling.unit not in TIME_UNITS:
            sampling = sampling.converted("second") or sampling
        header = replace(self, pixdim=with_item(self.pixdim, number - 1, sampling.step))
        if number != TIME:
            return header
        unit = sampling.unit if sampling.unit in TIME_UNITS else ""
        duration = self.slice_duration * (unit_factor(self.time_unit, unit) or 1.0)
        return replace(header, time_unit=unit, toffset=sampling.origin, slice_duration=duration)


def _affine(rows: list[Linear], columns: list[int | None]) -> Array:
    """The 4 x 4 matrix. An axis with no column is one unit long, at right angles to the others."""
    affine = np.eye(4)
    for number, row in enumerate(rows):
        affine[number] = [*(0.0 if n is None else row.steps[n] for n in columns), row.origin]
    for number in (number for number, column in enumerate(columns) if column is None):
        normal = np.linalg.svd(affine[:3, :3])[0][:, -1]
        affine[:3, number] = normal * np.sign(normal[np.abs(normal).argmax()])
    return affine


def _space_unit(unit: str | None) -> str:
    """The nearest of NIfTI's three units of length."""
    if unit in SPACE_UNITS:
        return unit
    return "micrometer" if (unit_factor(unit, "meter") or 1) < 1e-3 else "millimeter"
