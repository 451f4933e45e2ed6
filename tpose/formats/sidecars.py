"""Finds the files beside a source that describe its axes, by asking for each of a few names."""

from __future__ import annotations

import os
import re

from tpose.core.errors import os_errors
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo
from tpose.core.sidecar import Sidecar, path_beside
from tpose.core.sizes import MIB
from tpose.formats.base import Source
from tpose.storage.identity import Footprint, Role
from tpose.storage.locations import Location

LARGEST_READ = 4 * MIB  # a larger file can only be copied

KINDS = {
    "nifti": {"{stem}.bvec": "gradients", "{stem}.bval": "b-values", "{stem}.json": "bids"},
    "tiff": {
        **{f"{{stem}}.{suffix}": "world" for suffix in ("tfw", "tifw", "tiffw", "wld")},
        "{stem}.prj": "projection",
        **{f"{{name}}.{suffix}": "opaque" for suffix in ("aux.xml", "ovr", "msk", "msk.ovr")},
    },
    "mrc": {
        "{stem}.tlt": "tilts",
        "{stem}.rawtlt": "tilts",
        "{name}.mdoc": "sections",
        "{stem}.mdoc": "sections",
    },
}
"""For each format, what the file of each pattern holds."""


def with_sidecars(source: Source) -> Source:
    """A source whose sidecars count as its own. They describe the first array of a file."""
    dataset, location = source.dataset, source.location
    if dataset.format not in KINDS or not dataset.arrays or location.path == "-":
        return source
    name, info = next(iter(dataset.arrays.items()))
    if location.is_remote:
        state, found = _remote(dataset.format, location, info)
    else:
        state = _state(dataset.format, location.path)  # from before their content is read
        found = find(dataset.format, location.path, info) if state else ()
    read = tuple(Footprint.of(each.path, Role.SIDECAR) for each in found)
    if found and location.name is None:
        dataset = dataset.updated({name: replace(info, sidecars=found)})

    def fingerprint() -> str:
        if location.is_remote:
            return source.fingerprint() + state
        # Kept work holds only values, and the journals of 0.1.0 know no sidecars. So these count
        # only if they change while the source is open; a receipt looks at them for itself.
        now = _state(dataset.format, location.path)
        return source.fingerprint() + ("" if now == state else f"{state}, then{now}")

    return replace(
        source,
        dataset=dataset,
        footprints=lambda: (*source.footprints(), *read),
        fingerprint=fingerprint,
        is_bare=source.is_bare and not found,
        may_have_twins=source.may_have_twins and not state,
    )


def present(format_name: str, path: str) -> dict[str, str]:
    """By pattern, the files beside `path` that are named like sidecars."""
    paths = ((pattern, path_beside(path, pattern)) for pattern in KINDS.get(format_name, ()))
    # Most are absent, which `access` finds out without an exception.
    found = ((pattern, own) for pattern, own in paths if os.access(own, os.F_OK))
    return {pattern: own for pattern, own in found if own != path and os.path.isfile(own)}


def _state(format_name: str, path: str) -> str:
    with os_errors(f"read the files beside {path}"):
        found = {key: os.stat(own) for key, own in present(format_name, path).items()}
    return "".join(f" {key} {each.st_size} {each.st_mtime_ns}" for key, each in found.items())


def find(format_name: str, path: str, info: ArrayInfo) -> tuple[Sidecar, ...]:
    """The files that describe the array `info`, which is stored at `path`."""
    found = []
    for pattern, own in present(format_name, path).items():
        kind, content = KINDS[format_name][pattern], None
        with os_errors(f"read {own}"):
            if kind != "opaque" and os.path.getsize(own) <= LARGEST_READ:
                with open(own, "rb") as file:
                    content = file.read()
        found.append(Sidecar(pattern, kind, own, content))
    return _belonging(found, info)


def _remote(
    format_name: str, location: Location, info: ArrayInfo
) -> tuple[str, tuple[Sidecar, ...]]:
    """As `_state` and `find`, at a URL."""
    from tpose.storage.bucket.file import existing

    kinds, state, found = KINDS[format_name], "", []
    places = [location.beside(path_beside(location.file_name, pattern)) for pattern in kinds]
    for (pattern, kind), file in zip(kinds.items(), existing(places), strict=True):
        if file and file.label != location.file_label:
            is_read = kind != "opaque" and file.size() <= LARGEST_READ
            content = file.read_at(0, file.size()) if is_read else None
            found.append(Sidecar(pattern, kind, file.label, content, url=file.location.path))
            state += f" {pattern} {file.fingerprint()}"
    return state, _belonging(found, info)


def _belonging(found: list[Sidecar], info: ArrayInfo) -> tuple[Sidecar, ...]:
    has_world = any(each.kind == "world" for each in found)
    return tuple(each for each in found if _belongs(each, info, has_world))


def _belongs(sidecar: Sidecar, info: ArrayInfo, has_world: bool) -> bool:
    """Other files share a stem too: a tomogram with its tilt series, or a shapefile with a map."""
    content = sidecar.content or b""
    if sidecar.kind == "projection":
        return has_world and not os.path.exists(path_beside(sidecar.path, "{stem}.shp"))
    if sidecar.kind == "tilts":
        return len(content.split()) == (info.shape[0] if info.ndim > 2 else 1)
    if sidecar.kind == "bids":  # its keys begin with a capital
        return re.search(rb'"[A-Z]\w+"\s*:', content) is not None
    return True


def stored_page(info: ArrayInfo) -> tuple[int | None, int | None] | None:
    """The axes that count the rows and the columns of an adapted array, if it is an image."""
    from tpose.formats.tiff.adapt import PageLayout
    from tpose.formats.tiff.pages import LENGTH, WIDTH

    if (layout := PageLayout.find(info)) is None:
        return None
    rows, columns = layout.frame.slots[LENGTH], layout.frame.slots[WIDTH]
    if columns is None:  # a side of length 1 has no slot, and lies next to the other side
        columns = info.ndim - 1 if rows is None else rows + 1
    return columns - 1 if rows is None else rows, columns
