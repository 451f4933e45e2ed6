"""Lists new levels in an OME-Zarr image.

A level that is binned by 2 has twice the scale. Its first pixel lies between the first two of the
level before, so its translation grows by half of that level's scale.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tpose.core.box import Shape
from tpose.core.frozen import replace
from tpose.core.model import Dataset, Group, join
from tpose.core.placement import UNCALIBRATED, Sampling
from tpose.metadata.ome import multiscales
from tpose.metadata.ome.images import described_groups, entries_in, level_paths
from tpose.metadata.ome.multiscales import Entry
from tpose.metadata.ome.placement import STEPS, geometry_of


def full_levels(dataset: Dataset) -> Iterator[tuple[str, dict[int, Sampling]]]:
    """The first level of each image, with the size of its pixels along each axis of space."""
    for group, _, entry in entries_in(dataset):
        pairs = zip(entry["axes"], geometry_of(entry, entry["datasets"][0]), strict=True)
        space = {
            number: sampling or UNCALIBRATED
            for number, (axis, sampling) in enumerate(pairs)
            if axis.get("type", multiscales.new_axis(axis["name"]).get("type")) == "space"
        }
        yield level_paths(group, entry)[0], space


def with_levels(dataset: Dataset, path: str, bins: Sequence[Shape]) -> tuple[Dataset, list[str]]:
    """The dataset whose image `path` lists a level for each of `bins`, and the paths of those."""
    for group, node in described_groups(dataset):
        metadata = multiscales.split(node.attrs)[0]
        entries = list(multiscales.entries(metadata))
        for number, entry in enumerate(entries):
            if level_paths(group, entry)[0] == path:
                names = _names(dataset, group, entry["datasets"][0]["path"], len(bins))
                entries[number] = entry | {"datasets": _datasets(entry, names, bins)}
                attrs = multiscales.with_metadata(node.attrs, metadata | {"multiscales": entries})
                changed: Group = replace(node, attrs=attrs)
                return dataset.updated({group: changed}), [join(group, name) for name in names]
    raise AssertionError(path)


def _names(dataset: Dataset, group: str, first: str, count: int) -> list[str]:
    """After "0" come "1" and "2", after "s0" come "s1" and "s2", and after "raw", "raw_1"."""
    stem = first[:-1] if first.endswith("0") else f"{first}_"
    while any(join(group, f"{stem}{n}") in dataset.nodes for n in range(1, count + 1)):
        stem += "_"
    return [f"{stem}{n}" for n in range(1, count + 1)]


def _datasets(entry: Entry, names: Sequence[str], bins: Sequence[Shape]) -> list[Entry]:
    first = entry["datasets"][0]
    own = [each or UNCALIBRATED for each in geometry_of({"axes": entry["axes"]}, first)]
    scale, start = [each.step for each in own], [each.origin for each in own]
    found = []
    for level, sizes in [(first, None), *zip(({"path": n} for n in names), bins, strict=True)]:
        if sizes:
            start = [
                at + step * (n - 1) / 2 for at, step, n in zip(start, scale, sizes, strict=True)
            ]
            scale = [step * n for step, n in zip(scale, sizes, strict=True)]
        steps = [{"type": "scale", "scale": scale}, {"type": "translation", "translation": start}]
        found.append({**level, STEPS: steps})
    return found
