import io
import os
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest

import tpose
from tests.support import TPOSE, assert_same, contents, random_array, tpose_command


def saved(*arrays):
    buffer = io.BytesIO()
    for array in arrays:
        np.save(buffer, array)
    return buffer.getvalue()


@pytest.mark.parametrize("extra", [["-"], ["out.npy"], ["out.npy", "--verify"]])
def test_several_arrays_on_standard_input(extra):
    arrays = [random_array((3, 4, 5)), np.asfortranarray(random_array((6, 7), "i2"))]
    done = tpose_command("-", *extra, input=saved(*arrays))
    written = done.stdout if extra == ["-"] else Path("out.npy").read_bytes()
    assert done.returncode == 0 and written == saved(*(array.T.copy() for array in arrays))


@pytest.mark.parametrize(("axes", "passes"), [((0, 2, 1), 1), ((2, 0, 1), 2), ((0, 1, 2), 1)])
def test_named_pipes_stream_or_spool_within_the_cap(tight, axes, passes):
    tight(1 << 20)
    array, received = random_array((200, 70, 90)), []
    for name in ("in", "out"):
        os.mkfifo(name)
    ends = [
        threading.Thread(target=Path("in").write_bytes, args=[saved(array)], daemon=True),
        threading.Thread(target=lambda: received.append(Path("out").read_bytes()), daemon=True),
    ]
    for end in ends:
        end.start()
    assert tpose.convert("in", "out", axes, threads=3).plan.passes == passes
    for end in ends:
        end.join()
    assert_same(np.load(io.BytesIO(received[0])), array.transpose(axes))


def test_redirected_files_are_read_and_appended_to():
    np.save("in.npy", array := random_array((3, 4)))
    Path("out").write_bytes(saved(array))
    with open("in.npy", "rb") as source, open("out", "ab") as target:
        subprocess.run([*TPOSE, "-", "/dev/stdout"], stdin=source, stdout=target, check=True)
    assert Path("out").read_bytes() == saved(array, array.T.copy())


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"", "empty"), (b"hello world", "not start like"), (saved(np.eye(50))[:-9], "truncated")],
    ids=["empty", "text", "truncated"],
)
def test_bad_input_on_a_pipe(data, cause):
    done = tpose_command("-", "out.npy", input=data)
    assert done.returncode == 1 and cause in done.stderr and not contents()


def test_a_closed_pipe_ends_quietly():
    np.save("in.npy", random_array((1200, 1200)))
    child = subprocess.Popen(
        [*TPOSE, "in.npy", "-"], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )
    child.stdout.read(10)
    child.stdout.close()
    assert (child.stderr.read(), child.wait()) == (b"", 141)
