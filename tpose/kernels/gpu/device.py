"""One GPU, through CuPy: opens it, compiles and launches the kernels, and explains its failures."""

from __future__ import annotations

import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from tpose.core import extras
from tpose.core.box import Array, Shape
from tpose.core.errors import TposeError, brief
from tpose.core.options import DEVICE
from tpose.core.sizes import ceil_div, format_size
from tpose.kernels.gpu.geometry import WIDEST, launches
from tpose.kernels.gpu.variants import OPTIONS, Variant

_OUT_OF_MEMORY, _NO_DEVICE = 2, 100  # CUDA's runtime and its driver use the same numbers
KEPT_TABLES = 64  # kept on the device; each is at most 84 KiB
_COPIES = 1024  # whose launches are kept ready
_PAGE = 256  # kernels read whole words, so an allocation must not end inside one

Strided = tuple[int, Shape]
"""The address of an array's first item in the device's memory, and its strides in bytes."""


class _Call(NamedTuple):
    """A `geometry.Launch` in the form that CuPy takes, lacking only the arrays' addresses."""

    kernel: Any
    grid: tuple[int]
    block: tuple[int]
    source_offset: int
    target_offset: int
    table: np.uint64
    nest: Array


def _installing() -> str:
    """The start of a remedy that names the extra for each version of CUDA."""
    return (
        f"Install tpose's gpu extra with: {extras.install_command('gpu')} "
        f"(for CUDA 12, gpu-cuda12: {extras.install_command('gpu-cuda12')})"
    )


def import_cupy() -> Any:
    """CuPy, which takes a while to import, and is needed only here."""
    try:
        import cupy
    except ImportError as error:
        missing = isinstance(error, ModuleNotFoundError) and error.name == "cupy"
        why = "is not installed" if missing else f"failed to load: {_summary(error)}"
        raise TposeError(
            f"a GPU needs CuPy, which {why}.", f"{_installing()}, or use {DEVICE('cpu')}."
        ) from error
    return cupy


@functools.cache
def open_gpu(number: int) -> Gpu:
    """The GPU with this number, once it is known to work."""
    cupy = import_cupy()
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        if getattr(error, "status", None) != _NO_DEVICE:
            raise TposeError(
                f"the NVIDIA driver is missing, or does not suit CuPy: {_summary(error)}.",
                f"Install or update it until nvidia-smi works, or use {DEVICE('cpu')}.",
            ) from error
        count = 0
    if number >= count:
        found = {0: "none", 1: "only gpu:0"}.get(count, f"gpu:0 to gpu:{count - 1}")
        raise TposeError(
            f"there is no gpu:{number}: CUDA sees {found}.",
            f"Check nvidia-smi and CUDA_VISIBLE_DEVICES, or choose another {DEVICE}.",
        )
    return Gpu(cupy, number)


class _Current:
    """The context manager behind `Gpu.current`.

    `with cupy.cuda.Device(1)` would not do. It leaves by `cudaSetDevice(0)`, which since CUDA 12
    opens a context on device 0: hundreds of MiB, on a GPU that may be another job's. So this
    switches the thread's context instead, and puts back exactly what was there, even nothing.
    """

    __slots__ = ("_gpu", "_previous")

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu

    def __enter__(self) -> None:
        gpu, self._previous = self._gpu, None
        try:
            if gpu.runtime.getDevice() != gpu.number:
                driver = gpu.cupy.cuda.driver
                self._previous = driver.ctxGetCurrent()
                driver.ctxSetCurrent(gpu.context)
        except gpu.errors as error:
            raise gpu.explain(error) from error

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._previous is not None:
            self._gpu.cupy.cuda.driver.ctxSetCurrent(self._previous)
        if error is not None and isinstance(error, self._gpu.errors):
            raise self._gpu.explain(error) from error


