"""What the driver needs of the processor and numba does not offer. Addresses are integers."""

from __future__ import annotations

from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types

from tpose.kernels.cpu import emit
from tpose.kernels.cpu.emit import BYTES, I32, I64
from tpose.kernels.cpu.fields import LINE
from tpose.kernels.cpu.movers import MOVER_TYPE
from tpose.kernels.intrinsic import intrinsic

_X86 = llvm.get_process_triple().startswith("x86_64")


def _copier(width: int, *, stream: bool = False) -> Any:
    @intrinsic(types.void)
    def copy(builder: Any, target: Any, source: Any) -> None:
        kind = ir.VectorType(I64, width // 8) if width > 8 else ir.IntType(8 * width)
        value = emit.load(builder, builder.inttoptr(source, BYTES), kind)
        written = emit.store(builder, builder.inttoptr(target, BYTES), value)
        if stream:
            written.align = width
            written.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))

    return copy


copy1, copy4, copy16, copy_line = (_copier(width) for width in (1, 4, 16, LINE))
stream_line = _copier(LINE, stream=True)


@intrinsic(types.CPointer(types.int64))
def words(builder: Any, address: Any) -> Any:
    """The table at an address."""
    return builder.inttoptr(address, I64.as_pointer())


@intrinsic(types.void)
def prefetch(builder: Any, address: Any) -> None:
    """Prefetch a cache line."""
    emit.prefetch(builder, builder.inttoptr(address, BYTES))


@intrinsic(types.void)
def prefetch_to_write(builder: Any, address: Any) -> None:
    """Prefetch a cache line that an ordinary store is about to change."""
    # The three constants say: for writing, into the level 1 cache, as data.
    line = builder.inttoptr(address, BYTES)
    emit.call(builder, "llvm.prefetch.p0", emit.VOID, line, I32(1), I32(3), I32(1))


def _fence(builder: Any) -> None:
    if _X86:  # elsewhere, non-temporal stores are ordered like any others
        emit.call(builder, "llvm.x86.sse.sfence", emit.VOID)


fence = intrinsic(types.void)(_fence)
"""Make the non-temporal stores so far visible to other threads."""


@intrinsic(types.int64)
def transfer(builder: Any, function: Any, descriptor: Any, *arguments: Any) -> Any:
    """Call `pread` or `pwrite` by its address."""
    kind = ir.FunctionType(I64, [I32, I64, I64, I64]).as_pointer()
    return builder.call(
        builder.inttoptr(function, kind), [builder.trunc(descriptor, I32), *arguments]
    )


@intrinsic(types.int64)
def cast(builder: Any, function: Any, *arguments: Any) -> Any:
    """Call a loop of `casts.py` by its address."""
    kind = ir.FunctionType(I64, [I64] * 3).as_pointer()
    return builder.call(builder.inttoptr(function, kind), arguments)


@intrinsic(types.void)
def pause(builder: Any) -> None:
    """Tell the processor that this thread only waits."""
    if _X86:
        emit.call(builder, "llvm.x86.sse2.pause", emit.VOID)


@intrinsic(types.void)
def call(builder: Any, function: Any) -> None:
    """Call a function without arguments by its address, and ignore its `int`."""
    builder.call(builder.inttoptr(function, ir.FunctionType(I32, []).as_pointer()), [])


@intrinsic(types.int64)
def add_atomically(builder: Any, address: Any, amount: Any) -> Any:
    """Add to a word that threads share, and return what it held. Earlier stores land first."""
    _fence(builder)  # a locked add need not order non-temporal stores
    return builder.atomic_rmw("add", builder.inttoptr(address, I64.as_pointer()), amount, "seq_cst")


@intrinsic(types.int64)
def read_atomically(builder: Any, address: Any) -> Any:
    """A word that threads share."""
    return builder.load_atomic(builder.inttoptr(address, I64.as_pointer()), "seq_cst", 8)


@intrinsic(types.void)
def move(builder: Any, mover: Any, *arguments: Any) -> None:
    """Call the mover at an address."""
    values = [
        value if kind == I64 else builder.inttoptr(value, kind)
        for value, kind in zip(arguments, MOVER_TYPE.args, strict=True)
    ]
    builder.call(builder.inttoptr(mover, MOVER_TYPE.as_pointer()), values)
