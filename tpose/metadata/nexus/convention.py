"""NeXus: an NXdata group's `axes`, `*_indices` and companions follow its signal.

An NXdata group, here a *plot*, has one *signal* array and *fields* that give its axes values. If
`counts (angle, tof)` has `axes = ["angle", "tof"]` and `tof_indices = 1`, swapping the two gives
`axes = ["tof", "angle"]` and `tof_indices = 0`. Its errors and masks are swapped too.

A cut of the signal cuts its axis fields too. A field of bin edges keeps the edges of the bins that
are taken: `--slice 2:5` takes the edges 2 to 5. With a step, the bins no longer touch, and a field
of edges is left out.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from tpose.axes.axis_map import AxisMap
from tpose.core.box import Array
from tpose.core.errors import UsageError, Warn, listing
from tpose.core.frozen import replace
from tpose.core.model import Dataset, Extra, Node, join, leaf, parent, with_changes
from tpose.core.options import EXCLUDE
from tpose.core.positions import Binned, Positions, has_gaps, place_of, positions_of, unbinned
from tpose.core.relations import Family, Link, Relations, Taken
from tpose.core.renaming import Renaming
from tpose.metadata.entries import entries
from tpose.metadata.nexus.plots import (
    AUXILIARY,
    CORRECTIONS,
    INDICES,
    NO_AXIS,
    Plot,
    axis_numbers,
    plot_groups,
    plots,
    words,
)
from tpose.metadata.protocol import AxisMaps, Change, Convention

_PATHS = frozenset(("default", "target", "depends_on"))  # attributes that lead to another node


class NeXus(Convention):
    def read(self, dataset: Dataset) -> Dataset:
        if not (groups := plot_groups(dataset)):
            return dataset
        found = list(plots(dataset))
        edges = [link for plot in found for link in _edge_links(plot)]
        return dataset.related(
            Relations(
                links=(*(link for plot in found for link in _links(plot)), *edges),
                families=tuple(
                    Family(f"the {title} of {plot.name} and its companions", tuple(paths))
                    for plot in found
                    for title, paths in plot.families()
                ),
                needs=tuple(pair for plot in found for pair in _needs(plot)),
                references=(
                    *((group, _rewritten) for group in groups),
                    *((path, _rewritten_paths) for path in _with_paths(dataset)),
                ),
                cut_followers=frozenset(link.companion for link in edges),
                listing_axes=frozenset(groups),
            )
        )

    def left_out(self, dataset: Dataset, axis_maps: AxisMaps, warn: Warn) -> set[str]:
        """The axis fields that no longer fit any signal that they belong to."""
        useful, useless = set[str](), set[str]()
        for plot in plots(dataset):
            for field in plot.spans():
                (useless if _is_detached(plot, field, axis_maps) else useful).update(
                    plot.shaped_like(field)
                )
        if gone := useless - useful:
            warn(
                "left out, as fields of a split or merged axis, or edges of bins that no longer "
                f"touch: {listing(sorted(gone))}."
            )
        return gone

    def follow(self, change: Change, target: Dataset) -> Dataset:
        """The NXdata groups, with attributes that suit the new orders."""
        if not change.keeps_groups:
            return target
        source, axis_maps, warn = change.source, change.axis_maps, change.warn
        changed: dict[str, Node] = {}
        stale: list[str] = []
        for plot in plots(source):
            axis_map = axis_maps[plot.path(plot.signal)]
            attrs = dict(plot.group.attrs)
            if axis_map.changes:
                _check_links(plot, axis_map)
                lists = _new_lists(plot, axis_maps)
                stale += [f"{key} of {plot.name}" for key in lists if lists[key] is None]
                attrs = with_changes(attrs, lists)
            for path, number in _new_numbers(plot, axis_map).items():
                change.settle(path, ["axis"])
                info = target.arrays[change.paths[path]]
                changed[change.paths[path]] = info.with_attrs({"axis": number})
                stale += [f"axis of {path}"] * (number is None and info.ndim > 0)
            attrs = with_changes(attrs, _new_indices(plot, axis_maps, warn))
            if axis_map.reshapes and not axis_map.sources:
                attrs.pop("axes", None)
            change.settle(plot.name, (key for key in attrs if _is_standard(key, plot)))
            for field in (*plot.axes, *plot.indices):
                change.settle(join(plot.name, field), [None])
            changed[plot.name] = replace(plot.group, attrs=attrs)
        for name in plot_groups(source).keys() - changed.keys():
            if any(
                axis_map.changes and parent(field) == name for field, axis_map in axis_maps.items()
            ):
                attrs = dict(source.attrs_of(name))
                change.settle(name, attrs)
                signal = join(name, *words(attrs.get("signal"))[:1])
                if isinstance(source.nodes.get(signal), Extra):
                    raise _unreached(signal, name, "its fields")
        if stale:
            warn(f"left out, since they do not say which axes they mean: {listing(stale)}.")
        return target.updated(changed)


def _needs(plot: Plot) -> Iterator[tuple[str, str]]:
    """The signal needs its axis fields, and the corrections of all."""
    fields = [plot.signal, *plot.axes, *plot.indices]
    corrections = [field + suffix for field in fields for suffix in CORRECTIONS]
    paths = map(plot.path, [*fields, *corrections, "scaling_factor", "offset"])
    return ((plot.path(plot.signal), path) for path in paths if path in plot.dataset.arrays)


def _links(plot: Plot) -> Iterator[Link]:
    signal, shape = plot.path(plot.signal), plot.info.shape
    for field, axes in plot.spans().items():
        paths = plot.shaped_like(field)
        if plot.dataset.arrays[paths[0]].shape == tuple(shape[axis] for axis in axes):
            for path, (own, axis) in itertools.product(paths, enumerate(axes)):
                yield Link(signal, axis, path, own, path == paths[0] and len(axes) == 1)
    for path in next(plot.families())[1]:
        if path != signal:
            yield from (Link(signal, n, path, n) for n in range(len(shape)))


def _edge_links(plot: Plot) -> Iterator[Link]:
    """The axes of each array of bin edges, which is one longer than the signal along some."""
    for field, axes in plot.spans().items():
        paths = plot.shaped_like(field) if plot.has_edges(field, axes) else []
        for path, (own, axis) in itertools.product(paths, enumerate(axes)):
            is_longer = plot.dataset.arrays[path].shape[own] > plot.info.shape[axis]
            along = _edges if is_longer else _same
            yield Link(plot.path(plot.signal), axis, path, own, along=along)


def _same(taken: Taken) -> Taken:
    return taken


def _edges(bins: Taken) -> Taken | None:
    """The edges from the first bin to the last, in the direction of the bins."""
    if isinstance(bins, int):
        return range(bins, bins + 2)
    if isinstance(bins, Binned) and bins and not has_gaps(bins.taken):
        edges = _edges(bins.taken)
        assert isinstance(edges, range)
        return positions_of(np.array([*edges[: -1 : bins.size], edges[-1]]))
    if not isinstance(bins, range):
        return None
    low, high = sorted((bins[0], bins[-1])) if bins else (0, -1)
    return range(low, high + 2)[:: -1 if bins.step < 0 else 1]


def _rewritten(renaming: Renaming, group: str) -> dict[str, Any]:
    """The attributes of an NXdata group that change, since they name its fields."""
    attrs, changes = renaming.dataset.attrs_of(group), dict[str, Any]()

    def now(field: str) -> str | None:
        is_known = join(group, field) in renaming.dataset.nodes
        return renaming.within(group, field) if is_known else field

    for key, value in attrs.items():
        old = [key.removesuffix(INDICES)] if key.endswith(INDICES) else words(value)
        if (new := list(map(now, old))) == old:
            continue
        if key.endswith(INDICES):
            changes |= {key: None} | ({new[0] + INDICES: value} if new[0] else {})
        elif key == "signal":
            changes[key] = new[0]
        elif key == "axes":
            changes[key] = [field or NO_AXIS for field in new]
        elif key == AUXILIARY:
            changes[key] = list(filter(None, new)) or None
    return changes


def _with_paths(dataset: Dataset) -> Iterator[str]:
    nodes = dataset.nodes.items()
    return (path for path, node in nodes if not _PATHS.isdisjoint(getattr(node, "attrs", ())))


def _rewritten_paths(renaming: Renaming, holder: str) -> dict[str, Any]:
    """The attributes that change, since they give a path from the root or within a group."""
    attrs, dataset, changes = renaming.dataset.attrs_of(holder), renaming.dataset, dict[str, Any]()
    group = parent(holder) if holder in dataset.arrays else holder
    for key in _PATHS.intersection(attrs):
        old = str(attrs[key])
        path = old[1:] if old.startswith("/") else join(group, old)
        if path in dataset.nodes:
            new = renaming.paths.get(path)
            near = None if old.startswith("/") else renaming.within(group, old)
            changes[key] = None if new is None else near or f"/{new}"
    return {key: new for key, new in changes.items() if new != attrs[key]}


def _is_standard(key: str, plot: Plot) -> bool:
    """Whether an attribute of the group is NeXus's own, and so is updated or warned of here."""
    own = ("axes", "default_slice", AUXILIARY, f"{plot.signal}_axes")
    return key in own or key.endswith(INDICES)


