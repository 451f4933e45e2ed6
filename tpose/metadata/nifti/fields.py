"""A NIfTI header as attributes. The fields have the names that `nifti1.h` gives them.

NIfTI's axes 1 to 3 are space and 4 is time. An fMRI series in the order (t, k, j, i) has
`nifti_axes = [4, 1, 2, 3]`: the columns of its affines belong to the array's spatial axes in the
order in which the array has them, here k, j, i.
"""

from __future__ import annotations

import base64
from dataclasses import replace
from typing import Self

import numpy as np

from tpose.core.box import Array
from tpose.core.frozen import frozen
from tpose.core.geometry import Geometry, Sampling
from tpose.metadata.headers.fields import Header, as_tuples, with_item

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
SIDECARS = "nifti_sidecars"
"""An attribute of sources only: the files beside the source that describe its axes."""

_ALIGNED = 2  # the code of an affine whose world is no scanner's or atlas's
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

    @property
    def is_turned(self) -> bool:
        """Whether any axis runs obliquely through the world, or against one of the world's axes."""
        affine = next(iter(self.affines.values()), np.eye(4))[:3, :3]
        return not np.allclose(affine.max(axis=0), np.abs(affine).sum(axis=0), rtol=1e-5, atol=0)

    def regridded(self, old_indices: Array) -> Self:
        """The header of another grid, given the 4 x 4 matrix from its indices to the old ones."""
        affines = {name: as_tuples(each @ old_indices + 0.0) for name, each in self.affines.items()}
        sizes = np.abs(np.array(self.pixdim[:3]) @ old_indices[:3, :3])
        return replace(self, pixdim=(*sizes.tolist(), *self.pixdim[3:]), **affines)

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
        old_indices = np.eye(4)[:, [*(old - 1 for old in order), 3]]
        return replace(
            self.regridded(old_indices),
            axes=tuple(new.get(number, number) for number in axes),
            dim_info=tuple(new.get(number, 0) for number in self.dim_info),
        )

    def sampling(self, number: int) -> Sampling | None:
        """In space, positions are measured along the axis's own direction, whatever that is."""
        step = self.pixdim[number - 1]
        if number > TIME or (number == TIME and not self.time_unit):
            return Sampling(step) if abs(step) not in (0, 1) else None
        if number == TIME:
            return Sampling(step, self.time_unit, self.toffset) if step else None
        unit = self.space_unit or None
        for affine in self.affines.values():
            column = affine[:3, number - 1]
            if length := float(np.linalg.norm(column)):
                step = step if np.isclose(length, step, rtol=1e-5, atol=0) else length
                return Sampling(step, unit, float(column @ affine[:3, 3]) / length)
        return Sampling(step, unit) if step and (unit or self.pixdim[:3] != (1, 1, 1)) else None

    def with_geometry(self, geometry: Geometry | None) -> Self:
        header, given = self, self.given(geometry)
        if units := [each.unit for n, each in given.items() if n in SPACE and each.is_length]:
            overrides_all = given.keys() >= set(self.axes) & set(SPACE)
            if overrides_all or not self.space_unit:
                header = header._in_unit(space_unit_for(units[0]))
        for number, sampling in given.items():
            if number in SPACE:
                header = header._with_size(number, sampling)
            else:
                header = header._with_step(number, sampling)
        return header

    def placed(self, samplings: dict[int, Sampling], world_axes: tuple[int, ...]) -> Self:
        """A new header with affines. `world_axes` has the row, 0 to 2, of each spatial axis."""
        affine = np.eye(4)
        affine[:3, :3] = 0
        for number, row in zip(SPACE, world_axes, strict=True):
            sampling = self._in_space_unit(samplings.get(number, Sampling(1.0)))
            affine[row, number - 1], affine[row, 3] = sampling.step, sampling.origin
        matrix = as_tuples(affine)
        return replace(self, sform=matrix, sform_code=_ALIGNED, qform=matrix, qform_code=_ALIGNED)

    def _in_space_unit(self, sampling: Sampling) -> Sampling:
        return sampling.converted(self.space_unit) or sampling

    def _in_unit(self, unit: str) -> Self:
        one = Sampling(1.0, self.space_unit)
        factor = (one.converted(unit) or one).step
        scaling = np.diag([factor, factor, factor, 1])
        affines = {name: as_tuples(scaling @ each) for name, each in self.affines.items()}
        pixdim = (*(size * factor for size in self.pixdim[:3]), *self.pixdim[3:])
        return replace(self, space_unit=unit, pixdim=pixdim, **affines)

    def _with_size(self, number: int, sampling: Sampling) -> Self:
        """The axis keeps its direction, and the first voxel its place."""
        size, affines = abs(self._in_space_unit(sampling).step), self.affines
        for affine in affines.values():
            affine[:3, number - 1] *= size / (np.linalg.norm(affine[:3, number - 1]) or 1)
        matrices = {name: as_tuples(affine) for name, affine in affines.items()}
        return replace(self, pixdim=with_item(self.pixdim, number - 1, size), **matrices)

    def _with_step(self, number: int, sampling: Sampling) -> Self:
        if sampling.is_time and sampling.unit not in TIME_UNITS:
            sampling = sampling.converted("second") or sampling
        header = replace(self, pixdim=with_item(self.pixdim, number - 1, sampling.step))
        if number != TIME:
            return header
        unit = sampling.unit if sampling.unit in TIME_UNITS else self.time_unit
        one = Sampling(1.0, self.time_unit)
        duration = self.slice_duration * (one.converted(unit) or one).step
        return replace(header, time_unit=unit, toffset=sampling.origin, slice_duration=duration)


def space_unit_for(unit: str | None) -> str:
    """The nearest of NIfTI's three units of length."""
    if unit in SPACE_UNITS:
        return unit
    metres = Sampling(1.0, unit).converted("meter")
    return "micrometer" if metres and metres.step < 1e-3 else "millimeter"
