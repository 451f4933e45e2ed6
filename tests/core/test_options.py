import numpy as np
import pytest

import tpose
from tpose.core.errors import TposeError
from tpose.core.options import (
    CHUNKS,
    OUTPUT,
    OVERWRITE,
    RULE,
    SLICE,
    TARGET_FOLDER,
    THREADS,
    spelled_as,
)


@pytest.mark.parametrize(
    ("text", "flags", "keywords"),
    [
        (lambda: f"{CHUNKS}", "--chunks", "chunks="),
        (lambda: f"{OVERWRITE}", "-f", "overwrite=True"),
        (lambda: f"{OUTPUT}", "-o", "-o"),
        (lambda: SLICE("0:5"), "--slice 0:5", "slice='0:5'"),
        (lambda: THREADS(1, short=True), "-j 1", "threads=1"),
        (lambda: RULE("a b=...", quoted=True), "--rule 'a b=...'", "rule='a b=...'"),
        (lambda: TARGET_FOLDER.usage, "-t FOLDER", "target_folder="),
    ],
)
def test_an_option_prints_as_a_flag_or_as_a_keyword(text, flags, keywords):
    with spelled_as("flags"):
        assert text() == flags
    assert text() == keywords


def test_the_threads_of_a_pass_spell_options_as_their_caller_does():
    class Failing:
        shape, dtype, nbytes = (4, 4), np.dtype("u1"), 16

        def __getitem__(self, _):
            raise TposeError(f"{OVERWRITE} is no help.")

    with spelled_as("flags"), pytest.raises(TposeError, match="-f is no help"):
        tpose.convert(Failing(), "out.npy", threads=2)
