"""Parses `--raw` and `--offset`, which describe a source that does not describe itself."""

from __future__ import annotations

import math
import re
import warnings
from typing import Any

import numpy as np

from tpose.axes.words import MAX_TEXT, shape_words
from tpose.core.box import Shape
from tpose.core.errors import UsageError, brief
from tpose.core.ml_floats import for_numpy
from tpose.core.model import MAX_RANK, ArrayInfo
from tpose.core.options import OFFSET, RAW
from tpose.core.sizes import parse_size
from tpose.formats.base import Reading

# NumPy would take lists of fields too, whose commas belong to the shape here.
_TYPE = re.compile(r"[<>=|]?[A-Za-z?][A-Za-z0-9_]{0,20}(\[\w{1,9}\])?")


def parse_reading(raw: object, offset: object) -> Reading:
    """`--raw TYPE:SHAPE` and `--offset`."""
    if raw is None:
        if offset:
            raise UsageError(
                f"{OFFSET} applies only to a source without a header.",
                f"Describe it, as in {RAW('i2:-1,385')}.",
            )
        return Reading()
    kind, _, extents = str(raw)[:MAX_TEXT].rpartition(":")
    dtype, shape = _raw_type(kind.strip()), _raw_shape(extents)
    if dtype is None or shape is None or abs(math.prod(shape)) * dtype.itemsize >= 2**63:
        remedy = (
            "Write it like i2:-1,385 or '>f4:512,512', with a NumPy type; one extent may be -1."
        )
        if dtype is None and re.fullmatch(r"[<>]?[iufc](16|32|64|128)", kind.strip()):
            remedy = "NumPy's short names count bytes: write i2 or int16, f4 or float32."
        raise UsageError(f"{RAW(brief(raw))} is not a type and a shape.", remedy)
    info = ArrayInfo(shape, dtype, (None,) * len(shape))
    return Reading(raw=info, offset=parse_size(offset or 0, OFFSET))


def _raw_type(text: str) -> np.dtype[Any] | None:
    if not _TYPE.fullmatch(text):
        return None
    try:
        with warnings.catch_warnings(action="error"):
            dtype = np.dtype(for_numpy(text))
    except (ValueError, TypeError, Warning):
        return None
    return dtype if dtype.itemsize and not dtype.hasobject else None


def _raw_shape(text: str) -> Shape | None:
    try:
        shape = tuple(map(int, shape_words(text)))
    except ValueError:
        return None
    positive = sum(extent > 0 for extent in shape)
    sound = positive + (-1 in shape) == len(shape)  # all extents are positive, except for one -1
    return shape if sound and 0 < len(shape) <= MAX_RANK else None
