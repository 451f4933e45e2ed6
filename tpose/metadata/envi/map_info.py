"""`map info` and the fields beside it, which place an ENVI scene on a map.

    map info = {UTM, 1, 1, 600000, 4000000, 2, 2, 10, North, WGS-84, units=Meters, rotation=30}

After the projection come a pixel, its map coordinates and the size of a pixel. Pixels count from
(1, 1), the outer corner of the first. GDAL rotates about that corner, whichever pixel is given.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo
from tpose.core.units import unit_name
from tpose.metadata.envi.fields import items_of
from tpose.metadata.maps.bands import plural
from tpose.metadata.maps.crs import WGS84, Crs
from tpose.metadata.maps.grid import Grid, Page, map_rows

MAP_INFO, WKT, PARAMETERS = FIELDS = "map info", "coordinate system string", "projection info"
_GEOGRAPHIC = "Geographic Lat/Lon"
# By datum: EPSG's code of latitude and longitude, and the one that UTM's zones count from.
_DATUMS = {
    "wgs-84": (4326, 32600),
    "wgs-72": (4322, 32200),
    "north america 1983": (4269, 26900),
    "north america 1927": (4267, 26700),
}
_UNITS = {"degrees": "degree", "feet": "foot", "foot_us": "us survey foot", "metre": "meter"}


def grid_in(attrs: Mapping[str, Any]) -> Grid | None:
    """The grid that the fields give, as GDAL reads it."""
    items = list(map(str, items_of(attrs.get(MAP_INFO, ()))))
    settings = {k.strip().lower(): v.strip() for k, _, v in (i.partition("=") for i in items[7:])}
    try:
        column, row, east, north, width, height = map(float, items[1:7])
        angle = float(settings.get("rotation", 0))
        cos, sin = (round(f(math.radians(angle)), 15) for f in (math.cos, math.sin))
    except ValueError:
        return None
    x, y = east - (column - 1) * width, north + (row - 1) * height
    transform = x, cos * width, sin * width, y, sin * height, -cos * height
    if abs(angle) == 180:  # GDAL's mark of a scene with south up
        transform = x, width, 0.0, y, 0.0, height
    in_wkt = re.findall(r'UNIT\["([^"]*)"', str(attrs.get(WKT, "")))
    usual = in_wkt[-1] if in_wkt else "degree" if "lat/lon" in items[0].lower() else "meter"
    unit = unit_name(settings.get("units") or usual).lower()
    unit = _UNITS.get(unit, unit)
    grid = Grid(transform, _crs(items, unit, attrs), unit)
    return grid if grid.is_valid else None


def _crs(items: list[str], unit: str, attrs: Mapping[str, Any]) -> Crs:
    if isinstance(wkt := attrs.get(WKT), str) and wkt.strip():
        return Crs(definition=wkt.strip())
    name, words = items[0].lower(), [item.lower() for item in items[7:] if "=" not in item]
    if name == "arbitrary":
        return Crs()
    if name == _GEOGRAPHIC.lower() and unit == "degree" and (words or ["wgs-84"])[0] in _DATUMS:
        return Crs(definition=f"EPSG:{_DATUMS[(words or ['wgs-84'])[0]][0]}")
    if name == "utm" and unit == "meter" and len(words) > 1 and words[0].isdecimal():
        zone, is_south = int(words[0]), words[1] == "south"
        datum = words[2] if words[2:] else "north america 1927"
        is_listed = 0 < zone <= 60 if datum.startswith("wgs") else 0 < zone <= 22 and not is_south
        if datum in _DATUMS and is_listed:
            return Crs(definition=f"EPSG:{_DATUMS[datum][1] + 100 * is_south + zone}")
    rest = (name, *words, unit, *items_of(attrs.get(PARAMETERS, ())))
    return Crs(definition=f"ENVI's {', '.join(map(str, rest))}")


def with_fields(info: ArrayInfo, page: Page | None) -> ArrayInfo:
    """The array whose fields give its place on the map, or none if they cannot."""
    old, grid = grid_in(info.attrs), Grid.of(info, page)
    if old is None and not map_rows(info):
        return info
    if grid and old and old.crs == grid.crs and grid.lies_as(old):
        return info
    attrs = {key: value for key, value in info.attrs.items() if key not in FIELDS}
    if grid and (sizes := _sizes(grid, old)):
        if old and old.crs == grid.crs:
            attrs |= {key: info.attrs[key] for key in FIELDS if key in info.attrs}
        else:
            attrs |= _fields_for(grid)
        name, *rest = items_of(attrs[MAP_INFO])
        rest = [str(item) for item in rest[6:] if not str(item).lower().startswith("rotation")]
        numbers = 1.0, 1.0, grid.transform[0], grid.transform[3], *sizes[:2]
        texts = (repr(float(number)).removesuffix(".0") for number in numbers)
        rotation = [f"rotation={sizes[2]:.15g}"] if sizes[2] else []
        attrs[MAP_INFO] = [str(name), *texts, *rest, *rotation]
    return replace(info, attrs=attrs)


def _sizes(grid: Grid, old: Grid | None) -> tuple[float, float, float] | None:
    """The width and the height of a pixel and the rotation, if ENVI can express the grid.

    ENVI and GDAL agree on a rotation only for square pixels, so no other is written anew.
    """
    _, a, b, _, c, d = grid.transform
    if grid.is_aligned:
        return a, -d, 0.0
    width, angle = math.hypot(a, b), math.atan2(b, a)
    height = c * math.sin(angle) - d * math.cos(angle)
    is_skewed = abs(a * c + b * d) > 1e-9 * width * abs(height)
    is_as_it_was = old is not None and all(
        grid.transform[n] == old.transform[n] for n in (1, 2, 4, 5)
    )
    if is_skewed or not (is_as_it_was or math.isclose(width, height, rel_tol=1e-9)):
        return None
    return float(f"{width:.14g}"), float(f"{height:.14g}"), round(math.degrees(angle), 12)


def _fields_for(grid: Grid) -> dict[str, Any]:
    """The fields for a CRS, with None in place of the six numbers."""
    crs, blank = grid.crs, [None] * 6
    unit = crs.unit or grid.unit or ""
    # GDAL takes any feet that `map info` names for international ones, whatever the WKT says.
    units = [f"units={plural(unit)}"] if unit.endswith("meter") else []
    if crs.parsed is None or not (wkt := crs.esri_wkt):
        return {MAP_INFO: ["Arbitrary", *blank, "0", "North", *units]}
    name, rest = re.sub(r"[^\w /.-]", " ", crs.parsed.name), list[str]()
    if f"EPSG:{crs.code}" == WGS84:
        name, rest = _GEOGRAPHIC, ["WGS-84", "units=Degrees"]
    elif crs.code and (code := crs.code) // 100 in (326, 327) and 0 < code % 100 <= 60:
        name, rest = "UTM", [str(code % 100), "North" if code < 32700 else "South", "WGS-84"]
    return {MAP_INFO: [name, *blank, *rest, *units], WKT: wkt}
