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
from collections.abc import Container, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from tpose.axes.axis_map import AxisMap
from tpose.core.box import Array
from tpose.core.errors import UsageError, Warn, listing
from tpose.core.model import Dataset, Extra, Node, join, parent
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
from tpose.metadata.protocol import AxisLink, AxisMaps, Change, Convention


class NeXus(Convention):
    def needed(self, dataset: Dataset, paths: set[str]) -> set[str]:
        """The axis fields and the corrections of the plots whose signal is among `paths`."""
        found: set[str] = set()
        for plot in plots(dataset):
            if plot.path(plot.signal) in paths:
                fields = [plot.signal, *plot.axes, *plot.indices]
                corrections = [field + suffix for field in fields for suffix in CORRECTIONS]
                found.update(map(plot.path, [*fields, *corrections, "scaling_factor", "offset"]))
        return found & dataset.arrays.keys()

    def axis_links(self, dataset: Dataset) -> Iterator[AxisLink]:
        for plot in plots(dataset):
            signal, shape = plot.path(plot.signal), plot.info.shape
            for field, axes in plot.spans().items():
                paths = plot.shaped_like(field)
                if dataset.arrays[paths[0]].shape == tuple(shape[axis] for axis in axes):
                    for path, (own, axis) in itertools.product(paths, enumerate(axes)):
                        yield AxisLink(signal, axis, path, own, path == paths[0] and len(axes) == 1)
            for path in next(plot.families())[1]:
                if path != signal:
                    yield from (AxisLink(signal, n, path, n, False) for n in range(len(shape)))

    def cut_followers(self, dataset: Dataset) -> set[str]:
        return {path for _, _, path in _edge_fields(dataset)}

    def with_companion_cuts(self, dataset: Dataset, selections: AxisMaps) -> AxisMaps:
        result = dict(selections)
        for plot, axes, path in _edge_fields(dataset):
            if axis_map := selections.get(plot.path(plot.signal)):
                info, bins = dataset.arrays[path], axis_map.positions(plot.info.shape)
                index: list[range | int] = []
                for axis, length in zip(axes, info.shape, strict=True):
                    is_dropped = axis not in axis_map.sources
                    if length > plot.info.shape[axis]:
                        index.append(_edges(bins[axis], is_dropped=is_dropped))
                    else:
                        index.append(bins[axis].start if is_dropped else bins[axis])
                result[path] = AxisMap.selecting(info.shape, info.names, index)
        return result

    def with_companions(
        self, dataset: Dataset, axis_maps: AxisMaps, ruled: Container[str]
    ) -> AxisMaps:
        """Arrays that must have the shape of a signal, or of an axis field, take its order."""
        result = dict(axis_maps)
        for plot in plots(dataset):
            for title, paths in plot.families():
                moved = {
                    path: result[path] for path in paths if path in result and result[path].moves
                }
                if not moved:
                    continue
                if len({replace(axis_map, names=()) for axis_map in moved.values()}) > 1:
                    raise UsageError(
                        f"the {title} of {plot.name} and its companions are given "
                        "different orders.",
                        "Give its order alone; the others follow it.",
                    )
                axis_map = next(iter(moved.values()))
                for path in paths:
                    if path not in moved:
                        own = axis_map.follow(dataset.arrays[path].names, None)
                        result[path] = replace(axis_map, names=own)
        return result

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
        for plot in plots(source):
            axis_map = axis_maps[plot.path(plot.signal)]
            attrs = _with_present_signals(plot)
            if axis_map.changes:
                attrs |= _new_lists(plot, axis_maps)
                _warn_of_what_stays(plot, axis_map, warn)
            for key, value in _new_indices(plot, axis_maps, warn).items():
                attrs[key] = value
                if value is None:
                    del attrs[key]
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
                change.settle(name, getattr(source.nodes[name], "attrs", ()))
                warn(
                    f"the signal of {name} is in another file or left out, so it stays as it is, "
                    "unlike its fields."
                )
        return target.updated(changed)

    def describes_axes(self, group: Dataset) -> bool:
        return "" in plot_groups(group)


def _is_standard(key: str, plot: Plot) -> bool:
    """Whether an attribute of the group is NeXus's own, and so is updated or warned of here."""
    own = ("axes", "default_slice", AUXILIARY, f"{plot.signal}_axes")
    return key in own or key.endswith(INDICES)


