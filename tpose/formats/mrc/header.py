"""Between the bytes of an MRC header and an array's description, through mrcfile.

IMOD's fields in the header's spare room are as its `mrc_format.txt` gives them.
"""

from __future__ import annotations

import base64
import struct
from typing import Any

import numpy as np
from mrcfile import constants, utils
from mrcfile.dtypes import HEADER_DTYPE

from tpose.core.encoding import encode_field
from tpose.core.errors import TposeError
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo
from tpose.formats.volume import VolumeFile, damaged_header
from tpose.metadata.headers.fields import number, text
from tpose.metadata.mrc.fields import NAMES, USUAL_AXES, MrcHeader

IMOD_SIGNED_BYTES = 1  # bits of IMOD's flags
_IMOD_STANDARD_ORIGIN, _IMOD_HALF_BYTES = 4, 16
_IMOD_STAMP = 1146047817

_LENGTH = HEADER_DTYPE.itemsize
_VERSION = 20141
_VOLUME_STACK = 400  # is added to the space group
_SPARE = slice(96, 196)
_TYPE_AND_VERSION, _RECORD_LAYOUT = slice(104, 112), slice(128, 132)
_STAMP_AND_FLAGS, _TILT_ANGLES = slice(152, 160), slice(172, 196)
_OLD_ORIGIN = 208  # Z, X and Y lay where MRC2000 has the word MAP
_SERI_ITEM_BYTES = (2, 6, 4, 2, 2, 4, 2, 4, 2, 4, 2)  # for each bit of nreal
_UNREAD_MODES = {3: "complex 16-bit integers", 16: "RGB", 101: "4-bit values"}
_STATISTICS = ("dmin", "dmax", "dmean", "rms")


def read_header(opened: VolumeFile) -> tuple[ArrayInfo, int]:
    """The array, and the offset of its values."""
    data = opened.start(_LENGTH)
    order = _byte_order(data)
    stored = np.frombuffer(data, HEADER_DTYPE.newbyteorder(order)).reshape(()).view(np.recarray)
    if kind := _UNREAD_MODES.get(int(stored.mode)):
        raise _unread(opened.label, int(stored.mode), kind)
    try:
        dtype, shape = utils.data_dtype_from_header(stored), _shape(stored)
    except ValueError as error:
        raise damaged_header(opened.label, "MRC", error) from None
    offset = _LENGTH + int(stored.nsymbt)
    header = _with_spare_fields(_fields(stored, shape), stored, data, order)
    header = _with_extended_header(header, stored, opened.start(offset)[_LENGTH:])
    if header.imod_flags > 0 and header.imod_flags & _IMOD_HALF_BYTES and dtype == np.int8:
        raise _unread(opened.label, 0, _UNREAD_MODES[101])
    if dtype == np.int8 and _has_unsigned_bytes(header, stored):
        dtype = np.dtype("u1")
        if header.imod_flags < 0:  # a target needs the stamp, to say that its bytes are unsigned
            header = replace(header, imod_flags=_IMOD_STANDARD_ORIGIN)
    dtype = dtype.newbyteorder("=") if dtype.isnative else dtype
    names = tuple(NAMES[axis] for axis in header.axes)
    return ArrayInfo(shape, dtype, names, header.attributes()), offset


def _unread(label: str, mode: int, kind: str) -> TposeError:
    return TposeError(
        f"{label} has MRC mode {mode} with {kind}, which tpose does not read.",
        "Save it in another mode first, as with IMOD's newstack -mode 2.",
    )


def _byte_order(data: bytes) -> str:
    """The machine stamp is often empty or wrong, so mode, mapc and the lengths decide."""

    def magnitudes(order: str) -> tuple[int, ...]:
        *lengths, mode = struct.unpack_from(f"{order}4I", data)
        return mode, *struct.unpack_from(f"{order}I", data, 64), max(lengths)

    return min("<>", key=magnitudes)


