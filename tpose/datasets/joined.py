"""Several sources as one: stacked along a new first axis, or joined along one that they have."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tpose.core.access import Reader, Workspace, as_bytes
from tpose.core.arrangement import arrange, describe
from tpose.core.box import shape_of, slab, tiles, whole
from tpose.core.errors import TposeError, UsageError, brief, listing
from tpose.core.model import ArrayInfo, Dataset, Extra, Node, Opaque, leaf, opaque
from tpose.core.sizes import MIB
from tpose.core.spelling import NEW, REST, Order
from tpose.datasets.parts import OpenSources, PartsReader
from tpose.datasets.selection import only_array
from tpose.formats.base import Source
from tpose.formats.locations import Location
from tpose.kernels import reference

# With any of these different, equal numbers in two files would mean different things.
_MEANING = (
    "units",
    "calendar",
    "scale_factor",
    "add_offset",
    "_FillValue",
    "missing_value",
    "_Unsigned",
)


@dataclass(frozen=True)
class Join:
    """`--concat`'s axis, by number or name, or None for `--stack`."""

    axis: int | str | None
    labels: tuple[str, ...] = ()  # the names that the order of axes gives the source's


class JoinedSource(Source):
    """Checks every source before any work starts, and keeps only a few open."""

    def __init__(
        self, locations: Sequence[Location], open_one: Callable[[Location], Source], join: Join
    ) -> None:
        self.location, self._locations, self._open = locations[0], locations, open_one
        self._first = open_one(locations[0])
        self._sources = OpenSources(locations, open_one)
        self._warnings = _order_warning([str(each) for each in locations])
        try:
            self._survey(join)
        except BaseException:
            self.close()
            raise

    def _survey(self, join: Join) -> None:
        first = self._first.dataset
        self._axes = _joined_axes(first, join, str(self.location))
        self._stacked = join.axis is None
        self._lone = self._stacked or len(first.arrays) == 1
        kept = list(self._axes) if self._lone else list(first.arrays)
        if others := [name for name in first.arrays if name not in kept]:
            self._warnings.append(f"only {kept[0]} is stacked; left out: {listing(others)}.")
        digests = {name: _digest(self._first, name) for name in kept if name not in self._axes}
        self._names: list[str] = []  # of a lone array, in each source
        lengths: dict[str, list[int]] = {name: [] for name in self._axes}
        self._working = dict.fromkeys(self._axes, 0)
        self._stored = dict.fromkeys(self._axes, 0)
        self._others: dict[str, dict[str, None]] = {name: {} for name in kept}
        varying: dict[str, None] = {}
        for location in self._locations:
            with contextlib.closing(self._open(location)) as source:
                self._sources.stamps.append(source.stamp())
                self._warnings += source.warnings
                pair = f"{self.location} and {location}"
                if self._lone:
                    self._names.append(only_array(source.dataset, str(location)))
                # In netCDF a name says what is measured, so it counts even for a lone array.
                by_name = not self._lone or first.format.startswith("netcdf")
                if by_name and (odd := sorted(first.arrays.keys() ^ source.dataset.arrays.keys())):
                    raise _mismatch(f"{pair} do not both have {listing(odd)}")
                varying |= dict.fromkeys(
                    _differing(first.nodes.get(""), source.dataset.nodes.get(""), "")
                )
                for name in kept:
                    own = self._names[-1] if self._lone else name
                    info, axis = source.dataset.arrays[own], self._axes.get(name)
                    differing = _compare(
                        first.arrays[name], info, None if self._stacked else axis, name, pair
                    )
                    varying |= dict.fromkeys(differing)
                    self._others[name] |= dict.fromkeys(source.other_files(own))
                    if axis is not None:
                        lengths[name].append(1 if self._stacked else info.shape[axis])
                        self._working[name] = max(self._working[name], 4 * info.chunk_bytes)
                        self._stored[name] += info.nbytes // 8 if info.chunks else info.nbytes
                    elif _digest(source, own) != digests[name]:
                        raise _mismatch(
                            f"{pair} differ in the values of {name}, which is written once"
                        )
        if varying:
            self._warnings.append(
                f"attributes vary ({listing(list(varying))}); those of {self.location} are kept."
            )
        self._edges = {n: [0, *itertools.accumulate(each)] for n, each in lengths.items()}
        self.dataset = self._describe(first)

    def _describe(self, first: Dataset) -> Dataset:
        nodes: dict[str, Node] = {}
        if not self._stacked:  # a bare dimension is made again, at its new length
            grown = {
                s for n, a in self._axes.items() for s in (first.arrays[n].scales or [()] * 64)[a]
            }
            nodes = {
                n: v for n, v in first.nodes.items() if not (isinstance(v, Extra) and n in grown)
            }
        for name, axis in self._axes.items():
            info, length = first.arrays[name], self._edges[name][-1]
            if self._stacked:
                info = info.arranged(arrange(Order("--stack", (NEW, REST)), info.shape, info.names))
                info = replace(info, moved=False, named_by_user=False, scales=None)
            limits = info.limits and _with(info.limits, axis, info.limits[axis] and length)
            nodes[name] = replace(info, shape=_with(info.shape, axis, length), limits=limits)
        return Dataset(first.format, nodes, first.version)

    @property
    def label(self) -> str:
        return f"{self.location} and {len(self._locations) - 1} more"

    @property
    def warnings(self) -> list[str]:
        return self._warnings

    def reader(self, name: str, *, plain: bool = False) -> Reader:
        first = self._first.reader(name, plain=plain)
        if name not in self._axes:
            return first
        names = self._names if self._lone else [name] * len(self._locations)
        access = replace(first.access, working=max(first.access.working, self._working[name]))
        axis = None if self._stacked else self._axes[name]
        return PartsReader(self._sources, names, self._edges[name], axis, access, plain=plain)

    def other_files(self, name: str) -> list[str]:
        return list(self._others[name])

    def stored_bytes(self, name: str) -> int:
        return self._stored.get(name, 0)

    def stamp(self) -> str:
        return self._sources.stamp()

    def close(self) -> None:
        self._sources.close()
        self._first.close()


