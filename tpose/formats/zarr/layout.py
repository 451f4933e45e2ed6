"""Reads from an array's metadata document how its chunks are encoded."""

from __future__ import annotations

from typing import Any

from tpose.core.box import Shape
from tpose.core.frozen import frozen
from tpose.core.model import Compression
from tpose.storage import codecs
from tpose.storage.codecs import Step

SHUFFLES = ("noshuffle", "shuffle", "bitshuffle")
_LOSSLESS = {"bz2", "lzma", "adler32", "crc32", "jenkins_lookup3", "base64"}
_BLOSC_CODECS = ("blosclz", "lz4", "lz4hc", "snappy", "zlib", "zstd")
_FASTEST_ZSTD = -(2**17)
SHARDING = "sharding_indexed"
_STRUCTURE = {"bytes", "transpose", "vlen-utf8", "vlen-bytes", SHARDING}

Codec = tuple[str, dict[str, Any]]


@frozen
class ChunkLayout:
    """`steps` is None where only the library can decode the chunks."""

    order: Shape
    steps: tuple[Step, ...] | None
    compression: Compression
    names: tuple[str, ...]  # of every codec
    big_endian: bool = False
    index_at_start: bool = False
    index_steps: tuple[Step, ...] = ()
    index_type: str | None = "<u8"  # None where only the library can decode a shard's index


def layout_of(document: dict[str, Any], itemsize: int) -> ChunkLayout:
    """For a `.zarray` or a `zarr.json`."""
    chain, sharding = _chain(document)
    index = named_codecs(sharding.get("index_codecs", ()))
    found = [_step(name, settings, itemsize) for name, settings in chain if name not in _STRUCTURE]
    steps = tuple(step for step in found if step)
    ours = len(steps) == len(found) and _is_simple(document, chain, index) and codecs.usable(steps)
    return ChunkLayout(
        order=_order(document, chain),
        steps=steps if ours else None,
        compression=_compression(chain, itemsize),
        names=tuple(name for name, _ in chain),
        big_endian=any(name == "bytes" and each.get("endian") == "big" for name, each in chain),
        index_at_start=sharding.get("index_location") == "start",
        index_steps=tuple(codecs.Checksum(name) for name, _ in index if name == "crc32c"),
        index_type=_index_type(index),
    )


def _chain(document: dict[str, Any]) -> tuple[list[Codec], dict[str, Any]]:
    """The codecs, with those inside a shard in the shard's place, and the shard's settings."""
    if document["zarr_format"] == 2:
        listed = [*(document.get("filters") or ()), document.get("compressor")]
        return [(codec["id"], codec) for codec in listed if codec], {}
    outer = named_codecs(document["codecs"])
    sharding = dict(outer).get(SHARDING, {})
    inner = named_codecs(sharding.get("codecs", ()))
    return [codec for codec in outer if codec[0] != SHARDING] + inner, sharding


def _is_simple(document: dict[str, Any], chain: list[Codec], index: list[Codec]) -> bool:
    """Whether each chunk is a file, or a run of bytes that a usual shard index points to."""
    if document["zarr_format"] == 2:
        return True
    outer = [name for name, _ in named_codecs(document["codecs"])]
    shard_is_wrapped = SHARDING in outer and len(outer) > 1
    shards_are_nested = SHARDING in dict(chain)
    usual_index = _index_type(index) is not None
    transformed = document.get("storage_transformers")
    return usual_index and not (shard_is_wrapped or shards_are_nested or transformed)


def _index_type(index: list[Codec]) -> str | None:
    """The NumPy type of the numbers in a shard's index, if they are stored plainly."""
    if any(name not in ("bytes", "crc32c") for name, _ in index):
        return None
    return ">u8" if dict(index).get("bytes", {}).get("endian") == "big" else "<u8"


def _order(document: dict[str, Any], chain: list[Codec]) -> Shape:
    """The axes as they lie within a chunk, slowest first."""
    order = tuple(range(len(document["shape"])))
    if document["zarr_format"] == 2 and document.get("order") == "F":
        order = order[::-1]
    for name, settings in chain:
        if name == "transpose":
            order = tuple(order[axis] for axis in settings["order"])
    return order


def named_codecs(listed: Any) -> list[Codec]:
    """Each codec of a Zarr 3 list as its name, without "numcodecs.", and its settings."""
    full: Any = ({"name": codec} if isinstance(codec, str) else codec for codec in listed)
    return [(c["name"].removeprefix("numcodecs."), c.get("configuration") or {}) for c in full]


def _step(name: str, settings: dict[str, Any], itemsize: int) -> Step | None:
    if name in ("gzip", "zlib"):
        level = _level(settings.get("level"), 1, -1, 9)
        return codecs.Deflate(6 if level < 0 else level, name)
    if name == "zstd":
        return codecs.Zstd(
            _level(settings.get("level"), 0, _FASTEST_ZSTD, 22), bool(settings.get("checksum"))
        )
    if name == "blosc":
        shuffle = _blosc_shuffle(settings.get("shuffle", 1), itemsize)
        size = settings.get("typesize") or itemsize
        inner = settings["cname"] if settings.get("cname") in _BLOSC_CODECS else "lz4"
        return codecs.Blosc(inner, _level(settings.get("clevel"), 5, 0, 9), shuffle, size)
    if name == "shuffle":
        return codecs.Shuffle(max(1, settings.get("elementsize", 4)))
    if name in ("crc32c", "fletcher32") and settings.get("location") in (None, "end"):
        return codecs.Checksum(name)
    return codecs.Lz4() if name == "lz4" else None


def _level(setting: object, usual: int, least: int, most: int) -> int:
    """A level that a target can be written with, such as 9 for libdeflate's 12.

    Decoding needs neither a level nor Blosc's inner codec, so a store may hold anything there.
    """
    return min(max(setting, least), most) if type(setting) is int else usual


def _blosc_shuffle(setting: int | str, itemsize: int) -> int:
    """Zarr 3 names it. Zarr 2 numbers it, and -1 leaves the choice to the item's size."""
    if setting in SHUFFLES:
        return SHUFFLES.index(setting)
    if setting in range(len(SHUFFLES)):
        return int(setting)
    return SHUFFLES.index("bitshuffle" if itemsize == 1 else "shuffle")


def _compression(chain: list[Codec], itemsize: int) -> Compression:
    level: int | None = None
    name, shuffle, checksum, omitted = "none", 0, False, []
    for codec, settings in chain:
        match _step(codec, settings, itemsize):
            case codecs.Deflate(level):
                name = "gzip"
            case codecs.Zstd(level, checked):
                name, checksum = "zstd", checksum or checked
            case codecs.Blosc(compressor, level, shuffle):
                name = f"blosc-{compressor}"
            case codecs.Lz4():
                name = "lz4"
            case codecs.Shuffle():
                shuffle = 1
            case codecs.Checksum():
                checksum = True
            case _ if codec in _LOSSLESS:
                name = codec if name == "none" else name
            case _ if codec not in _STRUCTURE:
                omitted.append(codec)
    return Compression(name, level, shuffle, checksum, tuple(omitted))
