"""GeoTIFF's keys, which give a CRS by its EPSG code or else parameter by parameter."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from tpose.metadata.maps.crs import Crs

DIRECTORY, DOUBLES, TEXTS = "GeoKeyDirectoryTag", "GeoDoubleParamsTag", "GeoAsciiParamsTag"
TAGS = (DIRECTORY, DOUBLES, TEXTS)
Keys = dict[int, Any]

_IN_DOUBLES, _IN_TEXTS = 34736, 34737  # the codes of the tags that hold a key's value
_MODEL, _RASTER, _GEOGRAPHIC, _PROJECTED, _CITATION, _UNIT = 1024, 1025, 2048, 3072, 3073, 3076
_DATUM, _MERIDIAN, _ANGLES, _ELLIPSOID, _MAJOR, _MINOR = 2050, 2051, 2054, 2056, 2057, 2058
_FLATTENING, _MERIDIAN_AT, _TO_WGS84, _PROJECTION, _METHOD = 2059, 2061, 2062, 3074, 3075
_IS_PROJECTED, _IS_GEOGRAPHIC, _IS_AREA, _IS_POINT, _USER_DEFINED = 1, 2, 1, 2, 32767
_ESRI = "ESRI PE String = "  # GDAL and ArcGIS read WKT from a citation that starts with this
_UNITS = {9001: "meter", 9002: "foot", 9003: "us survey foot"}
_METERS = {9001: 1.0, 9002: 0.3048, 9003: 1200 / 3937}
# PROJ's names for the methods of projection, and for the keys of their parameters.
_METHODS = {
    1: "tmerc", 7: "merc", 8: "lcc", 9: "lcc", 10: "laea", 11: "aea", 12: "aeqd", 13: "eqdc",
    14: "stere", 15: "stere", 16: "sterea", 17: "eqc", 18: "cass", 19: "gnom", 21: "ortho",
    22: "poly", 23: "robin", 24: "sinu", 28: "cea",
}  # fmt: skip
_PARAMETERS = {
    3078: "lat_1", 3079: "lat_2", 3080: "lon_0", 3081: "lat_0", 3082: "x_0", 3083: "y_0",
    3084: "lon_0", 3085: "lat_0", 3086: "x_0", 3087: "y_0", 3088: "lon_0", 3089: "lat_0",
    3090: "x_0", 3091: "y_0", 3092: "k_0", 3093: "k_0", 3095: "lon_0",
}  # fmt: skip
_ELLIPSOIDS = {7030: "WGS84", 7019: "GRS80", 7008: "clrk66", 7022: "intl", 7004: "bessel"}
_DATUMS = {6326: "WGS84", 6269: "NAD83", 6267: "NAD27"}


def keys_of(attrs: Mapping[str, Any]) -> Keys:
    """The value of each key, by its number. Those after a damaged one are passed over."""
    keys: Keys = {}
    with contextlib.suppress(LookupError, TypeError, ValueError):
        for key, tag, count, at in np.reshape(attrs[DIRECTORY], (-1, 4))[1:].astype(int).tolist():
            if tag == _IN_TEXTS:
                keys[key] = str(attrs[TEXTS])[at : at + count].rstrip("|\0")
            elif tag == _IN_DOUBLES:
                numbers = tuple(map(float, np.ravel(attrs[DOUBLES])[at : at + count]))
                keys[key] = numbers if count > 1 else numbers[0]
            else:
                keys[key] = at
    return keys


def is_point(keys: Keys) -> bool:
    """Whether the tags count from the centre of the first pixel, and not from its corner."""
    return keys.get(_RASTER) == _IS_POINT


def unit_of(keys: Keys) -> str | None:
    """The unit of x and y, where it is known without looking the CRS up."""
    if keys.get(_MODEL) == _IS_GEOGRAPHIC:
        return "degree" if keys.get(_ANGLES, 9102) in (9102, 9122) else None
    is_utm = keys.get(_PROJECTED) in range(32601, 32762)
    return _UNITS.get(keys.get(_UNIT, 9001 if is_utm else 0))


def crs_of(keys: Keys) -> Crs:
    """The CRS that the keys define."""
    code = keys.get(_GEOGRAPHIC if keys.get(_MODEL) == _IS_GEOGRAPHIC else _PROJECTED)
    if code in range(1, _USER_DEFINED):
        return Crs(definition=f"EPSG:{code}")
    if (citation := str(keys.get(_CITATION))).startswith(_ESRI):
        return Crs(definition=citation.removeprefix(_ESRI))
    numbers = {k: v for k, v in sorted(keys.items()) if k > _RASTER and not isinstance(v, str)}
    with contextlib.suppress(LookupError, TypeError):
        return Crs(definition=_as_proj(keys))
    return Crs(definition=f"GeoTIFF keys {numbers}" if numbers else "")


def _as_proj(keys: Keys) -> str:
    """A LookupError means that the keys say something that is not understood."""
    is_usual = keys.get(_ANGLES, 9102) in (9102, 9122) and not keys.get(_MERIDIAN_AT)
    if not is_usual or keys.get(_MERIDIAN, 8901) not in (8901, _USER_DEFINED):
        raise LookupError("angles are not degrees from Greenwich")
    terms: dict[str, Any]
    if keys[_MODEL] == _IS_GEOGRAPHIC:
        terms = {"proj": "longlat"}
    elif keys.get(_PROJECTION) in range(16001, 16161):
        south, zone = divmod(keys[_PROJECTION] - 16000, 100)
        terms = {"proj": "utm +south" if south else "utm", "zone": zone}
    else:
        terms = _projection(keys)
    if terms["proj"] != "longlat":
        terms["to_meter"] = meters = _METERS[keys.get(_UNIT, 9001)]
        terms |= {name: terms[name] * meters for name in ("x_0", "y_0") if name in terms}
    # EPSG numbers the older datums 2000 above their geographic systems.
    if datum := _DATUMS.get(keys.get(_DATUM) or keys.get(_GEOGRAPHIC, 0) + 2000):
        terms["datum"] = datum
    elif _MAJOR not in keys:
        terms["ellps"] = _ELLIPSOIDS[keys[_ELLIPSOID]]
    elif keys.get(_FLATTENING):
        terms |= {"a": keys[_MAJOR], "rf": keys[_FLATTENING]}
    else:
        terms |= {"a": keys[_MAJOR], "b": keys.get(_MINOR, keys[_MAJOR])}
    if _TO_WGS84 in keys:
        terms["towgs84"] = ",".join(map(repr, keys[_TO_WGS84]))
    return " ".join(f"+{name}={value}" for name, value in terms.items())


def _projection(keys: Keys) -> dict[str, Any]:
    terms: dict[str, Any] = {"proj": _METHODS[method := keys[_METHOD]]}
    terms |= {name: float(keys[key]) for key, name in _PARAMETERS.items() if key in keys}
    if method == 9:  # a cone that touches the globe at the origin's latitude
        terms["lat_1"] = terms["lat_0"]
    elif method == 15 and abs(terms["lat_0"]) != 90:  # polar: the key is where the scale is true
        terms |= {"lat_ts": terms["lat_0"], "lat_0": 90 if terms["lat_0"] > 0 else -90}
    elif method in (7, 17, 28) and "lat_1" in terms:
        terms["lat_ts"] = terms.pop("lat_1")
    return terms


def tags_for(crs: Crs) -> dict[str, Any]:
    """The tags that give a CRS, for pixels that are areas. None at all if they cannot."""
    if crs.parsed is None:
        return {}
    entries, tags = [(_RASTER, 0, 1, _IS_AREA)], dict[str, Any]()
    if crs.code in range(1, _USER_DEFINED) and not crs.parsed.is_compound:
        model, key = (
            (_IS_GEOGRAPHIC, _GEOGRAPHIC)
            if crs.parsed.is_geographic
            else (_IS_PROJECTED, _PROJECTED)
        )
        entries += [(_MODEL, 0, 1, model), (key, 0, 1, crs.code or 0)]
        entries += [(_UNIT, 0, 1, code) for code, unit in _UNITS.items() if unit == crs.unit]
    elif (wkt := crs.esri_wkt) and wkt.isascii() and "|" not in wkt and len(wkt) < 60_000:
        tags[TEXTS] = f"{_ESRI}{wkt}|"
        entries += [(_MODEL, 0, 1, _USER_DEFINED), (_CITATION, _IN_TEXTS, len(tags[TEXTS]), 0)]
    else:
        return {}
    return {DIRECTORY: [1, 1, 0, len(entries), *np.ravel(sorted(entries)).tolist()], **tags}
