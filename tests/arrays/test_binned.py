"""Bins against TensorStore's `downsample`, whatever the chunks, the tiles and the loop."""

import ml_dtypes
import numpy as np
import pytest
import tensorstore as ts
import zarr

import tpose
from tests.support import assert_same, tune
from tpose.arrays import binned
from tpose.arrays.contiguous import FileReader

METHODS = ["mean", "min", "max", "mode"]
TYPES = ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", "?", ">u2", ">f4"]


def downsampled(values, sizes, method="mean"):
    native = np.ascontiguousarray(values, values.dtype.newbyteorder("="))
    found = ts.downsample(ts.array(native), list(sizes), method).read().result()
    return found.astype(values.dtype)


def sample(shape, dtype, seed=0, few=False):
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind in "iu":
        ends = np.iinfo(dtype)
        values = rng.integers(ends.min, ends.max, shape, dtype.type, endpoint=True).astype(dtype)
    else:
        values = rng.normal(size=shape)
        values = (values > 0 if dtype.kind == "b" else values * 100).astype(dtype)
    return values.flat[:3][rng.integers(0, 3, shape)] if few else values


def result(values, sizes, method="mean", **options):
    np.save("in.npy", values)
    wanted = dict(enumerate(sizes))
    tpose.convert("in.npy", "out.npy", bin=wanted, reduce=method, overwrite=True, **options)
    return np.load("out.npy")


@pytest.fixture(params=["NumPy", "compiled"])
def either_road(request):
    tune(small_job=0 if request.param == "compiled" else 1 << 40)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("method", METHODS)
def test_every_type_has_the_bits_of_tensorstore(either_road, dtype, method):
    values = sample((5, 7, 75), dtype, few=method == "mode")
    assert_same(result(values, (2, 3, 2), method), downsampled(values, (2, 3, 2), method))


@pytest.mark.parametrize("sizes", [(1, 1, 3), (4, 4, 4), (2, 2, 1), (9, 5, 7), (1, 2, 80)])
@pytest.mark.parametrize("order", "CF")
def test_floats_are_added_in_one_order(either_road, sizes, order):
    values = np.asarray(sample((18, 11, 81), "f4"), order=order)
    assert_same(result(values, sizes, verify=True), downsampled(values, sizes))


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2"])
def test_every_small_integer_ties_to_even(either_road, dtype):
    every = np.arange(np.iinfo(dtype).min, np.iinfo(dtype).max + 1).astype(dtype)
    values = np.stack([every, np.roll(every, 1)])
    assert_same(result(values, (2, 1)), downsampled(values, (2, 1)))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_small_float(either_road, dtype):
    every = np.arange(1 << 16, dtype="u2").view(dtype)
    every = every[~np.isnan(every.astype("f4"))]
    values = np.stack([every, np.roll(every, 1)])
    tpose.convert(values, "out.safetensors:x", bin="0=2", verify=True)
    found = tpose.open("out.safetensors:x")[...]
    assert found.dtype == dtype
    np.testing.assert_array_equal(found.astype("f4"), downsampled(values, (2, 1)).astype("f4"))


@pytest.mark.parametrize("method", ["mean", "sum", "min", "max"])
def test_nan_takes_no_part(either_road, method):
    values = np.round(sample((4, 64), "f4"))
    values[::3, ::2], values[:2, :4], values[2:, 8] = np.nan, np.nan, [np.inf, -np.inf]
    bins = np.ma.masked_where(np.isnan(values), values).reshape(2, 2, 64)
    with np.errstate(invalid="ignore"):
        total = bins.sum(1).filled(np.nan)
        expected = total / bins.count(1) if method == "mean" else getattr(bins, method)(1)
    found = result(values, (2, 1), method, verify=True)
    np.testing.assert_array_equal(found, np.ma.filled(expected, np.nan))


@pytest.mark.parametrize(("dtype", "wide"), [("u1", "u8"), ("i4", "i8"), ("?", "i8"), ("f2", "f4")])
def test_a_sum_is_wide(either_road, dtype, wide):
    values = sample((6, 64), dtype)
    assert_same(result(values, (2, 1), "sum"), values.reshape(3, 2, 64).sum(1, dtype=wide))


def test_a_sum_that_does_not_fit_fails(refused):
    np.save("in.npy", np.full(4, 1 << 62))
    assert "does not fit int64" in refused("in.npy", "out.npy", "--bin=0=2", "--reduce=sum")