def _with_present_signals(plot: Plot) -> dict[str, Any]:
    """The group's attributes, without the auxiliary signals that the dataset lacks."""
    attrs = dict(plot.group.attrs)
    listed = words(attrs.get(AUXILIARY))
    present = [field for field in listed if join(plot.name, field) in plot.dataset.nodes]
    if present != listed:
        attrs[AUXILIARY] = present
        if not present:
            del attrs[AUXILIARY]
    return attrs


def _edge_fields(dataset: Dataset) -> Iterator[tuple[Plot, list[int], str]]:
    """Each array of bin edges, with its plot and the axes of the signal that it lies along."""
    for plot in plots(dataset):
        for field, axes in plot.spans().items():
            if plot.has_edges(field, axes):
                yield from ((plot, axes, path) for path in plot.shaped_like(field))


def _edges(bins: range, *, is_dropped: bool) -> range:
    """The edges from the first bin to the last, in the direction of the bins."""
    low, high = sorted((bins[0], bins[-1])) if bins else (0, -1)
    return range(low, high + 2)[:: -1 if bins.step < 0 and not is_dropped else 1]


def _is_detached(plot: Plot, field: str, axis_maps: AxisMaps) -> bool:
    """Whether an axis field, after the job, no longer lies along axes of its signal."""
    axis_map, axes = axis_maps[plot.path(plot.signal)], plot.spans().get(field, [])
    if set(axes) & set(axis_map.regrouped_axes):
        own = axis_maps[plot.path(field)]
        return axes != list(range(plot.info.ndim)) or replace(own, names=axis_map.names) != axis_map
    taken = axis_map.positions(plot.info.shape)
    has_gaps = any(abs(taken[axis].step) > 1 and len(taken[axis]) > 1 for axis in axes)
    return has_gaps and plot.has_edges(field, axes)


def _is_gone(plot: Plot, field: str, axis_maps: AxisMaps) -> bool:
    """Whether a cut or a reshape has taken a field away from its signal."""
    axis_map = axis_maps[plot.path(plot.signal)]
    if not (axis_map.selects or axis_map.reshapes):
        return False
    return plot.path(field) not in plot.dataset.nodes or _is_detached(plot, field, axis_maps)


def _warn_of_what_stays(plot: Plot, axis_map: AxisMap, warn: Warn) -> None:
    if axis_map.moves and _names_axes_on_fields(plot):
        warn(f"{plot.name} names its axes in NeXus's old way, on its fields; that is not updated.")
    if axis_map.moves and len(plot.axes) > plot.info.ndim:
        warn(f"axes of {plot.name} has more entries than the signal has axes, and is not updated.")
    if f"{plot.signal}_axes" in plot.group.attrs:
        warn(f"{plot.name} names its axes in {plot.signal}_axes, which is not updated.")
    fields = [*plot.axes, *plot.indices] if axis_map.selects else []
    for path in dict.fromkeys(map(plot.path, [*plot.signal_fields, *fields])):
        if isinstance(node := plot.dataset.nodes.get(path), Extra):
            warn(f"the {node.kind} {path} stays as it is, unlike the signal that it belongs to.")


def _new_lists(plot: Plot, axis_maps: AxisMaps) -> dict[str, Any]:
    """The attributes that have one entry for each axis of the signal."""
    lists, axis_map, rank = dict[str, Any](), axis_maps[plot.path(plot.signal)], plot.info.ndim
    axes = [NO_AXIS if _is_gone(plot, field, axis_maps) else field for field in plot.axes]
    if 0 < len(axes) <= rank and (axis_map.moves or axes != plot.axes):
        lists["axes"] = list(axis_map.follow(axes + [NO_AXIS] * (rank - len(axes)), NO_AXIS))
    chosen = plot.group.attrs.get("default_slice", ())
    if rank and np.shape(chosen) == (rank,):
        pairs = zip(np.asarray(chosen).tolist(), axis_map.positions(plot.info.shape), strict=True)
        entries = [_new_position(*pair) if axis_map.selects else pair[0] for pair in pairs]
        start = "0" if isinstance(entries[0], str) else 0
        lists["default_slice"] = list(axis_map.follow(entries, start))
    return lists


def _new_position(entry: Any, taken: range) -> Any:
    """Where an entry of `default_slice` points after a cut: at the start, if its place is gone."""
    if not re.fullmatch("[0-9]{1,18}", str(entry)):
        return entry
    return type(entry)(taken.index(int(entry)) if int(entry) in taken else 0)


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


def _names_axes_on_fields(plot: Plot) -> bool:
    fields = (info for name, info in plot.dataset.arrays.items() if parent(name) == plot.name)
    return any("axis" in field.attrs for field in fields)
