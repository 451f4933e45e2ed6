"""The numbers that steer a job and that no option sets.

`parse_options` puts the default into a job's options, and from there it is passed down. Tests set
another default, so that a small array takes many blocks, two passes or many checkpoints.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import field, replace
from typing import Any

from tpose.core import machine
from tpose.core.frozen import frozen
from tpose.engine.scheduler import Pace
from tpose.kernels import SMALL_JOB
from tpose.planning.costs import CostModel


@frozen
class Tuning:
    """Settings that affect a job's speed and memory, but never the bytes of its result."""

    costs: CostModel = field(default_factory=CostModel)
    pace: Pace = field(default_factory=Pace)
    shortest_checkpoint: float = 0.1  # seconds between two checkpoints of a resumable job
    small_job: int = SMALL_JOB  # bytes below which a job loads no compiled code
    block_memory: int | None = None  # replaces what the cap leaves for blocks
    resident_memory: Callable[[], int] = machine.resident_memory


_default = Tuning()


def default() -> Tuning:
    """The tuning of the jobs that start from now on."""
    return _default


def set_default(tuning: Tuning | None = None, **changes: Any) -> None:
    """Replace the default, or some of its fields."""
    global _default
    _default = replace(tuning or _default, **changes)
