"""Writes parts of a placement as coordinate arrays, for HDF5, netCDF and Zarr.

An array (band: 3, line: 400, sample: 500) with wavelengths gets `wavelength (band,)` beside it, and
the attribute `coordinates = "wavelength"`. A coordinate that has the name of its axis needs no such
attribute. An array at the root of a target becomes `data`, in a group.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from tpose.core.box import Array
from tpose.core.frozen import replace
from tpose.core.made import LONE, LONGEST, Made, made
from tpose.core.model import ArrayInfo, Dataset, Group, Node, Placeholder, join, parent
from tpose.core.placement import UNCALIBRATED, Linear, Placement
from tpose.metadata.cf.references import axis_coordinates
from tpose.metadata.protocol import Change


def has_room(change: Change, target: Dataset) -> bool:
    """Whether arrays may be added. OME-Zarr places its own, and an existing file is another's."""
    groups = (node for node in target.nodes.values() if isinstance(node, Group))
    if not change.format.follows_cf or any({"ome", "multiscales"} & set(g.attrs) for g in groups):
        return False
    return not (change.location.name and change.location.may_exist)


def values_of(row: Linear, axis: int, info: ArrayInfo) -> Array:
    """A coordinate that changes along one axis alone."""
    return row.origin + np.arange(info.shape[axis]) * row.steps[axis]


def attached(
    change: Change,
    target: Dataset,
    path: str,
    info: ArrayInfo,
    names: Mapping[int, str],
    arrays: Mapping[str, ArrayInfo],
) -> Dataset | None:
    """The target with `info` at `path`, these `names` for its axes, and `arrays` beside it.

    Other arrays with the same axes get the names too. None if a name is taken, or if a coordinate
    would label another array that has a placement of its own.
    """
    group, new_path = parent(path), path or LONE
    renamed = {(info.names[axis], info.shape[axis]): name for axis, name in names.items()}
    new_names = tuple(names.get(axis, name) for axis, name in enumerate(info.names))
    if any(new_names.count(name) > 1 for name in names.values()):
        return None
    if any(join(group, name) in (*target.nodes, new_path) for name in arrays):
        return None
    nodes: dict[str, Node] = {} if path else {"": Group()}
    for own, node in target.nodes.items():
        if own == path:
            listed = [name for name, each in arrays.items() if each.names != (name,)]
            words = " ".join([*str(info.attrs.get("coordinates", "")).split(), *listed])
            attrs = {**info.attrs, "coordinates": words} if listed else info.attrs
            nodes[new_path] = replace(info, names=new_names, attrs=attrs)
            continue
        if isinstance(node, ArrayInfo) and not Made.find(node):
            pairs = list(zip(node.names, node.shape, strict=True))
            shares = any(pair[0] and pair in renamed for pair in pairs)
            if (shares and node.placement) or (
                not shares and set(node.names) & set(names.values())
            ):
                return None
            node = replace(
                node, names=tuple(pair[0] and renamed.get(pair, pair[0]) for pair in pairs)
            )
        nodes[own] = node
    change.paths.update({source: new_path for source, own in change.paths.items() if own == path})
    return replace(target, nodes=nodes | {join(group, name): each for name, each in arrays.items()})


def with_coordinates(
    change: Change,
    intended: Mapping[str, Placement],
    target: Dataset,
    read: Callable[[Dataset], Dataset],
) -> Dataset:
    """The target with an array for each coordinate that its attributes do not give.

    `intended` has the placements by their paths in the source. A list of numbers that is in the
    attributes is written too, since xarray does not look there. A Zarr target that is one array
    becomes a group only for numbers that it would lose.
    """
    if not intended or not has_room(change, target):
        return target
    cleared: dict[str, Node] = {p: replace(i, placement=None) for p, i in target.arrays.items()}
    found = read(target.updated(cleared)).arrays
    for source, placement in intended.items():
        held = found[change.paths[source]].placement or Placement(placement.rank)
        is_root = change.format.has_root_array and not change.paths[source]
        is_same_format = change.source.format == change.format.name
        wanted = list(
            _wanted(placement, held, target.arrays[change.paths[source]], is_root, is_same_format)
        )
        for axis, name, unit, values in wanted:
            info = target.arrays[path := change.paths[source]]
            own = None if isinstance(info.names[axis], Placeholder) else info.names[axis]
            name = own if own and (not name or name.lower() == own.lower()) else name
            if not name or (name == own and any(axis_coordinates(target, path, axis))):
                continue
            array = made(values, (own or name,), {"units": unit} if unit else {})
            names = {axis: own or name}
            target = attached(change, target, path, info, names, {name: array}) or target
    return target


def _wanted(
    placement: Placement, held: Placement, info: ArrayInfo, is_root: bool, is_same_format: bool
) -> Iterator[tuple[int, str | None, str | None, Array]]:
    """The axis, the name, the unit and the values of each coordinate that is to be written."""
    kept = {each.name for each in held.lists}
    for each in placement.lists:
        values = np.array(each.values)
        is_text, is_lost = values.dtype.kind == "U", each.name not in kept
        is_wanted = is_lost and not (is_root and is_text)
        if each.axis is not None and (is_wanted or not (is_text or is_root or is_same_format)):
            yield each.axis, each.name, each.unit, values
    for axis in () if is_root else range(placement.rank):
        rows, meant, own = placement.along(axis), placement.sampling(axis), held.sampling(axis)
        if len(rows) != 1 or rows[0].frame or not meant or meant == UNCALIBRATED:
            continue
        is_alone = len(rows[0].axes(placement.rank)) == 1
        own = (own.converted(meant.unit) if meant.unit else own) if own else None
        is_held = own and np.allclose([own.step, own.origin], [meant.step, meant.origin], atol=0)
        is_held = is_held or (own and is_same_format)  # as well as the source held it
        if is_alone and not is_held and info.shape[axis] <= LONGEST:
            name = None if info.names[axis] else rows[0].name
            yield axis, name, rows[0].unit, values_of(rows[0], axis, info)
