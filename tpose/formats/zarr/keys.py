"""Finds an array's chunks by their keys, and accounts for every other object in its folder.

An absent chunk reads as the fill value, so keys that are spelled otherwise than the metadata
declares would turn a whole array into fill without any error. Older writers did that: they stored
chunk (1, 2) as `1/2`, and declared nothing, which means `1.2`.

A job lists the whole folder before it begins, but for the chunks that a selection leaves out. A
view must not, and a web server cannot, so there the first absent chunk prompts a short listing,
and absent chunks are sought under other spellings.
"""

from __future__ import annotations

import itertools
import math
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from tpose.core.box import Shape
from tpose.core.errors import TposeError, brief
from tpose.core.model import join, parent
from tpose.formats.zarr.grid import Grid
from tpose.formats.zarr.region import Region, Regions
from tpose.formats.zarr.spelling import Spell, Spelling, standard_spellings
from tpose.formats.zarr.survey import KeySurvey
from tpose.kernels.batch import KeyedFiles
from tpose.storage.stores import Entry, Store

SAMPLE_ENTRIES = 200  # entries that a view lists
_FEW_OBJECTS = 1000  # an array with no more objects than this is always listed in full


class ChunkKeys:
    """The stored chunks of one array, or its shards, by their index. Any thread may call."""

    def __init__(self, store: Store, folder: str, declared: Spell, grid: Grid, label: str) -> None:
        self.store, self.grid, self._folder, self._label = store, grid, folder, label
        index = tuple(range(len(grid.shape)))
        by_key = standard_spellings(len(index))
        self._declared = by_key.get(declared(index), declared)
        # A spelling from a plugin of zarr-python cannot be parsed, and is taken at its word.
        self._spellings = list(by_key.values()) if declared(index) in by_key else []
        self._spelling: Spell | None = None if self._spellings else declared  # None while unknown
        self._settled = not self._spellings  # whether no chunk can be spelled in another way
        self._sampled = False
        self._lock = threading.Lock()
        self._problem: TposeError | None = None
        self.survey: KeySurvey | None = None  # of the whole folder, or of `region`
        self.region: Region | None = None
        self.warnings: list[str] = []

    @property
    def are_as_declared(self) -> bool:
        """Whether no chunk has turned up under another spelling."""
        return self._spelling in (None, self._declared)

    @property
    def are_all_stored(self) -> bool:
        """Whether a survey has found every chunk that will be read."""
        return self.survey is not None and self._expected in self.survey.chunks.values()

    @property
    def _expected(self) -> int:
        return self.region.count if self.region else math.prod(self.grid.counts)

    def narrow(self, positions: Sequence[range]) -> None:
        """From now on, list only the objects that hold any of these positions."""
        grid = self.grid
        if isinstance(self._declared, Spelling) and grid.is_regular:
            region = Region(self._declared, grid.largest, positions)
            if max(_FEW_OBJECTS, region.count) < math.prod(grid.counts):
                self.region = region

    def _entries(self) -> Iterator[Entry]:
        return self.store.entries(self._folder, regions_of({self._folder: self}))

    @property
    def are_local_files(self) -> bool:
        """Whether `files` can describe the objects, at the latest once one of them is found."""
        return bool(self._spellings) and self.store.local_folder() is not None

    @property
    def are_surely_absent(self) -> bool:
        """Whether a file that is not found was never written, under whatever spelling."""
        return self.survey is not None and not self.survey.has_unreadable

    def files(self) -> KeyedFiles | None:
        """The objects as local files, if their spelling is known by now."""
        if not isinstance(self._spelling, Spelling) or self._problem:
            return None
        return self._spelling.files(self.store, self._folder)

    def require_placeable(self) -> None:
        """Raise if a listing has shown objects that may be chunks, and that cannot be placed."""
        if self._problem:
            raise self._problem

    def get(self, index: Shape, start: int, count: int) -> Any | None:
        """A part of an object, as `Store.get` gives it."""
        return self._fetch(index, lambda key: self.store.get(key, start, count))

    def get_at_most(self, index: Shape, limit: int) -> Any | None:
        """An object, as `Store.get_at_most` gives it."""
        return self._fetch(index, lambda key: self.store.get_at_most(key, limit))

    def stored(self) -> Iterator[Shape] | None:
        """The index of every stored object, from a fresh listing. None if it cannot be listed."""
        if self.survey is None and self._spellings:
            for _ in with_surveys(self._entries(), {self._folder: self}):
                pass
        if (survey := self.survey) is None:
            return None
        self.require_placeable()
        found = (survey.parse(self._name(key)) for key, _, _ in self._entries())
        return (i for s, i in filter(None, found) if s == self._spelling and survey.is_inside(i))

    def new_survey(self) -> KeySurvey:
        """An empty survey of this array."""
        return KeySurvey(self._spellings, self.grid)

    def settle(self, survey: KeySurvey) -> None:
        """Take a survey of the whole folder. It is empty if the store cannot be listed."""
        if self.region and self.region.left_out and isinstance(self._declared, Spelling):
            survey.examples.setdefault(self._declared, self.region.left_out)
        if survey.entries and self._spellings:
            self._judge(survey, complete=True)
            self.survey = survey

    def _name(self, key: str) -> str:
        return key[len(self._folder) + 1 :] if self._folder else key

    def _fetch(self, index: Shape, fetch: Callable[[str], Any]) -> Any | None:
        first = self._spelling or self._declared
        data = fetch(join(self._folder, first(index)))
        if self._settled and first == self._spelling and not self._problem:
            return data
        if data is not None:
            return self._adopted(first, index, data)
        self._sample()
        # A request costs too much to try every spelling once one of them has proved right.
        known = self._spelling if self._settled or self.store.remote else None
        for other in [known] if known else self._spellings:
            if other != first and (data := fetch(join(self._folder, other(index)))) is not None:
                return self._adopted(other, index, data)
        return None

    def _adopted(self, spelling: Spell, index: Shape, data: Any) -> Any:
        with self._lock:
            self._spelling = self._spelling or spelling
            if spelling != self._spelling:
                self._problem = self._mixed(spelling(index), self._spelling(index))
        self.require_placeable()
        return data

    def _sample(self) -> None:
        with self._lock:
            if not (self._sampled or self._settled):
                survey = self.new_survey()
                for key, size, _ in itertools.islice(
                    self.store.entries(self._folder), SAMPLE_ENTRIES
                ):
                    survey.add(self._name(key), size)
                self._judge(survey, complete=0 < survey.entries < SAMPLE_ENTRIES)
                self._sampled = True
        self.require_placeable()

    def _judge(self, survey: KeySurvey, *, complete: bool) -> None:
        """Choose the spelling, and note what is refused and what is only left out."""
        total, examples = self._expected, dict(survey.examples)
        strays = list(survey.strays)
        if any(each == self._declared and n == total for each, n in survey.chunks.items()):
            # No chunk reads as fill, so whatever else is there is a leftover.
            strays += [name for each, name in examples.items() if each != self._declared]
            spelling: Spell | None = self._declared
        else:
            spelling = next(iter(examples), self._declared if complete else None)
            if len(examples) > 1:
                self._problem = self._mixed(*sorted(examples.values())[:2])
            elif total and (misfit := self._misfit(survey, spelling)):
                self._problem = self._unplaced(misfit)
        self._spelling = spelling or self._spelling
        self._settled, self.warnings = complete, []
        if survey.beyond:
            self.warnings.append(
                f"{self._label} has chunks beyond its shape, such as {survey.beyond[0]}, as "
                "shrinking an array leaves them; they are left out."
            )
        if strays and not self._problem:
            self.warnings.append(
                f"{self._label} holds files that are not its chunks, such as "
                f"{brief(min(strays))}; they are left out."
            )

    def _misfit(self, survey: KeySurvey, spelling: Spell | None) -> str | None:
        """A stray that may hold values which would otherwise read as fill."""
        if survey.misfit:
            return survey.misfit
        for name in survey.strays:
            if name.endswith((".partial", ".tmp")):  # a write that was never finished
                continue
            if not survey.examples and re.search("[0-9]", name):
                return name
            index = survey.chunk_named_in(name)
            if spelling and index is not None:
                key = join(self._folder, spelling(index))
                if self.store.get(key, 0, 1) is None:
                    return name
        return None

    def _mixed(self, one: str, another: str) -> TposeError:
        return TposeError(
            f"{self._label} has chunk keys of two spellings, like {one} and like {another}, so "
            "it is unclear which chunks hold its values.",
            f"Move the stale chunks out of the store, and name the others like {self._example}.",
        )

    def _unplaced(self, name: str) -> TposeError:
        try:
            self.store.get(join(self._folder, name), 0, 1)
        except TposeError as error:  # a broken link has a better explanation of its own
            return error
        return TposeError(
            f"{self._label} holds {brief(name)}, which looks like a chunk but does not fit the "
            f"array's metadata, by which chunks are named like {self._example}.",
            "Rename such files or correct the metadata; if they are no chunks, move them away.",
        )

    @property
    def _example(self) -> str:
        return self._declared((0,) * len(self.grid.shape))


def regions_of(arrays: Mapping[str, ChunkKeys]) -> Regions | None:
    """The filter for listing these arrays, by folder, if any of them has been narrowed."""
    regions = {folder: keys.region for folder, keys in arrays.items() if keys.region}
    return Regions(regions) if regions else None


def with_surveys(entries: Iterable[Entry], arrays: Mapping[str, ChunkKeys]) -> Iterator[Entry]:
    """Pass a store's listing on, and settle the keys of its arrays, by folder, at the end."""
    surveys = {folder: keys.new_survey() for folder, keys in arrays.items()}
    prefix, current = "", surveys.get("")  # of the array that the last key belonged to
    for entry in entries:
        key, size, _ = entry
        if current is None or not key.startswith(prefix):
            folder = parent(key)
            while folder and folder not in surveys:
                folder = parent(folder)
            prefix, current = f"{folder}/", surveys.get(folder)
        if current:
            current.add(key[len(prefix) :], size)
        yield entry
    for folder, survey in surveys.items():
        arrays[folder].settle(survey)
