"""OME-Zarr 0.4 and 0.5: axes, transformations and label images follow the pixels."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tpose.core.arrangement import Arrangement, describe
from tpose.core.errors import TposeError, UsageError, brief
from tpose.core.model import ArrayInfo, Dataset, Group, Node, ancestors, join
from tpose.core.permutation import Permutation
from tpose.formats.base import Warn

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
_TYPES = {"t": "time", "time": "time", "c": "channel", "channel": "channel"} | dict.fromkeys(
    "zyx", "space"
)


def _metadata(node: Node) -> Any:
    attrs = node.attrs if isinstance(node, Group) else {}
    return attrs["ome"] if isinstance(attrs.get("ome"), dict) else attrs


def _images(dataset: Dataset) -> Iterator[tuple[str, list[str], list[str]]]:
    """Each multiscale image: its group, its axis names and its levels."""
    for name, node in dataset.nodes.items() if dataset.format == "zarr" else ():
        entries = _metadata(node).get("multiscales")
        for entry in entries if isinstance(entries, list) else ():
            try:
                version = _metadata(node).get("version", entry.get("version", "0.4"))
                if version not in _VERSIONS.values():
                    raise ValueError(f"its version is {version}, and tpose knows 0.4 and 0.5")
                axes = [axis["name"] for axis in entry["axes"]]
                levels = [join(name, level["path"]) for level in entry["datasets"]]
                vectors = [step[step["type"]] for step in _vectors(entry)]
                sizes = [dataset.arrays[level].ndim for level in levels] + list(map(len, vectors))
                if set(sizes) != {len(axes)}:
                    raise ValueError("its axes do not match its arrays and transformations")
            except (AttributeError, KeyError, TypeError, ValueError) as error:
                cause = f"it lacks {error}" if isinstance(error, KeyError) else error
                raise TposeError(
                    f"the OME-Zarr metadata of /{name} cannot follow the axes: {brief(cause)}.",
                    "Convert one array alone, as in SOURCE:0 out.zarr.",
                ) from None
            yield name, axes, levels


def _vectors(entry: Any) -> list[Any]:
    holders = [entry, *entry["datasets"]]
    steps = (step for each in holders for step in each.get("coordinateTransformations") or ())
    return [step for step in steps if step["type"] != "identity"]


def is_image(dataset: Dataset) -> bool:
    """Whether a dataset has OME-Zarr images in it."""
    return dataset.format == "zarr" and any(
        "multiscales" in _metadata(n) for n in dataset.nodes.values()
    )


def named(dataset: Dataset) -> Dataset:
    """The dataset with each level named by its image's axes, and levels that it lacks unlisted."""
    dataset = dataset.updated(
        {n: _trimmed(dataset, n, g) for n, g in dataset.nodes.items() if isinstance(g, Group)}
    )
    images = ((axes, level) for _, axes, levels in _images(dataset) for level in levels)
    return dataset.updated({n: replace(dataset.arrays[n], names=tuple(axes)) for axes, n in images})


def _trimmed(dataset: Dataset, name: str, group: Group) -> Group:
    group = replace(group, attrs=copy.deepcopy(group.attrs))
    metadata = _metadata(group)
    with contextlib.suppress(KeyError, TypeError):  # `_images` says what is wrong
        for entry in metadata["multiscales"]:
            entry["datasets"] = [
                d for d in entry["datasets"] if join(name, d["path"]) in dataset.arrays
            ]
        metadata["multiscales"] = [entry for entry in metadata["multiscales"] if entry["datasets"]]
        if not metadata["multiscales"]:
            del metadata["multiscales"]
    return group


def labels(dataset: Dataset) -> set[str]:
    """The levels of images that lie within another image."""
    images = {name: levels for name, _, levels in _images(dataset)}
    return {
        level for n, levels in images.items() if images.keys() & ancestors(n) for level in levels
    }


def with_companions(dataset: Dataset, hows: Mapping[str, Arrangement]) -> dict[str, Arrangement]:
    """All levels of an image take one order, and its labels take that order by axis name."""
    result, chosen = dict(hows), dict[str, Arrangement]()
    for name, axes, levels in _images(dataset):
        own = {hows[level] for level in levels if level in hows and hows[level].moves}
        above = next((chosen[g] for g in reversed(ancestors(name)) if g in chosen), None)
        if len(own) > 1:
            raise UsageError(f"the levels of /{name} are given different orders.", "Give one.")
        if own:
            how = own.pop()
        elif above:
            shared = iter(axes.index(axis) for axis in above.names if axis in axes)
            order = Permutation(next(shared) if a in above.names else n for n, a in enumerate(axes))
            how = Arrangement(order, order.apply(axes))
        else:
            continue
        names = tuple(axis if axis in axes else axis and axis.lower() for axis in how.names)
        chosen[name] = replace(how, names=names)
        result |= dict.fromkeys(levels, chosen[name])
    return result


