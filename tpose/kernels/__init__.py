"""The seam between the engine and the kernels: a back end owns block buffers and permutes them."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple, Protocol

from tpose.core.access import Copy, Relay, allocate
from tpose.core.box import Array
from tpose.core.errors import UsageError, brief
from tpose.core.frozen import frozen
from tpose.core.options import DEVICE
from tpose.core.sizes import KIB, MIB
from tpose.kernels import cpu, reference

SMALL_JOB = 8 * MIB
"""NumPy finishes a job below this size before the compiled kernel has loaded."""

COMPILER_MEMORY = 184 * MIB
"""The resident memory of the child process that compiles the kernels, where a wheel has not."""

_SMALL_COPY = 8 * KIB  # below this, calling the kernel takes longer than NumPy's whole copy
_UNCACHED = 8 * MIB  # a smaller piece is still in the cache when its writer or codec reads it


class Lane(Protocol):
    """The buffer of one block in flight. Any thread may use a lane, but only one at a time."""

    @property
    def buffer(self) -> Array:
        """The bytes that readers fill."""

    def permute(self, view: Array) -> Array:
        """The values of `view`, a transposed view of the start of `buffer`.

        They stay valid until the buffer is filled again. A back end may move them into C order
        now, or return `view` and leave the moving to `Backend.copy`.
        """

    def close(self) -> None:
        """Release the memory."""


class Backend(Protocol):
    """A device that blocks are permuted on."""

    @property
    def copy(self) -> Copy:
        """The kernel for copies within the host's memory."""

    @property
    def buffers(self) -> int:
        """How many times a block's size one lane takes of the host's memory."""

    @property
    def lanes(self) -> int:
        """How many blocks should be in flight to keep the device busy."""

    @property
    def largest_block(self) -> int | None:
        """The most bytes in a block, where the device sets a limit."""

    @property
    def reserve(self) -> int:
        """Host memory that loading the kernels will still take."""

    def prepare(self, nbytes: int) -> None:
        """Load the kernels, and check that there is room for blocks of `nbytes` in all."""

    def lane(self, nbytes: int) -> Lane:
        """Allocate room for a block."""


class Needs(NamedTuple):
    """What a back end on another machine asks of a plan."""

    buffers: int
    lanes: int
    largest_block: int | None
    reserve: int


def host_copy(target: Array, source: Array) -> None:
    """The fastest copy on one thread."""
    together = target.flags.c_contiguous and source.flags.c_contiguous
    if together or target.nbytes < _SMALL_COPY or source.dtype.hasobject:
        reference.copy(target, source)
    else:
        cpu.copy(target, source, stream=target.nbytes >= _UNCACHED)


class _HostLane:
    def __init__(self, buffer: Array) -> None:
        self.buffer = buffer

    def permute(self, view: Array) -> Array:
        return view  # moved piece by piece, on every thread, just before each piece is written

    def close(self) -> None:
        del self.buffer


@frozen
class Host:
    """The CPU back end. Without `compiled`, as for a small job, it copies with NumPy."""

    compiled: bool
    buffers: int = 1
    lanes: int = 1
    largest_block: int | None = None

    @property
    def copy(self) -> Copy:
        """See `Backend`."""
        return host_copy if self.compiled else reference.copy

    def relay(self, limit: int) -> Relay | None:
        """The compiled copy from and to files, with buffers of at most `limit` bytes."""
        if not self.compiled:
            return None
        from tpose.kernels.cpu.relay import relay

        return functools.partial(relay, limit=limit)

    @property
    def reserve(self) -> int:
        """See `Backend`."""
        return cpu.memory_to_come() if self.compiled else 0

    def prepare(self, nbytes: int) -> None:
        """See `Backend`. A first run compiles here, before any block takes memory."""
        if self.compiled:
            cpu.load()

    def lane(self, nbytes: int) -> Lane:
        """See `Backend`."""
        return _HostLane(allocate(nbytes))


def needs_compiler(*, batches: bool) -> bool:
    """Whether the driver, or with `batches` the program for chunks, has yet to be compiled."""
    from tpose.kernels.cpu import native
    from tpose.kernels.programs import BATCH, DRIVER

    return not all(map(native.is_compiled, (DRIVER, BATCH) if batches else (DRIVER,)))


def parse_device(device: object) -> int | None:
    """The number of the GPU that `--device` names, or None for the CPU."""
    match = re.fullmatch(r"cpu|(?:gpu|cuda)(?::([0-9]{1,4}))?", str(device).strip().lower())
    if not match:
        raise UsageError(f"{DEVICE(brief(device))} is not a device.", "Use cpu, gpu or gpu:N.")
    return None if match[0] == "cpu" else int(match[1] or 0)


def device_name(gpu: int | None) -> str:
    """A parsed `--device`, as the plan shows it."""
    return "cpu" if gpu is None else f"gpu:{gpu}"


def backend(gpu: int | None, *, compiled: bool) -> Backend:
    """The back end for a parsed `--device`."""
    if gpu is None:
        return Host(compiled)
    from tpose.kernels.gpu.device import open_gpu
    from tpose.kernels.gpu.streaming import GpuBackend

    return GpuBackend(open_gpu(gpu), Host(compiled))
