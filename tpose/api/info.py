"""`info`: what a source holds."""

from __future__ import annotations

import json
from typing import Any

from tpose.api.boundary import LOGGER, library_call
from tpose.api.keywords import Size, Source
from tpose.core.errors import UsageError, brief, printable
from tpose.datasets.patterns import sources_in
from tpose.formats.headerless import parse_reading
from tpose.text.info import read_info


def info(source: Source, *, raw: str | None = None, offset: Size = 0) -> dict[str, Any]:
    """What `tpose --info --json` prints of one source: its `format`, `arrays` and `groups`.

    `info("in.npy")["arrays"][0]["shape"]` is a list such as `[4, 3, 8, 8]`. `raw` and `offset`
    describe a file without a header.
    """
    with library_call():
        locations = sources_in([source])
        if len(locations) > 1:
            raise UsageError(
                f"{brief(source)} matches {len(locations)} sources.", "Call info for each of them."
            )
        found = read_info(locations[0], parse_reading(raw, offset))
    for warning in found.warnings:
        LOGGER.warning("%s", printable(warning))
    document: dict[str, Any] = json.loads(json.dumps(found.to_dict()))  # tuples become lists
    return document