def _with(values: tuple[Any, ...], axis: int, value: Any) -> tuple[Any, ...]:
    return (*values[:axis], value, *values[axis + 1 :])


def _joined_axes(dataset: Dataset, join: Join, label: str) -> dict[str, int]:
    """The arrays that are joined, and along which of their axes."""
    axis = join.axis
    if axis is None:
        return {only_array(dataset, label): 0}
    known = list(dict.fromkeys(n for info in dataset.arrays.values() for n in info.names if n))
    if axis not in known and axis in join.labels:
        place = join.labels.index(str(axis))
        axis = place - len(join.labels) if "..." in join.labels[:place] else place
    if isinstance(axis, int):
        info = dataset.arrays[name := only_array(dataset, label)]
        if not -info.ndim <= axis < info.ndim:
            raise UsageError(
                f"--concat names no axis of {label}: {describe(info.shape, info.names)}.",
                "Name one that it has, or use --stack to add one.",
            )
        if info.names[axis] is None or len(dataset.arrays) == 1:
            return {name: axis % info.ndim}
        axis = info.names[axis] or ""
    found = {n: i.names.index(axis) for n, i in dataset.arrays.items() if i.names.count(axis) == 1}
    if not found:
        raise UsageError(
            f"--concat {brief(axis)} names no axis of {label}.",
            (f"Its axes are {listing(known)}." if known else "Give a number.")
            + " --stack adds one.",
        )
    return found


def _mismatch(cause: str) -> TposeError:
    return TposeError(f"{cause}.", "Leave the odd file out, or make the files agree first.")


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, np.ndarray | np.generic | float) and isinstance(
        second, np.ndarray | np.generic | float | int
    ):
        return bool(np.array_equal(np.ravel(first), np.ravel(second), equal_nan=True))
    return isinstance(first, Opaque) or repr(first) == repr(second)


def _compare(
    first: ArrayInfo, other: ArrayInfo, axis: int | None, name: str, pair: str
) -> list[str]:
    """Refuse arrays that cannot be one. Returns the attributes that differ without harm."""
    of = f" of {leaf(name)}" if name else ""
    if problem := first.problem or other.problem:
        raise _mismatch(f"{pair} cannot both be read: {problem}")
    shapes = [info.shape if axis is None else _with(info.shape, axis, 0) for info in (first, other)]
    zero = bytes(first.dtype.itemsize)
    types = [
        (info.dtype, info.type_name, info.stored_type, dict(info.marks)) for info in (first, other)
    ]
    checks: list[Any] = [
        (
            "the shape",
            shapes[0] == shapes[1] and first.ndim == other.ndim,
            first.shape,
            other.shape,
        ),
        (
            "the type",
            types[0] == types[1],
            *(f"{i.type_label} {i.marks.get('enum', '')}".strip() for i in (first, other)),
        ),
        ("the axes", first.names == other.names, first.names, other.names),
    ]
    for key in _MEANING:
        values: Any = first.attrs.get(key), other.attrs.get(key)
        checks.append((f"the attribute {key}", _same(*values), *values))
    for what, alike, mine, theirs in checks:
        if not alike:
            raise _mismatch(f"{pair} differ in {what}{of}: {brief(mine)} and {brief(theirs)}")
    if (first.fill or zero) != (other.fill or zero):
        raise _mismatch(f"{pair} differ in the fill value{of}")
    return _differing(first, other, of)


def _differing(first: Node | None, other: Node | None, of: str) -> list[str]:
    mine, theirs = (getattr(node, "attrs", {}) for node in (first, other))
    keys = sorted(mine.keys() | theirs.keys())
    return [key + of for key in keys if not _same(mine.get(key), theirs.get(key))]


def _digest(source: Source, name: str) -> bytes:
    info, digest = source.dataset.arrays[name], hashlib.blake2b()
    reader, work = source.reader(name), Workspace(reference.copy)
    items = 8 * MIB // max(1, info.dtype.itemsize, reader.access.item_bytes)
    for box in tiles(whole(info.shape), slab(info.shape, range(info.ndim), items)):
        values = work.array("digest", shape_of(box), opaque(info.dtype))
        reader.read(box, values, work)
        digest.update(repr(values.tolist()).encode() if info.dtype.hasobject else as_bytes(values))
    return digest.digest()


def _order_warning(names: list[str]) -> list[str]:
    def numeric(name: str) -> list[Any]:
        parts = re.split(r"([0-9]{1,100})", name)
        return [int(part) if place % 2 else part for place, part in enumerate(parts)]

    def collated(name: str) -> str:  # as a shell sorts in most locales
        return re.sub(r"[\W_]", "", name).casefold()

    if names in (sorted(names), sorted(names, key=collated)):
        for before, after in itertools.pairwise(names):
            one, other = numeric(before), numeric(after)
            if one[::2] == other[::2] and one > other:
                return [
                    f"the sources are in alphabetical order, so {before} comes before {after}; "
                    "for numerical order, list them with ls -v."
                ]
    return []
