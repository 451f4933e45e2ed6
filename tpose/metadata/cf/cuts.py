"""What a cut, a flip or a reshape does to CF metadata, beyond the coordinates that it cuts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from tpose.core.box import Array
from tpose.core.errors import Warn, listing
from tpose.core.frozen import replace
from tpose.core.model import Dataset, Extra, Group, leaf, parent
from tpose.core.positions import is_falling
from tpose.core.relations import Taken
from tpose.metadata.cf import ragged, references, staggering
from tpose.metadata.cf.extents import coverage, value_ranges
from tpose.metadata.cf.selected import Selected
from tpose.metadata.protocol import AxisMaps, Change


def implied_cuts(
    dataset: Dataset, selections: AxisMaps, read: Callable[[str], Array]
) -> Iterator[tuple[str, int, Taken]]:
    """The cuts of staggered axes, of ragged arrays' samples, and of the vertices of cells."""
    turned = set[tuple[str, int]]()
    named = {parent(path) for path in selections if any(dataset.arrays[path].names)}
    for group in sorted(named):
        selected = Selected(dataset, selections, group)
        staggering.add_cuts(dataset, group, selected)
        ragged.add_cuts(dataset, group, selected, read)
        for path, axis, taken in selected.added():
            yield path, axis, taken
            if not isinstance(taken, int) and is_falling(taken):
                turned.add((path, axis))
    # CF lists a cell's two bounds in the direction of its axis, but a climatology's start comes
    # first. The corners of a polygon run anticlockwise on the map, however the cells are stored.
    seasons = {
        p for name in dataset.arrays for p in references.named_by(dataset, name, "climatology")
    }
    for path in references.bounds(dataset) - seasons:
        shape, own = dataset.arrays[path].shape, selections.get(path)
        if shape[1:] != (2,):
            continue
        cells, vertices = own.positions(shape) if own else map(range, shape)
        if vertices == range(2) and (is_falling(cells) or (path, 0) in turned):
            yield path, 1, range(2)[::-1]


def left_out(dataset: Dataset, axis_maps: AxisMaps, warn: Warn) -> set[str]:
    """The coordinates of axes that are split or merged in every array that they describe."""
    describers = dataset.relations.describers
    useful, useless = set[str](), set[str]()
    for holder in dataset.arrays.keys() - describers:
        for path in references.with_their_support(dataset, holder):
            (useless if _is_detached(dataset, axis_maps, holder, path) else useful).add(path)
    if gone := useless - useful:
        warn(f"left out, as coordinates of a split or merged axis: {listing(sorted(gone))}.")
    if shared := useless & useful:
        warn(
            f"{listing(sorted(shared))}: kept for other arrays, but no coordinates of those whose "
            "axes are split or merged."
        )
    return gone


def _is_detached(dataset: Dataset, axis_maps: AxisMaps, holder: str, path: str) -> bool:
    """Whether the array at `path` has an axis that `holder` regroups, and does not do the same."""
    info, axis_map, own = dataset.arrays[holder], axis_maps[holder], axis_maps[path]
    regrouped = axis_map.regrouped_axes
    if any(path in info.scales[axis] for axis in regrouped if info.scales):
        return True
    names = {info.names[axis] for axis in regrouped} - {None}
    if not names.intersection(dataset.arrays[path].names):
        return False
    new_names = {name for name, axis in zip(own.names, own.sources, strict=True) if axis is None}
    return not own.regrouped_axes or not new_names <= set(axis_map.names)


def follow_cuts(change: Change, target: Dataset) -> Dataset:
    """The target without the CF metadata that a cut or a reshape has made wrong."""
    nodes = dict(target.nodes)
    stale: list[str] = []
    describers = change.source.relations.describers
    for path, info, axis_map in change.changed():
        array, attrs = target.arrays[change.paths[path]], value_ranges(change, path, stale)
        if change.keeps_groups and axis_map.reshapes and path not in describers:
            attrs |= _listed_coordinates(change, path)
        # A format's record that the array is a dimension must go with the array's first axis.
        was_dimension = info.names[:1] == (leaf(path),) and 0 not in axis_map.sources
        array = replace(array, details=None) if was_dimension else array
        nodes[change.paths[path]] = array.with_attrs(attrs)
        for axis, scales in enumerate(info.scales or ()):
            if (
                axis not in axis_map.sources
                or len(axis_map.positions(info.shape)[axis]) != info.shape[axis]
            ):
                for scale in (each for each in scales if isinstance(nodes.get(each), Extra)):
                    del nodes[scale]  # a bare dimension is made again where needed, at its length
    if change.keeps_groups:
        for path, node in change.source.nodes.items():
            if isinstance(node, Group) and isinstance(group := nodes.get(path), Group):
                attrs = coverage(change, path, node.attrs, stale)
                if "WEST-EAST_GRID_DIMENSION" in node.attrs:
                    selected = Selected(change.source, change.axis_maps, path)
                    own = staggering.wrf_attributes(node.attrs, selected)
                    change.settle(path, [*own, "DX", "DY"])
                    stale += [f"{key} of /{path}" for key in sorted(own) if own[key] is None]
                    attrs |= own
                nodes[path] = group.with_attrs(attrs)
    if stale and change.format.keeps_attributes:
        change.warn(
            f"left out, since they describe the source's whole extent: {listing(stale, 20)}."
        )
    target = replace(target, nodes=nodes)
    return ragged.follow(change, target) if change.keeps_groups else target


def _listed_coordinates(change: Change, holder: str) -> dict[str, Any]:
    """`coordinates` gains those that an integer has made scalar, as xarray would list them."""
    source, axis_map = change.source, change.axis_maps[holder]
    info = source.arrays[holder]
    before = info.attrs.get("coordinates", "")
    if not isinstance(before, str):
        return {}
    regrouped = bool(axis_map.regrouped_axes)
    listed = [
        word
        for word in before.split()
        if not regrouped
        or (
            (path := references.find(source, holder, word))
            and not _is_detached(source, change.axis_maps, holder, path)
        )
    ]
    for name in filter(None, info.names):
        path = references.find(source, holder, name)
        if path and source.arrays[path].names == (name,) and not change.axis_maps[path].sources:
            listed += [name] * (name not in listed)
    return {} if listed == before.split() else {"coordinates": " ".join(listed) or None}
