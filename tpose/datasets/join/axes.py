"""Decides which arrays of a dataset are joined, and along which of their axes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import field

from tpose.axes.names import describe, match_name
from tpose.axes.words import REST
from tpose.core.capabilities import Capabilities
from tpose.core.errors import UsageError, brief, listing
from tpose.core.frozen import frozen, replace
from tpose.core.model import ArrayInfo, Dataset, leaf, parent
from tpose.core.options import CONCAT, STACK, Option
from tpose.datasets.select.named_arrays import check_has_arrays, data_arrays, matches_of, only_array
from tpose.datasets.select.rules import Rule, axis_names, fitted
from tpose.datasets.select.shared_axes import is_unnamed
from tpose.datasets.select.sharing import Sharing
from tpose.metadata.cf.references import BOUNDS, named_by
from tpose.metadata.marks import asks_for_image
from tpose.storage.locations import Location


class NoAxisError(UsageError):
    """A source lacks the axis of a join."""


@frozen
class Join:
    """What `--stack` or `--concat` asks for."""

    axis: int | str | None  # the axis of `--concat`, by number or name; None for `--stack`
    labels: tuple[str, ...] = ()  # the names that the order of axes gives the source's
    rules: tuple[Rule, ...] = ()  # the job's orders; a number refers to the arrays that they fit
    sort: bool = False
    extract: tuple[str, ...] = ()  # the job's globs; other arrays need not agree
    like_first: bool = False  # whether all take the first source's coordinates, uncompared
    takes_many: bool = True  # whether the target holds several arrays of any source
    takes_series: str | None = None  # or else of a source in this format
    may_list: bool = True  # whether the target has a place for coordinates that are uneven
    others: tuple[int | str, ...] = ()  # the further axes of a grid
    name: str | None = None  # of a stack's new axis, from a field of the sources' path
    peers: int = 1  # the joins at its depth in a grid, itself included, which share the memory
    extends: bool = False  # whether the first source is the target of an append, and may be vast
    option: Option = CONCAT  # that has named the axis

    def into(self, file_format: Capabilities, target: Location) -> Join:
        """The join for a target. An OME-Zarr image has one array, and a step along each axis."""
        is_one = bool(target.name or asks_for_image(file_format, target))
        return replace(
            self,
            takes_many=file_format.holds_many and not is_one,
            takes_series=file_format.name if file_format.holds_series else None,
            may_list=file_format.follows_cf and not is_one,
        )


@frozen
class Roles:
    """What a join does with the first source's arrays. All others must be equal in every source."""

    axes: dict[str, int | None]  # along which each is joined; None is a new first axis
    name: str | None = None  # of that axis
    is_new: bool = False  # whether the first source lacks it
    # Arrays that may lack the axis, and gain it if they differ, each with one that is joined.
    auxiliary: Mapping[str, str] = field(default_factory=dict)
    is_alone: bool = False  # whether one array is taken, and the rest of the source is left behind
    guessed: tuple[str, ...] = ()  # joined if their first axis is as long in every source


def roles(dataset: Dataset, join: Join, label: str) -> Roles:
    """What `join` asks of the source called `label`."""
    axis = join.axis
    if axis is None:
        return _stacked(dataset, join, label)
    if isinstance(axis, str):
        known = axis_names(dataset.arrays.values())
        if axis in known:
            return _shared(dataset, _by_name(dataset, axis, join, label), join, axis)
        if axis in join.labels and not scalar_named(dataset, axis):
            place = join.labels.index(axis)
            axis = place - len(join.labels) if REST in join.labels[:place] else place
    if isinstance(axis, int):
        return _shared(dataset, _by_number(dataset, axis, join, label), join, axis)
    scalars = [leaf(name) for name, info in dataset.arrays.items() if not info.ndim]
    name = match_name(axis, [*known, *scalars]) or axis
    if name not in known and (coordinate := scalar_named(dataset, name)):
        return _along_scalar(dataset, coordinate)
    return _shared(dataset, _by_name(dataset, name, join, label), join, name)


def _shared(dataset: Dataset, meant: dict[str, int], join: Join, given: int | str) -> Roles:
    """The axes that are `meant` by a number or a name, and all that are the same."""
    if len(dataset.arrays) == 1:
        return Roles(dict(meant))
    sharing = Sharing(dataset, join.rules)
    same = sharing.along([*meant.items()])
    counts = Counter(path for path, _ in same)  # an array that has the axis twice cannot be joined
    axes = meant | {path: axis for path, axis in same if counts[path] == 1}
    leading = [
        each
        for each in axes.items()
        if isinstance(given, int) or sharing.is_named_by_axes(each, given)
    ]
    guessed = sharing.guessed(leading, same)
    written = {path for glob in join.extract for path in matches_of(dataset, glob)} or None
    one_based = any(rule.order.one_based for rule in join.rules)
    number = given if isinstance(given, int) else None
    action = f"{join.option(brief(join.axis))} joins"
    sharing.check_others(
        [*same, *guessed], action, number=number, among=written, one_based=one_based
    )
    names = (dataset.arrays[path].names[axis] for path, axis in axes.items())
    name = next((each for each in names if not is_unnamed(each)), None)
    auxiliary = {
        each: holder
        for holder in (axes if name else ())
        for path in named_by(dataset, holder, "coordinates")
        if not dataset.arrays[path].is_own_axis(path)
        for each in (path, *named_by(dataset, path, *BOUNDS))
    }
    return Roles(dict(axes), name, False, auxiliary, guessed=tuple(path for path, _ in guessed))


