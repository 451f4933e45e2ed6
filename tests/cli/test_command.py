import contextlib
import itertools
import json
import os
import pty
import re
import shlex
import subprocess
import termios
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import zarr

import tpose
from benchmarks.harness import measure
from tests.support import TPOSE, assert_same, contents, random_array, tpose_command
from tpose.cli import progress
from tpose.engine.progress import Progress


@pytest.fixture
def images():
    np.save("in.npy", array := random_array((6, 3, 8, 10), "u1"))
    return array


def test_the_main_job_is_quiet(images):
    done = tpose_command("in.npy", "out.npy", "--axes", "0,2,3,1")
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", "")
    assert_same(np.load("out.npy"), images.transpose(0, 2, 3, 1))
    assert list(contents()) == ["in.npy", "out.npy"]


@pytest.mark.parametrize("name", ["OUT.NPY", "a b:c.npy", "\u00e9\udcff.npy", "x" * 251 + ".npy"])
def test_names_as_people_give_them(command, images, name):
    command("in.npy", name, "-a", "-1,...")
    command(name + "/", "back.npy", "-a", "-1,...", "--inverse")
    assert_same(np.load("back.npy"), images)


def test_short_options_take_an_equals_sign(command, images):
    command("in.npy", "-o=out.npy", "-a=0,2,3,1", "-j=1")
    assert_same(np.load("out.npy"), images.transpose(0, 2, 3, 1))


def test_named_chunks_add_up(command, images):
    command("in.npy", "out.zarr", "-a", "NCHW:NHWC", "--chunks", "H=4", "--chunks", "W=5")
    assert zarr.open_array("out.zarr").chunks == (6, 4, 5, 3)


def test_a_folder_job_can_write_ome_zarr(command, images):
    command("-t", "out", "in.npy", "-a", "ZCYX:CZYX", "--format", "ome.zarr")
    group = zarr.open_group("out/in.ome.zarr")
    assert "multiscales" in group.attrs["ome"]
    assert_same(group["0"][:], images.transpose(1, 0, 2, 3))


def test_a_job_needs_no_listener(images):
    line = shlex.join([*TPOSE, "in.npy", "-", "--progress"])
    closed = subprocess.run(f"{line} 2>&-", shell=True, stdout=subprocess.PIPE)
    reading, writing = os.pipe()
    os.close(reading)
    gone = subprocess.run(line, shell=True, stdout=subprocess.PIPE, stderr=writing)
    os.close(writing)
    np.save("expected.npy", images.T.copy())
    for done in (closed, gone):
        assert (done.returncode, done.stdout) == (0, Path("expected.npy").read_bytes())


def test_dry_run_info_and_json(command, images):
    table = command("in.npy", "out.npy", "-a", "0,2,3,1", "-n").out
    assert all(word in table for word in ("NCHW to NHWC", "(6, 3, 80)", "narrow", "scratch"))
    plan = json.loads(command("in.npy", "out.npy", "-a", "0,2,3,1", "-n", "--json").out)
    assert plan["arrays"][0]["target"]["shape"] == [6, 8, 10, 3]
    assert "(6, 3, 8, 10) uint8" in command("--info", "in.npy").out
    assert json.loads(command("--info", "in.npy", "--json").out)["arrays"][0]["dtype"] == "uint8"
    assert list(contents()) == ["in.npy"]
    assert json.loads(command("in.npy", "out.npy", "--json", "--verify").out)["verified"]


@pytest.mark.parametrize(
    ("arguments", "status", "hint"),
    [
        ("", 2, "no source"),
        ("in.npy", 2, "no target"),
        ("in.npy out.npy --axes 0 2 3 1", 2, "without spaces"),
        ("--axes 0, 2, 3, 1 in.npy out.npy", 2, "without spaces"),
        ("-t out in.npy --axes 0 2 3 1", 2, "without spaces"),
        ("in.npy out.npy --axes lat lon", 2, "without spaces"),
        ("in.npy out.npy NCHW:NHWC", 2, "after --axes"),
        ("in.npy in.npy out.npy", 2, "-t FOLDER"),
        ("-t out", 2, "no source"),
        ("in.npy out.npy -threads 2", 2, "write --threads"),
        ("in.npy out.npy \u2014axes 0,2,3,1", 2, "write --axes"),
        ("in.npy out.npy --order 0,2,3,1", 2, "--axes"),
        ("in.npy out.zarr --format ome.zarr", 2, ".ome.zarr"),
        ("in.npy:x out.npy", 1, "has no name"),
        ("in.npy out.npy --axes 0,2,1", 2, "shape (6, 3, 8, 10)"),
        ("in.npy out.npy --axis 0", 2, "--axes"),
        ("in.npy out.npy --order F", 2, "reverse"),
        ("in.npy out.txt", 2, "--format"),
        ("in.npy out.npy:x", 2, "no name"),
        ("in.npy .", 2, "folder"),
        ("in.npy out.npy -m lots", 2, "512M"),
        ("in.npy out.npy -j 0", 2, "--threads"),
        ("in.npy out.npy --scratch nowhere", 2, "not a folder"),
        ("in.npy - --verify", 2, "pipe"),
        ("in.npy - --json", 2, "standard output"),
        ("gone.npy out.npy", 1, "no such file"),
        ("in.npy nowhere/out.npy", 1, "nowhere/out.npy"),
        ("in.npy in.npy", 1, "-f"),
    ],
)
def test_a_wrong_command_is_refused_with_a_hint(refused, images, arguments, status, hint):
    assert hint in refused(*arguments.split(), status=status)


