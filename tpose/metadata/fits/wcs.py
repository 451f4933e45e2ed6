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
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tpose.axes.axis_map import AxisMap
from tpose.core.box import Array, Shape
from tpose.core.frozen import frozen
from tpose.core.model import ArrayInfo, Names
from tpose.core.positions import Positions, Stride, stride_of
from tpose.core.units import unit_name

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
_OTHER_STANDARD = re.compile("STOKES|COMPLEX|TIME$|UTC$|TAI$|TT$|TDB$|MJD$")
_NUMBERS = ("CRVAL", "CRPIX", "CDELT", "PC", "CD")
_UNITS = {"FREQ": "Hz", "ENER": "J", "WAVN": "m-1", "WAVE": "meter", "AWAV": "meter"}
_UNITS |= dict.fromkeys(("VRAD", "VOPT", "VELO", "FELO"), "m/s")
_POLYNOMIALS = ("TPV", "TNX", "ZPX")
_LAST_OF_TAN = 4  # a PV keyword with a higher number marks TPV, which SCAMP used to call TAN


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


def is_standard_type(name: str) -> bool:
    """Whether readers would take an axis of this CTYPE for a coordinate, even with no numbers."""
    padded = name.upper().ljust(4, "-")
    is_known = any(each.fullmatch(padded) for each in (_LONGITUDE, _LATITUDE, _SPECTRAL))
    return is_known or bool(_OTHER_STANDARD.match(name.upper()))


class Wcs:
    """A copy of some attributes, which its methods change in place."""

    def __init__(self, attrs: Mapping[str, Any], rank: int) -> None:
        self.rank = rank
        self.attrs = {str(parse_keyword(key) or key): value for key, value in attrs.items()}
        self.primary = Description(self, "")

    def text(self, key: str) -> str:
        """A keyword's text, or "" if it has none."""
        value = self.attrs.get(key)
        return value.strip() if isinstance(value, str) else ""

    def remove(self, keys: Iterable[str | Keyword]) -> list[str]:
        """Delete keywords, and return the names of those that were there."""
        return [key for key in list(map(str, keys)) if self.attrs.pop(key, None) is not None]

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
        primary, axes = self.primary, list(range(self.rank, 0, -1))
        if primary.sky_polynomial() and primary.is_exchanged():
            axes = [{1: 2, 2: 1}.get(j, j) for j in axes]
        names = [primary.name(j) for j in axes]
        return tuple(name if names.count(name) == 1 else None for name in names)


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

    def value(self, keyword: Keyword) -> float:
        """The number in one of its keywords, or 0."""
        return numeric(self._attrs.get(str(keyword)), 0)

    def keywords(self, *roots: str) -> list[Keyword]:
        """Its keywords with these roots, or all of them."""
        own = (each for each in self._wcs.keywords() if each.letter == self.letter)
        return [k for k in own if (k.root in roots if roots else k.root not in _OF_THE_ARRAY)]

    def axis_type(self, j: int) -> str:
        """CTYPE, or "" if there is none."""
        return self._wcs.text(self.key("CTYPE", j)).upper()

    def name(self, j: int) -> str | None:
        """A word for an axis, from its type or else from CNAME."""
        name = re.sub(r"-{2,}.*|(?<=^.{4})-.*", "", self.axis_type(j))
        name = re.sub(r"\W+", "_", name or self._wcs.text(self.key("CNAME", j))).strip("_")
        return name.lower() if name[:1].isalpha() else None

    def unit(self, j: int) -> str | None:
        """CUNIT, or the unit that the standard gives an axis of this type."""
        if given := unit_name(self._wcs.text(self.key("CUNIT", j))):
            return given
        return "deg" if j in self.sky_axes() else _UNITS.get(self.axis_type(j)[:4])

    def numbered_axes(self) -> list[int]:
        """The axes that have a coordinate, and not just a name."""
        numbered = {each.axes[0] for each in self.keywords(*_NUMBERS)}
        return sorted(numbered.union(self.sky_axes()))

    def _axes_of_type(self, pattern: re.Pattern[str]) -> list[int]:
        typed = (each.axes[0] for each in self.keywords("CTYPE"))
        return [j for j in typed if pattern.match(self.axis_type(j).ljust(4, "-"))]

    def sky_axes(self) -> tuple[int, ...]:
        """The axes of longitude and latitude, or none if there is no projection of the sky."""
        found = self._axes_of_type(_LONGITUDE)[:1] + self._axes_of_type(_LATITUDE)[:1]
        return tuple(found) if len(found) == 2 and self.axis_type(found[0])[5:] else ()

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

    def matrix(self, count: int) -> Array:
        """The product of CDELT and PC, or else CD, for the first `count` axes."""
        uses_cd = self.keywords("CD") and not self.keywords("PC")
        matrix = np.zeros((count, count)) if uses_cd else np.eye(count)
        for each in self.keywords("CD" if uses_cd else "PC"):
            if max(each.axes) <= count:
                at = each.axes[0] - 1, each.axes[1] - 1
                matrix[at] = numeric(self._attrs[str(each)], matrix[at])
        if uses_cd:  # readers take an axis that the matrix leaves out for unity
            return matrix + np.diag(~(matrix.any(0) | matrix.any(1)))
        return matrix * [[self.number("CDELT", i + 1, default=1)] for i in range(count)]

    def is_exchanged(self) -> bool:
        """Whether world axis 1 runs mainly along pixel axis 2."""
        return self._wcs.rank > 1 and bool(np.argmax(abs(self.matrix(2)[0])))

    def remove_axes(self, axes: Iterable[int]) -> list[str]:
        """Delete the coordinates of these axes, and of any axis that is coupled to them."""
        lost = set(axes)
        while more := set().union(*map(self.coupled, lost)) - lost:
            lost |= more
        return self._wcs.remove(each for each in self.keywords() if lost & set(each.axes))

    def rotation_to_matrix(self) -> None:
        """Replace CROTA, which holds only for the sky axes as they are, by a PC matrix."""
        rotations = self.keywords("CROTA")
        if not any(numeric(self._attrs[str(k)], 0) for k in rotations):
            return
        if not self.keywords("PC", "CD"):
            lon, lat = self.sky_axes() or (1, 2)  # as in solar images, which have no projection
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

    def resample(self, j: int, start: float, step: float) -> None:
        """Describe the axis whose index `i`, from 0, is the old index `start + step * i`."""
        self._attrs[self.key("CRPIX", j)] = moved_pixel(
            self.number("CRPIX", j, default=0), start, step
        )
        if step != 1:
            self.scale(j, step)

    def scale(self, j: int, factor: float) -> None:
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


