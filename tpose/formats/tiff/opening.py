"""Opens a file with tifffile, and turns what tifffile would only log into errors and warnings."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import re
import threading
from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree

import tifffile

from tpose.core.damage import report_as_damaged
from tpose.core.errors import TposeError, Warn, brief
from tpose.core.frozen import frozen
from tpose.core.sizes import MIB, format_size
from tpose.formats.tiff.chain import Chain, damaged, walk
from tpose.formats.tiff.companions import OmeSet
from tpose.storage.files import File

# What tifffile holds for each series, each page and each strip or tile, as Python objects.
_SERIES_BYTES, _PAGE_BYTES, _SEGMENT_BYTES = 8000, 600, 90
_NO_FLAVOURS: dict[str, Any] = {
    "is_shaped": False,
    "is_ome": False,
    "is_imagej": False,
    "is_mmstack": False,
}
_REPR = re.compile(r"<(tifffile\.)?Tiff(File|Pages?|Frame)\b[^>]*> ")
_SHAPE = re.compile(r"shape\W+([0-9, ]+)")  # as in {"shape": [4, 5]}, or in shape=(4,5) of old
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
class Opened:
    """A file whose series tifffile has found."""

    tiff: Any
    ome: OmeSet | None


@contextlib.contextmanager
def opened(
    file: File, path: str, memory: int | None, warn: Warn, *, as_pages: bool
) -> Iterator[Opened]:
    """The headers of `file`, which is at `path`. `memory` is the most that they may take.

    With `as_pages`, no description counts, so all pages of one shape and type make one series.
    """
    chain, flavours = walk(file), _NO_FLAVOURS if as_pages else {}
    with (
        listening() as heard,
        report_as_damaged(file.label, "its headers"),
        open(path, "rb", opener=lambda *_: os.dup(file.descriptor)) as stream,
        contextlib.ExitStack() as stack,
    ):
        tiff, ome = stack.enter_context(tifffile.TiffFile(stream, offset=0, **flavours)), None
        if tiff.is_ome:
            ome = OmeSet(tiff.ome_metadata, path, file.label, chain)
            if ome.changed:
                xml = ElementTree.tostring(ome.root, "unicode")
                tiff = stack.enter_context(tifffile.TiffFile(stream, offset=0, omexml=xml))
        first = tiff.pages.first
        if tiff.is_shaped and (series := _series_like_first(first, chain)) > 1:
            _check_memory([chain], memory, file.label, series)
        elif not (first.is_final and (tiff.is_shaped or (tiff.is_imagej and not ome))):
            _check_memory(ome.chains if ome else [chain], memory, file.label)
        if not tiff.series:
            raise damaged(file.label, "it has no image")
        if tiff.is_imagej and first.is_final and tiff.series[0].kind == "generic":
            raise damaged(file.label, "its ImageJ header describes more planes than it holds")
        yield Opened(tiff, ome)
    if heard:
        more = f" (and {len(heard) - 1} more)" if len(heard) > 1 else ""
        warn(f"{file.label} has odd headers; tifffile says: {brief(heard[0]).rstrip('.')}{more}.")


def _series_like_first(first: Any, chain: Chain) -> int:
    """The number of series in a file that tifffile wrote, if all are as long as the first."""
    shape = _SHAPE.search(first.shaped_description)
    items = math.prod(map(int, re.findall("[0-9]+", shape[1]))) if shape else first.size
    return int(chain.pages * first.size // max(1, items))


def _check_memory(chains: list[Chain], memory: int | None, label: str, series: int = 1) -> None:
    pages = sum(chain.pages for chain in chains)
    segments = sum(chain.pages * chain.segments for chain in chains)
    needed = series * _SERIES_BYTES + pages * _PAGE_BYTES + segments * _SEGMENT_BYTES
    if memory is not None and needed > max(memory, 4 * MIB):
        raise TposeError(
            f"the index of {label}, with {pages} pages and {segments} strips or tiles, takes "
            f"{format_size(needed)}, which is more than the memory cap leaves.",
            f"Raise --memory by {(needed - memory) // MIB + 64}M or more.",
        )
