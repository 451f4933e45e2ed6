"""What an array's document says of its shape, type and chunks, read without zarr-python.

Importing zarr-python takes longer than many jobs. So a *usual* document is read here: numbers on a
regular grid, with the common codecs and every setting in its range. Any other document, damaged or
only odd, goes to zarr-python, which accepts it or words the refusal.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tpose.core.box import Shape
from tpose.core.frozen import frozen
from tpose.core.ml_floats import ML_TYPES, numeric, stand_in
from tpose.formats.ml_types import ATTRIBUTE
from tpose.formats.zarr.grid import regular
from tpose.formats.zarr.layout import SHARDING, SHUFFLES, layout_of
from tpose.formats.zarr.spelling import Spell, Spelling

_NUMBERS = [np.dtype(code) for code in "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16".split()]  # noqa: SIM905
TYPES: dict[int, dict[str, np.dtype[Any]]] = {
    2: {t.str: t for native in _NUMBERS for t in (native, native.newbyteorder())},
    3: {t.name: t for t in _NUMBERS},
}
"""The usual types, by their names in each version of Zarr."""

_FIELDS_3 = {
    "zarr_format", "node_type", "attributes", "shape", "data_type", "chunk_grid",
    "chunk_key_encoding", "fill_value", "codecs", "dimension_names", "storage_transformers",
}  # fmt: skip
_BLOSC: dict[str, Sequence[Any]] = {
    "cname": ("blosclz", "lz4", "lz4hc", "zlib", "zstd"),
    "clevel": range(10),
    "blocksize": range(2**31),
    "typesize": range(1, 256),
}
_BOTH: dict[str, dict[str, Sequence[Any]]] = {
    "zstd": {"level": range(-(2**17), 23), "checksum": (False, True)},
    "gzip": {"level": range(10)},
}
_SETTINGS = {
    2: _BOTH | {"blosc": _BLOSC | {"shuffle": range(-1, 3)}, "zlib": _BOTH["gzip"]},
    3: _BOTH | {"blosc": _BLOSC | {"shuffle": SHUFFLES}},
}


@frozen
class Header:
    """The fields are named, and hold the same values, as those of zarr-python's array."""

    shape: Shape
    dtype: np.dtype[Any]
    fill_value: Any
    chunks: Shape
    shards: Shape | None
    spell: Spell

    @classmethod
    def of(cls, array: Any) -> Header:
        """For an array that zarr-python has opened."""
        spell = array.metadata.encode_chunk_key
        return cls(array.shape, array.dtype, array.fill_value, array.chunks, array.shards, spell)


def usual_header(document: dict[str, Any]) -> Header | None:
    """The header of a `.zarray` or an array's `zarr.json`, or None if that is not usual."""
    try:
        return _version_2(document) if document["zarr_format"] == 2 else _version_3(document)
    except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError):
        return None


def as_unsigned(document: dict[str, Any]) -> dict[str, Any] | None:
    """For bfloat16 or float8, which zarr-python lacks, the document as `ml_types.py` has it."""
    name = document.get("data_type")
    if not isinstance(name, str) or name not in ML_TYPES:
        return None
    size, fill = ML_TYPES[name].size, document["fill_value"]
    if layout_of(document, size).big_endian and size > 1:
        return None
    if isinstance(fill, str) and fill.startswith("0x"):
        bits = int(fill, 16)
    elif str(fill) in ("0", "0.0"):  # spares the import of ml_dtypes
        bits = 0
    else:
        bits = np.array(float(fill)).astype(numeric(stand_in(name))).view(f"u{size}").item()
    attrs = document["attributes"] | {ATTRIBUTE: name}
    return document | {"data_type": f"uint{8 * size}", "fill_value": bits, "attributes": attrs}


def fill_as_json(fill: Any, dtype: np.dtype[Any]) -> Any:
    """A fill value of a usual type, as both versions of Zarr spell it."""
    if fill is None:
        return None
    value = np.array(fill, dtype).item()
    parts = [value.real, value.imag] if dtype.kind == "c" else [value]
    parts = [part if math.isfinite(part) else json.dumps(part) for part in parts]
    return parts if dtype.kind == "c" else parts[0]


