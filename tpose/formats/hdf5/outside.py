"""Finds the other files that a dataset's values come from. HDF5 reads a missing one as fill."""

from __future__ import annotations

import itertools
import math
import os
from dataclasses import dataclass, field
from typing import Any

import h5py
from h5py import h5s

from tpose.core.box import Box, Shape, whole
from tpose.core.errors import TposeError
from tpose.core.sizes import KIB
from tpose.formats.hdf5 import memory
from tpose.formats.hdf5.chunk_index import chunk_grid
from tpose.formats.hdf5.filters import load_plugins
from tpose.formats.hdf5.nodes import decoded
from tpose.formats.hdf5.opening import open_to_read

_DEEPEST = 16  # levels of virtual datasets; more are taken for a loop
_OPEN_DATASET = 16 * KIB  # the memory of an open dataset, beyond that of its file


@dataclass
class Outside:
    """The files behind a virtual dataset or one with external storage, and what they cost."""

    files: dict[str, None] = field(default_factory=dict)
    nodes: dict[tuple[str, str], None] = field(default_factory=dict)  # each a file and a dataset
    chunks: tuple[int, ...] | None = None  # of a virtual dataset's sources, as a hint for planning
    finest_chunks: tuple[int, ...] | None = None  # the least that any source has along each axis
    largest_chunk: int = 0  # in bytes
    # For each mapping, the bounds of what it fills and the number of its source.
    mappings: list[tuple[Box, int]] = field(default_factory=list)
    source_bytes: list[int] = field(default_factory=list)  # the memory of each source while open


def trace(item: Any, label: str) -> Outside:
    """List the files that a dataset's values come from, and refuse it if one is missing."""
    found = Outside()
    _trace(item, label, found, 0)
    return found


def place_of(item: Any) -> tuple[str, str]:
    """The file that holds a dataset, after any external links, and its name there."""
    return str(item.file.filename), decoded(item.name)


def _trace(item: Any, label: str, found: Outside, depth: int) -> None:
    creation = item.id.get_create_plist()
    if creation.get_external_count():
        _trace_external(item, creation, label, found)
    if creation.get_layout() == h5py.h5d.VIRTUAL:
        _trace_virtual(item, creation, label, found, depth)


def _trace_external(item: Any, creation: Any, label: str, found: Outside) -> None:
    left, folder = item.size * item.id.get_type().get_size(), external_prefix(item)
    for number in range(creation.get_external_count()):
        name, offset, size = creation.get_external(number)
        path, needed = os.path.join(folder, decoded(name)), min(size, left)
        if needed and (not os.path.isfile(path) or os.path.getsize(path) < offset + needed):
            raise _gone(label, f"{path} is missing or too short")
        left -= needed
        found.files[path] = None


def _trace_virtual(item: Any, creation: Any, label: str, found: Outside, depth: int) -> None:
    if depth > _DEEPEST:
        raise _gone(label, "its virtual sources lead back to it")
    load_plugins()
    numbers: dict[tuple[str, str], int] = {}
    for mapping in range(creation.get_virtual_count()):
        file_name, name = (
            creation.get_virtual_filename(mapping),
            creation.get_virtual_dsetname(mapping),
        )
        is_pattern = "%b" in file_name + name  # the dataset is as long as the files that exist
        for box in _bounds(creation.get_virtual_vspace(mapping), item.shape, is_pattern):
            if is_pattern:
                found.mappings.append((box, len(found.source_bytes)))
                found.source_bytes.append(2 * memory.OPEN_FILE)
            else:
                found.mappings.append(
                    (box, numbers.get((file_name, name), len(found.source_bytes)))
                )
        if is_pattern:
            found.files[file_name] = None
        elif (file_name, name) not in numbers:
            numbers[file_name, name] = len(found.source_bytes)
            _trace_source(item, file_name, name.replace("%%", "%"), label, found, depth)


def _trace_source(
    item: Any, file_name: str, name: str, label: str, found: Outside, depth: int
) -> None:
    path, inner = _virtual_path(item.file.filename, file_name.replace("%%", "%")), Outside()
    open_bytes = 0 if file_name == "." else memory.OPEN_FILE
    try:
        with open_to_read(path) as file:
            source = file[name]
            _trace(source, label, inner, depth + 1)
            found.nodes |= {(path, name): None, place_of(source): None, **inner.nodes}
            if chunks := source.chunks:
                inner.chunks = inner.finest_chunks = chunks
                inner.largest_chunk = math.prod(chunks) * source.id.get_type().get_size()
                count = math.prod(chunk_grid(source.shape, chunks))
                open_bytes += memory.index_cache(count, limited=False)
    except (OSError, KeyError, AttributeError):
        raise _gone(label, f"its source {path}:{name} is missing or cannot be opened") from None
    found.files |= inner.files
    if file_name != ".":
        found.files[path] = None
    found.source_bytes.append(open_bytes + _OPEN_DATASET + sum(inner.source_bytes))
    found.largest_chunk = max(found.largest_chunk, inner.largest_chunk)
    if inner.chunks and len(inner.chunks) == item.ndim:
        found.chunks = found.chunks or inner.chunks
    if inner.finest_chunks and item.ndim:
        # Sources of another rank are mostly frames that are stacked along the first axes.
        finest = ((1,) * item.ndim + inner.finest_chunks)[-item.ndim :]
        found.finest_chunks = tuple(map(min, finest, found.finest_chunks or finest))


def _bounds(selection: Any, shape: Shape, is_pattern: bool) -> list[Box]:
    """Boxes around what a mapping fills: one, or for a pattern, one for each of its sources."""
    if selection.get_select_type() == h5s.SEL_NONE:
        return []
    if selection.get_select_type() == h5s.SEL_ALL:
        return [whole(shape)]
    if not selection.is_regular_hyperslab():
        sides = zip(*selection.get_select_bounds(), shape, strict=True)
        return [tuple(slice(first, min(last + 1, extent)) for first, last, extent in sides)]
    axes = []
    for start, stride, count, block, extent in zip(
        *selection.get_regular_hyperslab(), shape, strict=True
    ):
        if is_pattern and count == h5s.UNLIMITED:
            axes.append([slice(at, min(at + block, extent)) for at in range(start, extent, stride)])
        else:  # an unlimited count or block is a very large number
            axes.append([slice(start, min(start + (count - 1) * stride + block, extent))])
    return [box for box in itertools.product(*axes) if all(s.start < s.stop for s in box)]


def external_prefix(item: Any) -> str:
    """The folder for external storage: the current one, as in HDF5, or else the file's own."""
    given = decoded(item.id.get_access_plist().get_efile_prefix())
    if given or os.path.exists(item.id.get_create_plist().get_external(0)[0]):
        return given
    return os.path.dirname(os.path.abspath(str(item.file.filename)))


def _virtual_path(holder: str, name: str) -> str:
    """Find a virtual dataset's source file, by trying the places that HDF5 does in its order."""
    if name == ".":
        return holder
    if os.path.isabs(name) and os.path.exists(name):
        return name
    beside, short = os.path.dirname(holder), os.path.basename(name) if os.path.isabs(name) else name
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", beside or ".").split(":")
    folders = [*filter(None, prefixes), beside, "", os.path.dirname(os.path.realpath(holder))]
    paths = (os.path.join(folder, short) for folder in folders)
    return next(filter(os.path.exists, paths), os.path.join(beside, name))


def _gone(label: str, cause: str) -> TposeError:
    return TposeError(
        f"{label} keeps its data in other files, and {cause}.",
        "Put those files back where it expects them.",
    )
