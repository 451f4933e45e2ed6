"""Gives nodes and axes new names, or leaves nodes out, and rewrites all that refers to them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import field

from tpose.core.frozen import frozen, replace
from tpose.core.model import ArrayInfo, Dataset, Extra, Node, join


@frozen
class Renaming:
    """What becomes of the names in a dataset, whose relations list the references to them."""

    dataset: Dataset
    paths: Mapping[str, str]  # the new path of each node that is kept
    axes: Mapping[str, str] = field(default_factory=dict)  # the new names of some axes

    def within(self, group: str, name: str) -> str | None:
        """What a group now calls the node that it called `name`; None if that has left it."""
        new, start = self.paths.get(join(group, name)), self.paths.get(group, group)
        if new is None or (start and not new.startswith(f"{start}/")):
            return None
        return new[len(start) + bool(start) :]

    def result(self) -> Dataset:
        """The dataset itself if nothing changes. Otherwise its relations must be read again."""
        nodes, is_same = dict(self.dataset.nodes), not self.axes
        for path, rewrite in self.dataset.relations.references:
            if path in self.paths and (changes := rewrite(self, path)):
                node, is_same = nodes[path], False
                assert not isinstance(node, Extra)
                nodes[path] = node.with_attrs(changes)
        if is_same and all(self.paths.get(path) == path for path in nodes):
            return self.dataset
        kept = {new: self._node(nodes[old]) for old, new in self.paths.items()}
        return replace(self.dataset, nodes=kept)

    def _node(self, node: Node) -> Node:
        if isinstance(node, Extra) and node.points_to and node.points_to in self.paths:
            return replace(node, points_to=self.paths[node.points_to])
        if not isinstance(node, ArrayInfo) or not (node.scales or self.axes):
            return node
        names = tuple(self.axes.get(name or "", name) for name in node.names)
        scales = node.scales and tuple(
            tuple(self.paths[each] for each in axis if each in self.paths) for axis in node.scales
        )
        return replace(node, names=names, scales=scales)
