"""Several sources as one: stacked along a new first axis, or joined along one that they have."""

from __future__ import annotations

import contextlib
import copy
import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tpose import formats
from tpose.core.access import LazyArray
from tpose.core.errors import TposeError
from tpose.core.frozen import frozen, replace
from tpose.core.model import ancestors
from tpose.core.model import join as join_path
from tpose.core.sizes import MIB
from tpose.datasets.compare.agreement import UnscaledError, is_number
from tpose.datasets.globs import natural_key
from tpose.datasets.join import Opening, ordering
from tpose.datasets.join.axes import Join
from tpose.datasets.join.description import Description
from tpose.datasets.join.helpers import OpenOne, inspections
from tpose.datasets.join.inspection import Inspector, is_coordinate
from tpose.datasets.join.parts import MOST_OPEN, OpenSources, Visit
from tpose.datasets.join.reader import joined
from tpose.datasets.join.survey import JoinSurvey
from tpose.datasets.steps import with_steps
from tpose.datasets.tree import Branch
from tpose.datasets.unpack import Packing
from tpose.formats.base import Reading, Source
from tpose.storage.locations import Location

_USUAL_MEMORY = 192 * MIB  # that is free while sources are opened, if no cap binds this process
_MOST_KEPT = 256 * MIB


@frozen
class _Joined(Source):
    """A join, which can be opened `again` without another look at its sources."""

    again: Callable[[], Source] | None = None


