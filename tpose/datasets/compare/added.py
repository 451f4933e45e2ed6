"""Compares an array that is added to a dataset with the coordinates that the dataset has.

In `pr.nc:pr all.nc:pr`, readers will label `pr (time, lat)` with the `time` and the `lat` of
`all.nc`. So those must be the values that `pr.nc` has, after any cut and flip.
"""

from __future__ import annotations

import contextlib
import functools
import glob
from collections.abc import Iterable

import numpy as np

from tpose import formats
from tpose.core.box import Array
from tpose.core.errors import TposeError
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo, Dataset, join
from tpose.core.options import FLIP, RENAME
from tpose.core.placement import UNCALIBRATED
from tpose.core.positions import Positions, values_at
from tpose.core.units import unit_name
from tpose.datasets.compare import times
from tpose.datasets.compare.agreement import is_number
from tpose.datasets.compare.labels import coordinates_agree
from tpose.datasets.coordinates import taken_values
from tpose.datasets.select.moves import Selection
from tpose.datasets.sources import Sources, understood
from tpose.datasets.unpack import values_of
from tpose.formats.base import Reading, Source
from tpose.metadata.cf.references import find
from tpose.storage.locations import Location


def check_added(source: Source, sources: Sources, selection: Selection, target: Location) -> None:
    """Refuse arrays that the coordinates in the existing file of `target` would label falsely."""
    results = selection.dataset.arrays
    if not any(any(info.names) for info in results.values()):
        return
    with contextlib.ExitStack() as stack:
        opened = formats.open_source(replace(target, name=None), Reading())
        there = understood(stack.enter_context(contextlib.closing(opened)))

        @functools.cache
        def around(path: str) -> Source:
            return stack.enter_context(contextlib.closing(_whole(source, sources, path)))

        for move in (each for each in selection.moves if not each.made):
            info, axes = source.dataset.arrays[move.source], move.axis_map
            result = results[move.target]
            for place, (name, axis) in enumerate(zip(result.names, axes.sources, strict=False)):
                theirs = _coordinate(there.dataset, target.name or "", name)
                if axis is None or not theirs or theirs == target.name or not info.names[axis]:
                    continue
                own, holder = source, move.source
                if not _coordinate(source.dataset, holder, info.names[axis]):
                    own, holder = around(holder), join(source.location.name or "", holder)
                mine = _coordinate(own.dataset, holder, info.names[axis])
                if mine and own.dataset.arrays[mine].shape == (info.shape[axis],):
                    positions = axes.positions(info.shape)[axis]
                    _check(own, mine, positions, there, theirs, (info.names[axis], name))
                else:
                    _check_sampling(source, result, place, there, theirs)


def _check_sampling(own: Source, info: ArrayInfo, axis: int, there: Source, theirs: str) -> None:
    """Compare a step and an origin from a header. An origin of 0 counts as none."""
    sampling = info.placement.sampling(axis) if info.placement else None
    coordinate = there.dataset.arrays[theirs]
    if sampling is None or sampling == UNCALIBRATED or not is_number(coordinate):
        return
    kept = _values(there, theirs)
    if sampling.unit and "units" in coordinate.attrs:
        sampling = sampling.converted(unit_name(str(coordinate.attrs["units"])) or "") or sampling
    origin = sampling.origin or float(kept[:1].sum())
    if not coordinates_agree(kept, origin + sampling.step * np.arange(info.shape[axis])):
        raise TposeError(
            f"{own.label} and {there.label} differ in the coordinate {info.names[axis]}, so the "
            "array that is added would get false labels.",
            "Choose another target.",
        )


def _whole(source: Source, sources: Sources, path: str) -> Source:
    """The files of which a job reads one array, with the coordinates beside that array."""
    if not sources.join or sources.join.axis is None:
        if source.location.is_pipe:
            return replace(source, close=lambda: None)
        return replace(sources, locations=(replace(source.location, name=None),), join=None).open()
    whole = tuple(replace(each, name=None) for each in sources.locations)
    wanted = (glob.escape(source.location.name or path),) if source.location.name or path else ()
    return replace(sources, locations=whole, join=replace(sources.join, extract=wanted)).open()


def _coordinate(dataset: Dataset, holder: str, axis: str | None) -> str | None:
    path = find(dataset, holder, axis) if axis else None
    is_readable = (
        path and dataset.arrays[path].names == (axis,) and not dataset.arrays[path].problem
    )
    return path if is_readable else None


def _check(
    own: Source,
    mine: str,
    positions: Positions,
    there: Source,
    theirs: str,
    names: Iterable[str | None],
) -> None:
    values, kept = values_at(_values(own, mine), positions), _values(there, theirs)
    infos = own.dataset.arrays[mine], there.dataset.arrays[theirs]
    time = times.time_encodings(own.dataset).get(mine)
    wanted = times.time_encodings(there.dataset).get(theirs)
    units = {unit_name(str(info.attrs["units"])) for info in infos if "units" in info.attrs}
    is_comparable = time.converts_to(wanted) if time and wanted else len(units) < 2
    if is_comparable and time and wanted and time != wanted:
        try:
            values = times.Rebasing(time, wanted, np.dtype(float)).rebased(values)
        except (times.InexactError, times.CalendarError):
            is_comparable = False
    same = coordinates_agree if all(map(is_number, infos)) else np.array_equal
    if is_comparable and same(kept, values):
        return
    old, new = names
    remedy = f"Give the axis another name, as with {RENAME(f'{old}={new}2')}, or another target."
    if is_comparable and same(kept, values[::-1]):
        remedy = f"They run in opposite directions, which {FLIP(old)} changes."
    raise TposeError(
        f"{own.label} and {there.label} differ in the coordinate {new}, so the array that is added "
        "would get false labels.",
        remedy,
    )


def _values(source: Source, path: str) -> Array:
    info = source.dataset.arrays[path]
    return values_of(info, taken_values(source, path))
