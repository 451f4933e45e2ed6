"""The other files of an OME-TIFF set, which are read only from the folder of the file itself."""

from __future__ import annotations

import math
import os
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import tifffile

from tpose.core.errors import TposeError, brief
from tpose.formats.tiff.chain import PAGES, Chain, damaged, walk
from tpose.storage.bytes import Bytes
from tpose.storage.files import File
from tpose.storage.locations import Location

MAX_XML = 256 << 20  # bytes in a companion file
# An acquisition that was stopped early lacks planes, but hardly more than this many for each.
_MOST_ABSENT = 1000


def beside(path: str, name: str, label: str) -> str:
    """The path of the file that `path` names as `name`."""
    folder = os.path.dirname(os.path.abspath(path))
    found = os.path.join(folder, name)
    folders = (os.path.realpath(folder), os.path.dirname(os.path.realpath(path)))
    is_bare = name.removeprefix("./") == os.path.basename(name)
    if not is_bare or os.path.dirname(os.path.realpath(found)) not in folders:
        raise _outside(label, name)
    if not os.path.isfile(found):
        raise _missing(label, name)
    return found


def _outside(label: str, name: str) -> TposeError:
    return TposeError(
        f"{label} names the file {brief(name)!r}, which lies outside its folder.",
        "Copy all files of the set into one folder, where each is named without a path.",
    )


def _missing(label: str, name: str) -> TposeError:
    return TposeError(
        f"{label} is one file of a set, and {brief(name)!r} is missing from its folder.",
        "Put all files of the set into one folder, under the names that they were saved with; "
        f"or read this file alone, as {label}:{PAGES}.",
    )


def member(first: Bytes, path: str) -> AbstractContextManager[Bytes]:
    """Open another file of the set of `first`. One at a URL stays open, and keeps its version."""
    if not first.is_remote:
        return closing(File.open(path))
    (found,) = first.beside([Location(path).file_name])
    assert found is not None
    return nullcontext(found)


class RemoteSet(tifffile.TiffFile):  # type: ignore[misc]
    """Gives tifffile the other files of a set by their UUIDs, since it can open only paths."""

    def __init__(self, stream: Any, ome: OmeSet) -> None:
        self.others = {
            uuid: tifffile.TiffFile(each.stream(), offset=0) for uuid, each in ome.remote.items()
        }
        xml = ElementTree.tostring(ome.root, "unicode")
        # The reader of Micro-Manager's own index would pass over the other files.
        super().__init__(stream, offset=0, omexml=xml, is_mmstack=False)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, self.others | value if name == "_files" else value)


def parse(xml: str | bytes, label: str) -> Element:
    """The root of an OME-XML document."""
    try:
        return ElementTree.fromstring(xml)
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise damaged(label, f"its OME-XML cannot be parsed ({brief(error)})") from None


class OmeSet:
    """The OME-XML that describes a file's whole set, once every file that it names is checked."""

    def __init__(self, xml: str, path: str, file: Bytes, chain: Chain) -> None:
        self.root, self._path, self._label = parse(xml, file.label), path, file.label
        self._file = file
        self.remote: dict[str | None, Bytes] = {}  # by UUID, the other files if they are at URLs
        self.files: list[str] = []  # but for the file itself
        self.chains = [chain]
        self.changed = False  # whether tifffile must be given `root` in place of the file's XML
        if (stub := self.root.find("{*}BinaryOnly")) is not None:
            self.root, self.changed = self._from_companion(stub.get("MetadataFile", "")), True
        self._check(self._page_counts(chain))

    def _beside(self, name: str) -> str:
        if not self._file.is_remote:
            return beside(self._path, name, self._label)
        if "/" in name.removeprefix("./"):
            raise _outside(self._label, name)
        if (found := self._file.beside([name.removeprefix("./")])[0]) is None:
            raise _missing(self._label, name)
        return found.label

    def _from_companion(self, name: str) -> Element:
        path = self._beside(name)
        self.files.append(path)
        with member(self._file, path) as file:
            if file.read_at(0, 2) in (b"II", b"MM"):
                root = parse(tifffile.tiffcomment(file.stream()) or "", path)
            elif (size := file.size() or 0) <= MAX_XML:
                root = parse(file.read_at(0, size), path)
            else:
                raise damaged(path, f"it is too long for OME-XML ({size} bytes)")
        root.attrib.pop("UUID", None)  # tifffile would take it for that of the file itself
        return root

    def _page_counts(self, own: Chain) -> dict[str | None, int]:
        """By UUID, the number of pages in each file of the set. None is the file itself."""
        names = {each.text: each.get("FileName", "") for each in self.root.iterfind(".//{*}UUID")}
        if len(names) == 1 and "UUID" not in self.root.attrib and not self.changed:
            self.root.set("UUID", next(iter(names)) or "")  # a lone file may have been renamed
            self.changed = True
        counts = {None: own.pages, self.root.get("UUID"): own.pages}
        self._file.beside([name for uuid, name in names.items() if uuid not in counts])  # at once
        for uuid, name in names.items():
            if uuid not in counts:
                path = self._beside(name)
                with member(self._file, path) as file:
                    chain = walk(file)
                counts[uuid] = chain.pages
                if file.is_remote:
                    self.remote[uuid] = file
                if name != Location(self._path).file_name:
                    self.files.append(path)
                    self.chains.append(chain)
        return counts

    def _check(self, counts: dict[str | None, int]) -> None:
        """Refuse claims of pages that are not there, for which tifffile would give zeros."""
        for pixels in self.root.iterfind("{*}Image/{*}Pixels"):
            present = 0
            for data in pixels.iterfind("{*}TiffData"):
                uuid = data.find("{*}UUID")
                pages = counts[None if uuid is None else uuid.text]
                stated = data.get("PlaneCount", data.get("NumPlanes", int("IFD" in data.attrib)))
                count = int(stated) or pages
                if (end := int(data.get("IFD", 0)) + count) > pages:
                    cause = f"its OME-XML describes {end} pages in a file that has {pages}"
                    raise damaged(self._label, cause)
                present += count
            claimed = math.prod(int(pixels.get(f"Size{letter}", 1)) for letter in "ZT")
            channel = pixels.find("{*}Channel")
            samples = 1 if channel is None else max(1, int(channel.get("SamplesPerPixel", 1)))
            claimed *= int(pixels.get("SizeC", 1)) // samples
            if present and claimed > present * _MOST_ABSENT:
                cause = f"its OME-XML describes {claimed} planes, and it has {present}"
                raise damaged(self._label, cause)
