"""Records which targets a folder job with `--resume` has finished, so that it skips only those.

Each target has a receipt in `.tpose-finished`, within the target folder. A receipt is a journal
with no units (see `engine/journal.py`), so it has a version and a checksum. It names the source and
the options, and holds the fingerprints of the source and of the target.

The receipt is written just before the target is published, and a rename keeps a fingerprint. So a
kill at any moment leaves no published target without its receipt, and a receipt that is torn, or
whose target was never published or has since been replaced, vouches for nothing.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from dataclasses import fields, is_dataclass
from typing import Any

from tpose.core.errors import TposeError
from tpose.core.frozen import frozen
from tpose.core.model import leaf
from tpose.core.sizes import MIB
from tpose.engine.journal import Journal, parse
from tpose.formats.base import Source
from tpose.job.batch.copying import stage_of
from tpose.job.batch.steps import Copy
from tpose.job.options import Options
from tpose.job.target import Target
from tpose.job.task import Job, Task
from tpose.publish.place import Place
from tpose.publish.protocol import Staging, released
from tpose.storage.files import File
from tpose.storage.identity import Role
from tpose.storage.locations import Location
from tpose.storage.opening import open_bytes, open_store
from tpose.storage.stores import WritableStore, fingerprint_of

_RECEIPTS = ".tpose-finished"
# The options that leave a target's content as it is. Any other must be the same in each run.
# `text` and `typed` hold how an option was spelled, for messages.
_MAY_CHANGE = {
    "gpu", "memory", "baseline", "threads", "scratch", "overwrite", "verify", "resume", "scheduler",
    "target_folder", "recursive", "tuning", "text", "typed",
}  # fmt: skip
# In a bucket, publishing is the upload of these, so a fingerprint from before cannot cover them.
_DOCUMENTS = {"zarr.json", ".zarray", ".zgroup", ".zattrs", ".zmetadata"}


@frozen
class Receipt:
    """What one target must have been made from, to count as finished."""

    store: WritableStore
    key: str
    made_from: tuple[str, ...]
    target: Location  # of a pair, the data file
    staging: Staging
    is_uploaded: bool = False  # as in `Target`

    def is_valid(self, *, tidy: bool) -> bool:
        """Whether the target is finished. `tidy` ends a publication that a kill has cut short."""
        if (stored := self.store.get(self.key)) is None:
            return False
        try:
            self._journal(self.target).load(parse(bytes(stored), self.key), self.key)
        except TposeError:  # the target is missing, or the receipt is torn or another job's
            return False
        if tidy and not self.target.is_remote:
            with released(self.staging):
                self.staging.lock()
        return self.staging.is_finished()

    def write(self, place: Place) -> None:
        """Vouch for the target that is about to be published from `place`."""
        self.store.put(self.key, self._journal(Location(place.path)).dump())

    def _journal(self, built: Location) -> Journal:
        fingerprint = _ends(built) if self.is_uploaded else _fingerprint(built)
        return Journal({"the job": (self.made_from, ""), "the target": (fingerprint, "")})


class Receipts:
    """The receipts of one folder job."""

    def __init__(self, folder: Location, options: Options) -> None:
        self._folder, self._store = os.path.join(folder.path, ""), open_store(folder)
        self._options = json.dumps(options, default=_plain)

    def of_conversion(self, task: Task) -> Receipt:
        """The receipt of a conversion. The source is opened, since it may span several files."""
        with contextlib.closing(task.open()) as source:
            fingerprint = _sidecars_of(source) + source.fingerprint()
        return self.of_target(task, task.destinations[0].target, fingerprint)

    def of_target(self, task: Task, target: Target, *source: str) -> Receipt:
        """`source` is the fingerprint of the source, and says which part of it the target gets."""
        made_from = (*map(str, task.sources.absolute().locations), *source, self._options)
        key, staging = self._key(target.location.path), target.staging(task.options)
        return Receipt(
            self._store, key, made_from, Location(target.path), staging, target.is_uploaded
        )

    def of_copy(self, step: Copy) -> Receipt:
        """A copy is the same whatever the options are. An index depends on its shards too."""
        paths = (step.source, *filter(os.path.exists, step.shards or ()))
        made_from = (os.path.abspath(step.source), *(_fingerprint(Location(p)) for p in paths))
        key, staging = self._key(step.target), stage_of(step.target)
        return Receipt(self._store, key, made_from, Location(step.target), staging)

    def _key(self, target: str) -> str:
        name = os.fsencode(target.removeprefix(self._folder))
        return f"{_RECEIPTS}/{hashlib.sha256(name).hexdigest()[:32]}"


def receipts_of_outputs(job: Job) -> dict[Location, Receipt]:
    """The receipts of a job with several targets, kept in the nearest folder above them all."""
    paths = [output.target.location.path for output in job.outputs]
    # `commonpath` would spoil a URL, and `dirname` cuts the prefix back to a whole folder.
    folder = os.path.dirname(os.path.commonprefix(paths)) or "."  # noqa: RUF071
    receipts = Receipts(Location(folder), job.task.options)
    fingerprint = _sidecars_of(job.source) + job.fingerprint
    return {
        each.target.location: receipts.of_target(
            job.task, each.target, fingerprint, json.dumps(each.request, default=_plain)
        )
        for each in job.outputs
    }


def _sidecars_of(source: Source) -> str:
    """A fingerprint of the local files beside a source, which its own leaves out."""
    paths = (each.path for each in source.footprints() if each.role is Role.SIDECAR)
    return "".join(_fingerprint(Location(path)) for path in paths if os.path.isfile(path))


def _plain(value: Any) -> object:
    """An option for JSON. Unset fields are left out, so that adding one spoils no receipt."""
    if not is_dataclass(value):
        return repr(value)
    given = ((each, getattr(value, each.name)) for each in fields(value))
    found = {each.name: v for each, v in given if v is not None and v is not each.default}
    return [type(value).__name__, {k: v for k, v in found.items() if k not in _MAY_CHANGE}]


def _ends(location: Location) -> str:
    """A fingerprint that an upload keeps: the length, and a digest of the first and last MiB."""
    with contextlib.closing(open_bytes(location)) as file:
        size = file.size() or 0
        ends = file.read_at(0, MIB) + file.read_at(max(0, size - MIB), MIB)
    return f"{size}:{hashlib.sha256(ends).hexdigest()}"


def _fingerprint(location: Location) -> str:
    if location.is_remote:
        entries = open_store(location).listing("")
        return fingerprint_of(entry for entry in entries if leaf(entry[0]) not in _DOCUMENTS)
    if os.path.isdir(location.path):
        return fingerprint_of(open_store(location).listing(""))
    with contextlib.closing(File.open(location.path)) as file:
        return file.fingerprint()
