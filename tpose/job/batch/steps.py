"""What a folder job can do with a file."""

from __future__ import annotations

from tpose.core.errors import TposeError
from tpose.core.frozen import frozen
from tpose.job.options import Options
from tpose.storage.locations import Location


@frozen
class Conversion:
    """A source with its own target and options."""

    source: Location
    target: Location
    options: Options
    nbytes: int  # its weight in the progress bar


@frozen
class Copy:
    """A file or a Zarr store that is copied as it is."""

    source: str
    target: str
    nbytes: int
    holds_arrays: bool  # whether tpose reads it, though no order or rule fits it
    # For a checkpoint's index, the shards that the job writes. The index is made to list those.
    shards: tuple[str, ...] | None = None


@frozen
class Failure:
    """A source that cannot be read."""

    source: Location
    error: TposeError


def without_frames(error: TposeError) -> TposeError:
    """An error that is to be kept. Its traceback and causes would keep a file's buffers alive."""
    error.__cause__ = error.__context__ = None
    return error.with_traceback(None)


Step = Conversion | Copy | Failure
