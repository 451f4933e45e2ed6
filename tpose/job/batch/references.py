"""Warns of a file that is copied as it is, though it refers to files that the job changes.

A checkpoint's index lists the shard of each tensor, and an HDF5 virtual dataset maps the axes of
arrays in other files. Neither is rewritten.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping, Sequence

from tpose.core.errors import listing
from tpose.core.sizes import MIB
from tpose.job.batch.steps import Conversion, Copy, Step

_INDEX = ".index.json"
_LARGEST_INDEX = 32 * MIB  # a model of 100,000 tensors has one of 10 MiB


def stale_indexes(steps: Sequence[Step], left_out: Sequence[str]) -> Iterator[str]:
    """The warnings for indexes whose shards are renamed, cut, unpacked or `left_out`."""
    changes = dict.fromkeys(left_out, "are left out")
    for step in (step for step in steps if isinstance(step, Conversion)):
        request = step.options.request
        if os.path.basename(step.source.path) != os.path.basename(step.target.path):
            changes[step.source.path] = "get another suffix"
        elif request.leaves_out or request.cuts:
            changes[step.source.path] = "may lose tensors or values"
        elif request.naming:
            changes[step.source.path] = "have tensors with new names"
    for copy in (step for step in steps if changes and isinstance(step, Copy)):
        if changed := [path for path in _shards(copy) if path in changes]:
            how = " or ".join(dict.fromkeys(changes[path] for path in changed))
            yield (
                f"{copy.target} is copied as it is, but lists shards that {how}: "
                f"{listing(changed, 3)}. Update it before loading the checkpoint."
            )


def _shards(copy: Copy) -> list[str]:
    """The paths in an index's `weight_map`. There are none if it is some other file."""
    if not copy.source.endswith(_INDEX) or copy.nbytes > _LARGEST_INDEX:
        return []
    try:
        with open(copy.source, "rb") as file:
            names = dict.fromkeys(json.load(file)["weight_map"].values())
        return [os.path.join(os.path.dirname(copy.source), name) for name in names]
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return []


def stale_mappings(steps: Sequence[Step], drawn_from: Mapping[str, list[str]]) -> Iterator[str]:
    """The warnings for copies that have a converted file among those in `drawn_from`."""
    conversions = (step for step in steps if drawn_from and isinstance(step, Conversion))
    converted = {os.path.realpath(step.source.path): step.source.path for step in conversions}
    for step in (step for step in steps if isinstance(step, Copy)):
        paths = map(os.path.realpath, drawn_from.get(step.source, ()))
        if changed := [converted[path] for path in paths if path in converted]:
            yield (
                f"{step.target} is copied as it is, but takes its values from files that are "
                f"converted ({listing(changed, 3)}), so it may show wrong ones. Convert "
                f"{step.source} by itself."
            )
