"""Expands a glob in a bucket, listing only the prefixes that it can match."""

from __future__ import annotations

import fnmatch
import re

from tpose.core.errors import UsageError
from tpose.core.model import join
from tpose.storage.bucket.clients import WEB, scheme_of
from tpose.storage.bucket.file import server_of
from tpose.storage.bucket.store import Remote
from tpose.storage.fetching import in_flight
from tpose.storage.locations import Location

_WILD = re.compile(r"[*?]|\[.+\]")


def matching(location: Location) -> list[str]:
    """The URLs of the objects and the prefixes that match, as for a local glob."""
    if scheme_of(location) in WEB and "*" in location.file_label:
        raise UsageError(
            f"{location} is a glob, and a web server lists no files.", "Give the URL of each file."
        )
    has_secrets = location.file_label != location.path.partition("?")[0]
    if scheme_of(location) in WEB or has_secrets or re.search(r"\?.*=", location.path):
        return [location.path]  # it has a query
    scheme, _, rest = location.path.partition("://")
    bucket, *parts = rest.split("/")
    server, keys, is_known = server_of(Location(f"{scheme}://{bucket}"))[0], [""], True
    for number, part in enumerate(parts):
        if not _WILD.search(part) and (number < len(parts) - 1 or is_known):
            keys = [join(key, part) for key in keys]
        else:
            keys, is_known = _below(server, keys, part, is_last=number == len(parts) - 1), False
    return [f"{scheme}://{bucket}/{key}" for key in dict.fromkeys(keys)]


def _below(server: Remote, keys: list[str], pattern: str, *, is_last: bool) -> list[str]:
    def matches(key: str) -> list[str]:
        children = server.children(key) or []
        names = [name for name, is_folder in children if is_folder or is_last]
        if pattern not in names:
            shown = (name for name in names if pattern.startswith(".") or name[:1] != ".")
            return [join(key, name) for name in shown if fnmatch.fnmatchcase(name, pattern)]
        return [join(key, pattern)]

    found = [each for listed in in_flight(matches, keys) for each in listed]
    if pattern != "**" or not keys:
        return found
    deeper = _below(server, found, pattern, is_last=is_last)
    return [*([] if is_last else keys), *found, *deeper]
