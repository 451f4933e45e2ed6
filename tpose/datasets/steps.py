"""Gives a source's arrays a step on their values, such as that of `--unpack`.

Every process opens its sources through `sources.py`, so a step that is added there also holds for
joins, `--verify`, `--resume` and Dask.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tpose.arrays.mapped import ValueStep, mapped
from tpose.core.access import LazyArray
from tpose.core.frozen import replace
from tpose.core.model import ArrayInfo, Node
from tpose.formats.base import Located, Source
from tpose.storage.bytes import Bytes

ChooseStep = Callable[[ArrayInfo, str], ValueStep | None]
"""The step for an array, or None. The text is the array's name in messages."""


def with_steps(source: Source, choose: ChooseStep) -> Source:
    """The source whose arrays have passed their steps. It is closed if `choose` refuses one."""
    arrays, label = source.dataset.arrays, source.label
    try:
        steps = {
            name: step
            for name, info in arrays.items()
            if (step := choose(info, f"{label}:{name}" if name else label))
        }
        nodes: dict[str, Node] = {name: step.describe(arrays[name]) for name, step in steps.items()}
    except BaseException:
        source.close()
        raise
    dataset = source.dataset.updated(nodes) if nodes else source.dataset

    def array(name: str) -> LazyArray:
        return mapped(source.array(name), steps[name]) if name in steps else source.array(name)

    def located(name: str) -> Located | None:
        stored = source.located(name)
        if stored is None or name not in steps:
            return stored
        return _BeforeStep(stored, arrays[name].dtype, steps[name])

    def stored_bytes(name: str) -> int | None:
        if (stored := source.stored_bytes(name)) is None or name not in steps:
            return stored
        return stored * dataset.arrays[name].dtype.itemsize // arrays[name].dtype.itemsize

    def following() -> Source | None:
        return with_steps(later, choose) if (later := source.following()) else None

    return replace(
        source,
        dataset=dataset,
        array=array,
        located=located,
        stored_bytes=stored_bytes,
        following=following,
        is_bare=source.is_bare and not steps,
    )


class _BeforeStep(NamedTuple):
    """Where the items of `dtype` lie that a step is applied to."""

    stored: Located
    dtype: np.dtype[Any]
    step: ValueStep

    @property
    def memory(self) -> int:
        return self.stored.memory + 512

    def reader(self, file: Bytes, info: ArrayInfo) -> LazyArray:
        return mapped(self.stored.reader(file, replace(info, dtype=self.dtype)), self.step)
