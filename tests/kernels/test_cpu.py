import ctypes
import functools
import mmap
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.kernels.contract import check_copy, family_cases, random_cases
from tests.support import ROOT, assert_same, random_array
from tpose.core.collapse import dense_strides
from tpose.kernels import cpu, reference
from tpose.kernels.cpu import fields, strips, tables, threads, tiling
from tpose.kernels.programs import DRIVER, versioned_name

KERNELS = {
    "reference": reference.copy,
    "near": cpu.copy,
    "cached": functools.partial(cpu.copy, stream=False),
    "streaming": functools.partial(cpu.copy, stream=True),
}
each_kernel = pytest.mark.parametrize("copy", KERNELS.values(), ids=KERNELS)


@each_kernel
def test_contract_on_every_family(copy):
    for seed, case in enumerate(family_cases()):
        check_copy(copy, *case, seed)


@each_kernel
def test_contract_on_random_shapes_and_strides(copy):
    for seed, case in enumerate(random_cases(900, seed=1)):
        check_copy(copy, *case, seed, odd_source=seed % 3 == 1, odd_target=seed % 4 == 1)


@pytest.mark.parametrize("stream", [False, True])
def test_the_contract_holds_on_threads(stream, monkeypatch):
    monkeypatch.setattr(cpu, "THREAD_BYTES", 1000)
    monkeypatch.setattr(cpu, "SHARE_BYTES", 1000)
    for seed, case in enumerate(random_cases(150, seed=2, most=3_000_000)):
        check_copy(functools.partial(cpu.copy, threads=3, stream=stream), *case, seed)


def test_contract_on_every_item_size_that_has_a_mover_of_its_own():
    for size in range(1, 131):
        check_copy(KERNELS["cached"], (16, 20), (1, 0), size, seed=size)


def _tiling(shape, axes, size, source_step=1, target_step=1):
    source = dense_strides(shape, range(len(shape)), size * source_step)
    result = [shape[axis] for axis in axes]
    target = dense_strides(result, range(len(shape)), size * target_step)
    strides = tuple(source[axis] for axis in axes), target
    return tiling.tile(result, *strides, size, stream=True, phase=16)


def _table(*case):
    return tables.TileTable(_tiling(*case), lambda microtile: 0)


def test_the_contract_reaches_every_kind_of_mover():
    cases = (case for case in family_cases() if 0 not in case[0])
    kinds = {microtile.kind for case in cases for microtile in _table(*case).microtiles}
    assert kinds == {"items", "square", "crowded", "interleave", "split", "pick"}


@pytest.mark.parametrize(
    ("shape", "axes", "size", "shapes", "is_run_cut"),
    [
        ((300, 256), (1, 0), 4, 1, False),
        ((300, 301), (1, 0), 4, 2, False),  # the last strip is wider
        ((200, 5, 100), (2, 1, 0), 4, 2, False),  # strips repeat along a second axis
        ((3, 49, 300), (0, 2, 1), 4, 2, True),  # the whole tile is one run of the target
    ],
)
def test_tiles_are_copied_in_strips(shape, axes, size, shapes, is_run_cut):
    tiles = _tiling(shape, axes, size)
    box = [cut.axis._replace(extent=cut.extents[0]) for cut in tiles.cuts]
    run, outer = box[: tiles.inside], box[tiles.inside :]
    parts = strips.cut(run, outer, size)
    assert parts != strips.whole(run, outer)
    assert (len(parts), parts[0].run != run) == (shapes, is_run_cut)
    for seed in range(10):
        check_copy(KERNELS["streaming"], shape, axes, size, seed, odd_source=seed % 2 == 1)


def test_the_contract_holds_where_a_far_target_is_staged_with_ordinary_stores():
    layout = (1635, 1373), (2, 3270), (2746, 2), 2
    routes = [tiling.tile(*layout, stream=False, phase=None, is_far=far).route for far in (0, 1)]
    assert routes == [fields.DIRECT, fields.STAGED]
    for seed in range(5):
        check_copy(KERNELS["cached"], (3373, 4635), (1, 0), 2, seed, odd_target=seed > 2)


def test_a_tile_has_fewer_rows_where_they_would_evict_each_other():
    rows = [_tiling((9000, width), (1, 0), 4).cuts[0].step for width in (8192, 8208)]
    assert rows == [32, 64]


@pytest.mark.parametrize("steps", [(1, 1), (-1, 1), (3, 1), (1, 2), (2, -1)])
def test_tiles_of_huge_arrays_fit_the_stage_and_their_tables_stay_small(steps):
    for case in [((1000, 750), (1, 0), 1), *random_cases(500, seed=3, most=10**12)]:
        table = _table(*case, *steps)  # which refuses a tile that is larger than the staging buffer
        assert table.nbytes < 1 << 20, case
        assert all(microtile.fetches <= fields.SPARE_LINES for microtile in table.microtiles), case


def test_callers_on_many_threads_share_the_helpers():
    def check(seed):
        source = random_array((1500 + seed, 1031), "u2", seed).T
        target = np.empty(source.shape, source.dtype)
        cpu.copy(target, source, threads=3)
        assert_same(target, source)

    with ThreadPoolExecutor(4) as callers:
        list(callers.map(check, range(40)))


