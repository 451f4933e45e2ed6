"""Makes the smaller levels and the labels of an image follow what happens to its full level.

`--slice x=100:300` takes 50:150 of the level of half the size. That level's translation takes the
offset too, so every pixel of every level stays where it was.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from tpose.axes.axis_map import AxisMap
from tpose.axes.permutation import Permutation
from tpose.core.errors import UsageError, Warn, listing
from tpose.core.model import ArrayInfo, Dataset, ancestors, leaf, parent
from tpose.core.sizes import ceil_div
from tpose.metadata.ome import multiscales
from tpose.metadata.ome.images import images


def leaders(dataset: Dataset, *, selected: bool = False) -> dict[str, str]:
    """For each smaller level and each level of a label, the full level of its outermost image."""
    found, full = dict[str, str](), dict[str, str]()
    for group, _, levels in images(dataset, selected=selected):
        leader = next((full[outer] for outer in ancestors(group) if outer in full), levels[0])
        full.setdefault(group, leader)
        found |= {level: leader for level in levels if level != leader}
    return {level: leader for level, leader in found.items() if level not in found.values()}


def with_companion_cuts(dataset: Dataset, selections: Mapping[str, AxisMap]) -> dict[str, AxisMap]:
    """The selections, with the same part of the world for each array that follows."""
    result = dict(selections)
    for level, leader in leaders(dataset).items():
        if (axis_map := selections.get(leader)) is None:
            continue
        full, info = dataset.arrays[leader], dataset.arrays[level]
        index: list[range | int] = []
        for name, length in zip(info.names, info.shape, strict=True):
            if name not in full.names:
                index.append(range(length))
                continue
            axis = full.names.index(name)
            taken = _in_proportion(axis_map.positions(full.shape)[axis], full.shape[axis], length)
            index.append(taken if axis in axis_map.part_sources else taken.start)
        result[level] = AxisMap.selecting(info.shape, info.names, index)
        if axis_map.part_cuts:  # a level that cannot take them is left out
            axes = zip(full.names, full.shape, strict=True)
            cuts = dict(zip(axes, axis_map.part_cuts, strict=True))
            own = tuple(map(cuts.get, zip(info.names, info.shape, strict=True)))
            result[level] = replace(result[level], part_cuts=own)
    return result


def _in_proportion(taken: range, full: int, length: int) -> range:
    """The positions along an axis of `length` that cover those `taken` from one of `full`."""
    if length == full or not taken:
        return taken
    low, high = sorted((taken[0], taken[-1]))
    first = low * length // full
    covering = range(first, max(first + 1, ceil_div((high + 1) * length, full)))
    return covering[:: taken.step] if len(taken) > 1 else covering[:1]


def with_one_order(dataset: Dataset, axis_maps: Mapping[str, AxisMap]) -> dict[str, AxisMap]:
    """All levels of an image take one order, and its labels take that order by axis name.

    A level that cannot take a split or a merge gets no order, and `left_out` names it.
    """
    result, chosen = dict(axis_maps), dict[str, tuple[AxisMap, ArrayInfo]]()
    for group, axes, levels in images(dataset, selected=True):
        own = {
            axis_maps[level]: level
            for level in levels
            if level in axis_maps and axis_maps[level].moves
        }
        above = [chosen[outer] for outer in ancestors(group) if outer in chosen]
        if len({(axis_map.permutation, axis_map.names) for axis_map in own}) > 1:
            raise UsageError(f"the levels of /{group} are given different orders.", "Give one.")
        if own:
            axis_map, path = next(iter(own.items()))
            model = dataset.arrays[path]
        elif above:
            axis_map, model = above[-1]
            if not axis_map.reshapes:
                axis_map = _ordered_like(axis_map, axes)
        else:
            continue
        axis_map = replace(axis_map, names=multiscales.target_names(axis_map.names, axes))
        chosen[group] = axis_map, model
        for level in levels:
            result.pop(level, None)
            if not axis_map.reshapes or _can_reshape(dataset.arrays[level], model, axis_map):
                result[level] = axis_map
    return result


def _can_reshape(info: ArrayInfo, model: ArrayInfo, axis_map: AxisMap) -> bool:
    """Whether an array has the axes of `model`, and their lengths where they are regrouped."""
    regrouped = (axis for axis in range(model.ndim) if axis not in axis_map.sources)
    return info.names == model.names and all(info.shape[n] == model.shape[n] for n in regrouped)


def _ordered_like(image: AxisMap, own: tuple[str, ...]) -> AxisMap:
    """The map that gives a label image the order of its image, and that image's new axes.

    The axes that both have fill their own slots in the image's order, and any others stay.
    """
    rank = len(image.names) - image.added
    places = zip(image.names, image.permutation, strict=True)
    new = [name for name, axis in places if axis >= rank and name not in own]
    axes = (*own, *new)
    shared = iter(axes.index(name) for name in image.names if name in axes)
    order = Permutation(next(shared) if name in image.names else n for n, name in enumerate(axes))
    return AxisMap(order, order.apply(axes), len(new))


def left_out(dataset: Dataset, axis_maps: Mapping[str, AxisMap], warn: Warn) -> set[str]:
    """The levels that are not split or merged as their full level is, and the emptied labels."""
    lost = list(_unlike_their_leaders(dataset, axis_maps))
    if lost:
        warn(
            f"the levels and labels {listing(lost)} cannot be split or merged like their image, "
            "and are left out."
        )
    emptied = {image.group for image in images(dataset) if set(image.levels) <= set(lost)}
    inside = (path for path in dataset.nodes if emptied.intersection(ancestors(path)))
    gone = {*lost, *emptied, *inside}
    for holder in {parent(group) for group in emptied if leaf(parent(group)) == "labels"}:
        if all(path in gone for path in dataset.nodes if holder in ancestors(path)):
            gone.add(holder)
    return gone


def _unlike_their_leaders(dataset: Dataset, axis_maps: Mapping[str, AxisMap]) -> Iterator[str]:
    def regrouping(axis_map: AxisMap) -> object:
        splits, cuts = filter(None, axis_map.factors), filter(None, axis_map.part_cuts)
        return list(splits), list(cuts), axis_map.groups

    for level, leader in leaders(dataset).items():
        axis_map = axis_maps[leader]
        lacks_axes = len(axis_maps[level].names) > len(axis_map.names) and axis_map.reshapes
        if regrouping(axis_maps[level]) != regrouping(axis_map) or lacks_axes:
            yield level
