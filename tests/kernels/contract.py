"""Cases that every kernel must copy exactly, writing nothing outside its target."""

import math

import numpy as np

from tests.support import random_array

SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 5, 24, 33, 100, 129, 1500)
GUARD, MARK = 256, 0xA5  # bytes around a target that must stay untouched, and their value


def family_cases():
    """(shape, axes, item size), around the edges of vectors and tiles."""
    for size in SIZES:
        limit = 2_000_000 // size
        shapes = [
            ((), ()), ((0, 3), (1, 0)), ((5000,), (0,)), ((16, 16), (1, 0)), ((33, 17), (1, 0)),
            ((257, 1031), (1, 0)), ((1300, 300), (1, 0)), ((256, 1024), (1, 0)),
            ((7, 5, 90), (1, 0, 2)), ((3, 4, 5000), (1, 0, 2)), ((500, 3, 3), (0, 2, 1)),
            ((9, 40, 41), (0, 2, 1)), ((21, 22, 23), (2, 1, 0)),
            ((40, 4096 // size), (1, 0)), ((70, 11, 3, 5), (0, 3, 1, 2)), ((900, 11, 3), (0, 2, 1)),
            ((5, 7, 90, 9), (1, 3, 2, 0)), ((9, 7, 3, 50, 70), (4, 3, 2, 0, 1)),
            ((2,) * 13, (5, 0, 12, 3, 8, 1, 11, 6, 2, 10, 4, 9, 7)),
        ]  # fmt: skip
        yield from ((shape, axes, size) for shape, axes in shapes if math.prod(shape) <= limit)
    for size in (1, 2, 4, 8):
        for channels in range(2, 18 if size < 4 else 6):
            yield (2, channels, 4133), (0, 2, 1), size
            yield (2, 4133, channels), (0, 2, 1), size


def random_cases(count, seed, most=300_000):
    """Seeded (shape, axes, item size) of up to seven axes and about `most` bytes."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        rank, size = int(rng.integers(1, 8)), int(rng.choice(SIZES))
        items = max(2, most ** rng.uniform(0.5, 1) / size)
        shape = tuple(max(1, round(items**share)) for share in rng.dirichlet([1.0] * rank))
        yield shape, tuple(rng.permutation(rank).tolist()), size


def strided(array, rng):
    """A view with some axes stepped, reversed or cut short."""
    cuts = [slice(None), slice(None), slice(None, None, -1), slice(None, None, 2), slice(1, None)]
    return array[(*(cuts[rng.integers(len(cuts))] for _ in array.shape), ...)]


def check_copy(copy, shape, axes, size, seed=0, *, odd_source=False, odd_target=False):
    """`copy(target, source)` against NumPy, from and to addresses of any alignment."""
    rng = np.random.default_rng(seed)
    nbytes, skew = math.prod(shape) * size, int(rng.choice([0, 0, 1, 16, 37]))
    source = np.ndarray(shape, f"V{size}", random_array((nbytes + 64,), "u1", seed), skew)
    source = (strided(source, rng) if odd_source else source).transpose(axes)
    outer = [n + int(rng.integers(3)) * odd_target for n in source.shape]
    memory = np.full(math.prod(outer) * size + 2 * GUARD + 128, MARK, np.uint8)
    start = GUARD + -memory.ctypes.data % 64 + int(rng.choice([0, 0, 1, 16, 37]))
    expected = memory.copy()
    views = [
        np.ndarray(outer, source.dtype, buffer, start)[(*map(slice, source.shape), ...)]
        for buffer in (memory, expected)
    ]
    if odd_target and source.ndim and rng.random() < 0.3:
        views = [np.flip(view, seed % source.ndim) for view in views]
    views[1][...] = source
    copy(views[0], source)
    assert np.array_equal(memory, expected), (shape, axes, size, seed)
