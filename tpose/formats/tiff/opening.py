"""Opens a file with tifffile, and turns what tifffile would only log into errors and warnings."""

from __future__ import annotations

import contextlib
import logging
import math
import re
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import tifffile

from tpose.core.damage import report_as_damaged
from tpose.core.errors import TposeError, UsageError, Warn, brief
from tpose.core.frozen import frozen
from tpose.core.options import MEMORY
from tpose.core.sizes import MIB, format_size
from tpose.formats.tiff import coverage
from tpose.formats.tiff.chain import PAGES, Chain, are_alike, damaged, walk
from tpose.storage.bytes import Bytes

if TYPE_CHECKING:
    from tpose.formats.tiff.companions import OmeSet

# What tifffile holds for each series, each page and each strip or tile, as Python objects.
_SERIES_BYTES, _PAGE_BYTES, SEGMENT_BYTES = 8000, 600, 90
# Flavours whose description, and not their pages, gives the shape.
_NO_FLAVOURS: dict[str, Any] = {
    f"is_{flavour}": False
    for flavour in ("shaped", "ome", "imagej", "mmstack", "ndtiff", "scanimage", "fluoview", "sis")
}
_REPR = re.compile(r"<(tifffile\.)?Tiff(File|Pages?|Frame)\b[^>]*> ")
_SHAPE = re.compile(r"shape\W+([0-9, ]+)")  # as in {"shape": [4, 5]}, or in shape=(4,5) of old
_IMAGES = re.compile(r"^images=([0-9]+)", re.MULTILINE)
_listening = threading.local()


def _divert(record: logging.LogRecord) -> bool:
    """While a thread reads for tpose, tifffile's log goes to that thread and not to stderr."""
    heard: list[str] | None = getattr(_listening, "heard", None)
    if heard is not None and record.levelno >= _listening.level:
        heard.append(_REPR.sub("", record.getMessage()))
    return heard is None


tifffile.logger().addFilter(_divert)


@contextlib.contextmanager
def listening(level: int = logging.WARNING) -> Iterator[list[str]]:
    """Collects what tifffile logs on this thread."""
    heard: list[str] = []
    _listening.heard, _listening.level = heard, level
    try:
        yield heard
    finally:
        _listening.heard = None


@frozen
class TiffHeaders:
    """A file whose series tifffile has found."""

    tiff: Any
    ome: OmeSet | None
    memory: int  # that tifffile holds meanwhile
    left_out: str  # the pages that are in no series, in words


@contextlib.contextmanager
def opened(
    file: Bytes, path: str, memory: int | None, warn: Warn, *, as_pages: bool
) -> Iterator[TiffHeaders]:
    """The headers of `file`, which is at `path`. `memory` is the most that they may take.

    With `as_pages`, no description counts, so all pages of one shape and type make one series.
    """
    chain, flavours = walk(file), _NO_FLAVOURS if as_pages else {}
    with (
        listening() as heard,
        report_as_damaged(file.label, "its headers"),
        file.stream() as stream,
        contextlib.ExitStack() as stack,
    ):
        tiff, ome = stack.enter_context(tifffile.TiffFile(stream, offset=0, **flavours)), None
        if tiff.is_ome:
            from tpose.formats.tiff.companions import OmeSet, RemoteSet

            ome = OmeSet(tiff.ome_metadata, path, file, chain)
            if ome.remote:
                tiff = stack.enter_context(RemoteSet(stream, ome))
            elif ome.changed:
                from xml.etree import ElementTree

                xml = ElementTree.tostring(ome.root, "unicode")
                tiff = stack.enter_context(tifffile.TiffFile(stream, offset=0, omexml=xml))
        first, needed = tiff.pages.first, 0
        if as_pages and _has_planes_without_pages(first, chain, file.size() or 0):
            raise UsageError(
                f"{file.label} stores many planes under the header of one page.",
                f"Leave out :{PAGES}, which would give only the first.",
            )
        if tiff.is_shaped and (series := _series_like_first(first, chain)) > 1:
            needed = _check_memory([chain], memory, file.label, series)
        elif not (first.is_final and (tiff.is_shaped or (tiff.is_imagej and not ome))):
            needed = _check_memory(ome.chains if ome else [chain], memory, file.label)
        if not (tiff.is_shaped or tiff.is_imagej or ome or are_alike(file)):
            tiff.is_uniform = tiff.is_scanimage = tiff.is_nih = False
        if tiff.is_scanimage and _misses_pages(tiff.series[0], chain):
            if tiff.series[0].axes != f"I{first.axes}":
                warn(
                    f"the {chain.pages} pages of {file.label} do not fill the slices of its "
                    "ScanImage settings, as after a stopped acquisition; they are one stack."
                )
            release(tiff)
            tiff = stack.enter_context(tifffile.TiffFile(stream, offset=0, **_NO_FLAVOURS))
        if not tiff.series:
            raise damaged(file.label, "it has no image")
        if file.is_remote and not ome and tiff.series[0].kind == "mmstack":
            _check_whole_acquisition(tiff.micromanager_metadata, file.label)
        if tiff.is_imagej and first.is_final and tiff.series[0].kind == "generic":
            raise damaged(file.label, "its ImageJ header describes more planes than it holds")
        left_out = coverage.left_out(tiff, chain.pages)
        words = f"page{'s' * (len(left_out) > 1)} {coverage.in_words(left_out)}" if left_out else ""
        yield TiffHeaders(tiff, ome, needed, words)
    if heard:
        more = f" (and {len(heard) - 1} more)" if len(heard) > 1 else ""
        warn(f"{file.label} has odd headers; tifffile says: {brief(heard[0]).rstrip('.')}{more}.")


