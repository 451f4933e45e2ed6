"""Finds the format of a source from its content, and that of a target from its suffix."""

from __future__ import annotations

import functools
import importlib
import os
import re
from dataclasses import dataclass

from tpose.core.errors import TposeError, UsageError, brief
from tpose.formats.base import Format, Reading, Source
from tpose.storage.files import File
from tpose.storage.locations import Location, parse_location


@dataclass(frozen=True)
class _Entry:
    """Enough to choose a format without importing it."""

    module: str
    suffixes: tuple[str, ...]
    signature: tuple[bytes, ...] = ()
    attribute: str = "FORMAT"


_HDF5 = b"\x89HDF\r\n\x1a\n"
_FORMATS = {
    "npy": _Entry("npy", (".npy",), (b"\x93NUMPY",)),
    "hdf5": _Entry("hdf5", (".h5", ".hdf5", ".hdf", ".he5", ".nxs", ".nx5"), (_HDF5,)),
    "netcdf": _Entry("hdf5", (".nc", ".nc4", ".netcdf", ".cdf"), attribute="NETCDF"),
    "zarr": _Entry("zarr", (".zarr",)),
    "ome-zarr": _Entry("zarr", (".ome.zarr",)),
    "npz": _Entry("npz", (".npz",)),
    "safetensors": _Entry("safetensors", (".safetensors",)),
    "raw": _Entry("raw", (".bin", ".raw", ".dat")),
    "netcdf3": _Entry("netcdf3", (), (b"CDF\x01", b"CDF\x02", b"CDF\x05")),
    "matlab": _Entry("matlab", (".mat",), (b"MATLAB ",)),
}
NAMES = tuple(name for name in _FORMATS if name not in ("netcdf3", "matlab"))  # those written
_BY_SUFFIX = {suffix: name for name, entry in _FORMATS.items() for suffix in entry.suffixes}
_SUFFIXES = tuple(_BY_SUFFIX)
_SUFFIX = re.compile(rf"(?:{'|'.join(map(re.escape, _SUFFIXES))})\Z", re.IGNORECASE | re.ASCII)
_OTHER_NAMES = {"netcdf4": "netcdf", "numpy": "npy"}
_LOOKALIKES = {  # how files begin that people take for ones of ours
    (b"version https://git-lfs",): "It is a Git LFS pointer: fetch the data with git lfs pull.",
    (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh"): (
        "It is compressed: unpack it, or pipe it in, as in zcat a.npy.gz | tpose - b.npy."
    ),
    (b"\x0e\x03\x13\x01",): "It is HDF4: convert it to HDF5 first, with h4toh5.",
    (
        b"<!DOCTYPE",
        b"<!doctype",
        b"<html",
    ): "It is a web page: its download failed, so fetch it again.",
    (b"\x80\x02", b"\x80\x03", b"\x80\x04\x95", b"\x80\x05\x95"): (
        "It looks pickled, and tpose never unpickles: save it with numpy.save."
    ),
}


@functools.cache
def load(name: str) -> Format:
    """Import a format."""
    entry = _FORMATS[name]
    found: Format = getattr(importlib.import_module(f"{__name__}.{entry.module}"), entry.attribute)
    return found


def source_location(given: object) -> Location:
    """Parse where a source is."""
    location = parse_location(given, _SUFFIXES, any_file=True)
    store, inside, name = location.path.partition(".zarr/")
    plain = inside and location.name is None and not {"", ".", ".."} & set(name.split("/"))
    if plain and not os.path.isfile(location.path) and is_zarr_store(f"{store}.zarr"):
        return Location(f"{store}.zarr", name)
    return location


def is_zarr_store(path: str) -> bool:
    """Whether a local folder is one, which needs no library to tell."""
    return any(os.path.isfile(os.path.join(path, n)) for n in ("zarr.json", ".zarray", ".zgroup"))


def target_location(given: object, *, format_given: bool) -> Location:
    """Parse where a target is."""
    return parse_location(given, _SUFFIXES, any_file=format_given)


def named(given: str) -> str:
    """The format that a `--format` value means: its name, or one of its suffixes."""
    word = str(given).strip().lower().lstrip(".")
    word = _OTHER_NAMES.get(word, word)
    for name, entry in _FORMATS.items():
        if word == name or f".{word}" in entry.suffixes:
            return name
    raise UsageError(f"--format {brief(given)} is not a format.", f"Use {', '.join(NAMES)}.")