def _is_detached(plot: Plot, field: str, axis_maps: AxisMaps) -> bool:
    """Whether an axis field, after the job, no longer lies along axes of its signal."""
    axis_map, axes = axis_maps[plot.path(plot.signal)], plot.spans().get(field, [])
    if set(axes) & set(axis_map.regrouped_axes):
        own = axis_maps[plot.path(field)]
        return axes != list(range(plot.info.ndim)) or replace(own, names=axis_map.names) != axis_map
    taken = axis_map.positions(plot.info.shape)
    return any(has_gaps(unbinned(taken[axis])) for axis in axes) and plot.has_edges(field, axes)


def _is_gone(plot: Plot, field: str, axis_maps: AxisMaps) -> bool:
    """Whether a cut or a reshape has taken a field away from its signal."""
    axis_map = axis_maps[plot.path(plot.signal)]
    if not (axis_map.selects or axis_map.reshapes):
        return False
    return plot.path(field) not in plot.dataset.nodes or _is_detached(plot, field, axis_maps)


def _check_links(plot: Plot, axis_map: AxisMap) -> None:
    """Refuse to change a signal if a field that would have to follow lies in an unread file."""
    taken, shape = axis_map.positions(plot.info.shape), plot.info.shape
    cut = {axis for axis in range(len(shape)) if taken[axis] != range(shape[axis])}
    fields = [field for axis, field in enumerate(plot.axes) if axis in cut]
    for field, value in plot.indices.items():
        spanned = axis_numbers(value, len(shape))
        fields += [field] * bool(cut if spanned is None else cut.intersection(spanned.flat))
    for path in map(plot.path, [*plot.signal_fields, *fields]):
        if isinstance(plot.dataset.nodes.get(path), Extra):
            raise _unreached(path, path, "its signal")


