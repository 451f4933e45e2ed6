"""The GPU as the engine's back end, for jobs on files.

Each lane (one block in flight) has a pinned buffer on the host, two allocations on the device, and
a stream. A block is read into the buffer, uploaded, permuted, and downloaded into the same buffer.
"""

from __future__ import annotations

import contextlib
from typing import Protocol

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tpose.core.access import Copy
from tpose.core.box import Array
from tpose.core.collapse import dense_strides
from tpose.core.errors import TposeError
from tpose.core.options import DEVICE, MEMORY, THREADS
from tpose.core.sizes import MIB, format_size
from tpose.kernels.gpu.device import Gpu
from tpose.kernels.gpu.variants import VARIANTS

_COMPILER_BYTES = 128 * MIB  # NVRTC 12.9 was measured at 80 MiB, over every variant
_SPARE = 64 * MIB  # of device memory, for kernels, tables and the rounding of allocations
_LEAST = 64 * MIB  # of device memory for blocks; with less, few files' chunks would fit


class Shuttle:
    """Takes blocks of up to `nbytes` to the device, permutes them there, and brings them back."""

    def __init__(self, gpu: Gpu, nbytes: int) -> None:
        self._gpu = gpu
        with gpu.current():
            self._source, self._target = gpu.allocate(nbytes), gpu.allocate(nbytes)
            self._stream = gpu.stream()
            # A thread that waits on this sleeps, and leaves its core to readers and writers.
            self._done = gpu.cupy.cuda.Event(block=True, disable_timing=True)

    def move(self, result: Array, view: Array) -> None:
        """Fill the C-ordered `result` from `view`. The two may share memory.

        `view` may have any strides. All the bytes that it spans are uploaded, gaps included.
        """
        gpu, shape, size = self._gpu, view.shape, view.itemsize
        # These names keep the memory alive even if an interrupted job closes the lane meanwhile.
        uploaded, permuted, stream, done = self._source, self._target, self._stream, self._done
        low, high = byte_bounds(view)
        source = uploaded.ptr + view.ctypes.data - low, view.strides
        target = permuted.ptr, dense_strides(shape, range(view.ndim), size)
        with gpu.current():
            try:
                gpu.upload(uploaded.ptr, low, high - low, stream)
                gpu.copy(target, source, shape, size, stream)
                gpu.download(result.ctypes.data, permuted.ptr, view.nbytes, stream)
                done.record(stream)
                done.synchronize()
            except BaseException:
                with contextlib.suppress(RuntimeError):  # the first failure is the one to report
                    stream.synchronize()  # the memory is about to be freed
                raise

    def close(self) -> None:
        """Free the memory, on its own device: elsewhere, `cudaFree` would open a context."""
        with self._gpu.current():
            del self._source, self._target, self._stream, self._done


class GpuLane:
    """See `Lane`. The result comes back into the buffer that the block left from."""

    def __init__(self, gpu: Gpu, nbytes: int) -> None:
        self._gpu, self._shuttle = gpu, Shuttle(gpu, nbytes)
        cuda = gpu.cupy.cuda
        with gpu.current():
            try:
                # Not from CuPy's pool, which rounds up to a power of two and would break the cap.
                pinned = cuda.PinnedMemory(max(1, nbytes), cuda.runtime.hostAllocPortable)
            except cuda.runtime.CUDARuntimeError as error:
                raise TposeError(
                    f"cannot pin {format_size(nbytes)} of the host's memory for the GPU: {error}.",
                    f"Give a smaller {MEMORY}, or use {DEVICE('cpu')}.",
                ) from error
        self.buffer: Array = np.frombuffer(cuda.PinnedMemoryPointer(pinned, 0), np.uint8, nbytes)

    def permute(self, view: Array) -> Array:
        """See `Lane`. Only the calling thread waits, so other lanes read and write meanwhile."""
        if view.dtype.hasobject or view.flags.c_contiguous:
            return view
        result: Array = np.ndarray(view.shape, view.dtype, self.buffer)
        self._shuttle.move(result, view)
        return result

    def close(self) -> None:
        """See `Lane`. Memory that a thread still uses is freed when that thread is done."""
        self._shuttle.close()
        with self._gpu.current():
            del self.buffer


class _Host(Protocol):
    """The part of the CPU's `Backend` that the GPU's relies on."""

    @property
    def copy(self) -> Copy: ...

    @property
    def reserve(self) -> int: ...

    def prepare(self, nbytes: int) -> None: ...


class GpuBackend:
    """See `Backend`. `host` does the copies between blocks and chunks, which stay on the CPU."""

    buffers = 1
    lanes = 3  # one being read, one on the device, one being written

    def __init__(self, gpu: Gpu, host: _Host) -> None:
        self._gpu, self._host = gpu, host
        with gpu.current():
            gpu.require(_SPARE + _LEAST, f"Free some of it, or choose another {DEVICE}.")
            share = max(_LEAST, gpu.free_memory() - _SPARE) // (2 * self.lanes)
        # A power of two, so that the plan seldom depends on what else the device is doing.
        self.largest_block = 1 << share.bit_length() - 1

    @property
    def copy(self) -> Copy:
        """See `Backend`."""
        return self._host.copy

    @property
    def reserve(self) -> int:
        """See `Backend`. CuPy and its context are loaded already."""
        return _COMPILER_BYTES + self._host.reserve

    def prepare(self, nbytes: int) -> None:
        """See `Backend`. One kernel is compiled now, so that a broken compiler fails early."""
        with self._gpu.current():
            self._gpu.require(
                2 * nbytes + _SPARE, f"Free some of it, or give a smaller {MEMORY} or {THREADS}."
            )
            self._gpu.kernel(VARIANTS[0])
        self._host.prepare(nbytes)

    def lane(self, nbytes: int) -> GpuLane:
        """See `Backend`."""
        return GpuLane(self._gpu, nbytes)
