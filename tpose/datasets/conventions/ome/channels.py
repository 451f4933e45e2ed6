"""OME-Zarr's list of channels, which grows when images are joined along their channel axis."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tpose import formats
from tpose.core.model import Dataset, Group, Node, join
from tpose.datasets.conventions.ome import multiscales


class Channels:
    """Collects them from each source. `axes` gives the axis along which each array is joined."""

    def __init__(self, first: Dataset, axes: Mapping[str, int | None]) -> None:
        self._axes, self._first = axes, _listed(first, axes)
        self._all: dict[str, list[Any]] = {name: [] for name in self._first}

    def add(self, dataset: Dataset) -> None:
        """Take a source's channels. If it lists none, those of the first stand alone."""
        own = _listed(dataset, self._axes)
        self._all = {name: known + own[name] for name, known in self._all.items() if name in own}

    def hidden(self, dataset: Dataset) -> Dataset:
        """A source without them, since they may well differ from one source to the next."""
        return _replaced(dataset, {name: [] for name in _listed(dataset, self._axes)})

    def joined(self, first: Dataset) -> Dataset:
        """The first source with the channels of all."""
        return _replaced(first, self._first | self._all)


def _listed(dataset: Dataset, axes: Mapping[str, int | None]) -> dict[str, list[Any]]:
    """By group, the channels of each image whose arrays are joined along them."""
    found = {}
    for name, node in dataset.nodes.items():
        if formats.traits(dataset).store and isinstance(node, Group):
            metadata, _ = multiscales.split(node.attrs)
            with contextlib.suppress(LookupError, TypeError, AttributeError):  # it lists none
                entry = metadata["multiscales"][0]
                axis = axes[join(name, entry["datasets"][0]["path"])]
                if entry["axes"][axis]["type"] == "channel":
                    found[name] = list(metadata["omero"]["channels"])
    return found


def _replaced(dataset: Dataset, channels: Mapping[str, list[Any]]) -> Dataset:
    """The dataset with other channels in groups that `_listed` has found."""
    groups: dict[str, Node] = {}
    for name, node in dataset.nodes.items():
        if name in channels and isinstance(node, Group):
            metadata, _ = multiscales.split(node.attrs)
            metadata["omero"] = {**metadata["omero"], "channels": channels[name]}
            groups[name] = replace(node, attrs=multiscales.with_metadata(node.attrs, metadata))
    return dataset.updated(groups)
