"""The common codecs, as steps that handle one chunk and release the interpreter lock meanwhile.

Each step also describes itself as a `Stage`, for the compiled program that handles many chunks.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from tpose.core.access import Workspace
from tpose.core.frozen import frozen
from tpose.core.sizes import MIB
from tpose.core.stage import Stage
from tpose.storage.inflation import Data as Data
from tpose.storage.inflation import blosc_size, inflate, zstd_size

# For levels 1 to 22, log2 of the entries in zstd's chain table and hash table (its clevels.h).
_ZSTD_TABLES = (
    (13, 14), (15, 16), (16, 17), (18, 18), (18, 19), (18, 19), (19, 20), (19, 20),
    (20, 21), (21, 22), (21, 22), (22, 23), (22, 22), (22, 23), (23, 23), (22, 22),
    (23, 22), (23, 22), (24, 22), (25, 23), (26, 24), (27, 25),
)  # fmt: skip
_BLOSC_BLOCK = MIB  # the largest block that Blosc chooses by itself


def _zstd_context(level: int, size: int) -> int:
    """The memory of zstd's match tables while it compresses `size` bytes."""
    row = min(level, 22) - 1 if level > 0 else 2  # 0 stands for 3, and negative levels need less
    most = (size - 1).bit_length() + 1  # the tables shrink to fit a small input
    long_matches = 64 * MIB if level >= 22 and size > 64 * MIB else 0
    return sum(4 << min(most, bits) for bits in _ZSTD_TABLES[row]) + long_matches


class Step:
    """One stage of a pipeline. `decode` is told how many bytes must come out, if that is known."""

    adds: ClassVar[int | None] = None  # bytes that encoding adds; None for a compressor
    cost: ClassVar[float] = 0.3e-9  # seconds to decode a byte

    @property
    def stage(self) -> Stage:
        """The same step, for the compiled program."""
        raise NotImplementedError

    def memory(self, size: int, writing: bool) -> int:
        """The memory for a chunk of `size` bytes. A compressor copies its output to trim it."""
        return size if self.adds is not None else (1 + writing) * size + (2 << 20)

    def encode(self, data: Data, work: Workspace) -> Data:
        raise NotImplementedError

    def decode(self, data: Data, size: int, work: Workspace) -> Data:
        raise NotImplementedError


@frozen
class Deflate(Step):
    """Deflate through libdeflate. `framing` is "zlib" or "gzip"."""

    level: int
    framing: str
    cost = 2e-9

    @property
    def stage(self) -> Stage:
        return Stage(self.framing, self.level)

    def encode(self, data: Data, work: Workspace) -> Data:
        import deflate

        return getattr(deflate, f"{self.framing}_compress")(data, self.level)

    def decode(self, data: Data, size: int, work: Workspace) -> Data:
        import deflate

        if self.framing == "zlib":
            return deflate.zlib_decompress(data, size)
        # libdeflate stops after one member. A member ends with its own size, modulo 2**32.
        if bytes(data[-4:]) == struct.pack("<I", size % (1 << 32)):
            first = deflate.gzip_decompress(data, size)
            if len(first) == size:
                return first
        return inflate("gzip", {}, data, size)


@frozen
class Zstd(Step):
    level: int
    checksum: bool = False
    cost = 1e-9

    @property
    def stage(self) -> Stage:
        return Stage("zstd", self.level, option=self.checksum)

    def memory(self, size: int, writing: bool) -> int:
        return super().memory(size, writing) + _zstd_context(self.level, size) * writing

    def encode(self, data: Data, work: Workspace) -> Data:
        from numcodecs import zstd

        return zstd.compress(data, self.level, self.checksum)

    def decode(self, data: Data, size: int, work: Workspace) -> Data:
        from numcodecs import zstd

        # numcodecs checks that the buffer is filled only where the frames do not state a size.
        stated, exact = zstd_size(data)
        if exact and stated != size:
            raise ValueError(f"it holds {stated} bytes instead of {size}")
        return zstd.decompress(data, np.empty(size, np.uint8))


@frozen
class Blosc(Step):
    compressor: str = "lz4"
    level: int = 5
    shuffle: int = 1
    itemsize: int = 1
    cost = 0.6e-9

    @property
    def stage(self) -> Stage:
        return Stage("blosc", self.level, self.itemsize, self.shuffle, self.compressor)

    def memory(self, size: int, writing: bool) -> int:
        block, context = min(size, _BLOSC_BLOCK), 0
        if writing and self.compressor == "zstd":  # Blosc spreads its 9 levels over zstd's 22
            context = _zstd_context(22 if self.level >= 9 else 2 * self.level - 1, block)
        return super().memory(size, writing) + context + block

    def encode(self, data: Data, work: Workspace) -> Data:
        from numcodecs import blosc

        return blosc.compress(
            data, self.compressor.encode(), self.level, self.shuffle, typesize=self.itemsize
        )

    def decode(self, data: Data, size: int, work: Workspace) -> Data:
        from numcodecs import blosc

        if blosc_size(data) != size:
            raise ValueError("its Blosc header does not match its size")
        return blosc.decompress(data)


