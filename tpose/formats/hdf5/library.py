"""Calls functions of HDF5 that h5py lacks, or offers only with a conversion of its own."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from h5py import h5p
from h5py._objects import phil

DEFAULT = 0  # H5P_DEFAULT
_GIVE_IDENTIFIERS = ("H5Ropen", "H5Rdereference", "H5Rget_region", "H5Aopen", "H5Aget_")
_TYPES = {"i": ctypes.c_int64, "p": ctypes.c_void_p}


@functools.cache
def _function(name: str) -> Callable[..., int]:
    # An extension module gives the symbols of the libraries that it links.
    function = getattr(ctypes.CDLL(h5p.__file__), name)
    function.restype = ctypes.c_int64 if name.startswith(_GIVE_IDENTIFIERS) else ctypes.c_int
    return function  # type: ignore[no-any-return]


def bound(name: str, arguments: str) -> Callable[..., int]:
    """A function that is called too often for `call`. Its caller holds `phil`, and checks it.

    `arguments` has an `i` for each identifier, as an integer, and a `p` for each pointer.
    """
    function = getattr(ctypes.PyDLL(h5p.__file__), name)
    function.restype = ctypes.c_int64 if name.startswith(_GIVE_IDENTIFIERS) else ctypes.c_int
    function.argtypes = [_TYPES[letter] for letter in arguments]
    return function  # type: ignore[no-any-return]


def _argument(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return ctypes.c_void_p(value.ctypes.data)
    return value if isinstance(value, bytes) else ctypes.c_int64(getattr(value, "id", value))


def call(name: str, *arguments: Any) -> int:
    """Call a function with h5py's low-level identifiers, integers, names and contiguous arrays."""
    with phil:  # HDF5 is not thread-safe, and this is the lock that h5py takes
        result = _function(name)(*map(_argument, arguments))
    if result < 0:
        raise OSError(f"{name} failed")
    return result
