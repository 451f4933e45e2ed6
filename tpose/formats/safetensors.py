"""safetensors: a length, a JSON header, then little-endian tensors with no gaps."""

from __future__ import annotations

import contextlib
import json
import math
from typing import Any

import numpy as np

from tpose.arrays.contiguous import FileWriter, contiguous_access
from tpose.core.access import Access, Writer
from tpose.core.encoding import is_unicode
from tpose.core.errors import OneArrayError, TposeError, brief, damaged
from tpose.core.frozen import replace
from tpose.core.ml_floats import stand_in
from tpose.core.model import MAX_RANK, ArrayInfo, Dataset, Group, Node
from tpose.core.options import EXTRACT
from tpose.formats.adapting import cast_or_write, values_only
from tpose.formats.base import Format, Losses, Reading, Sink, Source
from tpose.formats.file_source import ByteRun, file_source
from tpose.publish.place import Place
from tpose.storage.bytes import Bytes
from tpose.storage.files import File
from tpose.storage.locations import Location
from tpose.storage.options import Storage

MAX_HEADER = 100_000_000
_METADATA = "__metadata__"
_NUMPY = {  # the NumPy type of each safetensors type
    "BOOL": "?", "F16": "<f2", "F32": "<f4", "F64": "<f8", "C64": "<c8",
    "U8": "u1", "U16": "<u2", "U32": "<u4", "U64": "<u8",
    "I8": "i1", "I16": "<i2", "I32": "<i4", "I64": "<i8",
}  # fmt: skip
_OTHERS = {  # the name of each in ml_dtypes
    "BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu", "F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz",
}  # fmt: skip
_CODES = {np.dtype(dtype): code for code, dtype in _NUMPY.items()}
_OTHER_CODES = {name: code for code, name in _OTHERS.items()}
_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}


class Safetensors(Format):
    name = "safetensors"
    holds_many = True
    holds_separate_arrays = True

    def open(self, location: Location, file: Bytes | None, reading: Reading) -> Source:
        assert file is not None
        return file_source(location, file, _read(file))

    def has_array(self, location: Location) -> bool:
        with contextlib.closing(File.open(location.path)) as file:
            return location.name in _read(file).arrays

    def adapt(
        self, dataset: Dataset, storage: Storage, target: Location, losses: Losses
    ) -> Dataset:
        root, texts = dataset.nodes.get(""), {}
        if isinstance(root, Group):
            texts = {key: value for key, value in root.attrs.items() if _is_text(key, value)}
            rest = {key: value for key, value in root.attrs.items() if key not in texts}
            dataset = dataset.updated({"": Group(rest)})
        if dataset.format == "pytorch":  # transformers asks for this
            texts = {"format": "pt", **texts}
        nodes: dict[str, Node] = {"": Group(texts)}
        for name, info in values_only(dataset, self.name, losses, fortran=False).arrays.items():
            dtype = info.dtype if info.type_name else info.dtype.newbyteorder("<")
            if name == _METADATA or not is_unicode(name):
                raise OneArrayError(
                    f"safetensors cannot hold an array named {brief(name)!r}.",
                    "Convert that array alone, under a name of its own.",
                    name,
                )
            if dtype not in _CODES and not info.type_name:
                raise TposeError(
                    f"safetensors cannot hold {name or 'the array'} ({brief(info.type_label)}).",
                    cast_or_write(
                        info, name * (len(dataset.arrays) > 1), ".npy, HDF5 or Zarr", ["c8"]
                    ),
                )
            packed = dataset.arrays[name].packed_shape
            nodes[name or "data"] = replace(info, dtype=dtype, packed_shape=packed)
        return Dataset(self.name, nodes)

    def access(self, info: ArrayInfo, *, piped: bool) -> Access:
        return contiguous_access(info, writing=True)

    def create(self, place: Place, dataset: Dataset) -> Sink:
        return _Sink(place, dataset)


def _is_text(*values: object) -> bool:
    """The library rejects a whole file for one string that is not Unicode."""
    return all(isinstance(value, str) and is_unicode(value) for value in values)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("it has a name twice")
    return found


