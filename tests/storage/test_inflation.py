import io
import zlib

import numpy as np
import pytest

from tpose.storage.inflation import Inflater

RANDOM = np.random.default_rng(0)
CONTENTS = {
    "empty": b"",
    "zeros": bytes(700_000),
    "noise": RANDOM.bytes(300_000),
    "mixed": RANDOM.integers(0, 4, 300_000, np.uint8).tobytes(),
}


def inflated(stored, most, *, bare=False, at_a_time=1 << 30):
    file = io.BytesIO(stored)
    inflater = Inflater(lambda count: file.read(min(count, at_a_time)), bare=bare)
    pieces = list(iter(lambda: inflater.read(most), b""))
    assert all(len(piece) <= most for piece in pieces)
    return b"".join(pieces)


@pytest.mark.parametrize("name", CONTENTS)
@pytest.mark.parametrize("wbits", [15, 9, -15])
def test_a_stream_reads_alike_in_pieces_of_any_size(name, wbits):
    stored = zlib.compress(CONTENTS[name], wbits=wbits) + b"what follows"
    for most in (100, 65_536, 1 << 20):
        assert inflated(stored, most, bare=wbits < 0) == CONTENTS[name]


def test_a_header_and_a_checksum_may_arrive_byte_by_byte():
    content = CONTENTS["mixed"][:3000]
    assert inflated(zlib.compress(content), 7, at_a_time=1) == content


def test_a_stream_that_is_cut_anywhere_is_refused():
    stored = zlib.compress(CONTENTS["mixed"][:300])
    for length in range(len(stored)):
        with pytest.raises(ValueError, match="breaks off"):
            inflated(stored[:length], 64)


def test_a_wrong_checksum_is_refused():
    stored = bytearray(zlib.compress(CONTENTS["mixed"]))
    stored[-1] ^= 1
    with pytest.raises(Exception, match="checksum"):
        inflated(stored, 1 << 20)
