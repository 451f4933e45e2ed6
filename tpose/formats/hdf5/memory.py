"""What the HDF5 library holds in memory, so that the planner can count it against the cap."""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterator
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5d, h5o, h5t

from tpose.core.access import Workspace
from tpose.core.box import Array
from tpose.core.errors import TposeError
from tpose.core.options import MEMORY
from tpose.core.sizes import KIB, MIB, ceil_div, format_size
from tpose.formats.hdf5 import filters
from tpose.formats.hdf5.datatypes import has_pointers
from tpose.storage import codecs
from tpose.storage.bytes import Bytes

OPEN_FILE = 640 * KIB  # the tables of an open file, measured with HDF5 2.0
HEAP_CACHE = 8 * MIB  # the metadata cache, once items of variable length have filled it
_CACHE, _LARGEST_CACHE = MIB, 4 * MIB
# The cache is sized in bytes on disk, and a node of a chunk index is eight times that in memory.
_INDEX_GROWTH, _INDEXED_CHUNK = 10, 512
# Copies of a variable-length item: two in the library, and as read, decoded and encoded.
_COPIES = 5
_OBJECT = 384  # the overhead of those copies as Python objects
_LOADING = 3  # copies of an attribute while it is loaded: two in the library, and ours
# Attributes smaller than this are not refused here. If the cap has no room for them, the planner
# will refuse the job.
_NOTABLE = 16 * MIB
_REST_OF_JOB = 384 * MIB  # the interpreter, its libraries, the kernel and some blocks
_BLOCK_ITEMS = 1024  # blocks of fewer items are slow


def limit_metadata_cache(file: Any) -> None:
    """Bound HDF5's metadata cache, which would grow to some 250 MiB on a large chunk index."""
    config = file.id.get_mdc_config()
    config.set_initial_size, config.initial_size = True, _CACHE
    config.min_size, config.max_size = _CACHE, _LARGEST_CACHE
    config.lower_hr_threshold = 0.0  # it still grows for one large entry, such as a group's names
    file.id.set_mdc_config(config)


def index_cache(chunks: int, *, limited: bool = True) -> int:
    """The memory that the cached part of a chunk index takes.

    A file that HDF5 opens by itself is not `limited`, and its cache starts twice as large.
    """
    return min(chunks * _INDEXED_CHUNK, _INDEX_GROWTH * _CACHE * (1 if limited else 2))


def attribute_copies(sizes: list[int]) -> int:
    """The memory that it takes to copy attributes of these sizes to an HDF5 target.

    Each passes through our buffer and the library's, and `--verify` loads all of them again.
    """
    return 5 * max(sizes, default=0) + sum(sizes)


def check_attributes(top: Any, free: int, label: str) -> None:
    """Refuse attributes at or below `top` that would pass the cap before the job is even planned.

    HDF5 loads an attribute even to tell its name or size, but knows the size of an object's heap.
    """
    if _LOADING * top.file.id.get_filesize() <= max(free, _NOTABLE):
        return
    sizes = [h5o.get_info(top.id).meta_size.attr.heap_size]
    if isinstance(top, h5py.Group):
        h5o.visit(top.id, lambda _, info: sizes.append(info.meta_size.attr.heap_size), info=True)
    if sum(sizes) + (_LOADING - 1) * max(sizes) > max(free, _NOTABLE):
        enough = sum(sizes) + attribute_copies(sizes) + _REST_OF_JOB
        raise TposeError(
            f"the memory cap is too small for {label}, "
            f"which has {format_size(sum(sizes))} of attributes.",
            f"Use {MEMORY(f'{ceil_div(enough, MIB)}M')} or more.",
        )


class ItemMemory(NamedTuple):
    """Any n items of variable length together take at most `n * each + excess` bytes."""

    each: int
    excess: int


def item_memory(item: Any, file: Bytes) -> ItemMemory | None:
    """Bounds from the length of every item, or None where the lengths are out of our reach.

    A few long items among many short ones go into `excess`, so that blocks can still be large.
    """
    stored = item.id.get_type()
    is_text = stored.get_class() == h5t.STRING
    if not is_text and (stored.get_class() != h5t.VLEN or has_pointers(stored.get_super())):
        return None
    # Lengths are sorted into bins by their number of bits.
    counts, sums, longest = np.zeros(33), np.zeros(33), np.zeros(33)
    try:
        for lengths in _lengths(item, file):
            bins = np.frexp(lengths)[1]
            counts += np.bincount(bins, minlength=33)
            sums += np.bincount(bins, lengths, minlength=33)
            np.maximum.at(longest, bins, lengths)
    except Exception:  # Codecs raise every class. If the data is damaged, reading it will say so.
        return None
    block = min(item.size, max(math.prod(item.chunks or ()), _BLOCK_ITEMS))
    bounds = [(each, np.maximum(0, sums - counts * each).sum()) for each in sorted({0, *longest})]
    each, excess = min(reversed(bounds), key=lambda bound: block * bound[0] + bound[1])
    scale = _COPIES * (1 if is_text else stored.get_super().get_size())
    return ItemMemory(int(each) * scale + _OBJECT, int(excess) * scale)


def _lengths(item: Any, file: Bytes) -> Iterator[Array]:
    """The length of every variable-length item, read from the file in batches.

    The dataset itself stores each item as a length of 4 bytes, a heap address and a 4-byte index.
    """
    creation, width = item.id.get_create_plist(), 8 + item.file.id.get_create_plist().get_sizes()[0]

    def lengths(data: Any) -> Array:
        return np.ndarray(len(data) // width, "<u4", data, strides=width).astype(float)

    if item.chunks:
        steps = filters.steps(filters.pipeline(creation), width)
        if steps is None:
            raise ValueError("only the library can decode the chunks")
        size, work, places = math.prod(item.chunks) * width, Workspace(np.copyto), array("q")
        item.id.chunk_iter(lambda c: places.extend((c.byte_offset, c.size, c.filter_mask)))
        for offset, stored, skipped in zip(places[::3], places[1::3], places[2::3], strict=True):
            applied = [step for bit, step in enumerate(steps) if not skipped >> bit & 1]
            data = file.read_at(offset, min(stored, 2 * size + 64 * KIB))
            yield lengths(codecs.decode(applied, data, size, work))
    elif creation.get_layout() == h5d.CONTIGUOUS and item.id.get_storage_size():
        start, size, step = item.id.get_offset(), item.size * width, 65536 * width
        for at in range(0, size, step):
            yield lengths(file.read_at(start + at, min(step, size - at)))
    else:
        raise ValueError("the items are not stored in chunks or in one run")
