"""HDF5's filter pipelines: what they are called, how to undo them, and how to declare one."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, NamedTuple

from h5py import h5pl, h5z

from tpose.core.model import Compression
from tpose.formats.hdf5 import lzf
from tpose.storage import codecs
from tpose.storage.codecs import Step

_GZIP, _SHUFFLE, _FLETCHER = 1, 2, 3
_BZIP2, _LZF, _BLOSC, _LZ4, _BITSHUFFLE, _ZSTD = 307, 32000, 32001, 32004, 32008, 32015
_FIRST_PLUGIN = 256
_BLOSC_CODES = ("blosclz", "lz4", "lz4hc", "snappy", "zlib", "zstd")
_BITSHUFFLE_CODES = {0: "bitshuffle", 2: "bitshuffle-lz4", 3: "bitshuffle-zstd"}
_SIMPLE = {"gzip": _GZIP, "bzip2": _BZIP2, "lzf": _LZF, "lz4": _LZ4, "zstd": _ZSTD}
_SIMPLE_NAMES = {number: name for name, number in _SIMPLE.items()}
_USUAL_LEVEL = {"gzip": 4, "bzip2": 9, "zstd": 3}
# A target never gets these filters: they are lossy, or their settings hold only for the source's
# chunks.
_NOT_REAPPLIED = {
    4: "szip", 5: "n-bit", 6: "scale-offset", 32013: "zfp", 32017: "sz", 32024: "sz3",
    32026: "blosc2", 32028: "sperr",
}  # fmt: skip


class Filter(NamedTuple):
    """One stage of a dataset's pipeline."""

    id: int
    values: tuple[int, ...]

    @property
    def is_built_in(self) -> bool:
        """Whether the filter is HDF5's own, and no plugin."""
        return self.id < _FIRST_PLUGIN

    def value(self, index: int, default: int) -> int:
        """One of the filter's settings as a signed number, or `default` if it is left out."""
        found = self.values[index] if index < len(self.values) else default
        return found - (1 << 32) if found >= 1 << 31 else found


def pipeline(creation: Any) -> list[Filter]:
    """The filters of a creation property list, in the order in which they were applied."""
    found = map(creation.get_filter, range(creation.get_nfilters()))
    return [Filter(number, values) for number, _, values, _ in found]


def available(number: int) -> bool:
    """Whether the library can run a filter."""
    if number >= _FIRST_PLUGIN and number != _LZF:
        load_plugins()
    return bool(h5z.filter_avail(number))


@functools.cache
def load_plugins() -> None:
    """Register hdf5plugin's filters."""
    import hdf5plugin

    if _has_foreign_plugins():
        for name, library in hdf5plugin.get_config().registered_filters.items():
            if library == "unknown":  # HDF5 found it by itself
                with contextlib.suppress(RuntimeError):  # a dataset of the caller's is using it
                    hdf5plugin.register(name, force=True)


def replace_foreign_plugins() -> None:
    """Call before opening a file, since HDF5 cannot replace a filter that an open dataset uses."""
    if _has_foreign_plugins():
        load_plugins()


def _has_foreign_plugins() -> bool:
    """Whether HDF5's plugin path leads to plugins that were built for another copy of HDF5.

    That happens if netCDF4 is imported before h5py.
    """
    return any(b"netCDF4" in h5pl.get(number) for number in range(h5pl.size()))


def describe(filters: list[Filter]) -> Compression:
    """Describe a pipeline as a `Compression`, which belongs to no format."""
    ids = [each.id for each in filters]
    name, level, shuffle, omitted = "none", None, int(_SHUFFLE in ids), []
    for each in filters:
        if each.id in _SIMPLE_NAMES:
            name = _SIMPLE_NAMES[each.id]
            level = each.value(0, _USUAL_LEVEL[name]) if name in _USUAL_LEVEL else None
        elif each.id == _BLOSC and 0 <= each.value(6, 0) < len(_BLOSC_CODES):
            name, level = f"blosc-{_BLOSC_CODES[each.value(6, 0)]}", each.value(4, 5)
            shuffle = min(2, max(shuffle, each.value(5, 1)))
        elif each.id == _BITSHUFFLE and each.value(4, 0) in _BITSHUFFLE_CODES:
            name, level = _BITSHUFFLE_CODES[each.value(4, 0)], each.value(5, 0) or None
        elif each.id not in (_SHUFFLE, _FLETCHER):
            omitted.append(_NOT_REAPPLIED.get(each.id, f"filter {each.id}"))
    return Compression(name, level, shuffle, _FLETCHER in ids, tuple(omitted))


def filters_for(compression: Compression | None, itemsize: int) -> list[Filter] | None:
    """The pipeline for a `Compression`, or None if HDF5 has no such codec."""
    if compression is None:
        return []
    name, level = compression.name, compression.level
    found = [Filter(_SHUFFLE, (itemsize,))] if compression.shuffle else []
    if name in _SIMPLE:
        found.append(Filter(_SIMPLE[name], () if level is None else (level % (1 << 32),)))
    elif name.startswith("blosc-") and name != "blosc-snappy":
        code = _BLOSC_CODES.index(name.removeprefix("blosc-"))
        found = [Filter(_BLOSC, (0, 0, itemsize, 0, level or 0, compression.shuffle, code))]
    elif name in _BITSHUFFLE_CODES.values():
        code = next(code for code, known in _BITSHUFFLE_CODES.items() if known == name)
        found = [Filter(_BITSHUFFLE, (0, code, *([level] if level else [])))]
    elif name != "none":
        return None
    return found + [Filter(_FLETCHER, ())] * compression.checksum


def declare(creation: Any, filters: list[Filter]) -> None:
    """Put a pipeline on a creation property list."""
    for each in filters:
        if each.id == _SHUFFLE:
            creation.set_shuffle()
        elif each.id == _FLETCHER:
            creation.set_fletcher32()
        else:
            creation.set_filter(each.id, h5z.FLAG_OPTIONAL, each.values)


def steps(filters: list[Filter], itemsize: int) -> list[Step] | None:
    """Our own codecs for a pipeline, or None if only the library can run it."""
    found: list[Step] = []
    for each in filters:
        if each.id == _GZIP:
            found.append(codecs.Deflate(each.value(0, 4), "zlib"))
        elif each.id == _SHUFFLE:
            found.append(codecs.Shuffle(max(1, each.value(0, itemsize))))
        elif each.id == _FLETCHER:
            found.append(codecs.Checksum("fletcher32"))
        elif each.id == _ZSTD:
            found.append(codecs.Zstd(each.value(0, 3)))
        elif each.id == _LZF and lzf.is_exported():
            found.append(lzf.Lzf())
        elif each.id == _LZ4:
            found.append(codecs.BlockedLz4())
        elif each.id == _BLOSC and each.value(6, 0) in (0, 1, 2, 4, 5):  # numcodecs lacks snappy
            compressor = _BLOSC_CODES[each.value(6, 0)]
            found.append(codecs.Blosc(compressor, each.value(4, 5), each.value(5, 1), itemsize))
        else:
            return None
    return found if codecs.usable(found) else None


def steps_for(compression: Compression | None, itemsize: int) -> list[Step] | None:
    """Our own codecs for writing a `Compression`, or None if only the library can write it."""
    return steps(filters_for(compression, itemsize) or [], itemsize)
