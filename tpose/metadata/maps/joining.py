"""What a join does with the fields of a raster's header that it does not compare by itself."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo, Dataset, Node, Opaque
from tpose.metadata.protocol import JoinedAxes, JoinedMetadata

_Edit = Callable[[ArrayInfo], ArrayInfo]


class Pieces(JoinedMetadata):
    """Fields that count pixels, such as RPCs, hold for a join only if all sources have the same.

    Otherwise they become `Opaque`, so that the target names them as left out. The fields that
    the placement and the quantity repeat are hidden while sources are compared. They are then
    `restored`, so that the convention finds them and writes them anew.
    """

    def __init__(
        self,
        pages: Mapping[str, tuple[int, int] | None],
        axes: JoinedAxes,
        unmodelled: _Edit,
        of_pixels: Callable[[ArrayInfo], list[str]],
        restored: Mapping[str, Mapping[str, object]],
    ) -> None:
        self._paths = [path for path in pages if path in axes]
        self._mosaics = {path for path in self._paths if axes[path] in (pages[path] or ())}
        self._unmodelled, self._of_pixels, self._restored = unmodelled, of_pixels, restored
        self._fields: dict[str, dict[str, object]] = {}
        self._void: dict[str, set[str]] = {path: set() for path in self._paths}

    def add(self, dataset: Dataset) -> None:
        for path in filter(dataset.arrays.__contains__, self._paths):
            info = dataset.arrays[path]
            own = {key: np.ravel(info.attrs[key]).tolist() for key in self._of_pixels(info)}
            first = self._fields.setdefault(path, dict(own))
            self._void[path] |= {
                key
                for key in own.keys() | first.keys()
                if path in self._mosaics or own.get(key) != first.get(key)
            }

    def hidden(self, dataset: Dataset) -> Dataset:
        paths = filter(dataset.arrays.__contains__, self._paths)
        return dataset.updated({path: self._unmodelled(dataset.arrays[path]) for path in paths})

    def joined(self, first: Dataset) -> Dataset:
        changed: dict[str, Node] = {}
        for path in filter(first.arrays.__contains__, self._paths):
            info, void = first.arrays[path], dict.fromkeys(sorted(self._void[path]), Opaque())
            changed[path] = replace(info, attrs={**self._restored[path], **info.attrs, **void})
        return first.updated(changed)
