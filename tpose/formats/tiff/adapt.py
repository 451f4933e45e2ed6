"""Chooses a target's flavour, and turns each array's metadata into keywords for tifffile."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tpose.axes.names import describe
from tpose.core import extras
from tpose.core.box import Shape
from tpose.core.errors import TposeError, UsageError, brief
from tpose.core.frozen import frozen, replace
from tpose.core.model import ArrayInfo, Compression, Dataset, Details, Group
from tpose.core.options import AXES, CHUNKS
from tpose.core.sizes import KIB
from tpose.formats.adapting import (
    cast_or_write,
    check_codec,
    fallback_codec,
    has_telling_fill,
    lose_attributes,
    values_only,
)
from tpose.formats.base import Losses
from tpose.formats.tiff import rasters, tags
from tpose.formats.tiff.letters import letters_for, misnamed, page_letters, suits_imagej
from tpose.formats.tiff.pages import LENGTH, WIDTH, Frame
from tpose.formats.tiff.source import Series
from tpose.metadata.geotiff import place
from tpose.metadata.geotiff.convention import EXTRA_SAMPLES, RGB, SUBFILE_TYPE, is_mask
from tpose.metadata.imaging import Kind, axis_kinds
from tpose.metadata.maps.grid import map_rows, off_the_map
from tpose.metadata.ome import xml
from tpose.metadata.tiff import imagej
from tpose.metadata.tiff.pages import COLOUR_MAP, DESCRIPTION, Wanted
from tpose.metadata.tiff.resolution import pixels_per_unit
from tpose.storage.options import Storage

PLAIN, IMAGEJ, OME = "plain", "ImageJ", "OME"
_OME_TYPES = ("b1", "i1", "i2", "i4", "u1", "u2", "u4", "f4", "f8", "c8", "c16")
_TYPES = (*_OME_TYPES, "i8", "u8", "f2")
_STRIP_BYTES = 256 * KIB
_MASK = 4  # the bit of NewSubfileType
_TILE_STEP = 16  # the sides of a tile are multiples of this
_SAMPLES_OF = {"MINISWHITE": (1,), "SEPARATED": (4, 5), "CIELAB": (3,), "YCBCR": (3,)}


@frozen
class PageLayout(Details):
    """How an array of a target is written."""

    flavour: str
    keywords: dict[str, Any]  # for `TiffWriter.write`
    frame: Frame
    segment: Shape | None  # a strip or a tile; None if the values are one run of bytes
    spooled: bool = False  # whether the file is put together only once all its values are there


def adapt(dataset: Dataset, storage: Storage, losses: Losses, *, is_ome: bool) -> Dataset:
    """See `Format.adapt`. The details of each array are its `PageLayout`."""
    check_codec(storage, "TIFF", "zstd")
    others = {name: node for name, node in dataset.nodes.items() if name not in dataset.arrays}
    values_only(Dataset(dataset.format, others), "TIFF", losses, fortran=False)
    orders = (info.dtype.str[0] for info in dataset.arrays.values() if info.dtype.itemsize > 1)
    byte_order: Any = next(orders, "<")
    nodes: dict[str, Any] = {"": Group()} if len(dataset.arrays) > 1 else {}
    picture: Frame | None = None
    for name, info in dataset.arrays.items():
        _check_fits(info, name * (len(dataset.arrays) > 1), is_ome)
        of = f" of {name}" if len(dataset.arrays) > 1 else ""
        info = info if is_ome else rasters.with_band_axis(info)
        is_alone = len(dataset.arrays) == 1
        flavour, letters = _flavour(info, is_ome=is_ome, is_alone=is_alone)
        info = rasters.with_tags(info, letters, flavour == PLAIN, losses)
        wanted = Wanted(info, letters, dict(info.attrs), losses, of)
        frame, mask = _frame(info.shape, letters), {}
        fits_picture = picture is not None and info.shape == picture.page[LENGTH : WIDTH + 1]
        if is_mask(info) and fits_picture and flavour == PLAIN and info.dtype.kind == "b":
            mask = {"photometric": "mask", "subfiletype": _MASK}
            del wanted.attrs[SUBFILE_TYPE]
        keywords, picture = _keywords(wanted, flavour) | mask, frame
        codec = _codec(info, storage, name, losses)
        segment = _segment(info, frame, letters, storage, codec, keywords)
        nodes[name] = ArrayInfo(
            info.shape,
            np.dtype(info.dtype.str).newbyteorder(byte_order),
            tuple(letters) if flavour != PLAIN else info.names,
            {key: info.attrs[key] for key in _extra_tags(wanted)},
            chunks=frame.chunks(tuple(map(min, segment, frame.page)), info.ndim)
            if segment
            else None,
            compression=(codec or Compression("none")) if segment else None,
            placement=wanted.placement,
            details=PageLayout(flavour, keywords, frame, segment),
        )
    layouts = {name: PageLayout.of(nodes[name]) for name in dataset.arrays}
    if any(layout.segment for layout in layouts.values()):
        for name, layout in layouts.items():
            nodes[name] = replace(nodes[name], details=replace(layout, spooled=True))
    return Dataset("tiff", nodes)


def _check_fits(info: ArrayInfo, name: str, is_ome: bool) -> None:
    code = None if info.type_name else info.dtype.str[1:]
    if code not in (_OME_TYPES if is_ome else _TYPES):
        instead = "a plain .tif, HDF5 or Zarr" if code in _TYPES else ".npy, HDF5 or Zarr"
        raise TposeError(
            f"{'OME-' * is_ome}TIFF cannot hold {name or 'the array'} ({brief(info.type_label)}).",
            cast_or_write(info, name, instead),
        )
    if info.ndim < 2 or not info.nbytes or max(info.shape) >= 2**32:
        raise TposeError(
            f"TIFF cannot hold shape {info.shape}: it takes two or more axes, of 1 to 2**32 - 1.",
            f"Add an axis, as in {AXES('new,...')}, or write .npy, HDF5 or Zarr instead."
            if info.ndim == 1 and 0 < info.shape[0] < 2**32
            else "Write .npy, HDF5 or Zarr instead.",
        )


def _flavour(info: ArrayInfo, *, is_ome: bool, is_alone: bool) -> tuple[str, str]:
    """The flavour, and the letter of each axis. In a plain file only a page's axes have one."""
    is_map, info = bool(map_rows(info)), off_the_map(info)
    if is_ome:
        if (letters := letters_for(info, planar=True)) is None:
            raise TposeError(
                f"OME-TIFF cannot hold {describe(info.shape, info.names)}.",
                "It takes planes of Y and X, with or without samples, and up to three axes before "
                "them. For any other shape write a plain .tif.",
            )
        return OME, letters
    series = Series.find(info)
    page_bytes = math.prod(info.shape[-3:][-len(page_letters(info, planar=False)) :])
    fits = is_alone and page_bytes * info.dtype.itemsize < 2**32 - 2**24
    # ImageJ's flavour has no place for a map's bands, or for colour models such as white for zero.
    needs_plain = is_map or {tags.COLOURS, EXTRA_SAMPLES} & info.attrs.keys()
    is_sized = info.geometry and not needs_plain
    if fits and (is_sized or (series and series.display is not None)):
        letters = letters_for(info, planar=False)
        if letters and suits_imagej(info, letters):
            return IMAGEJ, letters
    shape, page = info.shape, page_letters(info, planar=True)
    ones = 0  # tifffile makes its pages of the axes before any last ones of length 1
    while page == "YX" and len(shape) - ones > 2 and shape[-1 - ones] == 1:
        ones += 1
    return PLAIN, (page + "-" * ones).rjust(info.ndim, "-")


