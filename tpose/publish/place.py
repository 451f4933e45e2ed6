"""The temporary name under which a target is built."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import field
from typing import TYPE_CHECKING

from tpose.core.frozen import frozen
from tpose.core.sidecar import Sidecar
from tpose.storage.files import File

if TYPE_CHECKING:
    from tpose.publish.ledger import Ledger


@frozen
class Place:
    """Where a sink writes. The job publishes the place under the target's name once all is well."""

    path: str
    label: str  # the target's name in messages
    file: File | None = None  # open for writing; None for a folder
    piped: bool = False
    existing_container: str | None = None  # an existing target whose other arrays are kept
    shared: bool = False  # whether several processes write to the place
    resuming: bool = False  # whether the place may hold earlier work of the same job
    resume_folder: Callable[[], str] | None = None  # makes a folder that a resumed run finds again
    # In a bucket, the metadata documents wait here until the target is published.
    deferred_metadata: dict[str, bytes] | None = None
    spool: str | None = None  # in a bucket, the local folder where shards are put together
    ledger: Ledger | None = None  # in a bucket, the record of the objects that the job has written
    # By pattern, the files that are published beside the target; None removes an old one.
    sidecars: Mapping[str, Sidecar | None] = field(default_factory=dict)
    # Whether publishing can no longer be given up. A rename is at once; an upload at its last part.
    is_committed: Callable[[], bool] = lambda: True

    def temporary(self) -> File:
        """An unnamed file on the target's disk, for pieces that wait. Errors name the target."""
        file = File.temporary(os.path.dirname(self.path) or ".")
        file.label = self.label
        return file


Notice = Callable[[Place], object]
"""Is shown the last target of a job once that is complete, just before it is published."""