def test_helpers_let_go_of_the_arrays_at_once():
    source = random_array((2000, 2000), "u1").T
    for _ in range(100):
        memory = mmap.mmap(-1, source.nbytes)
        cpu.copy(np.frombuffer(memory, "u1").reshape(source.shape), source, threads=4)
        assert memory[-1] == source[-1, -1]
        memory.close()  # raises while an array over it lives


def test_a_copy_is_whole_when_no_thread_can_start(monkeypatch):
    def refuse(self):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threads, "HELPERS", threads.Helpers())
    monkeypatch.setattr(threading.Thread, "start", refuse)
    check_copy(functools.partial(cpu.copy, threads=4), (2000, 1500), (1, 0), 2)


def test_nothing_is_written_after_an_interrupt():
    source, target = np.ones((3000, 3000), "u1").T, np.zeros((3000, 3000), "u1")

    def interrupt(*_):
        raise KeyboardInterrupt

    def copy_for_ever():
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.02)
        while True:
            cpu.copy(target, source, threads=2)

    cpu.copy(target, source, threads=2)
    before = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            copy_for_ever()
    finally:
        signal.signal(signal.SIGVTALRM, before)
    target[...] = 0
    time.sleep(0.05)
    assert not target.any()
    cpu.copy(target, source, threads=2)
    assert target.all()


def test_a_loop_of_small_copies_on_many_threads_is_right_each_time():
    source = random_array((700, 601), "u2").T
    targets = [np.zeros(source.shape, "u2") for _ in range(100)]
    copy = cpu.prepared(targets[0], source, threads=5)
    for target in targets:
        copy(target, source)
    assert all(np.array_equal(target, source) for target in targets)


def test_a_copy_of_several_turns_is_whole():
    row = random_array((17_000,), "u1")
    target = np.zeros((17_000, 17_000), "u1")
    cpu.copy(target, np.broadcast_to(row, target.shape), threads=2)
    assert np.array_equal(target.min(0), row)
    assert np.array_equal(target.max(0), row)


_LATE = """
import atexit, os, numpy as np, tpose
a = np.arange(2**21, dtype="u4").reshape(1024, 2048)
check = lambda: print((tpose.transpose(a, threads=2) == a.T).all(), flush=True)
check()
if os.fork() == 0:
    check()
    os._exit(0)
os.wait()
atexit.register(check)
"""


def test_threads_work_after_a_fork_and_at_exit():
    assert subprocess.check_output([sys.executable, "-c", _LATE], timeout=60) == b"True\n" * 3


def test_contract_reads_nothing_beyond_the_source():
    """The source ends at a page that cannot be read, so a wide load there would crash."""
    size = 1 << 21
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    fence = ctypes.c_void_p(memory.ctypes.data + size)
    assert ctypes.CDLL(None).mprotect(fence, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    memory[:size] = random_array((size,), "u1")
    for shape, axes, item in family_cases():
        nbytes = int(np.prod(shape)) * item
        source = np.ndarray(shape, f"V{item}", memory, size - nbytes).transpose(axes)
        target = np.empty(source.shape, source.dtype)
        cpu.copy(target, source, stream=True)
        assert_same(target, source)


@pytest.mark.long
def test_the_contract_holds_for_a_plain_processor():
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", __file__, "-k", "test_contract and not reference"],
        env={**os.environ, "NUMBA_CPU_NAME": "generic"},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout


def test_offsets_are_64_bits_wide():
    memory = np.frombuffer(mmap.mmap(-1, 5 << 30), np.uint8)  # only touched pages take room
    source = np.ndarray((40, 64), "u1", memory, 0, (128 << 20, 1))
    source[...] = random_array(source.shape, "u1")
    target = np.ndarray((64, 40), "u1", memory, 4096, (80 << 20, 1))
    for stream in (False, True):
        target[...] = 0
        cpu.copy(target, source.T, stream=stream)
        assert_same(target, source.T)


_USE = """
import pathlib, sys, numpy as np, tpose
sys.path.append(pathlib.Path("not a string"))
a = np.arange(10**6, dtype="u4").reshape(1000, 1000)
assert (tpose.transpose(a) == a.T).all() and "numba" not in sys.modules
"""


def _start(cache):
    return subprocess.Popen(
        [sys.executable, "-c", _USE],
        env={**os.environ, "TPOSE_CACHE_DIR": os.path.abspath(cache), "NUMBA_DUMP_ANNOTATION": "1"},
    )


@pytest.mark.long
def test_the_cache_survives_a_race_and_damage():
    assert [child.wait() for child in [_start("cache"), _start("cache")]] == [0, 0]
    files = {path.name: path for path in Path("cache").glob("*/*")}
    driver = f"{versioned_name(DRIVER)}.o"
    assert sorted(files) == [driver, "square-4-8x8.o"]
    kept, good = files[driver].stat().st_mtime_ns, files["square-4-8x8.o"].read_bytes()
    files["square-4-8x8.o"].write_bytes(good[:-100] + bytes(100))
    assert _start("cache").wait() == 0
    assert files["square-4-8x8.o"].read_bytes() == good
    assert files[driver].stat().st_mtime_ns == kept


@pytest.mark.long
def test_a_cache_that_cannot_be_written_costs_only_time():
    Path("file").touch()
    assert _start("file/cache").wait() == 0
