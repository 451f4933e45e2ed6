"""Makes the smaller levels and the labels of an image follow what happens to its full level.

`--slice x=100:300` takes 50:150 of the level of half the size. That level's translation takes the
offset too, so every pixel of every level stays where it was.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping

from tpose.axes.axis_map import AxisMap
from tpose.core.errors import Warn, listing
from tpose.core.model import Dataset, ancestors, leaf, parent
from tpose.core.relations import Family, Link, Relations, Taken
from tpose.core.sizes import ceil_div
from tpose.metadata.ended import stranded
from tpose.metadata.ome.images import images


def leaders(dataset: Dataset) -> dict[str, str]:
    """For each smaller level and each level of a label, the full level of its outermost image."""
    found, full = dict[str, str](), dict[str, str]()
    for group, _, levels in images(dataset):
        leader = next((full[outer] for outer in ancestors(group) if outer in full), levels[0])
        full.setdefault(group, leader)
        found |= {level: leader for level in levels if level != leader}
    return {level: leader for level, leader in found.items() if level not in found.values()}


def relations(dataset: Dataset) -> Relations:
    """The levels of each image take one order, and its labels take that order by axis name."""
    families, links, followers = list[Family](), list[Link](), leaders(dataset)
    largest: dict[str, str] = {}
    for group, _, levels in images(dataset):
        like = next((largest[each] for each in reversed(ancestors(group)) if each in largest), None)
        families.append(Family(f"the levels of /{group}", tuple(levels), like, lower_case=True))
        largest[group] = levels[0]
    for level, leader in followers.items():
        full, info = dataset.arrays[leader], dataset.arrays[level]
        for own, name in enumerate(info.names):
            if name in full.names:
                axis = full.names.index(name)
                along = functools.partial(_in_proportion, full.shape[axis], info.shape[own])
                links.append(Link(leader, axis, level, own, along=along))
    return Relations(
        tuple(links),
        tuple(families),
        cut_followers=frozenset(followers),
        order_followers=frozenset(followers),
        broadcast=frozenset(path for each in families if each.like for path in each.paths),
    )


def _in_proportion(full: int, length: int, taken: Taken) -> Taken | None:
    """The positions along an axis of `length` that cover those `taken` from one of `full`."""
    if isinstance(taken, int):
        return taken * length // full
    if length == full or not taken:
        return taken
    if not isinstance(taken, range):
        return range(1) if length == 1 else None
    low, high = sorted((taken[0], taken[-1]))
    first = low * length // full
    covering = range(first, max(first + 1, ceil_div((high + 1) * length, full)))
    return covering[:: taken.step] if len(taken) > 1 else covering[:1]


def left_out(dataset: Dataset, axis_maps: Mapping[str, AxisMap], warn: Warn) -> set[str]:
    """The levels that are not split or merged as their full level is, and the emptied labels."""
    lost = list(_unlike_their_leaders(dataset, axis_maps))
    if lost:
        warn(
            f"the levels and labels {listing(lost)} cannot be split or merged like their image, "
            "and are left out."
        )
    lost += stranded(dataset, axis_maps, lost, warn, among=leaders(dataset))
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
