"""`--info`: what a source holds, as a tree or as JSON."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence

from tpose import formats
from tpose.cli.messages import complain, show, show_json, warn
from tpose.core.errors import ClosedPipeError, TposeError, UsageError
from tpose.datasets.patterns import sources_in
from tpose.job.options import Options
from tpose.storage.locations import Location
from tpose.text.info import read_info


def show_info(paths: Sequence[str], options: Options, *, json: bool, verbose: bool) -> int:
    """Show each source that can be read, and return the exit status."""
    if not paths:
        raise UsageError("--info has no source.", "Write tpose --info SOURCE.")
    errors: list[TposeError] = []
    locations, documents = [], []
    for path in paths:
        with _reported(errors):
            locations += _locations(path, recursive=options.recursive)
    for location in locations:
        with _reported(errors):
            contents = read_info(location, options.reading)
            if json:
                documents.append(contents.to_dict())
            else:
                show(contents.lines(verbose=verbose))
            warn(contents.warnings)
    if documents:
        is_one = max(len(paths), len(locations)) == 1 and not options.recursive
        show_json(documents[0] if is_one else documents)
    return 1 if errors else 0


@contextlib.contextmanager
def _reported(errors: list[TposeError]) -> Iterator[None]:
    try:
        yield
    except ClosedPipeError:
        raise
    except TposeError as error:
        complain(error)
        errors.append(error)


def _locations(path: str, *, recursive: bool) -> list[Location]:
    """With `-r`, a folder stands for the files in it that have a suffix of ours."""
    if not (recursive and os.path.isdir(path)) or formats.is_store(path):
        return sources_in([path])
    from tpose.formats.file_names import promises_arrays
    from tpose.job.batch.tree import walk

    tree = walk(path, is_leaf=formats.is_store)
    return [Location(each) for each in map(tree.path, tree.files) if promises_arrays(each)]
