"""The fields of an ENVI header, on an array whose axes are named band, line and sample.

Wavelengths and other lists follow the bands. A crop or a step moves the reference pixel of
`map info`. A flip or an exchange of lines and samples voids it, since ENVI has no mirrored maps.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tpose.axes.axis_map import AxisMap
from tpose.core.errors import listing
from tpose.core.model import ArrayInfo, Dataset
from tpose.metadata.envi.fields import (
    BAND,
    LINE,
    SAMPLE,
    MapInfo,
    items_of,
    lists_along,
    spectral_axis,
)
from tpose.metadata.headers.convention import warning_about
from tpose.metadata.protocol import Change, Convention, JoinedAxes, JoinedMetadata

_STARTS = {"x start": SAMPLE, "y start": LINE}  # the first pixel's place in a larger scene
_OF_THE_WHOLE_GRID = ("geo points", "rpc info")
_NOT_OF_AXES = (
    "class lookup", "class names", "coordinate system string", "default stretch", "description",
    "projection info", "wavelength units", "z plot average", "z plot range", "z plot titles",
)  # fmt: skip


class Envi(Convention):
    def join(self, first: Dataset, axes: JoinedAxes) -> JoinedMetadata | None:
        lists = {
            path: lists_along(info, BAND)
            for path, info in first.arrays.items()
            if BAND in info.names and axes.get(path) == info.names.index(BAND)
        }
        return _JoinedLists(lists) if any(lists.values()) else None

    def follow(self, change: Change, target: Dataset) -> Dataset:
        for path, info, axis_map in change.changed():
            if not {LINE, SAMPLE} <= set(info.names):
                continue
            fields = {**_of_bands(info, axis_map), **_of_the_grid(info, axis_map)}
            change.settle(path, [*fields, *_NOT_OF_AXES])
            if void := [key for key, value in fields.items() if value is None]:
                warning_about(path, change)(
                    f"these fields cannot follow the axes, and are left out: {listing(void, 20)}."
                )
            result = target.arrays[change.paths[path]]
            attrs = {k: v for k, v in {**result.attrs, **fields}.items() if k not in void}
            target = target.updated({change.paths[path]: replace(result, attrs=attrs)})
        resized = {path: _resized(info) for path, info in target.arrays.items() if info.geometry}
        return target.updated(resized)


def _resized(info: ArrayInfo) -> ArrayInfo:
    """The array whose `map info` has the sizes that `--spacing` gave its geometry."""
    if (found := MapInfo.find(info)) is None:
        return info
    samplings = dict(zip(info.names, info.geometry or (), strict=True))
    resized = found.resized(samplings.get(SAMPLE), samplings.get(LINE))
    if resized == found:
        return info
    return replace(info, attrs={**info.attrs, "map info": resized.items()})


def _taken(info: ArrayInfo, axis_map: AxisMap, name: str) -> range | None:
    """The positions that remain of an axis, or None if it is split or merged."""
    if name not in info.names:
        return None
    positions = axis_map.positions(info.shape)[axis := info.names.index(name)]
    return positions if axis in axis_map.sources or len(positions) == 1 else None


def _of_bands(info: ArrayInfo, axis_map: AxisMap) -> dict[str, Any]:
    """The new value of each list, or None for one that is void."""
    fields: dict[str, Any] = {}
    for name in (spectral_axis(info), LINE):
        taken = _taken(info, axis_map, name)
        for key in lists_along(info, name):
            items = items_of(info.attrs[key])
            fields[key] = None if taken is None else [items[at] for at in taken]
    if "default bands" in info.attrs and BAND in info.names:  # counted from 1
        numbers = [at + 1 for at in _taken(info, axis_map, BAND) or ()]
        shown = items_of(info.attrs["default bands"])
        kept = all(number in numbers for number in shown)
        fields["default bands"] = [numbers.index(n) + 1 for n in shown] if kept else None
    return fields


def _of_the_grid(info: ArrayInfo, axis_map: AxisMap) -> dict[str, Any]:
    """The same for the fields that place the pixels."""
    axes = [info.names.index(name) for name in (LINE, SAMPLE)]
    kept = [axis for axis in axis_map.sources if axis in axes]
    is_exchanged = len(kept) == 2 and kept != sorted(axes)
    taken = {name: _taken(info, axis_map, name) for name in (SAMPLE, LINE)}
    upright = {name: r for name, r in taken.items() if r and r.step > 0 and not is_exchanged}
    is_same = [upright.get(info.names[axis] or "") == range(info.shape[axis]) for axis in axes]
    fields: dict[str, Any] = {
        key: info.attrs[key] if all(is_same) else None
        for key in (*_OF_THE_WHOLE_GRID, "map info", *_STARTS)
        if key in info.attrs
    }
    if all(is_same) or len(upright) < 2:
        return fields
    if found := MapInfo.find(info):
        fields["map info"] = found.taken(upright[SAMPLE], upright[LINE]).items()
    for key, name in _STARTS.items():
        start = (items_of(info.attrs.get(key)) or [None])[0]
        if isinstance(start, int | float) and upright[name].step == 1:
            fields[key] = start + upright[name].start
    return fields


class _JoinedLists(JoinedMetadata):
    """Cubes that are joined along their bands have their lists joined too."""

    def __init__(self, keys: dict[str, list[str]]) -> None:
        self._keys = keys
        self._lists: dict[tuple[str, str], list[Any]] = {
            (path, key): [] for path, own in keys.items() for key in own
        }

    def add(self, dataset: Dataset) -> None:
        for path, key in list(self._lists):
            info = dataset.arrays.get(path)
            if info and key in lists_along(info, BAND):
                self._lists[path, key] += items_of(info.attrs[key])
            else:  # a list with a gap would put the wrong wavelength on a band
                del self._lists[path, key]

    def hidden(self, dataset: Dataset) -> Dataset:
        return self._with(dataset, {})

    def joined(self, first: Dataset) -> Dataset:
        return self._with(first, self._lists)

    def _with(self, dataset: Dataset, lists: dict[tuple[str, str], list[Any]]) -> Dataset:
        for path, keys in self._keys.items():
            if info := dataset.arrays.get(path):
                attrs = {key: value for key, value in info.attrs.items() if key not in keys}
                attrs |= {key: items for (owner, key), items in lists.items() if owner == path}
                dataset = dataset.updated({path: replace(info, attrs=attrs)})
        return dataset
