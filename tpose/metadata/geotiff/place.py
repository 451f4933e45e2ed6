"""GeoTIFF's tags, which tie the pixel in some row and column of a page to a place on a map."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo
from tpose.metadata.maps import geokeys
from tpose.metadata.maps.grid import Grid, Page, map_rows, named_page
from tpose.metadata.maps.pixels import numbers_of

SCALE, TIEPOINTS, MATRIX = "ModelPixelScaleTag", "ModelTiepointTag", "ModelTransformationTag"
TAGS = (SCALE, TIEPOINTS, MATRIX, *geokeys.TAGS)


def page_of(info: ArrayInfo) -> tuple[int, int] | None:
    """The axes that the tags speak of. Without names they are the last, before any samples."""
    last = info.ndim - 1 - (info.names[-1:] == ("S",))
    is_unnamed = last > 0 and all(
        name in (None, "Q", "I") for name in info.names[last - 1 : last + 1]
    )
    return named_page(info) or ((last - 1, last) if is_unnamed else None)


def grid_in(attrs: Mapping[str, Any]) -> Grid | None:
    """The grid that the tags give. Ground control points give none."""
    scale, tie, matrix = (numbers_of(attrs.get(tag)).tolist() for tag in (SCALE, TIEPOINTS, MATRIX))
    if len(scale) >= 2 and len(tie) >= 6 and all(scale[:2]):
        # As in GDAL, a negative height is taken for a writer's mistake, and north stays up.
        a, b, c, d = scale[0], 0.0, 0.0, -abs(scale[1])
        x, y = tie[3] - tie[0] * a, tie[4] - tie[1] * d
    elif len(matrix) == 16:
        a, b, _, x, c, d, _, y = matrix[:8]
    else:
        return None
    if geokeys.is_point(keys := geokeys.keys_of(attrs)):
        x, y = x - (a + b) / 2, y - (c + d) / 2
    grid = Grid((x, a, b, y, c, d), geokeys.crs_of(keys), geokeys.unit_of(keys))
    return grid if grid.is_valid else None


def with_tags(info: ArrayInfo, page: Page | None) -> ArrayInfo:
    """The array whose tags give its place on the map, or none if they cannot."""
    attrs, old, grid = dict(info.attrs), grid_in(info.attrs), Grid.of(info, page)
    if old is None and not map_rows(info):
        return info
    is_same_crs = old is not None and grid is not None and old.crs.matches(grid.crs)
    if grid and is_same_crs and grid.lies_as(old):
        return info
    for tag in (SCALE, TIEPOINTS, MATRIX) if is_same_crs else TAGS:
        attrs.pop(tag, None)
    if grid:
        attrs |= {} if is_same_crs else geokeys.tags_for(grid.crs)
        attrs |= _numbers(grid, geokeys.is_point(geokeys.keys_of(attrs)), info.attrs)
    return replace(info, attrs=attrs)


def _numbers(grid: Grid, is_point: bool, old: Mapping[str, Any]) -> dict[str, Any]:
    """The third coordinate, of heights, stays as the `old` tags have it."""
    x, a, b, y, c, d = grid.transform
    if is_point:
        x, y = x + (a + b) / 2, y + (c + d) / 2
    scale, tie, matrix = (numbers_of(old.get(tag)).tolist() for tag in (SCALE, TIEPOINTS, MATRIX))
    depth, up = matrix[10:12] if len(matrix) == 16 else (0.0, 0.0)
    if len(scale) == 3 and len(tie) >= 6:
        depth, up = scale[2], tie[5] - tie[2] * scale[2]
    if grid.is_aligned and a > 0 > d:
        return {SCALE: [a, -d, depth], TIEPOINTS: [0.0, 0.0, 0.0, x, y, up]}
    return {MATRIX: [a, b, 0.0, x, c, d, 0.0, y, 0.0, 0.0, depth, up, 0.0, 0.0, 0.0, 1.0]}
