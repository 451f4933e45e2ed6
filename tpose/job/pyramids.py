"""Decides the levels of each image of a target; `engine/pyramid.py` makes their values.

An image of (40, 1000, 1000) voxels of (2, 0.5, 0.5) µm has the levels (40, 500, 500),
(40, 250, 250) and (20, 125, 125), since an axis waits while it is twice as coarse as the finest.

OME-Zarr lists its levels as arrays of a group, so they are added before the format adapts the
dataset. OME-TIFF keeps them within the image, so the format adds them afterwards.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tpose.arrays.binned import binned_shape
from tpose.axes.axis_map import unchanged
from tpose.axes.cuts import Bin
from tpose.core.box import Shape
from tpose.core.errors import TposeError, UsageError, brief
from tpose.core.frozen import frozen, replace
from tpose.core.model import REDUCED, ArrayInfo, Dataset, Node, Reduced
from tpose.core.numbers import is_real
from tpose.core.options import LEVELS
from tpose.core.placement import UNCALIBRATED, Sampling
from tpose.core.quantity import SCALING
from tpose.core.sizes import ceil_div
from tpose.datasets.request import Request
from tpose.datasets.select.bins import method_for, reduction_of
from tpose.datasets.select.moves import Move, Selection
from tpose.engine.pyramid import Halving
from tpose.engine.transfer import Transfer
from tpose.formats.base import Source
from tpose.job.options import Options
from tpose.job.target import Target
from tpose.metadata import conventions
from tpose.metadata.cf.quantities import MISSING, UNSIGNED
from tpose.metadata.ome import new_levels
from tpose.metadata.ome.images import images, is_image

_LONGEST = 256  # where `--levels auto` ends
_SHARE_OF_MEMORY = 6  # a level waits in memory if it takes at most the cap over this
_OF_VALUES = {*MISSING, *SCALING, UNSIGNED, "units"}  # the attributes that every level gets


@frozen
class _Image:
    """The smaller levels of one array of the target."""

    move: Move
    info: ArrayInfo  # as it was before the format adapted it
    names: list[str]
    bins: list[Shape]  # of each level, in pixels of the one before
    shapes: list[Shape]
    is_carried: bool  # whether its levels are the source's own, and are not made by binning


@dataclass
class Pyramids:
    """The pyramids of one output. Its methods are called in their order here."""

    source: Source
    request: Request
    target: Target
    options: Options
    shares_files: bool
    _counts: dict[str, int] = field(default_factory=dict)  # of a source's image, by its full level
    _own: dict[str, Reduced] = field(default_factory=dict)  # likewise, for levels within an array
    _images: dict[str, _Image] = field(default_factory=dict)  # by the target's array

    @property
    def drops_levels(self) -> bool:
        """Whether levels of the source are replaced by others."""
        return bool(self._counts) or not all(
            any(each.is_carried and each.move.source == path for each in self._images.values())
            for path in self._own
        )

    def full_levels(self) -> Source:
        """The source without the smaller levels for which the target gets new ones."""
        dataset, request, target = self.source.dataset, self.request, self.target
        is_within = target.format.holds_levels(target.location)
        is_new_image = target.location.path.lower().endswith(".ome.zarr")
        is_binned = any(isinstance(cut.take, Bin) for cut in request.cuts)
        if is_within or (
            is_new_image and target.format.has_json_attributes and not target.location.name
        ):
            found = ((path, info.attrs.get(REDUCED)) for path, info in dataset.arrays.items())
            self._own = {path: own for path, own in found if isinstance(own, Reduced)}
            dataset = dataset.updated({p: _without_mark(dataset.arrays[p]) for p in self._own})
        is_remade = request.levels or is_within or (is_binned and target.format.has_json_attributes)
        if is_remade and not request.extract and dataset.relations.cut_followers:
            listed = [each.levels for each in images(dataset)]
            self._counts = {levels[0]: len(levels) for levels in listed if len(levels) > 1}
            smaller = {path for levels in listed for path in levels[1:]} - self._counts.keys()
            dataset = conventions.only(dataset, dataset.nodes.keys() - smaller)
        return replace(self.source, dataset=dataset)

    def listed(self, selection: Selection) -> Selection:
        """The selection with the levels of its OME-Zarr images."""
        dataset, moves = selection.dataset, {move.target: move for move in selection.moves}
        is_wanted = self.request.levels or self._counts or self._own
        if not (is_wanted and self.target.format.has_json_attributes and is_image(dataset)):
            return selection
        if any(len(each.levels) > 1 for each in images(dataset)):
            raise UsageError(
                f"{LEVELS} makes new levels, and the job takes several of the source's too.",
                "Take only the full level, or leave the option out.",
            )
        for path, space in list(new_levels.full_levels(dataset)):
            info = dataset.arrays[path]
            if path not in self._images and (image := self._image(moves[path], info, space)):
                dataset, names = new_levels.with_levels(dataset, path, image.bins)
                pairs = zip(names, image.shapes, strict=True)
                nodes: dict[str, Node] = {name: _level(info, shape) for name, shape in pairs}
                dataset, self._images[path] = dataset.updated(nodes), replace(image, names=names)
        return replace(selection, dataset=dataset)

    def within(self, dataset: Dataset, selection: Selection) -> Dataset:
        """The adapted dataset with the levels that its format keeps within an image."""
        target = self.target
        if target.format.holds_levels(target.location):
            for move in selection.moves:
                info = selection.dataset.arrays[move.target]
                axes = target.format.level_axes(dataset.arrays[move.target])
                if image := self._image(move, info, dict.fromkeys(axes, UNCALIBRATED)):
                    dataset, names = target.format.with_levels(dataset, move.target, image.shapes)
                    self._images[move.target] = replace(image, names=names)
        elif self.request.levels and not (
            target.format.has_json_attributes and is_image(selection.dataset)
        ):
            raise UsageError(
                f"{target.label} is neither OME-Zarr nor OME-TIFF, so it cannot hold {LEVELS}.",
                "Give the target a name that ends in .ome.zarr or .ome.tif.",
            )
        return dataset

    def transfers(self, arrays: Sequence[Transfer], dataset: Dataset) -> Iterator[Transfer]:
        """The transfers, each followed by those of its levels."""
        for array in arrays:
            if (image := self._images.get(array.target_name)) is None:
                yield array
            elif image.is_carried:
                yield array
                yield from self._carried(array, image, dataset)
            else:
                yield from self._halved(array, image, dataset)

    def _image(self, move: Move, info: ArrayInfo, space: Mapping[int, Sampling]) -> _Image | None:
        asked, own = self.request.levels, self._own.get(move.source)
        if own and not asked and (shapes := self._own_shapes(move, own, space)):
            pairs = zip([info.shape, *shapes], shapes, strict=False)
            bins = [tuple(map(_factor, before, after)) for before, after in pairs]
            return _Image(move, info, [], bins, shapes, is_carried=True)
        count = asked or (len(own.shapes) + 1 if own else self._counts.get(move.source, 1))
        bins, shapes = [], [info.shape]
        for sizes in _halvings(info.shape, space):
            is_small = all(shapes[-1][axis] <= _LONGEST for axis in space)
            if is_small if count == "auto" else len(shapes) == count:
                break
            bins.append(sizes)
            shapes.append(binned_shape(shapes[-1], sizes))
        if isinstance(asked, int) and len(shapes) < asked:
            raise UsageError(
                f"an image of shape {info.shape} is one pixel after {len(shapes)} levels, so it "
                f"cannot have {asked}.",
                f"Use {LEVELS(len(shapes))} or fewer, or {LEVELS('auto')}.",
            )
        if bins and not is_real(info.dtype):
            raise TposeError(
                f"an image of the type {brief(info.type_label)} cannot be binned into levels.",
                f"Use {LEVELS(1)}.",
            )
        return _Image(move, info, [], bins, shapes[1:], is_carried=False) if bins else None

    def _own_shapes(self, move: Move, own: Reduced, space: Mapping[int, Sampling]) -> list[Shape]:
        """The shapes that the source's own levels get, or [] if the job changes their pixels."""
        info, axes, options = self.source.dataset.arrays[move.source], move.axis_map, self.options
        is_joined = options.combines or options.append
        if is_joined or self.request.naming or info.changed or axes.is_binned:
            return []
        shrinking = {
            n for shape in own.shapes for n, size in enumerate(shape) if size != info.shape[n]
        }
        is_whole = all(not axes.ranges or axes.ranges[axis] is None for axis in shrinking)
        in_space = shrinking <= {axes.sources[axis] for axis in space}
        is_plain = is_whole and in_space and not axes.part_cuts
        is_plain = is_plain and (not move.step or move.step.is_uniform)
        return [axes.target_shape(shape) for shape in own.shapes] if is_plain else []

    def _carried(self, full: Transfer, image: _Image, dataset: Dataset) -> Iterator[Transfer]:
        for number, name in enumerate(image.names):
            stored = self.source.levels(full.name)[number].info
            own = replace(full, name=_level_name(full.name, number + 1), level_of=full.name)
            yield replace(
                own, target_name=name, source=stored, target=dataset.arrays[name], level=number + 1
            )

    def _halved(self, array: Transfer, image: _Image, dataset: Dataset) -> Iterator[Transfer]:
        """The transfers of all levels. The full one is among them, since it makes the next."""
        method = method_for(self.source.dataset, array.name, "mean")
        items = replace(image.info, dtype=array.target.dtype)
        how = reduction_of(items, method, self.source.label)
        for number, (name, sizes) in enumerate(zip(image.names, image.bins, strict=True), 1):
            target = dataset.arrays[name]
            fits = target.nbytes <= self.options.memory // _SHARE_OF_MEMORY
            halving = Halving(sizes, how, not self.shares_files, fits and not self.shares_files)
            yield (array := replace(array, halving=halving))
            source = replace(halving.result(array.target), names=target.names, changed=str(how))
            own, axes = _level_name(image.move.source, number), unchanged(target.names)
            array = Transfer(own, name, source, target, axes, level=number, before=array)
        yield array


