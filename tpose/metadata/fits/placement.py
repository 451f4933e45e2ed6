"""Between the primary description of a FITS header and a `Placement`.

A cube of shape (freq: 40, dec: 50, ra: 60), with a fourth axis for its one polarisation, has

    Linear("ra", "deg", origin=0.03, steps=(0, 0, -0.001, 0), frame=Projection("sky", ...))
    Linear("dec", "deg", origin=-0.025, steps=(0, 0.001, 0, 0), frame=Projection("sky", ...))
    Linear("freq", "Hz", origin=1.4e9, steps=(1e6, 0, 0, 0))
    Linear("stokes", None, origin=1, steps=(0, 0, 0, 1))

The rows of the sky, and those of a curved axis such as WAVE-LOG, are the standard's intermediate
coordinates: offsets from CRVAL, which only their frame turns into the coordinate itself.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping

import numpy as np

from tpose.core.errors import UsageError
from tpose.core.frozen import frozen, replace
from tpose.core.model import Node
from tpose.core.options import SPACING
from tpose.core.placement import Frame, Linear, Listed, Placement, Sampling
from tpose.core.units import unit_factor, unit_symbol
from tpose.metadata.fits.distortions import coefficients
from tpose.metadata.fits.tables import looked_up
from tpose.metadata.fits.wcs import Description, Wcs, numeric

_RESTS = "LSR|LSD|HEL|OBS|GEO|GAL"  # AIPS puts the standard of rest where the algorithm belongs
_CURVED = re.compile(rf".{{4}}-(?!{_RESTS})\w{{3}}$|FELO|MULTISPE")
_VELOCITY = re.compile("VRAD|VOPT|ZOPT|VELO|BETA|FELO")
_TIME = re.compile("(?:TIME|UTC|TAI|TT|TDB)$")
_OF_TIME = ("TIMESYS", "TREFPOS", "MJDREF", "MJDREFI", "MJDREFF", "JDREF", "DATEREF")
_SYMBOLS = {"angstrom": "Angstrom"}
_ANGLES = {"deg": 1.0, "degree": 1.0, "arcmin": 1 / 60, "arcsec": 1 / 3600, "rad": 180 / math.pi}
_ROUNDING = 1e-11  # relative; a card holds about 14 digits, and programs print fewer


@frozen
class Projection(Frame):
    """A frame whose numbers may differ in their last digits, as programs print them."""

    words: str = ""
    numbers: tuple[tuple[str, float], ...] = ()

    def matches(self, other: Frame) -> bool:
        if not isinstance(other, Projection) or (self.kind, self.words) != (
            other.kind,
            other.words,
        ):
            return False
        own, given = dict(self.numbers), dict(other.numbers)
        return own.keys() == given.keys() and all(
            math.isclose(own[key], given[key], rel_tol=10 * _ROUNDING) for key in own
        )


def read(wcs: Wcs, shape: tuple[int, ...], nodes: Mapping[str, Node]) -> Placement | None:
    """The placement of an array. `nodes` has the tables in which -TAB axes are looked up."""
    found, lists = rows(wcs, ""), []
    for j in range(1, wcs.rank + 1):
        if j in found and (values := looked_up(wcs, j, found[j], shape[-j], nodes)):
            row = found.pop(j)
            lists.append(Listed(row.name or "coordinate", row.unit, wcs.rank - j, values))
    return Placement(wcs.rank, tuple(found.values()), tuple(lists)) if found or lists else None


def rows(wcs: Wcs, letter: str) -> dict[int, Linear]:
    """The rows of one description, by the number of their world axis."""
    wcs = Wcs(wcs.attrs, wcs.rank)
    description = Description(wcs, letter)
    description.rotation_to_matrix()
    if not (numbered := description.numbered_axes()):
        return {}
    count = max(wcs.rank, *numbered)
    columns = [*range(wcs.rank - 1, -1, -1), *(j - 1 for j in numbered if j > wcs.rank)]
    first = [1 - description.number("CRPIX", j + 1, default=0) for j in range(count)]
    found, sky = {}, description.sky_axes()
    with np.errstate(all="ignore"):
        matrix = description.matrix(count)
        for i in (*sky, *(each for each in numbered if each not in sky)):
            frame, origin = _frame(wcs, description, i), float(matrix[i - 1] @ first)
            if frame is None or frame.kind == "reference":
                origin += description.number("CRVAL", i, default=0)
            steps = tuple(matrix[i - 1, columns].tolist())
            if any(steps) and np.isfinite([origin, *steps]).all():
                found[i] = Linear(description.name(i), description.unit(i), origin, steps, frame)
    return found


def _frame(wcs: Wcs, description: Description, i: int) -> Frame | None:
    kind, letter = description.axis_type(i), description.letter
    if i in (sky := description.sky_axes()):
        return _sky(wcs, description, *sky)
    words, numbers = [], {}
    is_logarithmic = numeric(wcs.attrs.get("DC-FLAG"), 0) == 1 and i == _dispersion_axis(wcs)
    is_curved = is_logarithmic or _CURVED.match(kind)
    if is_curved:
        words.append(f"{kind} in logarithms" if is_logarithmic else kind)
        numbers = {"CRVAL": description.number("CRVAL", i, default=0)} | _parameters(description, i)
    if i in description.spectral_axes():
        words += re.findall(rf"^.{{4}}-({_RESTS})$", kind)
        words.append(wcs.text(f"SPECSYS{letter}").upper())
        if is_curved or _VELOCITY.match(kind):
            keys = {"RESTFREQ": "RESTFRQ", f"RESTFRQ{letter}": "RESTFRQ", "VELREF": "VELREF"}
            keys[f"RESTWAV{letter}"] = "RESTWAV"
            numbers |= {
                new: n for old, new in keys.items() if (n := numeric(wcs.attrs.get(old), 0))
            }
    elif _TIME.match(kind):
        words += [f"{key} {wcs.attrs[key]}" for key in _OF_TIME if key in wcs.attrs]
    text = " ".join(filter(None, words))
    if not text and not numbers:
        return None
    definition = " ".join([text, *(f"{key} {value:.12g}" for key, value in numbers.items())])
    parts = definition.strip(), text, tuple(numbers.items())
    return Projection("curved" if is_curved else "reference", *parts)


def _dispersion_axis(wcs: Wcs) -> float:
    return numeric(wcs.attrs.get("DISPAXIS"), 1)


def _parameters(description: Description, i: int, prefix: str = "") -> dict[str, float]:
    """Its PV keywords, but for those that are zero, as they are by default."""
    own = (each for each in description.keywords("PV") if each.axes == (i,))
    found = {f"{prefix}PV{each.parameter}": description.value(each) for each in own}
    return {key: value for key, value in sorted(found.items()) if value}


def _sky(wcs: Wcs, description: Description, lon: int, lat: int) -> Frame:
    letter = description.letter
    centre = [description.number("CRVAL", j, default=0) for j in (lon, lat)]
    words = f"{description.axis_type(lon)}, {description.axis_type(lat)}"
    if words.startswith(("RA--", "ELON", "HLON")):
        year = numeric(wcs.attrs.get(f"EQUINOX{letter}", wcs.attrs.get("EPOCH")), 0)
        system = (wcs.text(f"RADESYS{letter}") or wcs.text("RADECSYS")).upper()
        system = system or ("ICRS" if not year else "FK4" if year < 1984 else "FK5")
        year = year or (1950 if system.startswith("FK4") else 2000)
        words += f" in {system} {year:g}" if system.startswith("FK") else f" in {system}"
    numbers = {"longitude": centre[0] % 360, "latitude": centre[1]}
    numbers |= _parameters(description, lon) | _parameters(description, lat, "latitude ")
    # Programs spell out the default, which is 0 or 180, or leave it out.
    if pole := numeric(wcs.attrs.get(f"LONPOLE{letter}"), 0) % 180:
        numbers["LONPOLE"] = pole
    distortion = coefficients(wcs)
    definition = f"{words}, centred on ({centre[0]:.12g}, {centre[1]:.12g})"
    definition += " with its own parameters" * (len(numbers) + len(distortion) > 2)
    words += "".join(value for value in distortion.values() if isinstance(value, str))
    numbers |= {key: n for key, value in distortion.items() if (n := numeric(value, 0))}
    return Projection("sky", definition, words, tuple(numbers.items()))


def is_near(first: Linear, second: Linear, tolerance: float = 1e-9) -> bool:
    """Whether two rows give the same coordinates, within this share of a step."""
    near = tolerance * max(map(abs, first.steps))
    same_frame = first.frame == second.frame or bool(
        first.frame and second.frame and first.frame.matches(second.frame)
    )
    pairs = zip((first.origin, *first.steps), (second.origin, *second.steps), strict=False)
    is_close = all(math.isclose(a, b, rel_tol=_ROUNDING, abs_tol=near) for a, b in pairs)
    return same_frame and first.unit == second.unit and is_close


def write(wcs: Wcs, placement: Placement | None) -> None:
    """Make the primary description say what a placement says. What is true stays as it is."""
    if placement is None:
        return
    for j in range(1, wcs.rank + 1):
        axis, own = wcs.rank - j, Placement(wcs.rank, tuple(rows(wcs, "").values()))
        wanted, had = placement.along(axis), own.along(axis)
        if not wanted:
            continue
        if not had:
            if sampling := placement.sampling(axis):
                _add(wcs, j, sampling)
        elif had[0].frame and had[0].frame.kind == "sky" and not wanted[0].frame:
            # Around the reference pixel, where the projection touches the sky.
            wcs.primary.rotation_to_matrix()
            wcs.primary.scale(j, _ratio(wanted, had, axis, j))
        else:
            if had[0].unit is None and wanted[0].unit:
                _set_unit(wcs, j, wanted[0].unit)
            factor = _ratio(wanted, had, axis, j)
            if len(wanted) == len(had):
                factor *= math.copysign(1, wanted[0].steps[axis] * had[0].steps[axis])
            if not math.isclose(factor, 1, rel_tol=1e-9):
                wcs.primary.rotation_to_matrix()
                wcs.primary.resample(j, 0, factor)
    _move_origins(wcs, placement)


def _ratio(wanted: tuple[Linear, ...], had: tuple[Linear, ...], axis: int, j: int) -> float:
    """The length of the wanted step along an axis, in the steps that the header has."""
    old, new = had[0].unit, wanted[0].unit
    factor = _factor(new, old)
    if factor is None:
        raise UsageError(
            f"FITS axis {j} is in {old}, so it cannot have a step in {new}.",
            f"Give {SPACING} a number without a unit, which is then in {old}.",
        )
    lengths = [math.hypot(*(row.steps[axis] for row in each)) for each in (wanted, had)]
    return factor * lengths[0] / lengths[1]


def _factor(old: str | None, new: str | None) -> float | None:
    if old in _ANGLES and new in _ANGLES:
        return _ANGLES[old] / _ANGLES[new]
    return unit_factor(old, new) if old and new else 1.0


def _move_origins(wcs: Wcs, placement: Placement) -> None:
    """A linear row gets another CRVAL. For the others, the reference pixel moves."""
    offsets, steps = [], []
    # One plane of a cube that was joined with a gap has its coordinate as a list of one.
    constants = [
        Linear(each.name, each.unit, value, ())
        for each in placement.lists
        if each.axis is None and not isinstance(value := each.values[0], str)
    ]
    for i, own in rows(wcs, "").items():
        named = (row for row in (*placement.rows, *constants) if row.name and row.name == own.name)
        along = placement.along(wcs.rank - i) if i <= wcs.rank else ()
        wanted = next(named, along[0] if len(along) == 1 else None)
        is_linear = own.frame is None or own.frame.kind == "reference"
        if wanted is None or (factor := _factor(wanted.unit, own.unit)) is None:
            continue
        moved = replace(own, origin=wanted.origin * factor)
        offset = 0.0 if is_near(own, moved) else moved.origin - own.origin
        if not is_linear and wanted.frame:
            offsets.append(offset)
            steps.append(own.steps[: wcs.rank])
        elif is_linear and offset and (wanted.name == own.name or not wanted.frame):
            wcs.attrs[f"CRVAL{i}"] = wcs.primary.number("CRVAL", i, default=0) + offset
    if any(offsets):
        for j, start in enumerate(np.linalg.lstsq(steps, offsets, rcond=None)[0][::-1], 1):
            if abs(start) > 1e-9:
                wcs.primary.resample(j, float(start), 1)


def _add(wcs: Wcs, j: int, sampling: Sampling) -> None:
    if sampling.unit:
        sampling = (
            sampling.converted("millimeter") if sampling.unit == "inch" else None
        ) or sampling
        _set_unit(wcs, j, sampling.unit or "")
    wcs.attrs |= {f"CRPIX{j}": 1.0, f"CRVAL{j}": sampling.origin}
    wcs.primary.scale(j, sampling.step)


def _set_unit(wcs: Wcs, j: int, unit: str) -> None:
    wcs.attrs[f"CUNIT{j}"] = _SYMBOLS.get(unit) or unit_symbol(unit)