class OpenJoin:
    """Checks every source before any work starts, on up to `cores`, and keeps only a few open.

    The first source, after sorting, gives the attributes, the order of axes, the chunks, the units
    of time and the arrays that are written once.
    """

    def __init__(
        self,
        locations: Sequence[Location],
        open_one: OpenOne,
        join: Join,
        reading: Reading,
        opening: Opening | None = None,
        cores: int = 1,
    ) -> None:
        self._open_one, self._join, self._reading = open_one, join, reading
        self._closing = contextlib.ExitStack()
        self._latest: dict[str, LazyArray] = {}
        self._order_warnings: list[str] = []
        self._order: list[int] = []
        self._opened_first: Source | None = None
        self._branches: dict[Location, Callable[[], Source]] = {}
        try:
            survey = self._survey_with_retyping(locations, opening, cores)
            self._open_sources(survey.visits, is_fresh=True)
            whole = Description(self._first.dataset, survey, self._sources)
            self.dataset, self._joined = whole.dataset, whole.joined
            self._footprints = tuple(survey.footprints)
            self._order_warnings += self._disorder(survey)
            self._warnings = [*self._order_warnings, *whole.warnings]
        except BaseException:
            self.close()
            raise

    def source(self) -> Source:
        """As a job takes it."""
        return _Joined(
            self.location,
            self.dataset,
            array=self._array,
            # Not those of the locations: there may be millions, and `Task.of` has guarded them.
            footprints=lambda: self._footprints,
            fingerprint=self._fingerprint,
            close=self.close,
            warnings=self._warnings,
            stored_bytes=lambda name: (
                self._joined[name].stored_bytes if name in self._joined else 0
            ),
            joined_with=sum(_count(each.location) for each in self._sources.visits) - 1,
            again=self._again,
        )

    def _open_sources(self, visits: Sequence[Visit], *, is_fresh: bool) -> None:
        """Joins within another share the files that may be open, or the numbers would multiply."""
        most = max(1, MOST_OPEN // self._join.peers)
        self._sources = OpenSources(visits, self._reopen, most, is_fresh=is_fresh)
        self._closing.callback(self._sources.close)

    def _again(self) -> Source:
        other = copy.copy(self)
        other._closing, other._latest = contextlib.ExitStack(), {}
        other._open_sources(self._sources.visits, is_fresh=False)
        other._opened_first = None
        return other.source()

    def _reopen(self, location: Location) -> Source:
        again = self._branches.get(location) if isinstance(location, Branch) else None
        return again() if again else self._open_one(location)

    def _open_noted(self, location: Location) -> Source:
        source = self._open_one(location)
        if isinstance(source, _Joined) and source.again:
            self._branches[location] = source.again
        return source

    @property
    def _first(self) -> Source:
        if self._opened_first is None:
            self._opened_first = self._reopen(self.location)
            self._closing.callback(self._opened_first.close)
            self._sources.visits[0].version.check(self._opened_first.fingerprint())
        return self._opened_first

    def _survey_with_retyping(
        self, locations: Sequence[Location], opening: Opening | None, cores: int
    ) -> JoinSurvey:
        """Start again whenever `--unpack` turns out to reach an array in only some sources."""
        open_one, types = self._open_one, dict[str, np.dtype[Any]]()
        while True:
            try:
                return self._survey_in_order(locations, opening, cores)
            except UnscaledError as error:
                if error.types.keys() <= types.keys():
                    raise TposeError(error.cause, error.remedy) from None
                types |= error.types
                self._open_one = functools.partial(_retyped, open_one, dict(types))

    def _survey_in_order(
        self, locations: Sequence[Location], opening: Opening | None, cores: int
    ) -> JoinSurvey:
        inspector, join, beside = self._inspector(locations), self._join, None
        if join.sort and not inspector.coordinate:
            beside = self._coordinate_beside(inspector)
            locations = self._presorted(beside, locations, opening, cores)
            inspector = self._inspector(locations)
        survey = self._survey(inspector, locations, opening, cores)
        if join.sort and beside is None and (spans := survey.spans()):
            try:
                self._order = ordering.coordinate_order(*spans, _labels(survey))
            except ordering.TieError:
                if inspector.coordinate or not join.like_first:
                    raise
        return survey if self._order == sorted(self._order) else self._sorted(survey)

    def _open_first(self, location: Location) -> None:
        self._closing.close()
        self.location, self._opened_first = location, self._open_noted(location)
        self._closing.callback(self._first.close)

    def _inspector(self, locations: Sequence[Location]) -> Inspector:
        self._open_first(locations[0])
        return Inspector(
            self._first, self._join, self._memory()[0] // (len(locations) * self._join.peers)
        )

    def _memory(self) -> tuple[int, int]:
        """A third of the free memory is for what is kept of the sources, the rest for helpers."""
        memory = _USUAL_MEMORY if self._reading.memory is None else self._reading.memory
        kept = max(MIB, min(_MOST_KEPT, memory // 3))
        return kept, memory - kept

    def _presorted(
        self,
        path: str | None,
        locations: Sequence[Location],
        opening: Opening | None,
        cores: int,
    ) -> list[Location]:
        """Sort sources that hold no coordinate: by the one at `path` in their files, or by name."""
        if path is None:
            return sorted(locations, key=lambda each: natural_key(str(each.absolute())))
        beside = [replace(each, name=path) for each in locations]
        join = Join(0, sort=True)
        other = OpenJoin(beside, self._open_one, join, self._reading, opening, cores)
        with contextlib.closing(other):
            self._order_warnings = other._order_warnings
            return [locations[number] for number in other._order or range(len(locations))]

    def _coordinate_beside(self, inspector: Inspector) -> str | None:
        """For `day.nc:tas`, the path of `time` in that file."""
        name, expected = self.location.name, inspector.expected[0]
        if not name or self._join.axis is None or expected.axis is None:
            return None
        if not (axis := expected.info.names[expected.axis]):
            return None
        with contextlib.closing(self._open_one(replace(self.location, name=None))) as whole:
            arrays = whole.dataset.arrays
        paths = (join_path(group, axis) for group in reversed(ancestors(name)))
        return next((p for p in paths if p in arrays and is_coordinate(p, arrays[p])), None)

    def _survey(
        self,
        inspector: Inspector,
        locations: Sequence[Location],
        opening: Opening | None,
        cores: int,
    ) -> JoinSurvey:
        survey, nbytes = JoinSurvey(inspector), sum(each.info.nbytes for each in inspector.expected)
        is_nested = isinstance(locations[0], Branch)  # a helper could not hand back its joins
        open_one, cores = (self._open_noted, 1) if is_nested else (self._open_one, cores)
        every = inspections(inspector, self._first, locations, open_one, cores, self._memory()[1])
        with contextlib.closing(every):
            for number, findings in enumerate(every, 1):
                survey.add(findings)
                if opening:
                    opening(number, len(locations), nbytes)
        return survey

    def _sorted(self, survey: JoinSurvey) -> JoinSurvey:
        """The survey as if the sources had been given in their order."""
        survey.reorder(self._order)
        if survey.inspector.grows:  # such metadata is collected in the order of the visits
            locations = [visit.location for visit in survey.visits]
            return self._survey(self._inspector(locations), locations, None, 1)
        if self._order[0]:
            self._open_first(survey.visits[0].location)
            survey.visits[0].version.check(self._first.fingerprint())
        return survey

    def _disorder(self, survey: JoinSurvey) -> list[str]:
        labels, is_sorted = _labels(survey), self._join.sort
        is_placed = survey.inspector.coordinate or not self._join.like_first
        if is_placed and (spans := survey.spans()):
            return ordering.coordinate_warning(*spans, labels, is_sorted=is_sorted)
        return [] if is_sorted else ordering.name_warning(labels)

    def _array(self, name: str) -> LazyArray:
        if name not in self._joined:
            return self._first.array(name)
        if name not in self._latest:  # arrays are read in turn, and may hold scratch
            self._latest = {name: joined(self._sources, self._joined[name], self._reading.scratch)}
        return self._latest[name]

    def _fingerprint(self) -> str:
        # Arrays that are written once are read from `_first`, which stays open throughout.
        first = self._opened_first
        fingerprint = self._sources.fingerprint(first.fingerprint() if first else None)
        if not self._join.sort:
            return fingerprint
        return hashlib.sha256(f"{fingerprint} sorted as {self._order}".encode()).hexdigest()

    def close(self) -> None:
        """Release every source that is open."""
        self._latest = {}
        self._closing.close()


def _count(location: Location) -> int:
    return sum(map(_count, location.members)) if isinstance(location, Branch) else 1


def _labels(survey: JoinSurvey) -> list[str]:
    return [str(visit.location) for visit in survey.visits]


def _retyped(open_one: OpenOne, types: Mapping[str, np.dtype[Any]], location: Location) -> Source:
    """A source in which these arrays have the types that `--unpack` gives them in other sources."""
    source = open_one(location)
    arrays, is_netcdf = source.dataset.arrays, formats.traits(source.dataset).dimensions
    unscaled = {
        id(info): types[name]
        for name, info in arrays.items()
        if name in types and not info.changed and is_number(info)
    }
    return with_steps(
        source,
        lambda info, _: (
            Packing.of(info, unscaled[id(info)], is_netcdf=is_netcdf)
            if id(info) in unscaled
            else None
        ),
    )