def _unreached(link: str, excluded: str, leader: str) -> UsageError:
    return UsageError(
        f"{link} is a link to data that is not read, so it cannot change along with {leader}.",
        f"Put the file that it leads to beside the source, or add {EXCLUDE(excluded)}.",
    )


def _new_numbers(plot: Plot, axis_map: AxisMap) -> dict[str, Any]:
    """By path, the new `axis` of the fields that are marked in the old way; None if it goes."""
    numbers, arrays, spans = dict[str, Any](), plot.dataset.arrays, plot.spans()
    fields = (leaf(path) for path in plot.dataset.nodes if path and parent(path) == plot.name)
    for field in fields if axis_map.moves else ():
        if (path := plot.path(field)) not in arrays or "axis" not in arrays[path].attrs:
            continue
        old, axes, number = arrays[path].attrs["axis"], spans.get(field, []), None
        if len(axes) == 1 and axes[0] in axis_map.sources:
            place = axis_map.sources.index(axes[0])
            # 1 means the fastest axis, but some writers mean the first, and keep their way.
            either = {axes[0] + 1: place + 1, plot.info.ndim - axes[0]: len(axis_map.names) - place}
            number = next(
                (n for mark, n in either.items() if [*np.ravel(old)] in ([mark], [str(mark)])), None
            )
        if number and isinstance(old, np.ndarray):
            numbers[path] = np.full_like(old, number)
        else:
            numbers[path] = number and (
                [str(number)] if isinstance(old, list) else type(old)(number)
            )
    return numbers


