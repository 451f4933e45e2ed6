"""Works out a job's sources and its target from the paths or objects that a user has given."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from tpose import formats
from tpose.core.errors import UsageError
from tpose.core.options import (
    CONCAT,
    MERGE,
    RAW,
    RECURSIVE,
    RESUME,
    SCHEDULER,
    STACK,
    TARGET_FOLDER,
)
from tpose.datasets.patterns import sources_in
from tpose.datasets.tree import Index
from tpose.job.options import Options
from tpose.storage.locations import Location, ObjectLocation, is_array_object


def locate(source: Any, target: Any, options: Options) -> tuple[list[Location], Location]:
    """Return the locations of the sources, and that of the target or the target folder."""
    listed = isinstance(source, Iterable) and not isinstance(source, str | bytes | os.PathLike)
    if is_array_object(source):
        listed = False
    elif hasattr(source, "keys") or isinstance(source, memoryview):  # neither iterates over paths
        raise UsageError(
            f"the {type(source).__name__} is not an array, a path or a list of those.",
            "Give the path of its file, one of its arrays, or a mapping of arrays.",
        )
    given, join = list(source) if listed else [source], options.join
    sources = sources_in(given, stacks=bool(join and join.axis is None and not options.merge))
    if not sources or (len(sources) > 1 and not options.combines and options.target_folder is None):
        raise UsageError(
            f"{len(sources)} sources are given for one target.",
            f"Give one source, or join several with {STACK}, {CONCAT} or {MERGE}, "
            f"or use {TARGET_FOLDER.usage}.",
        )
    if (target is None) == (options.target_folder is None):
        raise UsageError(
            "a job has either a target or a target folder.",
            f"Give a target or {TARGET_FOLDER}, and not both.",
        )
    _check_objects(sources, options)
    if options.target_folder is not None:
        if index := next((each for each in sources if isinstance(each, Index)), None):
            raise UsageError(
                f"{index} stands for all its shards, which become one target.",
                f"Name that target, or convert the checkpoint's folder with {RECURSIVE}.",
            )
        return sources, Location(options.target_folder)
    location = _target_location(target, options)
    if not options.combines and not formats.split_suffix(location.path)[1]:
        _refuse_folder_without_recursion(sources[0])
    return sources, location


def _target_location(target: Any, options: Options) -> Location:
    format_given = options.format is not None
    if not options.splits and "{" not in str(target):
        return formats.target_location(target, format_given=format_given)
    from tpose.job.fields import target_location

    return target_location(target, format_given=format_given, is_split=bool(options.splits))


def _refuse_folder_without_recursion(source: Location) -> None:
    """Suggest `-r` for a job from one folder to another, rather than ask for a target suffix."""
    if os.path.isdir(source.path) and not formats.is_store(source.path):
        raise UsageError(
            f"{source} is a folder, and not a Zarr store.",
            f"To convert the files in it, add {RECURSIVE}.",
        )


def _check_objects(sources: list[Location], options: Options) -> None:
    """Refuse the options that need a file, if a source is an array object.

    An object has no name, and cannot be found again by a later run or by another process.
    """
    needing_files = {
        RESUME: options.resume,
        SCHEDULER: options.scheduler is not None,
        TARGET_FOLDER: options.target_folder is not None,
        RAW: options.reading.raw is not None,
    }
    objects = [each for each in sources if isinstance(each, ObjectLocation)]
    for option, given in needing_files.items():
        if objects and given:
            raise UsageError(
                f"{option} needs a source in a file, and {objects[0]} is an object.",
                f"Give the path of its file, or leave out {option}.",
            )
