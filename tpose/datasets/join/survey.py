"""The one visit to each source of a join: checks it against the first, and notes its parts."""

from __future__ import annotations

from collections.abc import Container

from tpose import formats
from tpose.core.access import Reader, as_bytes
from tpose.core.errors import TposeError, listing
from tpose.core.model import ArrayInfo, Dataset, leaf
from tpose.core.sizes import KIB, MIB
from tpose.datasets import conventions
from tpose.datasets.choice import extracted, only_array, subset
from tpose.datasets.join import times
from tpose.datasets.join.agreement import Pair, digest, pieces
from tpose.datasets.join.axes import Join, roles, scalar_named
from tpose.datasets.join.companions import find_companions
from tpose.datasets.join.fitting import AxisOrder, fitted_info, fitted_reader
from tpose.datasets.join.members import Member
from tpose.datasets.join.ordering import Span
from tpose.datasets.join.parts import KeptReader, Part, Visit
from tpose.datasets.rules import fitted
from tpose.datasets.unpack import MISSING, RANGES
from tpose.formats.base import Located, Source
from tpose.storage.locations import Location

_TINY = 256  # bytes of values that take no more memory than their place in the file would
_SMALL = 64 * KIB  # values that are kept as well, if there is room for those of every source
_ROOM = 64 * MIB  # for all that is kept, if no cap binds this process


def with_new_axis(info: ArrayInfo, name: str | None) -> ArrayInfo:
    """The array with a first axis of length 1."""
    return fitted_info(info, (None, *range(info.ndim)), (name, *info.names))


