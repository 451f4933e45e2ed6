"""A file beside a source that describes its array, as `dwi.bvec` does for `dwi.nii.gz`.

`formats/sidecars.py` finds such files, and `metadata/sidecars` makes their content follow the
axes. `job/sidecars.py` guards the files beside a target, and `publish/pairs.py` publishes them.
"""

from __future__ import annotations

import os
from dataclasses import field

from tpose.core.frozen import frozen


@frozen
class Sidecar:
    """One such file or, for a join, those of all sources under one pattern."""

    pattern: str  # its name, from that of the array's file: "{stem}.bvec" or "{name}.ovr"
    kind: str  # what it holds, such as "gradients"
    path: str
    content: bytes | None = field(repr=False)  # None if it is not read, and can only be copied
    joined_axis: int | None = None
    # For each source of a join, its file if it has one, and its length along the joined axis.
    parts: tuple[tuple[Sidecar | None, int], ...] = ()
    url: str = field(default="", repr=False)  # of a remote one, with the secrets that `path` lacks


def path_beside(path: str, pattern: str) -> str:
    """Beside `a.nii.gz`, "{stem}.bvec" is `a.bvec`. Beside `A.TIF`, there may be `A.TFW`."""
    stem, suffix = os.path.splitext(path[:-3] if path.lower().endswith(".gz") else path)
    names = {"stem": stem, "name": path}
    base, _, own = pattern[1:].partition("}")
    if suffix.isupper() and os.path.lexists(upper := names[base] + own.upper()):
        return upper
    return names[base] + own
