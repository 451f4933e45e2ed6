"""Arrays whose values count or index positions: ragged arrays, gathering, geometries and meshes.

With `row_size (station) = [1, 2, 3]` and `sample_dimension = "obs"`, `--slice station=1:` implies
`obs=1:6`, and `--slice obs=2:` makes the counts [0, 1, 3]. With `compress = "lat lon"`, a cut of
`lat` takes the gathered points of those rows and renumbers them. Lists of positions follow in the
same way, and a bin is refused.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tpose.core.box import Array
from tpose.core.errors import UsageError, brief, listing
from tpose.core.frozen import replace
from tpose.core.made import made
from tpose.core.model import ArrayInfo, Dataset, Node, parent
from tpose.core.numbers import is_among
from tpose.core.options import EXCLUDE, EXTRACT, SLICE
from tpose.core.positions import (
    Binned,
    Picked,
    as_array,
    has_gaps,
    is_falling,
    positions_of,
    unbinned,
)
from tpose.core.sizes import MIB
from tpose.metadata.cf.quantities import one_number
from tpose.metadata.cf.references import CONNECTIVITY, named_by
from tpose.metadata.cf.selected import Selected
from tpose.metadata.protocol import Change, JoinedAxes

MOST_ITEMS = 4 * MIB  # of counts or indexes, which are renumbered in memory
ReadValues = Callable[[str], Array]


class _Table(NamedTuple):
    """An array that counts the positions along one dimension, or indexes those along several."""

    path: str
    info: ArrayInfo
    dimensions: tuple[str, ...]
    counts: bool = False
    is_geometry: bool = False  # the order of a shape's nodes tells its inside from its outside


def _tables(dataset: Dataset) -> list[_Table]:
    """Indexes come first, since a cut of stations reaches samples by way of their profiles."""
    found = {table.path: table for path in dataset.arrays for table in _named_in(dataset, path)}
    usable = (t for t in found.values() if t.info.dtype.kind in "iuf" and t.info.ndim)
    return sorted((t for t in usable if t.dimensions), key=lambda table: table.counts)


def _named_in(dataset: Dataset, path: str) -> Iterator[_Table]:
    arrays, attrs = dataset.arrays, dataset.arrays[path].attrs
    for key in ("compress", "instance_dimension", "sample_dimension"):
        if isinstance(names := attrs.get(key), str):
            yield _Table(path, arrays[path], tuple(names.split()), key == "sample_dimension")
    if "node_coordinates" not in attrs:
        return

    def dimension(place: str) -> tuple[str, ...]:
        if isinstance(name := attrs.get(f"{place}_dimension"), str) and place != "node":
            return (name,)
        holders = named_by(dataset, path, f"{place}_coordinates", f"{place}_node{CONNECTIVITY}")
        return next((tuple(filter(None, arrays[each].names[:1])) for each in holders), ())

    for key in attrs:
        for table in named_by(dataset, path, key):
            if key.endswith("node_count"):
                yield _Table(table, arrays[table], dimension("node"), True, True)
            elif key.endswith(CONNECTIVITY):
                yield _Table(table, arrays[table], dimension(key.split("_")[-2]))


def check_join(first: Dataset, axes: JoinedAxes) -> None:
    """Refuse a join along what a table counts or indexes, since each source numbers it anew."""
    joined = {first.arrays[path].names[n] for path, n in axes.items() if n is not None}
    for table in _tables(first):
        names = (*table.dimensions, *(table.info.names if table.counts else ()))
        if joined.intersection(filter(None, names)):
            raise UsageError(
                f"the values of {brief(table.path)} {'count' if table.counts else 'index'} the "
                f"positions along {listing(list(table.dimensions))} of one source, and would be "
                "false in the join.",
                f"Leave it out with {EXCLUDE(brief(table.path))}, or convert each source alone.",
            )


def add_cuts(dataset: Dataset, group: str, selected: Selected, read: ReadValues) -> None:
    """Cut the samples that belong to the instances which are cut. `read` gives a whole array."""
    tables = [table for table in _tables(dataset) if parent(table.path) == group]
    for table in tables * 2:  # a geometry's parts follow its nodes, whichever is listed first
        own = table.info.names[0]
        if table.info.ndim > 1 or own is None or not _is_touched(table, selected):
            continue
        if table.counts:
            _add_samples(table, own, selected, _counts(table, read(table.path)))
        elif own not in selected.taken:
            (kept,) = np.nonzero(_renumbered(table, selected, read(table.path))[1])
            if kept.size:
                selected.add(own, positions_of(kept))


def _is_touched(table: _Table, selected: Selected) -> bool:
    """Whether the job changes what the values refer to. It is refused if they cannot follow."""
    names = (*table.dimensions, *filter(None, table.info.names if table.counts else ()))
    is_binned = any(isinstance(selected.taken.get(n or ""), Binned) for n in table.info.names)
    if not (is_binned or any(map(selected.is_changed, names))):
        return False
    if table.counts and table.dimensions[0] not in selected.lengths:  # no array has the samples
        return False
    if selected.regrouped.intersection(names):
        raise _refusal(table, "cannot follow a split or a merge")
    if is_binned or any(isinstance(selected.taken.get(name), Binned) for name in names):
        raise _refusal(table, "cannot follow a bin")
    if unknown := [name for name in names if name not in selected.lengths]:
        raise _refusal(table, f"no array shows the length of {brief(unknown[0])}")
    if table.counts and (table.info.ndim > 1 or not table.info.names[0]):
        raise _refusal(table, "have no single named axis")
    if math.prod(table.info.shape) > MOST_ITEMS:
        raise _refusal(table, f"are too many to renumber: more than {MOST_ITEMS:,}")
    return True


def _refusal(table: _Table, reason: str) -> UsageError:
    own = table.info.names[0]
    remedy = f"Choose arrays that do not depend on it with {EXTRACT}"
    if own and not table.is_geometry:
        remedy += f", or cut only {brief(own)}, as in {SLICE(f'{brief(own)}=0:1')}"
    return UsageError(
        f"the values of {brief(table.path)} {'count' if table.counts else 'index'} the positions "
        f"along {listing(list(table.dimensions))}, and {reason}.",
        f"{remedy}.",
    )


def _is_given(info: ArrayInfo, values: Array) -> Array:
    """Negative numbers mark unused places too, as netCDF's default fill does."""
    return (values >= 0) & ~is_among(values, info.missing)


