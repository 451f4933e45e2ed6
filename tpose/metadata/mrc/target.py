"""Decides what the header of an MRC target says.

IMOD needs mapc, mapr and maps to be 1, 2 and 3, and mrcfile ignores them. So a new order of axes
turns the specimen: the target's axes are Z, Y and X again, and bring their sizes and origins along.
"""

from __future__ import annotations

import itertools

import numpy as np

from tpose.core.box import with_item
from tpose.core.errors import Warn
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo
from tpose.core.options import FLIP
from tpose.core.placement import Placement
from tpose.metadata.imaging import Kind, axis_kinds, lower_names
from tpose.metadata.mrc.fields import NAMES, NO_CELL, USUAL_AXES, MrcHeader, rounded

_TRIPLES = ("voxel_size", "flipped", "start", "grid", "cell_angles")


def header_for(info: ArrayInfo, warn: Warn, *, is_image_stack: bool) -> MrcHeader:
    """The header that came with an array of two to four axes, or a new one."""
    found = MrcHeader.find(info)
    header = _with_three_axes(replace(found or _made(info, is_image_stack), shape=info.shape))
    if not found:
        header = _with_cell(header, info.placement or Placement(info.ndim))
    elif header.axes != found.axes:  # an axis that had no edge may have a size
        header = header.with_steps(header.measured(info.placement)[0])
    is_from_specimen = bool(found) or {"x", "y"} <= set(lower_names(info))
    return _for_rank(_turned(header, is_from_specimen, warn), warn)


def nearest_order(info: ArrayInfo) -> list[int]:
    """Of four axes the first counts volumes, so an axis of time or of channels goes there."""
    kinds = axis_kinds(info)
    is_series = info.ndim == 4 and kinds.count(Kind.SPACE) == 3
    return sorted(range(info.ndim), key=lambda axis: is_series and kinds[axis] is Kind.SPACE)


def _made(info: ArrayInfo, is_image_stack: bool) -> MrcHeader:
    """The header of an array from another format, whose axes may be named x, y and z."""
    names, numbers = lower_names(info)[-3:], {name: n for n, name in NAMES.items()}
    axes = tuple(numbers.get(name, 0) if names.count(name) == 1 else 0 for name in names)
    header = MrcHeader((0, *axes)[-info.ndim :], info.shape)
    lengths = dict(zip(_filled(axes), info.shape[-3:], strict=True))
    if info.ndim == 3 and is_image_stack:
        header = replace(header, space_group=0)
        lengths[_filled(axes)[0]] = 1
    return replace(header, grid=tuple(lengths.get(number, 1) for number in (1, 2, 3)))


def _with_cell(header: MrcHeader, placement: Placement) -> MrcHeader:
    """A new header with the sizes, the angles and the origin of a placement."""
    steps, corner = header.measured(placement)
    rows = placement.in_frame("anatomy") or placement.in_frame("specimen")
    if rows and steps.all() and len(header.axes) > 2:
        edges = np.array([[row.steps[header.axes.index(n)] for row in rows] for n in (1, 2, 3)])
        edges *= np.sign(steps)[:, None] / (np.linalg.norm(edges, axis=1, keepdims=True) + 1e-300)
        cosines = (edges @ edges.T)[[1, 0, 0], [2, 2, 1]].clip(-1, 1)
        # A rotation in float32 leaves right angles off by some millionths of a degree.
        header = replace(header, cell_angles=rounded(np.degrees(np.arccos(cosines)).round(4)))
    # Each axis has measured the corner along its own direction.
    origin = rounded(np.linalg.solve(header.edges.T, corner))
    labels = (NO_CELL,) if placement.rows and not placement.in_frame("specimen") else ()
    return replace(header.with_steps(steps), origin=origin, labels=labels)


def _filled(axes: tuple[int, ...]) -> tuple[int, ...]:
    """Up to three axes, of which the unknown ones take what is left of X, Y and Z."""
    free = (number for number in reversed(USUAL_AXES) if number not in axes)
    return tuple(number or next(free) for number in reversed(axes))[::-1]


def _with_three_axes(header: MrcHeader) -> MrcHeader:
    """The header whose X, Y and Z are the array's last axes. One before those counts volumes."""
    if len(header.axes) == 4 and (number := header.axes[0]):
        header = header.without_axis(number)
    return replace(header, axes=(0, *_filled(header.axes[-3:]))[-len(header.axes) :])


def _turned(header: MrcHeader, is_from_specimen: bool, warn: Warn) -> MrcHeader:
    """The header with no flipped axis, whose `axes` are in the order of `stored_axes`."""
    old = header.axes[-3:]
    stored = header.stored_axes if old == header.stored_axes[-len(old) :] else USUAL_AXES
    new = stored[-len(old) :]
    flips = sum(header.flipped[number - 1] for number in old)
    if is_from_specimen and (_exchanges(old) + _exchanges(new) + flips) % 2:
        warn(
            "the result is the mirror image of the specimen, and an MRC header cannot say so; "
            f"one more or one fewer {FLIP} keeps its handedness."
        )
    old = _filled((0, *old)[-3:])
    if header.has_section_records and old[0] != header.stored_axes[0]:
        warn("the extended header describes the source's sections, and is left out.")
        header = header.without_records()
    if old == stored and not flips:
        return replace(header, stored_axes=stored)

    header = without_symmetry(header, warn)
    if any(header.tilt_angles):
        warn("IMOD's tilt angles describe the source's axes, and are left out.")
        header = replace(header, tilt_angles=MrcHeader.tilt_angles)
    # Alpha lies between Y and Z, and becomes its supplement if just one of them is flipped.
    angles = tuple(
        180 - angle if (sum(header.flipped) - flipped) % 2 else angle
        for angle, flipped in zip(header.cell_angles, header.flipped, strict=True)
    )
    corner = np.linalg.solve(header.edges, header.origin)
    header = replace(header, cell_angles=angles, flipped=MrcHeader.flipped)
    sources = [old[stored.index(number)] for number in (1, 2, 3)]
    moved = {name: tuple(getattr(header, name)[n - 1] for n in sources) for name in _TRIPLES}
    axes = (0, *stored)[-len(header.axes) :]
    header = replace(header, axes=axes, stored_axes=stored, **moved)  # type: ignore[arg-type]
    return replace(header, origin=rounded(header.edges @ corner[np.subtract(sources, 1)]))


def _exchanges(axes: tuple[int, ...]) -> int:
    return sum(first > second for first, second in itertools.combinations(axes, 2))


def without_symmetry(header: MrcHeader, warn: Warn) -> MrcHeader:
    """The header in space group P1. A warning names the group that it had."""
    if not header.is_crystal:
        return header
    warn(f"the symmetry of space group {header.space_group} no longer holds, and is left out.")
    return header.without_symmetry()


def _for_rank(header: MrcHeader, warn: Warn) -> MrcHeader:
    """Readers take the number of axes from the space group, nz and mz."""
    shape = header.shape
    if len(shape) == 2:
        return replace(without_symmetry(header, warn), space_group=0)
    if len(shape) == 4:
        if header.grid[2] != shape[1]:
            header = without_symmetry(header, warn)
        header = replace(header, grid=with_item(header.grid, 2, shape[1]))
    if len(shape) == 4 or shape[0] == 1:
        return replace(header, space_group=max(1, header.space_group))
    return header
