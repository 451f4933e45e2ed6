"""The files beside an MRC tilt series: IMOD's lists of angles, and SerialEM's `.mdoc`."""

from __future__ import annotations

import re

from tpose.metadata.sidecars.following import CannotFollowError, Following, numbers_in

_SECTION = re.compile(r"^\[ZValue *= *(\d+) *\]", re.MULTILINE)


def angles(job: Following) -> str:
    """One line for each section."""
    return "".join(f"{each}\n" for each in job.taken(job.parts(numbers_in), _section_axis(job)))


def sections(job: Following) -> str:
    """A heading, then a block for each section. Both also give sizes and angles in the image."""
    parts, axis = job.parts(_blocks), _section_axis(job)
    for side in (-2, -1):
        own = job.source.ndim + side
        is_whole = job.positions(own) == range(job.source.shape[own])
        is_kept = job.place_of(own) == job.result.ndim + side and own != job.sidecar.joined_axis
        if not (is_whole and is_kept and _steps(job, own, side)):
            raise CannotFollowError("it describes the images as they were")
    taken = job.taken([(blocks[1:], length) for blocks, length in parts], axis)
    heading = parts[0][0][0]
    return heading + "".join(f"[ZValue = {number}]{block}" for number, block in enumerate(taken))


def _steps(job: Following, own: int, side: int) -> bool:
    """Whether pixels keep their size along one side of the image."""
    before, after = job.source.geometry, job.result.geometry
    old, new = before and before[own], after and after[side]
    return (old and old.step) == (new and new.step)


def _blocks(text: str) -> list[str]:
    heading, *rest = _SECTION.split(text)
    numbered = sorted(zip(map(int, rest[::2]), rest[1::2], strict=True))
    if [number for number, _ in numbered] != list(range(len(numbered))):
        raise ValueError("a section is missing")
    return [heading, *(block if block.endswith("\n") else f"{block}\n" for _, block in numbered)]


def _section_axis(job: Following) -> int | None:
    axis = 0 if job.source.ndim == 3 else None
    has_sections = job.result.ndim == 3 and job.result.shape[0] > 1
    is_moved = job.place_of(axis) != 0 if has_sections else job.place_of(axis) not in (0, None)
    if is_moved or max(job.source.ndim, job.result.ndim) > 3:
        raise CannotFollowError("the result's sections are not the tilted images")
    return axis
