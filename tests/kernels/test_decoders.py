"""Our own decoders, fuzzed against imagecodecs and h5py, between pages that may not be touched."""

import ctypes
import mmap

import imagecodecs
import numpy as np
import pytest

from tpose.core.access import Workspace
from tpose.core.stage import Stage
from tpose.formats.hdf5.lzf import Lzf
from tpose.kernels import batch, host_copy

ROOM = 16 * mmap.PAGESIZE


def fenced():
    """Memory after which any access is a crash."""
    memory = np.frombuffer(mmap.mmap(-1, ROOM + mmap.PAGESIZE), np.uint8)
    fence = ctypes.c_void_p(memory.ctypes.data + ROOM)
    assert not ctypes.CDLL(None).mprotect(fence, ctypes.c_size_t(mmap.PAGESIZE), 0)
    return memory[:ROOM]


def sample(rng, dtype):
    count, spread = rng.integers(1, 6000), 1 << rng.integers(0, 33)
    values = rng.integers(0, spread, count).repeat(rng.choice([1, 1, 3, 70]))[:count]
    if rng.random() < 0.3:  # repeats that overlap their own copy
        values = np.resize(values[: rng.integers(1, 40)], count)
    values[rng.integers(count)] = rng.integers(1 << 31)
    return values.astype(dtype)


def mutated(rng, data):
    data = bytearray(data)
    at = rng.integers(len(data))
    if (kind := rng.integers(3)) == 0:
        return bytes(data[: at + 1])
    data[at : at + kind**3] = rng.bytes(1) if kind == 1 else bytes(8)
    return bytes(data)


def rice(dtype):
    def decode(data, like):
        # The library reads beyond damaged data, until it finds a bit that is set.
        padded = np.frombuffer(data + b"\xff" * 4096, np.uint8)[: len(data)]
        return imagecodecs.rcomp_decode(padded, shape=like.shape, dtype=dtype, nblock=32).tobytes()

    return Stage("rice", 32, np.dtype(dtype).itemsize), dtype, imagecodecs.rcomp_encode, decode


def of_bytes(name):
    encode, decode = (getattr(imagecodecs, f"{name}_{way}") for way in ("encode", "decode"))
    return Stage(name), "u1", encode, lambda data, like: bytes(decode(data, out=like.nbytes))


def lzf_decoded(data, like):
    return bytes(Lzf().decode(data, like.nbytes, None))  # h5py's own function


CASES = {
    "lzw": of_bytes("lzw"),
    "lzf": (Stage("lzf"), "u1", lambda values: Lzf().encode(values.data, None), lzf_decoded),
    "packbits": of_bytes("packbits"),
    **{f"rice {dtype}": rice(dtype) for dtype in ("i1", "i2", "i4")},
}


@pytest.mark.parametrize(("stage", "dtype", "encode", "decode"), CASES.values(), ids=CASES)
def test_a_decoder_agrees_with_the_library_or_gives_up(stage, dtype, encode, decode, rounds=100):
    rng, work, source, target = np.random.default_rng(0), Workspace(host_copy), fenced(), fenced()
    refused = 0
    for _ in range(rounds):
        values = sample(rng, dtype)
        chunks = batch.Chunks(values.shape, values.shape, (0,), bytes(values.itemsize), [stage])
        good, out = bytes(encode(values)), target[-values.nbytes :].view(dtype)
        for data in good, *(mutated(rng, good) for _ in range(8)):
            source[-len(data) :] = np.frombuffer(data, np.uint8)
            stored = [(0, source[-len(data) :], 0)]
            if chunks.read_fetched((slice(0, len(values)),), out, work, stored, sparse=False):
                assert out.tobytes() == (values.tobytes() if data == good else decode(data, values))
            else:
                assert data != good
                refused += 1
    assert refused
