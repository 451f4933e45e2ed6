"""Decides what becomes of each file of a folder job, before anything is written.

Each file is opened once here, and its own job gets only the options that fit it (`matches.py`).
Several files may be one source; `related.py` keeps track of those.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence

from tpose import formats
from tpose.axes.parse import KEEP
from tpose.core.errors import MissingError, TposeError, UsageError, listing, os_errors
from tpose.core.frozen import replace
from tpose.core.model import Dataset, Extra
from tpose.core.options import EXCLUDE, EXTRACT, LEVELS, RAW, TARGET_FOLDER
from tpose.core.sizes import MIB
from tpose.datasets.request import Request
from tpose.datasets.select.per_source import Fit
from tpose.datasets.sources import Sources
from tpose.formats import file_names
from tpose.formats.base import Items
from tpose.job.batch import indexes, references
from tpose.job.batch.garbage import Collector
from tpose.job.batch.matches import Matches, extract_text
from tpose.job.batch.related import RelatedFiles, header_of, headers_in
from tpose.job.batch.steps import Conversion, Copy, Failure, Step, without_frames
from tpose.job.batch.tree import Tree, walk
from tpose.job.options import Options
from tpose.storage.locations import Location


class FolderSurvey:
    """The steps of a folder job, and the warnings that belong to none of them."""

    def __init__(self, folder: str, options: Options) -> None:
        if options.format:
            formats.usual_suffix(options.format)  # refuses a format that is only read
        # Each file is looked at as its job will see it. With no format given, it keeps its own.
        items = formats.load(options.format).items if options.format else Items.STORED
        reading = replace(options.reading, keeps_links=options.keeps_links(items))
        options = replace(options, reading=reading)
        self.steps: list[Step] = []
        self.warnings: list[str] = []
        self.matches = Matches()
        self._folder, self._options = folder, options
        self._not_extracted: list[str] = []
        self._related = RelatedFiles()
        self._left_out: dict[str, list[str]] = {}  # files that get no step, by what they are
        self._last_options, self._collector = options, Collector()
        self._is_bare = False  # whether the source that was opened last has no metadata
        self._alike: tuple[object, Options, int] | None = None  # see `_tree_file`

    def add_sources(self, sources: Sequence[Location]) -> None:
        """The sources of `-t`. Each is converted, under its own name."""
        if any(source.path == "-" for source in sources):
            raise UsageError(
                "standard input has no name to keep in a folder.",
                f"Give a target in place of {TARGET_FOLDER}.",
            )
        paths, members = {os.path.normpath(source.path) for source in sources}, []
        beside: dict[Location, str] = {}
        for source in sources:
            header = header_of(source, self._options)
            if header and os.path.normpath(header) in paths:  # as when a glob matches both
                beside[source] = header
                continue
            if self._related.first_of_set(source):
                members.append(source)
                continue
            try:
                self.steps.append(self._named_source(source, is_paired=header is not None))
            except TposeError as error:
                self.steps.append(Failure(source, without_frames(error)))
        for source in self._not_data_files(beside):
            cause = f"{source} shares its stem with {beside[source]}, but is not its data file."
            self.steps.append(Failure(source, TposeError(cause, "Leave it out of the sources.")))
        self._settle_sets(members)
        self._warn_of_left_out()
        request = self._options.request
        rules = [*_option_texts(request), *(rule.order.text for rule in request.rules)]
        label = listing([str(each) for each in sources], 3)
        self.matches.refuse_unmatched(rules, label, self._failed())

    def _named_source(self, source: Location, *, is_paired: bool) -> Conversion:
        options, request = self._options, self._options.request
        name = os.path.basename(source.absolute().file_label)
        needs_format = not options.format and (is_paired or not file_names.suffix_is_sure(name))
        if source.is_pipe:  # a look would take its start away
            self.matches.assume_rules(request)
            if needs_format:
                options = replace(options, format=file_names.format_of_pipe(options.reading))
        elif (
            request.rules
            or request.naming
            or request.values
            or needs_format
            or file_names.may_span_files(name)
        ):
            dataset, request = self.matches.named(source, self._look(source, options), request)
            request = self.matches.values(source, dataset, request)
            options = replace(options, request=request)
            if needs_format:
                options = replace(options, format=file_names.kept_format(name, dataset.format))
            if request.rules:
                rules = self.matches.fit(source, dataset, request).rules
                order = request.order or (None if rules else KEEP)
                options = replace(options, request=replace(request, rules=rules, order=order))
        size = os.path.getsize(source.path) if os.path.isfile(source.path) else MIB
        return self._conversion(source, name, options, size)

    def add_tree(self, tree: Tree) -> None:
        """The files of `-r`. One that nothing fits is copied."""
        request, headerless = self._options.request, _headerless(tree.files)
        with_header = replace(self._options.reading, raw=None, offset=0)
        headers = headers_in(tree)
        for name in (name for name in tree.files if headers[name] is None):
            source, options = Location(tree.path(name)), self._options
            if options.reading.raw and name not in headerless:
                options = replace(options, reading=with_header)
            try:
                if step := self._tree_file(source, name, options):
                    self.steps.append(step)
            except TposeError as error:
                self.steps.append(Failure(source, without_frames(error)))
        names = {Location(tree.path(name)): name for name in tree.files if headers[name]}
        for source in self._not_data_files({s: headers[name] or "" for s, name in names.items()}):
            try:
                self.steps.append(self._copy(source, names[source], holds_arrays=False))
            except TposeError as error:
                self.steps.append(Failure(source, without_frames(error)))
        self._settle_sets([])
        self.steps = self._related.without_written_sidecars(
            self.steps,
            lambda path: self._copy(
                Location(path), os.path.relpath(path, tree.root), holds_arrays=False
            ),
        )
        self.steps = indexes.planned(self.steps, self._not_extracted, self.warnings.append)
        if not self.matches.has_seen_arrays and not self._failed():
            raise TposeError(
                f"{tree.root} holds no file with arrays that tpose reads.",
                f"Check the path. If its files hold bare values, describe them with {RAW}.",
            )
        texts = [*_option_texts(request), *map(extract_text, request.extract)]
        texts += [rule.order.text for rule in request.all_rules]
        texts += [cut.text for cut in request.cuts]
        texts += [LEVELS(request.levels)] if request.levels else []
        self.matches.refuse_unmatched(texts, tree.root, self._failed())
        self._warn_of_tree(tree)

    def _leave_out(self, what: str, paths: Sequence[str]) -> None:
        if paths:
            self._left_out.setdefault(what, []).extend(paths)

    def _note_unlisted(self, tree: Tree) -> None:
        self._leave_out("pipes, sockets and devices", list(map(tree.path, tree.special)))
        self._leave_out("the working files of other runs", list(map(tree.path, tree.working)))

    def _warn_of_left_out(self) -> None:
        for what, paths in self._left_out.items():
            self.warnings.append(f"{what} are left out: {listing(paths)}.")

    def _warn_of_tree(self, tree: Tree) -> None:
        self._note_unlisted(tree)
        is_extracted = self._options.request.extract
        how = f"{EXTRACT} finds" if is_extracted else f"{EXCLUDE} leaves"
        self._leave_out(f"files in which {how} nothing", self._not_extracted)
        self._warn_of_left_out()
        self.warnings += references.stale_checkpoints(self.steps)
        self.warnings += references.stale_mappings(self.steps, self._related.drawn_from)

    def _tree_file(self, source: Location, name: str, options: Options) -> Step | None:
        if not os.path.exists(source.path) and os.path.islink(source.path):
            raise MissingError(
                f"{source} is a link to {os.readlink(source.path)}, which does not exist.",
                "Restore that file, or remove the link.",
                source.path,
            )
        # In a clone of a checkpoint, Git keeps each shard once more, named by its checksum.
        is_duplicate = ".git" in name.split(os.sep) or self._related.first_of_set(source)
        dataset = None if is_duplicate else self._readable(source, options)
        if dataset is None or not dataset.arrays:
            return self._copy(source, name, holds_arrays=False)
        # A file that is just like the one before gets its options. Rules and levels heed its name.
        is_plain = self._is_bare and not (options.request.rules or options.request.levels)
        own_format = options.format or file_names.kept_format(name, dataset.format)
        target_name = file_names.unzipped(name, own_format)
        key = (dataset, options, own_format) if is_plain else None
        if key and self._alike and self._alike[0] == key:
            self.matches.note_examples(source, dataset)
            return self._conversion(source, target_name, *self._alike[1:])
        dataset, request = self.matches.named(source, dataset, options.request)
        globs = self.matches.globs(source, dataset, request)
        if not dataset.arrays or (request.extract and not globs):
            self._not_extracted.append(source.path)
            return None
        found = self.matches.fit(source, dataset, replace(request, extract=globs))
        changes = self.matches.values(source, dataset, replace(request, extract=globs)).values
        request = self.matches.levels(name, dataset, replace(request, values=changes))
        if not (request.naming or changes or request.levels) and not _has_work(
            found, dataset, options
        ):
            return self._copy(source, name, holds_arrays=True)
        if formats.traits(dataset).pickled and not request.extract:
            _check_no_object_is_lost(source, dataset)
        order = request.order if found.has_order else None if found.rules else KEEP
        request = replace(request, order=order, rules=found.rules, cuts=found.cuts, extract=globs)
        options = replace(options, request=request, format=own_format)
        size = sum(info.nbytes for info in dataset.arrays.values())
        step = self._conversion(source, target_name, options, size)
        self._alike = (key, step.options, size) if key else None
        return step

    def _readable(self, source: Location, options: Options) -> Dataset | None:
        """None for a file that is in no format of ours, and does not claim to be."""
        if file_names.is_source_only_if_named(source.path) and not options.reading.raw:
            return None
        try:
            dataset = self._look(source, options)
            return None if formats.traits(dataset).named_only else dataset
        except TposeError as error:
            described = options.reading.raw and file_names.has_headerless_suffix(source.path)
            if described or file_names.promises_arrays(source.path):
                raise
            if file_names.resembled_format(source.path):
                self.warnings.append(f"{error.cause} It is copied as it is.")
            return None

    def _look(self, source: Location, options: Options) -> Dataset:
        """Open a source, and note the other files that it reads."""
        self._collector.collect_if_grown()
        sources = Sources((source,), options.reading, None, options.unpack)
        with contextlib.closing(sources.open()) as opened:
            dataset, self._is_bare = opened.dataset, opened.is_bare
            if not self._is_bare:  # a bare source is one file, with nothing beside it
                self._related.note(source, opened)
        return dataset

    def _not_data_files(self, headers: dict[Location, str]) -> list[Location]:
        """Of the files whose names fit `headers`, those that are not converted through one."""
        self._not_extracted += self._related.data_files(self._not_extracted) if headers else []
        orphans, others = self._related.without_header(headers, self.steps)
        self._leave_out("files named after a header that failed", orphans)
        return others

    def _settle_sets(self, members: list[Location]) -> None:
        self.steps, warnings, idle = self._related.one_step_a_set(self.steps, members)
        self.warnings += warnings
        self._leave_out("the other files of a set that is not converted", idle)

    def _copy(self, source: Location, name: str, *, holds_arrays: bool) -> Copy:
        paths = [source.path]
        if os.path.isdir(source.path):
            self._note_unlisted(store := walk(source.path))
            paths = list(map(store.path, store.files))
        with os_errors(f"read {source.path}"):
            size = sum(map(os.path.getsize, paths))
        return Copy(source.path, os.path.join(self._folder, name), size, holds_arrays)

    def _conversion(self, source: Location, name: str, options: Options, nbytes: int) -> Conversion:
        if self._options.format:
            name = file_names.renamed(name, self._options.format)
        elif options.format and file_names.is_source_only_if_named(name):
            name = file_names.renamed(name, options.format)
        elif pair := self._related.pairs.get(source.path):
            name = file_names.name_that_keeps_a_pair(source.path, name, pair)
        if options != self._last_options:  # files that are alike share theirs, to save memory
            self._last_options = options
        target = Location(os.path.join(self._folder, name))
        return Conversion(source, target, self._last_options, nbytes)

    def _failed(self) -> list[str]:
        return [str(step.source) for step in self.steps if isinstance(step, Failure)]


def _option_texts(request: Request) -> list[str]:
    return [text for each in (request.naming, request.values) if each for text in each.texts]


def _check_no_object_is_lost(source: Location, dataset: Dataset) -> None:
    """A folder's copy should load as the folder did, and a checkpoint without a part may not."""
    if lost := {path: node.kind for path, node in dataset.nodes.items() if isinstance(node, Extra)}:
        raise TposeError(
            f"{source} has arrays that change, and also what tpose cannot write: "
            f"{listing([f'the {kind} {path}' for path, kind in lost.items()], 4)}.",
            f"To convert it without that, add {EXCLUDE(next(iter(lost)), quoted=True)}, "
            "and so on for any others.",
        )


def _has_work(found: Fit, dataset: Dataset, options: Options) -> bool:
    """Whether the options ask for anything but a copy of this file."""
    request = options.request
    if found.rules or found.cuts or request.extract:
        return True
    if any(info.changed for info in dataset.arrays.values()):
        return True
    if formats.traits(dataset).pickled and request.order is KEEP:  # it has no chunks and no codec
        return options.format is not None
    if request.order is KEEP and (
        request.cuts or request.naming or request.values or request.levels or options.unpack
    ):  # no order was given
        return bool(options.format or request.storage.given)
    return found.has_order


def _headerless(names: list[str]) -> set[str]:
    """The files that `--raw` is for: those with a suffix like .bin, or else all that it fits."""
    return set(filter(file_names.has_headerless_suffix, names)) or set(names)
