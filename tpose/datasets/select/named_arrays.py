"""Chooses among a source's arrays: the one that stands for all, or those that `--extract` names."""

from __future__ import annotations

from collections.abc import Sequence

from tpose.core.errors import TposeError, UsageError, listing
from tpose.core.model import ArrayInfo, Dataset, Extra, ancestors, resolve
from tpose.core.options import EXTRACT
from tpose.datasets.select.rules import matching


def check_has_arrays(dataset: Dataset, label: str) -> None:
    """Refuse a source with nothing to permute."""
    if not dataset.arrays:
        remedy = "Check that it is the right file."
        if any(isinstance(node, Extra) and node.is_elsewhere for node in dataset.nodes.values()):
            remedy = (
                f"To read its links to other files, name one, or add {EXTRACT('*', quoted=True)}."
            )
        raise TposeError(f"{label} holds no arrays.", remedy)


def check_readable(info: ArrayInfo, subject: str) -> None:
    """Refuse an array whose format could describe it, but cannot give its values."""
    if info.problem:
        raise TposeError(
            f"cannot read {subject}: {info.problem}.",
            f"Choose other arrays with :NAME or {EXTRACT}.",
        )


def data_arrays(dataset: Dataset) -> list[str]:
    """The arrays of two or more axes that are not the coordinates of another."""
    coordinates = dataset.relations.describers
    return [n for n, info in dataset.arrays.items() if info.ndim > 1 and n not in coordinates]


def only_array(dataset: Dataset, label: str, or_else: str = "") -> str:
    """The array that stands for a whole source. `or_else` is a second remedy, if there is none."""
    check_has_arrays(dataset, label)
    arrays = dataset.arrays
    if len(arrays) == 1:
        return next(iter(arrays))
    # A pyramid stands for its full level.
    data = [path for path in data_arrays(dataset) if path not in dataset.relations.cut_followers]
    if len(data) == 1:
        return data[0]
    candidates = data or list(arrays)
    shown = [f"{name} {arrays[name].shape}" for name in candidates]
    raise UsageError(
        f"{label} holds several arrays, and one is needed: {listing(shown)}.",
        f"Name one, as in {label}:{candidates[0]}{or_else and f', or {or_else}'}.",
    )


def matches_of(dataset: Dataset, glob: str) -> list[str]:
    """The arrays that a glob of `--extract` matches, or that lie in a group that it matches."""
    return matching(dataset, glob) or matching(dataset, f"{glob.rstrip('/')}/*")


def extracted(dataset: Dataset, globs: Sequence[str], label: str) -> list[str]:
    """The arrays that the globs match, or that lie in a group that they match; all without any."""
    wanted: dict[str, None] = {}
    for glob in globs:
        found = matches_of(dataset, glob)
        if not found:
            raise UsageError(
                f"{EXTRACT(glob)} matches no array of {label}.",
                f"It has {listing(list(dataset.arrays))}."
                if any(dataset.arrays)
                else f"It is one array with no name: leave {EXTRACT} out.",
            )
        wanted |= dict.fromkeys(found)
    return list(wanted or dataset.arrays)


def subset(dataset: Dataset, wanted: Sequence[str]) -> Dataset:
    """The wanted arrays with their coordinates, groups, types and other names."""
    if len(wanted) == len(dataset.arrays):
        return dataset
    from tpose.metadata import conventions

    kept = dataset.relations.with_needed(set(wanted))
    extras = {name: node for name, node in dataset.nodes.items() if isinstance(node, Extra)}
    kept |= {name for name, node in extras.items() if node.kind == "named type"}
    kept |= {
        name for name, node in extras.items() if node.points_to and resolve(dataset, name) in kept
    }
    kept |= {group for name in kept for group in ancestors(name)}
    return conventions.only(dataset, kept)
