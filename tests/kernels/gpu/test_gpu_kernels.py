"""The CUDA source on the host: its addresses are exact, coalesced and free of bank conflicts."""

import math

import numpy as np
import pytest

from tests.kernels.contract import check_copy, random_cases
from tests.kernels.gpu.cases import aligned_pair, cut_cases, tile_cases, variant_cases
from tests.kernels.gpu.host import RUN, launches_for, sparse_memory
from tests.support import assert_same, random_array, raw
from tpose.kernels.gpu import geometry, table
from tpose.kernels.gpu.variants import VARIANTS, Variant, templates

RANK_6 = (5, 7, 6, 5, 7, 9), (4, 2, 5, 0, 3, 1), 4
RANK_13 = (2,) * 13, (5, 0, 12, 3, 8, 1, 11, 6, 2, 10, 4, 9, 7), 8
MIRROR, HALVE = np.s_[..., ::-1], np.s_[..., ::2, ::2]

# Name, copy, kernel, and the most sectors touched for each 32 bytes, in loads and in stores.
# A warp's 128 bytes span 5 sectors for 4 where runs are odd, and shifted words are loaded twice.
MEASURED = [
    ("rows, 16-byte words", ((9, 20, 128), (1, 0, 2), 4), "rows_16", 1, 1),
    ("rows, odd u1", ((9, 20, 1001), (1, 0, 2), 1), "rows_4_shifted", 2.3, 1.4),
    ("tile, u1", ((256, 384), (1, 0), 1), "tile_1", 1, 1),
    ("tile, u2", ((256, 192), (1, 0), 2), "tile_2", 1, 1),
    ("tile, f4", ((3, 128, 192), (0, 2, 1), 4), "tile_4", 1, 1),
    ("tile, f8", ((128, 96), (1, 0), 8), "tile_8", 1, 1),
    ("tile, c16", ((64, 96), (1, 0), 16), "tile_16", 1, 1),
    ("tile, odd f4", ((255, 317), (1, 0), 4), "tile_4", 1.3, 1.3),
    ("tile, odd u2", ((255, 317), (1, 0), 2), "tile_2_shifted", 2, 1.9),
    ("tile, odd u1", ((383, 509), (1, 0), 1), "tile_1_shifted", 2.3, 2.1),
    ("narrow, u1 to 3 interleaved", ((2, 3, 16384), (0, 2, 1), 1), "packed_1", 1.1, 1.1),
    ("narrow, u1 from 3 interleaved", ((2, 16384, 3), (0, 2, 1), 1), "packed_1", 1.1, 1.1),
    ("narrow, u2 to 2 interleaved", ((2, 16384), (1, 0), 2), "packed_2", 1, 1),
    ("narrow, f4 from 6 interleaved", ((8192, 6), (1, 0), 4), "packed_4", 1.1, 1.1),
    ("narrow, odd u1", ((2, 3, 16411), (0, 2, 1), 1), "packed_1_shifted", 2.3, 2.2),
    ("general, f4 of rank 4", ((24, 7, 9, 40), (3, 1, 2, 0), 4), "packed_4", 1.1, 1.1),
    ("general, odd f4 of rank 6", RANK_6, "packed_4", 1.5, 1.5),
    ("general, f8 of rank 13", RANK_13, "packed_8", 1, 1),
    ("general, 3-byte items", ((192, 256), (1, 0), 3), "packed_1", 1.1, 1.1),
    ("general, 48-byte items", ((64, 96), (1, 0), 48), "packed_16", 1.1, 1.1),
    # A flip costs nothing. With a step of 2, half of each sector that is loaded is of no use.
    ("f4 matrix, rotated", ((128, 192), (1, 0), 4, MIRROR), "tile_4", 1, 1),
    ("u1 matrix, flipped on both axes", ((256, 384), (1, 0), 1, np.s_[::-1, ::-1]), "tile_1", 1, 1),
    ("u1 rows, mirrored", ((128, 512), (0, 1), 1, MIRROR), "packed_1", 1.1, 1.1),
    ("u1 RGB to BGR", ((32768, 3), (0, 1), 1, MIRROR), "packed_1", 1.1, 1.1),
    ("u1 CHW to HWC, mirrored", ((3, 64, 512), (1, 2, 0), 1, MIRROR), "packed_1", 1.1, 1.1),
    ("f4 matrix, step 2", ((256, 512), (1, 0), 4, HALVE), "packed_4", 2.1, 1.1),
    ("u2 matrix, step 2", ((256, 512), (1, 0), 2, HALVE), "packed_2", 2.1, 1.1),
    ("u1 CHW to HWC, step 2", ((3, 128, 512), (1, 2, 0), 1, HALVE), "packed_1", 2.1, 1.1),
]  # fmt: skip


