"""Between the bytes of a NIfTI header and an array's description, through nibabel."""

from __future__ import annotations

import base64
import struct
from typing import Any

import nibabel
import numpy as np
from nibabel.spatialimages import HeaderDataError

from tpose.core.encoding import encode_field
from tpose.core.errors import TposeError
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo
from tpose.formats.volume import VolumeFile, damaged_header
from tpose.metadata.headers.fields import as_tuples, number, text
from tpose.metadata.nifti.fields import NAMES, SPACE_UNITS, TIME_UNITS, NiftiHeader

TYPES = {
    np.dtype(code): np.dtype(code).name
    for code in ("u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8", "c8", "c16")
} | {np.dtype([(band, "u1") for band in bands]): bands for bands in ("RGB", "RGBA")}

_CLASSES = {1: nibabel.Nifti1Header, 2: nibabel.Nifti2Header}
_EXTENDER = 4  # bytes after the fixed fields, of which the first says whether extensions follow
_INTEGERS = ("slice_code", "slice_start", "slice_end", "intent_code")
_NUMBERS = ("toffset", "slice_duration", "cal_min", "cal_max")
_TEXTS = ("intent_name", "descrip", "aux_file")
_INTENT_PARAMETERS = ("intent_p1", "intent_p2", "intent_p3")


def read_header(opened: VolumeFile) -> tuple[ArrayInfo, int, int]:
    """The array, the version of NIfTI, and the offset of the values."""
    version = 2 if opened.start(8)[4:7] in (b"n+2", b"ni2") else 1
    size = _CLASSES[version].sizeof_hdr
    start = opened.start(size)
    order = "<" if int.from_bytes(start[:4], "little") == size else ">"
    # Unchecked, because nibabel's checks log to standard error.
    stored = _CLASSES[version](start, order, check=False)
    if stored["magic"] == stored.pair_magic:
        raise TposeError(
            f"{opened.label} is the header of a NIfTI pair, whose values are in an .img file.",
            "Make one file of the pair first: nib-convert FILE.hdr FILE.nii.",
        )
    try:
        with np.errstate(all="ignore"):
            if stored["vox_offset"] < 0:
                raise ValueError("its vox_offset is negative")
            offset = max(int(stored["vox_offset"]), size + _EXTENDER)  # some writers leave it 0
            header = _fields(stored, version)
            dtype = _item_type(stored)
    except (ValueError, OverflowError, HeaderDataError) as error:
        raise damaged_header(opened.label, "NIfTI", error) from None
    header = _with_extensions(header, opened.start(offset)[size:], order)
    attrs = header.attributes() | _packing(stored)
    info = ArrayInfo(header.shape, dtype, NAMES[: len(header.shape)], attrs, fortran=True)
    return info, version, offset


def _item_type(stored: Any) -> np.dtype[Any]:
    code = int(stored["datatype"])
    known = code in nibabel.nifti1.data_type_codes.value_set()
    if not known or stored.get_data_dtype().newbyteorder("=") not in TYPES:
        raise ValueError(f"its datatype {code} is none that tpose reads")
    dtype: np.dtype[Any] = stored.get_data_dtype()
    return dtype.newbyteorder("=") if dtype.isnative else dtype


def _fields(stored: Any, version: int) -> NiftiHeader:
    rank = int(stored["dim"][0])
    if not 1 <= rank <= NiftiHeader.RANK or min(shape := stored.get_data_shape()) < 0:
        raise ValueError(f"its dim field is {stored['dim'].tolist()}")
    units = int(stored["xyzt_units"])
    pixdim = [abs(number(size)) for size in stored["pixdim"][1:]]
    for unused in range(max(3, rank), len(pixdim)):
        pixdim[unused] = 1.0
    fields: dict[str, Any] = {name: int(stored[name]) for name in _INTEGERS}
    fields |= {name: number(stored[name][()]) for name in _NUMBERS}
    _check_finite("pixdim or toffset", [*pixdim, fields["toffset"]])
    fields |= {name: text(stored[name].item()) for name in _TEXTS}
    return NiftiHeader(
        axes=tuple(range(1, rank + 1)),
        shape=shape,
        version=version,
        pixdim=tuple(pixdim),
        space_unit=next((unit for unit, code in SPACE_UNITS.items() if code == units & 7), ""),
        time_unit=next((unit for unit, code in TIME_UNITS.items() if code == units & 56), ""),
        dim_info=tuple(0 if axis is None else axis + 1 for axis in stored.get_dim_info()),
        intent_parameters=tuple(number(stored[name][()]) for name in _INTENT_PARAMETERS),
        **fields,
        **_affines(stored, pixdim),
    )


