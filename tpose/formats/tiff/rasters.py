"""Gives an array the tags by which GDAL knows its place on a map and the meaning of its bands."""

from __future__ import annotations

from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo
from tpose.formats.base import Losses
from tpose.formats.tiff.letters import MOST_SAMPLES
from tpose.formats.tiff.source import Series
from tpose.metadata.envi import convention as envi
from tpose.metadata.envi import meaning
from tpose.metadata.envi.fields import BAND, LINE, SAMPLE
from tpose.metadata.geotiff import gdal, place
from tpose.metadata.geotiff.convention import ORIENTATION, RPC
from tpose.metadata.maps import bands, geokeys
from tpose.metadata.maps.grid import Grid, map_axes, map_rows, off_the_map
from tpose.metadata.maps.pixels import RPC_NUMBERS, numbers_of
from tpose.metadata.tiff.pages import DESCRIPTION

OF_THE_PAGE = (*place.TAGS, RPC, ORIENTATION)
_OF_CF = ("units", "scale_factor", "add_offset")


def scene_axes(info: ArrayInfo) -> list[int]:
    """The axes of a map, or the lines and the samples of a scene that is on no map yet."""
    if set(info.names) == {BAND, LINE, SAMPLE} and not info.geometry:
        return [axis for axis, name in enumerate(info.names) if name != BAND]
    return map_axes(info)


def with_band_axis(info: ArrayInfo) -> ArrayInfo:
    """A map of three axes has the third as samples, which GDAL reads as bands, and not as pages.

    A TIFF's own pages stay pages, but files of one page each are stacked as bands.
    """
    axes = scene_axes(info)
    if info.ndim != 3 or axes not in ([0, 1], [1, 2]):
        return info
    band = 2 if axes == [0, 1] else 0
    series = Series.find(info)
    are_pages = band == 0 and series and not series.is_one_page and info.names[0] is not None
    if are_pages or info.shape[band] > MOST_SAMPLES:
        return info
    # A lone band is no sample, but GDAL calls it a band all the same.
    own = "S" if info.shape[band] > 1 else None if info.names[band] == BAND else info.names[band]
    names = {band: own} | ({} if info.geometry else dict(zip(axes, "YX", strict=True)))
    return replace(info, names=tuple(names.get(n, name) for n, name in enumerate(info.names)))


def with_tags(info: ArrayInfo, letters: str, is_plain: bool, losses: Losses) -> ArrayInfo:
    """The array with as much of its placement and quantity as tags can hold, moved into those."""
    page = letters.index("Y"), letters.index("X")
    band = letters.index("S") if "S" in letters else None
    info = meaning.without_modelled(info)
    grid = Grid.of(info, page)
    if grid and (place.page_of(info) != page or not Series.find(info)):
        names = {page[0]: "Y", page[1]: "X"}
        info = replace(info, names=tuple(names.get(n, own) for n, own in enumerate(info.names)))
    info = place.with_tags(info, page)
    if grid and grid.crs.definition and geokeys.DIRECTORY not in info.attrs:
        losses.metadata.append("the CRS")
    attrs = dict(info.attrs)
    if len(rpc := numbers_of(attrs.get(envi.RPC))) == RPC_NUMBERS and RPC not in attrs:
        attrs[RPC] = [-1.0, -1.0, *rpc.tolist()]  # its two errors are unknown
        del attrs[envi.RPC]
    if grid and isinstance(attrs.get("description"), str) and DESCRIPTION not in attrs:
        attrs[DESCRIPTION] = attrs.pop("description")
    info = replace(info, attrs=attrs)
    if is_plain or map_rows(info) or {gdal.METADATA, gdal.NODATA} & attrs.keys():
        info = _with_bands(info, band)
    return off_the_map(info)


def _with_bands(info: ArrayInfo, band: int | None) -> ArrayInfo:
    if info.dtype.kind not in "iufc" or (info.quantity and info.quantity.kind):
        return info
    info = gdal.with_tags(info, band, (gdal.METADATA, gdal.NODATA))
    attrs, missing = dict(info.attrs), info.quantity.missing if info.quantity else ()
    if not missing and str(attrs.get("_FillValue")) == "nan":
        attrs.setdefault(gdal.NODATA, "nan")
    said = [*_OF_CF] if any(bands.packing(info, band)) else []
    if gdal.NODATA in attrs:
        said += ["_FillValue", "missing_value"][: 1 if missing[1:] else 2]
    return replace(info, attrs={key: value for key, value in attrs.items() if key not in said})
