"""What a join does to the keywords and tables of FITS that are not in the placement.

The result has the first source's header. Each other source is compared with what that header says
of its pixels, and a keyword that turns out false for one of them is left out.
"""

from __future__ import annotations

import math
import re
from typing import Any

from tpose.core.errors import listing
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo, Dataset, Extra, Node
from tpose.metadata.fits import distortions, keywords, pixels, placement, tables
from tpose.metadata.fits.tables import BEAMS, Beams
from tpose.metadata.fits.wcs import Description, Moves, Wcs, numeric, parse_keyword
from tpose.metadata.protocol import JoinedAxes, JoinedMetadata

_LIMITS = {"DATAMIN": min, "DATAMAX": max}
# They say what the values or the coordinates mean, so one source's must not stand for all.
_OF_MEANING = re.compile("BMAJ|BMIN|BPA|RESTFRQ|RESTFREQ|RESTWAV|MAGZERO|MAGZPT?|PHOTFLAM")
_TOGETHER = ("BMAJ|BMIN|BPA", "COEFF[01]", "W0|WPC", "ALTR(?:PIX|VAL)", "LT[VM][0-9_]+")


def is_compared(key: str) -> bool:
    """Whether a join settles this keyword, here or through the placement."""
    return keywords.depends_on_axes(key) or bool(_OF_MEANING.fullmatch(key))


class JoinedHeaders(JoinedMetadata):
    """`axes` has the arrays that have keywords, with the axis along which each is joined."""

    def __init__(self, first: Dataset, axes: JoinedAxes) -> None:
        self._first = {path: _Header(first.arrays[path], axis) for path, axis in axes.items()}
        self._has_beams = isinstance(first.nodes.get(BEAMS), Extra)
        self._beams: Beams | None = None
        self._beams_hold, self._count = True, 0
        self.warnings: list[str] = []

    def add(self, dataset: Dataset) -> None:
        self._add_beams(dataset)
        self._count += 1
        for path, header in self._first.items():
            if info := self._own(dataset, path):
                header.add(info)
                header.compare_tables(dataset)

    def _own(self, dataset: Dataset, path: str) -> ArrayInfo | None:
        """A lone array may have another name in each source."""
        is_lone = len(dataset.arrays) == len(self._first) == 1
        return next(iter(dataset.arrays.values())) if is_lone else dataset.arrays.get(path)

    def _add_beams(self, dataset: Dataset) -> None:
        self._has_beams |= isinstance(dataset.nodes.get(BEAMS), Extra)
        beams, header = Beams.of(dataset.nodes.get(BEAMS)), next(iter(self._first.values()))
        if not self._count:
            self._beams = beams
        elif beams is None or self._beams is None:
            self._beams_hold = False
        elif column := header.beam_column():
            self._beams_hold &= self._beams.extend(beams, column, header.length)
        else:
            self._beams_hold &= self._beams.rows.tobytes() == beams.rows.tobytes()

    def hidden(self, dataset: Dataset) -> Dataset:
        nodes: dict[str, Node] = {
            path: replace(info, attrs={k: v for k, v in info.attrs.items() if not is_compared(k)})
            for path, info in dataset.arrays.items()
            if path in self._first or len(dataset.arrays) == 1
        }
        return dataset.updated(nodes)

    def joined(self, first: Dataset) -> Dataset:
        nodes, self.warnings = dict(first.nodes), []
        if self._has_beams and self._beams_hold and self._beams:
            nodes[BEAMS] = self._beams.node()
        elif self._has_beams and self._count > 1:
            nodes.pop(BEAMS, None)
            self.warnings.append(
                f"the sources' tables {BEAMS} do not fit together, and are left out."
            )
        for path, header in self._first.items():
            attrs, left_out = header.joined()
            kept = {k: v for k, v in first.arrays[path].attrs.items() if not is_compared(k)}
            nodes[path] = replace(first.arrays[path], attrs=kept | attrs)
            if left_out:
                where = f" of {path}" if len(self._first) > 1 else ""
                self.warnings.append(
                    f"these keywords{where} do not hold for all sources, and are left out: "
                    f"{listing(left_out, 16)}."
                )
        return replace(first, nodes=nodes)


