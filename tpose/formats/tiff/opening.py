"""Opens a file with tifffile, and turns what tifffile would only log into errors and warnings."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree

import tifffile

from tpose.core.errors import TposeError, brief
from tpose.core.sizes import MIB, format_size
from tpose.formats.base import Warn
from tpose.formats.tiff.chain import Chain, damaged, walk
from tpose.formats.tiff.companions import OmeSet
from tpose.storage.chunked import report_as_damaged
from tpose.storage.files import File

# What tifffile holds for each page and for each strip or tile, as Python objects.
_PAGE_BYTES, _SEGMENT_BYTES = 600, 90
_REPR = re.compile(r"<(tifffile\.)?Tiff(File|Pages?|Frame)\b[^>]*> ")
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


@dataclass(frozen=True)
class Opened:
    """A file whose series tifffile has found."""

    tiff: Any
    ome: OmeSet | None


@contextlib.contextmanager
def opened(file: File, path: str, memory: int | None, warn: Warn) -> Iterator[Opened]:
    """The headers of `file`, which is at `path`. `memory` is the most that they may take."""
    chain = walk(file)
    with (
        listening() as heard,
        report_as_damaged(file.label, "its headers"),
        open(path, "rb", opener=lambda *_: os.dup(file.descriptor)) as stream,
        contextlib.ExitStack() as stack,
    ):
        tiff, ome = stack.enter_context(tifffile.TiffFile(stream, offset=0)), None
        if tiff.is_ome:
            ome = OmeSet(tiff.ome_metadata, path, file.label, chain)
            if ome.changed:
                xml = ElementTree.tostring(ome.root, "unicode")
                tiff = stack.enter_context(tifffile.TiffFile(stream, offset=0, omexml=xml))
        first = tiff.pages.first
        if not (first.is_final and (first.is_shaped or (first.is_imagej and not ome))):
            _check_memory(ome.chains if ome else [chain], memory, file.label)
        if not tiff.series:
            raise damaged(file.label, "it has no image")
        if tiff.is_imagej and first.is_final and tiff.series[0].kind == "generic":
            raise damaged(file.label, "its ImageJ header describes more planes than it holds")
        yield Opened(tiff, ome)
    if heard:
        more = f" (and {len(heard) - 1} more)" if len(heard) > 1 else ""
        warn(f"{file.label} has odd headers; tifffile says: {brief(heard[0]).rstrip('.')}{more}.")


def _check_memory(chains: list[Chain], memory: int | None, label: str) -> None:
    pages = sum(chain.pages for chain in chains)
    segments = sum(chain.pages * chain.segments for chain in chains)
    needed = pages * _PAGE_BYTES + segments * _SEGMENT_BYTES
    if memory is not None and needed > max(memory, 4 * MIB):
        raise TposeError(
            f"the index of {label}, with {pages} pages and {segments} strips or tiles, takes "
            f"{format_size(needed)}, which is more than the memory cap leaves.",
            f"Raise --memory by {(needed - memory) // MIB + 64}M or more.",
        )
