"""The plan for moving one array: its axis map, its passes, and the reader and writer of each."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from tpose.arrays.in_memory import InMemory
from tpose.arrays.indexed import indexed, parts_of
from tpose.arrays.mapped import ValueStep, mapped
from tpose.arrays.steps.layout import repacked, repacking
from tpose.axes.axis_map import AxisMap
from tpose.axes.permutation import Permutation
from tpose.core.access import Access, LazyArray, Writer
from tpose.core.box import Shape
from tpose.core.frozen import frozen, replace
from tpose.core.made import Made
from tpose.core.model import ArrayInfo, opaque
from tpose.core.positions import Picked
from tpose.engine.crew import Route
from tpose.formats.base import Source
from tpose.planning.passes import Pass

if TYPE_CHECKING:
    from tpose.arrays.merged import AxisMerge
    from tpose.arrays.steps.cast import Cast
    from tpose.engine.dealing import Deal
    from tpose.engine.pyramid import Halving
    from tpose.engine.scratch import Scratch


@frozen
class Transfer:
    """The plan for one array. Its passes move blocks of `shape` by `block_permutation`."""

    name: str  # in the source
    target_name: str
    source: ArrayInfo
    target: ArrayInfo
    axes: AxisMap
    passes: tuple[Pass, ...] = ()
    other_files: tuple[str, ...] = ()  # files other than the source that hold its values
    merged_on_reading: bool = False  # see `merging.py`
    step: Cast | None = None  # on the values of the parts
    level: int = 0  # in a pyramid
    level_of: str = ""  # the source's array that has this level within it
    halving: Halving | None = None  # how it becomes the next level, if that is made by binning
    before: Transfer | None = None  # the level that it is made from
    binned: LazyArray | None = None  # the bins of that level, if they are at hand

    @property
    def shape(self) -> Shape:
        """The shape that is cut into blocks."""
        if self.merged_on_reading:
            return self.target.shape
        return self.axes.parts_shape(self.source.shape)

    @property
    def block_permutation(self) -> Permutation:
        """From the axes of `reader` to those of `writer`."""
        if self.merged_on_reading:
            return Permutation(range(self.target.ndim))
        return self.axes.permutation

    @property
    def late_step(self) -> Cast | None:
        """The step, if the writer applies it and not the reader.

        Blocks hold the narrower items. The rows of a list may be read in another order (see
        `dealing.py`), so only the writer knows their positions.
        """
        if self.step is None or self.merged_on_reading:
            return None
        widens = self.step.source.itemsize < self.target.dtype.itemsize
        has_list = any(isinstance(taken, Picked) for taken in self.axes.ranges)
        return self.step if widens or has_list else None

    @property
    def block_type(self) -> np.dtype[Any]:
        """The type of the items that the passes move."""
        return step.source if (step := self.late_step) else self.target.dtype

    @property
    def moved_bytes(self) -> int:
        """The size of all blocks of one pass."""
        return math.prod(self.target.shape) * self.block_type.itemsize

    @property
    def scratch(self) -> int:
        """Bytes of scratch space."""
        return self.moved_bytes if len(self.passes) > 1 else 0

    @property
    def merge(self) -> AxisMerge:
        """The lengths of the parts of each target axis."""
        from tpose.arrays.merged import AxisMerge

        return AxisMerge.of(self.axes, self.source.shape)

    def stored(self, source: Source) -> LazyArray:
        """The array that is moved: the source's, or one that was made for the target."""
        if self.binned:
            return self.binned
        if (before := self.before) and before.halving:
            from tpose.arrays.binned import binned

            result = indexed(before.stored(source), before.axes, None, before.step)
            result = repacked(result, before.target.dtype)
            return binned(result, before.halving.sizes, before.halving.reduction)
        if self.level:
            return source.levels(self.level_of)[self.level - 1]
        made = Made.find(self.source)
        return InMemory(made.values, self.source) if made else source.array(self.name)

    def reader(self, source: Source, spool_folder: str | None) -> LazyArray:
        """What the first pass reads: `shape`, with its items as blocks hold them."""
        axes, stored = (
            deal.to_scratch() if (deal := self._deal()) else self.axes,
            self.stored(source),
        )
        if self.merged_on_reading:
            return repacked(indexed(stored, axes, spool_folder, self.step), self.target.dtype)
        parts = parts_of(stored, axes, spool_folder)
        return parts if self.late_step else self.converted(parts)

    def converted(self, parts: LazyArray) -> LazyArray:
        """The parts of the source, with the target's items."""
        return repacked(mapped(parts, self.step) if self.step else parts, self.target.dtype)

    def reading(self, access: Access) -> Access:
        """The costs of `reader`, for the planner.

        The planner may deal the rows of an axis with `visits` (see `dealing.py`). That works only
        for a list of positions whose parts are not cut again, so other axes get no visits here.
        """
        if not access.visits:
            return access
        axes = self.axes
        lists = {n for n, taken in enumerate(axes.ranges) if isinstance(taken, Picked)}
        lists -= {n for n, cuts in enumerate(axes.part_cuts) if cuts}
        pairs = zip(access.visits, axes.part_sources, strict=True)
        return replace(access, visits=tuple(v if n in lists else 1.0 for v, n in pairs))

    def _deal(self) -> Deal | None:
        if not self.passes or self.passes[0].dealt is None:
            return None
        from tpose.engine.dealing import Deal

        return Deal.of(self.axes, self.passes[0])

    def writer(self, stored: Writer) -> Writer:
        """A writer of the target's array that takes the permuted blocks."""
        if self._merged_on_writing:
            from tpose.engine.merging import merging_writer

            stored = merging_writer(stored, self.merge, self.target.order)
        for step, given, result in self._writer_steps():
            from tpose.arrays.mapped_writer import MappedWriter

            access, permutation = self.passes[-1].target, self.block_permutation
            order = tuple(map(permutation.axes.index, access.order))
            chunks = permutation.apply(access.chunks) if access.chunks else None
            stored = MappedWriter(stored, order, chunks, step, given, result, permutation.axes)
        return stored

    def writing(self, stored: Access) -> Access:
        """How `writer` writes, given how the target's format does."""
        if self.halving and self.halving.waits:
            stored = self.halving.writing(stored, self.target)
        access = self.merge.access(stored) if self._merged_on_writing else stored
        for step, given, result in self._writer_steps():
            from tpose.arrays.mapped_writer import access_before

            access = access_before(step, access, given.itemsize, result.itemsize)
        return access

    def _writer_steps(self) -> list[tuple[ValueStep, np.dtype[Any], np.dtype[Any]]]:
        """The steps that the writer applies, last first, with the types they take and give."""
        if (step := self.late_step) is None:
            return []
        repack = repacking(step.result, self.target.dtype)
        last = [(repack, step.result, self.target.dtype)] if repack else []
        return [*last, (step, step.source, step.result)]

    @property
    def _merged_on_writing(self) -> bool:
        return bool(self.axes.groups and self.target.nbytes) and not self.merged_on_reading

    def route(
        self, index: int, reader: LazyArray, writer: Writer, scratch: Scratch | None
    ) -> Route:
        """The two ends of the first or the second pass."""
        dtype = opaque(self.block_type)
        if scratch and index == 0:
            return Route(reader, scratch, Permutation(range(len(self.shape))), dtype)
        if scratch and (deal := self._deal()):
            return Route(deal.from_scratch(scratch), writer, self.block_permutation, dtype)
        return Route(scratch or reader, writer, self.block_permutation, dtype)

    def for_another_process(self) -> Transfer:
        """A copy to pickle, without the attributes, which may be large, or any open handles."""
        source = replace(self.source, details=Made.find(self.source), attrs={})
        before = self.before.for_another_process() if self.before else None
        return replace(self, source=source, target=replace(self.target, attrs={}), before=before)