def _frame(shape: Shape, letters: str) -> Frame:
    sides = dict(zip(letters, shape, strict=True))
    planar, contiguous = (1, sides.get("S", 1)) if letters.endswith("S") else (sides.get("S", 1), 1)
    frame = Frame.of(shape, (planar, 1, sides["Y"], sides["X"], contiguous))
    assert frame is not None
    return frame


def _keywords(wanted: Wanted, flavour: str) -> dict[str, Any]:
    info, attrs, series = wanted.info, wanted.attrs, Series.find(wanted.info)
    if flavour == PLAIN:
        keywords = _plain_keywords(wanted)
    else:
        keywords = (
            xml.keywords(wanted)
            if flavour == OME
            else imagej.keywords(wanted, (series.display if series else None) or {})
        )
        for axis in misnamed(info, wanted.letters):
            name, letter = info.names[axis] or f"number {axis}", wanted.letters[axis]
            wanted.lose(f"the axis {brief(name)} as such (it is called {letter} there)")
    keywords = _colours(wanted, flavour, "colormap" in keywords) | keywords
    extra = _extra_tags(wanted)
    lose_attributes(wanted.losses.metadata, (key for key in attrs if key not in extra), wanted.of)
    if has_telling_fill(info) and not {"_FillValue", "GDAL_NODATA"} & info.attrs.keys():
        wanted.lose("the fill value")
    if "enum" in info.marks:
        wanted.lose("enumeration names")
    return keywords | {"extratags": list(extra.values())}


