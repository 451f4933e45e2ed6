"""The files beside a NIfTI scan: FSL's tables of diffusion gradients, and the JSON of BIDS.

They speak of the file's first three axes as space (i, j, k), and of its fourth as the volumes.
"""

from __future__ import annotations

import itertools
import json
from typing import Any

import numpy as np

from tpose.core.model import ArrayInfo
from tpose.core.positions import Binned
from tpose.core.units import unit_factor
from tpose.metadata.sidecars.following import CannotFollowError, Following, numbers_in

_SPACE, _VOLUMES = ("i", "j", "k"), 3
_DIRECTIONS = ("PhaseEncodingDirection", "PhaseEncodingAxis", "SliceEncodingDirection")
_OF_PHASE_LENGTH = ("EffectiveEchoSpacing", "ReconMatrixPE")
_OF_PHASE_STEP = ("TotalReadoutTime",)
_OF_SLICE_STEP = ("SliceThickness", "SpacingBetweenSlices")
_TIMES = ("VolumeTiming", "FrameTimesStart", "FrameReferenceTime")  # which must increase
_PER_VOLUME = (  # where the value is a list
    *_TIMES, "FrameDuration", "DecayCorrectionFactor", "ScaleFactor", "ScatterFraction",
    "PromptRate", "RandomRate", "SinglesRate", "EchoTime", "FlipAngle", "PostLabelingDelay",
    "LabelingDuration", "RepetitionTimePreparation", "VascularCrushingVENC",
)  # fmt: skip


def b_values(job: Following) -> str:
    """One number for each volume."""
    return " ".join(job.taken(job.parts(numbers_in), _volume_axis(job))) + "\n"


def gradients(job: Following) -> str:
    """Three rows, with a column for each volume.

    The components lie along the voxel axes, but FSL counts the first axis backwards if the
    determinant of the affine is positive.
    """
    vectors = job.taken(job.parts(_vectors), _volume_axis(job))
    old, new = _spatial_axes(job), job.axis_map.sources[:3]
    if set(old) != set(new) or len(old) < 3:
        raise CannotFollowError("the result's first three axes are not those of space")
    rows = []
    for place, axis in enumerate(new):
        assert axis is not None
        signs = (
            job.step(axis) < 0,
            axis == old[0] and _is_right_handed(job.source, old),
            place == 0 and _is_right_handed(job.result, [0, 1, 2]),
        )
        row = [vector[old.index(axis)] for vector in vectors]
        rows.append(" ".join(map(_negated, row) if sum(signs) % 2 else row) + "\n")
    return "".join(rows)


def _vectors(text: str) -> list[tuple[str, ...]]:
    """Some programs write a row for each volume."""
    rows = [tuple(numbers_in(line)) for line in text.splitlines() if line.strip()]
    vectors = list(zip(*rows, strict=True)) if len(rows) == 3 else rows
    if any(len(each) != 3 for each in vectors):
        raise ValueError("a gradient has three components")
    return vectors


def _negated(number: str) -> str:
    if not float(number):
        return number
    return number[1:] if number[0] == "-" else "-" + number.removeprefix("+")


def _is_right_handed(info: ArrayInfo, axes: list[int]) -> bool:
    """FSL takes a scan without an affine for left-handed."""
    placement = info.placement
    rows = (placement.in_frame("anatomy") or placement.in_frame("specimen")) if placement else ()
    matrix = [[row.steps[axis] for axis in axes] for row in rows]
    return len(matrix) == 3 and bool(np.linalg.det(matrix) > 0)


def _spatial_axes(job: Following) -> list[int]:
    return [job.source.names.index(name) for name in _SPACE if name in job.source.names]


def _volume_axis(job: Following) -> int | None:
    """The source's axis of volumes, which must be the result's fourth, or be dropped."""
    names = job.source.names
    others = (axis for axis, name in enumerate(names) if name not in _SPACE)
    axis = names.index("t") if "t" in names else next(others, None)
    count = 1 if axis is None else len(job.positions(axis))
    is_moved = count > 1 and job.place_of(axis) != _VOLUMES
    if is_moved or (*job.result.shape, 1, 1, 1, 1)[_VOLUMES] != count:
        raise CannotFollowError("the result's fourth axis is not that of the volumes")
    return axis


