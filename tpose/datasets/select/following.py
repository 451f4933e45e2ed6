"""Gives the arrays that follow another the cuts and the order that its relations ask for."""

from __future__ import annotations

import functools
from collections.abc import Container, Mapping, Sequence

from tpose.axes.axis_map import AxisMap, unchanged
from tpose.axes.permutation import Permutation
from tpose.core.errors import UsageError
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo, Dataset, Names
from tpose.core.positions import dropping
from tpose.core.relations import Family, Taken
from tpose.datasets.select.rules import Rule
from tpose.datasets.select.shared_axes import is_unnamed
from tpose.formats.base import Source


def with_linked_cuts(dataset: Dataset, selections: Mapping[str, AxisMap]) -> dict[str, AxisMap]:
    """The selections (see `AxisMap.selecting`), with those that `Link.along` derives from them."""
    result, arrays = dict(selections), dataset.arrays
    for link in dataset.relations.links:
        if link.along is None or (leading := result.get(link.array)) is None:
            continue
        full, info, axis = arrays[link.array], arrays[link.companion], link.companion_axis
        own = result.get(link.companion) or unchanged(info.names)
        cuts = list(own.part_cuts or (None,) * info.ndim)
        if leading.part_cuts and info.shape[axis] == full.shape[link.axis]:
            cuts[axis] = leading.part_cuts[link.axis]  # else the convention leaves the array out
        if (taken := link.along(_taken(leading, full, link.axis))) is None:
            continue  # the array is left out
        selection = _with_cut(own, info, axis, taken)
        result[link.companion] = replace(selection, part_cuts=tuple(cuts))
    return result


def with_implied_cuts(
    dataset: Dataset, selections: Mapping[str, AxisMap], source: Source
) -> dict[str, AxisMap]:
    """The selections, with those that CF derives from them, as for staggered axes."""
    if not any(info.attrs or any(info.names) for info in dataset.arrays.values()):
        return dict(selections)  # a plain job starts sooner without the conventions
    from tpose.datasets.coordinates import taken_values
    from tpose.metadata.cf.cuts import implied_cuts

    read = functools.partial(taken_values, source)

    result = dict(selections)
    for path, axis, taken in implied_cuts(dataset, selections, read):
        info = dataset.arrays[path]
        result[path] = _with_cut(result.get(path) or unchanged(info.names), info, axis, taken)
    return result


def _with_cut(selection: AxisMap, info: ArrayInfo, axis: int, taken: Taken) -> AxisMap:
    """An array's selection, which now takes other positions along one axis."""
    index: list[Taken | None] = [_taken(selection, info, n) for n in range(info.ndim)]
    index[axis] = taken
    kept = [n for n in selection.sources if n is not None]
    for place in reversed([place for place, n in enumerate(selection.sources) if n is None]):
        before = sum(n is not None for n in selection.sources[:place])
        index.insert(kept[before] if before < len(kept) else info.ndim, None)
    return replace(AxisMap.selecting(info.shape, info.names, index), part_cuts=selection.part_cuts)


def _taken(selection: AxisMap, info: ArrayInfo, axis: int) -> Taken:
    positions = selection.positions(info.shape)[axis]
    return positions if axis in selection.part_sources else dropping(positions)


def with_related_orders(
    dataset: Dataset, axis_maps: Mapping[str, AxisMap], ruled: Container[str]
) -> dict[str, AxisMap]:
    """Add maps for the arrays that must match others. A `--rule` has named those in `ruled`.

    The dataset is as the selection leaves it, and the maps are of the order alone.
    """
    result, arrays = dict(axis_maps), dataset.arrays
    for coordinate, path in dataset.relations.bounds:
        names = arrays[path].names
        if path not in ruled and names and names[:-1] == arrays[coordinate].names:
            result.pop(path, None)
            if coordinate in axis_maps:
                result[path] = axis_maps[coordinate].with_last_axis(names[-1])
    for family in dataset.relations.families:
        _give_one_order(family, arrays, result)
    return result


