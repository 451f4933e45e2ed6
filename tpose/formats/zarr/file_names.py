"""Refuses names that the disk would take for one another.

Each array of a store is a folder. The usual disks of macOS and Windows ignore case, and those of
macOS also ignore Unicode normalisation, so `t` and `T` would overwrite each other's chunks. Such
names are sound on other disks, and so the disk itself is asked.
"""

from __future__ import annotations

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable

from tpose.core.errors import OneArrayError, TposeError, brief, os_errors
from tpose.core.model import ancestors, leaf, parent
from tpose.storage.folders import remove
from tpose.storage.stores import PARTIAL


def check_distinct(keys: Iterable[str], store: str, label: str) -> None:
    """Refuse keys that would be one file or folder in the local folder `store`."""
    similar: dict[tuple[str, str], set[str]] = defaultdict(set)
    for key in keys:
        for path in filter(None, (*ancestors(key), key)):
            similar[parent(path), _folded(leaf(path))].add(path)
    probe = os.path.join(store, PARTIAL, "names")
    for paths in (sorted(paths) for paths in similar.values() if len(paths) > 1):
        with os_errors(f"write {label}"):
            remove(probe)  # a run that was killed may have left it
            os.makedirs(probe)
            for path in paths:
                os.makedirs(os.path.join(probe, leaf(path)), exist_ok=True)
            if len(os.listdir(probe)) < len(paths):
                raise OneArrayError(
                    f"the disk that holds {label} cannot tell apart the names {_quoted(paths)}.",
                    "Write HDF5 or use a case-sensitive disk, or convert those arrays one by one "
                    "under other names.",
                    paths[-1],
                )


def check_spelling(name: str, store: str) -> None:
    """Refuse to add `T` to an existing store in which that name leads to the array `t`."""
    for path in filter(None, (*ancestors(name), name)):
        if not os.path.lexists(os.path.join(store, path)):
            return
        with os_errors(f"read {store}"):
            entries = os.listdir(os.path.join(store, parent(path)))
        similar = [entry for entry in entries if _folded(entry) == _folded(leaf(path))]
        if similar and leaf(path) not in similar:
            raise TposeError(
                f"the disk that holds {store} cannot tell {_quoted([leaf(path)])} apart from "
                f"{_quoted(similar)}, which the store already has.",
                f"Choose another name, or spell it {similar[0]} if you mean that one.",
            )


def _folded(name: str) -> str:
    """Equal for names that some disk takes for the same. Windows also drops final dots."""
    decomposed = unicodedata.normalize("NFKD", name)
    return unicodedata.normalize("NFKD", decomposed.upper().casefold()).rstrip(". ")


def _quoted(names: list[str]) -> str:
    """Quote names with escapes, since two Unicode normalisations of a name look the same."""
    return " and ".join(ascii(brief(name)) for name in names[:4])