def _check_whole_acquisition(settings: dict[str, Any], label: str) -> None:
    """Without OME-XML, tifffile finds the other files of a set only by listing a local folder."""
    counts = ("Frames", "Slices", "Channels", "Positions")
    planned = math.prod(int(settings["Summary"].get(key, 1)) for key in counts)
    if (held := len(settings["IndexMap"])) < planned:
        raise TposeError(
            f"{label} has {held} of the {planned} planes of a Micro-Manager acquisition, and does "
            "not name the files that have the others.",
            f"Download its folder; or read this file alone, as {label}:{PAGES}.",
        )


def release(tiff: Any) -> None:
    """Free tifffile's index, which a page's decoder would keep alive for as long as we keep it."""
    kept = vars(tiff).get("_series", {})  # newer releases keep a list for each kind of series
    lists = [vars(tiff).pop("series", ()), *kept.values()]
    kept.clear()
    for series in (each for found in lists for each in found):
        for level in series.levels[::-1]:
            level.levels.clear()  # a series lists itself, and so would wait for the collector
    tiff.pages.cache = True
    tiff.pages.cache = False  # only this change empties the cache


def _misses_pages(series: Any, chain: Chain) -> bool:
    """Whether a ScanImage series has another shape than its pages make.

    tifffile rounds down to whole slices, and of a classic TIFF it may not find the last page.
    """
    return coverage.planes(series) != max(len(series), chain.pages)


def _described_items(first: Any) -> int:
    """The number of items that the first page's ImageJ or tifffile description speaks of."""
    if shape := _SHAPE.search(first.shaped_description or ""):
        return math.prod(map(int, re.findall("[0-9]+", shape[1])))
    images = _IMAGES.search(first.imagej_description or "")
    return int(first.size) * (int(images[1]) if images else 1)


def _has_planes_without_pages(first: Any, chain: Chain, size: int) -> bool:
    """Whether the planes follow the first page with no headers, as in ImageJ's beyond 4 GB."""
    items = _described_items(first)
    if not first.is_final or items <= chain.pages * first.size:
        return False
    return bool(first.dataoffsets[0] + items * first.dtype.itemsize <= size)


def _series_like_first(first: Any, chain: Chain) -> int:
    """The number of series in a file that tifffile wrote, if all are as long as the first."""
    return int(chain.pages * first.size // max(1, _described_items(first)))


def _check_memory(chains: list[Chain], memory: int | None, label: str, series: int = 1) -> int:
    """The bytes that tifffile's index will take, if they fit."""
    pages = sum(chain.pages for chain in chains)
    segments = sum(chain.pages * chain.segments for chain in chains)
    needed = series * _SERIES_BYTES + pages * _PAGE_BYTES + segments * SEGMENT_BYTES
    if memory is not None and needed > max(memory, 4 * MIB):
        raise TposeError(
            f"the index of {label}, with {pages} pages and {segments} strips or tiles, takes "
            f"{format_size(needed)}, which is more than the memory cap leaves.",
            f"Raise {MEMORY} by {(needed - memory) // MIB + 64}M or more.",
        )
    return needed
