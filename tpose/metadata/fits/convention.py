"""Finds FITS keywords among the attributes of any dataset, and the HDUs that depend on others."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from tpose.core.errors import Warn, listing
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo, Dataset, Extra, Group, Node
from tpose.core.placement import Placement
from tpose.core.positions import Binned, unbinned
from tpose.core.quantity import Quantity
from tpose.core.relations import Relations
from tpose.metadata.fits import distortions, keywords, placement, tables
from tpose.metadata.fits.joining import JoinedHeaders, is_compared
from tpose.metadata.fits.keywords import depends_on_axes
from tpose.metadata.fits.tables import BEAMS, Beams, StoredHdu
from tpose.metadata.fits.wcs import Moves, Wcs
from tpose.metadata.protocol import AxisMaps, Change, Convention, JoinedAxes, JoinedMetadata

_PROSE = ("COMMENT", "HISTORY")


class Fits(Convention):
    def read(self, dataset: Dataset) -> Dataset:
        changed: dict[str, Node] = {}
        for path, info in dataset.arrays.items():
            unit, quantity = info.attrs.get("BUNIT"), info.quantity or Quantity()
            if isinstance(unit, str) and unit.strip() and not quantity.unit:
                changed[path] = info = replace(info, quantity=replace(quantity, unit=unit.strip()))
            if not info.placement and not _is_lookup(info) and (wcs := _header(info)):
                found = placement.read(wcs, info.shape, dataset.nodes)
                changed[path] = replace(info, placement=found)
        if not changed:
            return dataset
        lookups = frozenset(path for path, info in dataset.arrays.items() if _is_lookup(info))
        needs = tuple(
            (path, needed)
            for path, wcs in _headers(dataset).items()
            for needed in _needed(wcs, lookups)
            if needed in dataset.nodes
        )
        relations = Relations(
            needs=needs, describers=lookups, cut_followers=lookups, order_followers=lookups
        )
        return dataset.updated(changed).related(relations)

    def join(self, first: Dataset, axes: JoinedAxes) -> JoinedMetadata | None:
        arrays = {path: first.arrays[path] for path in axes}
        own = {
            path: axes[path]
            for path, info in arrays.items()
            if any(map(is_compared, info.attrs)) and Wcs.find(info)
        }
        return JoinedHeaders(first, own) if own else None

    def left_out(self, dataset: Dataset, axis_maps: AxisMaps, warn: Warn) -> set[str]:
        """The lookup tables of a distortion, once no image is left that they hold for."""
        lookups = {path for path in axis_maps if _is_lookup(dataset.arrays[path])}
        users = [
            Moves.of(axis_maps[path], dataset.arrays[path].shape)
            for path, wcs in (_headers(dataset) if lookups else {}).items()
            if distortions.has_lookup(wcs)
        ]
        starts = {(each.start(1), each.start(2)) for each in users}
        if not users or (len(starts) == 1 and not all(each.turns(1, 2) for each in users)):
            return set()
        warn(f"left out, as tables of a distortion that cannot follow: {listing(sorted(lookups))}.")
        return lookups

    def follow(self, change: Change, target: Dataset) -> Dataset:
        for path in change.axis_maps:
            change.settle(path, _PROSE)
        headers = {p: wcs for p, wcs in _headers(change.source).items() if p in change.axis_maps}
        moves = {p: Moves.of(change.axis_maps[p], change.source.arrays[p].shape) for p in headers}
        if headers:
            target = _with_beams(change, target, headers, moves)
            target, has_lookups = _with_lookup_images(change, target, headers, moves)
        for path, wcs in headers.items():
            change.settle(path, _dependent(change.source.arrays[path]))
            array, left_out = target.arrays[change.paths[path]], []
            wcs = Wcs(array.attrs, wcs.rank)
            before = dict(wcs.attrs)
            if distortions.has_lookup(wcs) and not has_lookups:
                left_out += distortions.without_sky(wcs, "lookup tables")
            if change.axis_maps[path].changes:
                wcs, more = keywords.follow(wcs, moves[path])
                left_out += more
            target = _placed(change, target, path, wcs, before, left_out)
        if change.keeps_groups and any(change.changed()):
            target = _with_empty_hdus(change, target, moves)
            _warn_of_other_tables(change, target)
        return target


def _dependent(node: ArrayInfo | Group) -> list[str]:
    return [key for key in node.attrs if depends_on_axes(key)]


def _header(info: ArrayInfo) -> Wcs | None:
    return Wcs.find(info) if any(map(depends_on_axes, info.attrs)) else None


def _headers(dataset: Dataset) -> dict[str, Wcs]:
    images = ((path, info) for path, info in dataset.arrays.items() if not _is_lookup(info))
    return {path: wcs for path, info in images if (wcs := _header(info))}


def _is_lookup(info: ArrayInfo) -> bool:
    name = info.attrs.get("EXTNAME")
    return isinstance(name, str) and name in distortions.LOOKUP_IMAGES


def _needed(wcs: Wcs, lookups: frozenset[str]) -> list[str]:
    names = [name for _, _, name in tables.lookups(wcs)] + [BEAMS] * ("CASAMBM" in wcs.attrs)
    return names + sorted(lookups if distortions.has_lookup(wcs) else ())


def _holds_tables(change: Change) -> bool:
    return change.keeps_groups and change.format.holds_tables


def _placed(
    change: Change,
    target: Dataset,
    path: str,
    wcs: Wcs,
    before: dict[str, object],
    left_out: list[str],
) -> Dataset:
    """The target, in which one array has a header that agrees with its placement."""
    array = target.arrays[change.paths[path]]
    wanted = array.placement or Placement(array.ndim)
    wcs = _with_new_axes(wcs, wanted, array)
    new_tables = _with_lists(change, target, wcs, wanted, array, left_out)
    placement.write(wcs, wanted)
    if BEAMS not in target.nodes or not _holds_tables(change):
        wcs.remove(["CASAMBM"])  # it says that the file has the table
    if left_out:
        prefix = f"{path}: " if path and len(change.axis_maps) > 1 else ""
        change.warn(f"{prefix}these cannot follow, and are left out: {listing(left_out, 16)}.")
    is_same = wcs.attrs.keys() == before.keys() and all(
        v is before[k] for k, v in wcs.attrs.items()
    )
    array = array if is_same else replace(array, attrs=wcs.attrs)
    return target.updated({change.paths[path]: array, **new_tables})


def _with_new_axes(wcs: Wcs, wanted: Placement, array: ArrayInfo) -> Wcs:
    """Planes that are stacked by their frequencies make an axis of that coordinate."""
    numbered = wcs.primary.numbered_axes()
    beyond = {wcs.primary.name(i): i for i in numbered if i > wcs.rank}
    numbers = {j: j for j in numbered if j <= wcs.rank}
    for j in set(range(1, wcs.rank + 1)) - numbers.keys():
        axis = wcs.rank - j
        names = [row.name for row in wanted.along(axis)]
        names += [each.name for each in wanted.lists if each.axis == axis]
        found = [beyond.pop(name) for name in names[:1] if name and name in beyond]
        numbers[found[0] if found else j] = j
    is_same = all(old == new for old, new in numbers.items())
    return wcs if is_same else keywords.renumbered(wcs, array.shape, numbers)


def _with_lists(
    change: Change,
    target: Dataset,
    wcs: Wcs,
    wanted: Placement,
    array: ArrayInfo,
    left_out: list[str],
) -> dict[str, Node]:
    """Mend the axes that have a coordinate for each position. Returns the tables that they need."""
    listed = {wcs.rank - each.axis: each for each in wanted.lists if each.axis is not None}
    found = placement.read(wcs, array.shape, target.nodes) or Placement(wcs.rank)
    said = {wcs.rank - each.axis: each.values for each in found.lists if each.axis is not None}
    new: dict[str, Node] = {}
    for description, j, name in list(tables.lookups(wcs)):
        old = StoredHdu.find(target.nodes[name]) if name in target.nodes else None
        if not _holds_tables(change) or old is None:
            removed = description.remove_axes([j])
            left_out += [] if j in listed and not description.letter else removed
        elif j in listed and not description.letter and not _is_same(said.get(j), listed[j].values):
            uses = [use[2] for each in _headers(target).values() for use in tables.lookups(each)]
            name = name if uses.count(name) == 1 else _unused(f"WCS-TAB{j}", {*target.nodes, *new})
            new[name] = tables.new_lookup(wcs, j, listed[j].values, name, old)
    for j in listed.keys() & wcs.primary.numbered_axes():
        if not wcs.primary.axis_type(j).endswith("-TAB") and not wanted.along(wcs.rank - j):
            wcs.primary.remove_axes([j])  # the list takes the place of a step that is uneven
    return new


def _is_same(first: Sequence[Any] | None, second: Sequence[Any]) -> bool:
    return first is not None and np.allclose(first, second, rtol=1e-12, atol=0)


def _unused(name: str, taken: Container[str]) -> str:
    return _unused(f"{name}X", taken) if name in taken else name


def _without(dataset: Dataset, paths: Container[str]) -> Dataset:
    return replace(dataset, nodes={p: n for p, n in dataset.nodes.items() if p not in paths})


def _with_beams(
    change: Change, target: Dataset, headers: dict[str, Wcs], moves: dict[str, Moves]
) -> Dataset:
    """The table belongs to the image that has CASAMBM, or else to the first."""
    if not isinstance(target.nodes.get(BEAMS), Extra) or not _holds_tables(change):
        return target
    path = next((p for p, wcs in headers.items() if "CASAMBM" in wcs.attrs), next(iter(headers)))
    wcs, own = headers[path], moves[path]
    axes = {*own.taken, *own.regrouped} - set(wcs.primary.sky_axes())
    if not axes:
        return target
    beams, columns = Beams.of(target.nodes[BEAMS]), tables.beam_columns(wcs)
    is_binned = any(isinstance(own.taken.get(j), Binned) for j in axes)
    is_split = (axes & own.regrouped) - own.numbers.keys()
    if beams is None or is_binned or is_split or axes - columns.keys():
        change.warn(f"the table {BEAMS} cannot follow the channels, and is left out.")
        return _without(target, {BEAMS})
    for j in axes:
        beams.take(columns[j], unbinned(own.taken[j]))
    return target.updated({BEAMS: beams.node()})


def _with_lookup_images(
    change: Change, target: Dataset, headers: dict[str, Wcs], moves: dict[str, Moves]
) -> tuple[Dataset, bool]:
    """The target, and whether it has tables of distortion that hold for its images."""
    lookups = [path for path in change.axis_maps if _is_lookup(change.source.arrays[path])]
    users = [moves[path] for path, wcs in headers.items() if distortions.has_lookup(wcs)]
    starts = {(each.start(1), each.start(2)) for each in users}
    for path in lookups:
        change.settle(path, _dependent(change.source.arrays[path]))
    if not lookups or len(starts) != 1 or any(change.axis_maps[path].changes for path in lookups):
        return target, False
    (start,), changed = starts, dict[str, Node]()
    for path in lookups:
        array = target.arrays[change.paths[path]]
        wcs = Wcs(array.attrs, array.ndim)
        for j in (1, 2):
            if start[j - 1]:
                wcs.attrs[f"CRVAL{j}"] = wcs.primary.number("CRVAL", j, default=0) - start[j - 1]
        changed[change.paths[path]] = replace(array, attrs=wcs.attrs)
    return target.updated(changed), True


def _with_empty_hdus(change: Change, target: Dataset, images: dict[str, Moves]) -> Dataset:
    """An HDU with no data describes the images beside it, as Hubble's constant ERR and DQ do."""
    arrays, changed = change.source.arrays, dict[str, Node]()
    images = images or {p: Moves.of(each, arrays[p].shape) for p, each in change.axis_maps.items()}
    first, moves = next(iter(images.items()))
    for path, node in target.nodes.items():
        if not isinstance(node, Group) or not (keys := _dependent(node)):
            continue
        change.settle(path, [*keys, *_PROSE])
        wcs = Wcs.find(replace(arrays[first], attrs=node.attrs))
        if wcs and "/" not in path and all(each == moves for each in images.values()):
            wcs, left_out = keywords.follow(wcs, moves)
        else:
            wcs = Wcs(node.attrs, 0)
            left_out = wcs.remove([key for key in wcs.attrs if depends_on_axes(key)])
        changed[path] = replace(node, attrs=wcs.attrs)
        if left_out:
            change.warn(
                f"in the group /{path}, these cannot follow, and are left out: "
                f"{listing(left_out, 16)}."
            )
    return target.updated(changed)


def _warn_of_other_tables(change: Change, target: Dataset) -> None:
    """Nothing says what a column means, so a table of sources may well list pixels."""
    used = {name for wcs in _headers(target).values() for _, _, name in tables.lookups(wcs)}
    others = [
        path
        for path, node in target.nodes.items()
        if isinstance(node, Extra) and node.kind == tables.KIND and path not in {BEAMS, *used}
    ]
    if others and _holds_tables(change):
        change.warn(
            f"the tables {listing(others)} are copied as they are, and may refer to pixels."
        )
