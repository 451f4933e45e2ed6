"""Reads and joins sidecars, and gives the content that each has beside a result.

A new kind is a function in `_KINDS`, and its file's name in `formats/sidecars.py`.
"""

from __future__ import annotations

from collections.abc import Callable

from tpose.core.encoding import encode_text
from tpose.core.frozen import replace
from tpose.core.model import Dataset
from tpose.core.sidecar import Sidecar
from tpose.metadata.protocol import Convention, JoinedAxes, JoinedMetadata
from tpose.metadata.sidecars import scans, tilts, world
from tpose.metadata.sidecars.following import CannotFollowError, Following

# Each gives the new text, or None if the file holds as it is.
_KINDS: dict[str, Callable[[Following], str | None]] = {
    "gradients": scans.gradients,
    "b-values": scans.b_values,
    "bids": scans.bids,
    "world": world.world,
    "projection": world.projection,
    "tilts": tilts.angles,
    "sections": tilts.sections,
}
IN_PLACEMENT = ("world", "projection")
"""The kinds that say nothing beyond the placement, which any format may hold in its own way."""


class Sidecars(Convention):
    def read(self, dataset: Dataset) -> Dataset:
        arrays = dataset.arrays.items()
        return dataset.updated({path: world.placed(info) for path, info in arrays if info.sidecars})

    def join(self, first: Dataset, axes: JoinedAxes) -> JoinedMetadata | None:
        path = next((path for path in axes if first.arrays[path].sidecars), None)
        return None if path is None else _Joined(path, first, axes[path])


class _Joined(JoinedMetadata):
    """Keeps each source's files. Each kind joins them, since only it knows its own axis."""

    def __init__(self, path: str, first: Dataset, axis: int | None) -> None:
        self._path, self._axis, self._first = path, axis, first.arrays[path]
        self._sources: list[tuple[dict[str, Sidecar], int]] = []

    def add(self, dataset: Dataset) -> None:
        info = dataset.arrays.get(self._path) or next(iter(dataset.arrays.values()))
        # A part that lacks the joined axis is one step along it.
        has_axis = self._axis is not None and self._axis < info.ndim
        length = info.shape[self._axis or 0] if has_axis else 1
        self._sources.append(({each.pattern: each for each in info.sidecars}, length))

    def hidden(self, dataset: Dataset) -> Dataset:
        arrays = dataset.arrays.items()
        return dataset.updated(
            {n: replace(info, sidecars=()) for n, info in arrays if info.sidecars}
        )

    def joined(self, first: Dataset) -> Dataset:
        sidecars = tuple(
            replace(
                each,
                joined_axis=self._axis or 0,
                parts=tuple((files.get(each.pattern), length) for files, length in self._sources),
            )
            for each in self._first.sidecars
        )
        return first.updated({self._path: replace(first.arrays[self._path], sidecars=sidecars)})


def followed(job: Following) -> Sidecar:
    """The sidecar as it is to lie beside the result. Raises `CannotFollowError`."""
    sidecar, source = job.sidecar, job.source
    is_moved = job.axis_map.changes or sidecar.parts or source.placement != job.result.placement
    if sidecar.kind not in _KINDS and (is_moved or source.changed or job.result.changed):
        raise CannotFollowError("tpose cannot rewrite it for the result")
    if not is_moved or (text := _KINDS[sidecar.kind](job)) is None:
        return replace(sidecar, parts=())
    if not sidecar.parts and encode_text(text).split() == (sidecar.content or b"").split():
        return sidecar
    return replace(sidecar, content=encode_text(text), parts=())
