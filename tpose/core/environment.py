"""Explains the failures that come from the environment, and that any line of code may meet.

A limit on address space (`ulimit -v`, which batch systems set) shows itself in many ways: a
library does not load, a thread does not start, an allocation fails. A package that is not installed
may be missed by any import. The command and the library each ask here once, on their way out.
"""

from __future__ import annotations

from tpose.core import extras, machine
from tpose.core.errors import TposeError
from tpose.core.options import MEMORY
from tpose.core.sizes import GIB, KIB, MIB, ceil_div, format_size

_LARGEST_LIBRARY = 256 * MIB  # of address space; with more left, the limit did not stop an import


def explained(error: Exception) -> TposeError | None:
    """Our error for a failure that the environment has caused, or None for any other."""
    if isinstance(error, ModuleNotFoundError):
        module = (error.name or "").partition(".")[0]
        is_extra = module in extras.EXTRAS and not extras.is_installed(module)
        return extras.missing(module, "this job") if is_extra else None
    if (limit := machine.address_space_limit()) is None:
        return None
    # Libraries report a mapping that failed with exceptions of these classes, and with no errno.
    is_possible = isinstance(error, ImportError | OSError | RuntimeError | SystemError)
    if isinstance(error, MemoryError) or (
        is_possible and limit - machine.address_space() < _LARGEST_LIBRARY
    ):
        return too_little_address_space(limit)
    return None


def too_little_address_space(limit: int) -> TposeError:
    """The error for a limit on address space that has stopped a job."""
    enough = ceil_div(max(4 * GIB, 4 * limit), GIB) * GIB
    return TposeError(
        f"the limit of {format_size(limit)} on address space is too low for this job.",
        f"Raise it, as with ulimit -v {enough // KIB}; {MEMORY} caps the memory in real use.",
    )