def _affines(stored: Any, pixdim: list[float]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if stored["sform_code"] > 0:
        _check_finite("sform", sform := [stored[f"srow_{axis}"] for axis in "xyz"])
        rows = [list(map(number, row)) for row in sform]
        found |= {"sform": as_tuples([*rows, [0.0, 0.0, 0.0, 1.0]])}
    if stored["qform_code"] > 0:
        # As the reference library does: sizes of 0 are 1, and only a negative qfac mirrors.
        mended = stored.copy()
        qfac = -1 if stored["pixdim"][0] < 0 else 1
        mended["pixdim"][:4] = [qfac, *(size or 1 for size in pixdim[:3])]
        quaternion = [stored[f"quatern_{part}"] for part in "bcd"]
        if (length := float(np.linalg.norm(quaternion))) > 1:
            for part, value in zip("bcd", quaternion, strict=True):
                mended[f"quatern_{part}"] = value / length
        _check_finite("qform", qform := mended.get_qform())
        found |= {"qform": as_tuples(qform)}
    return found | {f"{name}_code": int(stored[f"{name}_code"]) for name in found}


def _check_finite(name: str, values: Any) -> None:
    """The doubles of NIfTI-2 count as infinite beyond float32, since their squares may be."""
    if not np.isfinite(np.array(values, "f4")).all():
        raise ValueError(f"its {name} is not finite")


def _packing(stored: Any) -> dict[str, float]:
    """A slope of 0, or nibabel's NaN, means that the values are not scaled."""
    slope, intercept = float(stored["scl_slope"]), float(stored["scl_inter"])
    intercept = intercept if np.isfinite(intercept) else 0.0
    if not np.isfinite(slope) or slope == 0 or (slope, intercept) == (1, 0):
        return {}
    return {"scale_factor": slope, "add_offset": intercept}


def _with_extensions(header: NiftiHeader, data: bytes, order: str) -> NiftiHeader:
    """nibabel strips the trailing zeros of an extension, which binary ones need."""
    codes, contents, at = [], [], _EXTENDER
    while data[0] and at + 8 <= len(data):
        size, code = struct.unpack_from(f"{order}2i", data, at)
        if size <= 8 or at + size > len(data):  # the specification says to ignore the rest
            break
        codes.append(code)
        contents.append(base64.b64encode(data[at + 8 : at + size]).decode())
        at += size
    return replace(header, extension_codes=tuple(codes), extensions=tuple(contents))


def encode_header(info: ArrayInfo) -> bytes:
    """All that precedes the values of an adapted array."""
    header = NiftiHeader.find(info)
    assert header is not None
    order = ">" if info.dtype.str.startswith(">") else "<"
    stored = _CLASSES[header.version](endianness=order)
    stored.set_data_dtype(info.dtype)
    stored["dim"] = [info.ndim, *info.shape, *[1] * (NiftiHeader.RANK - info.ndim)]
    stored["pixdim"][1:] = header.pixdim
    if header.qform_code:
        stored.set_qform(np.array(header.qform), 1)
    if header.sform_code:
        stored.set_sform(np.array(header.sform), 1)
    for name in (*_INTEGERS, *_NUMBERS, "qform_code", "sform_code"):
        stored[name] = getattr(header, name)
    for name in _TEXTS:
        stored[name] = encode_field(getattr(header, name))
    for name, value in zip(_INTENT_PARAMETERS, header.intent_parameters, strict=True):
        stored[name] = value
    stored.set_dim_info(*(axis - 1 if axis else None for axis in header.dim_info))
    units = SPACE_UNITS.get(header.space_unit, 0) | TIME_UNITS.get(header.time_unit, 0)
    stored["xyzt_units"] = units
    stored["scl_slope"] = info.attrs.get("scale_factor", 1)
    stored["scl_inter"] = info.attrs.get("add_offset", 0)

    extensions = bytes([bool(header.extensions), 0, 0, 0])
    for code, encoded in zip(header.extension_codes, header.extensions, strict=True):
        content = base64.b64decode(encoded)
        content += bytes(-(len(content) + 8) % 16)
        extensions += struct.pack(f"{order}2i", len(content) + 8, code) + content
    stored["vox_offset"] = stored.sizeof_hdr + len(extensions)
    return bytes(stored.binaryblock) + extensions