def measure(kernels, case):
    """Copies, compares with NumPy, and gives the variant and the counts."""
    target, source = aligned_pair(*case)
    run = np.zeros((), RUN)
    run["counting"] = 1
    kernels.copy(target, source, run)
    same = raw(target) == raw(source)
    assert same, "wrong bytes"
    return launches_for(target, source)[0].variant, run


def assert_no_bank_conflict(run):
    assert run["shared_passes"] == run["shared_accesses"], "bank conflict"


@pytest.mark.parametrize(
    ("name", "case", "kernel", "most_loads", "most_stores"), MEASURED, ids=[m[0] for m in MEASURED]
)
def test_traffic_is_coalesced_words_without_bank_conflicts(
    kernels, name, case, kernel, most_loads, most_stores
):
    variant, run = measure(kernels, case)
    least = aligned_pair(*case)[0].nbytes / 32
    loads, stores = run["loads"], run["stores"]
    excess = " | ".join(f"{side['sectors'] / least:.2f}" for side in (loads, stores))
    print(f"\n| {name} | `{kernel}` | {excess} |")  # a row of the table in docs/gpu.md
    assert variant.name == f"tpose_{kernel}"
    assert 1 <= loads["sectors"] / least <= most_loads
    assert 1 <= stores["sectors"] / least <= most_stores
    assert loads["bytes"] / loads["requests"] > 100  # a warp that moved bytes would have 32
    assert stores["bytes"] / stores["requests"] > (25 if variant.shifted else 100)
    assert (run["shared_accesses"] > 0) == (variant.kernel != "rows")
    assert_no_bank_conflict(run)


def test_a_tile_has_no_run_far_shorter_than_a_sector(kernels):
    """A tile of 1023 by 8 fits this matrix best, but its stores would touch 16 times too much."""
    variant, run = measure(kernels, ((1025, 1023), (1, 0), 1))
    assert variant.kernel == "packed"
    assert run["stores"]["sectors"] < 4 * 1025 * 1023 / 32


def test_no_shape_has_a_bank_conflict(kernels):
    for case in random_cases(40, seed=1, most=150_000):
        assert_no_bank_conflict(measure(kernels, case)[1])


def test_no_access_leaves_the_arrays_and_every_near_variant_runs(kernels):
    """The bounds here are the arrays' own, where in the simulator they are the allocations'."""
    seen = set()

    def copy(target, source):
        seen.update(launch.variant for launch in launches_for(target, source))
        kernels.copy(target, source)

    for seed, case in enumerate([*random_cases(150, seed=2), *tile_cases(), *tile_cases()]):
        odd = seed < 150
        check_copy(copy, *case, seed, odd_source=odd and seed % 2, odd_target=odd and seed % 3 == 0)
    cuts = [(shape, axes, size, index) for shape, index, axes in cut_cases() for size in (1, 2)]
    for case in [*variant_cases(), *cuts]:
        target, source = aligned_pair(*case)
        copy(target, source)
        assert_same(target, source)
    assert seen == {variant for variant in VARIANTS if not variant.far}


