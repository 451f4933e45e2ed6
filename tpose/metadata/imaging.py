"""What imaging formats share beside their geometry: kinds of axes, and records along axes."""

from __future__ import annotations

import enum
import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tpose.core.box import Array, Shape
from tpose.core.frozen import frozen, replace
from tpose.core.model import ArrayInfo, Placeholder
from tpose.core.placement import CHANNEL_NAMES, Geometry, Listed

CHANNELS = "channel_metadata"
"""The attribute with a `Table` of channels.

The keys are those of OME's `Channel`, such as `Name`, with `Color` as "FF00FF". `Range` is the
display range, and `LUT` is 256 red, 256 green and 256 blue bytes in hexadecimal.
"""


PLANES = "plane_metadata"
"""The attribute with a `Table` of planes. The keys are those of OME's `Plane`, and `Label`."""


class ListedName(Placeholder):
    """An axis name that only an attribute lists, as `axes = "z:y:x"` does. It stays in there."""


class Kind(enum.Enum):
    """What an axis of an image runs along."""

    TIME = "time"
    CHANNEL = "channel"
    SPACE = "space"
    OTHER = "other"  # it has a name that says something else, such as freq
    UNKNOWN = "unknown"


_NAMES = {
    Kind.TIME: "t time",
    Kind.CHANNEL: "c s ch channel channels band bands stokes",
    Kind.SPACE: "x y z i j k d h w depth height width row col column line sample slice section "
    "ra dec glon glat elon elat lat lon latitude longitude",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}


def lower_names(info: ArrayInfo) -> list[str]:
    """The name of each axis in lower case, or "" where it has none of its own."""
    return ["" if type(name) is Placeholder else (name or "").lower() for name in info.names]


def axis_kinds(info: ArrayInfo) -> list[Kind]:
    """The kind of each axis, by its name or else by its unit. The unit seconds decides alone."""
    kinds = []
    for name, sampling in zip(info.names, info.samplings, strict=True):
        kind = _KINDS.get(name.lower(), Kind.OTHER) if name else Kind.UNKNOWN
        if type(name) is Placeholder:
            kind = Kind.UNKNOWN
        if sampling and sampling.is_time and kind is not Kind.CHANNEL:
            kind = Kind.TIME
        elif sampling and sampling.is_length and kind is Kind.UNKNOWN:
            kind = Kind.SPACE
        kinds.append(kind)
    return kinds


def channel_axes(info: ArrayInfo) -> list[int]:
    """The first axis of channels, if there is any."""
    return [axis for axis, kind in enumerate(axis_kinds(info)) if kind is Kind.CHANNEL][:1]


def forwards(info: ArrayInfo, whole: ArrayInfo | None = None) -> Geometry:
    """The geometry for a format whose steps are positive.

    A flipped axis of space mirrors the specimen in place, within the `whole` image if the array is
    a smaller level or a label of one. Time cannot be mirrored, so it loses its step.
    """
    whole, found = whole or info, list(info.samplings)
    for axis, (each, kind) in enumerate(zip(found, axis_kinds(info), strict=True)):
        if each and each.step < 0 and (kind is Kind.SPACE or each.is_length):
            name, around, length = info.names[axis], each, info.shape[axis]
            if whole is not info and whole.geometry and name in whole.names:
                own = whole.names.index(name)
                if (outer := whole.geometry[own]) and outer.unit == each.unit:
                    around, length = outer, whole.shape[own]
            ends = 2 * around.origin + (length - 1) * around.step
            found[axis] = replace(each, step=-each.step, origin=ends - each.origin)
        elif each and each.step < 0:
            found[axis] = replace(each, step=-each.step) if info.shape[axis] == 1 else None
    return tuple(found)


def with_channel_names(info: ArrayInfo, axis: int, names: Sequence[Any]) -> ArrayInfo:
    """The array with these names in its placement, unless it has some there already."""
    if len(names) != info.shape[axis] or not any(names):
        return info
    return info.with_lists([Listed(CHANNEL_NAMES, None, axis, tuple(str(n or "") for n in names))])


def channel_records(info: ArrayInfo, axes: Sequence[int]) -> list[dict[str, Any]] | None:
    """A record for each channel along `axes`, with the names that the placement lists."""
    table = RecordTable.find(info, CHANNELS)
    records = table.spread(axes, info.shape) if table else None
    for each in info.lists:
        if each.name == CHANNEL_NAMES and each.axis == (axes[0] if axes else None):
            pairs = zip(records or [{}] * len(each.values), each.values, strict=False)
            return [record | ({"Name": name} if name else {}) for record, name in pairs]
    return records


@frozen
class RecordTable:
    """A record for each position along some axes of an array, which holds along all the others.

    The exposure times of a stack of shape (5, 2, 512, 512) are the attribute

        {"axes": [0, 1], "records": [{"ExposureTime": 0.1}, ... nine more, in C order]}
    """

    axes: tuple[int, ...]  # ascending
    records: Array  # of dictionaries, with one axis for each of `axes`

    @classmethod
    def of(cls, axes: Sequence[int], records: Sequence[Any], shape: Shape) -> RecordTable | None:
        """The table for an array of `shape`, or None if there is not one record a position."""
        lengths = [shape[axis] for axis in axes]
        if len(records) != math.prod(lengths):
            return None
        return cls(tuple(axes), np.fromiter(records, object, len(records)).reshape(lengths))

    @classmethod
    def find(cls, info: ArrayInfo, key: str) -> RecordTable | None:
        """The table in an attribute, if that fits the array. HDF5 holds it as JSON text."""
        value: Any = info.attrs.get(key)
        try:
            value = json.loads(value) if isinstance(value, str) else value
            axes, records = list(value["axes"]), list(value["records"])
        except (TypeError, LookupError, ValueError, RecursionError):
            return None
        sound = axes == [axis for axis in range(info.ndim) if axis in axes]
        if not sound or not all(isinstance(record, dict) for record in records):
            return None
        return cls.of(list(map(int, axes)), records, info.shape)

    @property
    def attribute(self) -> dict[str, Any]:
        """The table as plain lists and dictionaries."""
        return {"axes": list(self.axes), "records": self.records.ravel().tolist()}

    def spread(self, axes: Sequence[int], shape: Shape) -> list[dict[str, Any]] | None:
        """The records for the positions along `axes`, or None if they differ along another."""
        records = self.records
        for place, axis in reversed(list(enumerate(self.axes))):
            if axis not in axes:
                if not records.size or (records != records.take([0], place)).any():
                    return None
                records = records.take([0], place)
        lengths = [shape[axis] if axis in self.axes else 1 for axis in axes]
        full = np.broadcast_to(records.reshape(lengths), [shape[axis] for axis in axes])
        return list(full.flat)
