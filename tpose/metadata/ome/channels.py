"""OME-Zarr's list of channels, which is cut, flipped and joined with the channel axis."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from tpose.axes.axis_map import AxisMap
from tpose.core.errors import Warn
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo, Dataset, Extra, Group, Node, join
from tpose.core.positions import Binned, entries_at, place_of
from tpose.metadata.imaging import CHANNELS, RecordTable, channel_axes, channel_records
from tpose.metadata.ome import multiscales
from tpose.metadata.ome.images import xml_files
from tpose.metadata.protocol import JoinedMetadata

OF_ONE_SOURCE = "description of one source"  # the kind of OME-XML in a joined dataset
_IN_OMERO = {"Name", "Color", "Range"}
_DEFAULTS = {"defaultZ": "z", "defaultT": "t"}  # the plane that a viewer shows first
_COLOUR = re.compile("[0-9A-Fa-f]{6}")


def followed(
    metadata: dict[str, Any], info: ArrayInfo, axis_map: AxisMap, warn: Warn
) -> dict[str, Any]:
    """An image's metadata with the channels that `axis_map` takes from its level `info`."""
    omero = metadata.get("omero")
    if not isinstance(omero, dict) or not (axis_map.selects or axis_map.reshapes):
        return metadata
    types = {axis["name"]: axis.get("type") for axis in metadata["multiscales"][0]["axes"]}
    taken = dict(zip(info.names, axis_map.positions(info.shape), strict=True))
    whole = {info.names[axis] for axis in axis_map.sources if axis is not None}
    name = next((name for name in info.names if types.get(name) == "channel"), None)
    if name and isinstance(listed := omero.get("channels"), list):
        is_regrouped = name not in whole and len(taken[name]) > 1
        fits = not is_regrouped and len(listed) == info.shape[info.names.index(name)]
        if (kept := entries_at(listed, taken[name]) if fits else None) is None:
            warn(
                "the names and colours of the channels cannot follow their axis, and are left out."
            )
            return {key: value for key, value in metadata.items() if key != "omero"}
        omero = {**omero, "channels": kept}
    if axis_map.reduction and axis_map.reduction.method == "sum":
        bins = (each for each in axis_map.positions(info.shape) if isinstance(each, Binned))
        count = math.prod(min(each.size, len(each.taken)) for each in bins)
        with contextlib.suppress(LookupError, TypeError, AttributeError):  # it lists no windows
            omero = {**omero, "channels": [_summed(each, count) for each in omero["channels"]]}
    if isinstance(defaults := omero.get("rdefs"), dict):
        for key, name in _DEFAULTS.items():
            if key in defaults and name in taken:
                place = place_of(defaults[key], taken[name]) if name in whole else None
                defaults = {**defaults, key: place or 0}
        omero = {**omero, "rdefs": defaults}
    return {**metadata, "omero": omero}


def _summed(channel: dict[str, Any], count: int) -> dict[str, Any]:
    """OME-Zarr requires a window, so it grows with the `count` of items in a sum."""
    window = channel["window"]
    ends = (key for key in ("min", "max", "start", "end") if type(window.get(key)) in (int, float))
    return channel | {"window": window | {key: window[key] * count for key in ends}}


def as_table(metadata: Mapping[str, Any], info: ArrayInfo) -> RecordTable | None:
    """The channels of an image, for its level `info` on the way to another format."""
    try:
        records = list(map(_record, metadata["omero"]["channels"]))
    except (LookupError, TypeError, AttributeError):  # it lists none
        return None
    return RecordTable.of(channel_axes(info), records, info.shape) if any(records) else None


def _record(channel: Mapping[str, Any]) -> dict[str, Any]:
    window = channel.get("window") or {}
    limits = [window["start"], window["end"]] if {"start", "end"} <= window.keys() else None
    record = {"Name": channel.get("label"), "Color": channel.get("color"), "Range": limits}
    return {key: value for key, value in record.items() if value is not None}


def as_omero(info: ArrayInfo) -> tuple[dict[str, Any], ArrayInfo]:
    """The metadata for an array's channels, and the array without what that holds in full."""
    records = channel_records(info, channel_axes(info))
    if not records:
        return {}, info
    if all(record.keys() <= _IN_OMERO for record in records):
        info = info.without_attrs([CHANNELS])
    return {"omero": {"channels": [_channel(record, info.dtype) for record in records]}}, info


def _channel(record: Mapping[str, Any], dtype: np.dtype[Any]) -> dict[str, Any]:
    """One channel of `omero`, with defaults for the colour and window that OME-Zarr requires."""
    least, most = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (0, 1)
    start, end = float(least), float(most)
    with contextlib.suppress(KeyError, TypeError, ValueError):
        low, high = map(float, record["Range"])
        start, end = (low, high) if math.isfinite(high - low) else (least, most)
    colour = str(record.get("Color"))
    return {
        **({"label": str(record["Name"])} if "Name" in record else {}),
        "color": colour if _COLOUR.fullmatch(colour) else "FFFFFF",
        "window": {"min": min(least, start), "max": max(most, end), "start": start, "end": end},
        "active": True,
    }


class Channels(JoinedMetadata):
    """Collects the channels of joined sources. `axes` has the joined axis of each array."""

    def __init__(self, first: Dataset, axes: Mapping[str, int | None]) -> None:
        self._axes, self._first = axes, _listed(first, axes)
        self._all: dict[str, list[Any]] = {name: [] for name in self._first}

    def add(self, dataset: Dataset) -> None:
        """Take a source's channels. If it lists none, those of the first stand alone."""
        own = _listed(dataset, self._axes)
        self._all = {name: known + own[name] for name, known in self._all.items() if name in own}

    def hidden(self, dataset: Dataset) -> Dataset:
        """A source without its channels, which may differ from one source to the next."""
        return _replaced(dataset, {name: [] for name in _listed(dataset, self._axes)})

    def joined(self, first: Dataset) -> Dataset:
        """The first source with the channels of all."""
        stale: dict[str, Node] = dict.fromkeys(xml_files(first), Extra(OF_ONE_SOURCE))
        return _replaced(first, self._first | self._all).updated(stale)


def _listed(dataset: Dataset, axes: Mapping[str, int | None]) -> dict[str, list[Any]]:
    """By group, the channels of each image whose arrays are joined along them."""
    found = {}
    for name, node in dataset.nodes.items():
        if isinstance(node, Group):
            metadata, _ = multiscales.split(node.attrs)
            with contextlib.suppress(LookupError, TypeError, AttributeError):  # it lists none
                entry = metadata["multiscales"][0]
                axis = axes[join(name, entry["datasets"][0]["path"])]
                if entry["axes"][axis]["type"] == "channel":
                    found[name] = list(metadata["omero"]["channels"])
    return found


def _replaced(dataset: Dataset, channels: Mapping[str, list[Any]]) -> Dataset:
    """The dataset with other channels in groups that `_listed` has found."""
    groups: dict[str, Node] = {}
    for name, node in dataset.nodes.items():
        if name in channels and isinstance(node, Group):
            metadata, _ = multiscales.split(node.attrs)
            metadata["omero"] = {**metadata["omero"], "channels": channels[name]}
            groups[name] = replace(node, attrs=multiscales.with_metadata(node.attrs, metadata))
    return dataset.updated(groups)
