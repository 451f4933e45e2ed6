"""Short names for the LLVM instructions that the driver and the movers are built from."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
BYTES, VOID = I8.as_pointer(), ir.VoidType()


def at(builder: Any, address: Any, offset: Any) -> Any:
    """An address plus bytes."""
    return builder.gep(address, [I64(offset) if isinstance(offset, int) else offset])


def load(builder: Any, address: Any, kind: Any) -> Any:
    """Load a value from an address of any alignment."""
    return builder.load(builder.bitcast(address, kind.as_pointer()), align=1)


def store(builder: Any, address: Any, value: Any) -> Any:
    """Store a value at an address of any alignment."""
    return builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=1)


def word(builder: Any, table: Any, index: int) -> Any:
    """An entry of a table."""
    return load(builder, at(builder, table, 8 * index), I64)


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Call one of LLVM's own functions."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    function = builder.module.globals.get(name) or ir.Function(builder.module, kind, name)
    return builder.call(function, arguments)


def prefetch(builder: Any, address: Any) -> None:
    """Prefetch a cache line. An address that is not mapped does no harm."""
    # The three constants say: for reading, into the level 2 cache, as data.
    call(builder, "llvm.prefetch.p0", VOID, address, I32(0), I32(2), I32(1))


@contextmanager
def loop(builder: Any, stop: Any, step: int = 1) -> Iterator[Any]:
    """Repeat the body for each index from 0 to `stop`, which is positive."""
    before = builder.block
    body, after = builder.append_basic_block(), builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    index = builder.phi(I64)
    index.add_incoming(I64(0), before)
    yield index
    following = builder.add(index, I64(step))
    index.add_incoming(following, builder.block)
    builder.cbranch(builder.icmp_signed("<", following, stop), body, after)
    builder.position_at_end(after)
