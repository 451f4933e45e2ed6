"""Describes the result of a join: the first source's dataset, with its arrays at full length."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tpose.core.errors import listing
from tpose.core.model import ArrayInfo, Dataset, Extra, Group, Node
from tpose.datasets.join import times
from tpose.datasets.join.fitting import with_new_axis, with_widest_strings
from tpose.datasets.join.inspection import Inspector
from tpose.datasets.join.parts import OpenSources, Part
from tpose.datasets.join.reader import JoinedArray
from tpose.datasets.join.rebased import rebase
from tpose.datasets.join.survey import JoinSurvey, Member
from tpose.metadata import conventions
from tpose.metadata.cf.references import BOUNDS, named_by

_DURATION = "time_coverage_duration"


class Description:
    """What the sources in a finished `survey` add up to. `first` is the dataset of the first."""

    def __init__(self, first: Dataset, survey: JoinSurvey, sources: OpenSources) -> None:
        self._sources, left_out = sources, survey.conclude()
        self.members = {_first_name(each): each for each in survey.members}
        self.joined: dict[str, JoinedArray] = {}  # the other members are written once
        self.warnings = list(survey.warnings)
        self._varying = dict(survey.varying)
        self.dataset = self._with_coverage(self._dataset(first, survey.inspector, left_out), survey)
        self._warn_of_differences(survey, left_out)

    def _dataset(self, first: Dataset, inspector: Inspector, left_out: list[str]) -> Dataset:
        model = inspector.comparable(first)
        for metadata in inspector.growing:
            model = metadata.joined(model)
        model, is_alone = inspector.wanted(model), inspector.roles.is_alone
        model = conventions.only(model, model.nodes.keys() - left_out) if left_out else model
        nodes: dict[str, Node] = {
            name: node
            for name, node in model.nodes.items()
            if name in self.members or not (is_alone or isinstance(node, ArrayInfo))
        }
        self.joined = {
            name: self._joined_array(member, model.arrays[name], member.axis)
            for name, member in self.members.items()
            if member.axis is not None
        }
        self._rebase_times(model)
        for name, joined in self.joined.items():
            nodes[name] = replace(joined.info, scales=None) if is_alone else joined.info
            for scale in joined.info.scales[joined.axis] if joined.info.scales else ():
                if isinstance(nodes.get(scale), Extra):
                    del nodes[scale]  # a bare dimension is made again, at its new length
        return conventions.read(replace(model, nodes=nodes))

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
        timed = {name: each.parts for name, each in self.joined.items() if each.parts[0].time}
        bounds = {name: list(named_by(model, name, *BOUNDS)) for name in timed}
        for name in sorted(timed, key=lambda name: not bounds[name]):
            family = {each: timed.pop(each) for each in (name, *bounds[name]) if each in timed}
            if all(map(_is_uniform, family.values())):
                continue
            for path, rebased in rebase(self._sources, family).items():
                info, axis = self.joined[path].info, self.joined[path].axis
                if rebased.changes_numbers:
                    info = times.rebased_info(info, rebased.time, rebased.dtype)
                self.joined[path] = JoinedArray(info, axis, rebased.parts, rebased.time)

    def _with_coverage(self, dataset: Dataset, survey: JoinSurvey) -> Dataset:
        """The dataset with the times that all sources cover, and without the duration of one."""
        root, coordinate = dataset.nodes.get(""), survey.inspector.coordinate
        if not isinstance(root, Group) or len(survey.visits) == 1:
            return dataset
        coverage = survey.coverage()
        attrs = dict(root.attrs) | {k: v for k, v in coverage.items() if root.attrs[k] != v}
        is_longer = len(set(survey.coverages)) > 1 or (coordinate and coordinate.time)
        if _DURATION in attrs and is_longer:
            del attrs[_DURATION]
            self.warnings.append(f"{_DURATION} describes one source only, and is left out.")
        for key in (*coverage, *(root.attrs.keys() - attrs.keys())):
            self._varying.pop(key, None)
        return dataset.updated({"": replace(root, attrs=attrs)})

    def _warn_of_differences(self, survey: JoinSurvey, left_out: list[str]) -> None:
        first = survey.visits[0].location
        if left_out:
            self.warnings.append(
                f"coordinates that differ between the sources are left out: {listing(left_out)}."
            )
        if survey.geometry_warning:
            self.warnings.append(f"{survey.geometry_warning}; that of {first} is kept.")
        if varying := listing(list(self._varying)):
            self.warnings.append(f"attributes vary ({varying}); those of {first} are kept.")


def _is_uniform(parts: list[Part]) -> bool:
    return len({(part.time, part.layout.dtype.str[1:]) for part in parts}) == 1


def _first_name(member: Member) -> str:
    return member.parts[0].layout.name if member.parts else member.expected.name


def _with(values: tuple[Any, ...], axis: int, value: Any) -> tuple[Any, ...]:
    return (*values[:axis], value, *values[axis + 1 :])