def test_a_cap_that_is_too_small_names_one_that_works(images):
    done = tpose_command("in.npy", "out.npy", "-m", "10M")
    assert done.returncode == 1
    enough = re.search(r"--memory (\w+)", done.stderr)[1]
    assert tpose_command("in.npy", "out.npy", "-m", enough).returncode == 0


@pytest.mark.parametrize("is_first_run", [False, pytest.param(True, marks=pytest.mark.long)])
def test_peak_memory_stays_within_the_plan_and_the_cap(is_first_run):
    np.lib.format.open_memmap("in.npy", "w+", "u2", (600, 600, 500))
    arguments = ["in.npy", "out.npy", "-m", "256M"]
    cache = {"TPOSE_CACHE_DIR": os.path.abspath("cache")} if is_first_run else {}
    planned = json.loads(tpose_command(*arguments, "-n", "--json").stdout)["memory"] / 2**20
    assert measure([*TPOSE, *arguments], **cache).peak_mib <= 256
    assert measure([*TPOSE, *arguments, "-f"], **cache).peak_mib <= planned <= 256
    os.remove("out.npy")


def on_terminal(*arguments, stream="stderr", **environment):
    ours, theirs = pty.openpty()
    streams = {"stderr": theirs, stream: theirs}
    child = subprocess.Popen([*TPOSE, *arguments], env={**os.environ, **environment}, **streams)
    os.close(theirs)
    shown = b""
    try:
        while data := os.read(ours, 4096):
            shown += data
    except OSError:
        pass
    os.close(ours)
    return child.wait(), shown.decode()


def test_a_terminal_gets_a_bar_and_a_summary_but_no_data():
    np.save("in.npy", random_array((1500, 1500)))
    status, shown = on_terminal("in.npy", "out.npy", "--verify", TERM="xterm", COLUMNS="100")
    assert status == 0 and "verifying" in shown and "%" in shown and "verified" in shown
    assert not re.search(r"\x1b\[[0-9;]*3[0-8][0-9;]*m", shown)  # NO_COLOR
    assert on_terminal("in.npy", "out.npy", "-fq") == (0, "")
    for stream, paths in (("stdout", ["in.npy", "-"]), ("stdin", ["-", "new.npy"])):
        status, shown = on_terminal(*paths, stream=stream)
        assert status == 2 and "is a terminal" in shown


def test_the_bar_follows_the_terminals_width(monkeypatch):
    ours, theirs = pty.openpty()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=itertools.count().__next__))
    with open(theirs, "w") as terminal, contextlib.redirect_stderr(terminal):
        display, lines = progress.Display(), []
        for second, columns in enumerate((120, 100, 80, 40, 12)):
            termios.tcsetwinsize(theirs, (24, columns))
            display(Progress(second << 27, 1 << 30, "pass 1/2"))
            lines += re.fullmatch(r"\r(.*)\x1b\[J\r", os.read(ours, 4096).decode()).groups()
            assert len(lines[-1]) < columns
    os.close(ours)
    assert lines[2].rstrip().endswith("25%  256 MiB of 1 GiB  128 MiB/s  0:06 left")
    assert lines[3].rstrip().endswith("37%  0:05 left")


def test_progress_without_a_terminal_is_plain_lines(command, images):
    shown = command("in.npy", "out.npy", "--progress").err
    assert "100%" in shown and "\x1b" not in shown and "\r" not in shown


def test_names_cannot_steer_the_terminal(command, refused):
    np.save("\x1b[31m[red].npy", np.eye(2))
    assert "\\x1b[31m[red].npy" in command("--info", "\x1b[31m[red].npy").out
    assert "\x1b" not in refused("\x1b[2J\n.npy", "b.npy")


def test_version_help_and_completion(command):
    assert command("--version").out == f"tpose {tpose.__version__}\n"
    assert "Which order" in command("--help").out
    asked = {"_TPOSE_COMPLETE": "bash_complete", "COMP_WORDS": "tpose --ax", "COMP_CWORD": "1"}
    assert tpose_command(env={**os.environ, **asked}).stdout.split() == [b"plain,--axes"]


def test_replacing_keeps_links_and_permissions(command, images):
    os.chmod("in.npy", 0o640)
    os.symlink("in.npy", "link.npy")
    command("in.npy", "link.npy", "-f")
    assert Path("link.npy").is_symlink() and os.stat("in.npy").st_mode & 0o777 == 0o640
    assert_same(np.load("in.npy"), images.T)
