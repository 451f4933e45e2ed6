"""Estimates the requests and the bytes of a pass that reads from a URL. Buckets charge for both."""

from __future__ import annotations

import math

from tpose.core.box import Shape
from tpose.core.model import ArrayInfo
from tpose.core.sizes import KIB, ceil_div
from tpose.planning import costs
from tpose.planning.passes import Pass

_GAP = 16 * KIB  # as for remote files, a gap this short is fetched to save a request


def fetched(first: Pass, stored: ArrayInfo, taken: Shape) -> tuple[int, int]:
    """The requests and the uncompressed bytes, for `taken` positions along each stored axis."""
    calls = costs.count(first.shape, tuple(map(min, first.reads.shape, first.block)))
    calls = max(calls, costs.requests(first.shape, first.block, first.source))
    if first.source.apart:
        return calls, first.bytes_read
    unit = stored.chunks or (1,) * stored.ndim
    counts, whole = tuple(map(ceil_div, taken, unit)), tuple(map(ceil_div, stored.shape, unit))
    run = stride = math.prod(unit) * stored.dtype.itemsize
    runs = 1
    for axis in reversed(stored.order):  # neighbours share a request until a gap is too long
        if runs == 1 and stride - run <= max(_GAP, run):
            run += (counts[axis] - 1) * stride
        else:
            runs *= counts[axis]
        stride *= whole[axis]
    if stored.shards:  # and each shard's index takes a request
        return calls + costs.count(taken, stored.shards), first.bytes_read
    return max(calls, runs), max(first.bytes_read, run * runs)
