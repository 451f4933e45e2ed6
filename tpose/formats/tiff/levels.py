"""The smaller levels of an OME-TIFF image, which lie in the SubIFDs of its pages."""

from __future__ import annotations

from collections.abc import Sequence

from tpose.core.box import Shape
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo, Dataset, Node
from tpose.formats.tiff.adapt import OME, PageLayout
from tpose.formats.tiff.pages import LENGTH, WIDTH, Frame

_REDUCED = 1  # the bit of NewSubfileType
_OF_EVERY_LEVEL = ("photometric", "planarconfig", "extrasamples", "colormap", "compression", "tile")


def level_axes(info: ArrayInfo) -> tuple[int, ...]:
    """Every level has all the pages, so only their two axes shrink."""
    is_ome = PageLayout.of(info).flavour == OME
    return tuple(map(info.names.index, "YX")) if is_ome else ()


def with_levels(dataset: Dataset, name: str, shapes: Sequence[Shape]) -> tuple[Dataset, list[str]]:
    """See `Format.with_levels`. tifffile takes the levels right after their image."""
    nodes: dict[str, Node] = {}
    info, names = (
        dataset.arrays[name],
        [f"{name} level {n + 1}".strip() for n in range(len(shapes))],
    )
    layout = PageLayout.of(info)
    for path, node in dataset.nodes.items():
        nodes[path] = node
        if path == name:
            keywords = layout.keywords | {"subifds": len(shapes)}
            nodes[path] = replace(info, details=replace(layout, keywords=keywords))
            nodes |= {new: _level(info, shape) for new, shape in zip(names, shapes, strict=True)}
    return replace(dataset, nodes=nodes), names


def _level(full: ArrayInfo, shape: Shape) -> ArrayInfo:
    layout, (length, width) = PageLayout.of(full), (shape[axis] for axis in level_axes(full))
    page = (*layout.frame.page[:LENGTH], length, width, *layout.frame.page[WIDTH + 1 :])
    frame, segment = Frame.of(shape, page), layout.segment
    assert frame is not None
    keywords = {key: layout.keywords[key] for key in _OF_EVERY_LEVEL if key in layout.keywords}
    keywords |= {"subfiletype": _REDUCED, "metadata": None}
    if segment and "tile" not in keywords:
        segment = tuple(map(min, segment, page))
        keywords["rowsperstrip"] = segment[LENGTH]
    return replace(
        full,
        shape=shape,
        attrs={},
        placement=None,
        chunks=frame.chunks(tuple(map(min, segment, page)), full.ndim) if segment else None,
        details=replace(layout, keywords=keywords, frame=frame, segment=segment),
    )
