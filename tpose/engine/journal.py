"""The record of a resumable job: what the job is, and which units are safely stored.

Version 1 is one JSON document, replaced whole:

    {"version": 1,
     "job": {"what it is called in messages": [digest, text to show], ...},
     "arrays": {"name": {"grids": [block of each pass], "done": [[first, end, ...] for each],
                         "fingerprints": [[unit, ...], [fingerprint, ...]], "file_length": ...}},
     "checksum": SHA-256 of the two above,
     "chunks": {"name": [chunks, shards]}}

Kept work is checked by the fingerprints and the file's length. The chunks let a resumed job keep
them when the defaults change; the digests in "job" vouch for them. `job/migration.py` fills in what
an older journal lacks.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tpose.core.box import Shape
from tpose.core.errors import TposeError, brief
from tpose.core.options import OVERWRITE, RESUME, Option
from tpose.engine.units import Units

VERSION = 1

Setting = str | Option
"""Something that a resumed job must keep: an option, or words such as "the source"."""

Chunks = Mapping[str, tuple[Shape | None, Shape | None]]
"""The chunks and the shards of each target array."""

Document = dict[str, Any]
"""A journal's JSON, parsed."""


class OtherJobError(TposeError):
    """The journal is that of another job. `setting` is the first thing that differs."""

    setting: Setting = ""


@dataclass
class Record:
    """What the journal knows of one array."""

    done: list[Units]  # the finished units of each pass
    fingerprints: dict[int, int] = field(default_factory=dict)  # by unit of the last pass
    file_length: int | None = None  # see `Journal.note_file_length`


def _anew() -> str:
    return f"To start again instead, add {OVERWRITE} and leave out {RESUME}."


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _extents(extents: Any) -> Shape | None:
    return None if extents is None else tuple(max(1, int(extent)) for extent in extents)


def parse(stored: bytes, label: str) -> Document:
    """A stored journal, unless it is damaged or of an unknown version."""
    try:
        document: Document = json.loads(stored)
        if document["version"] != VERSION:
            raise TposeError(
                f"the work kept for {label} has a journal of version "
                f"{brief(document['version'])}, and this tpose knows {VERSION}.",
                f"Finish it with the tpose that began it. {_anew()}",
            )
        if document["checksum"] != _digest([document["job"], document["arrays"]]):
            raise ValueError
        for name, (chunks, shards) in document.get("chunks", {}).items():
            document["chunks"][name] = _extents(chunks), _extents(shards)
    except (ValueError, AttributeError, KeyError, TypeError, OverflowError, RecursionError):
        raise TposeError(f"the journal kept for {label} is damaged.", _anew()) from None
    return document


class Journal:
    """A job's identity and its finished units, which can be dumped as JSON and loaded again.

    `job` maps the name of each setting that must not change to its value and to a text for
    messages. `blocks` has the block shape of each pass of each array that has been begun.
    """

    def __init__(
        self, job: Mapping[Setting, tuple[object, str]], chunks: Chunks | None = None
    ) -> None:
        self._chunks = chunks or {}
        # An option is stored as its flag, so that the library can resume what the command began.
        self._settings = {each if isinstance(each, str) else each.flag: each for each in job}
        self._job = {
            name: [_digest(value), brief(shown)]
            for name, (value, shown) in zip(self._settings, job.values(), strict=True)
        }
        self.blocks: dict[str, tuple[Shape, ...]] = {}
        self._records: dict[str, Record] = {}

    def record(self, array: str, blocks: Sequence[Shape]) -> Record:
        """The record of an array, which the caller updates in place."""
        self.blocks.setdefault(array, tuple(blocks))
        return self._records.setdefault(array, Record([Units() for _ in blocks]))

    def note_file_length(self, length: int) -> None:
        """Remember how long the target's file was found to be, until each array has been checked.

        Reserving room makes a file that was cut short look whole, and this run may be killed too.
        """
        for record in self._records.values():
            if record.file_length is None or length < record.file_length:
                record.file_length = length

    def dump(self) -> bytes:
        """The journal as JSON."""
        arrays = {
            name: {
                "grids": self.blocks[name],
                "done": [units.edges for units in record.done],
                "fingerprints": [list(record.fingerprints), list(record.fingerprints.values())],
                "file_length": record.file_length,
            }
            for name, record in self._records.items()
        }
        checksum = _digest([self._job, arrays])
        document = {"version": VERSION, "job": self._job, "arrays": arrays, "checksum": checksum}
        return json.dumps(document | {"chunks": self._chunks}).encode()

    def load(self, document: Document, label: str) -> None:
        """Take over an earlier run's work, from `parse`, if it was the same job."""
        job, arrays = document["job"], document["arrays"]
        for name, (digest, shown) in self._job.items():
            before, was = job.get(name, (digest, shown))
            if before != digest:
                change = f" was {was} and is now {shown}" if was != shown else " has changed"
                error = OtherJobError(
                    f"cannot resume {label}: {self._settings[name]}{change}.",
                    f"Run it as before. {_anew()}",
                )
                error.setting = self._settings[name]
                raise error
        self.blocks = {name: tuple(map(tuple, each["grids"])) for name, each in arrays.items()}
        self._records = {
            name: Record(
                list(map(Units, each["done"])),
                dict(zip(*each["fingerprints"], strict=True)),
                each["file_length"],
            )
            for name, each in arrays.items()
        }
