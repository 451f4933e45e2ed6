"""The *movers*: vector code that permutes a strip of a tile, generated as LLVM IR.

Loops over single items do not vectorise into a transpose, so the shuffles are spelled out, once,
for any item size and microtile. LLVM lowers them to SSE, AVX or NEON alike. A mover takes
milliseconds to compile and needs no numba; the driver calls it through a pointer.

A mover touches no byte outside its microtiles. Between them it prefetches the next tile, so that
the memory is busy while it shuffles.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from tpose.kernels.cpu import fields as f
from tpose.kernels.cpu.emit import BYTES, I8, I32, I64, at, call, load, loop, prefetch, store, word
from tpose.kernels.cpu.microtiles import FEW, LANE, VECTOR, Microtile, padded, pieces
from tpose.kernels.cpu.shuffles import gather, pick, shuffle

# The strip's record, source and target; the next tile's source and lines; lines to a step.
MOVER_TYPE = ir.FunctionType(ir.VoidType(), [BYTES] * 5 + [I64])

# Row offsets that stay in registers. More are looked up again, which is as fast as a spill.
_REGISTERS = 8


def assembly(microtile: Microtile) -> str:
    """A module that exports the mover as `move`."""
    mover = _Mover(microtile)
    mover.walk()
    return str(mover.b.module)


class _Mover:
    # The current microtile: its entries in the two lists, and the addresses they add to.
    band: Any
    entry: Any
    source: Any
    target: Any
    row_offsets: list[Any]  # the rows' offsets, where they stay in registers

    def __init__(self, microtile: Microtile) -> None:
        function = ir.Function(ir.Module(), MOVER_TYPE, "move")
        function.attributes.add("nounwind")
        self.b = ir.IRBuilder(function.append_basic_block())
        self.microtile, self.size = microtile, microtile.size
        self.next_source, self.lines, self.rate = function.args[3:]
        self.fetched = self.b.alloca(I64)
        self.b.store(I64(0), self.fetched)
        self.buffer = self.b.alloca(I8, microtile.rows * f.LINE)
        self.buffer.align = f.LINE

    def walk(self) -> None:
        """Emit the loops over every microtile of every band."""
        b, microtile = self.b, self.microtile
        record, source, target = b.function.args[:3]
        item_bytes = word(b, record, f.SIZE)
        bands, across = self._list(record, f.ROWS), self._list(record, f.COLUMNS)
        with self._entries(*bands, 1 + microtile.listed_rows) as self.band:
            self.target = at(b, target, word(b, self.band, 0))
            few = microtile.listed_rows if microtile.listed_rows <= _REGISTERS else 0
            self.row_offsets = [word(b, self.band, 1 + row) for row in range(few)]
            with self._entries(*across, 1 + microtile.listed_columns) as self.entry:
                self.source = at(b, source, word(b, self.entry, 0))
                if microtile.size:
                    self._prefetch()
                    getattr(self, f"_{microtile.kind}")()
                else:
                    self._long_item(item_bytes)
        b.ret_void()

    def _list(self, record: Any, field: int) -> tuple[Any, Any]:
        return self.b.inttoptr(word(self.b, record, field), BYTES), word(self.b, record, field + 1)

    @contextmanager
    def _entries(self, first: Any, count: Any, words: int) -> Iterator[Any]:
        with loop(self.b, count) as index:
            yield at(self.b, first, self.b.mul(index, I64(8 * words)))

    def _row(self, row: int) -> Any:
        offset = self.row_offsets[row] if self.row_offsets else word(self.b, self.band, 1 + row)
        return at(self.b, self.source, offset)

    def _column(self, column: int) -> Any:
        return at(self.b, self.target, word(self.b, self.entry, 1 + column))

    def _prefetch(self) -> None:
        b = self.b
        fetched = b.load(self.fetched)
        b.store(b.add(fetched, self.rate), self.fetched)
        entries = at(b, self.lines, b.mul(b.lshr(fetched, I64(f.FRACTION)), I64(8)))
        for line in range(self.microtile.fetches):
            prefetch(b, at(b, self.next_source, word(b, entries, line)))

    def _long_item(self, size: Any) -> None:
        """Copy one long item in a loop of vectors, of which the last overlaps the one before."""
        b, source, target = self.b, self._row(0), self._column(0)
        last = b.sub(size, I64(VECTOR))
        with loop(b, last, VECTOR) as byte:
            self._prefetch()
            self._copy(at(b, target, byte), at(b, source, byte), VECTOR)
        self._prefetch()
        self._copy(at(b, target, last), at(b, source, last), VECTOR)

    def _square(self) -> None:
        microtile = self.microtile
        for column, wide in pieces(microtile.columns, microtile.side):
            for row, tall in pieces(microtile.rows, 2 * microtile.side):
                parts = [self._part(self._row(row + k), column, wide) for k in range(tall)]
                for k, value in enumerate(self._transpose(parts, wide)):
                    store(self.b, at(self.b, self._column(column + k), row * self.size), value)

    def _items(self) -> None:
        """One item at a time.

        A short item of an odd size is moved as the next power of two wherever the spare bytes are
        read from the next column and overwritten by the next row.
        """
        b, (size, rows, columns, _, step, _) = self.b, self.microtile
        sources = [self._row(row) for row in range(rows)]
        roomy = padded(size) if size <= VECTOR else size
        for column in range(columns):
            target = self._column(column)
            for row, source in enumerate(sources):
                width = roomy if row < rows - 1 and column < columns - 1 else size
                self._copy(at(b, target, row * size), at(b, source, column * (step or size)), width)

    def _crowded(self) -> None:
        """Each source line is read once, into a buffer, before the next row can evict it."""
        b = self.b
        for row in range(self.microtile.rows):
            line = load(b, self._row(row), ir.VectorType(I8, f.LINE))
            store(b, at(b, self.buffer, row * f.LINE), line)
        # The optimiser would read the source again in place of the buffer, were it not hidden.
        kind = ir.FunctionType(self.buffer.type, [self.buffer.type])
        self.source = b.asm(kind, "", "=r,0,~{memory}", [self.buffer], side_effect=True)
        self.row_offsets = [row * f.LINE for row in range(self.microtile.rows)]
        self._square()

    def _interleave(self) -> None:
        b, (size, channels, pixels, _, step, _) = self.b, self.microtile
        sources, target = [self._row(row) for row in range(channels)], self._column(0)
        if channels <= FEW:
            width = min(pixels, VECTOR // size)
            vector = ir.VectorType(ir.IntType(8 * size), width)
            order = [(k % channels) * width + k // channels for k in range(channels * width)]
            for first in range(0, pixels * size, width * size):
                if step:
                    offsets = self._bytes(range(0, pixels * step, step))
                    wanted = slice(first, first + width * size)
                    planes = [b.bitcast(gather(b, row, offsets, wanted), vector) for row in sources]
                else:
                    planes = [load(b, at(b, source, first), vector) for source in sources]
                store(b, at(b, target, first * channels), pick(b, planes, order))
            return
        # Channels are padded to a power of two, and each pixel overwrites the last one's padding.
        for first, wide in pieces(pixels, self.microtile.side):
            parts = [self._part(source, first, wide) for source in sources]
            parts += [ir.Constant(parts[0].type, ir.Undefined)] * (padded(channels) - channels)
            for pixel, value in enumerate(self._transpose(parts, wide), first):
                if pixel == pixels - 1:
                    value = shuffle(self.b, value, value, range(channels * size))
                store(b, at(b, target, pixel * channels * size), value)

    def _split(self) -> None:
        b, (size, pixels, channels, _, step, pitch) = self.b, self.microtile
        source, targets = self._row(0), [self._column(column) for column in range(channels)]
        if pitch:
            planes = [
                (c * (step or size), p * pitch) for c in range(channels) for p in range(pixels)
            ]
            offsets = self._bytes(map(sum, planes))
            for channel, target in enumerate(targets):
                self._store_gathered(
                    target, source, offsets, channel * pixels * size, pixels * size
                )
            return
        if channels <= FEW:
            width = min(pixels, VECTOR // size)
            vector = ir.VectorType(ir.IntType(8 * size), width * channels)
            for first in range(0, pixels * size, width * size):
                values = load(b, at(b, source, first * channels), vector)
                for channel, target in enumerate(targets):
                    plane = shuffle(self.b, values, values, range(channel, vector.count, channels))
                    store(b, at(b, target, first), plane)
            return
        # Each pixel but the last is read with the start of the next, as a power of two.
        parts = [
            self._part(
                source, pixel * channels, padded(channels) if pixel < pixels - 1 else channels
            )
            for pixel in range(pixels)
        ]
        for target, value in zip(targets, self._transpose(parts, channels), strict=True):
            store(b, target, value)

    def _pick(self) -> None:
        _, channels, pixels, _, step, pitch = self.microtile
        offsets = self._bytes(p * step + c * pitch for p in range(pixels) for c in range(channels))
        self._store_gathered(self._column(0), self._row(0), offsets, 0, len(offsets))

    def _bytes(self, items: Iterable[int]) -> list[int]:
        """The offset of each byte of the items at these offsets."""
        return [item + byte for item in items for byte in range(self.size)]

    def _store_gathered(
        self, target: Any, source: Any, offsets: Sequence[int], first: int, count: int
    ) -> None:
        for start, width in pieces(count, LANE):
            wanted = slice(first + start, first + start + width)
            store(self.b, at(self.b, target, start), gather(self.b, source, offsets, wanted))

    def _part(self, row: Any, first: int, count: int) -> Any:
        """Items of a source row, as a lane of padded items."""
        b, size, wide = self.b, self.size, padded(self.size)
        if step := self.microtile.step:
            in_row = self._bytes(range(0, self.microtile.columns * step, step))
            lane = [
                (first + min(k // wide, count - 1)) * step + min(k % wide, size - 1)
                for k in range(LANE)
            ]
            return gather(b, row, lane + in_row, slice(LANE))
        start, nbytes = first * size, count * size
        if wide != size and self.microtile.columns * size >= LANE:  # a whole lane is one load
            start, nbytes = min(start, self.microtile.columns * size - LANE), LANE
        if nbytes in (1, 2, 4, 8):  # as one integer, which the code generator does not take apart
            value = load(b, at(b, row, start), ir.IntType(8 * nbytes))
            zeros = ir.Constant(ir.VectorType(value.type, LANE // nbytes), None)
            value = b.bitcast(b.insert_element(zeros, value, I32(0)), ir.VectorType(I8, LANE))
        else:
            value = load(b, at(b, row, start), ir.VectorType(I8, nbytes))
        skip = first * size - start
        mask = [skip + k // wide * size + min(k % wide, size - 1) for k in range(LANE)]
        return shuffle(self.b, value, value, [min(k, value.type.count - 1) for k in mask])

    def _transpose(self, parts: Sequence[Any], columns: int) -> list[Any]:
        """The bytes of the first columns of a power of two of rows.

        Twice a lane's rows are joined in pairs while loading, which is free, so that each store
        is a full vector.
        """
        b, size, wide, side = self.b, self.size, padded(self.size), self.microtile.side
        lanes, tall = (2, side) if len(parts) > side else (1, len(parts))
        values = [
            shuffle(self.b, parts[k], parts[k - tall], range(lanes * LANE)) for k in range(tall)
        ]
        as_items = ir.VectorType(ir.IntType(8 * wide), lanes * side)
        values = self._zip(
            [b.bitcast(self._fenced(value), as_items) for value in values], side, lanes
        )
        values = [self._fenced(value) for value in values]
        found = []
        for column in range(columns):
            vector, first = divmod(column * tall, side)
            value = b.bitcast(values[vector], ir.VectorType(I8, lanes * LANE))
            items = range(first, first + len(parts))
            mask = [item * wide + byte for item in items for byte in range(size)]
            found.append(shuffle(self.b, value, value, mask))
        return found

    def _fenced(self, value: Any) -> Any:
        """Stop LLVM from merging the shuffles that pad and transpose, which compiles far worse."""
        if padded(self.size) == self.size:
            return value
        b = self.b
        count = value.type.count * value.type.element.width // 32
        floats = ir.VectorType(ir.FloatType(), count)  # the fence takes no other type
        return b.bitcast(
            call(b, f"llvm.arithmetic.fence.v{count}f32", floats, b.bitcast(value, floats)),
            value.type,
        )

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
            values = [shuffle(self.b, x, y, mask) for x, y in pairs for mask in masks]
        return values

    def _copy(self, target: Any, source: Any, width: int) -> None:
        """Copy `width` bytes in powers of two, of which the last may overlap the one before."""
        b = self.b
        for offset, part in pieces(width, VECTOR):
            kind = ir.IntType(8 * part) if part <= 8 else ir.VectorType(I8, part)
            store(b, at(b, target, offset), load(b, at(b, source, offset), kind))