class _Header:
    """The header of one joined array."""

    def __init__(self, info: ArrayInfo, axis: int | None) -> None:
        self._info, self._axis, self._wcs = info, axis, Wcs(info.attrs, info.ndim)
        self._false: set[str] = set()
        self._limits = {key: info.attrs[key] for key in _LIMITS if key in info.attrs}
        self._tables: dict[str, bytes | None] = {}  # of the first source's -TAB axes
        self.length = 0

    def beam_column(self) -> str | None:
        """The column of BEAMS that counts along the joined axis."""
        columns = tables.beam_columns(self._wcs)
        return None if self._axis is None else columns.get(self._info.ndim - self._axis)

    def add(self, info: ArrayInfo) -> None:
        """Take the next source, whose axes may have another order."""
        first, rank, other = self._info, self._info.ndim, Wcs(info.attrs, info.ndim)
        if info.names != first.names and all(info.names) and set(info.names) == set(first.names):
            numbers = {rank - a: rank - first.names.index(n) for a, n in enumerate(info.names)}
            other = keywords.follow(other, Moves({}, numbers, frozenset(), first.shape, True))[0]
            lengths = [info.shape[info.names.index(name)] for name in first.names]
        else:
            lengths = [*[1] * (rank - info.ndim), *info.shape]
        length = 1 if self._axis is None else lengths[self._axis]
        if self.length:
            self._compare(self._expected(length), other)
        for key, extreme in _LIMITS.items():
            if key in self._limits and not math.isnan(
                own := numeric(other.attrs.get(key), math.nan)
            ):
                self._limits[key] = extreme(numeric(self._limits[key], own), own)
            elif key in self._limits:
                self._false.add(key)
        self.length += length

    def compare_tables(self, dataset: Dataset) -> None:
        """A -TAB axis that is no list in the placement needs the same table in every source."""
        listed = {self._wcs.rank - each.axis for each in self._info.lists if each.axis is not None}
        for description, j, name in tables.lookups(self._wcs):
            if description.letter or j not in listed:
                own = tables.content(dataset.nodes.get(name))
                if self._tables.setdefault(name, own) != own:
                    copy = Description(Wcs(self._wcs.attrs, self._wcs.rank), description.letter)
                    self._false.update(copy.remove_axes([j]))

    def _expected(self, length: int) -> Wcs:
        """The first source's header, as if it had been cut where the next source lies."""
        wcs, rank = Wcs(self._wcs.attrs, self._wcs.rank), self._wcs.rank
        if self._axis is None:
            return wcs
        taken = {rank - self._axis: range(self.length, self.length + length)}
        numbers = {j: j for j in range(1, rank + 1)}
        return keywords.follow(wcs, Moves(taken, numbers, frozenset(), self._info.shape, True))[0]

    def _compare(self, expected: Wcs, other: Wcs) -> None:
        for description in self._wcs.descriptions():
            if letter := description.letter:
                meant, found = placement.rows(expected, letter), placement.rows(other, letter)
                if meant.keys() != found.keys() or not all(
                    placement.is_near(meant[i], found[i], 1e-3) for i in meant
                ):
                    self._false.update(map(str, Description(self._wcs, letter).keywords()))
                    self._false.add(f"WCSAXES{letter}")
        for key in filter(is_compared, {**self._wcs.attrs, **other.attrs}):
            keyword = parse_keyword(key)
            is_other = keyword.root in ("LTV", "LTM", "WAT") if keyword else key not in _LIMITS
            if is_other and not key.startswith(("WCSAXES", "NAXIS")):
                default = float(len(set(keyword.axes)) < len(keyword.axes)) if keyword else None
                meant_value = expected.attrs.get(key, default)
                is_lost = key in self._wcs.attrs and key not in expected.attrs
                if is_lost or not _is_equal(meant_value, other.attrs.get(key, default)):
                    self._false.add(key)

    def joined(self) -> tuple[dict[str, Any], list[str]]:
        """The keywords that `is_compared`, and the names of those that are left out."""
        wcs, false, left_out = Wcs(self._wcs.attrs | self._limits, self._wcs.rank), self._false, []
        of_sky = {key for key in false if any(p.fullmatch(key) for p in distortions.PATTERNS)}
        is_stale = any(not key.endswith("DMAX") and "ERR" not in key for key in of_sky)
        if is_stale or distortions.has_lookup(wcs):  # each source has lookup images of its own
            left_out += distortions.without_sky(wcs, "distortion")
        if pixels.is_multispec(wcs) and any(key.startswith("WAT") for key in false):
            false = false | {key for key in wcs.attrs if key.startswith("WAT")}
            wcs.primary.remove_axes((1, 2))
        groups = [each for each in _TOGETHER if any(re.fullmatch(each, key) for key in false)]
        left_out += wcs.remove(
            key
            for key in list(wcs.attrs)
            if key in false or any(re.fullmatch(g, key) for g in groups)
        )
        shape = list(self._info.shape)
        if self._axis is None:
            shape.insert(0, self.length)
        else:
            shape[self._axis] = self.length
        # This moves the axes beyond the array's out of the way of a new one.
        wcs = keywords.renumbered(wcs, tuple(shape), {j: j for j in range(1, wcs.rank + 1)})
        return {key: value for key, value in wcs.attrs.items() if is_compared(key)}, left_out


def _is_equal(first: Any, second: Any) -> bool:
    a, b = numeric(first, math.nan), numeric(second, math.nan)
    return math.isclose(a, b, rel_tol=1e-9, abs_tol=1e-30) or str(first) == str(second)
