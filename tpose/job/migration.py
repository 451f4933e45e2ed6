"""Brings work that an earlier release has kept into today's form, as its journal is loaded.

All releases write version 1 of the journal, but the first left out three things: the chunks of the
target, the fingerprints of finished units, and the checksums at the ends of scratch files.
"""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from tpose.core.errors import os_errors
from tpose.engine.journal import Chunks, Document
from tpose.engine.scratch import append_checksum
from tpose.job.task import Output
from tpose.publish.protocol import Staging
from tpose.storage.files import File
from tpose.storage.options import Storage


def migrated(document: Document, output: Output) -> Document:
    """A parsed journal, with all that today's has."""
    lacking: Document = {"fingerprints": [[], []], "file_length": None}
    arrays = {name: lacking | array for name, array in document["arrays"].items()}
    chunks = document["chunks"] if "chunks" in document else _first_default_chunks(output)
    return document | {"arrays": arrays, "chunks": chunks}


def migrate_scratch(document: Document, staging: Staging, scratch_folder: str) -> None:
    """Seal the scratch files that a journal of the first release counts on.

    A file that was cut short still has the wrong length afterwards, so its unit is moved again.
    """
    arrays = document["arrays"].values()
    if not any(len(each["grids"]) > 1 and "fingerprints" not in each for each in arrays):
        return
    folder = staging.scratch(scratch_folder)
    with os_errors(f"write scratch in {folder}"):
        for path in Path(folder).glob("[0-9]*/*"):
            with contextlib.closing(File.open(str(path), os.O_RDWR, str(path))) as file:
                append_checksum(file, file.size() or 0)


def _first_default_chunks(output: Output) -> Chunks:
    """The first release kept a source's chunks only if no axis moved.

    The journal's digest of the chunks refuses the job if these are not the ones that it began with.
    """
    chunks = {}
    for array in output.arrays:
        info = array.axes.apply(array.source)
        storage = Storage(compress=output.request.storage.compress)
        info = storage.apply(info, inherits=not array.axes.changes)
        chunks[array.target_name] = info.chunks, info.shards
    return chunks
