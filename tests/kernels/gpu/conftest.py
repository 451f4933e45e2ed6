"""A test that takes `cupy` runs on the double, and under `make test-gpu` on the real one too."""

import functools
import os
import shutil
import sys

import pytest

from tests.kernels.gpu.cases import ON_HARDWARE
from tests.kernels.gpu.double import Machine, make_cupy
from tests.kernels.gpu.host import HostKernels
from tpose.kernels.gpu import device, variants

REAL = [pytest.param("real", marks=pytest.mark.gpu)] if ON_HARDWARE else []


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """Compiles `(templates, variants)` for the host."""
    compiler = shutil.which("g++") or shutil.which("clang++")
    if not compiler or sys.platform != "linux":
        pytest.skip("running CUDA source on the host needs Linux and a C++ compiler")
    folder = tmp_path_factory.getbasetemp()
    shared = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    return functools.partial(HostKernels, compiler, shared)


@pytest.fixture(scope="session")
def kernels(build):
    return build(variants.templates(), variants.VARIANTS)


@pytest.fixture
def machine(kernels, monkeypatch):
    """Puts the double in CuPy's place, and gives its state."""
    state = Machine(kernels)
    state.cupy = make_cupy(state)
    monkeypatch.setitem(sys.modules, "cupy", state.cupy)
    device.open_gpu.cache_clear()
    yield state
    device.open_gpu.cache_clear()


@pytest.fixture(params=["double", *REAL])
def cupy(request):
    if request.param == "double":
        return request.getfixturevalue("machine").cupy
    return device.open_gpu(0).cupy