def _extra_tags(wanted: Wanted) -> dict[str, tuple[Any, ...]]:
    """The tags that tifffile adds. Some hold only if the page has the axes that they speak of."""
    extra = tags.extra_tags(wanted.attrs)
    if place.page_of(wanted.info) == (wanted.letters.index("Y"), wanted.letters.index("X")):
        return extra
    return {name: tag for name, tag in extra.items() if name not in rasters.OF_THE_PAGE}


def _colours(wanted: Wanted, flavour: str, has_palette: bool) -> dict[str, Any]:
    """Left to itself, tifffile takes any axis of length 3 or 4 near the end for colours."""
    info, attrs, series = wanted.info, wanted.attrs, Series.find(wanted.info)
    samples = info.shape[wanted.letters.index("S")] if "S" in wanted.letters else 1
    keywords: dict[str, Any] = {"photometric": "minisblack"}
    if samples > 1:
        keywords["planarconfig"] = "contig" if wanted.letters.endswith("S") else "separate"
    is_rgb = series.is_rgb if series and "S" in info.names else info.dtype.str[1:] in ("u1", "u2")
    is_rgb = is_rgb and (series is not None or place.grid_in(attrs) is None)
    listed = tags.sample_meanings(attrs.get(EXTRA_SAMPLES), samples) if flavour != IMAGEJ else None
    if samples == 1 and np.size(attrs.get(EXTRA_SAMPLES, ())) == 1:
        del attrs[EXTRA_SAMPLES]
    colours, palette = str(attrs.get(tags.COLOURS)), tags.numbers(attrs.get(COLOUR_MAP), "u2")
    if flavour != IMAGEJ and samples in _SAMPLES_OF.get(colours, ()):
        keywords["photometric"] = attrs.pop(tags.COLOURS).lower()
    elif listed and samples > 1:
        count = 3 if tuple(listed[:3]) == RGB else 1
        keywords["photometric"] = "rgb" if count == 3 else "minisblack"
        extra = (each if each.endswith("ALPHA") else "UNSPECIFIED" for each in listed[count:])
        keywords["extrasamples"] = [each.lower() for each in extra] or None
        if count == 1 and set(listed).intersection(RGB):
            wanted.lose("the colours of the samples")
        if not listed[0].endswith("ALPHA"):
            del attrs[EXTRA_SAMPLES]
    elif samples in (3, 4) and (is_rgb or flavour == IMAGEJ):
        keywords["photometric"] = "rgb"
    elif palette is not None and samples == 1 and info.dtype.kind == "u" and not has_palette:
        is_hyperstack = flavour == IMAGEJ and (len(wanted.page_axes) > 1 or info.dtype != "u1")
        size = 256**info.dtype.itemsize
        fits = palette.ndim == 2 and len(palette) == 3 and palette.shape[1] <= size <= 2**16
        if fits and not is_hyperstack:  # indexes of four bits have become bytes
            palette = np.pad(palette, ((0, 0), (0, size - palette.shape[1])))
            keywords |= {"photometric": "palette", "colormap": palette}
            del attrs[COLOUR_MAP]
    return keywords