def with_shared_names(
    dataset: Dataset, axis_maps: Mapping[str, AxisMap], rules: Sequence[Rule], ruled: Container[str]
) -> dict[str, AxisMap]:
    """Give a name that a pattern has given an axis to that axis in every array that shares it."""
    result, arrays = dict(axis_maps), dataset.arrays
    named: dict[str, list[tuple[str, int]]] = {}
    for path, axis_map in axis_maps.items():
        for name, axis in zip(axis_map.names, axis_map.sources, strict=True):
            if name and axis is not None and arrays[path].names[axis : axis + 1] == (None,):
                named.setdefault(name, []).append((path, axis))
    if not named:
        return result
    from tpose.datasets.select.sharing import Sharing

    sharing = Sharing(dataset, rules)
    for name, axes in named.items():
        same = sharing.along(axes, by_patterns=False)
        same += sharing.guessed([each for each in axes if each[0] not in ruled], same)
        for path, axis in same:
            own = result[path]
            if name not in own.names and axis in own.sources:
                pairs = zip(own.names, own.sources, strict=True)
                names = (old or (name if source == axis else None) for old, source in pairs)
                result[path] = replace(own, names=tuple(names))
    return result


def without_clashing_names(dataset: Dataset, axis_maps: dict[str, AxisMap]) -> dict[str, AxisMap]:
    """Take a made-up name such as `dim_4` from a cut axis, if an axis that is not cut keeps it."""
    arrays = dataset.arrays
    axes = {
        path: list(zip(each.names, each.target_shape(arrays[path].true_shape), strict=True))
        for path, each in axis_maps.items()
    }
    old = {axis for info in arrays.values() for axis in zip(info.names, info.shape, strict=True)}
    whole = old.intersection(axis for own in axes.values() for axis in own)
    if not (kept := {name for name, _ in whole if name and is_unnamed(name)}):
        return axis_maps
    names = {
        path: tuple(None if axis[0] in kept and axis not in whole else axis[0] for axis in own)
        for path, own in axes.items()
    }
    return {path: replace(each, names=names[path]) for path, each in axis_maps.items()}


def _give_one_order(
    family: Family, arrays: Mapping[str, ArrayInfo], axis_maps: dict[str, AxisMap]
) -> None:
    """An array that cannot take its family's split or merge gets no order, and is left out."""
    moved = [path for path in family.paths if path in axis_maps and axis_maps[path].moves]
    leader = moved[0] if moved else family.like
    if leader not in axis_maps or not (axis_map := axis_maps[leader]).moves:
        return
    model, own = arrays[leader], arrays[family.paths[0]]
    if not moved and not axis_map.reshapes:
        model, axis_map = own, _ordered_like(axis_map, own.names)
    if family.lower_case:
        lower = (
            name.lower() if name and name not in own.names else name for name in axis_map.names
        )
        axis_map = replace(axis_map, names=tuple(lower))
    for path in family.paths:
        info, given = arrays[path], axis_maps.pop(path, None)
        if not _can_take(info, model, axis_map) or not (moved or info.names == model.names):
            continue
        if given and given.moves and replace(given, names=axis_map.names) != axis_map:
            raise UsageError(
                f"{family.title} are given different orders.",
                f"Give an order for {leader} alone; the others follow it.",
            )
        pairs = zip(axis_map.follow(info.names, None), axis_map.names, strict=True)
        names = axis_map.names if info.names == model.names else (old or new for old, new in pairs)
        axis_maps[path] = replace(axis_map, names=tuple(names))


def _can_take(info: ArrayInfo, model: ArrayInfo, axis_map: AxisMap) -> bool:
    """Whether an array has the rank of `model`, and its lengths where axes are regrouped."""
    regrouped = (axis for axis in range(model.ndim) if axis not in axis_map.sources)
    return info.ndim == model.ndim and all(info.shape[n] == model.shape[n] for n in regrouped)


def _ordered_like(image: AxisMap, own: Names) -> AxisMap:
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
