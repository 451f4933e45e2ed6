"""The world coordinate keywords of FITS, which are attributes under their own names.

Axis `j` counts from 1 and from the fastest axis, so it is the array's axis `ndim - j`. A header
has a primary description and up to 26 alternates, whose keywords end in a letter, as in CRPIX1A.
For pixel `p`, counted from 1, the linear part of a description is

    CDELTi * sum(PCi_j * (p[j] - CRPIXj))    or    sum(CDi_j * (p[j] - CRPIXj))
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tpose.core.geometry import Geometry, Sampling, unit_name, unit_symbol
from tpose.core.model import ArrayInfo, Names
from tpose.metadata.headers.fields import same_size

_AXIS, _LETTER = "([1-9][0-9]?)", "([A-Z]?)"
_SCALARS = "CTYPE|CUNIT|CRVAL|CDELT|CRPIX|CROTA|CNAME|CRDER|CSYER|CZPHS|CPERI|LTV|NPIX|NAXIS"
_SCALAR = re.compile(f"({_SCALARS}){_AXIS}{_LETTER}")
_MATRIX = re.compile(f"(PC|CD|LTM)0?{_AXIS}_0?{_AXIS}{_LETTER}")
_OLD_MATRIX = re.compile("(PC|CD)00([1-9])00([1-9])()")  # from the drafts, as in PC001002
_PARAMETER = re.compile(f"(PV|PS|WAT){_AXIS}(_[0-9]{{1,3}}){_LETTER}")
_OF_THE_ARRAY = ("LTV", "LTM", "NPIX", "NAXIS", "WAT")  # these make no description
_LONGITUDE = re.compile("RA--|[A-Z]LON|[A-Z]{2}LN")
_LATITUDE = re.compile("DEC-|[A-Z]LAT|[A-Z]{2}LT")
_SPECTRAL = re.compile("FREQ|ENER|WAVN|VRAD|WAVE|VOPT|ZOPT|AWAV|VELO|BETA|FELO")
_NOT_LINEAR = re.compile(r".{4}-(?!LSR|LSD|HEL|OBS|GEO|GAL)\w{3}|FELO|STOKES|COMPLEX")
_POLYNOMIALS = ("TPV", "TNX", "ZPX")
_LAST_OF_TAN = 4  # a PV keyword with a higher number marks TPV, which SCAMP used to call TAN
_SYMBOLS = {"angstrom": "Angstrom"}
_ANGLES = {"deg": 1.0, "degree": 1.0, "arcmin": 1 / 60, "arcsec": 1 / 3600, "rad": 180 / math.pi}


class Keyword(NamedTuple):
    """A keyword with axis numbers. PV2_1A is ("PV", (2,), "_1", "A")."""

    root: str
    axes: tuple[int, ...]
    parameter: str = ""
    letter: str = ""

    def __str__(self) -> str:
        return f"{self.root}{'_'.join(map(str, self.axes))}{self.parameter}{self.letter}"


@functools.lru_cache(4096)
def parse_keyword(key: str) -> Keyword | None:
    """The parts of a keyword, or None if it has no axis number."""
    if found := _SCALAR.fullmatch(key):
        return Keyword(found[1], (int(found[2]),), "", found[3])
    if found := _MATRIX.fullmatch(key) or _OLD_MATRIX.fullmatch(key):
        return Keyword(found[1], (int(found[2]), int(found[3])), "", found[4])
    if found := _PARAMETER.fullmatch(key):
        return Keyword(found[1], (int(found[2]),), found[3], found[4])
    return None


def numeric(value: Any, default: float) -> float:
    """A keyword's number. Like WCSLIB, this ignores a value of any other type."""
    is_number = isinstance(value, int | float | np.integer | np.floating)
    return float(value) if is_number and math.isfinite(value) else default


