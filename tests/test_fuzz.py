"""Every input to a parser of ours gives a result or a TposeError. TPOSE_FUZZ scales the runs."""

import contextlib
import os
import random
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import scipy.io

import tpose
from tpose.engine.journal import parse

RUNS = 400 * int(os.environ.get("TPOSE_FUZZ", 1))
PIECES = [
    *"0123,,, :=-.()[]{}'\"/*\\xKMGiB<>?\0\n", "...", "->", "new", "reverse", "keep", "lat", "NCHW",
    "-1", "9" * 30, "1e9", "\u0663", "\u00b2", "\udcff", ".h5", ".zarr", "zstd", "i2", "None",
    "True", "null", "..", "2020", "T12",
]  # fmt: skip
TEXTS = {
    "axes": ["0,2,1", "CHW:HWC", "a ... -> ... a", "...,new,0", "a b (c p=2) -> (p a) 1 b c"],
    "slice": ["::-1, ..., 1:3", "0=1,-1=:2", "None, 0"],
    "flip": ["0,2"],
    "swap": ["0,1"],
    "rule": ["*=1,0,2", "*=a b (c p=2) -> a b (p c)"],
    "extract": ["*"],
    "chunks": ["2,2,-1", "a=2", "4M"],
    "shards": ["2,2,-1", "4M"],
    "compress": ["zstd:3"],
    "memory": ["1.5GiB"],
    "concat": ["0"],
    "raw": ["u1:-1,2,2"],
    "source": ["a.npy", "a.npz:x"],
    "target": ["b.zarr", "b.h5:/g/x"],
}


def mutated(rng, seed):
    pieces = PIECES if isinstance(seed, str) else [p.encode(errors="replace") for p in PIECES]
    for _ in range(rng.randint(1, 3)):
        at, piece = rng.randint(0, len(seed)), rng.choice(pieces)
        if isinstance(seed, bytes) and rng.random() < 0.7:  # keep the length, so that it parses on
            piece = rng.choice([piece, rng.randbytes(1)])
            seed = seed[:at] + piece + seed[at + len(piece) :]
        else:
            seed = seed[:at] + piece * rng.randint(0, 1) + seed[at + rng.randint(0, 2) :]
    return seed


@pytest.mark.parametrize("option", TEXTS)
def test_mutated_options_are_planned_or_refused(option):
    rng, accepted = random.Random(option), 0
    np.save("a.npy", np.zeros((2, 3, 4)))
    np.savez("a.npz", x=np.zeros((2, 3, 4)))
    for _ in range(RUNS // 2):
        given = {"source": "a.npy", "target": "b.zarr", "axes": None if option == "swap" else "..."}
        given[option] = mutated(rng, rng.choice(TEXTS[option]))
        with contextlib.suppress(tpose.TposeError):
            accepted += bool(str(tpose.plan(**given)))
    assert 0 < accepted < RUNS // 2


def test_mutated_ranges_are_planned_or_refused():
    rng, accepted = random.Random(0), 0
    with scipy.io.netcdf_file("a.nc", "w") as file:
        for name, kind in {"time": "i4", "lat": "f4"}.items():
            file.createDimension(name, 5)
            file.createVariable(name, kind, (name,))[:] = np.arange(5) * 20
        file.variables["time"].units = "days since 2020-01-01"
    for _ in range(RUNS):
        seed = rng.choice(
            ["lat=1e1..60.5", "time=2020-01..2020-03-01T12:00:00.5+01:00", "time=9.."]
        )
        with contextlib.suppress(tpose.TposeError):
            accepted += bool(str(tpose.plan("a.nc", "b.npz", range=mutated(rng, seed))))
    assert 0 < accepted < RUNS


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".safetensors", ".nc"])
def test_mutated_headers_convert_or_are_refused(suffix):
    rng, array, accepted = random.Random(suffix), np.zeros((2, 2), "u1"), 0
    np.save("a.npy", np.zeros((2, 1), "u1,>i2"))
    np.savez_compressed("a.npz", x=array)
    safetensors.numpy.save_file({"x": array}, "a.safetensors", {"k": "v"})
    with scipy.io.netcdf_file("a.nc", "w") as file:
        file.createDimension("t", None)
        file.createDimension("x", 2)
        file.createVariable("v", "i2", ("t", "x"))[:] = array
    for _ in range(RUNS):
        Path(f"b{suffix}").write_bytes(mutated(rng, Path(f"a{suffix}").read_bytes()))
        with contextlib.suppress(tpose.TposeError):
            accepted += bool(tpose.convert(f"b{suffix}", os.devnull))
    assert 0 < accepted < RUNS


def test_a_mutated_journal_is_never_misread():
    rng = random.Random(0)
    good = (Path(__file__).parent / "faults" / "journal-1.json").read_bytes()
    for _ in range(RUNS):
        with contextlib.suppress(tpose.TposeError):
            assert parse(mutated(rng, good), "x")["arrays"] == parse(good, "x")["arrays"]
