"""Expands quoted globs, so that a job may have more sources than a command line holds."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from typing import Any

from tpose import formats
from tpose.storage.locations import Location
from tpose.storage.opening import matches_of


def natural_key(name: str) -> tuple[list[Any], str]:
    """Sorts names with their numbers by value: f2 comes before f10."""
    parts = re.split(r"([0-9]{1,100})", name)
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], name


def source_locations(given: Iterable[object]) -> list[Location]:
    """Where the sources are, with each glob replaced by its matches in natural order."""
    return [found for each in given for found in _expanded(formats.source_location(each))]


def _expanded(location: Location) -> list[Location]:
    """Only the path of a source is a glob, and only if nothing has that very name."""
    path = location.path
    if not re.search(r"[*?]|\[.+\]", path) or os.path.lexists(path):
        return [location]
    matches = sorted(matches_of(location), key=natural_key)
    if location.name is None:  # a match may be an array within a store
        return [formats.source_location(match) for match in matches]
    return [Location(match, location.name) for match in matches]
