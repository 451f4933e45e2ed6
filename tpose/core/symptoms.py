"""The failures of libraries that have no type or errno of their own, and are known by their text.

A new release of a library may change its wording, so every such phrase is listed here.
"""

from __future__ import annotations

import enum
import re


class Symptom(enum.Enum):
    """A failure, with the phrases of which any one shows it."""

    # HDF5, through h5py
    CHUNK_NOT_STORED = ("not allocated",)
    OPEN_FOR_WRITING = ("already open for write",)
    OPEN_WITH_OTHER_LOCKING = ("flag values don't match",)
    LOCK_FAILED = ("unable to lock file",)
    NEEDS_TO_WRITE = ("no write intent",)  # to fill an unwritten chunk of variable-length items
    # tifffile
    NEEDS_IMAGECODECS = ("imagecodecs",)
    # numcodecs
    BUFFER_NOT_FILLED = ("expected to decompress",)
    # obstore
    RANGE_PAST_END = ("416 Range",)
    NO_RANGES = ("NotPartial",)
    TIMED_OUT = ("TimedOut",)
    NO_ANSWER = ("request", "Request", "retries")
    # obstore's types of error, HTTP's reasons and the providers' codes
    NO_ACCESS = (
        "Permission", "Unauth", "Credential", "Profile", "Denied", "Access", "Signature", "Token",
        "Forbidden",
    )  # fmt: skip

    def shown_by(self, error: BaseException | str) -> bool:
        """Whether `error` is this failure."""
        text = str(error)
        return any(phrase in text for phrase in self.value)


def answer_in(error: BaseException) -> tuple[str | None, str | None]:
    """The HTTP status and the provider's code in obstore's text: "404 Not Found", "NoSuchKey"."""
    status = re.search(r"status code:? ([45]\d\d[A-Za-z ]{0,30})", str(error))
    code = re.search(r"<Code>(\w{1,40})</Code>", str(error))
    return status[1].strip() if status else None, code[1] if code else None
