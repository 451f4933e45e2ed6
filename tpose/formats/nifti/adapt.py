"""Fits an array into a NIfTI file, and refuses what the file cannot hold."""

from __future__ import annotations

import numpy as np

from tpose.core.errors import TposeError
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo, Dataset
from tpose.formats.adapting import bare_array, check_shape, wrong_type
from tpose.formats.base import Losses
from tpose.formats.nifti.header import TYPES, encode_header
from tpose.formats.volume import packing
from tpose.metadata.cf import quantities
from tpose.metadata.nifti.fields import NiftiHeader
from tpose.metadata.nifti.target import header_for

_LONGEST_IN_VERSION_1 = 32767


def adapted(dataset: Dataset, losses: Losses) -> ArrayInfo:
    """The one array, with no attributes but its header and its scale."""
    (info,) = dataset.arrays.values()
    found, scale = NiftiHeader.find(info), packing(quantities.written(info))
    kept = [*(NiftiHeader.keys() if found else ()), *scale]
    bare = bare_array(dataset, "NIfTI", kept, losses, fortran=True)
    check_shape("NIfTI", info, range(1, NiftiHeader.RANK + 1))
    if bare.dtype.newbyteorder("=") not in TYPES:
        raise wrong_type("NIfTI", info, TYPES.values())

    header = header_for(info, losses.metadata.append)
    if max(info.shape) > _LONGEST_IN_VERSION_1:
        header = replace(header, version=2)
    if header.version == 1 and any(float(np.float32(each)) != each for each in scale.values()):
        losses.metadata.append("every digit of the scale and offset (they become float32)")
    result = replace(bare, attrs=replace(header, shape=info.shape).attributes() | scale)
    try:
        with np.errstate(all="raise", under="ignore"):
            encode_header(result)
    except (ValueError, LookupError, ArithmeticError) as error:
        raise TposeError(
            f"the array's geometry or nifti_* attributes do not fit a NIfTI header: {error}.",
            "Correct them in the source, or write HDF5 or Zarr.",
        ) from None
    return result