def _plain_keywords(wanted: Wanted) -> dict[str, Any]:
    """tifffile's own description has the shape and one letter for each axis."""
    info, keywords = wanted.info, dict[str, Any](metadata={})
    letters = [_own_letter(*pair) for pair in zip(info.names, axis_kinds(info), strict=True)]
    for axis, (kind, letter) in enumerate(zip(axis_kinds(info), wanted.letters, strict=True)):
        if kind is Kind.SPACE and letters[axis] == "Q" and letter in "YX" and letter not in letters:
            letters[axis] = letter
    if any(info.names):
        keywords["metadata"]["axes"] = "".join(letters)
    pairs = zip(info.names, letters, strict=True)
    if not info.named_by_user and any(name and name.upper() != letter for name, letter in pairs):
        wanted.lose("axis names")
    if isinstance(wanted.attrs.get(DESCRIPTION), str):
        # As a key of that description, so that no reader takes the text for a header.
        keywords["metadata"][DESCRIPTION] = wanted.attrs.pop(DESCRIPTION)

    samplings = wanted.samplings
    sides = [samplings[letter] for letter in "XY" if {"X", "Y"} <= samplings.keys()]
    in_inches = all(side.unit == "inch" for side in sides)
    unit = "inch" if in_inches else "centimeter" if any(side.unit for side in sides) else None
    converted = [side.converted(unit) if unit else side for side in sides]
    fractions = [pixels_per_unit(side.step) if side else None for side in converted]
    if sides and all(fractions):
        keywords |= {"resolution": tuple(fractions), "resolutionunit": unit or "none"}
        wanted.stored |= {n: replace(side, origin=0.0) for n, side in zip("XY", sides, strict=True)}
    return keywords


def _own_letter(name: str | None, kind: Kind) -> str:
    if name and len(name) == 1 and name != "i" and name.isascii() and name.isalpha():
        return name.upper()
    return {Kind.TIME: "T", Kind.CHANNEL: "C"}.get(kind, "Q")


def _codec(info: ArrayInfo, storage: Storage, name: str, losses: Losses) -> Compression | None:
    """Most programs map or read TIFF fastest uncompressed, so only TIFF hands its codec on."""
    codec = storage.compress
    if codec is None and Series.find(info) and info.compression:
        is_known = info.compression.name in ("none", "gzip", "zstd")
        codec = fallback_codec(info.compression, is_known, Compression("gzip", 4), name, losses)
    if codec and codec.name == "zstd" and not extras.is_installed("imagecodecs"):
        raise extras.missing("imagecodecs", "TIFF with zstd")
    return Compression(codec.name, codec.level) if codec and codec.name != "none" else None


def _segment(
    info: ArrayInfo,
    frame: Frame,
    letters: str,
    storage: Storage,
    codec: Compression | None,
    keywords: dict[str, Any],
) -> Shape | None:
    """The shape of a strip or a tile, which is added to `keywords`, if the array needs any."""
    _, _, length, width, samples = frame.page
    series = Series.find(info)
    rows, columns = max(1, _STRIP_BYTES // (width * samples * info.dtype.itemsize)), width
    if storage.chunks and info.chunks and not storage.chunks.keeps:
        sides = dict(zip(letters, info.chunks, strict=True))
        rows, columns = sides["Y"], min(width, sides["X"])
        if columns < width and storage.chunks.size:
            rows, columns = 1, width
        if columns < width and (rows % _TILE_STEP or columns % _TILE_STEP):
            raise UsageError(
                f"TIFF cannot hold tiles of {rows} by {columns}.",
                f"Give {CHUNKS} multiples of 16 along the page's two axes, or -1 for its width.",
            )
    elif series and series.tile and (codec or storage.chunks):
        tile_rows, tile_columns = series.tile
        if tile_rows <= length and tile_columns < width and not np.any(np.mod(series.tile, 16)):
            rows, columns = series.tile
    elif not codec and info.dtype.kind != "b":
        return None
    if columns < width:
        keywords["tile"] = (rows, columns)
    elif not codec and info.dtype.kind != "b":
        return None
    else:
        keywords["rowsperstrip"] = rows = min(rows, length)
    keywords["compression"] = {"gzip": "zlib"}.get(codec.name, codec.name) if codec else None
    return (1, 1, rows, columns, samples)
