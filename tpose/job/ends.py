"""Finds the two ends of a job in the paths that a user has given."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from tpose import formats
from tpose.core.errors import UsageError
from tpose.datasets.globs import source_locations
from tpose.job.options import Options
from tpose.job.overlap import refuse_sources_as_targets
from tpose.storage.locations import Location


def locate(source: Any, target: Any, options: Options) -> tuple[list[Location], Location]:
    """The sources, and the target or the target folder."""
    listed = isinstance(source, Iterable) and not isinstance(source, str | bytes | os.PathLike)
    given = list(source) if listed and not hasattr(source, "shape") else [source]
    sources = source_locations(given)
    if not sources or (len(sources) > 1 and not options.join and options.target_folder is None):
        raise UsageError(
            f"{len(sources)} sources are given for one target.",
            "Give one source, or join several with --stack or --concat, or use -t FOLDER.",
        )
    if (target is None) == (options.target_folder is None):
        raise UsageError("a job has one target, or one target folder.", "Give exactly one of them.")
    if options.target_folder is not None:
        return sources, Location(options.target_folder)
    place = formats.target_location(target, format_given=options.format is not None)
    if options.join:
        refuse_sources_as_targets(sources, [place])
    return sources, place
