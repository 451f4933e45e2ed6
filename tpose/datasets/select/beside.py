"""What becomes of the coordinates that lie beside an array which is taken out of its dataset.

`a.nc:tas out.nc` writes `time`, `lat` and `lon` too, cut as `tas` is. A target that is the array
alone, such as `out.npy`, `out.zarr` or `out.nc:tas`, does not get them, nor does a join or a split.
They are then left out by name, and attributes such as `grid_mapping` no longer refer to them.
"""

from __future__ import annotations

import contextlib
import glob
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from tpose.axes.parse import REVERSE
from tpose.core.errors import TposeError, Warn, listing
from tpose.core.frozen import replace
from tpose.core.made import Made, made
from tpose.core.model import ArrayInfo, Dataset, Group, Node, join, leaf, parent
from tpose.core.options import EXTRACT
from tpose.core.renaming import Renaming
from tpose.core.sizes import MIB
from tpose.datasets.coordinates import taken_values
from tpose.datasets.request import Request
from tpose.datasets.select.grids import placed_by_coordinates
from tpose.datasets.sources import Sources
from tpose.formats.base import Format, Source
from tpose.metadata.cf import references
from tpose.storage.locations import Location

if TYPE_CHECKING:
    from tpose.datasets.select.moves import Move

MOST_HELD = 16 * MIB  # of coordinates that follow, since those are held in memory


class Beside:
    """Settles the coordinates of the arrays of `opened` that go to a target without their groups.

    `extract` gives the moves and the result of a request for a whole file. `has_steps` says whether
    the target has a step and an origin in place of an even coordinate.
    """

    def __init__(
        self,
        opened: Source,
        file_format: Format,
        target: Location,
        warn: Warn,
        *,
        has_steps: bool,
        extract: Callable[[Source, Sources, Request, Warn], tuple[list[Move], Dataset]],
    ) -> None:
        self._opened, self._format, self._target, self._warn = opened, file_format, target, warn
        self._has_steps, self._extract = has_steps, extract
        is_alone = target.name or file_format.has_root_array
        self._has_room = file_format.follows_cf and not is_alone

    def settled(
        self, result: Dataset, moves: list[Move], sources: Sources, request: Request
    ) -> Dataset:
        """The result with the coordinates that can follow, and with no reference to any others."""
        if len(moves) == 1:  # the source itself may have the arrays around it
            (only,) = moves
            if request.extract and not sources.merge:  # which silences the list of other arrays
                self._name_the_rest(result, self._opened, only.source)
            result = self._without_references(result, only, self._opened.dataset, only.source)
        naming = sources.naming and replace(sources.naming, must_match=False)
        by_source = {move.source: move for move in moves}
        for location in sources.locations if sources.merge else sources.locations[:1]:
            name = location.name or ""
            move = by_source.get(leaf(name)) or (None if moves[1:] else moves[0])
            if not name or not move or location.is_pipe or sources.reading.raw:
                continue
            if not _may_have_coordinates(self._opened.dataset.arrays[move.source]):
                continue
            whole = Sources(
                (replace(location, name=None),), sources.reading, None, sources.unpack, naming
            )
            try:
                file = whole.open()
            except TposeError:  # a web server may list nothing, and another array may be damaged
                continue
            with contextlib.closing(file):
                path = join(parent(name), move.source)
                if path not in file.dataset.arrays or isinstance(
                    file.dataset.nodes.get(name), Group
                ):
                    continue
                if self._has_room and len(sources.locations) == 1:
                    result = self._with_followers(result, move, file, whole, path, request)
                self._name_the_rest(result, file, path)
                result = self._without_references(result, move, file.dataset, path)
        return result

    def _with_followers(
        self, result: Dataset, move: Move, file: Source, whole: Sources, path: str, request: Request
    ) -> Dataset:
        """The result with what `--extract` would bring, if that does the same to the array."""
        if request.piece or not _needed(file.dataset, path):
            return result
        if move.axis_map.moves and not request.all_rules:  # a dataset has no default order
            request = replace(request, order=REVERSE)
        warnings = list[str]()
        try:
            request = replace(request, extract=(glob.escape(path),))
            moves, found = self._extract(file, whole, request, warnings.append)
        except TposeError:  # an order that fits the array alone may not fit its dataset
            return result
        (own,) = (each for each in moves if each.source == path)
        others = [each for each in moves if each is not own]
        infos = [found.arrays[each.target] for each in others]
        names = [*result.nodes, *(leaf(each.target) for each in others)]
        if (
            own.axis_map != move.axis_map
            or len(set(names)) < len(names)
            or any(info.dtype.hasobject and not info.is_text for info in infos)
            or sum(i.nbytes for i in infos) > MOST_HELD
        ):
            return result
        nodes: dict[str, Node] = {}
        for each, info in zip(others, infos, strict=True):
            ready = Made.find(each.made or info)
            values = ready.values if ready else taken_values(file, each.source, each.axis_map)
            nodes[leaf(each.target)] = replace(made(values, info.names, info.attrs), fill=info.fill)
        array, theirs = result.arrays[move.target], found.arrays[own.target].attrs
        changes = {key: theirs.get(key) for key in references.SUPPORT}
        array = array.with_attrs(changes)
        for text in warnings:
            self._warn(text)
        return replace(result, nodes={**result.nodes, move.target: array, **nodes})

    def _name_the_rest(self, result: Dataset, file: Source, path: str) -> None:
        absent = _needed(file.dataset, path) - self._present(result, file.dataset, path)
        if absent and self._has_steps and file.dataset.arrays[path].ndim > 1:
            absent -= placed_by_coordinates(file, path, self._format.holds_maps)[1]
        if absent:
            can_follow = self._format.follows_cf and not self._target.name and not self._has_steps
            remedy = f"; to keep them, give {EXTRACT(path)} in place of :{path}"
            self._warn(
                f"left out, since only {path} is taken from {file.label}: "
                f"{listing(sorted(absent))}{remedy if can_follow else ''}."
            )

    def _present(self, result: Dataset, dataset: Dataset, path: str) -> set[str]:
        """Those of the arrays that `path` needs which the target gets, or has already."""
        target = self._target
        can_have = target.name and target.may_exist

        def is_present(name: str) -> bool:
            place = replace(target, name=join(parent(target.name or ""), name))
            return name in result.arrays or bool(can_have and self._format.has_array(place))

        return {other for other in _needed(dataset, path) if is_present(leaf(other))}

    def _without_references(
        self, result: Dataset, move: Move, dataset: Dataset, path: str
    ) -> Dataset:
        """The result whose array refers only to arrays that the target has."""
        if not _needed(dataset, path):
            return result
        kept = {path, *self._present(result, dataset, path)}
        changes = references.rewritten(Renaming(dataset, {each: each for each in kept}), path)
        array, before = result.arrays[move.target], dataset.arrays[path].attrs
        own = {key: new for key, new in changes.items() if _is_as_before(key, array.attrs, before)}
        array = array.with_attrs(own)
        return result.updated({move.target: array}) if own else result


def _may_have_coordinates(info: ArrayInfo) -> bool:
    """Whether an array's axes or attributes may name other arrays of its file."""
    return any(info.names) or any(
        key in references.SUPPORT or references.is_link(key) for key in info.attrs
    )


def _needed(dataset: Dataset, path: str) -> set[str]:
    return (dataset.relations.with_needed({path}) & dataset.arrays.keys()) - {path}


def _is_as_before(key: str, attrs: Mapping[str, object], before: Mapping[str, object]) -> bool:
    return isinstance(attrs.get(key), str) and attrs[key] == before[key]
