"""`--max-size`: shares whole arrays among numbered files, and makes the index that lists them.

The names and the index are those of transformers: `model.safetensors` becomes
`model-00001-of-00003.safetensors` and so on, with `model.safetensors.index.json`.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence

import numpy as np

from tpose import formats
from tpose.axes.axis_map import unchanged
from tpose.core.errors import TposeError, UsageError
from tpose.core.frozen import replace
from tpose.core.made import made
from tpose.core.model import Dataset
from tpose.core.options import MAX_SIZE, SPLIT
from tpose.datasets.merge.index import totals
from tpose.datasets.tree import INDEX
from tpose.engine.transfer import Transfer
from tpose.job.options import Options
from tpose.job.target import Target
from tpose.storage.locations import Location
from tpose.storage.options import Storage

MAX_SHARDS = 99_999

Shard = tuple[Target, Dataset, tuple[Transfer, ...]]


def check_target(target: Target) -> None:
    """Refuse a target whose arrays cannot be parted."""
    if not target.format.holds_separate_arrays or target.location.name:
        raise UsageError(
            f"{MAX_SIZE} is for the files of a checkpoint, and {target.label} is not one.",
            f"Write .safetensors, .pt or .npz; or cut the arrays themselves, with {SPLIT}.",
        )


def shards(
    target: Target, dataset: Dataset, arrays: Sequence[Transfer], options: Options
) -> Iterator[Shard]:
    """The files for a dataset, and last their index. If one file will do, it is the target."""
    assert options.max_size is not None
    groups, path = _groups(arrays, options.max_size), target.location.path
    bare = replace(options, format="raw", request=replace(options.request, storage=Storage()))
    index = Target.find(Location(path + INDEX), bare)
    if (stale := index if len(groups) == 1 else target).exists:
        raise TposeError(
            f"{stale.label} is there already, and would be loaded in place of the new checkpoint.",
            "Write to another folder, or remove that file.",
        )
    if len(groups) == 1:
        yield target, dataset, groups[0]
        return
    stem = formats.split_suffix(path)[0]
    stem = os.path.splitext(path)[0] if stem == path else stem
    others = {name: node for name, node in dataset.nodes.items() if name not in dataset.arrays}
    files: dict[str, str] = {}
    for number, group in enumerate(groups, 1):
        name = f"{stem}-{number:05}-of-{len(groups):05}{path[len(stem) :]}"
        own = {array.target_name: array.target for array in group}
        files |= dict.fromkeys(own, os.path.basename(name))
        yield Target.find(Location(name), options), replace(dataset, nodes=others | own), group
    sums = totals([array.target for array in arrays])
    text = json.dumps({"metadata": sums, "weight_map": files}, indent=2, sort_keys=True)
    # As a made array in a file with no header, the index is guarded and published like any target.
    info = made(np.frombuffer(f"{text}\n".encode(), "u1"), (None,), {})
    written = Transfer("", "", info, info, unchanged(info.names))
    yield index, Dataset(index.format.name, {"": info}), (written,)


def _groups(arrays: Sequence[Transfer], limit: int) -> list[tuple[Transfer, ...]]:
    """Runs of arrays in their order. One that is larger than the limit is alone."""
    groups, size = list[list[Transfer]](), 0
    for array in arrays:
        if not groups or size + array.target.nbytes > limit:
            groups.append([])
            size = 0
        groups[-1].append(array)
        size += array.target.nbytes
    if len(groups) > MAX_SHARDS:
        raise UsageError(
            f"{MAX_SIZE} would make {len(groups):,} files, and the limit is {MAX_SHARDS:,}.",
            "Give a larger size.",
        )
    return list(map(tuple, groups))
