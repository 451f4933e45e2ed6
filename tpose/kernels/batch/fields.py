"""The record that Python hands to the compiled program, and the numbers that both sides know."""

from __future__ import annotations

import ctypes

from tpose.core.model import MAX_RANK

READ_FILES, READ_SHARDS, READ_LISTED, ENCODE, WRITE_FILES = range(5)

STAGE_NAMES = (
    "zlib", "gzip", "zstd", "blosc", "lz4", "blocked-lz4", "lzf", "shuffle",
    "lzw", "packbits", "rice", "quantized", "delta", "swap",  # these are only ever decoded
    "crc32c", "fletcher32",
)  # fmt: skip
(
    ZLIB, GZIP, ZSTD, BLOSC, LZ4, BLOCKED_LZ4, LZF, SHUFFLE,
    LZW, PACKBITS, RICE, QUANTIZED, DELTA, SWAP,
    CRC32C, FLETCHER32,
) = range(len(STAGE_NAMES))  # fmt: skip
MOST_STAGES = 8

ROW = 4
"""Words that locate a stored chunk: its number, offset and size, and a bit for each stage that
was skipped when it was written."""
NUMBER, OFFSET, SIZE, SKIPPED = range(ROW)

IN_MEMORY = -100  # in place of a descriptor, it says that each offset is an address

CHECKED_SLOTS = 4096  # shards of which a reader remembers that their index's checksum was right

SYSTEM = (
    "open", "close", "pread", "write", "lseek", "mkdir", "malloc", "free",
    "memcpy", "memcmp", "memset",
)  # fmt: skip
DEFLATE = tuple(
    f"libdeflate_{name}"
    for name in (
        "alloc_compressor", "free_compressor", "zlib_compress", "gzip_compress",
        "alloc_decompressor", "free_decompressor", "zlib_decompress_ex", "gzip_decompress_ex",
    )
)  # fmt: skip
ZSTANDARD = (
    "ZSTD_createCCtx", "ZSTD_freeCCtx", "ZSTD_CCtx_setParameter", "ZSTD_compress2",
    "ZSTD_createDCtx", "ZSTD_freeDCtx", "ZSTD_decompressDCtx",
)  # fmt: skip
C_BLOSC = ("blosc_compress_ctx", "blosc_decompress_ctx")
LIBLZ4 = ("LZ4_compress_fast", "LZ4_decompress_safe")
CASTAGNOLI = ("crc32c_value",)
LIBLZF = ("lzf_compress", "lzf_decompress")
CFITSIO = ("fits_init_randoms", "unquantize_i4r4", "unquantize_i4r8")


def _words(*names: str, length: int | None = None) -> list[tuple[str, type]]:
    return [(name, ctypes.c_int64 * length if length else ctypes.c_int64) for name in names]


class Batch(ctypes.Structure):
    """One call's arguments and variables. Every field is a word of 64 bits, or an array of them."""

    _fields_ = (
        # The addresses of C functions. Those of a codec that the array does not use are 0.
        *_words(*SYSTEM, "errno_address", *DEFLATE, *ZSTANDARD, *C_BLOSC, *LIBLZ4, *CASTAGNOLI),
        *_words(*LIBLZF, *CFITSIO),
        *_words("read_flags", "write_flags", "no_such_file"),
        # The array. `counts` is its shape in chunks, and `order` lists a chunk's axes from the
        # slowest. No chunk is stored in more than `largest` bytes. `fill` points to one item.
        *_words("rank", "itemsize", "chunk_bytes", "largest", "fill", "sparse"),
        *_words("shape", "chunks", "counts", "order", length=MAX_RANK),
        # If chunks are `clipped`, those at the edge are stored without what lies beyond the array.
        # `sides` and `plain_bytes` are the shape and the size of the chunk at hand, once decoded.
        *_words("clipped", "plain_bytes"),
        *_words("sides", length=MAX_RANK),
        # Its codecs, in the order of encoding. See `Stage` for the meaning of their settings.
        *_words("stage_count", "blosc_compressor", "stage_table"),
        *_words("kinds", "levels", "widths", "options", length=MOST_STAGES),
        # Files that are named by their index: "store/c/", 3 and 14 make "store/c/3/14".
        # The first `root_length` bytes of the prefix name a folder that is never created.
        *_words("prefix", "prefix_length", "root_length", "separator"),
        # Shards. `checked` points to a table of CHECKED_SLOTS words that all threads share.
        *_words("index_at_start", "index_has_checksum", "checked"),
        *_words("per_shard", length=MAX_RANK),
        # Chunks in one file. `table` points to `table_rows` rows, sorted by chunk number.
        *_words("descriptor", "table", "table_rows"),
        # The box, and the memory that holds its values. `data` is the address that the corner of
        # its first chunk would have, and `chunk_strides` lead from one chunk's corner to the next.
        *_words("data"),
        *_words("start", "stop", "strides", "chunk_strides", length=MAX_RANK),
        # What ENCODE makes: the chunks end to end, and an offset and a size for each.
        *_words("encoded", "encoded_bytes", "places"),
        # The program's own variables. `low` and `high` bound the box in chunks.
        *_words("stored", "first_buffer", "second_buffer", "path", "context"),
        *_words("rows", "row_count", "shard_index", "result", "lzw_table"),
        *_words("low", "high", "index", "shard", "shard_low", "shard_high", length=MAX_RANK),
        *_words("cursor", "cursor_low", "cursor_high", length=MAX_RANK),
        *_words("extents", "chunk_steps", "data_steps", "counters", length=MAX_RANK),
    )
