"""One GPU, through CuPy: opens it, compiles and launches the kernels, and explains its failures."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from tpose.core.box import Shape
from tpose.core.errors import TposeError, brief
from tpose.core.sizes import ceil_div, format_size
from tpose.kernels.gpu.geometry import alignment, launches
from tpose.kernels.gpu.variants import OPTIONS, Variant

_INSTALL = "pip install 'tpose[gpu]' (CUDA 12) or 'tpose[gpu-cuda13]'"
_OUT_OF_MEMORY, _NO_DEVICE = 2, 100  # CUDA's runtime and its driver use the same numbers
_TABLES = 64  # kept on the device; each is at most 84 KiB
_PAGE = 256  # kernels read whole words, so an allocation never ends inside one


class Strided(NamedTuple):
    """Where an array lies in the device's memory."""

    address: int
    strides: Shape


def import_cupy() -> Any:
    """CuPy, which takes a while to import, and is needed only here."""
    try:
        import cupy
    except ImportError as error:
        missing = isinstance(error, ModuleNotFoundError) and error.name == "cupy"
        why = "is not installed" if missing else f"failed to load: {_summary(error)}"
        raise TposeError(
            f"a GPU needs CuPy, which {why}.", f"Run {_INSTALL}, or use --device cpu."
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
                "Install or update it until nvidia-smi works, or use --device cpu.",
            ) from error
        count = 0
    if number >= count:
        found = {0: "none", 1: "only gpu:0"}.get(count, f"gpu:0 to gpu:{count - 1}")
        raise TposeError(
            f"there is no gpu:{number}: CUDA sees {found}.",
            "Check nvidia-smi and CUDA_VISIBLE_DEVICES, or choose another --device.",
        )
    return Gpu(cupy, number)


class Gpu:
    """Any thread may use it, inside `current`."""

    def __init__(self, cupy: Any, number: int) -> None:
        self.cupy, self.number = cupy, number
        self._device = cupy.cuda.Device(number)
        self._lock = threading.RLock()
        self._kernels: dict[Variant, Any] = {}
        self._tables: dict[bytes, Any] = {}
        with self.current():
            self._processors = self._device.attributes["MultiProcessorCount"]
            self._table_stream = self.stream()

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make this the thread's device, and turn CUDA's errors into ours."""
        cuda = self.cupy.cuda
        try:
            with self._device:
                yield
        except (
            cuda.memory.OutOfMemoryError,
            cuda.runtime.CUDARuntimeError,
            cuda.driver.CUDADriverError,
        ) as error:
            if isinstance(error, MemoryError) or error.status == _OUT_OF_MEMORY:
                raise TposeError(
                    f"gpu:{self.number} ran out of memory: {_summary(error)}.",
                    "Free some of it (nvidia-smi shows what holds it), or use --device cpu.",
                ) from error
            raise TposeError(
                f"gpu:{self.number} failed: {_summary(error)}.",
                "Check it with nvidia-smi and run again, or use --device cpu.",
            ) from error

    def free_memory(self) -> int:
        """Bytes that can still be allocated."""
        return int(self.cupy.cuda.runtime.memGetInfo()[0])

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
        """Queue a copy between two addresses."""
        runtime = self.cupy.cuda.runtime
        runtime.memcpyAsync(device, host, nbytes, runtime.memcpyHostToDevice, stream.ptr)

    def download(self, host: int, device: int, nbytes: int, stream: Any) -> None:
        """Queue a copy between two addresses."""
        runtime = self.cupy.cuda.runtime
        runtime.memcpyAsync(host, device, nbytes, runtime.memcpyDeviceToHost, stream.ptr)

    def copy(self, target: Strided, source: Strided, shape: Shape, itemsize: int) -> None:
        """Queue the kernels for a copy on the current stream. The two must not overlap."""
        aligned = alignment(source.address, target.address)
        for launch in launches(shape, source.strides, target.strides, itemsize, aligned):
            with self._lock:  # no table is dropped between its look-up and its launch
                addresses = (
                    source.address + launch.source,
                    target.address + launch.target,
                    self._table(launch.table) if launch.table else 0,
                )
                self.kernel(launch.variant)(
                    (launch.grid(self._processors),),
                    (launch.variant.threads,),
                    (*map(np.uint64, addresses), launch.nest),
                )

    def kernel(self, variant: Variant) -> Any:
        """Compiled when first needed. CuPy keeps the machine code on disk."""
        with self._lock:
            if variant not in self._kernels:
                kernel = self.cupy.RawKernel(variant.source, variant.name, OPTIONS)
                try:
                    kernel.compile()
                except Exception as error:  # a missing compiler, header or cache has no one type
                    raise TposeError(
                        f"CuPy cannot compile for gpu:{self.number}: {_summary(error)}.",
                        f"Run {_INSTALL}, whichever suits the driver, or use --device cpu.",
                    ) from error
                self._kernels[variant] = kernel
            return self._kernels[variant]

    def _table(self, data: bytes) -> int:
        if data not in self._tables:
            if len(self._tables) >= _TABLES:
                self._device.synchronize()  # kernels on any stream may still be reading them
                self._tables.clear()
            memory, stream = self.allocate(len(data)), self._table_stream
            self.upload(memory.ptr, np.frombuffer(data, np.uint8).ctypes.data, len(data), stream)
            stream.synchronize()  # so that every stream finds it there
            self._tables[data] = memory
        return int(self._tables[data].ptr)


def _summary(error: BaseException) -> str:
    """On one line. CuPy wraps a failed import in a page of advice, which is passed over."""
    return brief(" ".join(str(error.__cause__ or error).split()).rstrip("."))