class Wcs:
    """A copy of some attributes, which its methods change in place."""

    def __init__(self, attrs: Mapping[str, Any], rank: int) -> None:
        self.rank = rank
        self.attrs = {str(parse_keyword(key) or key): value for key, value in attrs.items()}

    @classmethod
    def find(cls, info: ArrayInfo) -> Wcs | None:
        """An array's attributes, unless their NAXISj show that they count axes in another way."""
        lengths = {f"NAXIS{j}": length for j, length in enumerate(reversed(info.shape), 1)}
        fits = all(numeric(info.attrs.get(key), n) == n for key, n in lengths.items())
        return cls(info.attrs, info.ndim) if fits and info.attrs else None

    def keywords(self) -> Iterator[Keyword]:
        """Those that have axis numbers."""
        return filter(None, map(parse_keyword, list(self.attrs)))

    def descriptions(self) -> list[Description]:
        """The primary description and the alternates, as far as the header has them."""
        letters = {each.letter for each in self.keywords() if each.root not in _OF_THE_ARRAY}
        return [Description(self, letter) for letter in sorted(letters)]

    def names(self) -> Names:
        """RA---TAN gives "ra". A name that two axes would share goes to neither."""
        primary = Description(self, "")
        names = [primary.axis_type(j).lower() for j in range(self.rank, 0, -1)]
        names = [re.sub(r"-{2,}.*|(?<=^.{4})-.*", "", name) for name in names]
        names = [re.sub(r"\W+", "_", name).strip("_") for name in names]
        usable = (name[:1].isalpha() and names.count(name) == 1 for name in names)
        return tuple(name if ok else None for name, ok in zip(names, usable, strict=True))

    def geometry(self) -> Geometry | None:
        """The axes whose coordinate is linear in their own index, which the sky's are not."""
        found = tuple(Description(self, "").sampling(j) for j in range(self.rank, 0, -1))
        return found if any(found) else None

    def take_geometry(self, geometry: Geometry | None, warn: Callable[[str], None]) -> None:
        """Give the primary description these sizes, which the user may have overridden."""
        primary = Description(self, "")
        for j, given in enumerate(reversed(geometry or ()), 1):
            if given and not same_size(given, primary.sampling(j)) and not primary.resize(j, given):
                unit = primary.unit(j)
                warn(f"FITS axis {j} is in {unit}, so a size in {given.unit} is not applied to it.")


