"""World files, which place an image on a map with six numbers, and the `.prj` that has the CRS.

The last two numbers give the centre of the first pixel. As in GDAL, a TIFF's own tags come first.
"""

from __future__ import annotations

from tpose.core.model import ArrayInfo
from tpose.metadata.geotiff.place import page_of
from tpose.metadata.maps.crs import Crs
from tpose.metadata.maps.grid import Grid, map_rows
from tpose.metadata.sidecars.following import CannotFollowError, Following, text_of


def placed(info: ArrayInfo) -> ArrayInfo:
    """The array with the place that its world file gives, unless it has one."""
    files = {each.kind: each for each in reversed(info.sidecars)}
    if "world" not in files or map_rows(info) or (page := page_of(info)) is None:
        return info
    try:  # some programs write decimal commas
        a, c, b, d, x, y = map(float, text_of(files["world"]).replace(",", ".").split()[:6])
        crs = Crs(definition=text_of(files["projection"]).strip() if "projection" in files else "")
    except (ValueError, CannotFollowError):
        return info
    grid = Grid((x - (a + b) / 2, a, b, y - (c + d) / 2, c, d), crs, crs.unit)
    return grid.given_to(info, page) if grid.is_valid else info


def world(job: Following) -> str:
    """The six numbers of the result."""
    x, a, b, y, c, d = _grid(job).transform
    return "".join(f"{each!r}\n" for each in (a, c, b, d, x + (a + b) / 2, y + (c + d) / 2))


def projection(job: Following) -> None:
    """The file holds for as long as the result lies on the map."""
    _grid(job)
    job.same([text for text, _ in job.parts(str.strip)])


def _grid(job: Following) -> Grid:
    if (grid := Grid.of(job.result, job.page)) is None:
        raise CannotFollowError("the result's rows and columns have no known place on a map")
    return grid
