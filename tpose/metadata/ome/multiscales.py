"""The JSON in which OME-Zarr 0.4 and 0.5 describe an image: reading it, and reordering it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tpose.axes.names import describe
from tpose.core.errors import OneArrayUsageError
from tpose.core.model import ArrayInfo, Names
from tpose.core.options import AXES, RENAME

Entry = dict[str, Any]
"""One image in a group's list of `multiscales`."""

_VERSIONS = {2: "0.4", 3: "0.5"}  # by the version of Zarr
_KEYS = (
    "multiscales",
    "omero",
    "labels",
    "image-label",
    "plate",
    "well",
    "series",
    "bioformats2raw.layout",
)
SPACE = ("x", "y", "z")
_TYPES = {"t": "time", "time": "time", "c": "channel", "channel": "channel"}
_TYPES |= dict.fromkeys(SPACE, "space")
_TIME, _OTHER, _SPACE = range(3)  # the kinds of axes, in the order in which they must come


def split(attrs: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split a group's attributes into OME's and the others. 0.5 nests OME's under `ome`."""
    if isinstance(attrs.get("ome"), dict):
        return dict(attrs["ome"]), {key: attrs[key] for key in attrs if key != "ome"}
    ours = {key: attrs[key] for key in attrs if key in _KEYS}
    return ours, {key: attrs[key] for key in attrs if key not in ours}


def with_metadata(attrs: Mapping[str, Any], metadata: dict[str, Any]) -> dict[str, Any]:
    """A group's attributes with OME's part replaced."""
    return split(attrs)[1] | ({"ome": metadata} if isinstance(attrs.get("ome"), dict) else metadata)


def versioned(metadata: Mapping[str, Any], zarr_version: int) -> dict[str, Any]:
    """OME's metadata as attributes. 0.4 has a version in each part; 0.5 only in a plate."""
    version = _VERSIONS[zarr_version]

    def stamped(part: Any, needs_version: bool) -> Any:
        if not isinstance(part, dict) or part.get("version") == version:
            return part
        if needs_version:
            return {**part, "version": version}
        return {key: value for key, value in part.items() if key != "version"}

    result = {key: value for key, value in metadata.items() if key != "version"}
    for key in result.keys() & {"image-label", "plate", "well"}:
        result[key] = stamped(result[key], zarr_version == 2 or key == "plate")
    if images := entries(result):
        result["multiscales"] = [stamped(entry, zarr_version == 2) for entry in images]
    return result if zarr_version == 2 else {"ome": {"version": version, **result}}


def entries(metadata: Mapping[str, Any]) -> list[Any]:
    """A group's images. Other conventions have a `multiscales` too, which is no list."""
    found = metadata.get("multiscales")
    return found if isinstance(found, list) and any(isinstance(e, dict) for e in found) else []


def axis_names(metadata: Mapping[str, Any], entry: Entry) -> tuple[str, ...]:
    """An image's axes. Raises a built-in error unless `reordered` can take the entry."""
    version = metadata.get("version", entry.get("version", _VERSIONS[2]))
    if version not in _VERSIONS.values():
        raise ValueError(f"its version is {version}, and tpose knows 0.4 and 0.5")
    names = tuple(axis["name"] for axis in entry["axes"])
    if len(set(names)) < len(names) or not all(isinstance(name, str) for name in names):
        raise ValueError("its axes do not each have a name of their own")
    for holder in (entry, *entry["datasets"]):
        for step in holder.get("coordinateTransformations") or ():
            if "path" in step:
                raise ValueError("it keeps a transformation in an array")
            if step["type"] != "identity" and len(list(step[step["type"]])) != len(names):
                raise ValueError("its axes do not match its transformations")
    return names


def target_names(names: Names, known: Sequence[str]) -> Names:
    """Names for an image's axes: those that it did not have are in lower case, as is usual."""
    return tuple(name.lower() if name and name not in known else name for name in names)


def new_axis(name: str | None) -> dict[str, str]:
    """An axis, with the type that its name suggests."""
    name = name or ""
    return {"name": name, "type": _TYPES[name]} if name in _TYPES else {"name": name}


def reordered(entry: Entry, names: Names) -> Entry:
    """An image with its axes in the order of `names`; those that it lacks are new."""
    old = [axis["name"] for axis in entry["axes"]]

    def by_name(values: Sequence[Any]) -> dict[str | None, Any]:
        return dict(zip(old, values, strict=True))

    def reordered_step(step: dict[str, Any]) -> dict[str, Any]:
        if (kind := step["type"]) == "identity":
            return step
        vector, neutral = by_name(step[kind]), 1.0 if kind == "scale" else 0.0
        return {**step, kind: [vector.get(name, neutral) for name in names]}

    def with_steps(holder: dict[str, Any]) -> dict[str, Any]:
        if not (steps := holder.get("coordinateTransformations")):
            return holder
        return {**holder, "coordinateTransformations": list(map(reordered_step, steps))}

    axes = by_name(entry["axes"])
    return {
        **with_steps(entry),
        "axes": [axes.get(name) or new_axis(name) for name in names],
        "datasets": list(map(with_steps, entry["datasets"])),
    }


def _kinds(axes: Sequence[Mapping[str, Any]]) -> list[int]:
    return [{"time": _TIME, "space": _SPACE}.get(axis.get("type", ""), _OTHER) for axis in axes]


def nearest_order(axes: Sequence[Mapping[str, Any]]) -> list[int]:
    """Time, then channels, then space, with the axes of each kind in the order that they have."""
    return sorted(range(len(axes)), key=_kinds(axes).__getitem__)


def check_order(
    entry: Entry, info: ArrayInfo, path: str, source: Names = (), typed: Names = (None,)
) -> None:
    """Refuse axes that OME-Zarr forbids. `path` is that of the image's first level.

    `typed` has, for each axis of `info`, the name that it has among those of the `source`.
    """
    kinds = _kinds(entry["axes"])
    counted = kinds.count(_TIME) <= 1 and kinds.count(_OTHER) <= 1 and kinds.count(_SPACE) in (2, 3)
    names = [axis["name"] for axis in entry["axes"]]
    is_sound = counted and all(names) and len(set(names)) == len(names)
    if kinds != sorted(kinds) or not is_sound:
        example = f"named as in {AXES('ZYXC:CZYX')}"
        if is_sound and all(typed):
            order = sorted(zip(kinds, map(source.index, typed), strict=True))
            example = f"here {AXES(','.join(str(source[axis]) for _, axis in order))}"
        elif all(names) and (odd := [a["name"] for a in entry["axes"] if "type" not in a]):
            example += f", or with {RENAME(f'{odd[-1]}=z')}; a field of a path is named like {{z}}"
        raise OneArrayUsageError(
            f"OME-Zarr does not allow an image of {describe(info.shape, info.names)}.",
            "It takes time, then channel, then two or three space axes in any order: TCZYX, TZYX, "
            f"CZYX, ZYX, TCYX, TYX, CYX or YX, {example}. For any other "
            "order write a plain Zarr array.",
            path,
            "out.zarr",
        )
