"""The benchmark runs, and refuses a wrong result. Its figures mean nothing in the simulator."""

import sys

import pytest

import tpose
from benchmarks import gpu
from benchmarks.gpu_cases import Case, own_cases
from benchmarks.harness import Bench
from tpose.core.sizes import MIB

CASES = [
    Case("small", "u1", (2, 3, 4000), (0, 2, 1)),
    Case("small", "V12", (40, 50), (1, 0)),
    Case("small", "u1", (90, 400), (1, 0), (slice(None), slice(None, None, -2))),
]


@pytest.fixture
def bench(machine, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    return Bench(tmp_path, threads=1, quick=True)


def test_each_goal_is_reported(bench):
    gpu.kernels(bench, "small", CASES)
    assert [goal["goal"] for goal in bench.results["goals"]] == [">= 0.95", ">= 0.8", ">= 1"]
    families = [row["family"] for row in bench.results["gpu kernels, small"]]
    assert families == ["narrow", "tile", "stepped"]


def test_a_wrong_result_stops_it(bench, monkeypatch):
    monkeypatch.setattr(tpose, "transpose", lambda *arguments, out: out)
    with pytest.raises(AssertionError, match="wrong result"):
        gpu.kernels(bench, "small", CASES)


@pytest.mark.parametrize("nbytes", [128 * MIB, 1024 * MIB])
def test_its_cases_have_the_wanted_size_and_cover_every_family(nbytes):
    cases = own_cases(nbytes)
    assert all(0.85 < case.nbytes / nbytes < 1.15 for case in cases)
    assert {case.family for case in cases} >= {"rows", "narrow", "tile", "general", "stepped"}
