"""The rules shared by formats that hold values and nothing else."""

from __future__ import annotations

import numpy as np

from tpose.core.errors import TposeError, listing
from tpose.core.model import ArrayInfo, Dataset, Extra, Group
from tpose.formats.base import Losses


def values_only(dataset: Dataset, format_name: str, losses: Losses, *, fortran: bool) -> Dataset:
    """The dataset's arrays with no metadata; what is dropped is added to `losses`."""
    arrays = {}
    for name, node in dataset.nodes.items():
        of = f" of {name}" if name and len(dataset.nodes) > 1 else ""
        if isinstance(node, Extra):
            losses.metadata.append(f"the {node.kind} {name}")
            continue
        if node.attrs:
            losses.metadata.append(f"attributes{of} ({listing(list(node.attrs), 6)})")
        if isinstance(node, Group):
            continue
        if node.dtype.hasobject:
            raise TposeError(
                f"{name or 'the array'} has items of variable length, "
                f"which {format_name} cannot hold.",
                "Write HDF5 or Zarr instead." if node.is_text else "Write HDF5 instead.",
            )
        if any(node.names) and not node.named_by_user:
            losses.metadata.append(f"axis names{of}")
        if node.fill and any(node.fill) and "_FillValue" not in node.attrs:
            losses.metadata.append(f"the fill value{of}")
        if "enum" in node.marks:
            losses.metadata.append(f"enumeration names{of}")
        dtype: np.dtype = np.lib.format.drop_metadata(node.dtype)
        arrays[name] = ArrayInfo(
            node.shape, dtype, (None,) * node.ndim, fortran=fortran, type_name=node.type_name
        )
    return Dataset(format_name, arrays)
