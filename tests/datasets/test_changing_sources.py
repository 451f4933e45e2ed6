"""A joined source that changes is noticed, even though only a few sources are open at a time."""

import contextlib
import os

import numpy as np
import pytest

from tpose import TposeError, formats
from tpose.core.access import Workspace
from tpose.core.box import whole
from tpose.datasets.join.axes import Join
from tpose.datasets.sources import Sources
from tpose.formats.base import Reading
from tpose.kernels import reference

COUNT = 40
FRAME = (300, 300)  # too large to be kept when its file is first visited


@pytest.fixture
def source():
    for number in range(COUNT):
        np.savez(f"{number}.npz", frames=np.full((1, *FRAME), number, "u1"), mean=np.arange(3))
    locations = [formats.source_location(f"{number}.npz") for number in range(COUNT)]
    joined = Sources(tuple(locations), Reading(), Join(0)).open()
    with contextlib.closing(joined):
        yield joined


def read(source, start, stop):
    out = np.empty((stop - start, *FRAME), "u1")
    box = (slice(start, stop), *whole(FRAME))
    source.array("frames").read(box, out, Workspace(reference.copy))
    assert out[:, 0, 0].tolist() == list(range(start, stop))


def change(number):
    os.utime(f"{number}.npz", ns=(1, 1))


def test_sources_that_stay_as_they_are_keep_their_fingerprint(source):
    before = source.fingerprint()
    read(source, 0, COUNT)
    assert source.fingerprint() == before


def test_a_source_is_checked_when_it_is_closed_to_make_room(source):
    read(source, 0, 2)
    change(1)
    with pytest.raises(TposeError, match=r"1\.npz changed"):
        read(source, 2, COUNT)


def test_the_first_source_counts_to_the_end_since_it_gives_what_is_written_once(source):
    before = source.fingerprint()
    read(source, 0, COUNT)
    change(0)
    assert source.fingerprint() != before


def test_a_source_that_only_other_processes_have_read_is_checked(source):
    source.fingerprint()
    change(25)
    with pytest.raises(TposeError, match=r"25\.npz changed"):
        source.fingerprint()
