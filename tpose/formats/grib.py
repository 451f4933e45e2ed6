"""GRIB as a source. cfgrib makes each hypercube of messages a variable, with CF coordinates.

Left to itself, cfgrib skips a variable whose coordinates clash with another's, and keeps only the
first of the messages that it cannot tell apart. So the messages are sorted into hypercubes here.
If their coordinates clash, they go into groups that are named after their type of level.
"""

from __future__ import annotations

import itertools
import math
import os
import threading
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from tpose.core import extras
from tpose.core.access import LazyArray
from tpose.core.box import Array, Box
from tpose.core.damage import report_as_damaged
from tpose.core.errors import TposeError, Warn
from tpose.core.frozen import frozen, replace
from tpose.core.model import ArrayInfo, Dataset, Details, Group, Node, join, with_groups
from tpose.formats.base import Readable, Reading, Source
from tpose.formats.file_source import file_source
from tpose.formats.objects.readers import array_of
from tpose.storage.bytes import Bytes
from tpose.storage.locations import Location

# Beyond cfgrib's own, the keys in which the messages of one variable must agree. All parameters
# that ecCodes does not know have the paramId 0, so their numbers count too.
_KEYS = (
    "md5GridSection",
    "discipline",
    "parameterCategory",
    "parameterNumber",
    "indicatorOfParameter",
)
_ECCODES = threading.Lock()  # cfgrib switches a global setting of ecCodes for some messages


@frozen
class _Variable(Details):
    """One of cfgrib's variables."""

    data: Any

    def __getitem__(self, box: Box) -> Array:
        with _ECCODES:
            values: Array = self.data[box]
        return values


class Grib(Readable):
    def open(self, location: Location, file: Bytes | None, reading: Reading) -> Source:
        assert file is not None
        extras.require("cfgrib", f"the GRIB file {file.label}")
        if not os.path.isfile(path := file.local_path(location.path)):
            raise TposeError(
                f"{file.label} is GRIB, which ecCodes does not read from a pipe.",
                "Save it to a file first.",
            )
        warnings: list[str] = []
        with _ECCODES, report_as_damaged(file.label, "its messages"):
            groups = _grouped(list(_hypercubes(path, file.label, warnings.append)))
        nodes: dict[str, Node] = {}
        for group, cubes in groups.items():
            # cfgrib's history has the time of day, so no two runs would agree.
            shared = (
                (key, value)
                for key, value in cubes[0].attributes.items()
                if key != "history" and all(each.attributes.get(key) == value for each in cubes)
            )
            nodes[group] = Group(dict(shared))
            for cube in cubes:
                nodes |= {join(group, n): _described(v, cube) for n, v in cube.variables.items()}

        def array(info: ArrayInfo) -> LazyArray:
            return array_of(_Variable.of(info), info, file.label)

        dataset = Dataset("grib", with_groups(nodes))
        return file_source(location, file, dataset, dict.fromkeys(warnings), array)


def _hypercubes(path: str, label: str, warn: Warn) -> Iterator[Any]:
    """Datasets of cfgrib with one data variable each, which have every message between them."""
    from cfgrib import dataset, messages

    shared = [*dataset.GLOBAL_ATTRIBUTES_KEYS, *dataset.DATA_ATTRIBUTES_KEYS, *_KEYS]
    axes = [key for key in dataset.compute_index_keys() if key not in shared]
    keys = [*shared, *axes, "bitsPerValue"]
    # An empty path keeps cfgrib from writing, or unpickling, an index beside the file.
    index = dataset.open_fileindex(messages.FileStream(path, errors="raise"), "", keys)
    cubes = defaultdict[Any, dict[Any, Any]](dict)
    for values, fields in index.iter_index():
        header = dict(zip(index.index_keys, values, strict=True))
        place = tuple(header[key] for key in axes)
        kind = (*(header[key] for key in shared), *(each == "undef" for each in place))
        for field in fields:
            repeat = next(n for n in itertools.count() if place not in cubes[kind, n])
            cubes[kind, repeat][place] = (values, [field])
    for (_, repeat), found in cubes.items():
        own = messages.FieldsetIndex(index.fieldset, index.index_keys, {}, list(found.values()))
        is_fine = any(bits != "undef" and bits > 24 for bits in own["bitsPerValue"])
        cube = dataset.open_from_index(own, errors="raise", values_dtype="f8" if is_fine else "f4")
        name, variable = _data_variable(cube)
        if repeat:
            warn(
                f"{label} has messages of {name} with the same time, level and member; "
                "the repeats are in groups of their own."
            )
        places = math.prod(variable.data.shape[: -variable.data.geo_ndim])
        if absent := places - len(found):
            warn(f"{label} lacks {absent} of the {places} messages of {name}; they read as NaN.")
        yield cube


def _data_variable(cube: Any) -> tuple[str, Any]:
    return next(
        (n, each) for n, each in cube.variables.items() if "GRIB_paramId" in each.attributes
    )


def _grouped(cubes: list[Any]) -> dict[str, list[Any]]:
    """One group without a name, if no two hypercubes clash."""
    if not any(_clash(cube, cubes[:number]) for number, cube in enumerate(cubes)):
        return {"": cubes}
    groups = defaultdict[str, list[Any]](list)
    for cube in cubes:
        level = _data_variable(cube)[1].attributes.get("GRIB_typeOfLevel", "unknown")
        names = (f"{level}_{n}" if n > 1 else level for n in itertools.count(1))
        groups[next(name for name in names if not _clash(cube, groups[name]))].append(cube)
    return groups


def _clash(cube: Any, others: list[Any]) -> bool:
    """Whether one name would stand for two variables, or for axes of two lengths."""
    name = _data_variable(cube)[0]
    return any(
        name in other.variables
        or any(other.dimensions.get(axis, n) != n for axis, n in cube.dimensions.items())
        or any(
            each != other.variables[key]
            for key, each in cube.variables.items()
            if key in other.variables
        )
        for other in others
    )


def _described(variable: Any, cube: Any) -> ArrayInfo:
    data, attrs = variable.data, dict(variable.attributes)
    auxiliary = [n for n in attrs.pop("coordinates", "").split() if n not in cube.dimensions]
    if auxiliary:
        attrs["coordinates"] = " ".join(auxiliary)
    info = ArrayInfo(tuple(data.shape), np.dtype(data.dtype), variable.dimensions, attrs)
    if rank := getattr(data, "geo_ndim", 0):  # a message is decoded whole
        info = replace(info, chunks=(1,) * (info.ndim - rank) + info.shape[-rank:])
    return replace(info, details=_Variable(data))


FORMAT = Grib()
