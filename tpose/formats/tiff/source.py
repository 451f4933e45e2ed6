"""A TIFF file as a source. Its arrays are tifffile's series."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tpose.core.access import LazyArray
from tpose.core.box import Shape, slab
from tpose.core.errors import TposeError, UsageError
from tpose.core.frozen import frozen, replace
from tpose.core.model import (
    REDUCED,
    ArrayInfo,
    Compression,
    Dataset,
    Group,
    Names,
    Node,
    Opaque,
    Placeholder,
    Reduced,
)
from tpose.core.placement import Geometry, Placement
from tpose.formats.base import Located, Reading, Source
from tpose.formats.file_source import ByteRun, file_source
from tpose.formats.tiff import tags
from tpose.formats.tiff.chain import HEADER_BYTES, PAGES, damaged
from tpose.formats.tiff.opening import TiffHeaders, opened, release
from tpose.formats.tiff.pages import (
    LENGTH,
    WIDTH,
    Frame,
    Page,
    evenly_spaced,
    index_bytes,
    index_pages,
    stored_type,
)
from tpose.metadata.geotiff.convention import Picture
from tpose.metadata.ome import xml
from tpose.metadata.tiff import imagej, micromanager
from tpose.metadata.tiff.pages import DESCRIPTION, Found
from tpose.metadata.tiff.resolution import resolution
from tpose.storage.bytes import Bytes
from tpose.storage.identity import Footprint, Role
from tpose.storage.locations import Location
from tpose.storage.options import CHUNK_BYTES

_CODECS = {5: "lzw", 8: "gzip", 32946: "gzip", 50013: "gzip", 32773: "packbits", 50000: "zstd"}
_LEVELS = {"gzip": 4, "zstd": 3}  # the usual ones, since TIFF does not record a level
_SINGLE_FILE_KINDS = ("generic", "uniform", "shaped", "imagej")
_OF_SHAPE = ("shape", "axes", "truncated")  # in tifffile's own description


@frozen
class Series(Picture):
    """Where the values of a series lie: at one `run`, or else in `pages`."""

    run: ByteRun | None
    frame: Frame | None = None
    pages: Sequence[Page | None] = ()
    display: dict[str, Any] | None = None  # ImageJ's settings; None in any other flavour
    is_rgb: bool = False
    is_one_page: bool = False
    tile: Shape | None = None
    levels: tuple[ArrayInfo, ...] = ()  # the smaller ones of a pyramid


@dataclass
class _Describer:
    """Describes the series of one open file."""

    file: Bytes
    path: str
    headers: TiffHeaders
    warnings: list[str]
    others: dict[str, Any] = field(default_factory=dict)  # by path, other files that hold pages

    def array(self, number: int, series: Any, shape: Shape | None) -> ArrayInfo:
        """`shape`, if given, has the axes of length 1 that tifffile leaves out."""
        page, found = series.keyframe, self._metadata(number, series)
        if page.dtype is None:
            problem = f"tifffile knows no type of {page.bitspersample} bits in its sample format"
            return ArrayInfo((0, 0), np.dtype("u1"), (None, None), problem=problem)
        if shape is None or [n for n in shape if n != 1] != [n for n in series.shape if n != 1]:
            shape, names, geometry = found.shape, _names(found.letters), _geometry(found, page)
        else:
            names, geometry = (None,) * len(shape), None
        info = replace(
            self._stored(series, shape),
            names=names,
            attrs=found.attrs,
            placement=Placement.aligned(geometry),
            named_by_user=series.kind not in ("imagej", "ome") and not found.axes("TZC"),
        )
        return self._with_levels(info, series) if series.is_pyramidal else info

    def _with_levels(self, info: ArrayInfo, series: Any) -> ArrayInfo:
        """The image with its smaller levels. A job that cannot read those can do without them."""
        levels, own = [], [axis for axis, n in enumerate(info.shape) if n != 1]
        with contextlib.suppress(TposeError, ValueError):
            for level in series.levels[1:]:
                pairs = zip(series.shape, level.shape, strict=True)
                lengths = dict(zip(own, (int(n) for full, n in pairs if full != 1), strict=True))
                found = self._stored(level, tuple(lengths.get(n, 1) for n in range(info.ndim)))
                levels += [replace(found, names=info.names)] * (found.dtype == info.dtype)
        attrs = {**info.attrs, REDUCED: Reduced(tuple(each.shape for each in levels))}
        return replace(info, attrs=attrs, details=replace(Series.of(info), levels=tuple(levels)))

    def _stored(self, series: Any, shape: Shape) -> ArrayInfo:
        """The items of a series, and where they lie."""
        page, dtype = series.keyframe, stored_type(series.keyframe)
        details = self._located(series, shape, math.prod(shape) * dtype.itemsize)
        is_cut_up = any(each and each.lengths is not None for each in details.pages)
        return ArrayInfo(
            shape,
            dtype,
            (None,) * len(shape),
            chunks=_chunks(details, len(shape), dtype.itemsize) if is_cut_up else None,
            compression=_compression(page) if is_cut_up else None,
            fill=np.array(page.nodata).astype(dtype).tobytes() if page.nodata else None,
            details=details,
        )

    def _located(self, series: Any, shape: Shape, nbytes: int) -> Series:
        page, label = series.keyframe, self.file.label
        settings = self.headers.tiff.imagej_metadata if series.kind == "imagej" else None
        looks: dict[str, Any] = {
            "display": {k: settings[k] for k in imagej.DISPLAY if k in settings}
            if settings
            else None,
            "is_rgb": page.photometric in (2, 6),
            "is_one_page": nbytes == page.nbytes,
            "tile": (page.tilelength, page.tilewidth) if page.is_tiled else None,
        }
        if not nbytes:
            if not page.size and any(page.databytecounts):
                raise damaged(label, f"a page of shape {page.shape} has data")
            return Series(ByteRun(0), **looks)
        offset, size = series.dataoffset, self.file.size() or 0
        is_own = not series.is_multifile and self._locate(page.parent)[0] is None
        if (offset or 0) >= HEADER_BYTES and is_own and all(page.databytecounts):
            if offset + nbytes > size or sum(page.databytecounts) < page.nbytes:
                cause = f"shape {shape} of {series.dtype} needs {nbytes} bytes of data"
                raise damaged(label, f"{cause}, which it does not have")
            return Series(ByteRun(offset), **looks)
        if (frame := Frame.of(shape, page.shaped)) is None:
            raise damaged(label, f"its pages of shape {page.shape} do not make shape {shape}")
        pages = index_pages(series, frame, self.file, self._locate)
        if run := evenly_spaced(frame, pages):
            return Series(run, **looks)
        if absent := sum(each is None for each in pages):
            self.warnings.append(f"{label} lacks {absent} of {len(pages)} planes; they read as 0.")
        return Series(None, frame, pages, **looks)

    def _locate(self, tiff: Any) -> tuple[str | None, int]:
        """The path and the size of one of tifffile's files. The source's own has no path."""
        handle = tiff.filehandle
        if tiff is self.headers.tiff:
            return None, handle.size
        if self.file.is_remote:
            self.others[handle.path] = tiff
        elif handle.path not in self.others:  # Micro-Manager's sets name their files in other ways
            from tpose.formats.tiff.companions import beside

            folder = os.path.realpath(os.path.dirname(self.path))
            beside(self.path, os.path.relpath(handle.path, folder), self.file.label)
            self.others[handle.path] = tiff
        return handle.path, handle.size

    def _metadata(self, number: int, series: Any) -> Found:
        tiff, page, label = self.headers.tiff, series.keyframe, self.file.label
        found = Found(series.axes, tuple(map(int, series.shape)), attrs=tags.attributes(page))
        images = xml.images(self.headers.ome.root) if self.headers.ome else []
        if self.headers.ome and len(images) == len(tiff.series) and series.kind != "generic":
            xml.read(self.headers.ome.root, [images[number]], found)
        elif self.headers.ome and images and series.kind == "mmstack":
            xml.read(self.headers.ome.root, images, found)
        elif series.kind == "imagej":
            imagej.read(tiff.imagej_metadata, page, found)
        elif series.kind == "shaped":
            own = tiff.shaped_metadata[number]
            found.attrs |= {key: own[key] for key in own if key not in _OF_SHAPE}
            if page.description != page.shaped_description:
                found.attrs[DESCRIPTION] = page.description
        elif page.is_ome or page.is_imagej:  # as for `PAGES`; it would no longer fit the array
            found.attrs[DESCRIPTION] = Opaque()
        elif page.description and not page.is_shaped:
            found.attrs[DESCRIPTION] = page.description
        if series.kind in ("mmstack", "ndtiff"):
            micromanager.read((tiff.micromanager_metadata or {}).get("Summary", {}), found)
        if page.is_scanimage and series.size > page.size:
            found.attrs["ImageDescription of each frame"] = Opaque()
        if series.transform:
            self.warnings.append(f"{label} is read as stored, without the scaling in its header.")
        return found


def _names(letters: str) -> Names:
    """tifffile calls an axis that it knows nothing about I or Q. Two of those have no name."""
    names = (Placeholder(letter) if letter in "IQ" else letter for letter in letters)
    return tuple(name if letters.count(name) == 1 else None for name in names)


def _geometry(found: Found, page: Any) -> Geometry | None:
    geometry = [found.samplings.get(letter) for letter in found.letters]
    if not any(geometry) and not page.is_imagej:
        # The tags speak of the page, whatever letters a description gives the page's axes.
        frame = Frame.of(found.shape, page.shaped)
        slots = (frame.slots[LENGTH], frame.slots[WIDTH]) if frame else ()
        for axis, sampling in zip(slots, resolution(page), strict=False):
            if axis is not None:
                geometry[axis] = sampling
    return tuple(geometry) if any(geometry) else None


def _chunks(series: Series, rank: int, itemsize: int) -> Shape:
    """The chunks that a target may inherit. Strips are too thin, so a page stands for them."""
    assert series.frame is not None
    separate, _, *plane = series.frame.page
    if series.tile:
        plane[:2] = map(min, series.tile, plane)
    else:
        plane = list(slab(plane, range(3), CHUNK_BYTES // itemsize))
    return series.frame.chunks((min(1, separate), 1, *plane), rank)


def _compression(page: Any) -> Compression:
    if name := _CODECS.get(page.compression):
        return Compression(name, _LEVELS.get(name))
    name = str(getattr(page.compression, "name", page.compression)).lower()
    return Compression("none", omitted=() if name == "none" else (name,))


def open_source(location: Location, file: Bytes, reading: Reading) -> Source:
    """One series is an array without a name; several are named 0, 1 and so on. See `PAGES`."""
    warnings: list[str] = []
    as_pages, hint = location.name == PAGES, ""
    with opened(file, location.path, reading.memory, warnings.append, as_pages=as_pages) as headers:
        describer = _Describer(file, location.path, headers, warnings)
        found = headers.tiff.series
        names = list(map(str, range(len(found)))) if len(found) > 1 else [""]
        if as_pages and len(found) > 1:
            raise UsageError(
                f"the pages of {file.label} differ in shape or type, and make no stack.",
                f"Leave out :{PAGES}, or name one of its series, as in {file.label}:0.",
            )
        if as_pages:
            names = [PAGES]
        elif len(found) > 1 and len({(each.shape, each.dtype) for each in found}) == 1:
            hint = f"{file.label}:{PAGES} is all its pages as one stack."
        shapes: list[Shape | None] = [None] * len(found)
        if reading.own_arrays and len(reading.own_arrays) == len(found):
            names, shapes = list(reading.own_arrays), list(reading.own_arrays.values())
        nodes: dict[str, Node] = {"": Group()} if names != [""] else {}
        for number, series in enumerate(found):
            nodes[names[number]] = describer.array(number, series, shapes[number])
        others = [*(headers.ome.files if headers.ome else ()), *describer.others]
        # Other flavours tell the files of a set by their names.
        stands_alone = all(each.kind in _SINGLE_FILE_KINDS for each in found) and not headers.ome
        for tiff in (headers.tiff, *describer.others.values()):
            release(tiff)

    def resolved(path: str) -> str:
        return Location(path).resolved().path

    own = resolved(location.file_label) if others else ""
    others = sorted(set(map(resolved, others)) - {own})
    if headers.left_out:
        warnings.append(
            f"left out of {file.label}, because its description has no place for them: "
            f"{headers.left_out}, counted from 0. {file.label}:{PAGES} is all its pages."
        )
    members = {own, *map(resolved, describer.others)}
    first_of_set = min(members) if len(members) > 1 else None
    opening_memory = headers.memory
    dataset, array = Dataset("tiff", nodes), functools.partial(_array, file)
    source = file_source(location, file, dataset, dict.fromkeys(warnings), array)
    arrays = source.dataset.arrays

    def footprints() -> tuple[Footprint, ...]:
        if not others:
            return source.footprints()
        # The other members of a set point into this file, so it is never replaced on its own.
        outside = (Footprint.of(path, Role.OUTSIDE) for path in others)
        return Footprint.of(location.file_label, Role.PART), *outside

    def located(name: str) -> Located | None:
        series = Series.find(arrays[name])
        return series.run if series and not others else None

    def index_memory() -> tuple[int, int]:
        found = filter(None, map(Series.find, arrays.values()))
        return sum(index_bytes(series.pages) for series in found), opening_memory

    return replace(
        source,
        footprints=footprints,
        fingerprint=lambda: file.fingerprint_with(others),
        located=located,
        levels=lambda name: [array(level) for level in Series.of(arrays[name]).levels],
        stored_bytes=lambda name: _stored_bytes(arrays[name]),
        index_memory=index_memory,
        file_set=first_of_set,
        hint=hint,
        may_have_twins=stands_alone and not others,
    )


def _array(file: Bytes, info: ArrayInfo) -> LazyArray:
    series = Series.of(info)
    if series.run:
        return series.run.reader(file, info)
    assert series.frame is not None
    from tpose.formats.tiff.readers import PageReader
    from tpose.formats.tiff.segments import in_batches

    pages = PageReader(file, info, series.frame, series.pages)
    return in_batches(pages, file, series.frame, series.pages)


def _stored_bytes(info: ArrayInfo) -> int | None:
    series = Series.find(info)
    if not series or not series.pages:
        return None
    whole, pages = info.nbytes // len(series.pages), filter(None, series.pages)
    return sum(whole if each.lengths is None else int(each.lengths.sum()) for each in pages)
