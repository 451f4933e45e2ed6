"""Voxel sizes and origins in HDF5 and Zarr, where the attributes of an imaging header hold them."""

from __future__ import annotations

from dataclasses import replace

from tpose.core.geometry import Geometry
from tpose.core.model import ArrayInfo, Dataset, Node
from tpose.core.placement import Placement
from tpose.metadata.fits.wcs import Wcs, parse_keyword
from tpose.metadata.headers.fields import same_size
from tpose.metadata.protocol import Change, Convention


class HeaderGeometry(Convention):
    def read(self, dataset: Dataset) -> Dataset:
        """A source gets back the sizes that its attributes hold."""
        changed: dict[str, Node] = {}
        for path, info in dataset.arrays.items():
            if recorded := _recorded(info):
                pairs = zip(info.geometry or recorded, recorded, strict=True)
                changed[path] = replace(
                    info, placement=Placement.aligned(tuple(own or other for own, other in pairs))
                )
        return dataset.updated(changed)

    def follow(self, change: Change, target: Dataset) -> Dataset:
        """A target that has only attributes does not lose the sizes that are in those."""
        if change.format.keeps_geometry or not change.format.keeps_attributes:
            return target
        changed: dict[str, Node] = {}
        for path, info in target.arrays.items():
            if info.geometry and (recorded := _recorded(info)):
                pairs = zip(info.geometry, recorded, strict=True)
                if all(given is None or same_size(given, own) for given, own in pairs):
                    changed[path] = replace(info, placement=None)
        return target.updated(changed)


def _recorded(info: ArrayInfo) -> Geometry | None:
    wcs = Wcs.find(info) if any(map(parse_keyword, info.attrs)) else None
    return wcs.geometry() if wcs else None
