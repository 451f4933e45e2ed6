"""How the bytes of a name or an attribute become text, and the text becomes the same bytes again.

Decoding never fails and loses nothing. Text is UTF-8, and any other byte becomes a lone surrogate,
as in Python's file names. The text fields of binary headers (NIfTI, MRC, TIFF, MATLAB) have no
stated encoding. They are read as Latin-1, whose text can pass through JSON and come back unchanged.
"""

from __future__ import annotations


def decode_text(data: bytes) -> str:
    """The text of a name, an attribute or an item."""
    return data.decode(errors="surrogateescape")


def encode_text(text: str) -> bytes:
    """The inverse of `decode_text`."""
    return text.encode(errors="surrogateescape")


def decode_field(data: bytes) -> str:
    """The text of a field in a binary header."""
    return data.decode("latin-1")


def encode_field(text: str) -> bytes:
    """The inverse of `decode_field`. A character that Latin-1 lacks becomes a question mark."""
    return text.encode("latin-1", "replace")


def is_unicode(text: str) -> bool:
    """Whether text is valid Unicode. Bytes that were not UTF-8 arrive as lone surrogates."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
