"""What the conventions share whose attributes are the fixed fields of an imaging header."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import replace
from typing import Any, Generic, TypeVar

from tpose.axes.axis_map import AxisMap
from tpose.core.geometry import Geometry
from tpose.core.headers.fields import Header, same_size
from tpose.core.model import ArrayInfo, Dataset, Node
from tpose.datasets.conventions.protocol import Change, Convention
from tpose.formats.base import Warn

H = TypeVar("H", bound=Header)


class HeaderConvention(Convention, Generic[H]):
    """Finds a header in the attributes of any array, and replaces it by the target's."""

    kind: type[H]

    @abstractmethod
    def followed(self, header: H, info: ArrayInfo, how: AxisMap, warn: Warn) -> H:
        """The header after `how`, which may change nothing. `info` is the source's array."""

    def with_names(self, dataset: Dataset) -> Dataset:
        """An array in HDF5 or Zarr gets back the voxel sizes that its attributes hold."""
        found = ((path, info, self.kind.find(info)) for path, info in dataset.arrays.items())
        return dataset.updated(
            {path: with_default_geometry(info, h.geometry()) for path, info, h in found if h}
        )

    def follow(self, change: Change, target: Dataset) -> Dataset:
        changed: dict[str, Node] = {}
        keys = self.kind.keys()
        for path, how in change.hows.items():
            info, warn = change.source.arrays[path], warning_about(path, change)
            if (header := self.kind.find(info)) is None:
                if how.changes and f"{self.kind.PREFIX}axes" in info.attrs:
                    warn(f"the attributes {self.kind.PREFIX}* are malformed, and left as they are.")
                    change.settle(path, keys)
                continue
            header = self.followed(header.with_geometry(info.geometry), info, how, warn)
            change.settle(path, keys)
            array = target.arrays[change.paths[path]]
            others = {key: value for key, value in array.attrs.items() if key not in keys}
            attrs = others | header.attributes()
            changed[change.paths[path]] = with_header(array, attrs, header.geometry(), change)
        return target.updated(changed)


def warning_about(path: str, change: Change) -> Warn:
    """Warnings about one node, which name it if the source has several arrays."""
    prefix = f"{path}: " if path and len(change.hows) > 1 else ""
    return lambda message: change.warn(prefix + message)


def with_default_geometry(info: ArrayInfo, defaults: Geometry | None) -> ArrayInfo:
    """The array with these samplings for the axes that have none."""
    if not defaults:
        return info
    pairs = zip(info.geometry or defaults, defaults, strict=True)
    return replace(info, geometry=tuple(own or default for own, default in pairs))


def with_header(
    array: ArrayInfo, attrs: dict[str, Any], recorded: Geometry | None, change: Change
) -> ArrayInfo:
    """A target's array with new attributes. Sizes that are `recorded` in those are not lost."""
    in_attributes = change.format.keeps_attributes and not change.format.keeps_geometry
    if in_attributes and array.geometry and recorded:
        pairs = zip(array.geometry, recorded, strict=True)
        if all(given is None or same_size(given, own) for given, own in pairs):
            return replace(array, attrs=attrs, geometry=None)
    return replace(array, attrs=attrs)


def regrouped(axes: tuple[int, ...], how: AxisMap) -> set[int]:
    """The header's axes that are split or merged, as opposed to kept whole or dropped."""
    kept = {axis for axis in how.sources if axis is not None}
    return {axes[axis] for axis in how.part_sources if axis is not None and axis not in kept} - {0}
