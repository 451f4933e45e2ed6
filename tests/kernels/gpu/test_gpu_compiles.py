"""Every kernel variant compiles with NVRTC, from the text and options that CuPy is given."""

import re

import pytest

from tests.kernels.gpu import nvrtc, simulator
from tpose.kernels.gpu.variants import OPTIONS, VARIANTS

ADDED_BY_CUPY = ("-ftz=true", "--device-as-default-execution-space")
# Each takes several seconds, so `make test` leaves two of them to `make test-gpu-simulated`.
ARCHITECTURES = ["sm_90", *(["sm_75", "sm_80"] if simulator.installed else [])]


@pytest.fixture(scope="session")
def library():
    return nvrtc.find() or pytest.skip("NVIDIA's NVRTC wheel is not installed")


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_variant_compiles_without_warnings_or_spills(library, architecture):
    options = [*OPTIONS, *ADDED_BY_CUPY, f"-arch={architecture}", "--ptxas-options=-v"]
    for variant in VARIANTS:
        cubin, log = nvrtc.compile_cubin(library, variant.source, options)
        assert variant.name.encode() + b"\0" in cubin, log
        assert "warning" not in log, log
        assert set(re.findall(r"(\d+) bytes (?:stack|spill)", log)) == {"0"}, log


def test_a_mistake_does_not_compile(library):
    source = VARIANTS[0].source.replace("__umulhi", "__no_such_intrinsic")
    cubin, log = nvrtc.compile_cubin(library, source, [*OPTIONS, "-arch=sm_80"])
    assert not cubin
    assert "__no_such_intrinsic" in log
