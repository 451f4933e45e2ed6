"""Refuses an append that would change the old steps, or that would add a step a second time."""

from __future__ import annotations

import glob
from collections.abc import Iterator, Mapping

import numpy as np

from tpose.arrays.indexed import indexed
from tpose.axes.axis_map import AxisMap
from tpose.axes.names import axis_label
from tpose.core.access import as_bytes
from tpose.core.box import Array
from tpose.core.errors import TposeError, UsageError, brief, listing
from tpose.core.model import ArrayInfo, Dataset, join, leaf
from tpose.core.options import CONCAT, DTYPE, LEVELS, OVERWRITE, SORT
from tpose.core.placement import TOLERANCE
from tpose.datasets.compare.agreement import pieces
from tpose.datasets.coordinates import taken_values
from tpose.datasets.select.shared_axes import is_unnamed
from tpose.formats.base import Source

Growing = Mapping[str, int]
"""The arrays that grow, each with the axis along which it does."""

_LAST_CHUNKS = 16  # of a coordinate; more are read only if the new steps do not follow these


def anew(target: object) -> str:
    """The remedy for an append that cannot be done."""
    return f"Join {target} and the sources into a new target, with {CONCAT} and {SORT}."


def check_fits(old: Source, new: Source, whole: Dataset) -> Growing:
    """The join must leave the target's arrays their axes, their types and their units."""
    growing: dict[str, int] = {}
    for path, info in old.dataset.arrays.items():
        joined, name = whole.arrays.get(path), brief(path or "its array")
        remedy = anew(old.label)
        if joined is None and path in old.dataset.relations.cut_followers:
            change = f"the old steps end within a pixel of the level {name}"
            remedy = f"{remedy.removesuffix('.')}; {LEVELS} makes its levels anew."
        elif joined is None or joined.ndim != info.ndim:
            change = f"{name} would need another axis"
        elif joined.dtype != info.dtype:
            change = f"{name} would need the type {joined.type_label}, and has {info.type_label}"
            if path not in old.dataset.relations.coordinates and not _is_time(info):
                cast = DTYPE(f"{glob.escape(path)}={info.type_label}", quoted=True)
                remedy = f"Add {cast if path else DTYPE(info.type_label)}, which casts the sources."
        elif str(units := joined.attrs.get("units")) != str(info.attrs.get("units")):
            change = f"{name} would need the units {brief(units)}"
        else:
            sides = enumerate(zip(info.shape, joined.shape, strict=True))
            growing.update((path, axis) for axis, (a, b) in sides if a != b)
            continue
        raise TposeError(f"{new.label} does not fit {old.label}: {change}.", remedy)
    if not growing:
        raise TposeError(f"{new.label} has no steps to append.", "Check the sources and the cuts.")
    return growing


def _is_time(info: ArrayInfo) -> bool:
    return " since " in str(info.attrs.get("units"))


def check_alone(old: Source, growing: Growing, file: Dataset) -> None:
    """An array may grow by itself only if nothing else in its file runs along that axis."""
    top = old.location.name or ""
    own = {top, *(join(top, path) for path in growing)}
    names = {old.dataset.arrays[path].names[axis] for path, axis in growing.items()}
    names = {name for name in names if not is_unnamed(name)}
    others = [p for p, info in file.arrays.items() if p not in own and names & set(info.names)]
    if others := others or sorted(f"/{path}" for path in file.relations.listing_axes):
        raise UsageError(
            f"{old.label} shares the axis with {listing(others)}, which would not grow with it.",
            f"Append to all of {old.location.file_label}.",
        )


