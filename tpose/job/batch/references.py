"""Warns of a file that is copied as it is, though the job changes what it holds or refers to."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence

from tpose.core.errors import listing
from tpose.job.batch.steps import Conversion, Copy, Step

_PYTORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin")


def stale_checkpoints(steps: Sequence[Step]) -> Iterator[str]:
    """The warning for PyTorch's files that cannot be read, and may hold the same weights."""
    if any(isinstance(step, Conversion) for step in steps) and (
        paths := [step.source for step in steps if isinstance(step, Copy) and _is_pytorch(step)]
    ):
        yield f"PyTorch files with no tensors that tpose reads are only copied: {listing(paths)}."


def _is_pytorch(copy: Copy) -> bool:
    """It is a zip file that begins with `data.pkl` or, from before PyTorch 1.6, a pickle."""
    if not copy.holds_arrays and copy.source.lower().endswith(_PYTORCH_SUFFIXES):
        with contextlib.suppress(OSError), open(copy.source, "rb") as file:
            start = file.read(512)
            return start.startswith(b"\x80\x02") or (start[:2] == b"PK" and b"data.pkl" in start)
    return False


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
