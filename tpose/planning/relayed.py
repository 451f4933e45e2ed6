"""How a pass from one file of contiguous storage to another uses the compiled relay.

The relay permutes what it reads while that is in the level 2 cache. So small blocks go from file
to file without ever being held whole, and a large block lies in memory in the target's order.
"""

from __future__ import annotations

from tpose.core.box import grown, slab
from tpose.core.frozen import replace
from tpose.core.sizes import MIB
from tpose.planning.passes import Pass, Pieces

_SMALL_BLOCK = 4 * MIB
_CALL = 16 * MIB  # a few milliseconds: long for the interpreter, short for Ctrl-C
_CALLS_A_THREAD = 4  # at least, so that the threads finish together
_TARGET_RUN = 512  # bytes in a row that a piece fills in the block


def needs_no_block(plan: Pass) -> bool:
    """Whether the relay's own buffers give runs about as long as the plan's blocks do."""
    return plan.block_bytes <= min(_SMALL_BLOCK, 2 * plan.buffer_bytes)


def bytes_in_a_call(total: int, threads: int) -> int:
    """How much of `total` bytes one call of the relay should move."""
    return max(MIB, min(_CALL, total // (_CALLS_A_THREAD * threads)))


def permuted_on_reading(plan: Pass) -> Pass:
    """The pass with pieces that suit a block which lies in the target's order."""
    block, source, target = plan.block, plan.source.order, plan.target.order
    items = max(1, bytes_in_a_call(plan.block_bytes, plan.threads) // plan.itemsize)
    row = slab(block, target, max(1, _TARGET_RUN // plan.itemsize))
    return replace(
        plan,
        reads=Pieces(plan.shape, grown(row, block, source, items), source),
        writes=Pieces(plan.shape, slab(block, target, items), target),
    )
