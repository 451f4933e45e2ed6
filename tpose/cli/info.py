"""`--info`: what a source holds, as a tree or as JSON."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from tpose.api.reports import describe_array, summarise
from tpose.core.errors import listing
from tpose.core.model import ArrayInfo, Dataset, Extra, Node, leaf, parent


def as_dict(label: str, dataset: Dataset) -> dict[str, Any]:
    """For `--json`."""
    arrays = [
        {"name": name, **describe_array(info), "attributes": list(info.attrs)}
        for name, info in dataset.arrays.items()
    ]
    return {"source": label, "format": dataset.format, "version": dataset.version, "arrays": arrays}


def as_tree(label: str, dataset: Dataset) -> Iterator[str]:
    """One line a node."""
    children = defaultdict(list)
    for name in filter(None, dataset.nodes):
        children[parent(name) if parent(name) in dataset.nodes else ""].append(name)

    def branch(group: str, indent: str) -> Iterator[str]:
        for name in children[group]:
            last = name == children[group][-1]
            shown = leaf(name) if group else name
            twig, trunk = ("└── ", "    ") if last else ("├── ", "│   ")
            yield f"{indent}{twig}{shown}{_details(dataset.nodes[name])}"
            yield from branch(name, indent + trunk)

    kind = f"{dataset.format} {dataset.version}" if dataset.version else dataset.format
    root = dataset.nodes.get("")
    details = _details(root).removeprefix("/") if root else ""
    yield f"{label} [{kind}]{details}"
    yield from branch("", "")


def _details(node: Node) -> str:
    if isinstance(node, Extra):
        return f"  {node.kind}" + (f" to {node.points_to}" if node.points_to else "")
    attributes = f"  @ {listing(list(node.attrs), 4)}" if node.attrs else ""
    if isinstance(node, ArrayInfo):
        problem = f"  (unreadable: {node.problem})" if node.problem else ""
        return f"  {summarise(node)}{attributes}{problem}"
    return f"/{attributes}"
