"""The header of a `.npy` array, versions 1 to 3.

NumPy's public readers garble version 3 and refuse long headers, and its writers lack version 3.
"""

from __future__ import annotations

import ast
import functools
import math
import re
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from tpose.core.box import Shape
from tpose.core.errors import TposeError, brief
from tpose.core.ml_floats import stand_in
from tpose.core.model import MAX_RANK, ArrayInfo
from tpose.core.sizes import KIB, format_size

MAGIC = b"\x93NUMPY"
MAX_HEADER = 512 * KIB  # parsing takes about two hundred times as much memory
_VERSIONS = {1: (2, "latin1"), 2: (4, "latin1"), 3: (4, "utf8")}  # bytes of length, encoding
_AGAIN = "Save it again with numpy.save, or fetch it again."
# What NumPy saves for the types of ml_dtypes that have a code to themselves. It loads `<V2` as raw
# bytes, which it would save as `|V2`, and cannot load `<f1` at all.
_ML_CODES = {"<V2": "bfloat16", "<f1": "float8_e5m2", "|f1": "float8_e5m2"}


def read_header(take: Callable[[int], bytes], label: str) -> tuple[ArrayInfo, int]:
    """Parse what follows the magic string. Returns the header's full length too."""

    def exactly(count: int) -> bytes:
        if len(data := take(count)) < count:
            raise TposeError(f"{label} is truncated: it ends inside its header.", _AGAIN)
        return data

    major, minor = exactly(2)
    if major not in _VERSIONS or minor:
        raise TposeError(f"{label} has .npy version {major}.{minor}; tpose reads 1 to 3.", _AGAIN)
    width, encoding = _VERSIONS[major]
    length = int.from_bytes(exactly(width), "little")
    if length > MAX_HEADER:
        raise TposeError(
            f"{label} claims a header of {format_size(length)}; "
            f"the limit is {format_size(MAX_HEADER)}.",
            "The file is damaged, or its records have too many fields.",
        )
    text = exactly(length)
    try:
        info = _parse(text, encoding)
    except (ValueError, TypeError, SyntaxError, LookupError, OverflowError) as error:
        raise TposeError(f"{label} has a damaged header: {brief(error)}.", _AGAIN) from None
    except (RecursionError, MemoryError):
        raise TposeError(f"{label} has a header that is nested too deeply.", _AGAIN) from None
    if info.dtype.hasobject:
        raise TposeError(
            f"{label} holds Python objects, which are pickled; tpose never unpickles.",
            "Save it with a numeric, string or record type.",
        )
    return info, len(MAGIC) + 2 + width + length


@functools.lru_cache(maxsize=16)  # the files of a folder mostly share one header
def _parse(header: bytes, encoding: str) -> ArrayInfo:
    text = re.sub(  # Python 2 wrote long integers as 2L
        r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")|(?<=[0-9])L""", r"\1", header.decode(encoding)
    )
    with warnings.catch_warnings(action="ignore"):
        fields = ast.literal_eval(text.strip())
        if not isinstance(fields, dict) or set(fields) != {"descr", "fortran_order", "shape"}:
            raise ValueError("it must hold descr, fortran_order and shape")
        name = _ML_CODES.get(str(fields["descr"]))
        dtype = stand_in(name) if name else np.lib.format.descr_to_dtype(fields["descr"])
    shape, fortran = fields["shape"], fields["fortran_order"]
    if not isinstance(shape, tuple) or any(type(n) is not int or n < 0 for n in shape):
        raise ValueError(f"{shape!r} is not a shape")
    if len(shape) > MAX_RANK or math.prod(filter(None, shape)) * max(1, dtype.itemsize) >= 2**63:
        raise ValueError(f"no array can have the shape {shape}")
    if not isinstance(fortran, bool) or dtype.subdtype:
        raise ValueError("its order or type is not valid")
    return ArrayInfo(shape, dtype, (None,) * len(shape), fortran=fortran)


def header_for(info: ArrayInfo) -> bytes:
    """The header in the lowest version that holds it, padded so that the data is aligned."""
    descr = "<V2" if info.type_name == "bfloat16" else np.lib.format.dtype_to_descr(info.dtype)
    return _header(repr(descr), info.fortran, info.shape)


@functools.lru_cache(maxsize=16)
def _header(descr: str, fortran: bool, shape: Shape) -> bytes:
    text = f"{{'descr': {descr}, 'fortran_order': {fortran}, 'shape': {shape}, }}"
    if shape:  # as NumPy does, leave room for the slowest axis to grow in place
        text += " " * (21 - len(str(shape[-1 if fortran else 0])))
    for major, (width, encoding) in _VERSIONS.items():
        if encoding == "utf8" or max(text) <= "\xff":
            body = text.encode(encoding)
            body += b" " * (64 - (len(MAGIC) + 2 + width + len(body) + 1) % 64) + b"\n"
            if len(body) < 256**width:
                return MAGIC + bytes([major, 0]) + len(body).to_bytes(width, "little") + body
    raise AssertionError("version 3 holds every header")


def storable(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """A record type that a header can describe: fields out of memory order are repacked."""
    try:
        dtype.descr  # noqa: B018
    except ValueError:
        from numpy.lib.recfunctions import repack_fields

        return np.dtype(repack_fields(dtype, recurse=True))
    return dtype
