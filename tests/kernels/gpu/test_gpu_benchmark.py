"""The benchmark runs, and refuses a wrong result. Its figures mean nothing on the double."""

import sys

import pytest

import tpose
from benchmarks import gpu
from benchmarks.harness import Bench

CASES = [
    {"set": "small", "dtype": "u1", "shape": [2, 3, 4000], "axes": [0, 2, 1]},
    {"set": "small", "dtype": "V12", "shape": [40, 50], "axes": [1, 0]},
]


@pytest.fixture
def bench(machine, tmp_path, monkeypatch):
    for peer in ("torch", "cupyx"):
        monkeypatch.setitem(sys.modules, peer, None)
    return Bench(tmp_path, threads=1, quick=True)


def test_each_goal_is_reported_for_listed_and_scaled_cases(bench):
    gpu.kernels(bench, CASES)
    assert [goal["goal"] for goal in bench.results["goals"]] == [">= 0.9", ">= 0.7", ">= 1"] * 2
    assert len(bench.results["gpu kernels, scaled: small"]) == 2


def test_a_wrong_result_stops_it(bench, monkeypatch):
    monkeypatch.setattr(tpose, "transpose", lambda *arguments, out: out)
    with pytest.raises(AssertionError, match="wrong result"):
        gpu.kernels(bench, CASES)
