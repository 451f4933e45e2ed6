"""The other files of an OME-TIFF set, which are read only from the folder of the file itself."""

from __future__ import annotations

import math
import os
from contextlib import closing
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import tifffile

from tpose.core.errors import TposeError, brief
from tpose.formats.tiff.chain import PAGES, Chain, damaged, walk
from tpose.storage.files import File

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
        raise TposeError(
            f"{label} names the file {brief(name)!r}, which lies outside its folder.",
            "Copy all files of the set into one folder, where each is named without a path.",
        )
    if not os.path.isfile(found):
        raise TposeError(
            f"{label} is one file of a set, and {brief(name)!r} is missing from its folder.",
            "Put all files of the set into one folder, under the names that they were saved with; "
            f"or read this file alone, as {label}:{PAGES}.",
        )
    return found


def parse(xml: str | bytes, label: str) -> Element:
    """The root of an OME-XML document."""
    try:
        return ElementTree.fromstring(xml)
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise damaged(label, f"its OME-XML cannot be parsed ({brief(error)})") from None


class OmeSet:
    """The OME-XML that describes a file's whole set, once every file that it names is checked."""

    def __init__(self, xml: str, path: str, label: str, chain: Chain) -> None:
        self.root, self._path, self._label = parse(xml, label), path, label
        self.files: list[str] = []  # but for the file itself
        self.chains = [chain]
        self.changed = False  # whether tifffile must be given `root` in place of the file's XML
        if (stub := self.root.find("{*}BinaryOnly")) is not None:
            self.root, self.changed = self._from_companion(stub.get("MetadataFile", "")), True
        self._check(self._page_counts(chain))

    def _from_companion(self, name: str) -> Element:
        path = beside(self._path, name, self._label)
        self.files.append(path)
        with closing(File.open(path)) as file:
            if file.read_at(0, 2) in (b"II", b"MM"):
                root = parse(tifffile.tiffcomment(path) or "", path)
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
        for uuid, name in names.items():
            if uuid not in counts:
                path = beside(self._path, name, self._label)
                with closing(File.open(path)) as file:
                    chain = walk(file)
                counts[uuid] = chain.pages
                if name != os.path.basename(self._path):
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