class Survey:
    """Learns from `first` which arrays are joined; `visit` then takes every source, `first` too.

    `memory` is what the cap leaves, of which the parts of `count` sources may take a share.
    """

    def __init__(self, first: Source, join: Join, count: int, memory: int | None) -> None:
        self._join, self._count, self._label = join, count, str(first.location)
        self._room = _ROOM if memory is None else max(MIB, min(4 * _ROOM, memory // 3))
        self.visits: list[Visit] = []
        self.warnings: list[str] = []
        self.varying: dict[str, None] = {}  # attributes, as a message names them
        self.geometry_warning: str | None = None

        model = conventions.with_names(first.dataset)
        self.roles = roles(self._wanted(model) if join.axis is None else model, join, self._label)
        axes = dict(self.roles.axes)
        for name in conventions.constant_along(model, axes):
            del axes[name]
        self.growing = conventions.joined_metadata(model, axes)
        self._companions = find_companions(model, axes)
        self._model = self.comparable(model)
        self.grows = any(self._model.nodes[name] is not node for name, node in model.nodes.items())

        names = list(axes if self.roles.is_alone else self._wanted(model).arrays)
        names.sort(key=lambda name: model.arrays[name].names != (leaf(name),))
        others = [name for name in model.arrays if name not in axes]
        if self.roles.is_alone and others and not join.extract:
            self.warnings.append(f"only {listing(names)} is stacked; left out: {listing(others)}.")
        # A lone array may have another name in each source.
        self._is_lone = len(axes) == 1 and (self.roles.is_alone or not others)
        self._is_lone &= not (join.extract and others)
        encodings = times.time_encodings(model)
        # Coordinates come first, since a difference there explains those of other arrays.
        self.members = {
            name: self._member(first, name, axes, encodings.get(name)) for name in names
        }
        joined = [each for each in self.members.values() if each.axis is not None]
        self._keepable = max(_TINY, min(_SMALL, self._room // (2 * count * max(1, len(joined)))))
        self.coordinate = next(filter(self._is_coordinate, joined), None)
        if self.coordinate:
            self.coordinate.spans = []

    def _wanted(self, dataset: Dataset) -> Dataset:
        globs = self._join.extract
        return subset(dataset, extracted(dataset, globs, self._label)) if globs else dataset

    def _member(
        self, first: Source, name: str, axes: dict[str, int | None], time: times.TimeEncoding | None
    ) -> Member:
        info, maybe_stacked = self._model.arrays[name], name in self.roles.stacked_if_different
        own = None if name in axes else digest(_reader(first, name, info), info)
        if maybe_stacked or axes.get(name, 0) is None:
            return Member(name, with_new_axis(info, self.roles.new_axis), 0, time, own)
        axis = 0 if name in self._companions else axes.get(name)
        return Member(name, info, axis, None if axis is None else time, own)

    def _is_coordinate(self, member: Member) -> bool:
        info = member.first
        is_ordered = info.dtype.kind in "iufmM" and not info.type_name
        return self._join.axis is not None and info.names == (leaf(member.name),) and is_ordered

    def comparable(self, dataset: Dataset) -> Dataset:
        """A source without the metadata that grows in a join, and so may differ."""
        for metadata in self.growing:
            dataset = metadata.hidden(dataset)
        return dataset

    def visit(self, location: Location, source: Source) -> None:
        """Check a source against the first, and note its parts."""
        self.visits.append(visit := Visit.of(location, source))
        self.warnings += source.warnings
        dataset, label = conventions.with_names(source.dataset), str(location)
        for metadata in self.growing:
            metadata.add(dataset)
        pair = Pair(self._model, self.comparable(dataset), f"{self._label} and {label}")
        lone_name = only_array(dataset, label) if self._is_lone else None
        # In netCDF a name says what is measured, so it counts even for a lone array.
        if not self._is_lone or formats.traits(self._model).dimensions:
            pair.check_names(self.members if self._join.extract else None)
        self.varying |= dict.fromkeys(pair.varying_group_attributes())
        encodings = times.time_encodings(dataset) if self._has_times else {}
        lengths: dict[str | None, set[int]] = {}
        for member in self.members.values():
            own = member.name if lone_name is None else lone_name
            if member.differs and member.name in self.roles.left_out_if_different:
                continue
            try:
                before = member.length
                self._visit_array(member, source, own, pair, encodings.get(own))
            except _Disagreement as error:
                if member.name not in self.roles.left_out_if_different:
                    raise error.reason from None
                member.differs = True
            if member.axis is not None:
                lengths.setdefault(member.first.names[member.axis], set()).add(
                    member.length - before
                )
        if self.roles.new_axis and len(lengths[self.roles.new_axis]) > 1:
            raise pair.mismatch(
                f"differ in which arrays have the axis {self.roles.new_axis}",
                f"Give {label} first.",
            )
        for companion in self._companions.values():
            if companion.name in self.members:
                companion.differs = self.members[companion.name].differs
                companion.compare_lengths(dataset, label)
                companion.check()
        visit.check(source.fingerprint())  # values were read from the source just now

    @property
    def _has_times(self) -> bool:
        return any(member.time for member in self.members.values())

    def _visit_array(
        self, member: Member, source: Source, own: str, pair: Pair, time: times.TimeEncoding | None
    ) -> None:
        name, first, info = member.name, member.first, pair.other.arrays[own]
        time = time if member.time else None
        settled: Container[str] = MISSING if member.axis is None else _SETTLED
        try:
            lacks_axis = self._lacks_axis(member, info, pair.other)
            fitting, order = pair.fitted(name, first, info, member.axis, lacks_axis=lacks_axis)
            pair.check_shape(name, first, fitting, member.axis)
            if member.time and time:
                pair.check_times(name, member.time, time)
                settled = (*times.ATTRIBUTES, *RANGES)
            else:
                pair.check_items(name, first, info)
        except TposeError as error:
            raise _Disagreement(error) from None
        self.geometry_warning = self.geometry_warning or pair.geometry_warning(
            name, first, fitting, member.axis, member.length
        )
        member.other_files.update(dict.fromkeys(source.other_files(own)))
        if member.digest is not None and not member.differs:
            member.differs = time != member.time or not _is_equal(
                member, source, own, fitting, order
            )
            if member.differs and member.axis is None:
                cause = f"differ in the values of {name}, which is written once"
                raise _Disagreement(pair.mismatch(cause))
        self.varying |= dict.fromkeys(pair.varying_attributes(name, own, settled))
        if member.axis is None:
            return
        kept = self._kept(source, own, info)
        member.add(Part(member.layout(own, info), kept, time), info, fitting.shape[member.axis])
        if member.spans is not None:
            reader = KeptReader(kept, info) if isinstance(kept, bytes) else source.reader(own)
            member.spans.append(Span.of(v.view(info.dtype).ravel() for v in pieces(reader, info)))

    def _lacks_axis(self, member: Member, info: ArrayInfo, dataset: Dataset) -> bool:
        """Whether a part is one step along the joined axis, and so does without that axis."""
        if member.axis is None:
            return False
        if self._join.axis is None:
            return True
        axis = member.first.names[member.axis]
        if axis is None or axis in info.names:
            return False
        return axis == self.roles.new_axis or scalar_named(dataset, axis) is not None

    def _kept(self, source: Source, name: str, info: ArrayInfo) -> bytes | Located | None:
        """The values of a part, or else its place in the file, for as long as there is room."""
        if self._room <= 0 or info.dtype.hasobject:
            return None
        located = None
        if info.nbytes > _TINY and self.visits[-1].is_one_file:
            located = source.located(name)
        if located is not None:
            self._room -= located.memory + 80
            return located
        if info.nbytes > self._keepable:
            return None
        self._room -= info.nbytes + 120
        return b"".join(map(as_bytes, pieces(source.reader(name, plain=True), info)))

    def conclude(self) -> list[str]:
        """Settle the arrays whose role depends on all sources. Returns those that are left out."""
        named = [rule for rule in self._join.rules if rule.glob is not None]
        one_based = any(rule.order.one_based for rule in self._join.rules)
        demanded = fitted(self._model, named, ()) if self._companions else {}
        for name, member in self.members.items():
            if name in self.roles.stacked_if_different and not member.differs:
                member.axis = None
            if (companion := self._companions.get(name)) is None:
                continue
            rule, info = demanded.get(name), member.first
            asked_for = rule is not None and rule.order.numbers == tuple(range(info.ndim))
            if companion.is_joined or (companion.leaders and asked_for):
                continue
            member.axis = None
            if companion.leaders and self._count > 1 and info.shape[0]:
                self.warnings.append(
                    companion.ambiguity(info.ndim, one_based=one_based, has_rules=bool(named))
                )
        left_out = [n for n, each in self.members.items() if each.differs and each.axis is None]
        for name in left_out:
            del self.members[name]
        return left_out


_SETTLED = (*MISSING, *RANGES)  # of a joined array: checked, or widened


class _Disagreement(Exception):
    """An array does not agree with the first source's, which for most arrays ends the job."""

    def __init__(self, reason: TposeError) -> None:
        self.reason = reason


def _reader(source: Source, name: str, info: ArrayInfo) -> Reader:
    """A format's own library is the quicker road to a few values."""
    return source.reader(name, plain=info.nbytes <= _SMALL)


def _is_equal(
    member: Member, source: Source, name: str, fitting: ArrayInfo, order: AxisOrder
) -> bool:
    """Whether a source's array has the shape and the values of the first source's."""
    first, info = member.first, source.dataset.arrays[name]
    swapped = info.dtype != first.dtype
    if fitting.shape != first.shape or (swapped and info.dtype.newbyteorder() != first.dtype):
        return False
    reader = fitted_reader(_reader(source, name, info), info, order, swapped=swapped)
    return digest(reader, first) == member.digest
