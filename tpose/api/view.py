"""`open`: a lazy view of a stored array."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from tpose import formats
from tpose.api.boundary import library_call
from tpose.api.transpose import transpose
from tpose.arrays.gather import Picks, Take, gather, take_target
from tpose.axes.arrange import arrange
from tpose.axes.axis_map import AxisMap
from tpose.axes.parse import REVERSE, parse_order
from tpose.core.access import Workspace
from tpose.core.box import Array, Shape
from tpose.core.errors import TposeError, UsageError, listing
from tpose.core.frozen import replace
from tpose.core.ml_floats import numeric
from tpose.core.model import ArrayInfo, Names
from tpose.datasets.select.named_arrays import check_readable, only_array
from tpose.datasets.sources import understood
from tpose.engine.indexing import split_key
from tpose.engine.samples import ReadSample, sample_reader
from tpose.formats.base import Reading
from tpose.formats.headerless import parse_reading
from tpose.kernels import SMALL_JOB, Host
from tpose.metadata import conventions
from tpose.storage.identity import Footprint, Role
from tpose.storage.locations import Location

_INTEGERS = frozenset([int, *(np.dtype(code).type for code in np.typecodes["AllInteger"])])


def open(
    source: Any, *, raw: str | None = None, offset: int = 0, forbidden_as_fill: bool = False
) -> View:
    """A view of the array at `source`. Values are read only when it is indexed."""
    with library_call():
        reading = replace(parse_reading(raw, offset), forbidden_as_fill=forbidden_as_fill)
        stored = _StoredArray(formats.source_location(source), replace(reading, spool=True))
    return View(stored, ())


def _origins(footprints: tuple[Footprint, ...], name: str) -> list[Location]:
    """The places that one array is read from: its own node, or else its files, and any outside."""
    read = [each for each in footprints if each.array in (None, name)]
    if any(each.role is Role.ARRAY for each in read):
        read = [each for each in read if each.role in (Role.ARRAY, Role.OUTSIDE)]
    return [Location(each.path, each.node).absolute() for each in read]


class _StoredArray:
    """An open array, which the views made from one `open` call share.

    A copy opens the file again, since a descriptor's number means nothing once it is closed,
    or in another process.
    """

    def __init__(self, location: Location, reading: Reading, expected: object = None) -> None:
        self._location, self._reading = location.absolute(), reading
        self.is_pipe, self.is_closed = location.is_pipe, False
        self.label = str(location)
        self._source = understood(formats.open_source(location, reading))
        try:
            name = only_array(self._source.dataset, self.label)
            self.info = self._source.dataset.arrays[name]
            self.origins = _origins(self._source.footprints(), name)
            check_readable(self.info, self.label)
            if expected is not None and self._fingerprint != expected:
                raise TposeError(
                    f"{self.label} has changed since this view of it was made.",
                    "Open it again with tpose.open.",
                )
            self.reader = self._source.array(name)
        except BaseException:
            self.close()
            raise

    @functools.cached_property
    def _fingerprint(self) -> object:
        """Computed at the first copy, because for a store this lists every chunk."""
        return self._source.fingerprint(), self.info.shape, str(self.info.dtype)

    def take(self, picks: Sequence[Picks]) -> Array:
        self._require_open()
        nbytes = math.prod(map(len, picks)) * self.info.dtype.itemsize
        return gather(self.reader, Workspace(Host(nbytes >= SMALL_JOB).copy), picks)

    def _require_open(self) -> None:
        if self.is_closed:
            raise UsageError(
                f"the view of {self.label} is closed.", "Open it again with tpose.open."
            )

    def close(self) -> None:
        self.is_closed = True
        self._source.close()

    def __reduce__(self) -> tuple[Any, ...]:
        self._require_open()
        if self.is_pipe:
            raise UsageError(
                f"{self.label} is a pipe, which a copy of its view cannot open again.",
                "Save it to a file first.",
            )
        return _StoredArray, (self._location, self._reading, self._fingerprint)


class View:
    """A stored array in some order of axes, as `tpose.open` returns it.

    Indexing follows NumPy, reads only what is asked for, and returns a NumPy array. A view has an
    array's `shape`, `dtype`, `ndim`, `size` and `nbytes`, the `names` of its axes, and the `attrs`
    that the file gives it. A copied or unpickled view opens the file again.
    """

    def __init__(self, array: _StoredArray, maps: tuple[AxisMap, ...]) -> None:
        self._array, self._info, self._maps = array, array.info, maps
        self.shape: Shape = array.info.shape
        self._take: Take = array.take
        for each in maps:
            self._take = functools.partial(take_target, self._take, self.shape, each)
            self.shape = each.target_shape(self.shape)
        self.dtype: np.dtype[Any] = numeric(self._info.dtype)
        self.names: Names = maps[-1].names if maps else array.info.names
        self.attrs: Mapping[str, Any] = self._info.attrs
        self.ndim: int = len(self.shape)
        self.size: int = math.prod(self.shape)
        self.nbytes: int = self.size * self.dtype.itemsize

    def transpose(self, *axes: Any) -> View:
        """Another view. Takes axes one by one, as a sequence, or spelled as for the command."""
        spelled: Any = axes or None
        if len(axes) == 1 and (isinstance(axes[0], np.ndarray) or not hasattr(axes[0], "__int__")):
            spelled = axes[0]
        with library_call():
            axis_map = arrange(
                parse_order(spelled) or REVERSE, self.shape, self.names, self._array.label
            )
        return View(self._array, (*self._maps, axis_map))

    @property
    def T(self) -> View:
        """The view with its axes reversed."""
        return self.transpose()

    def close(self) -> None:
        """Close the file, for this view and for those made from it."""
        self._array.close()

    @property
    def _origins(self) -> list[Location]:
        """For `convert`: where the values are stored, which a job on this view must not replace."""
        return self._array.origins

    def _contents(self) -> tuple[ArrayInfo, tuple[str, ...]]:
        """For `convert`: the view as an array, and any warning."""
        info = replace(self._info, scales=None, details=None)
        stale = conventions.own_suspects(info) if any(each.changes for each in self._maps) else []
        for each in self._maps:
            info = each.apply(info)
        warning = f"{listing(stale)}: may describe the axes, but left in the file's order."
        return replace(info, moved=False), (warning,) if stale else ()

    def __reduce__(self) -> tuple[Any, ...]:
        return View, (self._array, self._maps)

    def __copy__(self) -> View:
        array = self._array if self._array.is_pipe else copy.copy(self._array)
        return View(array, self._maps)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array of rank 0 has no length")
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<tpose view of {self._array.label}: {self.shape} {self._info.type_label}>"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise UsageError("a stored array cannot be used without a copy.", "Allow the copy.")
        return np.asarray(self[...], dtype)

    @functools.cached_property
    def _read_sample(self) -> ReadSample | None:
        return sample_reader(self._array.reader.in_file(), self._maps, self.dtype)

    def __getitem__(self, key: Any) -> Any:
        if type(key) in _INTEGERS:
            read = None if self._array.is_closed else self._read_sample
            if read and (sample := read(int(key))) is not None:
                if not sample.ndim:
                    return sample[()]
                return sample if sample.flags.c_contiguous else transpose(sample, "...")
        picks, rest = split_key(key if isinstance(key, tuple) else (key,), self.shape)
        with library_call():
            values = self._take(picks)
        values = values if values.flags.c_contiguous else transpose(values, "...")
        typed = values if self.dtype.hasobject else np.ndarray(values.shape, self.dtype, values)
        return typed[rest]
