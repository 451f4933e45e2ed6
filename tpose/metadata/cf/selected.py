"""A job's cuts by the names of dimensions, which is how CF relates one axis to another."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from tpose.core.model import Dataset, ancestors, parent
from tpose.core.positions import Positions
from tpose.core.relations import Taken

if TYPE_CHECKING:
    from tpose.metadata.protocol import AxisMaps


class Selected:
    """What is taken along each dimension of one group, to which a convention may add."""

    def __init__(self, dataset: Dataset, axis_maps: AxisMaps, group: str) -> None:
        self.lengths: dict[str, int] = {}
        self.taken: dict[str, Taken] = {}  # only for those that are cut, flipped or dropped
        self.regrouped: set[str] = set()  # split or merged
        self._axes: dict[str, list[tuple[str, int]]] = {}
        self._added: list[str] = []
        own = (path for path in dataset.arrays if parent(path) == group)
        below = (path for path in dataset.arrays if group in ancestors(path))
        for path in dict.fromkeys([*own, *below]):
            info, axis_map = dataset.arrays[path], axis_maps.get(path)
            for axis, (name, length) in enumerate(zip(info.names, info.shape, strict=True)):
                if not name or self.lengths.setdefault(name, length) != length:
                    continue
                self._axes.setdefault(name, []).append((path, axis))
                if axis_map is None or not axis_map.changes:
                    continue
                positions = axis_map.positions(info.shape)[axis]
                if axis in axis_map.regrouped_axes or any(axis_map.part_cuts[axis : axis + 1]):
                    self.regrouped.add(name)
                elif axis not in axis_map.sources:
                    self.taken[name] = positions[0] if isinstance(positions, range) else positions
                elif positions != range(length):
                    self.taken[name] = positions

    def is_changed(self, name: str) -> bool:
        """Whether the positions along a dimension are no longer those of the source."""
        return name in self.taken or name in self.regrouped

    def positions(self, name: str) -> Positions:
        """Those that are taken, also if an integer drops the dimension."""
        taken = self.taken.get(name, range(self.lengths[name]))
        return range(taken, taken + 1) if isinstance(taken, int) else taken

    def add(self, name: str, taken: Taken) -> None:
        """Cut a dimension as another's cut implies, unless the job has a cut for it already."""
        if name in self.lengths and name not in self.taken and taken != range(self.lengths[name]):
            self.taken[name] = taken
            self._added.append(name)

    def added(self) -> Iterator[tuple[str, int, Taken]]:
        """Each axis of an array that `add` has cut."""
        return ((*axis, self.taken[name]) for name in self._added for axis in self._axes[name])
