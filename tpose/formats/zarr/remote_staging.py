"""Stages a target in a bucket, where nothing can be renamed or locked.

Chunks go straight to their keys, and the metadata is held back until all is well. A claim keeps
other runs out, and a mark says that the prefix is unfinished; see `publish/bucket_claims.py`.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import os
from collections.abc import Iterator
from typing import Any

from tpose.core.errors import ExistsError, TposeError, UsageError, busy, os_errors
from tpose.core.model import ancestors, join, parent
from tpose.formats.zarr.source import is_consolidated, read_document
from tpose.publish.bucket_claims import MARK, BucketClaim
from tpose.publish.claims import Owner
from tpose.publish.kept_scratch import SCRATCH
from tpose.publish.ledger import Ledger
from tpose.publish.place import Place
from tpose.publish.protocol import Added, Staging
from tpose.storage.bucket.store import Remote
from tpose.storage.folders import remove, sync_disk
from tpose.storage.locations import Location

_JOURNAL = ".tpose-journal"
_LEDGER = ".tpose-ledger"  # a byte that says whether a run was taken for dead, then the entries
# Seconds between heartbeats, and without one until a run is taken for dead.
_BEAT, SILENCE_SECONDS = 15.0, 60.0


class RemoteStaging(Staging):
    def __init__(self, location: Location, scratch: str) -> None:
        self._location, self._label, self._top = location, str(location), location.name or ""
        self._store = Remote(location)
        if self._store.read_only:
            raise UsageError(f"{location} can only be read.", "Write to a bucket or a folder.")
        self._mark, self._journal = join(self._top, MARK), join(self._top, _JOURNAL)
        digest = hashlib.sha256(os.fsencode(self._label)).hexdigest()  # the same for each run
        self._scratch = os.path.join(scratch, SCRATCH + digest[:24])
        self._claim = BucketClaim(self._store, self._top, self._label, _BEAT, SILENCE_SECONDS)
        self._ledger = Ledger(self._claim.confirm)
        self._ledger_key = join(self._top, _LEDGER)
        self._locked = False
        self._deferred_metadata: dict[str, bytes] = {}
        self._offered: list[str] = []  # metadata keys whose upload has begun
        self._fresh = True  # whether no earlier run left a mark
        self._has_journal = False
        self._published = False
        self._may_be_touched = False  # a run that was taken for dead may have gone on writing

    def is_finished(self) -> bool:
        return read_document(self._store, self._top, self._label) is not None

    def check(self) -> bytes | None:
        """Refuse a target that exists. Returns the mark of an unfinished one."""
        # The mark is read last: a run writes it before anything that the listing could show.
        is_empty = next(self._contents(), None) is None
        mark = self._store.get(self._mark)
        if self.is_finished() if mark is not None else not is_empty:
            raise self._exists()
        for group in ancestors(self._top):
            document = read_document(self._store, group, self._label)
            if document and document["node_type"] == "array":
                raise TposeError(f"/{group} in {self._label} is no group.", "Choose another name.")
            # Our metadata would make that store look finished, and clearing it would take ours.
            if not document and self._store.get(join(group, MARK)) is not None:
                raise TposeError(
                    f"{self._label} would lie within the unfinished target of another run.",
                    "Finish that run first, or choose another target.",
                )
        return None if mark is None else bytes(mark)

    def _exists(self) -> TposeError:
        return ExistsError(
            f"{self._label} already exists, and a bucket has no safe way to replace it.",
            "Choose another target, or remove this one first.",
        )

    def _contents(self) -> Iterator[tuple[str, int, object]]:
        """The listing of the target, without the mark and the claims."""
        for entry in self._store.listing(self._top):
            if entry[0] != self._mark and not self._claim.is_claim(entry[0]):
                yield entry

    def _earlier_owner(self) -> Owner | None:
        """What became of the run that left a mark, if any did. Refuses a run that is alive."""
        mark = self.check()
        owner = None if mark is None else self._claim.owner_of(mark)
        if owner is Owner.ALIVE:
            raise busy(self._label)
        return owner

    def lock(self) -> None:
        self._earlier_owner()
        self._claim.acquire()
        owner = self._earlier_owner()  # again, since another run may have come and gone
        self._may_be_touched = Owner.SILENT in (owner, *self._claim.displaced.values())
        if owner is not None:
            self._fresh = False
            self._has_journal = self.read_journal() is not None
        self._claim.keep_alive()
        if self._has_journal:
            self._load_ledger()
        # A run that writes a named array within this target either sees our mark or is seen here.
        if self._fresh and next(self._contents(), None):
            self._claim.stop()
            self._store.delete([self._mark])
            raise self._exists()
        self._locked = True

    def _load_ledger(self) -> None:
        stored = bytes(self._store.get(self._ledger_key) or b"")
        if len(stored) % 16 == 1:
            self._may_be_touched |= bool(stored[0])
            self._ledger.entries.extend(stored[1:])
        else:  # a journal without a ledger, as of version 0.1.0, vouches for all that is there
            for key, _, e_tag in self._written():
                self._ledger.after_write(key, e_tag)

    def _written(self) -> Iterator[tuple[str, int, object]]:
        """The listing of the target's own objects, without those that serve `--resume`."""
        records = self._journal, self._ledger_key
        return (entry for entry in self._contents() if entry[0] not in records)

    def confirm_lock(self) -> None:
        self._claim.confirm()

    def clear(self) -> None:
        self._ledger.entries.clear()
        if not self._fresh:
            self._empty()

    def _empty(self) -> None:
        # Metadata goes first, so that what is half cleared does not open.
        for key in reversed(self._offered):
            if self._store.get(key) is not None:
                self._store.delete([key])
        self._drop_journal()
        with os_errors(f"clear scratch in {self._scratch}"):
            remove(self._scratch)
        keys = (key for key, _, _ in self._contents())
        while batch := list(itertools.islice(keys, 1000)):
            self.confirm_lock()
            self._store.delete(batch)

    def place(self, *, folder: bool, base: str | None) -> Place:
        path, spool = self._location.path, parent(self._scratch)
        return Place(
            path,
            self._label,
            deferred_metadata=self._deferred_metadata,
            spool=spool,
            ledger=self._ledger,
        )

    def read_journal(self) -> bytes | None:
        stored = None if self._fresh else self._store.get(self._journal)
        return None if stored is None else bytes(stored)

    def write_journal(self, content: bytes) -> None:
        self.confirm_lock()
        self._has_journal = True
        self._store.put(self._ledger_key, bytes([self._may_be_touched]) + self._ledger.entries)
        self._store.put(self._journal, content)

    def _drop_journal(self) -> None:
        if self._has_journal:
            self._store.delete([self._journal])
            self._store.delete([self._ledger_key])
            self._has_journal = False

    def scratch(self, folder: str) -> str:
        with os_errors(f"write scratch in {folder}"):
            os.makedirs(self._scratch, exist_ok=True)
        return self._scratch

    def sync(self) -> None:
        if os.path.isdir(self._scratch):
            sync_disk(self._scratch)

    def publish(self, place: Place, added: Added | None, *, replace: bool) -> None:
        self._claim.verify()
        if self._may_be_touched:
            self._require_only_own_objects()
        groups = {g: read_document(self._store, g, self._label) for g in ancestors(self._top)}
        for key, content in self._deferred_metadata.items():
            if parent(key) not in groups:
                self._offered.append(key)
            if not groups.get(parent(key)):
                self.confirm_lock()
                self._store.put(key, content)
        self._published = True
        for group, document in reversed(groups.items()):
            if document and is_consolidated(self._store, group, document):
                refresh = functools.partial(_consolidate, group, document["zarr_format"])
                self._store.request("write", group, refresh)

    def _require_only_own_objects(self) -> None:
        if not self._ledger.agrees_with(self._written()):
            self._drop_journal()  # so that none of it is resumed
            raise TposeError(
                f"another run, which seemed to have died, has written to {self._label} meanwhile.",
                "Run again once that run has ended, or choose another target.",
            )

    def release(self) -> None:
        self._claim.stop()
        with contextlib.suppress(TposeError, OSError):  # the next run clears what is left
            if self._locked:
                self._tidy()
        # The claim goes last, so that no other run can have written the mark that is deleted.
        with contextlib.suppress(TposeError):
            self._claim.withdraw()
        self._locked = False

    def _tidy(self) -> None:
        """Remove all that is not kept."""
        if not self._claim.is_lost and (self._published or not self._has_journal):
            remove(self._scratch)
        self._claim.verify()
        if self._published:
            self._drop_journal()
        elif self._has_journal:
            self._store.put(self._mark, self._claim.record(time=0))
            return
        else:
            self._empty()
        self._store.delete([self._mark])


def _consolidate(group: str, version: int, objects: Any) -> None:
    from zarr.storage import ObjectStore

    from tpose.formats.zarr.library import consolidate

    consolidate(ObjectStore(objects), group, version)
