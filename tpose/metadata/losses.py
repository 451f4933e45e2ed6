"""Names the labels that a target was meant to have, and that its readers will not find.

No format says for itself what it loses of a placement or a quantity. The target's description is
read back as any source would be, and compared with what the job intended. So a scan in a `.npy`
file lacks "the anatomical orientation" and "the spacing along i, j, k", whatever wrote the file.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from tpose.axes.names import axis_label
from tpose.core.capabilities import Capabilities
from tpose.core.errors import listing
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo, Dataset, Node, leaf
from tpose.core.placement import FRAME_LABELS, UNCALIBRATED, Placement
from tpose.core.quantity import Quantity
from tpose.metadata import conventions


def as_read(stored: Dataset, file_format: Capabilities) -> Dataset:
    """An adapted dataset as it will be understood once it has been written."""
    if not file_format.keeps_geometry:
        cleared: dict[str, Node] = {
            path: replace(info, placement=None, quantity=None)
            for path, info in stored.arrays.items()
            if info.placement or info.quantity
        }
        stored = stored.updated(cleared)
    return conventions.read(replace(stored, format=file_format.name))


def lost_labels(intended: Mapping[str, ArrayInfo], found: Dataset) -> Iterator[str]:
    """What the arrays of `found` lack of those that were `intended` at the same paths."""
    links, framed, beside = found.relations.links, found.relations.framed, dict[str, set[str]]()
    for path, needed in found.relations.needs:
        beside.setdefault(path, set()).add(leaf(needed))
    labelled = {(link.array, link.axis) for link in links if link.is_coordinate}
    for path, info in intended.items():
        stored = found.arrays[path]
        listed = {axis for axis in range(info.ndim) if (path, axis) in labelled}
        frames = {kind for holder, kind in framed if holder == path and listed}
        lost = [*_lost_placement(info, stored, listed, frames, beside.get(path, set()))]
        lost += _lost_quantity(info, stored)
        yield from (f"{each} of {path}" if len(intended) > 1 else each for each in lost)


def loses_scale(intended: ArrayInfo, found: ArrayInfo) -> bool:
    """Whether the target has packed numbers, and nothing that says how to unpack them."""
    return not (intended.quantity is None or intended.quantity.is_neutral or found.is_packed)


def _lost_placement(
    intended: ArrayInfo, found: ArrayInfo, listed: set[int], frames: set[str], beside: set[str]
) -> Iterator[str]:
    """`listed` are the axes that have a coordinate array, and `frames` the kinds that those lie in.

    `beside` has the names of all the arrays that describe `found`.
    """
    if intended.placement is None:
        return
    meant, kept = intended.placement, found.placement or Placement(found.ndim)
    kinds = dict.fromkeys(frame.kind for frame in meant.frames if frame.kind in FRAME_LABELS)
    yield from (FRAME_LABELS[k] for k in kinds if not kept.in_frame(k) and k not in frames)

    spacings, origins, units = [], [], []
    for axis, name in enumerate(intended.names):
        sampling, name = meant.sampling(axis), name or f"axis {axis}"
        if sampling is None or sampling == UNCALIBRATED or axis in listed:
            continue
        # An origin within a frame goes with that frame, which has been named if it is lost.
        is_framed = any(row.frame and row.frame.kind in kinds for row in meant.along(axis))
        if meant.in_frame("map") and kept.in_frame("map") and is_framed:
            continue  # a map is written whole or not at all, and its CRS has the unit
        if (own := kept.sampling(axis) if axis < kept.rank else None) is None:
            spacings.append(name)
        elif sampling.unit and own.converted(sampling.unit) is None:
            units.append(name)
        elif sampling.origin and not own.origin and not is_framed:
            origins.append(name)
    for what, names in ("spacing", spacings), ("unit", units), ("origin", origins):
        if names:
            yield f"the {what} along {listing(names)}"
    present = {each.name for each in kept.lists} | beside
    for each in meant.lists:
        if each.axis is not None and each.axis not in listed and each.name not in present - {""}:
            axis_name = axis_label(intended.names, each.axis)
            if each.name.lower() in ("", axis_name.lower()):
                yield f"the coordinates of {axis_name}, which have no even spacing"
            else:
                yield f"the {each.label} at each position of {axis_name}"


def _lost_quantity(intended: ArrayInfo, found: ArrayInfo) -> Iterator[str]:
    meant, kept = intended.quantity or Quantity(), found.quantity or Quantity()
    if meant.unit and not kept.unit:
        yield "the unit"
    if any(each == each for each in meant.missing) and not kept.missing:  # NaN speaks for itself
        yield "the missing value"