class Gpu:
    """One device. Any thread may use it; all methods but `copy` belong inside `current`."""

    def __init__(self, cupy: Any, number: int) -> None:
        self.cupy, self.runtime, self.number = cupy, cupy.cuda.runtime, number
        self.errors: tuple[type[Exception], ...] = (
            cupy.cuda.memory.OutOfMemoryError,
            self.runtime.CUDARuntimeError,
            cupy.cuda.driver.CUDADriverError,
        )
        self._lock = threading.RLock()
        self._kernels: dict[Variant, Any] = {}
        self._tables: dict[bytes, Any] = {}
        self._calls: dict[tuple[Any, ...], list[_Call]] = {}
        with self.current():
            self._processors = cupy.cuda.Device(number).attributes["MultiProcessorCount"]
            self._table_stream = self.stream()

    def current(self) -> _Current:
        """Within this, the thread works on this device, and CUDA's errors become ours."""
        return _Current(self)

    @functools.cached_property
    def context(self) -> int:
        """The handle of the device's primary context, which CuPy and PyTorch both use."""

        def open_context() -> int:
            device = self.cupy.cuda.Device(self.number).use()
            _ = device.compute_capability  # CuPy's first look-up calls cudaSetDevice too
            return int(self.cupy.cuda.driver.ctxGetCurrent())

        # On a thread of its own, since the runtime may remember a thread's last cudaSetDevice.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(open_context).result()

    def explain(self, error: BaseException) -> TposeError:
        """One of `errors`, with a cause and a remedy."""
        if isinstance(error, MemoryError) or getattr(error, "status", None) == _OUT_OF_MEMORY:
            return TposeError(
                f"gpu:{self.number} ran out of memory: {_summary(error)}.",
                f"Free some of it (nvidia-smi shows what holds it), or use {DEVICE('cpu')}.",
            )
        return TposeError(
            f"gpu:{self.number} failed: {_summary(error)}.",
            f"Check it with nvidia-smi and run again, or use {DEVICE('cpu')}.",
        )

    def free_memory(self) -> int:
        """Bytes that can still be allocated."""
        return int(self.runtime.memGetInfo()[0])

    def require(self, nbytes: int, remedy: str) -> None:
        """Refuse work that needs more memory than is free."""
        if nbytes > (free := self.free_memory()):
            raise TposeError(
                f"gpu:{self.number} has {format_size(free)} of memory free, "
                f"and this needs {format_size(nbytes)}.",
                remedy,
            )

    def allocate(self, nbytes: int) -> Any:
        """Plain device memory. It bypasses CuPy's allocator, which may be pooled or managed."""
        return self.cupy.cuda.Memory(ceil_div(max(1, nbytes), _PAGE) * _PAGE)

    def stream(self) -> Any:
        """A stream that waits for no other."""
        return self.cupy.cuda.Stream(non_blocking=True)

    def upload(self, device: int, host: int, nbytes: int, stream: Any) -> None:
        """Queue a copy from an address on the host to one on the device."""
        self.runtime.memcpyAsync(device, host, nbytes, self.runtime.memcpyHostToDevice, stream.ptr)

    def download(self, host: int, device: int, nbytes: int, stream: Any) -> None:
        """Queue a copy from an address on the device to one on the host."""
        self.runtime.memcpyAsync(host, device, nbytes, self.runtime.memcpyDeviceToHost, stream.ptr)

    def copy(
        self, target: Strided, source: Strided, shape: Shape, itemsize: int, stream: Any = None
    ) -> None:
        """Queue the kernels for a copy on `stream`, or else on CuPy's current stream.

        Strides may be negative or leave gaps. The two arrays must not overlap.
        """
        (to, target_strides), (start, source_strides) = target, source
        key = shape, source_strides, target_strides, itemsize, start % WIDEST, to % WIDEST
        # The lock keeps a table from being dropped between its look-up and its launch.
        with _Current(self), self._lock:
            calls = self._calls.get(key) or self._prepare(key)
            for kernel, grid, block, source_offset, target_offset, table, nest in calls:
                arguments = np.uint64(start + source_offset), np.uint64(to + target_offset)
                kernel(grid, block, (*arguments, table, nest), stream=stream)

    def _prepare(self, key: tuple[Any, ...]) -> list[_Call]:
        """Plan a copy that is met for the first time, compile its kernels and upload its tables."""
        if len(self._tables) >= KEPT_TABLES:
            self.runtime.deviceSynchronize()  # kernels on any stream may still be reading them
            self._calls.clear()
            self._tables.clear()
        if len(self._calls) >= _COPIES:
            self._calls.clear()
        calls = self._calls[key] = [
            _Call(
                self.kernel(launch.variant),
                (launch.grid(self._processors),),
                (launch.variant.threads,),
                launch.source,
                launch.target,
                np.uint64(self._table(launch.table) if launch.table else 0),
                # As bare bytes: CuPy has NumPy describe a record's fields anew at each launch.
                launch.nest.view(f"V{launch.nest.itemsize}"),
            )
            for launch in launches(*key)
        ]
        return calls

    def kernel(self, variant: Variant) -> Any:
        """The kernel, compiled when it is first needed. CuPy keeps the machine code on disk."""
        with self._lock:
            if variant not in self._kernels:
                kernel = self.cupy.RawKernel(variant.source, variant.name, OPTIONS)
                try:
                    kernel.compile()
                except Exception as error:  # a missing compiler, header or cache has no one type
                    raise TposeError(
                        f"CuPy cannot compile for gpu:{self.number}: {_summary(error)}.",
                        f"{_installing()}, whichever suits the driver, or use {DEVICE('cpu')}.",
                    ) from error
                self._kernels[variant] = kernel
            return self._kernels[variant]

    def _table(self, data: bytes) -> int:
        """The address of a table on the device. Launches with equal tables share one."""
        if data not in self._tables:
            memory, stream = self.allocate(len(data)), self._table_stream
            self.upload(memory.ptr, np.frombuffer(data, np.uint8).ctypes.data, len(data), stream)
            stream.synchronize()  # a kernel on any stream may use the table next
            self._tables[data] = memory
        return int(self._tables[data].ptr)


def _summary(error: BaseException) -> str:
    """An error on one line, without the page of advice that CuPy wraps a failed import in."""
    return brief(" ".join(str(error.__cause__ or error).split()).rstrip("."))