def _counts(table: _Table, values: Array) -> Array:
    return np.where(_is_given(table.info, values), values, 0).astype(np.int64)


def _add_samples(table: _Table, instance: str, selected: Selected, counts: Array) -> None:
    sample, edges = table.dimensions[0], np.append(0, np.cumsum(counts))
    if instance in selected.taken and (taken := unbinned(selected.positions(instance))):
        selected.add(sample, _runs(table, edges, taken, selected.lengths[sample]))
    elif (samples := unbinned(selected.positions(sample))) and table.is_geometry:
        owners = np.searchsorted(edges, as_array(samples), "right") - 1
        owners = owners[owners < len(counts)]
        selected.add(instance, positions_of(owners[np.diff(owners, prepend=-1) != 0]))
    elif is_falling(samples):
        selected.add(instance, range(len(counts))[::-1])


def _runs(table: _Table, edges: Array, taken: range | Picked, length: int) -> range | Picked:
    """The samples of these instances. A flip of the instances is a flip of the samples."""
    if not has_gaps(taken):
        low, high = sorted((taken[0], taken[-1]))
        run = range(length)[int(edges[low]) : int(edges[high + 1])]
        return run[:: -1 if is_falling(taken) else 1]
    edges, places = np.minimum(edges, length), as_array(taken)
    counts = np.diff(edges)[places]
    if counts.sum() > MOST_ITEMS:
        raise _refusal(table, f"more than {MOST_ITEMS:,} of those would have to be listed")
    shifts = np.repeat(edges[places] - (np.cumsum(counts) - counts), counts)
    return positions_of(shifts + np.arange(len(shifts)))


