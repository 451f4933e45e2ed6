"""The vector code that transposes one strip of a tile, generated as LLVM IR.

Loops over single items do not vectorise into a transpose, so the shuffles are spelled out, once,
for any item size and channel count. LLVM lowers them to SSE, AVX or NEON alike. A mover takes
milliseconds to compile and needs no numba; the driver calls it through a pointer.

Every mover does `target[a * pitch + b * size] = source[rows[b] + a * step]` for `a < columns`
and `b < count`, and touches no other byte. A ragged end is covered by a last vector that overlaps
the one before it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
BYTES = I8.as_pointer()
MOVER_TYPE = ir.FunctionType(ir.VoidType(), [BYTES, BYTES, I64, I64, I64, BYTES, I64, I64])

LANE = 16  # bytes that every vector unit shuffles in one cheap instruction


def load(builder: Any, address: Any, kind: Any) -> Any:
    """Load a value from an address of any alignment."""
    return builder.load(builder.bitcast(address, kind.as_pointer()), align=1)


def store(builder: Any, address: Any, value: Any) -> Any:
    """Store a value at an address of any alignment."""
    return builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=1)


def assembly(kind: str, size: int, channels: int) -> str:
    """A module that exports the mover as `move`. `tiling.Mover` explains the arguments."""
    mover = _Mover(size)
    if kind == "items":
        mover.items()
    elif kind == "runs":
        mover.runs()
    elif kind == "square":
        mover.square()
    elif kind == "interleave":
        mover.interleave(channels)
    else:
        mover.split(channels)
    mover.b.ret_void()
    return str(mover.b.module)


class _Mover:
    def __init__(self, size: int) -> None:
        function = ir.Function(ir.Module(), MOVER_TYPE, "move")
        function.attributes.add("nounwind")
        self.b = ir.IRBuilder(function.append_basic_block())
        self.source, self.rows, self.step, self.columns, self.count = function.args[:5]
        self.target, self.pitch, self.run = function.args[5:]
        self.size = size
        self.wide = 1 << (size - 1).bit_length()  # the next power of two

    def items(self) -> None:
        """One item at a time: any size up to a vector, any step."""
        b, size, wide = self.b, self.size, self.wide
        first = I64(0)
        if wide != size:
            # An odd size is moved as the next power of two wherever the spare bytes are read
            # from the next column and overwritten by the next row.
            adjacent = b.icmp_signed("==", self.step, I64(size))
            first = b.select(adjacent, b.sub(self.columns, I64(1)), first)
            last = b.sub(self.count, I64(1))
            with self._loop(first) as a:
                with self._loop(last) as row:
                    self._item(a, row, wide)
                self._item(a, last, size)
        with self._loop(self.columns, start=first) as a, self._loop(self.count) as row:
            self._item(a, row, size)

    def runs(self) -> None:
        """Items longer than `size`, whose length is known only at run time."""
        b, vector = self.b, ir.VectorType(I8, self.size)
        with self._loop(self.columns) as a, self._loop(self.count) as row:
            source = self._at(self._row(row), b.mul(a, self.step))
            target = self._at(self.target, b.mul(a, self.pitch), b.mul(row, self.run))
            with self._cover(self.run, self.size) as byte:
                store(b, self._at(target, byte), load(b, self._at(source, byte), vector))

    def square(self) -> None:
        """Square tiles in registers, two above each other where the strip has the rows."""
        side = LANE // self.wide
        for lanes in (2, 1):
            with self._if_at_least(side, lanes * side):
                self._squares(side, lanes)
        self.items()

    def _squares(self, side: int, lanes: int) -> None:
        """Lanes are joined while loading, which is free, so that each store is a full vector."""
        b, size, wide = self.b, self.size, self.wide
        items = range(lanes * side)
        as_items = ir.VectorType(ir.IntType(8 * wide), len(items))
        as_bytes = ir.VectorType(I8, len(items) * wide)
        pad = [item * size + min(byte, size - 1) for item in items for byte in range(wide)]
        unpad = [item * wide + byte for item in items for byte in range(size)]
        with self._cover(self.count, len(items)) as row:
            starts = [self._row(b.add(row, I64(k))) for k in items]
            target = self._at(self.target, b.mul(row, I64(size)))
            with self._cover(self.columns, side) as a:
                offset, part = b.mul(a, I64(size)), ir.VectorType(I8, side * size)
                parts = [load(b, self._at(start, offset), part) for start in starts]
                values = [
                    b.bitcast(self._shuffle(parts[k], parts[k - side], pad), as_items)
                    for k in range(side)
                ]
                into = self._at(target, b.mul(a, self.pitch))
                for value in self._zip(values, side, lanes):
                    padded = b.bitcast(value, as_bytes)
                    store(b, into, self._shuffle(padded, padded, unpad))
                    into = self._at(into, self.pitch)

    def _zip(self, values: list[Any], side: int, lanes: int) -> list[Any]:
        """Interleave a power of two of vectors within each lane, by repeated perfect shuffles."""
        masks = [
            [
                lane * side + half + item // 2 + (item % 2) * lanes * side
                for lane in range(lanes)
                for item in range(side)
            ]
            for half in (0, side // 2)
        ]
        middle = len(values) // 2
        for _ in range(len(values).bit_length() - 1):
            pairs = zip(values[:middle], values[middle:], strict=True)
            values = [self._shuffle(x, y, mask) for x, y in pairs for mask in masks]
        return values

    def interleave(self, channels: int) -> None:
        """A few long source rows to target rows that lie back to back."""
        b, size = self.b, self.size
        width = self._narrow_width(channels)
        vector = ir.VectorType(ir.IntType(8 * size), width)
        with self._if_at_least(width, channels):
            starts = [self._row(I64(channel)) for channel in range(channels)]
            with self._cover(self.columns, width) as a:
                offset = b.mul(a, I64(size))
                planes = [load(b, self._at(start, offset), vector) for start in starts]
                order = [(k % channels) * width + k // channels for k in range(channels * width)]
                pixels = self._pick(planes, order)
                store(b, self._at(self.target, b.mul(offset, I64(channels))), pixels)
        self.items()

    def split(self, channels: int) -> None:
        """Short source rows that lie back to back to a few long target rows."""
        b, size = self.b, self.size
        width = self._narrow_width(channels)
        vector = ir.VectorType(ir.IntType(8 * size), width * channels)
        with self._if_at_least(channels, width), self._cover(self.count, width) as row:
            offset = b.mul(row, I64(size))
            pixels = load(b, self._at(self.source, b.mul(offset, I64(channels))), vector)
            for channel in range(channels):
                plane = self._shuffle(pixels, pixels, range(channel, width * channels, channels))
                store(b, self._at(self.target, offset, b.mul(self.pitch, I64(channel))), plane)
        self.items()

    def _narrow_width(self, channels: int) -> int:
        # Past four channels, shuffles that cross lanes cost more than the wider vector saves.
        return (2 * LANE if channels <= 4 else LANE) // self.size

    def _pick(self, values: list[Any], order: Sequence[int]) -> Any:
        """Items of the concatenation of `values`, in `order`."""
        while len(values) > 2:
            values = values + [ir.Constant(values[0].type, ir.Undefined)] * (len(values) % 2)
            both = range(2 * values[0].type.count)
            values = [
                self._shuffle(x, y, both) for x, y in zip(values[::2], values[1::2], strict=True)
            ]
        return self._shuffle(values[0], values[1], order)

    def _shuffle(self, x: Any, y: Any, mask: Sequence[int]) -> Any:
        return self.b.shuffle_vector(x, y, ir.Constant(ir.VectorType(I32, len(mask)), list(mask)))

    def _item(self, a: Any, row: Any, width: int) -> None:
        b = self.b
        source = self._at(self._row(row), b.mul(a, self.step))
        target = self._at(self.target, b.mul(a, self.pitch), b.mul(row, I64(self.size)))
        part = 1 << (width.bit_length() - 1)
        kind = ir.IntType(8 * part) if part <= 8 else ir.VectorType(I8, part)
        for offset in sorted({0, width - part}):
            store(b, self._at(target, I64(offset)), load(b, self._at(source, I64(offset)), kind))

    def _row(self, row: Any) -> Any:
        entry = self._at(self.rows, self.b.mul(row, I64(8)))
        return self._at(self.source, load(self.b, entry, I64))

    def _at(self, address: Any, *offsets: Any) -> Any:
        for offset in offsets:
            address = self.b.gep(address, [offset])
        return address

    @contextmanager
    def _if_at_least(self, columns: int, rows: int) -> Iterator[None]:
        """Run the body and return if the strip is this large; else fall through."""
        b = self.b
        wide = b.icmp_signed(">=", self.columns, I64(columns))
        with b.if_then(b.and_(wide, b.icmp_signed(">=", self.count, I64(rows)))):
            yield
            b.ret_void()

    @contextmanager
    def _loop(self, stop: Any, step: int = 1, start: Any = None) -> Iterator[Any]:
        b = self.b
        before = b.block
        test, body, after = (b.append_basic_block() for _ in range(3))
        b.branch(test)
        b.position_at_end(test)
        index = b.phi(I64)
        index.add_incoming(I64(0) if start is None else start, before)
        b.cbranch(b.icmp_signed("<", index, stop), body, after)
        b.position_at_end(body)
        yield index
        index.add_incoming(b.add(index, I64(step)), b.block)
        b.branch(test)
        b.position_at_end(after)

    @contextmanager
    def _cover(self, length: Any, width: int) -> Iterator[Any]:
        """The starts of windows of `width` that cover `length`; the last one is moved back."""
        last = self.b.sub(length, I64(width))
        with self._loop(length, width) as index:
            yield self.b.select(self.b.icmp_signed("<", index, last), index, last)
