"""OME-Zarr's scales, translations and anatomical orientations, as a placement and back.

An axis with the `orientation` "right-to-left" (RFC 4), a scale of 2 and a translation of -32 has
its samples at x = 32, 30, 28 and so on, since the x of a scan points to the subject's right.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo
from tpose.core.placement import UNCALIBRATED, Frame, Geometry, Linear, Placement, Sampling
from tpose.core.units import unit_name
from tpose.metadata.headers.fields import same_size
from tpose.metadata.imaging import forwards
from tpose.metadata.ome.multiscales import Entry

STEPS = "coordinateTransformations"
_ANATOMY = Frame("anatomy", "aligned")
_RISING = {"x": "left-to-right", "y": "posterior-to-anterior", "z": "inferior-to-superior"}
_OBLIQUE = 1e-5  # of a step; what a rotation in float32 leaves of a zero


def geometry_of(entry: Entry, level: Mapping[str, Any]) -> Geometry:
    """Where the pixels of a level lie, after its own transformations and then its image's.

    An axis with a scale of 1 and no unit has a sampling too, since a cut must give it an offset
    that keeps the levels and the labels in step. A channel axis does not.
    """
    steps = [step for holder in (level, entry) for step in holder.get(STEPS) or ()]
    geometry = []
    for number, axis in enumerate(entry["axes"]):
        size, origin = 1.0, 0.0
        for step in steps:
            if step["type"] == "scale":
                factor = float(step["scale"][number])
                size, origin = size * factor, origin * factor
            elif step["type"] == "translation":
                origin += float(step["translation"][number])
        sampling = Sampling(size, unit_name(axis["unit"]) if axis.get("unit") else None, origin)
        is_idle = axis.get("type") == "channel" and sampling == UNCALIBRATED
        geometry.append(None if is_idle else sampling)
    return tuple(geometry)


def placement_of(entry: Entry, level: Mapping[str, Any], own: Placement | None) -> Placement | None:
    """The placement of a level. Its `own`, as from a scan's header, counts if it has any rows.

    That may say more than OME-Zarr can, such as a rotation, but it takes the image's sizes.
    """
    geometry = geometry_of(entry, level)
    own = own or Placement(len(geometry))
    if own.rows:
        listed = {each.axis for each in own.lists}
        for axis, each in enumerate(geometry):
            if each not in (None, UNCALIBRATED) and each and axis not in listed:
                own = own if same_size(each, own.sampling(axis)) else own.resized(axis, each)
        return own
    if (aligned := Placement.aligned(geometry)) is None:
        return None
    ways = [_orientation(axis) for axis in entry["axes"]]
    framed = {
        name: (rows[0], 1.0 if way == rising else -1.0)
        for name, rising in _RISING.items()
        for axis, way in enumerate(ways)
        if way in (rising, _reversed(rising)) and (rows := aligned.along(axis))
    }
    if len(framed) < max(2, sum(axis.get("type") == "space" for axis in entry["axes"])):
        return replace(own, rows=aligned.rows)
    used = [row for row, _ in framed.values()]
    flat = replace(used[0], origin=0.0, steps=(0.0,) * own.rank), 1.0  # across a single plane
    world = []
    for name in _RISING:
        row, sign = framed.get(name, flat)
        steps = tuple(step * sign + 0.0 for step in row.steps)
        world.append(Linear(name, row.unit, row.origin * sign + 0.0, steps, _ANATOMY))
    return replace(own, rows=(*world, *(row for row in aligned.rows if row not in used)))


def calibrated(placement: Placement | None) -> Placement | None:
    """The placement without the scales of 1 that OME-Zarr requires where it knows none."""
    if placement is None:
        return None
    rows = tuple(r for r in placement.rows if r.frame or r.unit or abs(sum(r.steps)) != 1)
    return replace(placement, rows=rows) if rows or placement.lists else None


def _orientation(axis: Mapping[str, Any]) -> str | None:
    found = axis.get("orientation")
    is_sound = isinstance(found, dict) and "-to-" in str(found.get("value"))
    return str(axis["orientation"]["value"]) if is_sound else None


def _reversed(way: str) -> str:
    return "-to-".join(way.split("-to-")[::-1])


def is_oblique(placement: Placement) -> bool:
    """Whether an axis of a scan runs along none of the subject's."""
    rows = placement.in_frame("anatomy")
    columns = (sorted(abs(row.steps[axis]) for row in rows) for axis in range(placement.rank))
    return bool(rows) and any(steps[-2] > _OBLIQUE * steps[-1] for steps in columns)


def placed(entry: Entry, levels: Sequence[ArrayInfo], whole: ArrayInfo | None = None) -> Entry:
    """The image with the units, orientations and transformations of its levels' placements.

    Every scale is positive. A flipped axis has its orientation reversed if it has one, and is
    otherwise mirrored in place, within the `whole` image if this one is its label.
    """
    placement = levels[0].placement or Placement(levels[0].ndim)
    geometries = [list(forwards(level, whole or levels[0])) for level in levels]
    axes = []
    for number, axis in enumerate(entry["axes"]):
        way, own = _orientation(axis), placement.sampling(number)
        if rows := [row for row in placement.in_frame("anatomy") if row.steps[number]]:
            row = max(rows, key=lambda row: abs(row.steps[number]))
            way = _RISING[str(row.name)]
            way = (
                None if is_oblique(placement) else way if row.steps[number] > 0 else _reversed(way)
            )
        elif way and own and own.step < 0:  # one that is no scan's, such as "rostral-to-caudal"
            way = _reversed(way)
            for geometry, level in zip(geometries, levels, strict=True):
                each = level.geometry and level.geometry[number]
                geometry[number] = Sampling(-each.step, each.unit, -each.origin) if each else None
        sampling = geometries[0][number]
        axis = {key: value for key, value in axis.items() if key not in ("unit", "orientation")}
        axis |= {"unit": sampling.unit} if sampling and sampling.unit else {}
        axes.append(axis | ({"orientation": {"type": "anatomical", "value": way}} if way else {}))
    datasets = []
    for dataset, geometry in zip(entry["datasets"], geometries, strict=True):
        samplings = [sampling or UNCALIBRATED for sampling in geometry]
        steps = [{"type": "scale", "scale": [each.step for each in samplings]}]
        if any(each and each.origin for geometry in geometries for each in geometry):
            steps.append(
                {"type": "translation", "translation": [e.origin + 0.0 for e in samplings]}
            )
        datasets.append({**dataset, STEPS: steps})
    others = {key: value for key, value in entry.items() if key != STEPS}
    return others | {"axes": axes, "datasets": datasets}


def rescaled(placement: Placement, axis: int, before: Sampling, after: Sampling) -> Placement:
    """A smaller level's placement, once `--spacing` has changed the full level's from `before`."""
    if (own := placement.sampling(axis)) is None:
        return placement.resized(axis, after)
    factor = after.step / (before.step or 1)
    origin = after.origin + (own.origin - before.origin) * factor
    return placement.resized(axis, Sampling(own.step * factor, after.unit, origin))
