"""The tables that lie along an axis of an image: CASA's BEAMS, and the lookups of -TAB axes."""

from __future__ import annotations

import abc
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tpose.core.box import Array
from tpose.core.model import Details, Extra, Node
from tpose.core.placement import Linear
from tpose.core.positions import Picked, as_array
from tpose.metadata.fits.wcs import Description, Wcs, numeric

KIND = "FITS table"
BEAMS = "BEAMS"  # with a row for each channel and polarisation
_MOST = 16 << 20  # bytes of a table that is read; a million beams take less
_COUNTS = {"CHAN": "NCHAN", "POL": "NPOL"}


class StoredHdu(Details, abc.ABC):
    """The details of an HDU whose bytes can be read. The FITS format implements it."""

    @abc.abstractmethod
    def content(self, most: int) -> bytes | None:
        """Its header and data, or None if they are longer than `most` bytes."""

    @abc.abstractmethod
    def table(self, most: int) -> Any:
        """Its `header`, `columns` and `data`, or None unless it is a sound binary table."""

    @abc.abstractmethod
    def new_table(self, header: Mapping[str, Any], rows: Array) -> StoredHdu:
        """A table to take its place, with these records, which `header` describes."""

    @abc.abstractmethod
    def new_lookup(self, name: str, column: str, values: Sequence[Any], unit: str) -> StoredHdu:
        """A table to take its place, whose one cell has the coordinates of a -TAB axis."""


def content(node: Node | None) -> bytes | None:
    """The bytes of a table that is not too large."""
    details = StoredHdu.find(node) if isinstance(node, Extra) else None
    return details.content(_MOST) if details else None


def _table(node: Node | None) -> Any:
    details = StoredHdu.find(node) if isinstance(node, Extra) else None
    return details.table(_MOST) if details else None


def _column(table: Any, name: str) -> Array | None:
    names = [each.upper() for each in table.columns.names] if table else []
    values = np.asarray(table.data[name]) if name.upper() in names else None
    return values if values is not None and values.dtype.kind in "iuf" else None


def lookups(wcs: Wcs) -> Iterator[tuple[Description, int, str]]:
    """Each -TAB axis, with the name of its table."""
    for description in wcs.descriptions():
        for (j,) in (each.axes for each in description.keywords("CTYPE")):
            if description.axis_type(j).endswith("-TAB"):
                yield description, j, wcs.text(f"PS{j}_0{description.letter}")


def looked_up(
    wcs: Wcs, j: int, row: Linear, length: int, nodes: Mapping[str, Node]
) -> tuple[float, ...] | None:
    """The coordinates of a -TAB axis that depends on no other axis, if its table is there."""
    if not wcs.primary.axis_type(j).endswith("-TAB") or len(wcs.primary.coupled(j)) > 1:
        return None
    table = _table(nodes.get(wcs.text(f"PS{j}_0")))
    values, index = (_column(table, wcs.text(f"PS{j}_{n}")) for n in (1, 2))
    if values is None or len(values) != 1 or values.size != max(values.shape):
        return None
    index = np.arange(1, values.size + 1) if index is None else index.ravel()
    if index.size != values.size:
        return None
    start = row.origin + wcs.primary.number("CRVAL", j, default=0)
    wanted = start + row.steps[wcs.rank - j] * np.arange(length)
    if wanted.min() < index.min() - 1e-6 or wanted.max() > index.max() + 1e-6:
        return None
    order = np.argsort(index, kind="stable")
    return tuple(np.interp(wanted, index[order], values.ravel()[order]).tolist())


def new_lookup(wcs: Wcs, j: int, values: Sequence[Any], name: str, old: StoredHdu) -> Extra:
    """A table of these coordinates, to which the header then refers for axis `j`."""
    wcs.remove(each for each in wcs.primary.keywords("PS", "PV", "PC") if each.axes[0] == j)
    step = f"CD{j}_{j}" if wcs.primary.keywords("CD") else f"CDELT{j}"
    wcs.attrs |= {f"PS{j}_0": name, f"PS{j}_1": "COORDS"}
    wcs.attrs |= {f"CRPIX{j}": 1.0, f"CRVAL{j}": 1.0, f"CDELT{j}": 1.0, step: 1.0}
    return Extra(KIND, old.new_lookup(name, "COORDS", values, wcs.text(f"CUNIT{j}")))


def beam_columns(wcs: Wcs) -> dict[int, str]:
    """The column of BEAMS that counts the positions along each axis."""
    stokes = (j for j in range(1, wcs.rank + 1) if wcs.primary.axis_type(j) == "STOKES")
    return dict.fromkeys(wcs.primary.spectral_axes(), "CHAN") | dict.fromkeys(stokes, "POL")


class Beams:
    """The rows of BEAMS, which its methods change in place."""

    def __init__(self, hdu: StoredHdu, table: Any) -> None:
        self._hdu, self._header, self.rows = hdu, table.header, np.array(table.data)

    @classmethod
    def of(cls, node: Node | None) -> Beams | None:
        """None unless the node is a table that says to which plane each of its rows belongs."""
        table = _table(node)
        is_whole = all(_column(table, name) is not None for name in _COUNTS)
        is_plain = is_whole and set(_COUNTS) <= set(table.columns.names)
        if node is None or not is_plain or numeric(table.header.get("PCOUNT"), 0):
            return None
        return cls(StoredHdu.of(node), table)

    def take(self, column: str, positions: range | Picked) -> None:
        """Keep the beams of these positions, and count them anew."""
        rows, taken = self.rows[np.argsort(self.rows[column], kind="stable")], as_array(positions)
        first, end = (np.searchsorted(rows[column], taken, side) for side in ("left", "right"))
        counts = end - first
        shifts = np.repeat(first - (np.cumsum(counts) - counts), counts)
        self.rows = rows[shifts + np.arange(len(shifts))]
        self.rows[column] = np.repeat(np.arange(len(taken)), counts)

    def extend(self, other: Beams, column: str, offset: int) -> bool:
        """Add the beams of a source that begins at `offset`. False if its columns differ."""
        units = ([each._header.get(f"TUNIT{n}") for n in range(1, 4)] for each in (self, other))
        if self.rows.dtype != other.rows.dtype or next(units) != next(units):
            return False
        other.rows[column] += offset
        self.rows = np.concatenate([self.rows, other.rows], dtype=self.rows.dtype)
        return True

    def node(self) -> Extra:
        """The table in CASA's order, in which the channels change fastest."""
        rows, header = np.sort(self.rows, order=["POL", "CHAN"]), self._header.copy()
        header["NAXIS2"] = len(rows)
        header.update({n: len(set(rows[column])) for column, n in _COUNTS.items() if n in header})
        return Extra(KIND, self._hdu.new_table(header, rows))