def _of_whole_axes(dataset: Dataset) -> set[str]:
    """The coordinates that are named after their axis, and their bounds. They cannot gain one."""
    own = {path for path, info in dataset.arrays.items() if info.is_own_axis(path)}
    return own | {cells for path, cells in dataset.relations.bounds if path in own}


def scalar_named(dataset: Dataset, name: str) -> str | None:
    """The path of a scalar coordinate that can become the axis `name`."""
    paths = (path for path, info in dataset.arrays.items() if not info.ndim and leaf(path) == name)
    return next(paths, None)


def _along_scalar(dataset: Dataset, coordinate: str) -> Roles:
    """The new axis goes to the arrays that list the coordinate, or if none does, to all the data.

    Other scalars and auxiliary coordinates, such as a forecast's valid time, get it if they differ.
    """
    arrays, described = dataset.arrays, dataset.relations.describers
    data = [name for name in arrays if name not in described and name != coordinate]
    data = [name for name in data if not arrays[name].is_own_axis(name)]
    listing_it = [name for name in data if coordinate in named_by(dataset, name, "coordinates")]
    sure = [coordinate, *named_by(dataset, coordinate, *BOUNDS)]
    sure += listing_it or [name for name in data if arrays[name].ndim]
    others = [name for name, info in arrays.items() if not info.ndim]
    others += [path for name in data for path in named_by(dataset, name, "coordinates")]
    others += [*data, *(path for name in others for path in named_by(dataset, name, *BOUNDS))]
    auxiliary = set(others) - set(sure) - _of_whole_axes(dataset)
    return Roles(dict.fromkeys(sure), leaf(coordinate), True, dict.fromkeys(auxiliary, coordinate))


def _stacked(dataset: Dataset, join: Join, label: str) -> Roles:
    own = {each.casefold() for each in axis_names(dataset.arrays.values())}
    if join.name and join.name.casefold() in own:
        raise UsageError(
            f"the field {{{join.name}}} has the name of an axis of {label}.",
            f"Give the field another name, or write * in its place and use {CONCAT(join.name)}.",
        )
    fixed = _of_whole_axes(dataset)
    coordinates = fixed | dataset.relations.coordinates
    data = [name for name in dataset.arrays if name not in coordinates]
    is_series = join.takes_series == dataset.format
    # A group that lists the axes of its arrays, as in NeXus, would lack the new one.
    is_listed = dataset.relations.listing_axes.intersection(map(parent, data))
    if len(dataset.arrays) == 1 or not data or is_listed or not (join.takes_many or is_series):
        return Roles({only_array(dataset, label): None}, join.name, is_new=True, is_alone=True)
    auxiliary = dict.fromkeys(dataset.arrays.keys() & coordinates - fixed, data[0])
    return Roles(dict.fromkeys(data), join.name, True, auxiliary)


def _by_number(dataset: Dataset, axis: int, join: Join, label: str) -> dict[str, int]:
    """Where the numbered axis has a name, every array that has that name is joined too."""
    check_has_arrays(dataset, label)
    meant = {name: dataset.arrays[name] for name in _meant_by_a_number(dataset, join.rules)}
    having = {name: info for name, info in meant.items() if -info.ndim <= axis < info.ndim}
    if not having:
        info = max(meant.values(), key=lambda each: each.ndim)
        raise NoAxisError(
            f"{join.option} names no axis of {label}: {describe(info.shape, info.names)}.",
            f"Name one that it has, or use {STACK} to add one.",
        )
    if len(_names_of(having, axis)) > 1:  # lat,lon,time also fits a mask of (lat, lon)
        rank = max(info.ndim for info in having.values())
        having = {name: info for name, info in having.items() if info.ndim == rank}
    if len(called := _names_of(having, axis)) > 1:
        raise UsageError(
            f"the number after {join.option} means different axes in {label}: {listing(called)}.",
            f"Name the axis, as in {join.option(brief(called[0]))}.",
        )
    found = _by_name(dataset, called[0], join, label) if called and len(dataset.arrays) > 1 else {}
    return found | {name: axis % info.ndim for name, info in having.items()}


def _names_of(arrays: dict[str, ArrayInfo], axis: int) -> list[str]:
    names = dict.fromkeys(info.names[axis] for info in arrays.values())
    return [name for name in names if name and not is_unnamed(name)]


def _meant_by_a_number(dataset: Dataset, rules: tuple[Rule, ...]) -> list[str]:
    """The arrays that an order fits; with no order but `...`, those of the highest rank."""
    if len(dataset.arrays) == 1:
        return list(dataset.arrays)
    arrays = {name: dataset.arrays[name] for name in data_arrays(dataset) or dataset.arrays}
    ordered = [
        name
        for name, rule in fitted(dataset, rules).items()
        if not rule.order.keeps and (name in arrays or rule.glob is not None)
        if dataset.arrays[name].packed_shape is None  # its stored shape counts bytes
    ]
    keeps_the_rest = any(rule.glob is None and rule.order.keeps for rule in rules)
    if len(arrays) > 1 and not keeps_the_rest and arrays.keys() & ordered:
        return ordered
    return [*Sharing(dataset, rules).largest({n: i.ndim for n, i in arrays.items()}), *ordered]


def _by_name(dataset: Dataset, axis: str, join: Join, label: str) -> dict[str, int]:
    found = {
        name: info.names.index(axis)
        for name, info in dataset.arrays.items()
        if info.names.count(axis) == 1
    }
    if not found:
        known = axis_names(dataset.arrays.values())
        hint = f"Its axes are {listing(known)}." if known else "Give a number."
        raise NoAxisError(
            f"{join.option(brief(axis))} names no axis of {label}.", f"{hint} {STACK} adds one."
        )
    return found
