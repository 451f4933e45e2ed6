"""The description of one array, as a line of text and as plain values for JSON."""

from __future__ import annotations

from typing import Any

from tpose.core.errors import brief
from tpose.core.model import ArrayInfo
from tpose.core.placement import Sampling
from tpose.core.sizes import format_size
from tpose.core.units import unit_symbol


def counted(count: int, noun: str, plural: str = "s") -> str:
    """Such as "1 pass" or "2 passes"."""
    return f"{count:,} {noun}{'' if count == 1 else plural}"


def describe_array(info: ArrayInfo) -> dict[str, Any]:
    """An array's description as plain values."""
    return {
        "shape": info.true_shape,
        "dtype": info.type_label,
        "nbytes": info.nbytes,
        "names": info.names if any(info.names) else None,
        "order": "F" if info.fortran else "C",
        "chunks": info.chunks,
        "shards": info.shards,
        "compression": str(info.compression) if info.compression else None,
    }


def summarise(info: ArrayInfo) -> str:
    """Such as "(time: 365, lat: 73) float32, 104 KiB, chunks (1, 73), zstd:3"."""
    shape = str(info.true_shape)
    if any(info.names):
        pairs = zip(info.names, info.shape, strict=True)
        shape = f"({', '.join(f'{name}: {n}' if name else str(n) for name, n in pairs)})"
    parts = [
        f"{shape} {brief(info.type_label, 60)}",
        format_size(info.nbytes),
        "Fortran order" if info.fortran else None,
        f"chunks {info.chunks}" if info.chunks else None,
        f"shards {info.shards}" if info.shards else None,
        str(info.compression).replace("none", "uncompressed") if info.compression else None,
    ]
    return ", ".join(part for part in parts if part)


def spacing(info: ArrayInfo) -> str:
    """Such as "z 2 um from 20, y 0.5 um, x 0.5 um". It is empty without voxel sizes."""
    sized = ((axis, each) for axis, each in enumerate(info.geometry or ()) if each)
    return ", ".join(f"{info.names[axis] or f'axis {axis}:'} {_step(each)}" for axis, each in sized)


def _step(sampling: Sampling) -> str:
    unit = f" {brief(unit_symbol(sampling.unit), 40)}" if sampling.unit else ""
    origin = f" from {sampling.origin:.7g}" if sampling.origin else ""
    return f"{sampling.step:.7g}{unit}{origin}"
