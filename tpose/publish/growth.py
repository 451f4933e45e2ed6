"""Publishes what is appended to a store, which grows in place.

The job has built an ordinary store of each array's *tail*: the chunks at the old edge, with their
old values, and the new chunks. Publishing has three parts:

1. Each chunk is renamed into the target. No reader can tell, since the shapes are still the old.
2. The *intent* is saved beside the target: each metadata document before and after every edit.
3. The documents are replaced one by one, the consolidated copy last, and the intent is removed.

A kill during the third part leaves some arrays longer than others, all with their values. The next
append undoes the edits in reverse, and so starts from the old store.
"""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tpose.core.encoding import decode_text, encode_text
from tpose.core.errors import TposeError, changed_meanwhile, os_errors
from tpose.core.frozen import frozen
from tpose.publish.permissions import copy_permissions, copy_store_permissions
from tpose.publish.place import Place
from tpose.publish.protocol import Added, released
from tpose.publish.staging import LocalStaging
from tpose.storage.files import File
from tpose.storage.folders import remove, sync_disk, sync_folder

VERSION = 1  # of the intent


class Edit(NamedTuple):
    """One change to a metadata document. None stands for a document that is absent."""

    key: str
    before: str | None
    after: str | None


@frozen
class Growth:
    """How the store of the tails becomes part of the target."""

    # The key of each object that the tails may have, and its key in the target.
    objects: Callable[[], Iterator[tuple[str, str]]]
    edits: tuple[Edit, ...]


def document_text(folder: str, key: str) -> str | None:
    """A document of a local store, in a form that keeps every byte."""
    with os_errors(f"read {folder}/{key}"), contextlib.suppress(FileNotFoundError):
        return decode_text(Path(folder, key).read_bytes())
    return None


class GrowthStaging(LocalStaging):
    """The staging of an append. Without a `growth`, it serves only to `recover`."""

    def __init__(self, target: str, label: str, growth: Growth | None = None) -> None:
        super().__init__(target, label)
        self._growth = growth
        self._intent = self._part.removesuffix("part") + "append"

    @property
    def was_interrupted(self) -> bool:
        """Whether an append was killed while it changed the metadata."""
        return os.path.lexists(self._intent)

    def recover(self) -> None:
        """Undo such an append, which must be done before the target is read."""
        if self.was_interrupted:
            with released(self):
                self.lock()

    def publish(self, place: Place, added: Added | None, *, replace: bool) -> None:
        assert self._growth is not None
        edits = self._growth.edits
        if self._edits_done(edits) != 0:
            raise changed_meanwhile(self._label)
        with os_errors(f"write {self._label}"):
            copy_store_permissions(self._target, self._store)
            self._require_lock()
            remove(self._journal)  # the work that it records is about to leave
            sync_disk(self._folder)
            for staged, key in self._growth.objects():
                self._move(os.path.join(self._store, staged), os.path.join(self._target, key))
            self._require_lock()
            self._put(self._intent, json.dumps({"version": VERSION, "edits": edits}))
            sync_disk(self._folder)
            for edit in edits:
                self._put(os.path.join(self._target, edit.key), edit.after)
            os.unlink(self._intent)

    def _move(self, staged: str, path: str) -> None:
        """Move a chunk in. One that was left out as all fill removes that of an earlier try."""
        if not os.path.exists(staged):
            remove(path)
            return
        try:
            os.rename(staged, path)
        except FileNotFoundError:
            os.makedirs(os.path.dirname(path))
            os.rename(staged, path)

    def _put(self, path: str, text: str | None) -> None:
        """Replace or remove a file, at once and durably."""
        if text is None:
            remove(path)
        else:
            with contextlib.closing(File.create(self._next, self._label)) as file:
                file.write_at(0, encode_text(text))
                file.sync()
            if os.path.exists(path):
                copy_permissions(path, self._next)
            os.rename(self._next, path)
        sync_folder(os.path.dirname(path))

    def _recover(self) -> None:
        """Undo a half-done append, unless another program has changed the store since."""
        super()._recover()
        if not self.was_interrupted:
            return
        self._has_other_files, edits = True, self._intended()
        done = self._edits_done(edits) or 0
        for edit in reversed(edits[:done] if done < len(edits) else ()):
            self._put(os.path.join(self._target, edit.key), edit.before)
        os.unlink(self._intent)

    def lock(self) -> None:
        super().lock()
        with os_errors(f"write {self._label}"):
            self._recover()

    def _intended(self) -> list[Edit]:
        with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
            intent = json.loads(Path(self._intent).read_bytes())
            edits = [Edit(*each) for each in intent["edits"]]
            is_within = all({"", ".."}.isdisjoint(each.key.split("/")) for each in edits)
            are_texts = all(isinstance(text, str | None) for each in edits for text in each)
            if intent["version"] == VERSION and is_within and are_texts:
                return edits
        raise TposeError(
            f"{self._intent} records an unfinished append that this version of tpose cannot read.",
            "Run the version that began it again.",
        )

    def _edits_done(self, edits: Sequence[Edit]) -> int | None:
        """How many of the edits the target shows, or None if it shows anything else."""
        first = {edit.key: edit.before for edit in reversed(edits)}
        now = {key: document_text(self._target, key) for key in first}
        odd = {key for key in now if now[key] != first[key]}
        for done, edit in enumerate(edits):
            if not odd:
                return done
            (odd.discard if now[edit.key] == edit.after else odd.add)(edit.key)
        return None if odd else len(edits)
