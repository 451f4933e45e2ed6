"""What the conventions share whose attributes are the fixed fields of an imaging header."""

from __future__ import annotations

from abc import abstractmethod
from typing import Generic, TypeVar

from tpose.axes.axis_map import AxisMap
from tpose.core.errors import Warn
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo, Dataset, Node
from tpose.core.placement import Placement
from tpose.metadata.headers.fields import Header
from tpose.metadata.protocol import Change, Convention

H = TypeVar("H", bound=Header)


class HeaderConvention(Convention, Generic[H]):
    """Finds a header in the attributes of any array, and replaces it by the target's."""

    kind: type[H]

    @abstractmethod
    def followed(
        self, header: H, info: ArrayInfo, axis_map: AxisMap, result: ArrayInfo, warn: Warn
    ) -> H:
        """The header of the `result` that `axis_map` makes of `info`. It may change nothing."""

    def read(self, dataset: Dataset) -> Dataset:
        """An array that has a placement keeps it, as a joined one has that of all its sources."""
        changed: dict[str, Node] = {}
        for path, info in dataset.arrays.items():
            own = info.placement or Placement(info.ndim)
            if not own.rows and (header := self.kind.find(info)) and (found := header.placement()):
                changed[path] = replace(info, placement=replace(own, rows=found.rows))
        return dataset.updated(changed)

    def follow(self, change: Change, target: Dataset) -> Dataset:
        changed: dict[str, Node] = {}
        keys = self.kind.keys()
        for path, axis_map in change.axis_maps.items():
            info, warn = change.source.arrays[path], warning_about(path, change)
            if (header := self.kind.find(info)) is None:
                if axis_map.changes and f"{self.kind.PREFIX}axes" in info.attrs:
                    warn(f"the attributes {self.kind.PREFIX}* are malformed, and left as they are.")
                    change.settle(path, keys)
                continue
            array = target.arrays[change.paths[path]]
            # A target with no place for the header names all of it as left out.
            is_held = change.format.keeps_attributes or f"{change.format.name}_" == self.kind.PREFIX
            header = self.followed(header, info, axis_map, array, warn if is_held else _ignore)
            change.settle(path, keys)
            changed[change.paths[path]] = array.without_attrs(keys).with_attrs(header.attributes())
        return target.updated(changed)


def _ignore(message: str) -> None:
    pass


def warning_about(path: str, change: Change) -> Warn:
    """Warnings about one node, which name it if the source has several arrays."""
    prefix = f"{path}: " if path and len(change.axis_maps) > 1 else ""
    return lambda message: change.warn(prefix + message)


def regrouped(axes: tuple[int, ...], axis_map: AxisMap) -> set[int]:
    """The header's axes that are split or merged, as opposed to kept whole or dropped."""
    return {axes[axis] for axis in axis_map.regrouped_axes} - {0}
