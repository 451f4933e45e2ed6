"""Launch geometry, as plain arithmetic."""

import itertools
import math

import numpy as np
import pytest

from tests.kernels.contract import SIZES
from tpose.core.collapse import collapse, dense_strides
from tpose.kernels.gpu import geometry
from tpose.kernels.gpu.banks import assign_banks
from tpose.kernels.gpu.nest import NEST, reciprocal
from tpose.kernels.gpu.variants import VARIANTS


def strides_of(shape, axes, size):
    """The result's shape, and the source's and the target's strides along it."""
    source = dense_strides(shape, range(len(shape)), size)
    result = tuple(shape[axis] for axis in axes)
    return result, tuple(source[a] for a in axes), dense_strides(result, range(len(shape)), size)


def test_division_by_multiplication_is_exact():
    rng = np.random.default_rng(0)
    for divisor in [*range(1, 300), 2**30, 2**30 - 1, *rng.integers(1, 2**30, 300).tolist()]:
        magic, shift = reciprocal(divisor)
        top = (2**31 - 1) // divisor * divisor
        assert magic < 2**32
        for n in (0, divisor - 1, divisor, top - 1, top, 2**31 - 1):
            assert ((n * magic >> 32) + n) % 2**32 >> shift == n // divisor


@pytest.mark.parametrize("width", [8, 16, 32])
def test_banks_differ_within_each_access_for_any_permutation(width):
    for taken_by in (np.arange(2048), np.random.default_rng(width).permutation(2048)):
        banks = assign_banks(taken_by, width)
        for by_lane in (banks, banks[np.argsort(taken_by)]):
            assert (np.sort(by_lane.reshape(-1, width)) == np.arange(width)).all()


def test_the_parts_of_a_large_copy_move_each_byte_once(monkeypatch):
    monkeypatch.setattr(geometry, "LAUNCH_BYTES", 50)
    for shape, axes, size in [((7, 5, 9), (2, 0, 1), 2), ((3, 2), (1, 0), 130), ((333,), (0,), 1)]:
        found = []
        for part, *starts in geometry.split(collapse(*strides_of(shape, axes, size), size)):
            loops = [*part.axes, (part.itemsize, 1, 1)]
            assert math.prod(loop[0] for loop in loops) <= 50
            for index in itertools.product(*(range(loop[0]) for loop in loops)):
                found.append((starts + np.dot(index, [loop[1:] for loop in loops]))[::-1].tolist())
        expected = np.arange(math.prod(shape) * size).reshape(*shape, size).transpose(*axes, -1)
        assert sorted(found) == [list(pair) for pair in enumerate(expected.ravel().tolist())]


def test_any_launch_is_within_the_limits_of_cuda():
    rng = np.random.default_rng(3)
    shapes = [(2,) * 33, (2**33, 2), (1,) * 60 + (9, 9)]
    for rank in rng.integers(1, 12, 40):
        items = 2 ** rng.uniform(10, 30)
        shapes.append(tuple(round(items**share) for share in rng.dirichlet([1.0] * rank)))
    assert NEST.itemsize + 24 <= 4096  # a kernel's arguments
    for shape in shapes:
        size = int(rng.choice(SIZES[:8])) if math.prod(shape) < 2**32 else 1
        case = strides_of(shape, rng.permutation(len(shape)).tolist(), size)
        for launch in geometry.launches(*case, size, int(rng.choice([1, 4, 0, 0])), 0):
            (nest,) = launch.nest
            assert launch.variant in VARIANTS
            assert 0 < launch.grid(132) <= launch.blocks < 2**31
            assert nest["count"] == math.prod(nest["loops"]["count"][: nest["depth"]].tolist())
            assert int(nest["count"]) + launch.variant.slots < 2**31
