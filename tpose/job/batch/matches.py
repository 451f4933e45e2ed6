"""Judges the options of a folder job over all its files.

`--rule '*q_proj.weight=1,0'` need not match in every shard of a checkpoint, but it must match in
one. With `-r`, the same goes for `--axes`, for `--extract`, and for a cut by an axis's name.
"""

from __future__ import annotations

from collections.abc import Sequence

from tpose import formats
from tpose.axes.names import describe
from tpose.core.errors import UsageError, listing
from tpose.core.frozen import replace
from tpose.core.model import Dataset
from tpose.core.options import EXCLUDE, EXTRACT, LEVELS, TARGET_FOLDER
from tpose.datasets.request import Request
from tpose.datasets.select.named_arrays import extracted, matches_of, subset
from tpose.datasets.select.per_source import Fit, fit
from tpose.datasets.select.rules import matching
from tpose.storage.locations import Location

_EXAMPLES = 6  # arrays that a refusal shows


class Matches:
    """What the options have matched in the files so far. An option is known by its text."""

    def __init__(self) -> None:
        self._matched: set[str] = set()
        self._ruled_ranks: set[int] = set()
        self._without_rule: list[tuple[str, int]] = []  # FILE:NAME and rank
        self._examples: list[str] = []
        self._named_in_vain: dict[str, str] = {}  # by rule, an array that only its glob matches

    @property
    def has_seen_arrays(self) -> bool:
        """Whether any file so far has held an array."""
        return bool(self._examples)

    @property
    def unruled(self) -> tuple[str, ...]:
        """The arrays that no rule takes, though one takes others of their rank."""
        return tuple(name for name, rank in self._without_rule if rank in self._ruled_ranks)

    def assume_rules(self, request: Request) -> None:
        """Count every rule as matched, for a source that cannot be looked at."""
        self._matched.update(rule.order.text for rule in request.rules)
        self._matched.update(request.naming.texts if request.naming else ())
        self._matched.update(request.values.texts if request.values else ())

    def named(
        self, source: Location, dataset: Dataset, request: Request
    ) -> tuple[Dataset, Request]:
        """The file after `--exclude` and `--rename`, and the request without them if none match."""
        if not request.naming:
            return dataset, request
        from tpose.datasets.naming import named

        self.note_examples(source, dataset)
        found = named(dataset, request.naming, str(source))
        self._matched |= found.matched
        naming = replace(request.naming, must_match=False) if found.matched else None
        return found.dataset, replace(request, naming=naming)

    def globs(self, source: Location, dataset: Dataset, request: Request) -> tuple[str, ...]:
        """The globs of `--extract` that match in this file."""
        found = tuple(glob for glob in request.extract if matches_of(dataset, glob))
        self._matched.update(map(extract_text, found))
        if request.extract and not found:
            self.note_examples(source, dataset)
        return found

    def fit(self, source: Location, dataset: Dataset, request: Request) -> Fit:
        """The part of the request that is meant for this file."""
        self.note_examples(source, dataset)
        if request.extract:
            dataset = subset(dataset, extracted(dataset, request.extract, str(source)))
        found = fit(dataset, request)
        self._matched.update(rule.order.text for rule in found.rules)
        self._matched.update(cut.text for cut in found.cuts)
        if request.order and found.has_order:
            self._matched.add(request.order.text)
        for rule in (rule for rule in request.rules if rule.order.text not in self._matched):
            if named := matching(dataset, rule.glob or ""):
                self._named_in_vain[rule.order.text] = _example(source, dataset, named[0])
        self._ruled_ranks |= found.ruled_ranks
        if request.rules:
            self._without_rule += [(_path(source, n), r) for n, r in found.without_rule.items()]
        return found

    def values(self, source: Location, dataset: Dataset, request: Request) -> Request:
        """The request with only those options on values that change an array of this file."""
        if not request.values:
            return request
        from tpose.datasets.casts import reach

        self.note_examples(source, dataset)
        if request.extract:
            dataset = subset(dataset, extracted(dataset, request.extract, str(source)))
        found = reach(dataset, request, in_folder=True)
        self._matched |= found.texts
        changes = any(each.changes(dataset.arrays[path]) for path, each in found.arrays.items())
        return replace(request, values=request.values.only(found.texts) if changes else None)

    def levels(self, name: str, dataset: Dataset, request: Request) -> Request:
        """The request without `--levels`, unless the file `name` is an image that can have them."""
        if not request.levels:
            return request
        from tpose.metadata.ome.images import is_image

        written = formats.load(formats.written_as(dataset.format))
        if is_image(dataset) or written.holds_levels(Location(name)):
            self._matched.add(LEVELS(request.levels))
            return request
        return replace(request, levels=None)

    def note_examples(self, source: Location, dataset: Dataset) -> None:
        """Remember the first few arrays, which a refusal shows."""
        if len(self._examples) <= _EXAMPLES:
            found = (_example(source, dataset, name) for name in dataset.arrays)
            self._examples = list(dict.fromkeys([*self._examples, *found]))

    def refuse_unmatched(self, texts: Sequence[str], label: str, failed: list[str]) -> None:
        """Refuse an option that matches nothing, unless all files are among the `failed`."""
        unmatched = [text for text in texts if text not in self._matched]
        if not unmatched or not self.has_seen_arrays:
            return
        unread = f", though {listing(failed, 3)} could not be read" if failed else ""
        more = ", and more" if len(self._examples) > _EXAMPLES else ""
        remedy = f"The arrays are {listing(self._examples[:_EXAMPLES])}{more}."
        if unmatched[0].startswith((str(EXCLUDE), str(EXTRACT))):
            remedy += f" To choose files and not arrays, name them after {TARGET_FOLDER.usage}."
        if example := self._named_in_vain.get(unmatched[0]):
            remedy = f"Give an order that fits what its glob matches, such as {example}."
        raise UsageError(f"{unmatched[0]} matches no array of {label}{unread}.", remedy)


def extract_text(glob: str) -> str:
    """The option as the user typed it."""
    return EXTRACT(glob)


def _path(source: Location, name: str) -> str:
    return f"{source}:{name}" if name and source.name is None else str(source)


def _example(source: Location, dataset: Dataset, name: str) -> str:
    info = dataset.arrays[name]
    return f"{_path(source, name)} {describe(info.true_shape, info.names)}"