@pytest.mark.parametrize("seed", range(40))
def test_chunks_tiles_and_cuts_change_nothing(monkeypatch, seed):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(binned, "TILE_BYTES", int(rng.choice([64, 1024, 1 << 20])))
    tune(small_job=0 if seed % 2 else 1 << 40)
    method, shape = METHODS[seed % 8 // 2], tuple(rng.integers(3, [12, 20, 50]).tolist())
    values = sample(shape, rng.choice(["f4", "u2"]), seed, few=method == "mode")
    chunks = tuple(rng.integers(2, 12, 3).tolist())
    source = "in.zarr" if seed % 5 else "in.npy"
    zarr.create_array(source, data=values, chunks=chunks) if seed % 5 else np.save(source, values)
    cut = tuple(slice(int(rng.integers(0, 3)), None, int(rng.choice([1, 1, 2, -1]))) for _ in shape)
    asked = rng.choice([1, 2, 3, 5, -1], 3).tolist()
    sizes = [n if size < 0 else size for size, n in zip(asked, values[cut].shape, strict=True)]
    expected = downsampled(values[cut], sizes, method)
    expected = expected[(*(0 if size < 0 else slice(None) for size in asked), ...)].T
    options = {"slice": cut, "bin": dict(enumerate(asked)), "reduce": method, "verify": True}
    tpose.convert(source, "out.npy", "reverse", **options)
    assert_same(np.load("out.npy"), expected)


@pytest.mark.parametrize("dtype", ["f2", ">f4", "f8"])
@pytest.mark.parametrize("method", ["mean", "sum", "min", "max"])
@pytest.mark.parametrize("sizes", [(70, 1, 1), (70, 2, 3), (1, 70, 67), (70, 70, 67)])
def test_running_totals_have_numpys_bits(monkeypatch, dtype, method, sizes):
    monkeypatch.setattr(binned, "TILE_BYTES", 1 << 17)
    values = sample((70, 70, 67), dtype)
    values[3], values[:, 4], values[::2, 5], values[1::2, 5] = np.nan, np.nan, -0.0, 0.0
    tune(small_job=1 << 40)
    expected = result(values, sizes, method)
    tune(small_job=0)
    assert_same(result(values, sizes, method), expected)


@pytest.mark.parametrize("dtype", ["u1", "i1", ">u2", "i2", "u4", "i4", "f4", ">f8"])
@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("tile_bytes", [1 << 14, 1 << 21])
def test_a_projection_along_any_axis(monkeypatch, either_road, dtype, axis, tile_bytes):
    monkeypatch.setattr(binned, "TILE_BYTES", tile_bytes)
    shape = (3, 300, 130) if axis == 1 else (20, 3, 300)
    values, sizes = sample(shape, dtype), [shape[n] if n == axis else 1 for n in range(3)]
    if values.dtype.kind != "f":  # the sums that come nearest to overflowing
        ends, lines = np.iinfo(dtype), np.moveaxis(values, axis, -1)
        lines[0, 0], lines[0, 1] = ends.min, ends.max
    for method in "mean", "min", "max":
        assert_same(result(values, sizes, method), downsampled(values, sizes, method))


def test_pieces_of_a_short_result_read_each_map_once(monkeypatch):
    items, read = [], FileReader.read

    def counted(self, box, out, work):
        items.append(out.size)
        read(self, box, out, work)

    monkeypatch.setattr(FileReader, "read", counted)
    values = np.ones((8, 2048, 2048), "u1")
    assert_same(result(values, (1, -1, -1), "max", threads=2), values[:, 0, 0])
    assert sum(items) == values.size


@pytest.mark.parametrize("axis", range(2))
def test_a_projection_passes_over_nan_and_keeps_the_first_zero(either_road, axis):
    lines = np.full((200, 200), -1, "f4")
    lines[0, 5], lines[0, 100:], lines[1, 5], lines[1, 100:] = 0.0, -0.0, -0.0, 0.0
    expected, sizes = np.float32([0.0, -0.0, *[-1] * 198]), (1, 200) if axis else (200, 1)
    for last in -1, np.nan:
        lines[2, -1] = last
        values = np.ascontiguousarray(lines if axis else lines.T)
        assert_same(result(values, sizes, "max").ravel(), expected)


@pytest.mark.parametrize("dtype", ["u1", ">i2", "f2", "u8"])
@pytest.mark.parametrize("sizes", [(4, 4, 4), (5, 5, 5), (9, 9, 9), (1, 20, 83)])
def test_modes_of_large_bins(either_road, dtype, sizes):
    values = sample((11, 20, 83), dtype, few=True)
    assert_same(result(values, sizes, "mode"), downsampled(values, sizes, "mode"))


@pytest.mark.parametrize("bits", [10, 38, 39, 54])
def test_means_of_long_integers_are_exact_at_any_size(either_road, bits):
    values = sample((6, 96), "i8") >> 63 - bits
    assert_same(result(values, (2, 3)), downsampled(values, (2, 3)))
