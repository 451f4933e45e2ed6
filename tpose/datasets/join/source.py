"""Several sources as one: stacked along a new first axis, or joined along one that they have."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tpose import formats
from tpose.axes.arrange import arrange
from tpose.axes.parse import NEW, REST, Order
from tpose.core.access import Reader
from tpose.core.errors import listing
from tpose.core.model import ArrayInfo, Dataset, Extra, Node
from tpose.datasets import conventions
from tpose.datasets.choice import only_array
from tpose.datasets.join.agreement import Pair, digest
from tpose.datasets.join.axes import Join, joined_axes
from tpose.datasets.join.companions import find_companions
from tpose.datasets.join.parts import OpenSources, Part, PartsReader
from tpose.datasets.rules import fitted
from tpose.formats.base import Source
from tpose.storage.locations import Location

_CHUNK_COPIES = 4  # that a thread may hold while it decodes one
_USUAL_COMPRESSION = 8


@dataclass
class _Joined:
    """An array that has a part in every source. With no axis, the parts are stacked."""

    axis: int | None
    parts: list[Part] = field(default_factory=list)
    edges: list[int] = field(default_factory=lambda: [0])  # of the parts, along the axis
    working: int = 0
    stored_bytes: int = 0

    def add(self, part: Part, info: ArrayInfo) -> None:
        self.parts.append(part)
        self.edges.append(self.edges[-1] + (1 if self.axis is None else info.shape[self.axis]))
        self.working = max(self.working, _CHUNK_COPIES * info.chunk_bytes)
        self.stored_bytes += info.nbytes // _USUAL_COMPRESSION if info.chunks else info.nbytes

    def described(self, first: ArrayInfo) -> ArrayInfo:
        """The whole array, given its first part."""
        info, axis, length = first, self.axis or 0, self.edges[-1]
        if self.axis is None:
            info = arrange(Order("--stack", (NEW, REST)), info.shape, info.names).apply(info)
            info = replace(info, moved=False, named_by_user=False, scales=None)
        limits = info.limits and _with(info.limits, axis, info.limits[axis] and length)
        return replace(info, shape=_with(info.shape, axis, length), limits=limits)


class JoinedSource(Source):
    """Checks every source before any work starts, and keeps only a few open."""

    def __init__(
        self, locations: Sequence[Location], open_one: Callable[[Location], Source], join: Join
    ) -> None:
        self.location, self._count = locations[0], len(locations)
        self._first = open_one(locations[0])
        self._sources = OpenSources(locations, open_one)
        self._warnings = _order_warning([str(each) for each in locations])
        try:
            self._choose(join)
            varying: dict[str, None] = {}
            for location in locations:
                with contextlib.closing(open_one(location)) as source:
                    varying |= dict.fromkeys(self._admit(source, str(location)))
            self._settle_companions(join)
            self.dataset = self._describe()
        except BaseException:
            self.close()
            raise
        if varying:
            self._warnings.append(
                f"attributes vary ({listing(list(varying))}); those of {self.location} are kept."
            )

    def _choose(self, join: Join) -> None:
        """Settle from the first source which arrays are joined, and which are written once."""
        model = conventions.with_names(self._first.dataset)
        self._stacked = join.axis is None
        axes = joined_axes(model, join, str(self.location))
        for name in conventions.constant_along(model, axes):
            del axes[name]
        self._companions = find_companions(model, axes)
        every = axes | dict.fromkeys(self._companions, 0)
        self._joined = {name: _Joined(axis) for name, axis in every.items()}
        self._growing = conventions.joined_metadata(model, axes)
        self._model = self._comparable(model)
        others = [name for name in model.arrays if name not in axes]
        if self._stacked and others:
            self._warnings.append(
                f"only {listing(list(axes))} is stacked; left out: {listing(others)}."
            )
            others = []
        self._lone = not others and len(axes) == 1  # then each source may have its own name for it
        self._digests = {n: digest(self._first.reader(n), model.arrays[n]) for n in others}
        self._other_files: dict[str, dict[str, None]] = {
            name: {} for name in model.arrays if name in axes or name in self._digests
        }

    def _admit(self, source: Source, label: str) -> list[str]:
        """Check a source against the first, and note its parts. Returns attributes that differ."""
        self._sources.fingerprints.append(source.fingerprint())
        self._warnings += source.warnings
        dataset = conventions.with_names(source.dataset)
        for metadata in self._growing:
            metadata.add(dataset)
        pair = Pair(self._model, self._comparable(dataset), f"{self.location} and {label}")
        lone_name = only_array(dataset, label) if self._lone else None
        # In netCDF a name says what is measured, so it counts even for a lone array.
        if not self._lone or formats.traits(self._model).dimensions:
            pair.check_names()
        varying = pair.varying_group_attributes()
        for name, other_files in self._other_files.items():
            own = name if lone_name is None else lone_name
            info, joined = dataset.arrays[own], self._joined.get(name)
            pair.check_array(name, own, joined.axis if joined else None)
            varying += pair.varying_attributes(name, own)
            other_files.update(dict.fromkeys(source.other_files(own)))
            part = Part(own, swapped=info.dtype != self._model.arrays[name].dtype)
            if joined:
                joined.add(part, info)
            if companion := self._companions.get(name):
                companion.differs = companion.differs or not self._is_equal(name, part, source)
            elif not joined and not self._is_equal(name, part, source):
                raise pair.mismatch(f"differ in the values of {name}, which is written once")
        for companion in self._companions.values():
            companion.compare_lengths(dataset, label)
            companion.check()
        if self._digests:  # values were read from the source just now
            self._sources.check(len(self._sources.fingerprints) - 1, source)
        return varying

    def _comparable(self, dataset: Dataset) -> Dataset:
        """A source without the metadata that grows in a join, and so may differ."""
        for metadata in self._growing:
            dataset = metadata.hidden(dataset)
        return dataset

    def _is_equal(self, name: str, part: Part, source: Source) -> bool:
        """Whether a source's part has the shape and the values of the first source's."""
        info = source.dataset.arrays[part.name]
        if info.shape != self._model.arrays[name].shape:
            return False
        return digest(part.reader(source), info) == self._digests[name]

    def _settle_companions(self, join: Join) -> None:
        """Once every source has been seen, leave out of the join those that are written once."""
        named = [rule for rule in join.rules if rule.glob is not None]
        one_based = any(rule.order.one_based for rule in join.rules)
        demanded = fitted(self._model, named, ()) if self._companions else {}
        for name, companion in self._companions.items():
            rule, info = demanded.get(name), self._model.arrays[name]
            asked_for = rule is not None and rule.order.numbers == tuple(range(info.ndim))
            if companion.is_joined or (companion.leaders and asked_for):
                continue
            del self._joined[name]
            if companion.leaders and self._count > 1 and info.shape[0]:
                self._warnings.append(
                    companion.ambiguity(info.ndim, one_based=one_based, has_rules=bool(named))
                )

    def _describe(self) -> Dataset:
        model = self._model
        for metadata in self._growing:
            model = metadata.joined(model)
        nodes: dict[str, Node] = {} if self._stacked else dict(model.nodes)
        for name, joined in self._joined.items():
            first = model.arrays[name]
            nodes[name] = joined.described(first)
            if joined.axis is not None and first.scales:
                for scale in first.scales[joined.axis]:
                    if isinstance(nodes.get(scale), Extra):
                        del nodes[scale]  # a bare dimension is made again, at its new length
        return replace(model, nodes=nodes)

    @property
    def label(self) -> str:
        return f"{self.location} and {self._count - 1} more"

    @property
    def warnings(self) -> list[str]:
        return self._warnings

    def reader(self, name: str, *, plain: bool = False) -> Reader:
        first = self._first.reader(name, plain=plain)
        if (joined := self._joined.get(name)) is None:
            return first
        access = replace(first.access, working=max(first.access.working, joined.working))
        return PartsReader(
            self._sources, joined.parts, joined.edges, joined.axis, access, plain=plain
        )

    def other_files(self, name: str) -> list[str]:
        return list(self._other_files[name])

    def stored_bytes(self, name: str) -> int:
        return self._joined[name].stored_bytes if name in self._joined else 0

    def fingerprint(self) -> str:
        # Arrays that are written once are read from `_first`, which stays open throughout.
        return self._sources.fingerprint(first=self._first.fingerprint())

    def close(self) -> None:
        self._sources.close()
        self._first.close()


def _with(values: tuple[Any, ...], axis: int, value: Any) -> tuple[Any, ...]:
    return (*values[:axis], value, *values[axis + 1 :])


def _order_warning(names: list[str]) -> list[str]:
    def numeric(name: str) -> list[Any]:
        parts = re.split(r"([0-9]{1,100})", name)
        return [int(part) if place % 2 else part for place, part in enumerate(parts)]

    def collated(name: str) -> str:  # as a shell sorts in most locales
        return re.sub(r"[\W_]", "", name).casefold()

    if names in (sorted(names), sorted(names, key=collated)):
        for before, after in itertools.pairwise(names):
            one, other = numeric(before), numeric(after)
            if one[::2] == other[::2] and one > other:
                return [
                    f"the sources are in alphabetical order, so {before} comes before {after}; "
                    "for numerical order, list them with ls -v."
                ]
    return []
