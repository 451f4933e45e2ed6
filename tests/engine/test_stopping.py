"""A pass that fails leaves no thread behind, whether that thread waits for a disk or a pipe."""

import io
import os
import select
import threading

import numpy as np
import pytest

import tpose
from tests.support import assert_same, random_array
from tpose.arrays import contiguous
from tpose.arrays.contiguous import StreamReader
from tpose.core.access import Workspace
from tpose.core.box import whole
from tpose.core.model import ArrayInfo
from tpose.engine import scheduler
from tpose.engine.crew import Pace

ARRAY = random_array((64, 128, 128))


class Stop(Exception):
    pass


@pytest.fixture
def pipe(tight, monkeypatch):
    tight(1 << 20, pace=Pace(tick=0.01))
    reading, writing = os.pipe()
    yield reading, writing
    os.close(reading)
    os.close(writing)


@pytest.fixture
def working(monkeypatch):
    """The threads that are at work on a pass."""
    events, work = [], scheduler._BlockScheduler._work
    monkeypatch.setattr(
        scheduler._BlockScheduler,
        "_work",
        lambda run, ended: (events.append(ended), work(run, ended)),
    )
    yield lambda: sum(not ended.is_set() for ended in events)
    assert events


def stop_if(condition):
    def listen(_):
        if condition():
            raise Stop

    return listen


def send_header(descriptor):
    with open(descriptor, "wb", closefd=False) as file:
        np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(ARRAY))


def test_a_job_that_waits_for_input_stops_and_takes_no_more(pipe, working):
    reading, writing = pipe
    send_header(writing)
    with pytest.raises(Stop):
        tpose.convert(f"/dev/fd/{reading}", "out.npy", "0,2,1", progress=stop_if(working))
    assert not working() and not os.listdir()
    os.write(writing, b"the caller's")
    assert os.read(reading, 99) == b"the caller's"


def test_a_job_whose_output_is_not_read_stops(pipe, working):
    _, writing = pipe
    np.save("in.npy", ARRAY)
    when_full = stop_if(lambda: not select.select([], [writing], [], 0)[1])
    with pytest.raises(Stop):
        tpose.convert("in.npy", f"/dev/fd/{writing}", "0,2,1", progress=when_full)
    assert not working() and os.get_blocking(writing)


def test_a_slow_write_is_awaited_without_a_limit_and_through_a_second_interrupt(
    working, tight, monkeypatch
):
    tight(6 << 20)
    np.savez_compressed("in.npz", x=np.zeros_like(ARRAY))  # read in order, as a pipe is
    stalled, disk, wait, waits = threading.Event(), threading.Event(), threading.Event.wait, []

    def watched_wait(event, timeout=None):
        if event is not disk and stalled.is_set() and timeout is None:
            waits.append(event)
            if len(waits) == 1:
                raise KeyboardInterrupt
            disk.set()
        return wait(event, timeout)

    monkeypatch.setattr(contiguous.Extent, "write", lambda *_: (stalled.set(), disk.wait(10)))
    monkeypatch.setattr(threading.Event, "wait", watched_wait)
    with pytest.raises(KeyboardInterrupt):
        tpose.convert("in.npz", "out.npy", "0,2,1", threads=1, progress=stop_if(stalled.is_set))
    assert disk.is_set() and not working()


def test_a_stream_is_read_into_an_array_with_any_strides():
    values = random_array((4, 6), "V2")
    info = ArrayInfo(values.shape, values.dtype, (None, None))
    for out in (np.zeros((6, 4), "V2").T, np.zeros((4, 9), "V2")[:, :6]):
        reader = StreamReader(io.BytesIO(values.tobytes()).readinto, info, "the stream")
        reader.read(whole(values.shape), out, Workspace(np.copyto))
        assert_same(out, values)
