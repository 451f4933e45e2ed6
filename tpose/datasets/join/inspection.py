"""Checks one source of a join against the first, and notes what it takes to read its parts.

What is found in a source depends on no other source but the first, so several processes can share
the work (see `helpers.py`).
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tpose import formats
from tpose.arrays.in_memory import InMemory
from tpose.arrays.indexed import indexed
from tpose.core.access import LazyArray, as_bytes
from tpose.core.box import size_of
from tpose.core.frozen import frozen, replace
from tpose.core.model import ArrayInfo, Dataset
from tpose.core.sizes import KIB
from tpose.datasets.compare import times
from tpose.datasets.compare.agreement import Pair, agree, digest, is_number, pieces
from tpose.datasets.compare.fitting import new_first_axis, with_new_axis
from tpose.datasets.join.axes import Join, roles, scalar_named
from tpose.datasets.join.companions import find_companions
from tpose.datasets.join.ordering import Span
from tpose.datasets.join.parts import Part, PartStorage, Visit
from tpose.datasets.join.placements import Labels
from tpose.datasets.select.named_arrays import extracted, only_array, subset
from tpose.datasets.unpack import valid_limits
from tpose.formats.base import Located, Source
from tpose.formats.file_source import ByteRun
from tpose.formats.twins import Original
from tpose.metadata import conventions
from tpose.metadata.cf.quantities import ATTRIBUTES, RANGES
from tpose.metadata.cf.references import named_by
from tpose.storage.identity import Footprint, Role
from tpose.storage.locations import Location

_TINY = 256  # bytes of values that take no more memory than their place in the file would
_SMALL = 64 * KIB  # values that are kept as well, if there is room
_PART = 100  # bytes of memory for a `Part` itself

COVERAGE = ("time_coverage_start", "time_coverage_end")
"""The attributes by which ACDD gives the times that a whole file covers."""


@frozen
class Expected:
    """An array of the first source.

    It has an `axis` if it may be joined, and a `digest` if it may be written once. With both, that
    depends on whether it differs between the sources.
    """

    name: str
    info: ArrayInfo  # with the joined axis, if that is new
    axis: int | None
    time: times.TimeEncoding | None
    digest: bytes | None


class Finding(NamedTuple):
    """What one source has for an expected array."""

    differs: bool  # from the first source's values, where those have a digest
    part: Part | None = None  # this and the rest only for an array that may be joined
    labels: Labels = Labels(0, None, None)
    span: Span | None = None  # of the coordinate of that axis
    ranges: Mapping[str, Any] | None = None  # such as `valid_range`
    changed: str | None = None  # as in `ArrayInfo`


class Findings(NamedTuple):
    """All that a join keeps of one source."""

    visit: Visit
    arrays: list[Finding]  # in the order of `Inspector.expected`
    first_lengths: dict[str, int]  # of the arrays that matter to companions
    warnings: Sequence[str]
    varying: list[str]  # attributes, as a message names them
    coverage: tuple[str, str] | None  # see `COVERAGE`
    footprints: list[Footprint]  # what it reads beyond its own location


class Inspector:
    """Learns from `first` what is expected. The parts of a source may take `room` bytes."""

    def __init__(self, first: Source, join: Join, room: int) -> None:
        self.join, self.label, self.room = join, str(first.location), room
        self._first, model = first, first.dataset
        self.roles = roles(self.wanted(model) if join.axis is None else model, join, self.label)
        axes = dict(self.roles.axes)
        for name in _broadcast(model, axes):
            del axes[name]
        self.growing = conventions.join(model, axes)
        self.model = self.comparable(model)
        self.grows = any(self.model.nodes[name] is not node for name, node in model.nodes.items())

        names = list(axes if self.roles.is_alone else self.wanted(model).arrays)
        # Coordinates come first, since a difference there explains those of other arrays.
        names.sort(key=lambda name: not model.arrays[name].is_own_axis(name))
        companions = find_companions(model, axes, self.roles.guessed)
        self.companions = {name: companions[name] for name in names if name in companions}
        self._measured = [*self.companions, *axes] if self.companions else []
        # A lone array may have another name in each source.
        self._is_lone = len(model.arrays) == len(axes) == 1
        self._is_lone |= self.roles.is_alone and not join.extract
        encodings = times.time_encodings(model)
        self._coordinates = {n for n in names if is_coordinate(n, model.arrays[n])}
        self._coordinates |= model.relations.coordinates
        self.expected = [self._expected(first, name, axes, encodings.get(name)) for name in names]
        self.coordinate = next(filter(self._is_coordinate, self.expected), None)
        mappings = {path for name in names for path in named_by(model, name, "grid_mapping")}
        self._mappings = [] if join.like_first else [name for name in names if name in mappings]
        self._has_times = any(each.time for each in self.expected)
        self._keepable = min(_SMALL, room // (2 * len(names)))
        self._differing: set[str] = set()  # known already, so their values need no more reading
        self._latest: tuple[Original, Findings] | None = None  # that may have twins

    def wanted(self, dataset: Dataset) -> Dataset:
        """The part of a source that `--extract` leaves."""
        globs = self.join.extract
        return subset(dataset, extracted(dataset, globs, self.label)) if globs else dataset

    def _expected(
        self, first: Source, name: str, axes: dict[str, int | None], time: times.TimeEncoding | None
    ) -> Expected:
        info = self.model.arrays[name]
        own = None if name in axes else digest(_quickest(first, name), info.dtype)
        may_gain = name in self.roles.auxiliary and name not in axes and name not in self.companions
        if self.join.like_first and info.ndim and not time and name in self._coordinates:
            may_gain = False
        if may_gain or axes.get(name, 0) is None:
            return Expected(name, with_new_axis(info, self.roles.name), 0, time, own)
        axis = 0 if name in self.companions else axes.get(name)
        return Expected(
            name, info, axis, time if axis is not None or name in self._coordinates else None, own
        )

    def _is_coordinate(self, expected: Expected) -> bool:
        is_joined = self.join.axis is not None and expected.axis is not None
        return is_joined and is_coordinate(expected.name, expected.info)

    def comparable(self, dataset: Dataset) -> Dataset:
        """A source without the metadata that grows in a join, and so may differ."""
        for metadata in self.growing:
            dataset = metadata.hidden(dataset)
        return dataset

    def inspect(self, location: Location, source: Source) -> Findings:
        """Refuse a source that cannot be joined with the first."""
        visit = Visit.of(location, source)
        dataset, label = source.dataset, str(location)
        for metadata in self.growing if self.grows else ():
            metadata.add(dataset)
        pair = Pair(self.model, self.comparable(dataset), f"{self.label} and {label}")
        lone_name = only_array(dataset, label) if self._is_lone else None
        # In netCDF a name says what is measured, so it counts even for a lone array.
        if not self._is_lone or formats.traits(self.model).dimensions:
            if self.coordinate and self.coordinate.name not in dataset.arrays:
                raise pair.mismatch(f"do not both have the coordinate {self.coordinate.name}")
            pair.check_names([each.name for each in self.expected] if self.join.extract else None)
        pair.check_projections(self._mappings)
        encodings = times.time_encodings(dataset) if self._has_times else {}
        looking = _Looking(source, visit, pair, self.room, pair.varying_group_attributes())
        arrays = []
        for expected in self.expected:
            own = expected.name if lone_name is None else lone_name
            arrays.append(self._finding(expected, own, encodings.get(own), looking))
        if self.roles.is_new and (axis := self.roles.name):
            self._check_steps(axis, arrays, pair, label)
        visit.version.check(source.fingerprint())  # values were read from the source just now
        shapes = ((n, dataset.arrays[n].shape) for n in self._measured if n in dataset.arrays)
        lengths = {name: shape[0] for name, shape in shapes if shape}
        findings = Findings(
            visit,
            arrays,
            lengths,
            source.warnings,
            looking.varying,
            _coverage(dataset),
            _beyond(source),
        )
        if source.may_have_twins and not self.grows and source is not self._first:
            self._note_original(source, findings)
        return findings

    def _note_original(self, source: Source, findings: Findings) -> None:
        """A twin may have other values in those arrays that the inspection has not read."""
        runs = [
            (part.kept, part.layout.info.nbytes)
            for expected, found in zip(self.expected, findings.arrays, strict=True)
            if expected.digest is None and expected is not self.coordinate
            if (part := found.part) and isinstance(part.kept, ByteRun)
        ]
        if original := Original.of(source, runs, findings.visit.fingerprint):
            self._latest = original, findings

    def of_twin(self, location: Location) -> Findings | None:
        """The findings for a twin of a source that was inspected; see `formats/twins.py`."""
        if not self._latest:
            return None
        original, findings = self._latest
        is_alike = type(location) is type(findings.visit.location)  # a `Branch` has a path too
        if not (is_alike and (twin := original.twin(location))):
            return None
        file, fingerprint = twin
        file.close()
        visit = findings.visit._replace(location=location, fingerprint=fingerprint)
        return findings._replace(visit=visit)

    def _check_steps(self, axis: str, arrays: list[Finding], pair: Pair, label: str) -> None:
        """Where the first source has a scalar, another may have an axis, but then throughout."""
        both = zip(self.expected, arrays, strict=True)
        if len({found.labels.length for each, found in both if each.info.names[:1] == (axis,)}) > 1:
            raise pair.mismatch(f"differ in which arrays have {axis}", f"Give {label} first.")

    def _finding(
        self, expected: Expected, own: str, time: times.TimeEncoding | None, looking: _Looking
    ) -> Finding:
        source, pair, name, axis = looking.source, looking.pair, expected.name, expected.axis
        info, time = pair.other.arrays[own], time if expected.time else None
        is_exempt = self.join.like_first and axis is None and name in self._coordinates
        lacks_axis = self._lacks_axis(expected, info, pair.other)
        fitting, order = pair.fitted(name, expected.info, info, axis, lacks_axis=lacks_axis)
        pair.check_shape(name, expected.info, fitting, axis)
        if expected.time and time:
            pair.check_times(name, expected.time, time)
        else:
            pair.check_items(name, expected.info, fitting, axis)
        if not self.join.like_first:
            pair.check_place(name, expected.info, fitting, axis)
        differs = name in self._differing
        if expected.digest is not None and not differs and not is_exempt:
            differs = fitting.shape != expected.info.shape or not self._has_same_values(
                expected, indexed(_quickest(source, own), order), time
            )
        if differs:
            self._differing.add(name)
            if axis is None:
                raise pair.other_values(name, is_coordinate=name in self._coordinates)
        # Where the labels differ, so do the attributes that hold them; those are written anew.
        if (fitting.placement, fitting.quantity) == (
            expected.info.placement,
            expected.info.quantity,
        ):
            looking.varying += pair.varying_attributes(
                name, own, _OF_JOINED if axis is not None else ATTRIBUTES
            )
        if axis is None:
            return Finding(differs)
        # Most auxiliary coordinates turn out to be written once, and are then not read again.
        is_needed = differs or expected.digest is None or name in self.companions
        is_read = not (self.join.extends and source is self._first)
        is_needed = is_needed and is_read
        kept, span = self._kept(own, info, looking) if is_needed else None, None
        if expected is self.coordinate and is_read:
            reader = InMemory(kept, info) if isinstance(kept, bytes) else source.array(own)
            span = Span.of(values.view(info.dtype).ravel() for values in pieces(reader))
        ranges = {key: info.attrs[key] for key in RANGES if key in info.attrs} or None
        is_sparse = kept is None and is_needed and _is_sparse(source, own, info)
        valid = valid_limits(info) if ranges else (None, None)
        part = Part(PartStorage.of(own, info), kept, time, is_sparse, valid)
        length = self._steps(name, pair.other) if lacks_axis else fitting.shape[axis]
        labels = Labels(length, fitting.placement, fitting.quantity)
        return Finding(differs, part, labels, span, ranges, info.changed)

    def _has_same_values(
        self, expected: Expected, array: LazyArray, time: times.TimeEncoding | None
    ) -> bool:
        """Whether an array equals the first source's; for a coordinate, within the tolerance."""
        if time == expected.time and digest(array, expected.info.dtype) == expected.digest:
            return True
        stored = self.model.arrays[expected.name]
        if expected.name not in self._coordinates or not (
            is_number(stored) and is_number(array.info)
        ):
            return False
        first = _quickest(self._first, expected.name)
        if stored.ndim < array.info.ndim:
            first = indexed(first, new_first_axis(stored.ndim))
        return agree(first, array, expected.time, time)

    def _steps(self, name: str, dataset: Dataset) -> int:
        """The number of positions along the joined axis for which an array that lacks it holds."""
        leader, axis = dataset.arrays.get(self.roles.auxiliary.get(name, name)), self.roles.name
        return (
            leader.shape[leader.names.index(axis)]
            if leader and axis and axis in leader.names
            else 1
        )

    def _lacks_axis(self, expected: Expected, info: ArrayInfo, dataset: Dataset) -> bool:
        """Whether a part is the same all along the joined axis, and so does without that axis."""
        if expected.axis is None:
            return False
        if self.join.axis is None:
            return True
        axis = expected.info.names[expected.axis]
        if axis is None or axis in info.names:
            return False
        is_optional = self.roles.is_new or expected.name in self.roles.auxiliary
        return is_optional or scalar_named(dataset, axis) is not None

    def _kept(self, name: str, info: ArrayInfo, looking: _Looking) -> bytes | Located | None:
        """The values of a part, or else its place in the file, for as long as there is room."""
        if looking.room <= 0 or info.dtype.hasobject:
            return None
        is_worth_locating = info.nbytes > _TINY and looking.visit.is_one_file
        if is_worth_locating and (located := looking.source.located(name)) is not None:
            looking.room -= _PART + located.memory
            return located
        if info.nbytes > max(_TINY, self._keepable):
            return None
        looking.room -= _PART + info.nbytes
        values = pieces(looking.source.array(name).second_opinion())
        return b"".join([bytes(as_bytes(each)) for each in values])


