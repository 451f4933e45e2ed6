"""OME-Zarr's scales and translations, as geometry and back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tpose.core.geometry import Geometry, Sampling, unit_name
from tpose.metadata.ome.multiscales import Entry

STEPS = "coordinateTransformations"
UNCALIBRATED = Sampling(1.0)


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


def placed(entry: Entry, geometries: Sequence[Geometry]) -> Entry:
    """The image with the units and the transformations that give each level its geometry.

    Scales must grow from level to level. So in a pyramid, the sign of a flipped axis goes into a
    scale of the whole image.
    """
    signs = [
        -1.0 if each and each.step < 0 and len(geometries) > 1 else 1.0 for each in geometries[0]
    ]
    axes = []
    for axis, sampling in zip(entry["axes"], geometries[0], strict=True):
        unit = {"unit": sampling.unit} if sampling and sampling.unit else {}
        axes.append({key: value for key, value in axis.items() if key != "unit"} | unit)
    levels = []
    for level, geometry in zip(entry["datasets"], geometries, strict=True):
        samplings = [sampling or UNCALIBRATED for sampling in geometry]
        pairs = list(zip(samplings, signs, strict=True))
        steps = [{"type": "scale", "scale": [each.step * sign for each, sign in pairs]}]
        if any(each and each.origin for geometry in geometries for each in geometry):
            origins = [each.origin * sign + 0.0 for each, sign in pairs]
            steps.append({"type": "translation", "translation": origins})
        levels.append({**level, STEPS: steps})
    others = {key: value for key, value in entry.items() if key != STEPS}
    if -1 in signs:
        others[STEPS] = [{"type": "scale", "scale": signs}]
    return others | {"axes": axes, "datasets": levels}


def rescaled(sampling: Sampling, before: Sampling, after: Sampling) -> Sampling:
    """A smaller level's sampling, once `--spacing` has changed the full level's from `before`."""
    factor = after.step / (before.step or 1)
    origin = after.origin + (sampling.origin - before.origin) * factor
    return Sampling(sampling.step * factor, after.unit, origin)