@frozen
class Lz4(Step):
    """LZ4 in numcodecs' framing: the decoded size, then one block."""

    cost = 0.5e-9

    @property
    def stage(self) -> Stage:
        return Stage("lz4")

    def encode(self, data: Data, work: Workspace) -> Data:
        from numcodecs import lz4

        return lz4.compress(data)

    def decode(self, data: Data, size: int, work: Workspace) -> Data:
        from numcodecs import lz4

        if struct.unpack_from("<I", data) != (size,):
            raise ValueError("its LZ4 header does not match its size")
        return lz4.decompress(data)


@frozen
class BlockedLz4(Lz4):
    """LZ4 in the HDF5 filter's framing: two sizes, then blocks, each raw unless it shrinks."""

    @property
    def stage(self) -> Stage:
        return Stage("blocked-lz4")

    def encode(self, data: Data, work: Workspace) -> Data:
        view, step = memoryview(data), min(len(data), 1 << 30)
        parts = [struct.pack(">QI", len(view), step)]
        for start in range(0, len(view), step):
            uncompressed = view[start : start + step]
            block = min(uncompressed, memoryview(super().encode(uncompressed, work))[4:], key=len)
            parts += [struct.pack(">I", len(block)), bytes(block)]
        return b"".join(parts)

    def decode(self, data: Data, size: int, work: Workspace) -> Data:
        total, step = struct.unpack_from(">QI", data)
        if total != size:
            raise ValueError("its LZ4 header does not match its size")
        parts, at = [], 12
        for start in range(0, size, step):
            wanted, (length,) = min(step, size - start), struct.unpack_from(">I", data, at)
            block, at = memoryview(data)[at + 4 : at + 4 + length], at + 4 + length
            framed = None if length == wanted else struct.pack("<I", wanted) + block
            parts.append(super().decode(framed, wanted, work) if framed else block)
        return b"".join(parts)


@frozen
class Checksum(Step):
    """A checksum of four bytes at the end. `name` is fletcher32 or crc32c, as in numcodecs."""

    name: str
    adds = 4

    @property
    def stage(self) -> Stage:
        return Stage(self.name)

    def _of(self, payload: Data) -> bytes:
        if self.name == "crc32c":  # every shard has one, and numcodecs takes long to import
            import google_crc32c

            return struct.pack("<I", google_crc32c.value(payload))
        from numcodecs import Fletcher32

        return bytes(Fletcher32().encode(payload)[-4:])

    def encode(self, data: Data, work: Workspace) -> Data:
        payload = np.frombuffer(data, np.uint8)
        return b"".join((payload.data, self._of(payload)))

    def decode(self, data: Data, size: int, work: Workspace) -> Data:
        if len(data) <= 4:
            raise ValueError("it is too short to hold a checksum")
        payload = np.frombuffer(data, np.uint8)[:-4]
        accepted = [right := self._of(payload)]
        if self.name == "fletcher32":
            # Before version 1.6.3, HDF5 swapped the two bytes in each half of the checksum.
            accepted.append(struct.pack("<2H", *struct.unpack(">2H", right)))
        if bytes(data[-4:]) not in accepted:
            raise ValueError(f"its {self.name} checksum does not match")
        return payload


@frozen
class Shuffle(Step):
    """Stores the first byte of every item, then every second byte, and so on: a transpose."""

    itemsize: int
    adds = 0

    @property
    def stage(self) -> Stage:
        return Stage("shuffle", width=self.itemsize)

    def encode(self, data: Data, work: Workspace) -> Data:
        return self._transposed(data, (-1, self.itemsize), work)

    def decode(self, data: Data, size: int, work: Workspace) -> Data:
        return self._transposed(data, (self.itemsize, -1), work)

    def _transposed(self, data: Data, shape: tuple[int, int], work: Workspace) -> Data:
        source = np.frombuffer(data, np.uint8)
        target = work.array("shuffle", source.shape, source.dtype)
        end = source.size - source.size % self.itemsize
        work.copy(target[:end].reshape(shape[::-1]), source[:end].reshape(shape).T)
        target[end:] = source[end:]
        return target


@frozen
class InBatches(Step):
    """A step that only the compiled program undoes. A format's library has the odd chunks."""

    described: Stage

    @property
    def stage(self) -> Stage:
        return self.described


def usable(steps: Sequence[Step]) -> bool:
    """Whether `decode` can know each step's size: nothing but checksums follows a compressor."""
    after = next((n + 1 for n, step in enumerate(steps) if step.adds is None), len(steps))
    shuffles = sum(isinstance(step, Shuffle) for step in steps)
    return shuffles <= 1 and all(isinstance(step, Checksum) for step in steps[after:])


def encode(steps: Sequence[Step], data: Data, work: Workspace) -> memoryview:
    """Apply the steps in order."""
    for step in steps:
        data = step.encode(data, work)
    return memoryview(data).cast("B")


def decode(steps: Sequence[Step], data: Data, size: int, work: Workspace) -> Data:
    """Undo the steps. Any exception means that the data is damaged."""
    for count in reversed(range(len(steps))):
        data = steps[count].decode(data, size + sum(s.adds or 0 for s in steps[:count]), work)
    if len(data) != size:
        raise ValueError(f"it holds {len(data)} bytes instead of {size}")
    return data