def _read(file: Bytes) -> Dataset:
    size, length = file.size() or 0, int.from_bytes(file.read_at(0, 8), "little")
    try:
        if length > min(MAX_HEADER, size - 8):
            raise ValueError(
                f"it claims {length} bytes; the file has {size}, the limit is {MAX_HEADER}"
            )
        header = dict(json.loads(file.read_at(8, length).decode(), object_pairs_hook=_unique))
        metadata = dict(header.pop(_METADATA, None) or {})
        if not all(isinstance(value, str) for value in metadata.values()) or "" in header:
            raise ValueError("its metadata is not all text, or a tensor has no name")
        nodes: dict[str, Node] = {"": Group(metadata)}
        end = 0
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            start, stop = entry["data_offsets"]
            if start != end or type(stop) is not int or stop < start:
                raise ValueError(f"{name} overlaps another tensor, or leaves a gap")
            nodes[name], end = _tensor(name, entry, stop - start, 8 + length + end), stop
        if 8 + length + end > size:
            raise damaged(
                f"{file.label} is truncated: its header describes {end} bytes of data, "
                f"and there are {size - 8 - length}."
            )
        if 8 + length + end < size:
            raise ValueError(f"it describes {end} bytes of data, and there are {size - 8 - length}")
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise damaged(f"{file.label} has a damaged safetensors header: {brief(error)}.") from None
    return Dataset("safetensors", nodes)


def _tensor(name: str, entry: Any, nbytes: int, offset: int) -> ArrayInfo:
    code, shape = entry["dtype"], entry["shape"]
    if not isinstance(code, str) or not isinstance(shape, list) or len(shape) > MAX_RANK:
        raise ValueError(f"{name} has no valid type or shape")
    if any(type(n) is not int or n < 0 for n in shape) or math.prod(filter(None, shape)) >= 2**60:
        raise ValueError(f"{name} has no valid shape")
    if code in _NUMPY or code in _OTHERS:
        dtype = np.dtype(_NUMPY[code]) if code in _NUMPY else stand_in(_OTHERS[code])
        info = ArrayInfo(tuple(shape), dtype, (None,) * len(shape))
        bits = 8 * info.nbytes
    else:  # its bytes can be copied, but not permuted
        info = ArrayInfo(
            (nbytes,), np.dtype("u1"), (None,), packed_type=code, packed_shape=tuple(shape)
        )
        bits = math.prod(shape) * _BITS[code] if code in _BITS else 8 * nbytes
    if bits != 8 * nbytes:
        raise ValueError(f"{name} has {nbytes} bytes, but its shape takes {bits / 8:.0f}")
    return replace(info, details=ByteRun(offset))


def _code(info: ArrayInfo) -> str:
    if info.type_name is None:
        return _CODES[info.dtype]
    return _OTHER_CODES.get(info.type_name, info.type_name)  # a packed type is named by its code


class _Sink(Sink):
    def __init__(self, place: Place, dataset: Dataset) -> None:
        assert place.file is not None
        self._file, self._arrays = place.file, dataset.arrays
        if place.existing_container is None:
            self._lay_out(dataset)
            return
        with contextlib.closing(File.open(place.existing_container)) as old:
            kept = _read(old)
            self._lay_out(kept.updated(self._arrays))
            for name, info in kept.arrays.items():
                if name not in self._arrays:
                    for done, data in old.pieces(ByteRun.of(info).offset, info.nbytes):
                        self._file.write_at(self._starts[name] + done, data)

    def _lay_out(self, dataset: Dataset) -> None:
        """Write the header, and give each tensor its place."""
        arrays, root = dataset.arrays, dataset.nodes[""]
        assert isinstance(root, Group)
        header: dict[str, Any] = {_METADATA: root.attrs} if root.attrs else {}
        end = 0
        # Wider types first, as the library has them, so that every tensor is aligned.
        for name, info in sorted(arrays.items(), key=lambda item: -item[1].dtype.itemsize):
            span = [end, end + info.nbytes]
            header[name] = {"dtype": _code(info), "shape": info.true_shape, "data_offsets": span}
            end += info.nbytes
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        if len(text) > MAX_HEADER:
            raise TposeError(
                f"{self._file.label} would have a header of over {MAX_HEADER} bytes.",
                f"Write fewer arrays with {EXTRACT}, or another format.",
            )
        self._starts = {name: 8 + len(text) + header[name]["data_offsets"][0] for name in arrays}
        self._file.reserve(8 + len(text) + end)
        self._file.write_at(0, len(text).to_bytes(8, "little") + text)

    def writer(self, name: str) -> Writer:
        return FileWriter(self._file, self._starts[name], self._arrays[name])


FORMAT = Safetensors()
