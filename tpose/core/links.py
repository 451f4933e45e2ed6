"""Follows the links of a dataset, which give one node several paths."""

from __future__ import annotations

from tpose.core.model import Dataset, Extra, ancestors, join

_MOST_LINKS = 16  # on one path; HDF5's own limit, which ends a loop


def resolve(dataset: Dataset, name: str) -> str:
    """The node that a path leads to, through any links on the way."""
    for _ in range(_MOST_LINKS):
        for path in (*ancestors(name), name):
            node = dataset.nodes.get(path)
            if isinstance(node, Extra) and node.points_to is not None:
                name = join(node.points_to, name[len(path) + 1 :])
                break
        else:
            return name
    return name
