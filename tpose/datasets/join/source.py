"""Several sources as one: stacked along a new first axis, or joined along one that they have."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tpose.core.access import Reader
from tpose.core.errors import listing
from tpose.core.model import ArrayInfo, Dataset, Extra, Group, Node, ancestors
from tpose.core.model import join as join_path
from tpose.core.sizes import MIB
from tpose.datasets import conventions
from tpose.datasets.conventions.cf_references import BOUNDS, find, named_by
from tpose.datasets.globs import natural_key
from tpose.datasets.join import Opening, ordering, times
from tpose.datasets.join.axes import Join
from tpose.datasets.join.fitting import with_new_axis, with_widest_strings
from tpose.datasets.join.helpers import OpenOne, inspections
from tpose.datasets.join.inspection import Inspector, is_coordinate
from tpose.datasets.join.parts import OpenSources, Part
from tpose.datasets.join.reader import JoinedArray, joined_reader
from tpose.datasets.join.rebased import rebase
from tpose.datasets.join.survey import Member, Survey
from tpose.formats.base import Reading, Source
from tpose.storage.locations import Location

_USUAL_MEMORY = 192 * MIB  # that is free while sources are opened, if no cap binds this process
_MOST_KEPT = 256 * MIB
_DURATION = "time_coverage_duration"


class JoinedSource(Source):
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
        self._readers: dict[tuple[str, bool], Reader] = {}
        self._order_warnings: list[str] = []
        try:
            inspector = self._inspector(locations)
            if join.sort and not inspector.coordinate:
                locations = self._presorted(inspector, locations, opening, cores)
                inspector = self._inspector(locations)
            survey = self._survey(inspector, locations, opening, cores)
            self._order = ordering.coordinate_order(survey.comparable_spans()) if join.sort else []
            if self._order != sorted(self._order):
                survey = self._sorted(survey)
            self._sources = OpenSources(survey.visits, open_one)
            self._closing.callback(self._sources.close)
            left_out = survey.conclude()
            self._members = {_first_name(each): each for each in survey.members}
            self.dataset = _with_coverage(self._describe(survey.inspector, left_out), survey)
            self._order_warnings += self._disorder(survey)
            self._warnings = [*self._order_warnings, *survey.warnings]
            self._drop_stale_duration(survey)
            self._warn_of_differences(survey, left_out)
        except BaseException:
            self.close()
            raise

    def _open_first(self, location: Location) -> None:
        self._closing.close()
        self.location, self._first = location, self._open_one(location)
        self._closing.callback(self._first.close)

    def _inspector(self, locations: Sequence[Location]) -> Inspector:
        self._open_first(locations[0])
        return Inspector(self._first, self._join, self._memory()[0] // len(locations))

    def _memory(self) -> tuple[int, int]:
        """A third of the free memory is for what is kept of the sources, the rest for helpers."""
        memory = _USUAL_MEMORY if self._reading.memory is None else self._reading.memory
        kept = max(MIB, min(_MOST_KEPT, memory // 3))
        return kept, memory - kept

    def _presorted(
        self,
        inspector: Inspector,
        locations: Sequence[Location],
        opening: Opening | None,
        cores: int,
    ) -> list[Location]:
        """Sort sources that hold no coordinate: by one beside them in their files, or by name."""
        if (path := self._coordinate_beside(inspector)) is None:
            return sorted(locations, key=lambda each: natural_key(str(each.absolute())))
        beside = [replace(each, name=path) for each in locations]
        join = Join(0, sort=True)
        joined = JoinedSource(beside, self._open_one, join, self._reading, opening, cores)
        with contextlib.closing(joined):
            self._order_warnings += joined._order_warnings
            return [locations[number] for number in joined._order or range(len(locations))]

    def _coordinate_beside(self, inspector: Inspector) -> str | None:
        """For `day.nc:tas`, the path of `time` in that file."""
        name, expected = self.location.name, inspector.expected[0]
        if not name or self._join.axis is None or expected.axis is None:
            return None
        if not (axis := expected.info.names[expected.axis]):
            return None
        with contextlib.closing(self._open_one(replace(self.location, name=None))) as whole:
            arrays = conventions.with_names(whole.dataset).arrays
        paths = (join_path(group, axis) for group in reversed(ancestors(name)))
        return next((p for p in paths if p in arrays and is_coordinate(p, arrays[p])), None)

    def _survey(
        self,
        inspector: Inspector,
        locations: Sequence[Location],
        opening: Opening | None,
        cores: int,
    ) -> Survey:
        survey, nbytes = Survey(inspector), sum(each.info.nbytes for each in inspector.expected)
        every = inspections(
            inspector, self._first, locations, self._open_one, cores, self._memory()[1]
        )
        with contextlib.closing(every):
            for number, findings in enumerate(every, 1):
                survey.add(findings)
                if opening:
                    opening(number, len(locations), nbytes)
        return survey

    def _sorted(self, survey: Survey) -> Survey:
        """The survey as if the sources had been given in their order."""
        survey.reorder(self._order)
        if survey.inspector.grows:  # such metadata is collected in the order of the visits
            locations = [visit.location for visit in survey.visits]
            return self._survey(self._inspector(locations), locations, None, 1)
        if self._order[0]:
            self._open_first(survey.visits[0].location)
            survey.visits[0].check(self._first.fingerprint())
        return survey

    def _describe(self, inspector: Inspector, left_out: list[str]) -> Dataset:
        model = inspector.comparable(conventions.with_names(self._first.dataset))
        for metadata in inspector.growing:
            model = metadata.joined(model)
        model, is_alone = inspector.wanted(model), inspector.roles.is_alone
        nodes: dict[str, Node] = {
            name: node
            for name, node in model.nodes.items()
            if name in self._members or not (is_alone or isinstance(node, ArrayInfo))
        }
        self._joined = {
            name: self._joined_array(member, model.arrays[name], member.axis)
            for name, member in self._members.items()
            if member.axis is not None
        }
        self._rebase_times(model)
        for name, joined in self._joined.items():
            nodes[name] = replace(joined.info, scales=None) if is_alone else joined.info
            for scale in joined.info.scales[joined.axis] if joined.info.scales else ():
                if isinstance(nodes.get(scale), Extra):
                    del nodes[scale]  # a bare dimension is made again, at its new length
        for name, node in nodes.items() if left_out else ():
            if isinstance(node, ArrayInfo):
                nodes[name] = _without_references(model, name, node, left_out)
        return replace(model, nodes=nodes)

    def _joined_array(self, member: Member, first: ArrayInfo, axis: int) -> JoinedArray:
        """`axis` counts in the source that was inspected first, which sorting may have moved."""
        names = member.expected.info.names
        if first.ndim < len(names):
            first, axis = with_new_axis(first, names[axis]), 0
        elif first.names != names:
            axis = first.names.index(names[axis])
        limits = first.limits
        if limits and limits[axis]:  # an unlimited axis stays unlimited
            limits = _with(limits, axis, member.length)
        info = replace(
            member.with_ranges(first),
            shape=_with(first.shape, axis, member.length),
            limits=limits,
            changed=member.changed,
        )
        info = with_widest_strings(info, dict.fromkeys(part.layout.dtype for part in member.parts))
        return JoinedArray(info, axis, member.parts)

    def _rebase_times(self, model: Dataset) -> None:
        """Give each array of times one encoding, together with its bounds."""
        timed = {name: each.parts for name, each in self._joined.items() if each.parts[0].time}
        bounds = {name: list(named_by(model, name, *BOUNDS)) for name in timed}
        for name in sorted(timed, key=lambda name: not bounds[name]):
            family = {each: timed.pop(each) for each in (name, *bounds[name]) if each in timed}
            if all(map(_is_uniform, family.values())):
                continue
            for path, rebased in rebase(self._sources, family).items():
                info, axis = self._joined[path].info, self._joined[path].axis
                if rebased.changes_numbers:
                    info = times.rebased_info(info, rebased.time, rebased.dtype)
                self._joined[path] = JoinedArray(info, axis, rebased.parts, rebased.time)

    def _disorder(self, survey: Survey) -> list[str]:
        labels, is_sorted = [str(visit.location) for visit in survey.visits], self._join.sort
        if coordinate := survey.inspector.coordinate:
            spans = survey.comparable_spans()
            return ordering.coordinate_warning(coordinate.name, spans, labels, is_sorted=is_sorted)
        return [] if is_sorted else ordering.name_warning(labels)

    def _drop_stale_duration(self, survey: Survey) -> None:
        """Every daily file says that it lasts "P1D", which is not true of the record."""
        root, coordinate = self.dataset.nodes.get(""), survey.inspector.coordinate
        is_longer = len(survey.visits) > 1 and (
            len(set(survey.coverages)) > 1 or (coordinate is not None and coordinate.time)
        )
        if isinstance(root, Group) and _DURATION in root.attrs and is_longer:
            attrs = {key: value for key, value in root.attrs.items() if key != _DURATION}
            self.dataset = self.dataset.updated({"": replace(root, attrs=attrs)})
            survey.varying.pop(_DURATION, None)
            self._warnings.append(f"{_DURATION} describes one source only, and is left out.")

    def _warn_of_differences(self, survey: Survey, left_out: list[str]) -> None:
        if left_out:
            self._warnings.append(
                f"coordinates that differ between the sources are left out: {listing(left_out)}."
            )
        if survey.geometry_warning:
            self._warnings.append(f"{survey.geometry_warning}; that of {self.location} is kept.")
        if varying := listing(list(survey.varying)):
            self._warnings.append(
                f"attributes vary ({varying}); those of {self.location} are kept."
            )

    @property
    def label(self) -> str:
        return f"{self.location} and {len(self._sources.visits) - 1} more"

    @property
    def warnings(self) -> list[str]:
        return self._warnings

    def reader(self, name: str, *, by_library: bool = False) -> Reader:
        if name not in self._joined:
            return self._first.reader(name, by_library=by_library)
        if (name, by_library) not in self._readers:  # arrays are read in turn, and may hold scratch
            scratch = self._reading.scratch
            reader = joined_reader(
                self._sources, self._joined[name], scratch, by_library=by_library
            )
            self._readers = {(name, by_library): reader}
        return self._readers[name, by_library]

    def other_files(self, name: str) -> list[str]:
        return list(self._members[name].other_files)

    def stored_bytes(self, name: str) -> int:
        return self._joined[name].stored_bytes if name in self._joined else 0

    def fingerprint(self) -> str:
        # Arrays that are written once are read from `_first`, which stays open throughout.
        fingerprint = self._sources.fingerprint(first=self._first.fingerprint())
        if not self._join.sort:
            return fingerprint
        return hashlib.sha256(f"{fingerprint} sorted as {self._order}".encode()).hexdigest()

    def close(self) -> None:
        self._readers = {}
        self._closing.close()


def _is_uniform(parts: list[Part]) -> bool:
    return len({(part.time, part.layout.dtype.str[1:]) for part in parts}) == 1


def _first_name(member: Member) -> str:
    return member.parts[0].layout.name if member.parts else member.expected.name


def _with_coverage(dataset: Dataset, survey: Survey) -> Dataset:
    """The dataset with the times that all sources cover, which then count as varying no more."""
    root, coverage = dataset.nodes.get(""), survey.coverage()
    if not isinstance(root, Group) or not coverage:
        return dataset
    for key in coverage:
        survey.varying.pop(key, None)
    changes = {key: value for key, value in coverage.items() if root.attrs[key] != value}
    return dataset.updated({"": replace(root, attrs={**root.attrs, **changes})})


def _without_references(model: Dataset, name: str, info: ArrayInfo, gone: list[str]) -> ArrayInfo:
    """An array that no longer lists the coordinates which were left out."""
    attrs = dict(info.attrs)
    for key in ("coordinates", *BOUNDS):
        words = attrs[key].split() if isinstance(attrs.get(key), str) else []
        if (kept := [word for word in words if find(model, name, word) not in gone]) != words:
            attrs[key] = " ".join(kept)
            if not kept:
                del attrs[key]
    scales = (
        tuple(tuple(s for s in axis if s not in gone) for axis in info.scales)
        if info.scales
        else None
    )
    return replace(info, attrs=attrs, scales=scales)


def _with(values: tuple[Any, ...], axis: int, value: Any) -> tuple[Any, ...]:
    return (*values[:axis], value, *values[axis + 1 :])
