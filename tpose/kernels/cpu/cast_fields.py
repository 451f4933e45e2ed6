"""What `casting.py` tells a loop of `casts.py`: when it is generated, and when it is called."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from tpose.core.ml_floats import name_of

LANES = 16
"""Items in a vector. A loop needs at least so many."""

# The words that describe a call. Pairs of words follow: a missing item, and what it becomes.
COUNT, RUN = 0, 1  # of items
PERIOD = 2  # runs after which the tables start again
RUN_STEP, ITEM_STEP = 3, 4  # bytes in the tables from one run, and from one item, to the next
SUBTRACT, DIVIDE = 5, 6  # the tables' addresses
FIRST_MISSING = 7


class Loop(NamedTuple):
    """All that the machine code depends on."""

    source: np.dtype[Any]
    arithmetic: np.dtype[Any] | None
    result: np.dtype[Any]
    subtracts: bool
    divides: bool
    clips: bool
    fits: bool  # whether no item can be beyond the result's type, so that none is checked
    missing: int  # how many pairs there are

    @property
    def name(self) -> str:
        """The name of its file in the cache."""
        types = (name_of(t) + "swapped" * (not t.isnative) for t in self[:3] if t is not None)
        return f"cast-{'-'.join(types)}-{''.join(str(int(each)) for each in self[3:])}"
