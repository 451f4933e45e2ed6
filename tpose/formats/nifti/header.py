"""Between the bytes of a NIfTI header and an array's description.

nibabel would serve, but importing it takes as long as a job of 100 MiB. Tests hold us to it.
"""

from __future__ import annotations

import base64
import struct
from typing import Any, Literal

import numpy as np

from tpose.core.encoding import encode_field
from tpose.core.errors import TposeError
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo
from tpose.formats.nifti.layout import DATATYPES, LAYOUTS, MAGIC
from tpose.formats.nifti.qform import decomposed, rotation_of
from tpose.formats.volume import VolumeFile, damaged_header
from tpose.metadata.headers.fields import as_tuples, number, text
from tpose.metadata.nifti.fields import NAMES, SPACE_UNITS, TIME_UNITS, NiftiHeader

TYPES = {dtype: "".join(dtype.names or dtype.name) for dtype in DATATYPES.values()}

_EXTENDER = 4  # bytes after the fixed fields, of which the first says whether extensions follow
_INTEGERS = ("slice_code", "slice_start", "slice_end", "intent_code")
_NUMBERS = ("toffset", "slice_duration", "cal_min", "cal_max")
_TEXTS = ("intent_name", "descrip", "aux_file")
_INTENT_PARAMETERS = ("intent_p1", "intent_p2", "intent_p3")
_QUATERNION = ("quatern_b", "quatern_c", "quatern_d")
_OFFSETS = ("qoffset_x", "qoffset_y", "qoffset_z")


def read_header(opened: VolumeFile) -> tuple[ArrayInfo, int, int]:
    """The array, the version of NIfTI, and the offset of the values."""
    version = 2 if opened.start(8)[4:7] in (b"n+2", b"ni2") else 1
    size = LAYOUTS[version].itemsize
    start = opened.start(size)
    order: Literal["<", ">"] = "<" if int.from_bytes(start[:4], "little") == size else ">"
    stored = np.frombuffer(start, LAYOUTS[version].newbyteorder(order)).reshape(())
    if stored["magic"].item().startswith(b"ni"):
        raise TposeError(
            f"{opened.label} is the header of a NIfTI pair, whose values are in an .img file.",
            "Make one file of the pair first, with nibabel: nib-convert FILE.hdr FILE.nii.",
        )
    try:
        with np.errstate(all="ignore"):
            if stored["vox_offset"] < 0:
                raise ValueError("its vox_offset is negative")
            offset = max(int(stored["vox_offset"]), size + _EXTENDER)  # some writers leave it 0
            header = _fields(stored, version)
            dtype = _item_type(int(stored["datatype"]), order)
    except (ValueError, OverflowError) as error:
        raise damaged_header(opened.label, "NIfTI", error) from None
    header = _with_extensions(header, opened.start(offset)[size:], order)
    attrs = header.attributes() | _packing(stored)
    info = ArrayInfo(header.shape, dtype, NAMES[: len(header.shape)], attrs, fortran=True)
    return info, version, offset


def _item_type(code: int, order: Literal["<", ">"]) -> np.dtype[Any]:
    if code not in DATATYPES:
        raise ValueError(f"its datatype {code} is none that tpose reads")
    dtype = DATATYPES[code].newbyteorder(order)
    return DATATYPES[code] if dtype.isnative else dtype


def _shape(stored: Any, version: int) -> tuple[int, ...]:
    """FreeSurfer has two ways to store a surface of more vertices than NIfTI-1 can count."""
    rank, *lengths = stored["dim"].tolist()
    shape = tuple(lengths[:rank])
    if version == 1 and shape[:3] == (-1, 1, 1) and stored["glmin"]:
        shape = int(stored["glmin"]), *shape[1:]
    elif version == 1 and shape[:3] == (27307, 1, 6):
        shape = 163842, 1, 1, *shape[3:]
    if not 1 <= rank <= NiftiHeader.RANK or min(shape) < 0:
        raise ValueError(f"its dim field is {stored['dim'].tolist()}")
    return shape


def _fields(stored: Any, version: int) -> NiftiHeader:
    rank = len(shape := _shape(stored, version))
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
        dim_info=tuple(int(stored["dim_info"]) >> shift & 3 for shift in (0, 2, 4)),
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
        sizes = [size or 1 for size in np.array(pixdim[:3], stored["pixdim"].dtype)]
        sizes[2] *= -1 if stored["pixdim"][0] < 0 else 1
        qform = np.eye(4)
        qform[:3, :3] = rotation_of(np.array([stored[name] for name in _QUATERNION])) * sizes
        qform[:3, 3] = [stored[name] for name in _OFFSETS]
        _check_finite("qform", qform)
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
    """Each extension keeps its trailing zeros, which binary ones need."""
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
    order: Literal["<", ">"] = ">" if info.dtype.str.startswith(">") else "<"
    stored = np.zeros((), LAYOUTS[header.version].newbyteorder(order))
    stored["sizeof_hdr"], stored["magic"] = stored.itemsize, MAGIC[header.version]
    code = next(code for code, each in DATATYPES.items() if each == info.dtype.newbyteorder("="))
    stored["datatype"], stored["bitpix"] = code, 8 * info.dtype.itemsize
    stored["dim"] = [info.ndim, *info.shape, *[1] * (NiftiHeader.RANK - info.ndim)]
    stored["pixdim"] = [1, *header.pixdim]
    if header.qform_code:
        qform = np.reshape(header.qform, (4, 4))
        quaternion, sizes, qfac = decomposed(qform[:3, :3])
        stored["pixdim"][:4] = [qfac, *sizes]
        for name, value in zip(
            (*_QUATERNION, *_OFFSETS), (*quaternion, *qform[:3, 3]), strict=True
        ):
            stored[name] = value
    if header.sform_code:
        stored["srow_x"], stored["srow_y"], stored["srow_z"], _ = np.reshape(header.sform, (4, 4))
    for name in (*_INTEGERS, *_NUMBERS, "qform_code", "sform_code"):
        stored[name] = getattr(header, name)
    for name in _TEXTS:
        stored[name] = encode_field(getattr(header, name))
    for name, value in zip(_INTENT_PARAMETERS, header.intent_parameters, strict=True):
        stored[name] = value
    frequency, phase, slices = header.dim_info
    stored["dim_info"] = frequency | phase << 2 | slices << 4
    units = SPACE_UNITS.get(header.space_unit, 0) | TIME_UNITS.get(header.time_unit, 0)
    stored["xyzt_units"] = units
    stored["scl_slope"] = info.attrs.get("scale_factor", 1)
    stored["scl_inter"] = info.attrs.get("add_offset", 0)

    extensions = bytes([bool(header.extensions), 0, 0, 0])
    for code, encoded in zip(header.extension_codes, header.extensions, strict=True):
        content = base64.b64decode(encoded)
        content += bytes(-(len(content) + 8) % 16)
        extensions += struct.pack(f"{order}2i", len(content) + 8, code) + content
    stored["vox_offset"] = stored.itemsize + len(extensions)
    return stored.tobytes() + extensions