def _new_lists(plot: Plot, axis_maps: AxisMaps) -> dict[str, Any]:
    """The attributes that have one entry for each axis of the signal."""
    lists, axis_map, rank = dict[str, Any](), axis_maps[plot.path(plot.signal)], plot.info.ndim
    axes = [NO_AXIS if _is_gone(plot, field, axis_maps) else field for field in plot.axes]
    if 0 < len(axes) <= rank and (axis_map.moves or axes != plot.axes):
        lists["axes"] = list(axis_map.follow(axes + [NO_AXIS] * (rank - len(axes)), NO_AXIS))
    elif axes and axis_map.moves:
        lists["axes"] = None
    if (key := f"{plot.signal}_axes") in plot.group.attrs and axis_map.moves:  # as canSAS has it
        found = entries(plot.group.attrs[key])
        is_usable = found and len(found.items) == rank and axis_map.sources
        lists[key] = (
            found.spell(list(axis_map.follow(found.items, NO_AXIS)))
            if found and is_usable
            else None
        )
    chosen = plot.group.attrs.get("default_slice", ())
    if rank and np.shape(chosen) == (rank,):
        pairs = zip(np.asarray(chosen).tolist(), axis_map.positions(plot.info.shape), strict=True)
        places = [_new_position(*pair) if axis_map.selects else pair[0] for pair in pairs]
        start = "0" if isinstance(places[0], str) else 0
        lists["default_slice"] = list(axis_map.follow(places, start))
    return lists


def _new_position(entry: Any, taken: Positions) -> Any:
    """Where an entry of `default_slice` points after a cut: at the start, if its place is gone."""
    if not re.fullmatch("[0-9]{1,18}", str(entry)):
        return entry
    return type(entry)(place_of(int(entry), taken) or 0)


def _new_indices(plot: Plot, axis_maps: AxisMaps, warn: Warn) -> dict[str, Any]:
    """The `*_indices` attributes that change; None for those that go."""
    axis_map, rank, axes = axis_maps[plot.path(plot.signal)], plot.info.ndim, plot.axes
    # Without `*_indices`, a field spans its places in `axes`. That cannot say in which order the
    # field has those axes, so a field with several places may need the attribute now.
    implied = {
        field: [axis for axis, each in enumerate(axes) if each == field]
        for field in axes
        if field != NO_AXIS and axes.count(field) > 1
    }
    changed: dict[str, Any] = {}
    for field, value in (implied | plot.indices).items():
        spanned = axis_numbers(value, rank)
        if spanned is None:
            warn(
                f"{field}{INDICES} of {plot.name} does not list axes of the signal, "
                "and is left as it is."
            )
            continue
        places = (
            []
            if _is_gone(plot, field, axis_maps)
            else _places(spanned, axis_map, axis_maps.get(plot.path(field)))
        )
        if not places and spanned.size:
            changed[field + INDICES] = None
        elif places != spanned.ravel().tolist():
            scalar = not spanned.ndim and len(places) == 1
            changed[field + INDICES] = np.array(places[0] if scalar else places, spanned.dtype)
    return changed


def _places(spanned: Array, axis_map: AxisMap, own: AxisMap | None) -> list[int]:
    """The target's axes along which a field lies. The field may have an order of its `own`."""
    axes: list[int | None] = spanned.ravel().tolist()
    if set(axes) & set(axis_map.regrouped_axes):  # the field is regrouped as the signal is
        return list(range(len(axis_map.sources)))
    if own and own.source_rank == len(axes):
        axes = list(own.follow(axes, None))
    elif own and not own.sources:
        return []
    return [
        axis_map.sources.index(a) if a in axis_map.sources else 0
        for a in axes
        if a in (None, *axis_map.sources)
    ]
