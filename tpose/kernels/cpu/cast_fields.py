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
TABLES, TABLE_BYTES = 3, 4  # the address of the first table, and the size of each
FIRST_MISSING = 5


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
    step: int = 1  # items from one of the source to the next
    per_run: bool = True  # whether a table has a vector for each run, or a number for each item

    @property
    def name(self) -> str:
        """The name of its file in the cache."""
        types = (name_of(t) + "swapped" * (not t.isnative) for t in self[:3] if t is not None)
        return f"cast-{'-'.join(types)}-{''.join(str(int(each)) for each in self[3:])}"
