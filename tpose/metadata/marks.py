"""The table of conventions, with the marks by which a job is seen to need each.

Importing every convention takes longer than a small job does, and asking each one slows a join of
many files. So a convention is imported and asked only where a dataset has one of its marks, such
as the attribute `NX_class`. A mark may be too wide, which costs only time. It must never be too
narrow: without its marks, every method of a convention must do nothing.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

from tpose.core.capabilities import Capabilities
from tpose.core.model import ArrayInfo, Dataset, Extra, InStore, leaf
from tpose.metadata.protocol import AxisMaps, Change, Convention
from tpose.storage.locations import Location


class Marks:
    """What some datasets show at a glance, and what a job does to them, if that is known yet."""

    def __init__(
        self, *datasets: Dataset, axis_maps: AxisMaps | None = None, change: Change | None = None
    ) -> None:
        self.keys: set[str] = set()  # of attributes
        self.axes: set[str | None] = set()
        self.nodes: set[str] = set()  # their names, without the groups around them
        self.arrays: list[ArrayInfo] = []
        self.has_extras = False
        for dataset in datasets:
            for path, node in dataset.nodes.items():
                self.nodes.add(leaf(path))
                if isinstance(node, Extra):
                    self.has_extras = True
                    continue
                self.keys.update(node.attrs)
                if isinstance(node, ArrayInfo):
                    self.arrays.append(node)
                    self.axes.update(node.names)
        self.has_several = any(len(each.nodes) > 2 for each in datasets)
        self.axis_maps, self.change = change.axis_maps if change else axis_maps or {}, change

    def has_key(self, *keys: str) -> bool:
        """Whether any node has one of these attributes."""
        return not self.keys.isdisjoint(keys)


def asks_for_image(file_format: Capabilities, target: Location) -> bool:
    """Whether a target's name asks for OME-Zarr."""
    is_named = target.path.lower().endswith(".ome.zarr")
    return is_named and file_format.has_json_attributes and not target.name


def _labels(marks: Marks) -> bool:
    is_described = any(each.quantity or any(each.scales or ()) for each in marks.arrays)
    return bool(marks.keys) or any(marks.axes) or is_described


def _tiff_tags(marks: Marks) -> bool:
    """The axis S holds a picture's samples."""
    others = "GDAL_METADATA", "GDAL_NODATA", "Orientation", "ExtraSamples", "NewSubfileType"
    has_tags = any(key.endswith("Tag") for key in marks.keys)
    return has_tags or marks.has_key(*others) or "S" in marks.axes


def _fits_keywords(marks: Marks) -> bool:
    """Keywords are in capitals. A table that is copied may refer to pixels."""
    has_tables = marks.has_extras and bool(marks.change and marks.change.format.holds_tables)
    return has_tables or any(map(str.isupper, marks.keys))


def _envi_fields(marks: Marks) -> bool:
    fields = "map info", "band names", "wavelength units", "data gain values", "data offset values"
    return marks.has_key(*fields) or not marks.axes.isdisjoint(("band", "line", "sample"))


def _ome(marks: Marks) -> bool:
    """An array in a store may be a level of an image above it."""
    return (
        marks.has_key("ome", "multiscales")
        or not marks.nodes.isdisjoint(("OME", "METADATA.ome.xml"))
        or any(map(InStore.find, marks.arrays))
        or bool(marks.change and asks_for_image(marks.change.format, marks.change.location))
    )


def _maps(marks: Marks) -> bool:
    is_on_map = any(each.placement and each.placement.in_frame("map") for each in marks.arrays)
    return is_on_map or marks.has_key("grid_mapping")


def _sizes(marks: Marks) -> bool:
    return marks.has_key("element_size_um") or any(each.placement for each in marks.arrays)


@functools.cache
def _loaded(module: str, name: str) -> Convention:
    found: Convention = getattr(importlib.import_module(f"tpose.metadata.{module}"), name)()
    return found


def _row(module: str, name: str, is_marked: Callable[[Marks], Any]) -> Row:
    return lambda marks: _loaded(module, name) if is_marked(marks) else None


Row = Callable[[Marks], Convention | None]
"""Gives its convention, if the marks call for it."""

# `Unknown` is last, because it warns of whatever the others have left.
CONVENTIONS: tuple[Row, ...] = (
    _row("bins", "Bins", lambda m: any(e.is_binned or e.reduction for e in m.axis_maps.values())),
    _row("cf.convention", "CF", _labels),
    _row("nexus.convention", "NeXus", lambda m: m.has_key("NX_class")),
    _row("records", "Records", lambda m: m.has_key("channel_metadata", "plane_metadata")),
    _row("geotiff.convention", "GeoTiff", _tiff_tags),
    _row("sidecars.convention", "Sidecars", lambda m: any(each.sidecars for each in m.arrays)),
    _row("nifti.convention", "Nifti", lambda m: m.has_key("nifti_axes")),
    _row("mrc.convention", "Mrc", lambda m: m.has_key("mrc_axes")),
    _row("fits.convention", "Fits", _fits_keywords),
    _row("envi.convention", "Envi", _envi_fields),
    _row("ome.convention", "OmeZarr", _ome),
    _row("maps.cf", "GridMappings", _maps),
    _row("hyperspy", "HyperSpy", lambda m: "axis-0" in m.nodes),
    _row("data_exchange", "DataExchange", lambda m: "implements" in m.keys | m.nodes),
    _row("axis_attributes", "AxisAttributes", _labels),
    _row("voxel_sizes", "VoxelSizes", _sizes),
    _row("unknown.convention", "Unknown", lambda m: m.change and (m.keys or m.has_several)),
)
