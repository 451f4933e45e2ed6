"""Finds the format of a source from its content, and that of a target from its suffix."""

from __future__ import annotations

import contextlib
import functools
import importlib
import operator
import os
import re
from typing import cast

from tpose.core.errors import TposeError, UsageError, brief, damaged
from tpose.core.model import Dataset
from tpose.core.options import FORMAT, TARGET_FOLDER
from tpose.formats.base import Format, Reading, Source
from tpose.formats.ml_types import with_ml_types
from tpose.formats.probes import Sample
from tpose.formats.probes import is_store as is_store
from tpose.formats.registry import BY_NAME, BY_SUFFIX, ROWS, Container, Traits
from tpose.formats.sidecars import with_sidecars
from tpose.storage.bytes import Bytes
from tpose.storage.files import File
from tpose.storage.locations import Location, ObjectLocation, is_array_object, parse_location

NAMES = tuple(row.name for row in ROWS if row.written_as is None)
"""The formats that can be written."""

_SUFFIXES = tuple(BY_SUFFIX)
_LONGEST_SUFFIX = max(map(len, _SUFFIXES))
_SUFFIX = re.compile(rf"(?:{'|'.join(map(re.escape, _SUFFIXES))})\Z", re.IGNORECASE | re.ASCII)
_STORE = next(row for row in ROWS if row.container is Container.FOLDER)  # of folders and URLs


@functools.cache
def load(name: str) -> Format:
    """Import a format."""
    module, _, attribute = BY_NAME[name].module.partition(":")
    found: Format = getattr(importlib.import_module(f"{__name__}.{module}"), attribute or "FORMAT")
    return found


def traits(dataset: Dataset) -> Traits:
    """The traits of the format that a dataset was read from."""
    row = BY_NAME.get(dataset.format)
    return row.traits if row else Traits()


def source_location(given: object) -> Location:
    """Parse where a source is."""
    if is_array_object(given):
        from tpose.formats.objects import location_of

        return location_of(given)
    location = parse_location(given, _SUFFIXES, any_file=True)
    store, inside, name = location.path.partition(".zarr/")
    is_array_path = inside and location.name is None and not {"", ".", ".."} & set(name.split("/"))
    if is_array_path and not os.path.isfile(location.path) and is_store(f"{store}.zarr"):
        return Location(f"{store}.zarr", name)
    return location


def target_location(given: object, *, format_given: bool) -> Location:
    """Parse where a target is."""
    return parse_location(given, _SUFFIXES, any_file=format_given)


def named(given: str) -> str:
    """The format that a `--format` value means: its name, or one of its suffixes."""
    word = str(given).strip().lower().lstrip(".")
    for row in ROWS:
        if word in (row.name, *row.aliases) or f".{word}" in row.suffixes:
            return row.name
    raise UsageError(f"{FORMAT(brief(given))} is not a format.", f"Use {', '.join(NAMES)}.")


def written_as(read: str) -> str:
    """The format that a target gets if it is to keep that of a source."""
    return BY_NAME[read].written_as or read


def usual_suffix(name: str) -> str:
    """The suffix for a new file of a format, which must be one that tpose writes."""
    if name not in NAMES:
        raise _read_only(name, "files")
    return BY_NAME[name].suffixes[0]


@functools.lru_cache(maxsize=4)  # a folder job asks several times for each file
def split_suffix(path: str) -> tuple[str, str | None]:
    """A path without its known suffix, and the format which that stands for."""
    found = _SUFFIX.search(path, len(path) - _LONGEST_SUFFIX)
    return (path[: found.start()], BY_SUFFIX[found[0].lower()].name) if found else (path, None)


