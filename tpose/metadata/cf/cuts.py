"""What a cut, a flip or a reshape does to CF metadata, beyond the coordinates that it cuts."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from tpose.core.errors import Warn, listing
from tpose.core.model import Dataset, Extra, Group, leaf
from tpose.core.renaming import with_changes
from tpose.metadata.cf import references
from tpose.metadata.cf.extents import coverage, value_ranges
from tpose.metadata.protocol import AxisMaps, Change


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
    if not any(axis_map.selects or axis_map.reshapes for axis_map in change.axis_maps.values()):
        return target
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
        nodes[change.paths[path]] = replace(array, attrs=with_changes(array.attrs, attrs))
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
                nodes[path] = replace(group, attrs=with_changes(group.attrs, attrs))
        _warn_of_bounds(change)
        _warn_of_indexes(change)
    if stale and change.format.keeps_attributes:
        change.warn(
            f"left out, since they describe the source's whole extent: {listing(stale, 20)}."
        )
    return replace(target, nodes=nodes)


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


def _warn_of_bounds(change: Change) -> None:
    """Warn of flipped bounds, since CF lists a cell's edges in the direction of its axis."""
    turned = []
    for path in sorted(references.bounds(change.source)):
        shape = change.source.arrays[path].shape
        flipped = [at.step < 0 and len(at) > 1 for at in change.axis_maps[path].positions(shape)]
        if any(flipped[:-1]) and not (flipped[-1] and len(shape) == 2):
            turned.append(path)
    if turned:
        change.warn(
            f"the cells of {listing(turned)} are flipped with their axis, but each keeps its "
            "vertices in the source's order, as with xarray and NCO; CF would reverse those too."
        )


def _warn_of_indexes(change: Change) -> None:
    """Warn of counts and indexes whose values refer to positions that a cut has shifted."""
    source = change.source
    cut = {
        info.names[axis]
        for _, info, axis_map in change.changed()
        for axis, at in enumerate(axis_map.positions(info.shape))
        if at != range(info.shape[axis]) or axis in axis_map.regrouped_axes
    } - {None}
    wrong = [path for path, axes in _indexed_axes(source) if cut.intersection(axes)]
    if wrong:
        change.warn(
            f"{listing(list(dict.fromkeys(wrong)))}: the values count or index positions of the "
            "source, and are not renumbered for the selection."
        )


def _indexed_axes(dataset: Dataset) -> Iterator[tuple[str, Iterable[str | None]]]:
    """Each array of counts or indexes, with the axes whose positions its values depend on."""
    for path, info in dataset.arrays.items():
        for key in ("compress", "instance_dimension", "sample_dimension"):
            if isinstance(names := info.attrs.get(key), str):
                yield path, [*names.split(), *(info.names if key == "sample_dimension" else ())]
        nodes = references.named_by(dataset, path, "node_coordinates")
        axes = [name for each in nodes for name in dataset.arrays[each].names]
        for key in (k for k in info.attrs if k.endswith("_connectivity") or k == "node_count"):
            for table in references.named_by(dataset, path, key):
                by_node = key.endswith("node_connectivity")
                yield table, [*axes, *(() if by_node else dataset.arrays[table].names)]