def sparse(shape, dtype, strides=None):
    """A vast array, of which only the pages that are touched take memory."""
    size = np.dtype(dtype).itemsize
    span = math.prod(shape) * size if strides is None else shape[0] * strides[0]
    try:
        memory = sparse_memory(span)
    except OSError:
        pytest.skip("this system does not overcommit memory")
    return np.ndarray(shape, dtype, memory, strides=strides)


@pytest.mark.parametrize("variant", [v for v in VARIANTS if v.far], ids=lambda v: v.name)
def test_a_tile_may_span_more_than_4_gib(kernels, variant):
    size, length = variant.unit, 12288 + variant.shifted
    values = random_array((3, length), f"V{size}")
    planes = sparse(values.shape, values.dtype, (5 << 29, size))
    pixels = aligned_pair(values.shape, (1, 0), size)[0]
    assert [launch.variant for launch in launches_for(pixels, planes.T)] == [variant]
    planes[...] = values
    kernels.copy(pixels, planes.T)
    assert_same(pixels, values.T)
    planes[...] = np.zeros_like(values)
    kernels.copy(planes, pixels.T)
    assert_same(planes, values)


@pytest.mark.parametrize(
    ("shape", "axes", "kernel"),
    [
        ((70_000, 70_001), (1, 0), "tile"),
        ((3, 1_500_000_001), (1, 0), "packed"),
        ((2_100, 2_100, 1_001), (1, 0, 2), "rows"),
        ((2**32 + 5_000,), (0,), "rows"),
    ],
)
def test_the_last_block_of_more_than_2_to_the_32_items(kernels, shape, axes, kernel):
    source = sparse(shape, "u1").transpose(axes)
    target = sparse(source.shape, "u1")
    corner = tuple(slice(-min(n, 3 if len(shape) < 3 else 1), None) for n in target.shape)
    source[corner] = random_array(source[corner].shape, "u1") | 1
    launch = launches_for(target, source)[-1]
    run = np.zeros((), RUN)
    run["first_block"] = launch.blocks - 1
    kernels.run(launch, target, source, run, processors=launch.blocks)
    assert launch.variant.kernel == kernel
    assert_same(target[corner], source[corner])


TILE, PACKED = ((128, 192), (1, 0), 4), ((3, 16384), (1, 0), 4)
WRONG = "wrong bytes"


@pytest.mark.parametrize(
    ("old", "new", "variant", "case", "message"),
    [
        ("__syncthreads();  // the tile is", "//", Variant("tile", 4), TILE, WRONG),
        ("__syncthreads();  // the tile before", "//", Variant("packed", 4), PACKED, WRONG),
        ("__syncthreads();  // this tile", "//", Variant("packed", 4), PACKED, WRONG),
        ("(at, word, true)", "(at + 4, word, true)", Variant("tile", 4), TILE, "outside"),
        ("PITCH = SIDE + 1", "PITCH = SIDE", Variant("tile", 4), TILE, "bank conflict"),
    ],
    ids=["tile's barrier", "first barrier", "second barrier", "stray write", "no padding"],
)  # fmt: skip
def test_these_checks_catch_a_broken_kernel(build, old, new, variant, case, message):
    assert templates().count(old) == 1
    broken = build(templates().replace(old, new), [variant])
    with pytest.raises(AssertionError, match=message):
        assert_no_bank_conflict(measure(broken, case)[1])


def test_these_checks_catch_a_table_with_bank_conflicts(kernels, monkeypatch):
    monkeypatch.setattr(table, "assign_banks", lambda cells, width: np.arange(cells.size) % width)
    monkeypatch.setattr(geometry, "launches", geometry.launches.__wrapped__)
    _, run = measure(kernels, ((8192, 6), (1, 0), 4))
    with pytest.raises(AssertionError, match="bank conflict"):
        assert_no_bank_conflict(run)