@frozen
class Moves:
    """An `AxisMap` in the axis numbers of FITS."""

    taken: Mapping[int, Positions]  # for each axis that is cut or flipped
    numbers: Mapping[int, int]  # the new number of each axis that stays whole
    regrouped: frozenset[int]  # the axes that are split, merged or taken by an uneven list
    shape: Shape  # the target's
    is_complete: bool

    @classmethod
    def of(cls, axis_map: AxisMap, shape: Shape) -> Moves:
        """For a source's array of this shape."""
        rank, new_rank = len(shape), len(axis_map.sources)
        pairs = enumerate(zip(axis_map.positions(shape), shape, strict=True))
        taken = {rank - axis: each for axis, (each, n) in pairs if each and each != range(n)}
        numbers = {
            rank - a: new_rank - at for at, a in enumerate(axis_map.sources) if a is not None
        }
        uneven = [axis for axis, cuts in enumerate(axis_map.part_cuts) if cuts]
        uneven += [rank - j for j, each in taken.items() if not stride_of(each)]
        regrouped = frozenset(rank - axis for axis in (*axis_map.regrouped_axes, *uneven))
        return cls(
            taken, numbers, regrouped, axis_map.target_shape(shape), axis_map.is_complete(shape)
        )

    def step(self, j: int) -> int:
        """How many old pixels one new pixel advances."""
        return self._stride(j).step

    def start(self, j: int) -> float:
        """The old index, from 0, of the first new pixel."""
        return self._stride(j).start

    def _stride(self, j: int) -> Stride:
        return stride_of(self.taken.get(j, range(0))) or Stride(0, 1)

    def turns(self, *axes: int) -> bool:
        """Whether more is done to one of these axes than a crop."""
        return any(
            self.numbers.get(j) != j or self.step(j) != 1 or j in self.regrouped for j in axes
        )

    def changes(self, *axes: int) -> bool:
        """Whether anything is done to one of these axes."""
        return self.turns(*axes) or any(j in self.taken for j in axes)


def moved_pixel(pixel: float, start: float, step: float) -> float:
    """A position counted from 1, on the axis that begins at index `start` and takes steps."""
    return (pixel - 1 - start) / step + 1
