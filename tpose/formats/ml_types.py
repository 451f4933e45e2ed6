"""How bfloat16 and the float8 types (`core/ml_floats.py`) are kept in formats that lack them.

HDF5, netCDF and Zarr hold their bits as unsigned integers, with the type's name in an attribute.
"""

from __future__ import annotations

import numpy as np

from tpose.core.access import LazyArray
from tpose.core.frozen import replace
from tpose.core.ml_floats import ML_TYPES, described, name_of, stand_in
from tpose.core.model import ArrayInfo, Node
from tpose.formats.base import Losses, Source

ATTRIBUTE = "ml_dtype"


def as_bits(info: ArrayInfo, losses: Losses) -> ArrayInfo:
    """An array of a type that NumPy lacks, as a format with attributes stores it."""
    if info.packed_type:
        losses.metadata.append(f"the type {info.packed_type} (its bits are written as uint8)")
        return replace(info, packed_type=None)
    attrs = {**info.attrs, ATTRIBUTE: name_of(info.dtype)}
    return replace(info, dtype=np.dtype(f"<u{info.dtype.itemsize}"), attrs=attrs)


def with_ml_types(source: Source) -> Source:
    """A source with stand-ins for the types of ml_dtypes, and for those of `as_bits`."""
    arrays = source.dataset.arrays
    typed = {name: found for name, info in arrays.items() if (found := _typed(info))}
    if not typed:
        return source
    from tpose.arrays.mapped import mapped
    from tpose.arrays.steps.layout import Reinterpret

    def array(name: str) -> LazyArray:
        stored = source.array(name)
        if name not in typed:
            return stored
        return mapped(stored, Reinterpret(replace(stored.info, dtype=typed[name].dtype)))

    return replace(source, dataset=source.dataset.updated(dict[str, Node](typed)), array=array)


def _typed(info: ArrayInfo) -> ArrayInfo | None:
    if (dtype := described(info.dtype)) is not info.dtype:  # an array that a user has given
        return replace(info, dtype=dtype)
    name = info.attrs.get(ATTRIBUTE)
    if not isinstance(name, str) or name not in ML_TYPES:
        return None
    dtype = stand_in(name)
    if info.dtype != f"<u{dtype.itemsize}":  # another program has converted the values since
        return None
    attrs = {key: value for key, value in info.attrs.items() if key != ATTRIBUTE}
    return replace(info, dtype=dtype, attrs=attrs)
