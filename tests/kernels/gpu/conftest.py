"""Where the tests that use CuPy run.

With `TPOSE_TEST_GPU=1`, a test that takes `cupy` runs on the GPU, and has the mark `gpu`. Otherwise
it runs on the simulated CUDA API of `simulator.py`. A test that takes `machine` always needs the
simulator. Without CuPy, both kinds skip.

The modules here must be importable with only NumPy, numba, h5py, click, rich and pytest.
"""

import gc
import importlib.util
import os
import sys

import pytest

from tests.kernels.gpu import host, simulator
from tests.kernels.gpu.cases import ON_HARDWARE
from tests.kernels.gpu.tensors import make_torch
from tpose.kernels.gpu import device

# Before the test modules are collected, since zarr imports CuPy if it finds it.
if not ON_HARDWARE and "cupy" not in sys.modules and simulator.is_possible():
    simulator.install()
if os.environ.get("TPOSE_REQUIRE_SIMULATOR") and simulator.installed is None:
    raise pytest.UsageError("the simulator needs Linux, a C++ compiler and CuPy 14.3 or later")


def pytest_collection_modifyitems(items):
    """Skips by a mark, which pytest reports once for each file and not once for each test."""
    needed = {"machine"} if ON_HARDWARE else {"machine", "cupy"}
    if ON_HARDWARE or simulator.installed is None:
        reason = "needs CuPy over the simulated CUDA API: make test-gpu-simulated"
        for item in items:
            if needed.intersection(item.fixturenames):
                item.add_marker(pytest.mark.skip(reason))


@pytest.fixture(scope="session")
def build():
    """Compiles `(templates, variants)` for the host."""
    if not host.COMPILER:
        pytest.skip("running CUDA source on the host needs Linux and a C++ compiler")
    return host.HostKernels


@pytest.fixture(scope="session")
def kernels(build):
    return host.all_kernels()


@pytest.fixture
def machine():
    """The simulated machine, with nothing allocated. A misuse of CUDA fails the test."""
    cuda = simulator.installed
    import cupy

    cuda.reset()
    cuda.cupy = cupy
    gc.freeze()  # makes the collection below quick
    yield cuda
    cuda.before_wait = lambda stream: None
    cuda.failures.clear()
    cuda.drain()
    device.open_gpu.cache_clear()
    gc.collect()
    gc.unfreeze()
    for number in reversed(range(simulator.DEVICES)):
        cupy.cuda.Device(number).use()
        cupy.get_default_memory_pool().free_all_blocks()
    cupy.get_default_pinned_memory_pool().free_all_blocks()
    assert not cuda.faults


@pytest.fixture(
    params=[pytest.param("real", marks=pytest.mark.gpu) if ON_HARDWARE else "simulated"]
)
def cupy(request):
    if not ON_HARDWARE:
        return request.getfixturevalue("machine").cupy
    if not importlib.util.find_spec("cupy"):
        pytest.skip("CuPy is not installed")
    return device.open_gpu(0).cupy


@pytest.fixture
def torch(cupy, monkeypatch):
    """PyTorch on a GPU, and otherwise its stand-in."""
    if not ON_HARDWARE:
        monkeypatch.setitem(sys.modules, "torch", make_torch(cupy))
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch was built without CUDA")
    return torch
