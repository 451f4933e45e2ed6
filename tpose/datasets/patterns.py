"""Expands the sources that stand for several: paths with fields, and globs within a file.

img_t{t}_{c}.tif             every `img_t*_*.tif`, each with the text of its two fields
master.h5:/entry/data/data_* every node of that file whose path matches
model.safetensors.index.json one source, which is marked as a checkpoint's index
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Iterator

from tpose import formats
from tpose.core.errors import MissingError, UsageError, brief
from tpose.core.frozen import replace
from tpose.core.model import Extra, ancestors, join
from tpose.core.options import STACK
from tpose.datasets.globs import natural_key, source_locations
from tpose.datasets.tree import INDEX, Index, WithFields
from tpose.formats.base import Reading
from tpose.storage.locations import Location, ObjectLocation

_FIELD = r"\{([A-Za-z_][A-Za-z0-9_]*)(?::[^{}]*)?\}"
_MAGIC = r"[*?]|\[.+\]"
_GLOB = {"**/": "(?:.*/)?", "*": "[^/]*", "?": "[^/]"}


def sources_in(given: Iterable[object], *, stacks: bool = False) -> list[Location]:
    """Where the sources are. A path may have fields if the job `stacks` them."""
    found = [each for item in given for path in _paths(item, stacks) for each in _within(path)]
    for each in found if stacks else ():
        if _field_names(each) != _field_names(found[0]):
            raise UsageError(
                f"{found[0]} and {each} come from paths that differ in their fields.",
                "Give every path the same fields, in the same order.",
            )
    return found


def _field_names(location: Location) -> list[str]:
    return [name for name, _ in location.fields] if isinstance(location, WithFields) else []


def _paths(item: object, stacks: bool) -> list[Location]:
    location = formats.source_location(item)
    path = location.path
    if isinstance(location, ObjectLocation):
        return [location]
    if "{" not in path or not re.search(_FIELD, path) or os.path.lexists(path):
        return list(map(_marked, source_locations([item])))
    if not stacks:
        raise UsageError(
            f"{brief(path)} has fields, which become new axes.",
            f"Give {STACK} by itself, or write * in place of each field.",
        )
    glob = re.sub(rf"(?:{_FIELD}|\*(?=\{{)|(?<=\}})\*)+", "*", path)
    pattern = _pattern(path)
    every = source_locations([glob])
    matches = ((each, pattern.fullmatch(re.sub("(?<!:)//+", "/", each.path))) for each in every)
    found: list[Location] = [
        WithFields(each.path, location.name or each.name, tuple(match.groupdict().items()))
        for each, match in matches
        if match
    ]
    if not found:
        raise MissingError(f"no file matches {brief(path)}.", "Check the pattern.", path)
    return found


def _pattern(path: str) -> re.Pattern[str]:
    """A field takes as little as it can, or digits if it has a width. A repeated one is equal."""
    seen = set[str]()

    def translated(match: re.Match[str]) -> str:
        text, name = match[0], match[1]
        if name in seen:
            return f"(?P={name})"
        if name:
            seen.add(name)
            width = re.search(r":0?([1-9][0-9]?)d?\}", text)
            return f"(?P<{name}>{f'[0-9]{{{width[1]},}}?' if width else '[^/]+?'})"
        return _GLOB.get(text) or ("[^/]" if len(text) > 1 else re.escape(text))

    tokens = rf"{_FIELD}|\*\*/|\[.[^\]/]*\]|."
    return re.compile(re.sub(tokens, translated, re.sub("(?<!:)//+", "/", path), flags=re.DOTALL))


def _marked(location: Location) -> Location:
    is_index = location.file_label.endswith(INDEX)
    return Index(location.path, location.name) if is_index else location


def _within(location: Location) -> Iterator[Location]:
    """A name is a glob only if the file has no node that is called so."""
    name = location.name or ""
    if not re.search(_MAGIC, name) or location.is_pipe or isinstance(location, Index):
        yield location
        return
    from fnmatch import fnmatchcase

    top = next(each for each in reversed(ancestors(name)) if not re.search(_MAGIC, each))
    above = formats.open_source(Location(location.path, top or None), Reading())
    with contextlib.closing(above):
        nodes = above.dataset.nodes.items()
        # A link whose file is missing is a match too, so that no frames are passed over.
        own = [p for p, node in nodes if p and (not isinstance(node, Extra) or node.is_elsewhere)]
    paths, parts = [join(top, each) for each in own], name.split("/")
    matches = [
        path
        for path in paths
        if path.count("/") == len(parts) - 1 and all(map(fnmatchcase, path.split("/"), parts))
    ]
    if name not in paths and not matches:
        raise MissingError(
            f"nothing in {location.file_label} matches {brief(name)}.",
            "Check the pattern against the names that the file has.",
            location.file_label,
        )
    for each in [name] if name in paths else sorted(matches, key=natural_key):
        yield replace(location, name=each)
