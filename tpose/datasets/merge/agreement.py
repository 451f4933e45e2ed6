"""Decides whether sources can be one dataset: what several of them have must be the same.

The comparisons are those of a join (`datasets/compare/agreement.py`) in which no axis is free.
"""

from __future__ import annotations

import contextlib
import functools
import glob
from collections.abc import Callable, Iterator, Sequence

from tpose.arrays.indexed import indexed
from tpose.core.errors import TposeError, brief
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo, Dataset, Placeholder, join, parent
from tpose.core.options import CONCAT, EXCLUDE, LIKE_FIRST, RENAME
from tpose.core.placement import Placement
from tpose.datasets.compare import labels, times
from tpose.datasets.compare.agreement import Pair, agree, digest, is_number
from tpose.datasets.select.named_arrays import matches_of
from tpose.datasets.select.shared_axes import is_unnamed
from tpose.formats.base import Source
from tpose.metadata.cf.references import find, named_by

Held = tuple[Source, str]
"""An array, as its source and its path there."""


def check_merged(
    sources: Sequence[Source],
    around: Callable[[int], Source | None],
    extract: Sequence[str],
    *,
    like_first: bool,
) -> None:
    """Refuse sources that differ in an array or an axis. Only what `extract` leaves need agree.

    If a source is a part of a file, `around` opens the whole, where its coordinates lie.
    """
    arrays, axes = dict[str, Held](), dict[str, list[tuple[int, str, int]]]()
    wanted = set[str]().union(*(_wanted(each.dataset, extract) for each in sources))
    for number, source in enumerate(sources):
        coordinates = source.dataset.relations.coordinates  # a difference there explains others
        paths = filter(wanted.__contains__, source.dataset.arrays)
        for path in sorted(paths, key=lambda path: path not in coordinates):
            if (first := arrays.setdefault(path, (source, path)))[0] is not source:
                _compare(first, (source, path), like_first=like_first)
            for axis, name in enumerate(source.dataset.arrays[path].names):
                if name and not is_unnamed(name) and type(name) is not Placeholder:
                    axes.setdefault(join(parent(path), name), []).append((number, path, axis))
    with contextlib.ExitStack() as stack:

        @functools.cache
        def whole(number: int) -> Source | None:
            found = around(number)
            return found and stack.enter_context(contextlib.closing(found))

        for places in axes.values():
            if places[0][0] != places[-1][0]:
                _compare_axes(sources, places, like_first=like_first)
                found = [] if like_first else list(_coordinates(sources, places, whole))
                for other in found[1:] if any(map(whole, range(len(sources)))) else ():
                    _compare(found[0], other, like_first=False)


def _wanted(dataset: Dataset, extract: Sequence[str]) -> set[str]:
    matched = {path for each in extract for path in matches_of(dataset, each)}
    return dataset.relations.with_needed(matched) if extract else set(dataset.arrays)


def _pair(first: Source, other: Source) -> Pair:
    return Pair(first.dataset, other.dataset, f"{first.location} and {other.location}")


def _compare(mine: Held, theirs: Held, *, like_first: bool) -> None:
    (first, path), (other, own) = mine, theirs
    pair, info = _pair(first, other), first.dataset.arrays[path]
    is_coordinate = path in first.dataset.relations.coordinates or info.names == (path,)
    remedy = f"Leave out one of the files, or the array with {EXCLUDE(glob.escape(path))}."
    if is_coordinate and info.ndim:
        remedy += f" If the files follow each other along it, add {CONCAT(info.names[0] or 0)}."
    fitting, order = pair.fitted(path, info, other.dataset.arrays[own], None, lacks_axis=False)
    if fitting.shape != info.shape:
        raise pair.differ("the shape", path, info.shape, fitting.shape, remedy)
    time, own_time = (times.time_encodings(each.dataset).get(p) for each, p in (mine, theirs))
    if time and own_time:
        pair.check_times(path, time, own_time)
    else:
        pair.check_items(path, info, fitting, None)
    if like_first and is_coordinate:
        return
    if not like_first:
        pair.check_place(path, info, fitting, None)
    holders = first.dataset.arrays if not info.ndim and path == own else ()
    if any(path in named_by(first.dataset, each, "grid_mapping") for each in holders):
        pair.check_projections([path])
        return  # its value means nothing
    known, array = first.array(path), indexed(other.array(own), order)
    if time == own_time and digest(array, info.dtype) == digest(known, info.dtype):
        return
    if (is_coordinate or time) and is_number(info) and is_number(fitting):
        if agree(known, array, time, own_time):
            return
        remedy += f" {LIKE_FIRST} gives all sources the first one's coordinates."
    raise pair.mismatch(f"differ in the values of {brief(path)}, which both have", remedy)


def _compare_axes(
    sources: Sequence[Source], places: Sequence[tuple[int, str, int]], *, like_first: bool
) -> None:
    """Axes of one name have one length and, where a header places them, lie in one place."""
    lines = [(sources[n], _line(sources[n].dataset.arrays[path], axis)) for n, path, axis in places]
    first, mine = next((each for each in lines if each[1].placement), lines[0])
    for source, line in (each for each in lines if each[0] is not first):
        name = brief(mine.names[0])
        remedy = f"Convert one of them first, with {RENAME(f'{name}={name}2')}."
        try:
            if line.shape != mine.shape:
                raise labels.DifferenceError(f"the length of {name}", *mine.shape, *line.shape)
            if line.placement and not like_first:
                remedy += f" {LIKE_FIRST} merges them without comparing."
                labels.compare_placements(mine, line, None)
        except labels.DifferenceError as found:
            raise TposeError(
                f"{first.location} and {source.location} differ in {found.what}: "
                f"{brief(found.mine)} and {brief(found.theirs)}.",
                remedy,
            ) from None


def _line(info: ArrayInfo, axis: int) -> ArrayInfo:
    """One axis of an array, with the coordinates that run along it."""
    line = ArrayInfo((info.shape[axis],), info.dtype, (info.names[axis],))
    if not (placement := info.placement):
        return line
    rows = tuple(replace(row, steps=(row.steps[axis],)) for row in placement.along(axis))
    lists = tuple(replace(each, axis=0) for each in placement.lists if each.axis == axis)
    return replace(line, placement=Placement(1, rows, lists) if rows or lists else None)


def _coordinates(
    sources: Sequence[Source],
    places: Sequence[tuple[int, str, int]],
    whole: Callable[[int], Source | None],
) -> Iterator[Held]:
    """The coordinate that each source has for an axis, in its dataset or else in its file."""
    for number, (path, axis) in {n: (path, axis) for n, path, axis in places}.items():
        source = sources[number]
        name, top = source.dataset.arrays[path].names[axis] or "", source.location.name or ""
        for holder, at in (source, path), (whole(number), join(top, path)):
            found = holder and find(holder.dataset, at, name)
            if holder and found and holder.dataset.arrays[found].names == (name,):
                yield holder, found
                break