def bids(job: Following) -> str | None:
    """A key that cannot follow, or that differs between sources, is left out. None if all hold."""
    parts = job.parts(_fields)
    first, fields = parts[0][0], {}
    for key in dict.fromkeys(key for each, _ in parts for key in each):
        try:
            fields[key] = _followed(job, key, parts)
        except CannotFollowError:
            job.lost.append(key)
    if "SliceTiming" in fields and "SliceEncodingDirection" not in fields:
        direction = _direction(job, "k", signed=False)
        fields |= {} if direction == "k" else {"SliceEncodingDirection": direction}
    return None if fields == first else json.dumps(fields, indent=2) + "\n"


def _fields(text: str) -> dict[str, Any]:
    if not isinstance(fields := json.loads(text), dict):
        raise ValueError("BIDS has an object")
    return fields


def _followed(job: Following, key: str, parts: list[tuple[dict[str, Any], int]]) -> Any:
    if any(key not in each for each, _ in parts):
        raise CannotFollowError
    values = [(each[key], length) for each, length in parts]
    is_listed = all(isinstance(each, list) for each, _ in values)
    if key == "SliceTiming" and is_listed:
        return _slice_timing(job, parts)
    if key in _PER_VOLUME and is_listed:
        taken = job.taken(values, _volume_axis(job))
        pairs = itertools.pairwise(taken) if key in _TIMES else ()
        if not all(_is_number(a) and _is_number(b) and a < b for a, b in pairs):
            raise CannotFollowError
        return taken
    value = job.same([each for each, _ in values])
    if key in _DIRECTIONS:  # a flip of the slices reverses their list of times instead
        return _direction(job, value, signed=key == "PhaseEncodingDirection")
    if key == "RepetitionTime" and _is_number(value):
        return _repetition_time(job, value)
    if key in _OF_SLICE_STEP:
        axis = _axis_of(job, parts[0][0].get("SliceEncodingDirection", "k"))
        is_binned = isinstance(job.positions(axis), Binned)
        if is_binned or (key == "SpacingBetweenSlices" and abs(job.step(axis)) != 1):
            raise CannotFollowError
    phase = parts[0][0].get("PhaseEncodingDirection") or parts[0][0].get("PhaseEncodingAxis")
    if key in _OF_PHASE_LENGTH + _OF_PHASE_STEP and phase:
        taken_along = job.positions(axis := _axis_of(job, phase))
        is_whole = len(taken_along) == job.source.shape[axis] and axis != job.sidecar.joined_axis
        if abs(job.step(axis)) != 1 or (key in _OF_PHASE_LENGTH and not is_whole):
            raise CannotFollowError
    return value


def _is_number(value: object) -> bool:
    return isinstance(value, int | float)


def _axis_of(job: Following, direction: object) -> int:
    """The axis of the source that "j" or "j-" stands for."""
    name = str(direction).removesuffix("-")
    if name not in _SPACE or name not in job.source.names:
        raise CannotFollowError
    return job.source.names.index(name)


def _direction(job: Following, direction: object, *, signed: bool) -> str:
    place = job.place_of(axis := _axis_of(job, direction))
    if place is None or place >= len(_SPACE):
        raise CannotFollowError
    is_flipped = signed and job.step(axis) < 0
    return _SPACE[place] + "-" * (str(direction).endswith("-") != is_flipped)


def _slice_timing(job: Following, parts: list[tuple[dict[str, Any], int]]) -> list[Any]:
    """With the direction "k-", the list begins with the last slice."""
    direction = job.same([each.get("SliceEncodingDirection", "k") for each, _ in parts])
    way = -1 if _direction(job, direction, signed=False).endswith("-") else 1
    lists = [(each["SliceTiming"][::way], length) for each, length in parts]
    return job.taken(lists, _axis_of(job, direction))[::way]


def _repetition_time(job: Following, seconds: float) -> float:
    """BIDS wants the time between volumes, as the header gives it."""
    axis = _volume_axis(job)
    if axis is None or len(job.positions(axis)) < 2:
        return seconds
    factor: float = abs(job.step(axis))
    old, new = job.source.placement, job.result.placement
    before, after = old and old.sampling(axis), new and new.sampling(_VOLUMES)
    if before and after:
        factor = abs(after.step * (unit_factor(after.unit, before.unit) or 1) / before.step)
    return seconds if factor == 1 else float(f"{seconds * factor:.7g}")