def plain_bytes(endian: str) -> dict[str, Any]:
    """Zarr 3's codec for items as they lie in memory."""
    return {"name": "bytes", "configuration": {"endian": endian}}


def _version_2(document: dict[str, Any]) -> Header:
    shape, dtype = _extents(document["shape"], 0), TYPES[2][document["dtype"]]
    chunks, separator = _extents(document["chunks"], 1), document.get("dimension_separator", ".")
    _require(len(chunks) == len(shape) and separator in (".", "/"))
    _require(document["order"] in ("C", "F") and document["filters"] is None)
    if (compressor := document["compressor"]) is not None:
        settings = {**compressor}
        _check_settings(_SETTINGS[2][settings.pop("id")], settings)
    fill = None if document["fill_value"] is None else _fill(document["fill_value"], dtype)
    return Header(shape, dtype, fill, chunks, None, Spelling(False, separator))


def _version_3(document: dict[str, Any]) -> Header:
    _require(document.keys() <= _FIELDS_3 and document.get("storage_transformers", []) == [])
    shape, dtype = _extents(document["shape"], 0), TYPES[3][document["data_type"]]
    chunks, shards = _extents(document["chunk_grid"]["configuration"]["chunk_shape"], 1), None
    _require(len(chunks) == len(shape) and document["chunk_grid"] == regular(chunks))
    if (names := document.get("dimension_names")) is not None:
        _require(type(names) is list and len(names) == len(shape))
        _require(all(isinstance(name, str | None) for name in names))
    codecs = document["codecs"]
    if codecs[0]["name"] == SHARDING:
        (sharding,) = codecs
        settings = {**sharding["configuration"]}
        shards, chunks = chunks, _extents(settings.pop("chunk_shape"), 1)
        _require(not any(outer % inner for outer, inner in zip(shards, chunks, strict=True)))
        _require(settings.pop("index_codecs") == [plain_bytes("little"), {"name": "crc32c"}])
        codecs = settings.pop("codecs")
        _check_settings({"index_location": ("start", "end")}, settings)
    is_one_byte = dtype.itemsize == 1 and codecs[0] == {"name": "bytes"}
    _require(is_one_byte or codecs[0] in (plain_bytes("little"), plain_bytes("big")))
    for codec in codecs[1:]:
        if codec != {"name": "crc32c"}:
            _check_settings(_SETTINGS[3][codec["name"]], codec["configuration"])
    encoding = document["chunk_key_encoding"]
    prefixed = {"default": True, "v2": False}[encoding["name"]]
    settings = encoding.get("configuration", {})
    _check_settings({"separator": (".", "/")}, settings)
    spell = Spelling(prefixed, settings.get("separator", "/" if prefixed else "."))
    return Header(shape, dtype, _fill(document["fill_value"], dtype), chunks, shards, spell)


def _require(is_usual: bool) -> None:
    if not is_usual:
        raise ValueError


def _extents(listed: Any, least: int) -> Shape:
    _require(type(listed) is list and all(type(n) is int and n >= least for n in listed))
    return tuple(listed)


def _check_settings(usual: Mapping[str, Sequence[Any]], settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        _require(type(value) is type(usual[name][0]) and value in usual[name])


def _fill(value: Any, dtype: np.dtype[Any]) -> Any:
    if dtype.kind in "biu":
        _require(type(value) is (bool if dtype.kind == "b" else int))
        return dtype.type(value)
    parts = value if dtype.kind == "c" else [value, 0]
    _require(type(parts) is list)
    _require(all(type(p) in (int, float) or p in ("NaN", "Infinity", "-Infinity") for p in parts))
    real, imaginary = map(float, parts)
    with np.errstate(over="raise"):
        return dtype.type(complex(real, imaginary) if dtype.kind == "c" else real)
