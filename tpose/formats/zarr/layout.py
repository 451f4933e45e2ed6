"""Reads from an array's metadata document how its chunks are encoded."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tpose.core.box import Shape
from tpose.core.model import Compression
from tpose.formats import codecs
from tpose.formats.codecs import Step

SHUFFLES = ("noshuffle", "shuffle", "bitshuffle")
_LOSSLESS = {"bz2", "lzma", "adler32", "crc32", "jenkins_lookup3", "base64"}
_STRUCTURE = {"bytes", "endian", "transpose", "vlen-utf8", "vlen-bytes", "sharding_indexed"}

Codec = tuple[str, dict[str, Any]]


@dataclass(frozen=True)
class Layout:
    """`steps` is None where only the library can decode the chunks."""

    order: Shape
    steps: tuple[Step, ...] | None
    compression: Compression
    names: tuple[str, ...]  # of every codec
    big_endian: bool = False
    index_at_start: bool = False
    index_steps: tuple[Step, ...] = ()


def layout_of(document: dict[str, Any], itemsize: int) -> Layout:
    """For a `.zarray` or a `zarr.json`."""
    order = tuple(range(len(document["shape"])))
    sharding: dict[str, Any] = {}
    if document["zarr_format"] == 2:
        listed = filter(None, [*(document.get("filters") or ()), document.get("compressor")])
        chain = [(codec["id"], codec) for codec in listed]
        order = order[:: -1 if document.get("order") == "F" else 1]
        plain = True
    else:
        chain = _named(document["codecs"])
        plain = len(chain) == 1 or "sharding_indexed" not in dict(chain)
        sharding = dict(chain).get("sharding_indexed", {})
        chain = [c for c in chain if c[0] != "sharding_indexed"] + _named(
            sharding.get("codecs", ())
        )
        plain &= not document.get("storage_transformers")
    for name, settings in chain:
        if name == "transpose":
            order = tuple(order[axis] for axis in settings["order"])
    index = _named(sharding.get("index_codecs", ()))
    plain &= all(name == "crc32c" or settings == {"endian": "little"} for name, settings in index)
    names = tuple(name for name, _ in chain)
    plain &= "sharding_indexed" not in names
    found = [_step(name, settings, itemsize) for name, settings in chain if name not in _STRUCTURE]
    steps = tuple(step for step in found if step)
    return Layout(
        order,
        steps if plain and len(steps) == len(found) and codecs.usable(steps) else None,
        _compression(chain, itemsize),
        names,
        any(name == "bytes" and settings.get("endian") == "big" for name, settings in chain),
        sharding.get("index_location") == "start",
        tuple(codecs.Checksum(name) for name, _ in index if name == "crc32c"),
    )


def _named(listed: Any) -> list[Codec]:
    full: Any = ({"name": codec} if isinstance(codec, str) else codec for codec in listed)
    return [(c["name"].removeprefix("numcodecs."), c.get("configuration") or {}) for c in full]


def _step(name: str, settings: dict[str, Any], itemsize: int) -> Step | None:
    if name in ("gzip", "zlib"):
        level = settings.get("level", 1)
        return codecs.Deflate(6 if level < 0 else level, name)
    if name == "zstd":
        return codecs.Zstd(settings.get("level", 0), bool(settings.get("checksum")))
    if name == "blosc":
        shuffle = settings.get("shuffle", 1)
        shuffle = SHUFFLES.index(shuffle) if shuffle in SHUFFLES else shuffle
        shuffle = shuffle if shuffle in (0, 1, 2) else 2 if itemsize == 1 else 1  # automatic
        size = settings.get("typesize") or itemsize
        return codecs.Blosc(settings.get("cname", "lz4"), settings.get("clevel", 5), shuffle, size)
    if name == "shuffle":
        return codecs.Shuffle(max(1, settings.get("elementsize", 4)))
    if name in ("crc32c", "fletcher32") and settings.get("location") in (None, "end"):
        return codecs.Checksum(name)
    return codecs.Lz4() if name == "lz4" else None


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
