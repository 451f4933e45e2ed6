"""Keeps GDAL's `GeoTransform` true when the rows or the columns of a map are cut or flipped."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from tpose.core.model import Dataset, Node
from tpose.metadata.cf import references
from tpose.metadata.protocol import Change

ROWS, COLUMNS = ("y", "lat", "latitude"), ("x", "lon", "longitude")  # their usual names


def follow_geotransforms(change: Change, target: Dataset) -> Dataset:
    """Update the matrix that GDAL adds to a grid mapping, from pixels to map coordinates."""
    taken_by_mapping: dict[str, set[tuple[range, range] | None]] = {}
    for holder, info in change.source.arrays.items():
        for path in references.named_by(change.source, holder, "grid_mapping"):
            if info.ndim > 1 and "GeoTransform" in change.source.arrays[path].attrs:
                taken_by_mapping.setdefault(path, set()).add(_rows_and_columns(change, holder))
    changed: dict[str, Node] = {}
    for path, found in taken_by_mapping.items():
        info, taken = target.arrays[change.paths[path]], next(iter(found))
        if all(each and all(at.start == 0 and at.step == 1 for at in each) for each in found):
            continue
        matrix = _matrix(info.attrs["GeoTransform"], *taken) if taken and len(found) == 1 else None
        if matrix is None:
            change.warn(f"GeoTransform of {path} is for the source's order of rows and columns.")
        else:
            changed[change.paths[path]] = replace(
                info, attrs={**info.attrs, "GeoTransform": matrix}
            )
    return target.updated(changed)


def _rows_and_columns(change: Change, path: str) -> tuple[range, range] | None:
    """The rows and the columns that are taken, or None if they are swapped or regrouped."""
    info, axis_map = change.source.arrays[path], change.axis_maps[path]
    names = [(name or "").lower() for name in info.names]
    named = [next((n for n, name in enumerate(names) if name in k), -1) for k in (ROWS, COLUMNS)]
    axes = [info.ndim - 2, info.ndim - 1] if -1 in named else named
    if [axis for axis in axis_map.sources if axis in axes] != sorted(axes):
        return None
    taken = axis_map.positions(info.shape)
    return taken[axes[0]], taken[axes[1]]


def _matrix(old: Any, rows: range, columns: range) -> Any:
    """The transform of the cut grid. It gives the outer corner of the first pixel."""
    try:
        matrix = np.array(old.split() if isinstance(old, str) else old, float).reshape(2, 3)
    except (TypeError, ValueError):
        return None
    corner = [at.start + (1 - at.step) / 2 for at in (columns, rows)]
    matrix[:, 0] += matrix[:, 1:] @ corner
    matrix[:, 1:] *= [columns.step, rows.step]
    numbers = (matrix.ravel() + 0.0).tolist()  # adding zero turns -0.0 into 0.0
    if isinstance(old, str):
        return " ".join(map(repr, numbers))
    return np.array(numbers) if isinstance(old, np.ndarray) else numbers
