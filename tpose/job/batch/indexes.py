"""Rewrites a checkpoint's index, which gives the shard of each tensor and the size of all.

The index is written last, from the shards as they lie in the target. So it holds whatever the job
has done to them, and whichever run has written them.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Collection, Sequence
from pathlib import Path

from tpose import formats
from tpose.core.errors import TposeError, Warn, listing, os_errors
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo
from tpose.datasets.merge.index import read_index, totals
from tpose.datasets.tree import INDEX
from tpose.formats.base import Reading
from tpose.job.batch.steps import Conversion, Copy, Failure, Step
from tpose.storage.locations import Location


def planned(steps: Sequence[Step], left_out: Collection[str], warn: Warn) -> list[Step]:
    """The steps, in which each index whose shards are converted or `left_out` comes last."""
    if not any(map(_shards, steps)):
        return list(steps)
    by_source = {os.path.normpath(str(step.source)): step for step in steps}
    gone, others, indexes = set(map(os.path.normpath, left_out)), list[Step](), list[Step]()
    for step in steps:
        paths = _shards(step)
        shards = [by_source.get(path) for path in paths if path not in gone]
        is_unchanged = gone.isdisjoint(paths) and not any(isinstance(s, Conversion) for s in shards)
        if is_unchanged or not isinstance(step, Copy):
            others.append(step)
        elif reason := _obstacle(shards):
            warn(f"{step.source}: left out, since {reason}.")
        else:
            targets = (str(each.target) for each in shards if isinstance(each, Conversion | Copy))
            indexes.append(replace(step, shards=tuple(targets)))
    return others + indexes


def _obstacle(shards: Sequence[Step | None]) -> str | None:
    if not shards or any(each is None or isinstance(each, Failure) for each in shards):
        return "shards that it lists are missing or cannot be read"
    ends = ((each.source.path, each.target.path) for each in shards if isinstance(each, Conversion))
    if any(os.path.basename(source) != os.path.basename(target) for source, target in ends):
        return "the shards that it lists get another format"
    return None


def _shards(step: Step) -> list[str]:
    """The paths in an index's `weight_map`. There are none if the step is for some other file."""
    if isinstance(step, Copy) and step.source.endswith(INDEX):
        with contextlib.suppress(TposeError):
            folder = os.path.dirname(step.source)
            names = read_index(Location(step.source))["weight_map"].values()
            return [os.path.normpath(os.path.join(folder, name)) for name in dict.fromkeys(names)]
    return []


def check_shards(step: Copy, failed: Collection[str]) -> None:
    """Refuse to write an index, if a shard of it is among the targets that have `failed`."""
    if missing := [path for path in step.shards or () if path in failed]:
        raise TposeError(
            f"{step.target} is not written, since it lists {listing(missing, 3)}.",
            "Run again once the shards can be written.",
        )


def rewritten(step: Copy) -> bytes:
    """The index of the shards in the target. If nothing in it changes, it keeps its bytes."""
    index = read_index(Location(step.source))
    shard_of, tensors = dict[str, str](), list[ArrayInfo]()
    for path in step.shards or ():
        with contextlib.closing(formats.open_source(Location(path), Reading())) as shard:
            arrays = shard.dataset.arrays
        own = os.path.relpath(path, os.path.dirname(step.target))
        for name, info in arrays.items():
            if (other := shard_of.setdefault(name, own)) != own:
                raise TposeError(
                    f"{step.target} is not written, since both {other} and {own} have {name}.",
                    "Give the tensors names that differ, or leave one out.",
                )
            tensors.append(info)
    new = {**index, "weight_map": dict(sorted(shard_of.items()))}
    if isinstance(metadata := index.get("metadata"), dict):
        sums = totals(tensors)
        new["metadata"] = {key: sums.get(key, value) for key, value in metadata.items()}
    with os_errors(f"read {step.source}"):
        is_same = new == index
        return (
            Path(step.source).read_bytes() if is_same else f"{json.dumps(new, indent=2)}\n".encode()
        )
