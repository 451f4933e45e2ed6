"""Reads TIFF's tags into an array's placement and quantity, and writes them from those.

What is in neither follows by itself: ground control points, RPCs, the orientation, the meaning of
each sample, and GDAL's other items about a band. A mask takes the order of its picture.
"""

from __future__ import annotations

from typing import Any

from tpose.axes.axis_map import AxisMap
from tpose.core.errors import listing
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo, Dataset, Details, Node
from tpose.core.positions import Binned, entries_at, takes_all
from tpose.core.relations import Family, Relations
from tpose.metadata.geotiff import gdal, place
from tpose.metadata.maps import geokeys
from tpose.metadata.maps.grid import map_rows, page_names
from tpose.metadata.maps.joining import Pieces
from tpose.metadata.maps.pixels import RPC_NUMBERS, PageChange, numbers_of
from tpose.metadata.protocol import Change, Convention, JoinedAxes, JoinedMetadata

RPC, ORIENTATION, SUBFILE_TYPE, MASK = "RPCCoefficientTag", "Orientation", "NewSubfileType", "MASK"
EXTRA_SAMPLES = "ExtraSamples"
"""The meaning of every sample, as in ["RED", "GREEN", "BLUE", "UNSPECIFIED"]."""

RGB, ALPHA = ("RED", "GREEN", "BLUE"), "UNASSALPHA"

_TAGS = frozenset((*place.TAGS, gdal.METADATA, gdal.NODATA, RPC, ORIENTATION, EXTRA_SAMPLES))


class Picture(Details):
    """The details of a TIFF's array. Samples in the order RGB or RGBA are not listed in a tag."""

    is_rgb: bool = False

    def retyped(self) -> Details:
        return self


class GeoTiff(Convention):
    def read(self, dataset: Dataset) -> Dataset:
        changed: dict[str, Node] = {}
        fixed: set[str] = set()
        picture, masks = None, list[tuple[str, str]]()
        for path, info in dataset.arrays.items():
            if not is_mask(info):
                picture = path
            elif picture is not None:
                masks.append((picture, path))
            if _has_tags(info):
                grid, page = place.grid_in(info.attrs), place.page_of(info)
                if grid and page and not map_rows(info):
                    info = grid.given_to(info, page)
                changed[path] = gdal.read(info)
                fixed |= page_names(info) if grid or _of_pixels(info) else set()
        if masks or fixed:
            families = tuple(Family("a mask", (mask,), like=picture) for picture, mask in masks)
            describers = frozenset(mask for _, mask in masks)
            dataset = dataset.related(
                Relations(
                    families=families,
                    needs=tuple(masks),
                    describers=describers,
                    fixed_axes=frozenset(fixed),
                )
            )
        return dataset.updated(changed)

    def join(self, first: Dataset, axes: JoinedAxes) -> JoinedMetadata | None:
        pages = {p: place.page_of(info) for p, info in first.arrays.items() if _has_tags(info)}
        restored = {path: _to_restore(first.arrays[path]) for path in pages}
        return Pieces(pages, axes, without_modelled, _of_pixels, restored) if pages else None

    def follow(self, change: Change, target: Dataset) -> Dataset:
        changed: dict[str, Node] = {}
        for path, axis_map in change.axis_maps.items():
            if not _has_tags(info := _with_sample_meanings(change.source.arrays[path], axis_map)):
                continue
            change.settle(path, [*_TAGS, SUBFILE_TYPE])
            result = target.arrays[change.paths[path]]
            if axis_map.changes:
                tags = _followed(info, axis_map, place.page_of(result))
                if void := [tag for tag, value in tags.items() if value is None]:
                    change.warn(f"{listing(void)} cannot follow the axes, and is left out.")
                result = _with_other_items(result.with_attrs(tags), info, axis_map)
            if place.grid_in(info.attrs):
                result = place.with_tags(result, place.page_of(result))
            axis = gdal.band_axis(result, has_several=True)
            changed[change.paths[path]] = gdal.with_tags(result, axis, list(info.attrs))
        return target.updated(changed)


def is_mask(info: ArrayInfo) -> bool:
    """Whether an array says which pixels of the picture before it are valid."""
    return isinstance(kind := info.attrs.get(SUBFILE_TYPE), str) and kind == MASK


