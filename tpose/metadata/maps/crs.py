"""A coordinate reference system (CRS), in the spelling of the file that it came from.

pyproj is imported only when two spellings differ, or when a target needs another one. So a
GeoTIFF is cut, or joined with its like, without it.
"""

from __future__ import annotations

import functools
import json
import warnings
from typing import TYPE_CHECKING, Any, Literal

from tpose.core.frozen import frozen
from tpose.core.placement import Frame

if TYPE_CHECKING:
    import pyproj

WGS84 = "EPSG:4326"


@frozen
class Crs(Frame):
    """`definition` is "EPSG:32633", WKT, a string of PROJ, or CF's parameters as a JSON object.

    Any other text stands for a CRS that only its own format can express.
    """

    kind: Literal["map"] = "map"

    def matches(self, other: Frame) -> bool:
        if other.kind != "map" or self.definition == other.definition:
            return other.kind == "map"
        ours, theirs = self.parsed, _parsed(other.definition)
        if ours is None or theirs is None:
            return False
        if ours.equals(theirs, ignore_axis_order=True):
            return True
        return self.code is not None and self.code == _code(other.definition)

    @property
    def parsed(self) -> pyproj.CRS | None:
        """The CRS as pyproj has it, or None if pyproj cannot tell what it is."""
        return _parsed(self.definition)

    @property
    def code(self) -> int | None:
        """The number under which EPSG lists the CRS."""
        return _code(self.definition)

    @property
    def unit(self) -> str | None:
        """The unit of x and y, by pyproj."""
        axes = self.parsed.axis_info if self.parsed else ()
        return axes[0].unit_name.lower().replace("metre", "meter") if axes else None

    @property
    def esri_wkt(self) -> str | None:
        """The dialect of WKT that ENVI and GeoTIFF hold, if it can say the same."""
        import pyproj

        try:
            return self.parsed.to_wkt("WKT1_ESRI") if self.parsed else None
        except pyproj.exceptions.CRSError:
            return None

    @property
    def cf_attributes(self) -> dict[str, Any]:
        """The attributes of a grid mapping variable."""
        found = _parsed(f"EPSG:{self.code}") if self.code else self.parsed
        with warnings.catch_warnings(action="ignore"):  # of parameters that only the WKT holds
            return found.to_cf() if found else {}


@functools.lru_cache(64)
def _parsed(definition: str) -> pyproj.CRS | None:
    if not definition:
        return None
    import pyproj

    try:
        if definition.startswith("{"):
            return pyproj.CRS.from_cf(json.loads(definition))
        # PROJ would open a file that `+init=` names, and guess at a bare name.
        is_known = definition.startswith(("EPSG:", "+proj=")) and "init=" not in definition
        return pyproj.CRS(definition) if is_known else pyproj.CRS.from_wkt(definition)
    except (pyproj.exceptions.CRSError, LookupError, TypeError, ValueError, AttributeError):
        return None


@functools.lru_cache(64)
def _code(definition: str) -> int | None:
    if definition.startswith("EPSG:") and definition[5:].isdecimal():
        return int(definition[5:])
    found = _parsed(definition)
    return found.to_epsg() if found else None
