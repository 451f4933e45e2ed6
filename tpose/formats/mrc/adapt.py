"""Fits an array into an MRC file, and refuses what the file cannot hold."""

from __future__ import annotations

import struct

import numpy as np

from tpose.core.errors import TposeError
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo, Dataset
from tpose.formats.adapting import bare_array, check_shape, wrong_type
from tpose.formats.base import Losses
from tpose.formats.mrc.header import IMOD_SIGNED_BYTES, encode_header
from tpose.metadata.imaging import lower_names
from tpose.metadata.mrc.fields import NAMES, MrcHeader
from tpose.metadata.mrc.target import header_for
from tpose.storage.locations import Location

_TYPES = ("int8", "int16", "uint16", "float16", "float32", "complex64")
_IMAGE_STACKS = (".mrcs", ".st")


def adapted(dataset: Dataset, target: Location, losses: Losses) -> ArrayInfo:
    """The one array, with no attributes but its header."""
    (info,) = dataset.arrays.values()
    found = MrcHeader.find(info)
    bare = bare_array(dataset, "MRC", MrcHeader.keys() if found else (), losses, fortran=False)
    check_shape("MRC", info, range(2, 5))
    is_image_stack = target.file_label.lower().removesuffix(".gz").endswith(_IMAGE_STACKS)
    header = header_for(info, losses.warn, is_image_stack=is_image_stack)
    dtype = _item_type(bare, header, losses)
    if dtype == np.int8 and header.imod_flags >= 0:
        header = replace(header, imod_flags=header.imod_flags | IMOD_SIGNED_BYTES)

    if not info.named_by_user and not {*NAMES.values(), *"ijk", ""} >= set(lower_names(info)):
        losses.metadata.append("axis names")
    result = replace(bare, dtype=dtype, attrs=header.attributes())
    try:
        with np.errstate(all="raise", under="ignore"):
            encode_header(result)
    except (ValueError, ArithmeticError, struct.error) as error:
        raise TposeError(
            f"the array's shape, geometry or mrc_* attributes do not fit an MRC header: {error}.",
            "Correct them in the source, or write HDF5 or Zarr.",
        ) from None
    return result


def _item_type(info: ArrayInfo, header: MrcHeader, losses: Losses) -> np.dtype:
    if info.dtype.name in _TYPES:
        return info.dtype
    if info.dtype != np.uint8:
        raise wrong_type("MRC", info, _TYPES)
    if header.imod_flags >= 0 and not header.imod_flags & IMOD_SIGNED_BYTES:
        return info.dtype  # as the source, an old IMOD file, had it
    losses.warn("the bytes of MRC are signed, so the same values are written as uint16.")
    return np.dtype(np.uint16)
