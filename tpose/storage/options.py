"""`--chunks`, `--shards` and `--compress`: their parsers, and what they mean for one array."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from tpose.axes.names import describe, match_name
from tpose.axes.words import MAX_TEXT, shape_words, words
from tpose.core.box import Shape, grown, slab
from tpose.core.errors import UsageError, brief, listing
from tpose.core.frozen import frozen, replace
from tpose.core.model import ArrayInfo, Compression
from tpose.core.options import CHUNKS, COMPRESS, SHARDS, TABLE, Option
from tpose.core.sizes import MIB, ceil_div, parse_size

# The default chunk is large enough to hide the cost of a request, and quick to decode.
CHUNK_BYTES = 4 * MIB
_SHORT_ITEM = 64  # bytes; the least that is assumed for an item of variable length

_BLOSC = ("lz4", "lz4hc", "zstd", "zlib", "blosclz")
_LEVELS: dict[str, tuple[int, int, int] | None] = {  # least, usual, most
    "none": None,
    "gzip": (0, 4, 9),
    "zstd": (-22, 3, 22),
    "lz4": None,
    **{f"blosc-{name}": (0, 5, 9) for name in _BLOSC},
}
_ALIASES = {"blosc": "blosc-lz4", "zlib": "gzip", "deflate": "gzip", "zstandard": "zstd"}
_SIZE = re.compile(r"[0-9.]{1,40} ?[A-Za-z]{1,3}")
# Also lat:16 and None, as Python prints them, and nccopy's lat/16.
_EXTENT = re.compile(r"""(?:(.+?)['"]?\s*[=:/]\s*)?(-1|None|\+?0*[1-9][0-9]{0,17})""")


@frozen
class ChunkOption:
    """The value of `--chunks` or `--shards`, in one of four forms.

    They are `16,16,-1` (`extents`), `lat=16,lon=16` (`named`), `4M` (`size`), and `keep`, which
    sets none of those fields. `text` is the option as messages show it.
    """

    text: str
    extents: Shape | None = None
    named: tuple[tuple[str, int], ...] = ()
    size: int | None = None

    @property
    def keeps(self) -> bool:
        """Whether the value is `keep`."""
        return self.extents is None and not self.named and self.size is None

    def fits(self, info: ArrayInfo) -> bool:
        """Whether the value applies to this array: by an axis name, or else by its rank."""
        if self.named:
            return any(name in info.names for name, _ in self.named)
        return self.extents is None or len(self.extents) == info.ndim

    def check(self, infos: list[ArrayInfo], subject: str) -> None:
        """Refuse a value that fits none of the target's arrays."""
        known = sorted({name for info in infos for name in info.names if name})
        shown = f": {describe(infos[0].shape, infos[0].names)}" if len(infos) == 1 else ""
        if unknown := [name for name, _ in self.named if name not in known]:
            extents = "one extent for each axis, as in 16,16,-1"
            raise UsageError(
                f"{self.text} names {listing(unknown)}, which is no axis of {subject}{shown}.",
                f"Use {listing(known)}, or give {extents}." if known else f"Give {extents}.",
            )
        if not any(map(self.fits, infos)):
            remedy = "Give one extent for each axis, in the target's order; -1 is the whole axis."
            if len(self.extents or ()) == 1:
                remedy += " A size needs its unit, as in 4M."
            raise UsageError(f"{self.text} does not have the rank of {subject}{shown}.", remedy)

    def shape(self, info: ArrayInfo, unit: Shape, kept: Shape | None) -> Shape | None:
        """The extents for one array. A whole axis is rounded up to a multiple of `unit`.

        `kept` is the answer for `keep`.
        """
        full = _rounded_up(info.shape, unit)
        if self.size is not None:
            return grown(unit, full, info.order, self.size // _item_size(info))
        if self.keeps:
            return kept
        named = dict(self.named)
        extents = self.extents or [named.get(name or "", -1) for name in info.names]
        return tuple(n if size == -1 else size for n, size in zip(full, extents, strict=True))


@frozen
class Storage:
    """The storage options. None leaves a choice to the source and the format."""

    chunks: ChunkOption | None = None
    shards: ChunkOption | None = None
    compress: Compression | None = None
    zarr_format: int | None = None
    order: str | None = None

    @property
    def given(self) -> list[Option]:
        """The options that were given. Each field is named by its option's keyword."""
        own = {keyword for keyword, value in vars(self).items() if value is not None}
        return [option for option in TABLE if option.keyword in own] if own else []

    def resolved(self, known: list[str]) -> Storage:
        """The options with each axis name spelled as the target has it, whatever its case."""

        def spelled(option: ChunkOption | None) -> ChunkOption | None:
            if option is None:
                return None
            named = tuple((match_name(name, known) or name, size) for name, size in option.named)
            return replace(option, named=named)

        return replace(self, chunks=spelled(self.chunks), shards=spelled(self.shards))

    def apply(self, info: ArrayInfo, *, inherits: bool) -> ArrayInfo:
        """Give an array its chunks, shards and codec. `info` has the source's, already permuted.

        Without `--chunks`, an array that `inherits` keeps those chunks, and any other chunked array
        gets `usual_chunks`.
        """
        if not (self.chunks or self.shards or self.compress or info.chunks):
            return info
        if not info.ndim:
            return replace(info, chunks=None, shards=None, compression=None)
        chunking = self.chunks if self.chunks and self.chunks.fits(info) else None
        sharding = self.shards if self.shards and self.shards.fits(info) else None
        chunks = chunking.shape(info, (1,) * info.ndim, info.chunks) if chunking else None
        if chunks is None and info.chunks:
            keep = inherits or (sharding and sharding.keeps)
            chunks = info.chunks if keep else usual_chunks(info)
        if sharding and (info.shards or not sharding.keeps):
            free = not chunking and sharding.size is None
            chunks, shards = _sharded(info, sharding, chunks or usual_chunks(info), free=free)
        else:
            shards = _inherited_shards(info, chunks)
        return replace(info, chunks=chunks, shards=shards, compression=self._codec(info))

    def _codec(self, info: ArrayInfo) -> Compression | None:
        if self.compress is None or self.compress.name == "none":
            return self.compress or info.compression
        before = info.compression
        compressed = before is not None and before.name != "none"
        shuffle = before.shuffle if before and compressed else int(info.dtype.itemsize > 1)
        if self.compress.name.startswith("blosc"):
            shuffle = shuffle or 1
        return replace(self.compress, shuffle=shuffle, checksum=bool(before and before.checksum))


def usual_chunks(info: ArrayInfo) -> Shape:
    """The default chunks: 4 MiB, with the fastest axes whole, as (4, 512, 512) of float32."""
    return slab(info.shape, info.order, CHUNK_BYTES // _item_size(info))


def _item_size(info: ArrayInfo) -> int:
    """The room that an item takes in a chunk, which for variable lengths is an estimate."""
    if info.dtype.hasobject:  # `item_bytes` counts the four or so copies that a job holds
        return max(_SHORT_ITEM, info.item_bytes // 4)
    return max(1, info.dtype.itemsize)


def _rounded_up(shape: Shape, unit: Shape) -> list[int]:
    return [max(1, ceil_div(n, size)) * size for n, size in zip(shape, unit, strict=True)]


def _sharded(
    info: ArrayInfo, sharding: ChunkOption, chunks: Shape, *, free: bool
) -> tuple[Shape, Shape | None]:
    """Chunks and shards that fit each other. If `free`, the chunks shrink to divide the shards."""
    shards = sharding.shape(info, (1,) * info.ndim if free else chunks, info.shards)
    if shards and free:
        chunks = tuple(map(_divisor, shards, chunks))
    if shards and any(shard % chunk for shard, chunk in zip(shards, chunks, strict=True)):
        raise UsageError(
            f"shards of {shards} do not hold a whole number of chunks of {chunks}.",
            f"Make each extent of {SHARDS} a multiple of that of {CHUNKS}.",
        )
    return chunks, shards


def _inherited_shards(info: ArrayInfo, chunks: Shape | None) -> Shape | None:
    """Shards for new chunks, of about the size of the source's shards. None if it has none."""
    if not info.shards or not chunks:
        return None
    if chunks == info.chunks:
        return info.shards
    count = max(8, math.prod(info.shards) // math.prod(chunks))
    return grown(chunks, _rounded_up(info.shape, chunks), info.order, count * math.prod(chunks))


def _divisor(shard: int, chunk: int) -> int:
    """The largest extent up to `chunk` that divides `shard`."""
    return next(size for size in range(min(shard, chunk), 0, -1) if shard % size == 0)


def parse_chunk_option(value: Any, option: Option) -> ChunkOption | None:
    """Text as on the command line, a sequence of extents, or a mapping from names to extents."""
    if value is None:
        return None
    if isinstance(value, Mapping):
        value = ",".join(f"{name}={extent}" for name, extent in value.items())
    elif isinstance(value, Iterable) and not isinstance(value, str):
        value = ",".join(map(str, value))
    typed = str(value).strip()[:MAX_TEXT]
    text = option(brief(typed))
    if typed.lower() == "keep":
        return ChunkOption(text)
    if _SIZE.fullmatch(typed) and (size := parse_size(typed, option)):
        return ChunkOption(text, size=size)
    items = words(typed) if re.search("[=:/]", typed) else shape_words(typed)
    found = [match for item in items if (match := _EXTENT.fullmatch(item))]
    if found and len(found) == len(items):
        names = [match[1] for match in found]
        extents = tuple(-1 if match[2] == "None" else int(match[2]) for match in found)
        if not any(names):
            return ChunkOption(text, extents)
        if all(names) and len(set(names)) == len(names):
            return ChunkOption(text, named=tuple(zip(names, extents, strict=True)))
    raise UsageError(
        f"{text} is not a shape.",
        "Write it like 16,16,-1 (-1 is the whole axis), lat=16,lon=16, a size like 4M, or keep.",
    )


def parse_compression(value: Any) -> Compression | None:
    """A codec's name, with an optional level after a colon."""
    if value is None:
        return None
    typed = str(value).strip().lower().replace("_", "-").replace("=", ":")  # GZIP=4 is h5repack's
    name, _, level = re.sub(r"^blosc:(?=[a-z])", "blosc-", typed).partition(":")
    name = _ALIASES.get(name, name)
    if name not in _LEVELS:
        raise UsageError(
            f"{COMPRESS(brief(value))} is not a codec that tpose writes.",
            f"Use one of {', '.join(_LEVELS)}, with a level as in zstd:3.",
        )
    levels = _LEVELS[name]
    if not level:
        return Compression(name, levels[1] if levels else None)
    if levels and re.fullmatch(r"-?[0-9]{1,3}", level) and levels[0] <= int(level) <= levels[2]:
        return Compression(name, int(level))
    raise UsageError(
        f"{COMPRESS(brief(value))} has a level that {name} does not have.",
        f"Use {levels[0]} to {levels[2]}." if levels else f"Write {COMPRESS(name)}.",
    )
