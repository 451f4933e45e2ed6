"""For `--merge` with a join: the files that have the same data arrays, and so are joined first."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence

from tpose.core.errors import UsageError, listing
from tpose.core.frozen import replace
from tpose.core.model import Dataset
from tpose.core.options import CONCAT, MERGE, RENAME, STACK
from tpose.datasets.join import Opening
from tpose.datasets.join.axes import Join, NoAxisError, roles
from tpose.datasets.join.helpers import OpenOne
from tpose.datasets.select.named_arrays import matches_of
from tpose.storage.locations import Location


def groups(
    locations: Sequence[Location], join: Join, open_one: OpenOne, opening: Opening | None
) -> Iterator[tuple[list[Location], Join | None]]:
    """Each group with its join. A file that lacks the axis, such as a mask, stands alone."""
    found: dict[frozenset[str], list[Location]] = {}
    joins: dict[frozenset[str], Join | None] = {}
    are_unnamed = True  # named axes show that a variable may well have only one file
    for number, location in enumerate(locations, 1):
        with contextlib.closing(open_one(location)) as source:
            dataset = source.dataset
            are_unnamed &= not any(any(info.names) for info in dataset.arrays.values())
            if join.extract and not any(matches_of(dataset, each) for each in join.extract):
                continue
            if (key := _data(dataset)) not in joins:
                joins[key] = _join_of(dataset, join, str(location))
        found.setdefault(key, []).append(location)
        if opening:
            opening(number, len(locations), sum(each.nbytes for each in dataset.arrays.values()))
    if not found or not (join.extract or any(joins.values())):  # the join says what they lack
        yield list(locations), join
        return
    series = {frozenset(re.sub("[0-9]+", "", path) for path in key) for key in found}
    if are_unnamed and len(series) < len(found) == len(locations) and join.option is CONCAT:
        raise _nothing_to_join(locations, join)
    for key, members in found.items():
        if joins[key]:
            yield members, joins[key]
        else:
            yield from (([each], None) for each in members)


def _nothing_to_join(locations: Sequence[Location], join: Join) -> UsageError:
    """For `x_0.npy x_1.npy y_0.npy y_1.npy`, whose arrays are called like their files."""
    option = STACK if join.axis is None else CONCAT(join.axis)
    return UsageError(
        f"{option} has nothing to join: no two of {listing(list(map(str, locations)), 4)} have "
        "arrays of the same names.",
        f"Give those to be joined one name, as in {RENAME('x_*=x', quoted=True)}; an array "
        f"without a name is called like its file. Or leave out {MERGE} or {option}.",
    )


def _data(dataset: Dataset) -> frozenset[str]:
    own = (path for path, info in dataset.arrays.items() if not info.is_own_axis(path))
    return frozenset(own) - dataset.relations.coordinates


def _join_of(dataset: Dataset, join: Join, label: str) -> Join | None:
    """The join along those axes that a group has, of the arrays that `--extract` takes from it."""
    extract = tuple(each for each in join.extract if matches_of(dataset, each))
    own, axes = replace(join, extract=extract, sort=True), []
    for axis in (join.axis, *join.others):
        with contextlib.suppress(NoAxisError):
            roles(dataset, replace(own, axis=axis), label)
            axes.append(axis)
    others = tuple(axis for axis in axes[1:] if axis is not None)
    return replace(own, axis=axes[0], others=others) if axes else None
