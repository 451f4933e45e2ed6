"""Adds up what was found in the sources of a join."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tpose.core.errors import TposeError, UsageError, listing
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo
from tpose.datasets.compare.agreement import LEAVE_OUT
from tpose.datasets.compare.labels import DifferenceError
from tpose.datasets.join.inspection import COVERAGE, Expected, Finding, Findings, Inspector
from tpose.datasets.join.ordering import Span
from tpose.datasets.join.parts import Part, PartStorage, Visit
from tpose.datasets.join.placements import Course, Labels
from tpose.metadata.cf.quantities import RANGES, numbers
from tpose.storage.identity import Footprint
from tpose.storage.locations import Location


@dataclass
class Member:
    """An expected array, with its parts so far. Without an `axis` it is written once."""

    expected: Expected
    axis: int | None
    differs: bool = False
    parts: list[Part] = field(default_factory=list)
    labels: list[Labels] = field(default_factory=list)  # of each part
    changed: str | None = None  # as in `ArrayInfo`, for any of its parts
    _layouts: dict[PartStorage, PartStorage] = field(default_factory=dict)
    _ranges: dict[str, Any] = field(default_factory=dict)

    def add(self, found: Finding) -> None:
        """Take the next source's part."""
        self.differs |= found.differs
        if found.part is None:
            return
        own = found.ranges or {}
        both = ((key, known) for key, known in self._ranges.items() if key in own)
        self._ranges = (
            {k: _widened(k, known, own[k]) for k, known in both} if self.parts else {**own}
        )
        # Equal layouts and parts become one object, since there may be millions.
        layout = found.part.layout
        part = found.part._replace(layout=self._layouts.setdefault(layout, layout))
        self.parts.append(self.parts[-1] if self.parts and self.parts[-1] == part else part)
        is_alike = self.labels and self.labels[-1] == found.labels
        self.labels.append(self.labels[-1] if is_alike else found.labels)
        self.changed = self.changed or found.changed

    def with_ranges(self, info: ArrayInfo) -> ArrayInfo:
        """The array with limits that hold for all its parts.

        netCDF4 masks what lies outside `valid_range`, so the first source's must not be kept.
        """
        keys = (key for key in info.attrs if key in self._ranges or key not in RANGES)
        return replace(info, attrs={key: self._ranges.get(key, info.attrs[key]) for key in keys})


def _widened(key: str, known: Any, given: Any) -> Any:
    mine, theirs = numbers(known), numbers(given)
    if mine is None or theirs is None or not mine.size or np.array_equal(mine, theirs):
        return known
    both = np.concatenate([mine, theirs])
    ends = {"valid_min": both.min(), "valid_max": both.max()}
    return ends.get(key, np.array(list(ends.values())))


class JoinSurvey:
    """Takes the findings of every source in turn, the first source's too."""

    def __init__(self, inspector: Inspector) -> None:
        self.inspector = inspector
        self.members = [Member(each, each.axis) for each in inspector.expected]
        self.visits: list[Visit] = []
        self._sets: dict[tuple[str, str | None], Location] = {}  # by set and array's name
        self._spans: list[Span | None] = []  # of the coordinate, if there is one
        self.coverages: list[tuple[str, str] | None] = []
        self.warnings: list[str] = []
        self.footprints: dict[Footprint, None] = {}
        self.varying: dict[str, None] = {}
        self.levels: list[str] = []  # the smaller ones of an image that is stacked
        if inspector.roles.is_alone and not inspector.join.extract:
            stacked = list(inspector.roles.axes)
            relations = inspector.model.relations
            alike = (p for e in relations.families if e.paths[0] in stacked for p in e.paths[1:])
            self.levels = [path for path in alike if path in relations.order_followers]
            if others := [n for n in inspector.model.arrays if n not in (*stacked, *self.levels)]:
                self.warnings.append(
                    f"only {listing(stacked)} is stacked; left out: {listing(others)}."
                )

    def add(self, findings: Findings) -> None:
        """Take the next source."""
        self._check_set(findings.visit)
        self.visits.append(findings.visit)
        self.coverages.append(findings.coverage)
        self.warnings += findings.warnings
        self.footprints |= dict.fromkeys(findings.footprints)
        self.varying |= dict.fromkeys(findings.varying)
        for member, found in zip(self.members, findings.arrays, strict=True):
            expected = member.expected
            member.add(found)
            if expected is self.inspector.coordinate:
                self._spans.append(found.span)
            if companion := self.inspector.companions.get(expected.name):
                companion.differs = member.differs
                companion.compare_lengths(findings.first_lengths, str(findings.visit.location))
                companion.check()

    def _check_set(self, visit: Visit) -> None:
        """A glob over the files of a set would bring the whole set once for each file."""
        if visit.file_set is None:
            return
        known = self._sets.setdefault((visit.file_set, visit.location.name), visit.location)
        if known != visit.location:
            raise UsageError(
                f"{known} and {visit.location} are files of one set, and each stands for it all.",
                "Name one file of each set; or add :pages to each, to join their own pages.",
            )

    def reorder(self, order: list[int]) -> None:
        """Put the sources with these numbers first, second, and so on."""
        self.visits = [self.visits[number] for number in order]
        self._spans = [self._spans[number] for number in order] if self._spans else []
        for member in self.members:
            if member.parts:
                member.parts = [member.parts[number] for number in order]
                member.labels = [member.labels[number] for number in order]

    def coverage(self) -> dict[str, str]:
        """The `COVERAGE` of all sources, if they spell it alike and so that it sorts by date."""
        ends = [end for coverage in self.coverages for end in coverage or ("", "")]
        forms = {re.sub("[0-9]", "0", end) for end in ends}
        if len(forms) > 1 or not forms.pop().startswith(("0000-00-00", "00000000")):
            return {}
        return dict(zip(COVERAGE, (min(ends), max(ends)), strict=True))

    def course(self, member: Member) -> Course | None:
        """How the placements of a joined array's parts follow each other, if they have any."""
        if member.axis is None or not any(each.placement for each in member.labels):
            return None
        names, like_first = member.expected.info.names, self.inspector.join.like_first
        try:
            return Course(member.labels, member.axis, names, like_first=like_first)
        except DifferenceError as found:
            first = self.visits[0].location
            raise TposeError(
                f"{first} and another source differ in {found.what}: "
                f"{found.mine} and {found.theirs}.",
                LEAVE_OUT,
            ) from None

    def spans(self) -> tuple[str, list[Span | None]] | None:
        """The coordinate of the joined axis, and its span in each source, all in one unit."""
        if (coordinate := self.inspector.coordinate) is None:
            joined = (
                each for each in self.members if each.expected.name in self.inspector.roles.axes
            )
            course = next(filter(None, map(self.course, joined)), None)
            return course.spans() if course else None
        parts = next(each.parts for each in self.members if each.expected is coordinate)
        if len({part.time.scale if part.time else None for part in parts}) == 1:
            return coordinate.name, self._spans
        pairs = zip(self._spans, parts, strict=True)
        return coordinate.name, [s.as_instants(p.time) if s and p.time else s for s, p in pairs]

    def conclude(self) -> None:
        """Settle which of the arrays that may be joined are written once after all."""
        inspector = self.inspector
        differing = {each.expected.name for each in self.members if each.differs}
        for pair in inspector.model.relations.bounds:  # a coordinate and its bounds keep one rank
            differing.update(pair if differing.intersection(pair) else ())
        for member in self.members:
            name = member.expected.name
            if companion := inspector.companions.get(name):
                member.axis = member.axis if companion.leaders else None
            elif member.expected.digest is not None and name not in differing:
                member.axis = None
