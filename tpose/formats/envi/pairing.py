"""Finds the two files of an ENVI image from either one. Only their own folder is searched.

The header of `scene.img` is `scene.hdr` or `scene.img.hdr`. The data file has no fixed suffix, and
the two names may differ in letter case.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from itertools import takewhile

from tpose.core.errors import MissingError, TposeError, UsageError, listing, os_errors
from tpose.storage.bytes import Bytes
from tpose.storage.files import File
from tpose.storage.folders import names_from
from tpose.storage.locations import Location

_HEADER, _USUAL = ".hdr", ".img"
_DATA = ("", _USUAL, ".dat", ".raw", ".bin", ".bsq", ".bil", ".bip", ".sli", ".hyspex", ".envi")


def is_header(start: bytes) -> bool:
    """Whether a file that begins so is an ENVI header. ESRI's `.hdr` is another format."""
    return re.match(rb"(\xef\xbb\xbf)?\s*ENVI\s", start) is not None


def is_header_name(path: str) -> bool:
    """Whether a name says that its file is the header."""
    return path.lower().endswith(_HEADER)


def _beside(path: str, stem: str) -> list[str]:
    """The files in the folder of `path` that are named `stem`, with any suffix or none."""
    start = f"{stem.lower()}."
    names = takewhile(
        lambda n: n.lower().startswith(start), names_from(os.path.dirname(path), start)
    )
    suffixes = dict.fromkeys(name[len(stem) :].lower() for name in names)
    return _in_any_case(path, stem, ["", *suffixes])


def _spellings(folder: str, lower: str) -> Iterable[str]:
    return takewhile(lambda name: name.lower() == lower, names_from(folder, lower))


def _in_any_case(path: str, stem: str, suffixes: Iterable[str]) -> list[str]:
    """Of the files that differ only in letter case, those that spell `stem` alike are preferred."""
    folder, found = os.path.dirname(path), []
    for suffix in suffixes:
        names = _spellings(folder, (stem + suffix).lower())
        paths = [p for name in names if os.path.isfile(p := os.path.join(folder, name))]
        found += [p for p in paths if p.startswith(os.path.join(folder, stem))] or paths
    return found


def _existing(path: str, stem: str, suffixes: tuple[str, ...]) -> list[str]:
    """Exact names are tried first, since the listing of a folder may be out of date."""
    exact = (os.path.join(os.path.dirname(path), stem + suffix) for suffix in suffixes)
    return list(filter(os.path.isfile, exact)) or _in_any_case(path, stem, suffixes)


def header_of(data: str) -> str | None:
    """The header of a data file, if it has one. `scene.sta` has none if `scene.img` is there."""
    name = os.path.basename(data)
    bare, suffix = os.path.splitext(name)
    may_share = suffix and (suffix.lower() in _DATA or not _existing(data, bare, _DATA))
    for stem in [name, bare] if may_share else [name]:
        for path in _existing(data, stem, (_HEADER,)):
            with os_errors(f"read {path}"), open(path, "rb") as file:
                if is_header(file.read(64)):
                    return path
    return None


def _stem(header: str) -> str:
    name = os.path.basename(header)
    return name[: -len(_HEADER)] if is_header_name(name) else os.path.splitext(name)[0]


def data_of(header: str, size: int | None) -> str:
    """The data file of a header. Its `size` decides among several, and admits any suffix."""
    found = [path for path in _existing(header, _stem(header), _DATA) if path != header]
    found = [path for path in found if _is_described(path, header)]
    if len(found) != 1:
        beside = _beside(header, _stem(header))
        fitting = [p for p in found or beside if p != header and os.path.getsize(p) == size]
        found = [path for path in fitting if _is_described(path, header)] or found
    return _only(found, header)


def _only(found: list[str], header: str) -> str:
    if len(found) > 1:
        raise UsageError(
            f"{header} may describe any of {listing(found)}.",
            f"Name the data file in its place, as in {found[0]}.",
        )
    if not found:
        expected = os.path.join(os.path.dirname(header), _stem(header) + _USUAL)
        raise MissingError(
            f"{header} has no data file beside it, such as {expected}.",
            "Put the data file in the header's folder, under the same name without .hdr.",
            expected,
        )
    return found[0]


def has_header(data: Bytes) -> bool:
    """Whether an open file has a header beside it."""
    return (_remote_header(data) if data.is_remote else header_of(data.label)) is not None


def open_header(data: Bytes) -> Bytes:
    """The header of an open file that has one."""
    header = _remote_header(data) if data.is_remote else None
    return header or File.open(header_of(data.label) or "")


def open_data(header: Bytes, size: int | None) -> Bytes:
    """The data file of an open header, as `data_of` finds it."""
    if header.is_remote:
        return _remote_data(header, size)
    return File.open(data_of(header.label, size))


def _remote_header(data: Bytes) -> Bytes | None:
    """As `header_of`, at a URL. A web server lists no names, so only the usual ones are tried."""
    name = Location(data.label).file_name
    bare, suffix = os.path.splitext(name)
    stems = [name, bare] if suffix and suffix.lower() in _DATA else [name]
    found = data.beside([stem + each for stem in stems for each in (_HEADER, _HEADER.upper())])
    return next((each for each in found if each and is_header(each.read_at(0, 64))), None)


def _remote_data(header: Bytes, size: int | None) -> Bytes:
    """As `data_of`, at a URL."""
    name = Location(header.label).file_name
    suffixes = [each.upper() if name.endswith(_HEADER.upper()) else each for each in _DATA]
    opened = filter(None, header.beside([_stem(name) + each for each in suffixes]))
    found = {each.label: each for each in opened if each.label != header.label}
    owners = {label: _remote_header(each) for label, each in found.items()}
    labels = [label for label, owner in owners.items() if not owner or owner.label == header.label]
    fitting = [label for label in labels if found[label].size() == size]
    return found[_only(fitting or labels, header.label)]


def _is_described(data: str, header: str) -> bool:
    """False for `scene.img` and `scene.hdr` if there is a `scene.img.hdr`."""
    own = data + _HEADER
    return not os.path.isfile(own) or not os.path.exists(header) or os.path.samefile(own, header)


def target_files(path: str) -> tuple[str, str]:
    """The header and the data file that a target stands for. An existing pair keeps its names."""
    stem = path[: -len(_HEADER)]
    usual = stem if os.path.splitext(stem)[1].lower() in _DATA[1:] else stem + _USUAL
    header, data = (
        (path, usual) if is_header_name(path) else (os.path.splitext(path)[0] + _HEADER, path)
    )
    if Location(path).is_remote:
        from tpose.storage.bucket.file import existing

        names = {data + _HEADER, *(header[: -len(_HEADER)] + each for each in _DATA)}
        found = existing([Location(each) for each in sorted(names - {header, data})])
        return _unrivalled(header, data, [each.label for each in found if each and each.size()])
    if not is_header_name(path):
        return header_of(path) or header, path
    if os.path.exists(path):
        try:
            return path, data_of(path, None)
        except MissingError:
            return path, usual
    others = [
        p for p in _existing(path, _stem(path), _DATA) if p != usual and _is_described(p, path)
    ]
    return _unrivalled(path, usual, others)


def _unrivalled(header: str, data: str, others: list[str]) -> tuple[str, str]:
    if others:
        kind, own = ("header", data) if is_header_name(others[0]) else ("data file", header)
        raise TposeError(
            f"readers would take {others[0]} for the {kind} of {own}.",
            "Give the target another name, or put it in another folder.",
        )
    return header, data
