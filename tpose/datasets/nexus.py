"""NeXus: an NXdata group's `axes`, `*_indices` and companions follow its signal."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tpose.core.arrangement import Arrangement
from tpose.core.errors import UsageError
from tpose.core.model import Dataset, Group, Node, join, leaf, parent
from tpose.datasets.matching import resolve
from tpose.formats.base import Warn


def _words(value: Any) -> list[str]:
    listed = re.split("[:,]", value.strip("[]")) if isinstance(value, str) else value
    return [str(word).strip() for word in listed] if isinstance(listed, list) else []


def _groups(dataset: Dataset) -> dict[str, Group]:
    return {
        name: node
        for name, node in dataset.nodes.items()
        if isinstance(node, Group) and _words(node.attrs.get("NX_class")) == ["NXdata"]
    }


def is_plot(dataset: Dataset) -> bool:
    """Whether the root is an NXdata group."""
    return "" in _groups(dataset)


def support(dataset: Dataset, names: set[str]) -> set[str]:
    """The axis fields of the plots whose signal is among `names`."""
    return {
        resolve(dataset, join(name, field))
        for name, group, signal in _plots(dataset)
        if resolve(dataset, join(name, signal)) in names
        for field in _words(group.attrs.get("axes"))
    } & dataset.arrays.keys()


def _plots(dataset: Dataset) -> Iterator[tuple[str, Group, str]]:
    """Each NXdata group, with the name that its signal has there."""
    groups = _groups(dataset)
    marked = {}  # older files mark the signal itself
    for name in (name for name in dataset.nodes if name and parent(name) in groups):
        info = dataset.arrays.get(resolve(dataset, name))
        if info and [str(mark) for mark in np.ravel(info.attrs.get("signal", 0))] == ["1"]:
            marked[parent(name)] = leaf(name)
    for name, group in groups.items():
        signal = next(iter(_words(group.attrs.get("signal"))), marked.get(name))
        if signal and resolve(dataset, join(name, signal)) in dataset.arrays:
            yield name, group, signal


def with_companions(dataset: Dataset, hows: Mapping[str, Arrangement]) -> dict[str, Arrangement]:
    """Arrays that must have their signal's shape take its order."""
    result = dict(hows)
    for name, group, signal in _plots(dataset):
        signals = [signal, *_words(group.attrs.get("auxiliary_signals"))]
        fields = [*signals, "errors", *(f"{each}_errors" for each in signals)]
        paths = [resolve(dataset, join(name, field)) for field in fields]
        shape = dataset.arrays[paths[0]].shape
        paths = [p for p in paths if p in dataset.arrays and dataset.arrays[p].shape == shape]
        moved = [result[path] for path in paths if path in result and result[path].moves]
        if len({how.permutation for how in moved}) > 1:
            raise UsageError(
                f"the signal of {name} and its companions are given different orders.",
                "Give the signal's order alone; the others follow it.",
            )
        for path in paths if moved else ():
            if path not in result or not result[path].moves:
                names = moved[0].follow(dataset.arrays[path].names, None)
                result[path] = replace(moved[0], names=names)
    return result


def follow(source: Dataset, hows: Mapping[str, Arrangement], warn: Warn) -> dict[str, Node]:
    """The NXdata groups whose attributes change."""
    changed: dict[str, Node] = {}
    for name, group, signal in _plots(source):
        path, attrs = resolve(source, join(name, signal)), dict(group.attrs)
        how, rank = hows[path], source.arrays[path].ndim
        if how.moves and 0 < len(axes := _words(attrs.get("axes"))) <= rank:
            attrs["axes"] = list(how.follow(axes + ["."] * (rank - len(axes)), "."))
        for key, value in group.attrs.items():
            if not key.endswith("_indices"):
                continue
            spanned = np.array([w for w in _words(value) if w.isdigit()] or value)
            spanned = (
                spanned.astype(int)
                if spanned.dtype.kind == "U" and all(map(str.isdigit, spanned.flat))
                else spanned
            )
            if spanned.dtype.kind not in "iu" or not all(0 <= axis < rank for axis in spanned.flat):
                warn(f"{key} of {name} does not list axes of the signal, and is left as it is.")
                continue
            places = [how.permutation.axes.index(axis) for axis in spanned.flat]
            own = hows.get(resolve(source, join(name, key.removesuffix("_indices"))))
            if own and len(own.permutation) - own.added == len(places):
                new = how.permutation.axes.index(rank) if how.added else 0
                places = list(own.follow(places, new))
            if places != spanned.ravel().tolist():
                attrs[key] = np.array(places if spanned.ndim else places[0], spanned.dtype)
        if how.moves and "axes" not in attrs:
            fields = (info for key, info in source.arrays.items() if parent(key) == name)
            if "axes" in source.arrays[path].attrs or any("axis" in f.attrs for f in fields):
                warn(
                    f"{name} names its axes in NeXus's old way, on its fields; that is not updated."
                )
        if how.moves and np.shape(chosen := attrs.get("default_slice", ())) == (rank,):
            entries = np.asarray(chosen).tolist()
            attrs["default_slice"] = list(how.follow(entries, type(entries[0])(0)))
        changed[name] = replace(group, attrs=attrs)
    for name in _groups(source).keys() - changed.keys():
        if any(how.moves and parent(field) == name for field, how in hows.items()):
            warn(
                f"the signal of {name} is in another file, so it stays as it is, unlike its fields."
            )
    return changed
