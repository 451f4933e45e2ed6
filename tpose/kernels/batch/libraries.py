"""Finds the C functions of the codecs inside the Python packages that contain them.

No package promises to export these functions. Where one is missing, arrays with that codec are
read and written one chunk at a time, through the package's Python interface.
"""

from __future__ import annotations

import ctypes
import errno
import functools
import importlib.util
import os
import sys
from collections.abc import Iterable
from importlib.machinery import PathFinder

from tpose.kernels.batch import fields as f

_HOMES = {
    "zlib": ("deflate._deflate", f.DEFLATE),
    "gzip": ("deflate._deflate", f.DEFLATE),
    "zstd": ("numcodecs.zstd", f.ZSTANDARD),
    "blosc": ("numcodecs.blosc", f.C_BLOSC),
    "lz4": ("numcodecs.lz4", f.LIBLZ4),
    "blocked-lz4": ("numcodecs.lz4", f.LIBLZ4),
    "lzf": ("h5py.h5z", f.LIBLZF),
    "quantized": ("astropy.io.fits.hdu.compressed._compression", f.CFITSIO),
    "crc32c": ("google_crc32c._crc32c", f.CASTAGNOLI),
}


def fields_for(stages: Iterable[str]) -> dict[str, int] | None:
    """The fields of a `Batch` that these stages need, or None if this machine lacks any."""
    if sys.byteorder != "little" or sys.maxsize < 1 << 32:
        return None
    found = [_system(), *(functions_in(*_HOMES[name]) for name in stages if name in _HOMES)]
    if None in found:
        return None
    return {name: value for each in found if each for name, value in each.items()}


@functools.cache
def functions_in(module: str, names: tuple[str, ...]) -> dict[str, int] | None:
    """The addresses of functions in an extension module, or in the libraries that it links."""
    try:
        return _addresses(ctypes.CDLL(_path_of(module)), names)
    except (ImportError, OSError, AttributeError):
        return None


def _path_of(module: str) -> str:
    """A module's file. Its package is not imported, which for numcodecs takes 80 ms."""
    package, *names = module.split(".")
    spec = importlib.util.find_spec(package)
    for name in names:
        spec = spec and PathFinder.find_spec(name, spec.submodule_search_locations or [])
    if not (spec and spec.origin):
        raise ImportError(module)
    return spec.origin


@functools.cache
def _system() -> dict[str, int] | None:
    locator = "__errno_location" if sys.platform == "linux" else "__error"
    try:
        found = _addresses(ctypes.CDLL(None), (*f.SYSTEM, locator))
    except AttributeError:
        return None
    found["errno_address"] = found.pop(locator)
    return found | {
        "read_flags": os.O_RDONLY | os.O_CLOEXEC,
        "write_flags": os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_CLOEXEC,
        "no_such_file": errno.ENOENT,
    }


def _addresses(library: ctypes.CDLL, names: Iterable[str]) -> dict[str, int]:
    return {name: ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0 for name in names}
