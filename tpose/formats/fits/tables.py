"""Parses and makes binary tables, for the convention that lets them follow an image's axes."""

from __future__ import annotations

import contextlib
import io
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from astropy.io import fits

from tpose.core.box import Array
from tpose.formats.fits.hdus import BLOCK
from tpose.metadata.fits.tables import StoredHdu


class ParsedHdu(StoredHdu):
    """An HDU whose bytes astropy parses."""

    def table(self, most: int) -> Any:
        stored = self.content(most)
        if not stored or not stored.startswith(b"XTENSION= 'BINTABLE"):
            return None
        # astropy raises errors of many types for a malformed column.
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            table = fits.BinTableHDU.fromstring(stored)
            return None if table.data is None else table
        return None

    def new_table(self, header: Mapping[str, Any], rows: Array) -> StoredHdu:
        text = fits.Header(header).tostring().encode()
        stored = text + rows.tobytes() + bytes(-rows.nbytes % BLOCK)
        return NewTable(fits.BinTableHDU.fromstring(stored))

    def new_lookup(self, name: str, column: str, values: Sequence[Any], unit: str) -> StoredHdu:
        array, count = np.reshape(values, (1, -1, 1)), len(values)
        only = fits.Column(column, f"{count}D", unit or None, dim=f"(1,{count})", array=array)
        return NewTable(fits.BinTableHDU.from_columns([only], name=name))


class NewTable(ParsedHdu):
    """A table that has been cut or joined."""

    def __init__(self, table: Any) -> None:
        for key in ("CHECKSUM", "DATASUM"):
            table.header.remove(key, ignore_missing=True)
        table.writeto(stream := io.BytesIO(), output_verify="ignore")
        self.bytes = stream.getvalue()[BLOCK:]  # astropy begins with an empty primary HDU

    def content(self, most: int) -> bytes | None:
        return self.bytes
