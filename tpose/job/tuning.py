"""The numbers that steer a job and that no option sets.

`parse_options` reads them once, into a job's options, and from there they are passed down. A test
starts its jobs with another tuning, so that a small array takes many blocks, two passes or many
checkpoints.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import field

from tpose.core import machine
from tpose.core.frozen import frozen
from tpose.engine.crew import Pace
from tpose.kernels import SMALL_JOB
from tpose.planning.costs import CostModel


@frozen
class Tuning:
    """Settings that affect a job's speed and memory, but never the bytes of its result."""

    costs: CostModel = field(default_factory=CostModel)
    pace: Pace = field(default_factory=Pace)
    shortest_checkpoint: float = 0.1  # seconds between two checkpoints of a resumable job
    small_job: int = SMALL_JOB  # below this gain, a job loads no compiled code (see `memory.py`)
    block_memory: int | None = None  # replaces what the cap leaves for blocks
    resident_memory: Callable[[], int] = machine.resident_memory


_USUAL = Tuning()

TUNING: ContextVar[Tuning] = ContextVar("tuning", default=_USUAL)
"""The tuning of the jobs that this thread starts. tpose itself never sets it."""
