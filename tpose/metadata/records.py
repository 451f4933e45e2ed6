"""The records of an image's channels and planes (see `imaging.py`), which follow their axes.

A movie of 30 labelled frames, split as `(t z=5 c=2) y x -> t c z y x`, has its labels in a table
along t, c and z afterwards.
"""

from __future__ import annotations

import numpy as np

from tpose.axes.axis_map import AxisMap
from tpose.core.box import Shape
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo, Dataset, Node
from tpose.core.positions import Binned, as_array, stride_of
from tpose.metadata.imaging import CHANNELS, PLANES, RecordTable, with_channel_names
from tpose.metadata.protocol import Change, Convention, JoinedAxes, JoinedMetadata

_KEYS = (CHANNELS, PLANES)
_STAGE = {"PositionX": "X", "PositionY": "Y", "PositionZ": "Z", "DeltaT": "T"}
_MOST_RECORDS = 1 << 22  # a merge repeats a record for each position of the other axis


class Records(Convention):
    def read(self, dataset: Dataset) -> Dataset:
        changed: dict[str, Node] = {}
        for path, info in dataset.arrays.items():
            table = RecordTable.find(info, CHANNELS) if CHANNELS in info.attrs else None
            if table and len(table.axes) == 1:
                names = [record.get("Name") for record in table.records]
                changed[path] = with_channel_names(info, table.axes[0], names)
        return dataset.updated(changed)

    def join(self, first: Dataset, axes: JoinedAxes) -> _Joined | None:
        has_any = any(key in first.arrays[path].attrs for path in axes for key in _KEYS)
        return _Joined(axes) if has_any else None

    def follow(self, change: Change, target: Dataset) -> Dataset:
        changed: dict[str, Node] = {}
        for path, axis_map in change.axis_maps.items():
            info, name = change.source.arrays[path], change.paths[path]
            keys = [key for key in _KEYS if key in info.attrs]
            if not keys:
                continue
            change.settle(path, keys)
            attrs = dict(target.arrays[name].attrs)
            for key in keys:
                table = RecordTable.find(info, key)
                if table := table and _followed(
                    _without_stale(table, info, axis_map, change), info, axis_map
                ):
                    attrs[key] = table.attribute
                elif axis_map.changes:
                    del attrs[key]
                    whose = "channels" if key == CHANNELS else "planes"
                    change.warn(
                        f"the names and other records of the {whose} cannot follow the axes, and "
                        f"are left out ({key})."
                    )
            changed[name] = replace(target.arrays[name], attrs=attrs)
        return target.updated(changed) if changed else target


def _without_stale(
    table: RecordTable, info: ArrayInfo, axis_map: AxisMap, change: Change
) -> RecordTable:
    """A plane's position is that of its first pixel, which a crop or a flip replaces.

    Sums outgrow the range in which a channel is displayed.
    """
    strides = enumerate(map(stride_of, axis_map.positions(info.shape)))
    moved = {info.names[n] for n, at in strides if (not at or at.start) and n not in table.axes}
    present = {key for record in table.records.flat for key in record}
    stale = [key for key, name in _STAGE.items() if name in moved and key in present]
    if stale:
        change.warn(f"the planes' {', '.join(stale)} cannot follow the cut, and is left out.")
    if "Range" in present and axis_map.reduction and axis_map.reduction.method == "sum":
        change.warn("the display range of the channels does not hold for sums, and is left out.")
        stale.append("Range")
    if not stale:
        return table
    kept = [
        {key: value for key, value in record.items() if key.removesuffix("Unit") not in stale}
        for record in table.records.flat
    ]
    return RecordTable.of(table.axes, kept, info.shape) or table


def _followed(table: RecordTable, info: ArrayInfo, axis_map: AxisMap) -> RecordTable | None:
    """The map is applied to the records as to an array that has length 1 along the other axes."""
    records = table.records
    strides, split = list(axis_map.strides(info.shape)), axis_map.split(info.shape)
    for place, axis in enumerate(table.axes):
        if axis in axis_map.uneven_axes:
            if isinstance(taken := axis_map.positions(info.shape)[axis], Binned):
                return None
            records = records.take(as_array(taken), place)
        first, steps = strides[axis]
        offsets = np.tensordot(np.array(steps, np.intp), np.indices(split[axis], np.intp), 1)
        records = records.take(first + offsets.ravel(), place)
    lengths = axis_map.parts_shape(info.shape)
    own = [part for part, axis in enumerate(axis_map.part_sources) if axis in table.axes]
    axes = [axis for axis, parts in enumerate(axis_map.target_parts) if set(parts) & set(own)]
    covered = {part for axis in axes for part in axis_map.target_parts[axis]}

    def only(parts: list[int] | set[int]) -> Shape:
        return tuple(length if part in parts else 1 for part, length in enumerate(lengths))

    if np.prod(only(covered), dtype=float) > max(records.size, _MOST_RECORDS):
        return None
    spread = np.broadcast_to(records.reshape(only(own)), only(covered))
    flat = spread.transpose(tuple(axis_map.permutation)).ravel().tolist()
    return RecordTable.of(axes, flat, axis_map.target_shape(info.shape))


class _Joined(JoinedMetadata):
    """Collects the tables of all sources. A source that lacks one has empty records."""

    def __init__(self, axes: JoinedAxes) -> None:
        self._axes = axes
        self._parts: dict[tuple[str, str], list[tuple[RecordTable | None, Shape]]] = {}

    def add(self, dataset: Dataset) -> None:
        for path in self._axes:
            info = dataset.arrays.get(path) or next(iter(dataset.arrays.values()))
            for key in _KEYS:
                self._parts.setdefault((path, key), []).append(
                    (RecordTable.find(info, key), info.shape)
                )

    def hidden(self, dataset: Dataset) -> Dataset:
        return dataset.updated(
            {
                path: info.without_attrs(_KEYS)
                for path, info in dataset.arrays.items()
                if path in self._axes or len(dataset.arrays) == 1
            }
        )

    def joined(self, first: Dataset) -> Dataset:
        arrays = dict(first.arrays)
        for (path, key), parts in self._parts.items():
            if path in arrays and any(table for table, _ in parts):
                table = _joined(parts, self._axes[path])
                arrays[path] = arrays[path].with_attrs({key: table})
        return first.updated(arrays)


def _joined(parts: list[tuple[RecordTable | None, Shape]], axis: int | None) -> dict[str, object]:
    """The attribute of the whole. It gains the joined axis only if the records differ along it."""
    if axis is None:
        parts = [
            (replace(t, axes=tuple(n + 1 for n in t.axes)) if t else None, (1, *s))
            for t, s in parts
        ]
    axis = axis or 0
    own = sorted({each for table, _ in parts if table for each in table.axes})
    axes = sorted({*own, axis})
    blocks = []
    for table, shape in parts:
        records = (table or RecordTable((), np.array({}))).spread(axes, shape) or []
        blocks.append(np.fromiter(records, object).reshape([shape[each] for each in axes]))
    whole = RecordTable(tuple(axes), np.concatenate(blocks, axes.index(axis)))
    shape = parts[0][1]
    if axis not in own and (same := whole.spread(own, shape)) is not None:
        return {"axes": own, "records": same}
    return whole.attribute