def written_as(read: str) -> str:
    """The format that a target gets if it is to keep that of a source."""
    return named("netcdf" if read == "netcdf3" else read)


def usual_suffix(name: str) -> str:
    """The suffix for a new file of a format, which must be one that tpose writes."""
    if name not in NAMES:
        raise _read_only(name, "files")
    return _FORMATS[name].suffixes[0]


def split_suffix(path: str) -> tuple[str, str | None]:
    """A path without its known suffix, and the format which that stands for."""
    found = _SUFFIX.search(path)
    return (path[: found.start()], _BY_SUFFIX[found[0].lower()]) if found else (path, None)


def target_format(location: Location, given: str | None, *, piped: bool) -> Format:
    """The format to write."""
    name = given or split_suffix(location.file_label)[1] or ("npy" if piped else None)
    if name == "ome-zarr" and split_suffix(location.file_label)[1] != name:
        raise UsageError(
            f"OME-Zarr is written under a name that says so, and {location} does not.",
            "End it with .ome.zarr.",
        )
    if name in NAMES:
        return load(name)
    if name is not None:
        raise _read_only(name, str(location))
    if os.path.isdir(location.path):
        raise UsageError(
            f"the target {location} is a folder.", f"To write into it, use -t {location}."
        )
    suffixes = ", ".join(map(usual_suffix, NAMES))
    raise UsageError(
        f"the name {location} does not say which format to write.",
        f"End it with one of {suffixes}, or give --format.",
    )


def _read_only(name: str, target: str) -> UsageError:
    return UsageError(
        f"tpose reads the format {name}, but cannot write {target} in it.",
        "Write .h5 (for MATLAB's h5read), .nc (ncread) or .bin (fread) instead."
        if name == "matlab"
        else "Write netCDF-4; nccopy -k classic converts that.",
    )


def open_source(location: Location, reading: Reading) -> Source:
    """Open whatever is at `location`."""
    if location.is_remote:
        if reading.raw or split_suffix(location.file_label)[1] not in ("zarr", "ome-zarr", None):
            raise UsageError(
                f"only Zarr is read from object stores, and {location} is not.", "Fetch it first."
            )
        return load("zarr").open(location, None, reading)
    if location.path != "-" and os.path.isdir(location.path) and not reading.raw:
        return load("zarr").open(location, None, reading)
    label = "standard input" if location.path == "-" else location.path
    file = File.open(location.path, label=label)
    try:
        piped = file.size() is None
        if piped and os.isatty(file.descriptor):
            raise UsageError(f"{label} is a terminal.", "Pipe an array in, or name a file.")
        if piped and reading.spool:
            file = file.spooled(reading.scratch)
        return load("raw" if reading.raw else _detect(file)).open(location, file, reading)
    except BaseException:
        file.close()
        raise


def _detect(file: File) -> str:
    if (size := file.size()) is None:
        return "npy"
    if size == 0:
        raise TposeError(f"{file.label} is empty.", "Fetch it or save it again.")
    start = file.read_at(os.lseek(file.descriptor, 0, os.SEEK_CUR), 64)
    for name, entry in _FORMATS.items():
        if start.startswith(entry.signature):
            return name
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        from tpose.formats.zips import zarr_root

        return "npz" if zarr_root(file) is None else "zarr"
    has_length = start[5:8] == bytes(3) or file.label.endswith(".safetensors")
    if has_length and start[8:].lstrip().startswith(b"{"):
        return "safetensors"
    # HDF5 may begin after a user block, at 512 times a power of two.
    if any(file.read_at(1 << bit, 8) == _HDF5 for bit in range(9, size.bit_length())):
        return "hdf5"
    raise _unknown(file.label, start)


def _unknown(label: str, start: bytes) -> TposeError:
    remedy = "If it holds bare values, describe them with --raw, as in --raw i2:-1,385."
    if label.lower().endswith(".mat"):
        remedy = "If it is an old MATLAB file, save it again with save('FILE.mat', '-v7.3')."
    for signatures, hint in _LOOKALIKES.items():
        if start.startswith(signatures):
            remedy = hint
    return TposeError(f"{label} is in no format that tpose reads.", remedy)
