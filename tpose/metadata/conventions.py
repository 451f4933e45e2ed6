"""The conventions by which programs describe axes in their metadata.

A new convention is one module with a `Convention` (see `protocol.py`), and one row in `marks.py`.
The functions here ask the conventions in turn, so no other code names one.
"""

from __future__ import annotations

from collections.abc import Container

from tpose.core.errors import Warn
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo, Dataset, Node
from tpose.core.relations import Relations
from tpose.core.renaming import Renaming
from tpose.metadata import ended, marks
from tpose.metadata.marks import Marks
from tpose.metadata.protocol import AxisMaps, Change, Convention, JoinedAxes, JoinedMetadata


def _needed(found: Marks) -> list[Convention]:
    return [convention for row in marks.CONVENTIONS if (convention := row(found))]


def read(dataset: Dataset) -> Dataset:
    """The dataset with the axis names, placements, quantities and relations that it records."""
    dataset = replace(dataset, relations=Relations())
    found = Marks(dataset)
    for row in marks.CONVENTIONS:
        if (convention := row(found)) and (new := convention.read(dataset)) is not dataset:
            # What one convention finds, such as the name of an axis, may be another's mark.
            found = found if new.nodes is dataset.nodes else Marks(new)
            dataset = new
    return dataset


def read_again(dataset: Dataset) -> Dataset:
    """`read`, for a dataset that has changed. The attributes cannot undo what a join has done."""
    found = read(dataset)
    if not dataset.is_joined:
        return found
    restored: dict[str, Node] = {
        path: replace(info, placement=old.placement, quantity=old.quantity or info.quantity)
        for path, info in found.arrays.items()
        if (old := dataset.arrays.get(path))
    }
    return found.updated(restored)


def only(dataset: Dataset, kept: Container[str]) -> Dataset:
    """These nodes of a dataset that has been `read`, with no references to any others."""
    left = Renaming(dataset, {path: path for path in dataset.nodes if path in kept}).result()
    return dataset if left is dataset else read_again(left)


def join(first: Dataset, axes: JoinedAxes) -> list[JoinedMetadata]:
    """A collector for each kind of metadata that grows in a join."""
    return [found for each in _needed(Marks(first)) if (found := each.join(first, axes))]


def left_out(dataset: Dataset, axis_maps: AxisMaps, warn: Warn) -> set[str]:
    """The arrays that cannot follow a cut or a reshape. A warning names them."""
    needed = _needed(Marks(dataset, axis_maps=axis_maps))
    gone = {path for each in needed for path in each.left_out(dataset, axis_maps, warn)}
    return gone | ended.stranded(dataset, axis_maps, gone, warn)


def follow(change: Change, target: Dataset) -> Dataset:
    """The target with its metadata in the new order of axes. A warning names what cannot follow."""
    placements = ((path, target.arrays[change.paths[path]].placement) for path in change.axis_maps)
    intended = {path: placement for path, placement in placements if placement}
    ended.warn_of_ended_labels(change, target)
    found = Marks(change.source, target, change=change)
    for row in marks.CONVENTIONS:
        if convention := row(found):
            old, target = target, convention.follow(change, target)
            if target.nodes is not old.nodes:
                found = Marks(change.source, target, change=change)
    if not intended:
        return target
    from tpose.metadata.coordinates import with_coordinates

    return with_coordinates(change, intended, target, read)


def describes_axes(group: Dataset) -> bool:
    """Whether a group describes its arrays' axes, so that none can be replaced alone."""
    return "" in read(group).relations.listing_axes


def left_stale(group: Dataset, name: str) -> list[str]:
    """What in a group seems to describe the axes of its array `name`, which is being replaced."""
    from tpose.metadata.unknown.convention import suspects_around

    return suspects_around(group, name) if name in group.arrays else []


def own_suspects(info: ArrayInfo) -> list[str]:
    """The attributes of an array that seem to describe its axes."""
    from tpose.metadata.unknown import clues

    array = clues.Permuted.of(info, None)
    return [k for k, value in info.attrs.items() if clues.describes_axes(k, value, array, own=True)]
