"""Describes the result of a join: the first source's dataset, with its arrays at full length."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tpose.arrays.mapped import mapped
from tpose.core.box import with_item
from tpose.core.errors import TposeError, listing
from tpose.core.frozen import replace
from tpose.core.model import REDUCED, ArrayInfo, Dataset, Extra, Group, Node, Reduced
from tpose.core.options import LIKE_FIRST, SORT
from tpose.datasets.compare import times
from tpose.datasets.compare.agreement import pieces
from tpose.datasets.compare.fitting import fitted_info, matching, with_new_axis, with_widest_strings
from tpose.datasets.join.parts import OpenSources, Part
from tpose.datasets.join.placements import UnevenError, joined_quantity
from tpose.datasets.join.reader import JoinedArray
from tpose.datasets.join.rebased import rebase
from tpose.datasets.join.survey import JoinSurvey, Member
from tpose.metadata import conventions
from tpose.metadata.cf.references import BOUNDS, named_by
from tpose.storage.locations import Location

_DURATION = "time_coverage_duration"


class Description:
    """What the sources in a finished `survey` add up to. `first` is the dataset of the first."""

    def __init__(self, first: Dataset, survey: JoinSurvey, sources: OpenSources) -> None:
        survey.conclude()
        self._sources, self._survey = sources, survey
        self.members = {_first_name(each): each for each in survey.members}
        self._courses = {each.expected.name: survey.course(each) for each in survey.members}
        is_image = bool(first.relations.listing_axes)  # some writers shift every level by a half
        self._end_to_end = any(
            each and (each.has_no_origin or (is_image and each.starts_at_edge))
            for each in self._courses.values()
        )
        self.joined: dict[str, JoinedArray] = {}  # the other members are written once
        self.warnings = list(survey.warnings)
        self._varying = dict(survey.varying)
        dataset = self._with_coverage(self._without_drifting(self._dataset(first)), survey)
        self.dataset = replace(dataset, notes=tuple(self._notes()))
        if survey.inspector.join.extends:
            self._check_old_steps()

    def _check_old_steps(self) -> None:
        """A store that grows in place gets the wider limits too, though no job reads its steps."""
        for array in self.joined.values():
            if check := array.limits_check(self._sources, 0):
                with self._sources.reader(0, array.parts[0], False) as old:
                    for _ in pieces(mapped(old, check)):
                        pass

    def _notes(self) -> Iterator[str]:
        if guessed := [name for name in self._survey.inspector.companions if name in self.joined]:
            yield f"joined too, since their first axis has the same length: {listing(guessed)}"
        if self._varying:
            first = self._survey.visits[0].location
            yield f"attributes vary ({listing(list(self._varying))}); those of {first} are kept"

    def _dataset(self, first: Dataset) -> Dataset:
        inspector = self._survey.inspector
        model = inspector.comparable(first)
        for metadata in inspector.growing:
            model = metadata.joined(model)
            self.warnings += metadata.warnings
        model, is_alone = inspector.wanted(model), inspector.roles.is_alone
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
            nodes[name] = info = replace(joined.info, scales=None) if is_alone else joined.info
            if levels := self._survey.levels:  # a target that holds a pyramid makes as many anew
                mark = Reduced(tuple(first.arrays[path].shape for path in levels))
                nodes[name] = info.with_attrs({REDUCED: mark})
            for scale in joined.info.scales[joined.axis] if joined.info.scales else ():
                if isinstance(nodes.get(scale), Extra):
                    del nodes[scale]  # a bare dimension is made again, at its new length
        return conventions.read_again(replace(model, nodes=nodes, is_joined=True))

    def _without_drifting(self, dataset: Dataset) -> Dataset:
        """The dataset without the levels of a pyramid that would not lie over their image.

        Two images of 5 rows have 3 each at half the size. The second starts at row 5 of the join,
        but its smaller level would start at row 6.
        """
        gone = {
            link.companion
            for link in dataset.relations.links
            if link.along and {link.array, link.companion} <= self.joined.keys()
            if self.joined[link.array].axis == link.axis
            and self._drifts(link.array, link.companion)
        }
        if not gone:
            return dataset
        self.joined = {name: each for name, each in self.joined.items() if name not in gone}
        self.warnings.append(
            f"the smaller levels {listing(sorted(gone))} are left out, since their pixels do not "
            "end where the sources do."
        )
        return conventions.only(dataset, dataset.nodes.keys() - gone)

    def _drifts(self, full: str, level: str) -> bool:
        both = self.joined[full], self.joined[level]
        steps = [each.info.geometry[each.axis] if each.info.geometry else None for each in both]
        if not (steps[0] and steps[1]):
            return False
        starts = [
            np.cumsum(each.lengths[:-1]) * step.step
            for each, step in zip(both, steps, strict=True)
            if step
        ]
        return not np.allclose(starts[0], starts[1], rtol=1e-6, atol=1e-3 * abs(steps[0].step))

    def _joined_array(self, member: Member, first: ArrayInfo, axis: int) -> JoinedArray:
        """`axis` counts in the source that was inspected first, which sorting may have moved."""
        names, lengths = member.expected.info.names, [each.length for each in member.labels]
        placed = self._placed(member, axis, sum(lengths))
        if first.ndim < len(names):
            first, axis = with_new_axis(first, names[axis]), 0
        elif first.names != names:
            axis = first.names.index(names[axis])
        if order := matching(first.names, names, None):
            placed = fitted_info(placed, order, first.names)
        limits = first.limits
        if limits and limits[axis]:  # an unlimited axis stays unlimited
            limits = with_item(limits, axis, sum(lengths))
        info = replace(
            member.with_ranges(first),
            shape=with_item(first.shape, axis, sum(lengths)),
            limits=limits,
            placement=placed.placement,
            quantity=placed.quantity,
            changed=member.changed,
        )
        info = with_widest_strings(info, dict.fromkeys(part.layout.dtype for part in member.parts))
        return JoinedArray(info, axis, member.parts, lengths)

    def _placed(self, member: Member, axis: int, length: int) -> ArrayInfo:
        """The array with the placement and the quantity of the whole, in the inspector's axes."""
        survey, info = self._survey, member.expected.info
        join, course = survey.inspector.join, self._courses[member.expected.name]
        # An image's metadata has a step for each axis, and no place for a list.
        is_image = bool(survey.inspector.model.relations.listing_axes)
        may_list, placement = join.may_list and not is_image, None
        try:
            if course:
                warn = self.warnings.append
                placement = course.joined(warn, may_list=may_list, end_to_end=self._end_to_end)
        except UnevenError as error:
            before, after = (survey.visits[n].location for n in (error.number - 1, error.number))
            if join.extends and error.repeated:
                raise _appended_already(before, after, error) from None
            ways = (
                []
                if join.sort or join.extends or not error.are_placed
                else [f"If they are out of order, add {SORT}."]
            )
            ways.append(f"{LIKE_FIRST} lays them end to end, with the first one's step.")
            if error.can_list and not is_image:
                ways.append("A new .nc, .h5 or .zarr target keeps each coordinate.")
            raise TposeError(f"{before} and {after} {error.cause}.", " ".join(ways)) from None
        quantity, shape = joined_quantity(member.labels, axis), with_item(info.shape, axis, length)
        return replace(info, shape=shape, placement=placement, quantity=quantity)

    def _rebase_times(self, model: Dataset) -> None:
        """Give each array of times one encoding, together with its bounds."""
        timed = {name: each.parts for name, each in self.joined.items() if each.parts[0].time}
        bounds = {name: list(named_by(model, name, *BOUNDS)) for name in timed}
        for name in sorted(timed, key=lambda name: not bounds[name]):
            family = {each: timed.pop(each) for each in (name, *bounds[name]) if each in timed}
            if all(map(_is_uniform, family.values())):
                continue
            for path, rebased in rebase(self._sources, family).items():
                info = self.joined[path].info
                if rebased.changes_numbers:
                    info = times.rebased_info(info, rebased.time, rebased.dtype)
                self.joined[path] = replace(
                    self.joined[path], info=info, parts=rebased.parts, time=rebased.time
                )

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


def _is_uniform(parts: list[Part]) -> bool:
    return len({(part.time, part.layout.dtype.str[1:]) for part in parts}) == 1


def _appended_already(target: Location, new: Location, error: UnevenError) -> TposeError:
    """Laying such steps end to end would repeat them, unless every source has the same origin."""
    remedy = "Leave out the sources that were appended before."
    if error.restarts:
        remedy += f" If these steps are new, and each source starts there, add {LIKE_FIRST}."
    return TposeError(f"{target} has {error.repeated} already, and so does {new}.", remedy)


def _first_name(member: Member) -> str:
    return member.parts[0].layout.name if member.parts else member.expected.name