# Attributes that a join checks, or works out anew, and so does not report.
_OF_JOINED = (*ATTRIBUTES, "calendar", *RANGES)


@dataclass
class _Looking:
    """A source while it is inspected."""

    source: Source
    visit: Visit
    pair: Pair
    room: int  # that is left for its parts
    varying: list[str]


def _broadcast(dataset: Dataset, axes: Mapping[str, int | None]) -> set[str]:
    """The arrays that have length 1 along the joined axis and are broadcast over it."""
    lengths = {n: dataset.arrays[n].shape[axis] for n, axis in axes.items() if axis is not None}
    own = dataset.relations.broadcast.intersection(lengths)
    longest = max((length for name, length in lengths.items() if name not in own), default=1)
    return {name for name in own if lengths[name] == 1 < longest}


def is_coordinate(name: str, info: ArrayInfo) -> bool:
    """Whether an array is named after its one axis, and has values that can be sorted."""
    return info.is_own_axis(name) and info.dtype.kind in "iufmM" and not info.type_name


def _beyond(source: Source) -> list[Footprint]:
    own = f"{source.location.file_label}/"
    return [
        replace(each, role=Role.PART if each.role is Role.WHOLE else each.role, array=None)
        for each in source.footprints()
        if not f"{each.path}/".startswith(own)
    ]


def _coverage(dataset: Dataset) -> tuple[str, str] | None:
    start, end = map(dataset.attrs_of("").get, COVERAGE)
    return (start, end) if isinstance(start, str) and isinstance(end, str) else None


def _quickest(source: Source, name: str) -> LazyArray:
    """A format's own library reads a few values sooner than our readers can start."""
    array = source.array(name)
    return array.second_opinion() if array.info.nbytes <= _SMALL else array


def _is_sparse(source: Source, name: str, info: ArrayInfo) -> bool:
    """Whether chunks are absent from a part that is large enough to repay asking for them again."""
    if not info.chunks or info.dtype.hasobject or info.nbytes <= _SMALL:
        return False
    boxes = source.array(name).stored_boxes()
    return boxes is not None and sum(map(size_of, boxes)) < math.prod(info.shape)