def _shape(stored: Any) -> tuple[int, ...]:
    if min(stored.nx, stored.ny, stored.nz, stored.nsymbt) < 0:
        raise ValueError("one of nx, ny, nz and nsymbt is negative")
    if utils.spacegroup_is_volume_stack(stored.ispg) and (stored.mz < 1 or stored.nz % stored.mz):
        raise ValueError(f"{stored.nz} sections do not make volumes of {stored.mz}")
    return tuple(utils.data_shape_from_header(stored))


def _fields(stored: Any, shape: tuple[int, ...]) -> MrcHeader:
    axes = tuple(abs(int(stored[name])) for name in ("maps", "mapr", "mapc"))
    axes = axes if sorted(axes) == [1, 2, 3] else USUAL_AXES  # some programs leave them zero
    starts = dict(zip(axes, (stored.nzstart, stored.nystart, stored.nxstart), strict=True))
    grid = [int(stored[f"m{axis}"]) for axis in "xyz"]
    cell = [abs(number(stored.cella[axis][()])) for axis in "xyz"]
    group = int(stored.ispg)
    labels = (text(label) for label in stored.label[: max(0, int(stored.nlabl))])
    return MrcHeader(
        axes=(0, *axes)[-len(shape) :],
        shape=shape,
        stored_axes=axes,
        voxel_size=tuple(a / m if m > 0 else 0.0 for a, m in zip(cell, grid, strict=True)),
        flipped=(0, int(stored.mapr == -2), 0),  # which IMOD reads as an inverted Y
        origin=tuple(number(stored.origin[axis][()]) for axis in "xyz"),
        start=tuple(int(starts[axis]) for axis in (1, 2, 3)),
        grid=tuple(max(1, count) for count in grid),
        cell_angles=tuple(number(stored.cellb[a][()]) or 90.0 for a in ("alpha", "beta", "gamma")),
        space_group=group - _VOLUME_STACK if utils.spacegroup_is_volume_stack(group) else group,
        statistics=_statistics(stored),
        labels=tuple(filter(str.strip, labels)),
    )


def _statistics(stored: Any) -> tuple[float, ...]:
    values = [stored[name][()] for name in _STATISTICS]
    return tuple(map(number, values)) if np.isfinite(values).all() else MrcHeader.statistics


def _with_spare_fields(header: MrcHeader, stored: Any, data: bytes, order: str) -> MrcHeader:
    header = replace(header, record_layout=struct.unpack(f"{order}2h", data[_RECORD_LAYOUT]))
    known = [_TYPE_AND_VERSION, _RECORD_LAYOUT]
    stamp, flags = struct.unpack(f"{order}2i", data[_STAMP_AND_FLAGS])
    if not stored.map.item().startswith(b"MAP"):
        z, x, y = map(number, np.frombuffer(data, f"{order}f4", 3, _OLD_ORIGIN))
        header = replace(header, origin=(x, y, z), statistics=(*header.statistics[:3], -1.0))
    if stamp == _IMOD_STAMP:
        known += [_STAMP_AND_FLAGS, _TILT_ANGLES]
        angles = tuple(map(number, np.frombuffer(data[_TILT_ANGLES], f"{order}f4")))
        flags |= _IMOD_STANDARD_ORIGIN if _is_mrc2014(stored) else 0  # as IMOD itself reads it
        header = replace(header, imod_flags=flags & 0xFFFF, tilt_angles=angles)
        header = replace(header, origin=_in_other_sign(header))
    rest = bytearray(data)
    for part in known:
        rest[part] = bytes(part.stop - part.start)
    return replace(header, extra=_encoded(rest[_SPARE]) if any(rest[_SPARE]) else "")


def _in_other_sign(header: MrcHeader) -> tuple[float, ...]:
    """Between the origin of MRC2014 and the one in the file. IMOD's own has the opposite sign."""
    origin = header.origin
    return tuple(0.0 - each for each in origin) if _has_imod_origin(header) else origin