class Description:
    """One of a header's descriptions of its axes."""

    def __init__(self, wcs: Wcs, letter: str) -> None:
        self._wcs, self._attrs, self.letter = wcs, wcs.attrs, letter

    def key(self, root: str, *axes: int) -> str:
        """The name of one of its keywords."""
        return str(Keyword(root, axes, "", self.letter))

    def number(self, root: str, *axes: int, default: float) -> float:
        """The value of one of its keywords."""
        return numeric(self._attrs.get(self.key(root, *axes)), default)

    def keywords(self, *roots: str) -> list[Keyword]:
        """Its keywords with these roots, or all of them."""
        own = (each for each in self._wcs.keywords() if each.letter == self.letter)
        return [k for k in own if (k.root in roots if roots else k.root not in _OF_THE_ARRAY)]

    def axis_type(self, j: int) -> str:
        """CTYPE, or "" if there is none."""
        value = self._attrs.get(self.key("CTYPE", j))
        return value.strip().upper() if isinstance(value, str) else ""

    def unit(self, j: int) -> str | None:
        """CUNIT, which on the sky is degrees by default."""
        value = self._attrs.get(self.key("CUNIT", j))
        given = unit_name(value) if isinstance(value, str) else ""
        return given or ("deg" if j in self.sky_axes() else None)

    def _axes_of_type(self, pattern: re.Pattern[str]) -> list[int]:
        typed = (each.axes[0] for each in self.keywords("CTYPE"))
        return [j for j in typed if pattern.match(self.axis_type(j).ljust(4, "-"))]

    def sky_axes(self) -> tuple[int, ...]:
        """The axes of longitude and latitude, or none."""
        found = self._axes_of_type(_LONGITUDE)[:1] + self._axes_of_type(_LATITUDE)[:1]
        return tuple(found) if len(found) == 2 else ()

    def sky_polynomial(self) -> str | None:
        """TPV, TNX or ZPX, if the sky's projection is distorted by one of these polynomials."""
        if not (sky := self.sky_axes()):
            return None
        projection = self.axis_type(sky[0])[5:8]
        numbers = (int(k.parameter[1:]) for k in self.keywords("PV") if k.axes[0] in sky)
        if projection == "TAN" and max(numbers, default=0) > _LAST_OF_TAN:
            return "TPV"
        return projection if projection in _POLYNOMIALS else None

    def spectral_axes(self) -> list[int]:
        """The axis of frequency, wavelength or velocity, if there is one."""
        return self._axes_of_type(_SPECTRAL)

    def coupled(self, j: int) -> set[int]:
        """The axes that an axis shares a rotation or a projection with, and the axis itself."""
        pairs = [k.axes for k in self.keywords("PC", "CD") if numeric(self._attrs[str(k)], 0)]
        return {j}.union(*(axes for axes in (*pairs, self.sky_axes()) if j in axes))

    def step(self, j: int) -> float | None:
        """The signed distance between pixels along an axis, if a keyword gives it."""
        if self.keywords("CD") and not self.keywords("PC"):
            column = {i: self.number("CD", i, j, default=0) for i in self.coupled(j)}
        elif self.key("CDELT", j) in self._attrs or self.number("PC", j, j, default=1) != 1:
            column = {
                i: self.number("CDELT", i, default=1) * self.number("PC", i, j, default=i == j)
                for i in self.coupled(j)
            }
        else:
            return None
        return math.copysign(math.hypot(*column.values()), column[j]) or None

    def sampling(self, j: int) -> Sampling | None:
        """The axis in the model that all formats share, if it fits that."""
        step = self.step(j)
        if not step or len(self.coupled(j)) > 1 or _NOT_LINEAR.match(self.axis_type(j)):
            return None
        first = 1 - self.number("CRPIX", j, default=0)
        origin = self.number("CRVAL", j, default=0) + first * step
        return Sampling(step, self.unit(j), origin) if math.isfinite(origin) else None

    def resize(self, j: int, given: Sampling) -> bool:
        """Give an axis another pixel size. False if the unit measures something else."""
        step, unit = self.step(j), self.unit(j)
        if unit is None and given.unit:
            given = (given.converted("millimeter") if given.unit == "inch" else None) or given
            unit = given.unit or ""
            self._attrs[self.key("CUNIT", j)] = _SYMBOLS.get(unit) or unit_symbol(unit)
        if unit in _ANGLES and given.unit in _ANGLES:
            given = Sampling(given.step * _ANGLES[given.unit] / _ANGLES[unit], unit)
        if (converted := given.converted(unit) if unit and given.unit else given) is None:
            return False
        if step is None:
            for root, value in {"CRPIX": 1.0, "CRVAL": converted.origin}.items():
                self._attrs.setdefault(self.key(root, j), value)
            self._scale(j, converted.step)
        elif j in self.sky_axes():  # around the reference pixel, where the projection touches
            self.rotation_to_matrix()
            self._scale(j, abs(converted.step / step))
        else:
            self.resample(j, 0, abs(converted.step / step))
        return True

    def rotation_to_matrix(self) -> None:
        """Replace CROTA, which holds only for the sky axes as they are, by a PC matrix."""
        rotations = self.keywords("CROTA")
        has_matrix, sky = self.keywords("PC", "CD"), self.sky_axes()
        if not (has_matrix or sky) or not any(numeric(self._attrs[str(k)], 0) for k in rotations):
            return
        if not has_matrix:
            lon, lat = sky
            angle = math.radians(self.number("CROTA", lat, default=0))
            ratio = (self.number("CDELT", lat, default=1) or 1) / (
                self.number("CDELT", lon, default=1) or 1
            )
            self._attrs[self.key("PC", lon, lon)] = math.cos(angle)
            self._attrs[self.key("PC", lon, lat)] = -math.sin(angle) * ratio
            self._attrs[self.key("PC", lat, lon)] = math.sin(angle) / ratio
            self._attrs[self.key("PC", lat, lat)] = math.cos(angle)
        for each in rotations:
            del self._attrs[str(each)]

    def resample(self, j: int, start: int, step: float) -> None:
        """Describe the axis whose index `i`, from 0, is the old index `start + step * i`."""
        self._attrs[self.key("CRPIX", j)] = moved_pixel(
            self.number("CRPIX", j, default=0), start, step
        )
        if step != 1:
            self._scale(j, step)

    def _scale(self, j: int, factor: float) -> None:
        """Multiply column `j` of the matrix. CDELT takes the factor wherever that is the same.

        It is not under a rotation, nor under a polynomial, which WCSLIB applies before CDELT.
        """
        matrix = [k for k in self.keywords("PC", "CD") if numeric(self._attrs[str(k)], 0)]
        uses_cd = self.keywords("CD") and not self.keywords("PC")
        is_rotated = any(k.root == "PC" and j in k.axes and k.axes != (j, j) for k in matrix)
        in_pc = is_rotated or (not uses_cd and j in self.sky_axes() and self.sky_polynomial())
        scaled = {str(k): 0.0 for k in matrix if k.axes[1] == j and (in_pc or k.root == "CD")}
        if in_pc:
            scaled[self.key("PC", j, j)] = 1.0
        elif not uses_cd or self.key("CDELT", j) in self._attrs:
            scaled[self.key("CDELT", j)] = 1.0
        if uses_cd and not any(j in k.axes for k in matrix):  # readers take it for unity
            self._attrs[self.key("CD", j, j)] = factor
        for key, default in scaled.items():
            self._attrs[key] = numeric(self._attrs.get(key), default) * factor


def moved_pixel(pixel: float, start: int, step: float) -> float:
    """A position counted from 1, on the axis that begins at index `start` and takes steps."""
    return (pixel - 1 - start) / step + 1
