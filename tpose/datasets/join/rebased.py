"""Finds a type that holds every time of a join exactly, before any work starts."""

from __future__ import annotations

from typing import Any

import numpy as np

from tpose.core.errors import TposeError, brief
from tpose.datasets.join.agreement import pieces
from tpose.datasets.join.parts import OpenSources, Part
from tpose.datasets.join.times import InexactError, Rebasing, TimeEncoding, wider_types


def rebased_parts(
    sources: OpenSources, parts: list[Part], wanted: TimeEncoding, name: str
) -> tuple[np.dtype[Any], list[Part]]:
    """The first part's type, or a wider one, and the parts with their kept values rebased to it."""
    failures = []
    for dtype in wider_types(parts[0].layout.dtype):
        rebased: list[Part] = []
        try:
            for number, part in enumerate(parts):
                rebased.append(_rebased(sources, number, part, wanted, dtype))
        except InexactError as error:
            failures.append((len(rebased), error.args[0]))
        else:
            return dtype, rebased
    number, value = max(failures)  # of the type that got furthest
    units = (parts[number].time or wanted).units
    raise TposeError(
        f"{sources.visits[0].location} and {sources.visits[number].location} differ in the units "
        f"of {name}, and {value} {brief(units)} is no exact number of {brief(wanted.units)}.",
        "Rewrite the times of the former in a finer unit, such as seconds.",
    )


def _rebased(
    sources: OpenSources, number: int, part: Part, wanted: TimeEncoding, dtype: np.dtype[Any]
) -> Part:
    """A part whose values were not kept is only checked here, and rebased when it is read."""
    layout, rebasing = part.layout, Rebasing(part.time or wanted, wanted, dtype)
    if part.time == wanted and layout.dtype == dtype:
        return part
    if isinstance(part.kept, bytes):
        values = rebasing.apply(np.frombuffer(part.kept, layout.dtype))
        return Part(layout._replace(dtype=dtype), values.tobytes(), wanted)
    with sources.reader(number, part, False) as reader:
        for values in pieces(reader, layout.info):
            rebasing.apply(values.view(layout.dtype))
    return part