def _has_imod_origin(header: MrcHeader) -> bool:
    return header.imod_flags >= 0 and not header.imod_flags & _IMOD_STANDARD_ORIGIN


def _is_mrc2014(stored: Any) -> bool:
    return bool(stored.nversion // 10 == _VERSION // 10)


def _has_unsigned_bytes(header: MrcHeader, stored: Any) -> bool:
    """Mode 0 is signed since MRC2014. Before that, only the stamp or the statistics can tell."""
    if header.imod_flags >= 0:
        return not header.imod_flags & IMOD_SIGNED_BYTES
    return not _is_mrc2014(stored) and bool(stored.dmin >= 0 and stored.dmax > 127)


def _with_extended_header(header: MrcHeader, stored: Any, data: bytes) -> MrcHeader:
    """Add the extended header, whose type is inferred in files from before MRC2014."""
    if not data:
        return header.without_records()
    integers, reals = header.record_layout
    kind = text(stored.exttyp.item()).strip()
    if not (kind.isascii() and kind.isalnum()):
        flagged = sum(size for bit, size in enumerate(_SERI_ITEM_BYTES) if reals >> bit & 1)
        if integers or reals:
            kind = "SERI" if flagged == integers else "AGAR"
        else:
            kind = "CCP4" if header.space_group and len(data) % 80 == 0 else ""
    return replace(header, extended_type=kind, extended_header=_encoded(data))


def _encoded(data: bytes | bytearray) -> str:
    return base64.b64encode(data).decode()


def encode_header(info: ArrayInfo) -> bytes:
    """All that precedes the values of an adapted array."""
    header = MrcHeader.find(info)
    assert header is not None
    order = ">" if info.dtype.str.startswith(">") else "<"
    data = bytearray(_LENGTH)
    data[_SPARE] = base64.b64decode(header.extra).ljust(100, b"\0")[:100]
    data[_RECORD_LAYOUT] = struct.pack(f"{order}2h", *header.record_layout)
    if header.imod_flags >= 0:
        data[_STAMP_AND_FLAGS] = struct.pack(f"{order}2i", _IMOD_STAMP, header.imod_flags)
        data[_TILT_ANGLES] = struct.pack(f"{order}6f", *header.tilt_angles)

    stored = np.frombuffer(data, HEADER_DTYPE.newbyteorder(order)).reshape(())
    volumes, sections, rows, columns = (1, 1, *info.shape)[-4:]
    extended, is_unsigned = base64.b64decode(header.extended_header), info.dtype == np.uint8
    fields: dict[str, Any] = {
        "nx": columns,
        "ny": rows,
        "nz": volumes * sections,
        "mode": 0 if is_unsigned else utils.mode_from_dtype(info.dtype),
        "cella": tuple(size * m for size, m in zip(header.voxel_size, header.grid, strict=True)),
        "cellb": header.cell_angles,
        "ispg": header.space_group + (_VOLUME_STACK if info.ndim == 4 else 0),
        "nsymbt": len(extended),
        "exttyp": header.extended_type.encode("latin-1"),
        "nversion": 0 if is_unsigned or _has_imod_origin(header) else _VERSION,
        "origin": _in_other_sign(header),
        "map": constants.MAP_ID,
        "machst": list(utils.machine_stamp_from_byte_order(order)),
        "nlabl": min(10, len(header.labels)),
        "label": [encode_field(each) for each in (*header.labels, *[""] * 10)[:10]],
    }
    starts = (header.start[axis - 1] for axis in header.stored_axes)
    fields |= zip(("nzstart", "nystart", "nxstart"), starts, strict=True)
    fields |= zip(("maps", "mapr", "mapc"), header.stored_axes, strict=True)
    fields |= zip(("mx", "my", "mz"), header.grid, strict=True)
    fields |= zip(_STATISTICS, header.statistics, strict=True)
    for name, value in fields.items():
        stored[name] = value
    return bytes(data) + extended
