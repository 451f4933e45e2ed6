"""Gives the new steps of an append the levels that the target's OME-Zarr images have.

If the target's scales are (2, 0.5, 0.5) and (2, 1, 1), new planes of (4, 300, 520) get a second
level of (4, 150, 260). The join then treats it like any other array.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from tpose.arrays.binned import binned, binned_shape
from tpose.axes.cuts import Bin
from tpose.core.access import LazyArray
from tpose.core.box import Shape
from tpose.core.errors import UsageError
from tpose.core.frozen import replace
from tpose.core.model import REDUCED, ArrayInfo, Dataset, Node
from tpose.core.options import APPEND, LEVELS
from tpose.core.reduction import Reduction
from tpose.datasets.request import Request
from tpose.datasets.select.bins import method_for, reduction_of
from tpose.formats.base import Source
from tpose.metadata import conventions
from tpose.metadata.ome.images import images
from tpose.metadata.ome.new_levels import with_levels


def check_count(old: Source, asked: int | str | None) -> None:
    """`--levels` may repeat the number with which the target was made."""
    marks = (info.attrs.get(REDUCED) for info in old.dataset.arrays.values())
    counts = [len(each.shapes) + 1 for each in marks if each]
    count = max([*counts, *(len(each.levels) for each in images(old.dataset)), 1])
    if isinstance(asked, int) and asked != count:
        raise UsageError(
            f"{APPEND} keeps the number of levels that {old.label} has, which is {count}.",
            f"Leave out {LEVELS}.",
        )


def full_levels(given: Source, old: Dataset, request: Request) -> Source:
    """The sources without their smaller levels, unless the target can take those as they are."""
    dataset, is_binned = given.dataset, any(isinstance(cut.take, Bin) for cut in request.cuts)
    own, wanted = ([each.levels for each in images(which)] for which in (dataset, old))
    if own != wanted or is_binned or request.levels:
        smaller = {path for levels in own for path in levels[1:]} - {levels[0] for levels in own}
        dataset = conventions.only(dataset, dataset.nodes.keys() - smaller)
    unmarked: dict[str, Node] = {
        path: info.without_attrs([REDUCED])
        for path, info in dataset.arrays.items()
        if REDUCED in info.attrs
    }
    return replace(given, dataset=dataset.updated(unmarked))


def with_target_levels(new: Source, old: Dataset) -> Source:
    """The new steps with the smaller levels that they lack, each binned from the one before."""
    dataset, made = new.dataset, dict[str, tuple[str, Shape, Reduction]]()
    lone = [each.levels for each in images(dataset) if len(each.levels) == 1]
    for levels in (each.levels for each in images(old) if each.levels[:1] in lone):
        info, known = dataset.arrays[levels[0]], [old.arrays[path] for path in levels]
        if len(known) == 1 or set(info.names) != set(known[0].names):
            continue
        bins = [tuple(map(sizes.__getitem__, info.names)) for sizes in _bins(known)]
        how = reduction_of(info, method_for(dataset, levels[0], "mean"), new.label)
        dataset, names = with_levels(dataset, levels[0], bins)
        steps = zip(itertools.pairwise([levels[0], *names]), bins, known[1:], strict=True)
        for (before, name), sizes, level in steps:
            made[name] = before, sizes, how
            shape = binned_shape(info.shape, sizes)
            info = replace(info, shape=shape, chunks=None, shards=None, attrs=level.attrs)
            dataset = dataset.updated({name: replace(info, placement=None, changed=str(how))})

    def array(path: str) -> LazyArray:
        if path not in made:
            return new.array(path)
        before, sizes, how = made[path]
        return binned(array(before), sizes, how)

    return replace(new, dataset=conventions.read(dataset), array=array) if made else new


def _bins(levels: list[ArrayInfo]) -> Iterator[dict[str | None, int]]:
    """For each smaller level, the pixels of the one before that make one of its own, by axis."""
    for before, after in itertools.pairwise(levels):
        sides = zip(after.names, before.geometry or (), after.geometry or (), strict=False)
        ratios = {name: round(new.step / old.step) for name, old, new in sides if old and new}
        yield {name: max(1, ratios.get(name, 1)) for name in after.names}
