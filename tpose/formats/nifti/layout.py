"""The fixed fields of a NIfTI header and its codes of types, as nifti1.h and nifti2.h list them."""

from __future__ import annotations

from typing import Any

import numpy as np

_QUATERNION = "quatern_b quatern_c quatern_d qoffset_x qoffset_y qoffset_z"
_ROWS = "srow_x srow_y srow_z"


def _record(*runs: tuple[str, str]) -> np.dtype[Any]:
    """Each run has a type, and the names of some consecutive fields."""
    return np.dtype([(name, kind) for kind, names in runs for name in names.split()])


LAYOUTS = {
    1: _record(
        ("i4", "sizeof_hdr"), ("S35", "unused"), ("u1", "dim_info"), ("(8,)i2", "dim"),
        ("f4", "intent_p1 intent_p2 intent_p3"), ("i2", "intent_code datatype bitpix slice_start"),
        ("(8,)f4", "pixdim"), ("f4", "vox_offset scl_slope scl_inter"), ("i2", "slice_end"),
        ("u1", "slice_code xyzt_units"), ("f4", "cal_max cal_min slice_duration toffset"),
        ("i4", "glmax glmin"), ("S80", "descrip"), ("S24", "aux_file"),
        ("i2", "qform_code sform_code"), ("f4", _QUATERNION), ("(4,)f4", _ROWS),
        ("S16", "intent_name"), ("S4", "magic"),
    ),
    2: _record(
        ("i4", "sizeof_hdr"), ("S8", "magic"), ("i2", "datatype bitpix"), ("(8,)i8", "dim"),
        ("f8", "intent_p1 intent_p2 intent_p3"), ("(8,)f8", "pixdim"), ("i8", "vox_offset"),
        ("f8", "scl_slope scl_inter cal_max cal_min slice_duration toffset"),
        ("i8", "slice_start slice_end"), ("S80", "descrip"), ("S24", "aux_file"),
        ("i4", "qform_code sform_code"), ("f8", _QUATERNION), ("(4,)f8", _ROWS),
        ("i4", "slice_code xyzt_units intent_code"), ("S16", "intent_name"), ("u1", "dim_info"),
        ("S15", "unused"),
    ),
}  # fmt: skip
"""For each version of NIfTI."""

MAGIC = {1: b"n+1", 2: b"n+2\0\r\n\x1a\n"}

_CODES: dict[int, Any] = {
    2: "u1", 256: "i1", 512: "u2", 4: "i2", 768: "u4", 8: "i4", 1280: "u8", 1024: "i8",
    16: "f4", 64: "f8", 32: "c8", 1792: "c16",
    128: [(band, "u1") for band in "RGB"], 2304: [(band, "u1") for band in "RGBA"],
}  # fmt: skip
DATATYPES: dict[int, np.dtype[Any]] = {code: np.dtype(kind) for code, kind in _CODES.items()}
