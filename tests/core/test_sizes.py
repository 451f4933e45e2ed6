"""Sizes in bytes, as they are typed and printed."""

import pytest

from tpose.core.options import MEMORY
from tpose.core.sizes import format_size, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [("512M", 512 << 20), ("512MB", 512 * 10**6), ("1.5GiB", 3 << 29), ("2 g", 2 << 30), (99, 99)],
)
def test_sizes_count_as_in_coreutils(text, size):
    assert parse_size(text, MEMORY) == size


def test_sizes_print_in_binary_units():
    assert [format_size(n) for n in (0, 1023, 1536, 2**40)] == ["0 B", "1023 B", "1.5 KiB", "1 TiB"]
