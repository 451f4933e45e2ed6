"""What the loops that reduce bins (`bins.py`) and their caller (`binning.py`) agree on."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

LANES = 16


class Loop(NamedTuple):
    """All that a loop is compiled for."""

    method: str
    source: np.dtype[Any]
    result: np.dtype[Any]
    arithmetic: np.dtype[Any]
    step: int  # items between neighbouring bins in a row
    missing: int  # how many such values there are
    lanes: int = LANES
    running: bool = False  # whether it carries on with totals of the type `result`

    @property
    def name(self) -> str:
        """The name of its file in the cache."""
        types = (f"{each.name}{'b' * (not each.isnative)}" for each in self[1:4])
        return "-".join(["bin", self.method, *types, *(str(int(n)) for n in self[4:])])
