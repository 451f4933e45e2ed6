"""Gives each array of a target its chunks, shards and codec, from the options or its source."""

from __future__ import annotations

from collections.abc import Mapping

from tpose import formats
from tpose.axes.axis_map import AxisMap
from tpose.core.box import Shape
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo, Dataset, Node
from tpose.core.sizes import KIB
from tpose.datasets.request import Request
from tpose.datasets.select.rules import axis_names
from tpose.storage.options import Storage, usual_chunks

# A chunk that a cut has shrunk below both of these is not worth inheriting.
_SMALL_CHUNK = 64 * KIB
_MOST_SHRINKING = 32
# Nor are more than this many chunks of fewer bytes than the entry in an index or a folder takes.
_TINY_CHUNK, _MANY_CHUNKS = 128, 64


def with_storage(
    result: Dataset,
    origins: Mapping[str, tuple[ArrayInfo, AxisMap]],
    request: Request,
    label: str,
    *,
    always_chunked: bool,
) -> Dataset:
    """Give every array of the target `label` its storage.

    `origins` has the source's array and the axis map of each. A format that is `always_chunked`
    has no contiguous arrays.
    """
    storage = request.storage.resolved(axis_names(result.arrays.values()))
    for option in filter(None, (storage.chunks, storage.shards)):
        option.check(list(result.arrays.values()), label)
    # Readers load the coordinates of axes whole, with their bounds, to open a dataset.
    coordinates = {path for path in result.relations.coordinates if path in result.arrays}
    if coordinates == result.arrays.keys():
        coordinates = set()
    is_new_store = always_chunked and not formats.traits(result).store
    nodes: dict[str, Node] = {}
    for name, info in result.arrays.items():
        inherits = not info.moved or (name in origins and _suits_result(*origins[name]))
        own = _for_coordinate(storage, info) if name in coordinates else storage
        if own is not storage or (request.is_join and name in coordinates):
            inherits = inherits and not _is_fragmented(info, KIB, 16)
        elif info.moved or is_new_store:
            inherits = inherits and not _is_fragmented(info, _TINY_CHUNK, _MANY_CHUNKS)
        info = own.apply(info, inherits=inherits)
        if name in origins and origins[name][1].groups and _chunks_are_free(storage, info):
            chunks = info.chunks or (usual_chunks(info) if always_chunked else None)
            info = _along_parts(info, chunks, *origins[name]) if chunks else info
        if request.resumed_chunks and name in request.resumed_chunks:
            chunks, shards = request.resumed_chunks[name]
            info = replace(info, chunks=chunks, shards=shards)
        nodes[name] = info
    return result.updated(nodes)


def _chunks_are_free(storage: Storage, info: ArrayInfo) -> bool:
    """Whether the options leave the array's chunks to us, or ask only for a size."""
    given = [option for option in (storage.chunks, storage.shards) if option and option.fits(info)]
    return all(option is storage.chunks and option.size for option in given)


def _along_parts(info: ArrayInfo, chunks: Shape, source: ArrayInfo, axis_map: AxisMap) -> ArrayInfo:
    """The array with chunks that end where the parts of its merged axes do.

    A block then needs to hold only one chunk. With chunks that straddle the parts it must hold
    many, or the source is read more than once (see `engine/merging.py`).
    """
    lengths = axis_map.parts_shape(source.shape)
    merged = [tuple(lengths[part] for part in parts) for parts in axis_map.target_parts]
    if len(merged) != info.ndim or not info.nbytes:  # a convention has given it further axes
        return info
    chunks, shards = tuple(map(_whole_parts, merged, chunks)), info.shards
    if shards:
        pairs = zip(map(_whole_parts, merged, shards), chunks, strict=True)
        shards = tuple(max(chunk, shard - shard % chunk) for shard, chunk in pairs)
    return replace(info, chunks=chunks, shards=shards)


def _whole_parts(lengths: Shape, chunk: int) -> int:
    """Round a chunk's extent down, by up to a factor of 4, to one that tiles these parts.

    On an axis merged from (721, 1440), 5000 becomes 3 * 1440, and 1000 becomes 720.
    """
    inner = 1
    for length in reversed(lengths[1:]):
        if (count := chunk // inner) < length:
            return inner * next((n for n in range(count, count // 4, -1) if length % n == 0), count)
        inner *= length
    return chunk - chunk % inner


def _for_coordinate(storage: Storage, info: ArrayInfo) -> Storage:
    """The options without extents by name, which are meant for the data: `time=1` is a map a chunk.

    They do apply to a coordinate such as `lat (y, x)`, which is as large as the data.
    """
    is_named = any(each and each.named for each in (storage.chunks, storage.shards))
    is_small = info.ndim == 1 or info.shape[1:] == (2,)
    return replace(storage, chunks=None, shards=None) if is_named and is_small else storage


def _is_fragmented(info: ArrayInfo, tiny: int, many: int) -> bool:
    """Whether an array has many tiny chunks, as after a join: one for each day's two bounds."""
    return 0 < info.chunk_bytes < min(tiny, info.nbytes // many)


def _suits_result(info: ArrayInfo, axis_map: AxisMap) -> bool:
    """Whether the source's chunks, permuted, are a good default for the target.

    They are if the first axis stays first, so that one image a chunk stays one image a chunk, and
    if they are near-cubes, which suit any order. Chunks that a cut has made tiny are not.
    """
    if not info.chunks or not axis_map.permutation:
        return False
    # One pixel of each image would leave a chunk for every value.
    if axis_map.apply(info).chunk_bytes < min(_SMALL_CHUNK, info.chunk_bytes // _MOST_SHRINKING):
        return False
    if not axis_map.moves:
        return True
    sides = [size for size, extent in zip(info.chunks, info.shape, strict=True) if extent > 1]
    return axis_map.permutation[0] == 0 or max(sides, default=1) <= 4 * min(sides, default=1)