def _recounted(table: _Table, selected: Selected, values: Array) -> Array:
    """How many of the samples that are taken each instance has, in the result's order."""
    counts, sample = _counts(table, values), table.dimensions[0]
    samples, edges = unbinned(selected.positions(sample)), np.append(0, np.cumsum(counts))
    taken = unbinned(selected.positions(str(table.info.names[0])))
    places, is_turned = as_array(taken), is_falling(samples)
    if has_gaps(taken) and samples == _runs(table, edges, taken, selected.lengths[sample]):
        return values[places]
    if isinstance(rising := samples[:: -1 if is_turned else 1], range):
        before = np.clip(-((rising.start - edges) // abs(rising.step)), 0, len(rising))
    else:
        before = np.searchsorted(rising.array, edges)
    new = np.diff(before)[places]
    is_in_order = is_turned == is_falling(taken) or int(np.count_nonzero(new)) < 2
    is_in_order &= all(isinstance(each, range) or each.direction != 0 for each in (samples, taken))
    # Samples that belong to no instance may only come last.
    if not is_in_order or new.sum() != (len(samples) if is_turned else before[-1]):
        raise _refusal(table, "the selection would not leave each count its own run of them")
    if table.is_geometry and (is_turned or (new != counts[places]).any()):
        raise _refusal(table, "the selection would change the shapes that they outline")
    return np.where(_is_given(table.info, values[places]), new, values[places])


def _renumbered(table: _Table, selected: Selected, values: Array) -> tuple[Array, Array]:
    """The new indexes, and which of them refer to a position that is taken, or to none."""
    start = int(one_number(table.info.attrs.get("start_index")) or 0)
    lengths = [selected.lengths[name] for name in table.dimensions]
    is_given = _is_given(table.info, values) & (values >= start)
    is_given &= values < math.prod(lengths) + start
    old = np.where(is_given, values, start).astype(np.int64) - start
    new, is_kept = np.zeros_like(old), np.ones(old.shape, bool)
    for depth, name in enumerate(table.dimensions):
        taken = unbinned(selected.positions(name))
        position = old // math.prod(lengths[depth + 1 :]) % lengths[depth]
        if isinstance(taken, range):
            place, rest = np.divmod(position - taken.start, taken.step)
            is_kept &= (rest == 0) & (place >= 0) & (place < len(taken))
        else:
            unique, first = np.unique(taken.array, return_index=True)
            if len(unique) < len(taken):
                raise _refusal(table, "cannot tell apart a position that is taken twice")
            place = first[np.searchsorted(unique, position).clip(max=len(unique) - 1)]
            is_kept &= taken.array[place] == position
        new = new * len(taken) + place
    return np.where(is_given, new + start, values), is_kept | ~is_given


def follow(change: Change, target: Dataset) -> Dataset:
    """The target with counts and indexes that refer to its own positions."""
    changed: dict[str, Node] = {}
    for table in _tables(change.source):
        selected = Selected(change.source, change.axis_maps, parent(table.path))
        if not _is_touched(table, selected):
            continue
        old, info = change.values(table.path), target.arrays[change.paths[table.path]]
        if table.counts:
            new = _recounted(table, selected, change.whole(table.path)).reshape(old.shape)
        else:
            new, is_kept = _renumbered(table, selected, old)
            if not is_kept.all():
                raise _refusal(table, "some that are taken would refer to positions that are not")
        attrs = _without_dropped(info, selected)
        if not np.array_equal(new, old, equal_nan=True):
            values = made(new.astype(info.dtype), info.names, attrs)
            attrs = {key: value for key, value in attrs.items() if not key.startswith("actual_")}
            info = replace(info, details=values.details, changed="renumbered")
        changed[change.paths[table.path]] = replace(info, attrs=attrs)
    return target.updated(changed)


def _without_dropped(info: ArrayInfo, selected: Selected) -> dict[str, object]:
    """The attributes, which no longer name a dimension that an integer has dropped."""
    attrs = dict(info.attrs)
    for key in attrs.keys() & {"compress", "instance_dimension", "sample_dimension"}:
        names = str(attrs.pop(key)).split()
        if kept := [name for name in names if not isinstance(selected.taken.get(name), int)]:
            attrs[key] = " ".join(kept)
    return {key: attrs[key] for key in info.attrs if key in attrs}