def _level_name(full: str, number: int) -> str:
    """What plans and summaries call a smaller level."""
    return f"{full} level {number}".strip()


def _without_mark(info: ArrayInfo) -> ArrayInfo:
    return info.without_attrs([REDUCED])


def _factor(before: int, after: int) -> int:
    """The pixels of one level that make one of the next. Programs round its shape either way."""
    return max(1, round(before / after))


def _halvings(shape: Shape, space: Mapping[int, Sampling]) -> Iterator[Shape]:
    """The bins of each level, until the image is one pixel."""
    unit = next((each.unit for each in space.values() if each.unit), None)
    alike = {axis: (unit and each.converted(unit)) or each for axis, each in space.items()}
    steps, lengths = {axis: abs(each.step) for axis, each in alike.items()}, list(shape)
    while left := [axis for axis in steps if lengths[axis] > 1 and 0 not in shape]:
        finest = min(steps[axis] for axis in left)
        # A size that was stored as float32 may fall just short of twice another.
        halved = [n for n in left if steps[n] == finest or steps[n] < 2 * finest * (1 - 1e-6)]
        for axis in halved:
            steps[axis], lengths[axis] = 2 * steps[axis], ceil_div(lengths[axis], 2)
        yield tuple(2 if axis in halved else 1 for axis in range(len(shape)))


def _level(full: ArrayInfo, shape: Shape) -> ArrayInfo:
    """A smaller level, stored as the full one is."""
    chunks = full.chunks and tuple(map(min, full.chunks, shape))
    shards = None
    if full.shards and chunks:
        sides = zip(full.shards, chunks, shape, strict=True)
        shards = tuple(min(shard // chunk, ceil_div(n, chunk)) * chunk for shard, chunk, n in sides)
    attrs = {key: value for key, value in full.attrs.items() if key in _OF_VALUES}
    smaller = replace(full, shape=shape, chunks=chunks, shards=shards, attrs=attrs, moved=True)
    return replace(smaller, placement=None, limits=None, scales=None, sidecars=())