def check_is_new(
    old: Source, new: Source, whole: Source, growing: Growing, *, may_repeat: bool
) -> None:
    """Steps are known by their coordinates or their names, and otherwise by their values."""
    arrays = old.dataset.arrays
    coordinates = [path for path in growing if arrays[path].is_own_axis(path)]
    for path in coordinates:
        _check_coordinate(old, new, whole, path)
    if coordinates or may_repeat:
        return
    for path, axis in growing.items():
        length = arrays[path].shape[axis]
        for each in (e for e in whole.dataset.arrays[path].lists if e.axis == axis):
            if both := set(each.values[:length]).intersection(each.values[length:]) - {""}:
                raise _has_already(old, new, each.name, min(map(str, both)), may_force=True)
    if all(_repeats(whole, path, axis, arrays[path].shape[axis]) for path, axis in growing.items()):
        path, axis = next(iter(growing.items()))
        raise TposeError(
            f"{old.label} ends with the values of {new.label} already, and has no coordinate "
            f"along {axis_label(arrays[path].names, axis)} that tells steps apart.",
            f"Add {OVERWRITE} to append them again.",
        )


def _has_already(
    old: Source, new: Source, name: str, value: object, *, may_force: bool = False
) -> TposeError:
    remedy = "Leave out the sources that were appended before"
    return TposeError(
        f"{old.label} has {name} {brief(value)} already, and so does {new.label}.",
        f"{remedy}, or add {OVERWRITE} to append them anyway." if may_force else f"{remedy}.",
    )


def _check_coordinate(old: Source, new: Source, whole: Source, path: str) -> None:
    info, joined = old.dataset.arrays[path], whole.dataset.arrays[path]
    length = info.shape[0]
    start = max(0, length - _LAST_CHUNKS * (info.chunks or (length,))[0])
    values = taken_values(whole, path, _along(joined, 0, range(start, joined.shape[0])))
    is_ordered = info.dtype.kind in "iufmM"
    if is_ordered and _is_monotonic(values):
        return
    added = values[length - start :]
    known = taken_values(whole, path, _along(joined, 0, range(length)))
    if (both := _shared(known, added)).size:
        value = f"{both[0]} {info.attrs.get('units', '')}".strip()
        raise _has_already(old, new, leaf(path), value)
    if is_ordered and length and _is_monotonic(known) and _is_monotonic(added):
        if not _is_monotonic(np.concatenate([known, added])):
            raise TposeError(
                f"{new.label} does not follow the last {leaf(path)} of {old.label}.",
                anew(old.label),
            )
    elif is_ordered and _is_monotonic(known) and not _is_monotonic(added):
        raise TposeError(
            f"{leaf(path)} is not strictly monotonic in {new.label}, as it is in {old.label}.",
            f"If the sources are out of order, add {SORT}; if they overlap, leave one out.",
        )


def _is_monotonic(values: Array) -> bool:
    """Floats that differ by less than the tolerance of the step before them are one value."""
    if values.dtype.kind == "f":
        steps = np.abs(np.diff(values))
        if (steps[1:] <= TOLERANCE**2 * steps[:-1]).any():
            return False
    return bool((values[1:] > values[:-1]).all() or (values[1:] < values[:-1]).all())


def _shared(known: Array, added: Array) -> Array:
    if known.dtype.hasobject:  # NumPy would compare every pair
        return np.array(sorted(set(known.tolist()).intersection(added.tolist())), object)
    return np.intersect1d(known, added)


def _along(info: ArrayInfo, axis: int, taken: range) -> AxisMap:
    index = [taken if n == axis else range(length) for n, length in enumerate(info.shape)]
    return AxisMap.selecting(info.shape, info.names, index)


def _repeats(whole: Source, path: str, axis: int, length: int) -> bool:
    """Whether an array's new steps equal the ones before them. It stops at the first difference."""
    info = whole.dataset.arrays[path]
    if (start := 2 * length - info.shape[axis]) < 0:
        return False

    def read(taken: range) -> Iterator[object]:
        for values in pieces(indexed(whole.array(path), _along(info, axis, taken))):
            yield values.tolist() if values.dtype.hasobject else bytes(as_bytes(values))

    pairs = zip(read(range(start, length)), read(range(length, info.shape[axis])), strict=True)
    return all(mine == theirs for mine, theirs in pairs)