def target_format(location: Location, given: str | None, *, piped: bool) -> Format:
    """The format to write."""
    name = given or split_suffix(location.file_label)[1] or ("npy" if piped else None)
    if name and BY_NAME[name].needs_suffix and split_suffix(location.file_label)[1] != name:
        raise UsageError(
            f"the format {name} is written under a name that says so, and {location} does not.",
            f"End it with {usual_suffix(name)}.",
        )
    if name in NAMES:
        return load(name)
    if name is not None:
        raise _read_only(name, str(location))
    if os.path.isdir(location.path):
        raise UsageError(
            f"the target {location} is a folder.",
            f"To write into it, use {TARGET_FOLDER(location)}.",
        )
    suffixes = ", ".join(map(usual_suffix, NAMES))
    raise UsageError(
        f"the name {location} does not say which format to write.",
        f"End it with one of {suffixes}, or give {FORMAT}.",
    )


def _read_only(name: str, target: str) -> UsageError:
    return UsageError(
        f"tpose reads the format {name}, but cannot write {target} in it.",
        f"Use {FORMAT(written_as(name))}.",
    )


def open_source(location: Location, reading: Reading) -> Source:
    """Open whatever is at `location`, with the files beside it that describe it."""
    source = _opened(location, reading)
    try:
        return source if reading.own else with_sidecars(with_ml_types(source))
    except BaseException:
        source.close()
        raise


def _opened(location: Location, reading: Reading) -> Source:
    if isinstance(location, ObjectLocation):
        return load("array").open(location, None, reading)
    if location.is_remote:
        return _opened_remote(location, reading)
    if location.path != "-" and os.path.isdir(location.path) and not reading.raw:
        if not reading.own and not is_store(location.path):
            from tpose.formats.foreign import refuse_n5

            refuse_n5(location.path)
        return load(_STORE.name).open(location, None, reading)
    label = "standard input" if location.path == "-" else location.path
    file = File.open(location.path, label=label)
    try:
        piped = file.size() is None
        if piped and os.isatty(file.descriptor):
            raise UsageError(f"{label} is a terminal.", "Pipe an array in, or name a file.")
        if piped and reading.spool:
            file = file.spooled(reading.scratch)
        return _opened_file(location, file, reading)
    except BaseException:
        file.close()
        raise


def _opened_file(location: Location, file: Bytes, reading: Reading) -> Source:
    name = reading.format or ("raw" if reading.raw else _detect(file))
    return load(name).open(location, file, reading)


def _opened_remote(location: Location, reading: Reading) -> Source:
    """A URL is a file or a store by its suffix. With no suffix, it is a file if one is there."""
    from tpose.storage.bucket.file import existing

    label, file = location.file_label, None
    named = split_suffix(label)[1]
    if reading.raw or (named and BY_NAME[named].container is not Container.FOLDER):
        file = _opened_while_loading(location, named or "raw", reading)
    elif not (named or reading.own or ".zarr/" in label) and label.count("/") > 2:
        (file,) = existing([location], reading.scratch)
        file = file if file and file.size() else None  # an empty object marks a folder
    if file is None:
        return load(_STORE.name).open(location, None, reading)
    try:
        return _opened_file(location, file, reading)
    except BaseException:
        file.close()
        raise


def _opened_while_loading(location: Location, likely: str, reading: Reading) -> Bytes:
    """The `likely` format's library is imported while the server's first answer is waited for."""
    from tpose.storage.bucket.file import RemoteFile, server_of
    from tpose.storage.fetching import in_flight

    def loaded() -> None:
        with contextlib.suppress(TposeError):  # its extra is missing, and may not be needed
            load(likely)

    _connected = server_of(location)  # the client's own imports would hold up the request
    steps = [lambda: RemoteFile(location.path, reading.scratch), loaded]
    return cast(Bytes, in_flight(operator.call, steps)[0])


def _detect(file: Bytes) -> str:
    if (size := file.size()) is None:
        return "npy"
    if size == 0:
        raise damaged(f"{file.label} is empty.")
    sample = Sample(file, size)
    for row in ROWS:
        if row.probe and row.probe(sample):
            return row.name
    from tpose.formats.foreign import unknown

    raise unknown(file.label, sample.start)
