"""Decides what becomes of each file of a folder job, before anything is written.

A rule is judged over the whole job: `--rule '*q_proj.weight=1,0'` need not match in every shard of
a checkpoint. So each file is opened once here, and its own job gets only the rules that fit it.
With `-r`, the same goes for `--axes`, for `--extract`, and for a cut by an axis's name.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tpose import formats
from tpose.axes.names import describe
from tpose.axes.parse import KEEP
from tpose.core.errors import TposeError, UsageError, listing
from tpose.core.model import Dataset
from tpose.core.sizes import MIB
from tpose.datasets.choice import extracted, matches_of, subset
from tpose.datasets.fit import Fit, fit
from tpose.datasets.request import Request
from tpose.datasets.rules import matching
from tpose.datasets.sources import Sources
from tpose.formats import file_names
from tpose.job.batch.copying import size_on_disk
from tpose.job.batch.outcome import Copy
from tpose.job.batch.tree import Tree
from tpose.job.options import Options
from tpose.storage.locations import Location

_EXAMPLES = 6  # arrays that a refusal shows


@dataclass(frozen=True)
class Conversion:
    """A source with its own target and options."""

    source: Location
    target: Location
    options: Options
    nbytes: int  # its weight in the progress bar


@dataclass(frozen=True)
class Failure:
    """A source that cannot be read."""

    source: Location
    error: TposeError


Step = Conversion | Copy | Failure


class Survey:
    """The steps of a folder job, and what is known of its options over all its files."""

    def __init__(self, folder: str, options: Options) -> None:
        if options.format:
            formats.usual_suffix(options.format)  # refuses a format that is only read
        self.steps: list[Step] = []
        self.warnings: list[str] = []
        self._folder, self._options = folder, options
        self._matched: set[str] = set()  # the options that fit some file, as the user typed them
        self._ruled_ranks: set[int] = set()
        self._without_rule: list[tuple[str, int]] = []  # FILE:NAME and rank
        self._examples: list[str] = []
        self._named_in_vain: dict[str, str] = {}  # by rule, an array that only its glob matches
        self._not_extracted: list[str] = []

    @property
    def unruled(self) -> tuple[str, ...]:
        """The arrays that no rule takes, though one takes others of their rank."""
        return tuple(name for name, rank in self._without_rule if rank in self._ruled_ranks)

    def add_sources(self, sources: Sequence[Location]) -> None:
        """The sources of `-t`. Each is converted, under its own name."""
        if any(source.path == "-" for source in sources):
            raise UsageError(
                "standard input has no name to keep in a folder.", "Give a target in place of -t."
            )
        paths = {source.path for source in sources}
        for source in sources:
            header = _header_of(source, self._options)
            if header in paths:  # a glob has matched both files of a pair
                continue
            try:
                self.steps.append(self._named_source(source, is_paired=header is not None))
            except TposeError as error:
                self.steps.append(Failure(source, error.with_traceback(None)))
        rules = [rule.order.text for rule in self._options.request.rules]
        self._refuse_unmatched(rules, listing([str(each) for each in sources], 3))

    def _named_source(self, source: Location, *, is_paired: bool) -> Conversion:
        options, request = self._options, self._options.request
        name = os.path.basename(
            source.file_label if source.is_remote else os.path.abspath(source.path)
        )
        needs_format = not options.format and (is_paired or not file_names.suffix_is_sure(name))
        if source.is_pipe:  # a look would take its start away
            self._matched.update(rule.order.text for rule in request.rules)
            if needs_format:
                options = replace(options, format=file_names.format_of_pipe(options.reading))
        elif request.rules or needs_format:
            dataset = _look(source, options)
            if needs_format:
                options = replace(options, format=file_names.kept_format(name, dataset.format))
            if request.rules:
                rules = self._fit(source, dataset, request).rules
                order = request.order or (None if rules else KEEP)
                options = replace(options, request=replace(request, rules=rules, order=order))
        size = os.path.getsize(source.path) if os.path.isfile(source.path) else MIB
        return self._conversion(source, name, options, size)

    def add_tree(self, tree: Tree) -> None:
        """The files of `-r`. One that nothing fits is copied."""
        request, headerless = self._options.request, _headerless(tree.files)
        with_header = replace(self._options.reading, raw=None, offset=0)
        headers = {name: file_names.header_beside(tree.path(name)) for name in tree.files}
        data_files = {header: name for name, header in headers.items()}
        for name in (name for name in tree.files if headers[name] is None):
            source, options = Location(tree.path(name)), self._options
            if options.reading.raw and name not in headerless:
                options = replace(options, reading=with_header)
            try:
                if step := self._tree_file(source, name, options):
                    self.steps.append(self._with_data_file(step, data_files.get(source.path)))
            except TposeError as error:
                self.steps.append(Failure(source, error.with_traceback(None)))
        # The data file of a pair is converted through its header, or else copied along with it.
        copied = {step.source for step in self.steps if isinstance(step, Copy)}
        for name in (name for name in tree.files if headers[name] in copied):
            self.steps.append(self._copy(Location(tree.path(name)), name, holds_arrays=False))
        if not self._examples and not any(isinstance(step, Failure) for step in self.steps):
            raise TposeError(
                f"{tree.root} holds no file with arrays that tpose reads.",
                "Check the path. If its files hold bare values, describe them with --raw.",
            )
        globs = [_extract_text(glob) for glob in request.extract]
        orders = [rule.order.text for rule in request.all_rules]
        self._refuse_unmatched([*globs, *orders, *(cut.text for cut in request.cuts)], tree.root)
        if special := [tree.path(name) for name in tree.special]:
            self.warnings.append(f"pipes, sockets and devices are left out: {listing(special)}.")
        if self._not_extracted:
            left_out = listing(self._not_extracted)
            self.warnings.append(
                f"files in which --extract finds nothing are left out: {left_out}."
            )

    def _with_data_file(self, step: Step, data_name: str | None) -> Step:
        """A pair keeps both its names, if the data file's name leads to the header's."""
        if data_name is None or self._options.format or not isinstance(step, Conversion):
            return step
        data = os.path.join(self._folder, data_name)
        keeps_both = file_names.written_files(data, step.options.format)[0] == step.target.path
        return replace(step, target=Location(data)) if keeps_both else step

    def _tree_file(self, source: Location, name: str, options: Options) -> Step | None:
        # In a clone of a checkpoint, Git keeps each shard once more, named by its checksum.
        dataset = None if ".git" in name.split(os.sep) else self._readable(source, options)
        if dataset is None or not dataset.arrays:
            return self._copy(source, name, holds_arrays=False)
        request = options.request
        globs = tuple(glob for glob in request.extract if matches_of(dataset, glob))
        self._matched.update(map(_extract_text, globs))
        if request.extract and not globs:
            self._note_examples(source, dataset)
            self._not_extracted.append(source.path)
            return None
        found = self._fit(source, dataset, replace(request, extract=globs))
        if not _has_work(found, dataset, options):
            return self._copy(source, name, holds_arrays=True)
        order = request.order if found.has_order else None if found.rules else KEEP
        request = replace(request, order=order, rules=found.rules, cuts=found.cuts, extract=globs)
        own_format = options.format or file_names.kept_format(name, dataset.format)
        options = replace(options, request=request, format=own_format)
        size = sum(info.nbytes for info in dataset.arrays.values())
        return self._conversion(source, file_names.unzipped(name, own_format), options, size)

    def _readable(self, source: Location, options: Options) -> Dataset | None:
        """None for a file that is in no format of ours, and does not claim to be."""
        try:
            return _look(source, options)
        except TposeError as error:
            described = options.reading.raw and file_names.has_headerless_suffix(source.path)
            if described or file_names.promises_arrays(source.path):
                raise
            if file_names.resembled_format(source.path):
                self.warnings.append(f"{error.cause} It is copied as it is.")
            return None

    def _fit(self, source: Location, dataset: Dataset, request: Request) -> Fit:
        self._note_examples(source, dataset)
        if request.extract:
            dataset = subset(dataset, extracted(dataset, request.extract, str(source)))
        found = fit(dataset, request)
        self._matched.update(rule.order.text for rule in found.rules)
        self._matched.update(cut.text for cut in found.cuts)
        if request.order and found.has_order:
            self._matched.add(request.order.text)
        for rule in request.rules:
            if rule.order.text not in self._matched and (
                named := matching(dataset, rule.glob or "")
            ):
                self._named_in_vain[rule.order.text] = _example(source, dataset, named[0])
        self._ruled_ranks |= found.ruled_ranks
        if request.rules:
            self._without_rule += [(_path(source, n), r) for n, r in found.without_rule.items()]
        return found

    def _note_examples(self, source: Location, dataset: Dataset) -> None:
        if len(self._examples) <= _EXAMPLES:
            self._examples += [_example(source, dataset, name) for name in dataset.arrays]

    def _copy(self, source: Location, name: str, *, holds_arrays: bool) -> Copy:
        target = os.path.join(self._folder, name)
        return Copy(source.path, target, size_on_disk(source.path), holds_arrays)

    def _conversion(self, source: Location, name: str, options: Options, nbytes: int) -> Conversion:
        if self._options.format:
            name = file_names.renamed(name, self._options.format)
        return Conversion(source, Location(os.path.join(self._folder, name)), options, nbytes)

    def _refuse_unmatched(self, texts: Sequence[str], label: str) -> None:
        unmatched = [text for text in texts if text not in self._matched]
        if not unmatched or not self._examples:  # with no examples, every file has failed
            return
        failed = [str(step.source) for step in self.steps if isinstance(step, Failure)]
        unread = f", though {listing(failed, 3)} could not be read" if failed else ""
        more = ", and more" if len(self._examples) > _EXAMPLES else ""
        remedy = f"The arrays are {listing(self._examples[:_EXAMPLES])}{more}."
        if example := self._named_in_vain.get(unmatched[0]):
            remedy = f"Give an order that fits what its glob matches, such as {example}."
        raise UsageError(f"{unmatched[0]} matches no array of {label}{unread}.", remedy)


def _has_work(found: Fit, dataset: Dataset, options: Options) -> bool:
    """Whether the options ask for anything but a copy of this file."""
    request = options.request
    if found.rules or found.cuts or request.extract:
        return True
    if any(info.changed for info in dataset.arrays.values()):
        return True
    if request.order is KEEP and (request.cuts or options.unpack):  # no order was given
        return bool(options.format or request.storage.given)
    return found.has_order


def _header_of(source: Location, options: Options) -> str | None:
    """The header of a source that is the data file of a pair."""
    if options.reading.raw or source.is_remote or file_names.promises_arrays(source.path):
        return None
    return None if source.is_pipe else file_names.header_beside(source.path)


def _look(source: Location, options: Options) -> Dataset:
    sources = Sources((source,), options.reading, None, options.unpack)
    with contextlib.closing(sources.open()) as opened:
        return opened.dataset


def _path(source: Location, name: str) -> str:
    return f"{source}:{name}" if name and source.name is None else str(source)


def _example(source: Location, dataset: Dataset, name: str) -> str:
    info = dataset.arrays[name]
    return f"{_path(source, name)} {describe(info.true_shape, info.names)}"


def _extract_text(glob: str) -> str:
    return f"--extract {glob}"


def _headerless(names: list[str]) -> set[str]:
    """The files that `--raw` is for: those with a suffix like .bin, or else all that it fits."""
    return set(filter(file_names.has_headerless_suffix, names)) or set(names)