def _with_sample_meanings(info: ArrayInfo, axis_map: AxisMap) -> ArrayInfo:
    """A picture that lists its samples, if a cut would make alpha pass for a colour or the reverse.

    The colours may change places among themselves, since that is how BGR is turned into RGB.
    """
    picture = Picture.find(info)
    if not (picture and picture.is_rgb and "S" in info.names) or EXTRA_SAMPLES in info.attrs:
        return info
    axis = info.names.index("S")
    meanings = [*RGB, ALPHA][: info.shape[axis]]
    if len(meanings) < info.shape[axis] or axis in axis_map.regrouped_axes:
        return info
    taken = entries_at(meanings, axis_map.positions(info.shape)[axis]) or ()
    if len(taken) < 2 or all((each == ALPHA) == (n == 3) for n, each in enumerate(taken)):
        return info
    return info.with_attrs({EXTRA_SAMPLES: meanings})


def _has_tags(info: ArrayInfo) -> bool:
    found = _TAGS.intersection(info.attrs)
    # Other programs have attributes called Orientation too.
    return bool(found) and (found != {ORIENTATION} or {"X", "Y"} <= set(info.names))


def without_modelled(info: ArrayInfo) -> ArrayInfo:
    """The array without the tags that its placement, its quantity or its values repeat."""
    if gdal.items_in(info.attrs) is not None:
        info = gdal.with_items(info, (i for i in gdal.other_items(info) if not i.is_statistic))
    gone = (gdal.NODATA, *(place.TAGS if map_rows(info) else ()))
    return info.without_attrs(gone)


def _of_pixels(info: ArrayInfo) -> list[str]:
    """The tags that count rows and columns, and are not in the placement."""
    has_points = place.TIEPOINTS in info.attrs and not map_rows(info)
    return [tag for tag in (RPC, ORIENTATION) if tag in info.attrs] + [place.TIEPOINTS] * has_points


def _to_restore(info: ArrayInfo) -> dict[str, Any]:
    """The tags of a join's first source, but none of GDAL's items, which are about it alone."""
    tags = {key: value for key, value in info.attrs.items() if key in (*place.TAGS, gdal.NODATA)}
    return tags | ({gdal.METADATA: "<GDALMetadata/>"} if gdal.METADATA in info.attrs else {})


def _followed(info: ArrayInfo, axis_map: AxisMap, new_page: Any) -> dict[str, Any]:
    """The new value of each tag that is in no model, or None for one that is void."""
    page = place.page_of(info)
    change = PageChange.of(info, axis_map, page)
    if change and {axis_map.sources[axis] for axis in new_page or ()} != set(page or ()):
        change = None
    tags: dict[str, Any] = {}
    for tag in () if change and change.is_nothing else _of_pixels(info):
        numbers, tags[tag] = numbers_of(info.attrs[tag]), None
        if change and tag == ORIENTATION and len(numbers) == 1:
            tags[tag] = change.orientation(numbers[0])
        elif change and tag == RPC and len(numbers) == 2 + RPC_NUMBERS:  # two errors come first
            tags[tag] = [*numbers[:2].tolist(), *change.rpc(numbers[2:]).tolist()]
        elif change and tag == place.TIEPOINTS and len(numbers) % 6 == 0:
            centre = 0 if geokeys.is_point(geokeys.keys_of(info.attrs)) else 0.5
            tags[tag] = change.points(numbers.reshape(-1, 6), centre).ravel().tolist()
    meanings = info.attrs.get(EXTRA_SAMPLES)
    if "S" in info.names and not isinstance(meanings, str) and hasattr(meanings, "__len__"):
        axis, listed = info.names.index("S"), list(map(str, info.attrs[EXTRA_SAMPLES]))
        fits = len(listed) == info.shape[axis] and axis not in axis_map.regrouped_axes
        taken = axis_map.positions(info.shape)[axis]
        tags[EXTRA_SAMPLES] = entries_at(listed, taken) if fits else None
    return tags


def _with_other_items(result: ArrayInfo, info: ArrayInfo, axis_map: AxisMap) -> ArrayInfo:
    """GDAL's items follow their bands. Statistics hold only while a band keeps all its pixels."""
    if not (items := gdal.items_in(info.attrs)):
        return result
    axis = gdal.band_axis(info, has_several=any(item.sample for item in items))
    positions, lengths = axis_map.positions(info.shape), axis_map.selected_shape(info.shape)
    taken = range(1) if axis is None else positions[axis]
    others = (n for n in range(info.ndim) if n != axis)
    is_whole = all(
        lengths[n] == info.shape[n] and takes_all(positions[n], lengths[n]) for n in others
    )
    places: dict[int, list[int]] = {}
    if not isinstance(taken, Binned) and axis not in axis_map.regrouped_axes:
        for new, band in enumerate(taken):
            places.setdefault(band, []).append(new)
    kept = [
        replace(item, sample=new)
        for item in items
        if is_whole or not item.is_statistic
        for new in ([None] if item.sample is None else places.get(item.sample, []))
    ]
    return result if kept == items else gdal.with_items(result, kept)