def follow(
    source: Dataset, target: Dataset, hows: Mapping[str, Arrangement], version: int | None
) -> dict[str, Node]:
    """The nodes that change. `version` is the target's version of Zarr, if it is Zarr."""
    changed: dict[str, Node] = {}
    if not is_image(source):
        return changed
    for name, node in source.nodes.items():
        if not isinstance(node, Group) or not _metadata(node).keys() & set(_KEYS):
            continue
        metadata = copy.deepcopy(_metadata(node))
        for entry in metadata.get("multiscales") or ():
            levels = [join(name, level["path"]) for level in entry["datasets"]]
            how = hows[levels[0]]
            axes = zip(how.follow(entry["axes"], None), how.names, strict=True)
            entry["axes"] = [axis or _axis(called or "") for axis, called in axes]
            if version and how.moves:
                _check_order(entry["axes"], target.arrays[levels[0]], "SOURCE:0 out.zarr")
            for step in _vectors(entry):
                step[step["type"]] = list(
                    how.follow(step[step["type"]], float(step["type"] == "scale"))
                )
            changed |= {level: replace(target.arrays[level], nested_keys=True) for level in levels}
        others = {key: value for key, value in node.attrs.items() if key != "ome"}
        attrs = (
            others if "ome" in node.attrs else {k: v for k, v in others.items() if k not in _KEYS}
        )
        ours = (
            metadata if "ome" in node.attrs else {k: v for k, v in metadata.items() if k in _KEYS}
        )
        changed[name] = replace(
            node, attrs=attrs | _versioned(ours, version or source.version or 3)
        )
    return changed


def _versioned(metadata: dict[str, Any], zarr_version: int) -> dict[str, Any]:
    """0.4 has a version in each part; 0.5 has one, and nests everything under `ome`."""
    metadata.pop("version", None)
    parts = [metadata[key] for key in ("image-label", "plate", "well") if key in metadata]
    for part in [*parts, *metadata.get("multiscales", ())]:
        if zarr_version == 2:
            part["version"] = _VERSIONS[2]
        elif part.get("version") != _VERSIONS[3]:
            part.pop("version", None)
    if zarr_version == 3 and "plate" in metadata:
        metadata["plate"]["version"] = _VERSIONS[3]
    return metadata if zarr_version == 2 else {"ome": {"version": _VERSIONS[3], **metadata}}


def _axis(name: str) -> dict[str, str]:
    return {"name": name, "type": _TYPES[name]} if name in _TYPES else {"name": name}


def _check_order(axes: list[Any], info: ArrayInfo, plain: str) -> None:
    kinds = [{"time": 0, "space": 2}.get(axis.get("type"), 1) for axis in axes]
    counted = kinds.count(0) <= 1 and kinds.count(1) <= 1 and kinds.count(2) in (2, 3)
    names = [axis["name"] for axis in axes]
    if kinds != sorted(kinds) or not counted or not all(names) or len(set(names)) < len(names):
        raise UsageError(
            f"OME-Zarr does not allow an image of {describe(info.shape, info.names)}.",
            "It takes time, then channel, then two or three space axes in any order: TCZYX, TZYX, "
            f"CZYX, ZYX, TCYX, TYX, CYX or YX, named as in --axes ZYXC:CZYX. For any other "
            f"order write a plain Zarr array, as in tpose {plain}.",
        )


def image(info: ArrayInfo, zarr_version: int, warn: Warn) -> dict[str, Node]:
    """A new image of one level, whose array is "0"."""
    names = tuple((name or "").lower() for name in info.names)
    axes, attrs = [_axis(name) for name in names], dict(info.attrs)
    _check_order(axes, info, "SOURCE out.zarr")
    # Fiji and ilastik record a voxel's size so, as z, y, x.
    recorded = np.ravel(attrs.get("element_size_um", []))
    sizes: dict[str, float] = {}
    if recorded.dtype.kind in "iuf" and recorded.size in (2, 3) and (recorded > 0).all():
        sizes = dict(zip("xyz", recorded[::-1].astype(float).tolist(), strict=False))
        del attrs["element_size_um"]
    for axis in axes:
        axis |= {"unit": "micrometer"} if axis["name"] in sizes else {}
    if unknown := [name for name in names if name in "zyx" and name not in sizes]:
        warn(f"the pixel sizes along {', '.join(unknown)} are unknown, and are recorded as 1.")
    scale = {"type": "scale", "scale": [sizes.get(name, 1.0) for name in names]}
    entry = {"axes": axes, "datasets": [{"path": "0", "coordinateTransformations": [scale]}]}
    return {
        "": Group(_versioned({"multiscales": [{"name": "image", **entry}]}, zarr_version)),
        "0": replace(info, names=names, attrs=attrs, nested_keys=True),
    }
