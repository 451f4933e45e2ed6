"""h5py's LZF filter, whose C functions can be called without h5py's lock."""

from __future__ import annotations

import ctypes

import numpy as np

from tpose.core.access import Workspace
from tpose.core.frozen import frozen
from tpose.core.stage import Stage
from tpose.kernels.batch import libraries
from tpose.storage.codecs import Data, Step

_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_uint, *[ctypes.c_void_p, ctypes.c_uint] * 2)
_LARGEST = (1 << 32) - 1


def is_exported() -> bool:
    """Whether this build of h5py lets others call its LZF."""
    return libraries.fields_for(["lzf"]) is not None


@frozen
class Lzf(Step):
    """Only for a machine on which `is_exported` holds."""

    cost = 1.5e-9

    @property
    def stage(self) -> Stage:
        return Stage("lzf")

    def encode(self, data: Data, work: Workspace) -> Data:
        return _call("lzf_compress", data, len(data) + len(data) // 16 + 64)  # it adds 4% at most

    def decode(self, data: Data, size: int, work: Workspace) -> Data:
        return _call("lzf_decompress", data, size)


def _call(name: str, data: Data, room: int) -> Data:
    function = _FUNCTION((libraries.fields_for(["lzf"]) or {})[name])
    source, target = np.frombuffer(data, np.uint8), np.empty(min(room, _LARGEST), np.uint8)
    made = source.size and function(
        source.ctypes.data, source.size, target.ctypes.data, target.size
    )
    if not made:
        raise ValueError("it is not LZF of the chunk's size")
    return target[:made].data
