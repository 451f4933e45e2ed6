"""`mapped`, `indexed` and `concatenated`, alone and on top of each other, against NumPy."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest
import zarr

import tpose
from tpose.arrays.concatenated import concatenated
from tpose.arrays.contiguous import FileReader
from tpose.arrays.indexed import indexed
from tpose.arrays.mapped import ValueStep, mapped
from tpose.arrays.steps.layout import ByteSwap, Repack
from tpose.arrays.steps.scaling import Scaling
from tpose.arrays.steps.signs import SignFlip
from tpose.axes.axis_map import AxisMap
from tpose.axes.permutation import Permutation
from tpose.core.access import Access, LazyArray, Workspace
from tpose.core.box import cut_box, shape_of, whole
from tpose.core.errors import TposeError
from tpose.core.model import ArrayInfo, opaque
from tpose.datasets.join.axes import Join
from tpose.datasets.sources import Sources
from tpose.formats.base import Reading
from tpose.storage.files import File
from tpose.storage.locations import Location

FILL = 7


class Sparse(LazyArray):
    """Chunks of 2 along each axis, of which those that hold only the fill value are absent."""

    def __init__(self, values, fill=FILL):
        self.values, self.prefetched, chunks = values, [], (2,) * values.ndim
        item = np.array(fill, values.dtype).tobytes()
        self.info = ArrayInfo(
            values.shape, values.dtype, (None,) * values.ndim, chunks=chunks, fill=item
        )
        every = cut_box(whole(values.shape), chunks)
        self.boxes = [box for box in every if (values[box] != fill).any()]

    @property
    def access(self):
        return Access(self.info.order, 1e-9, 1e-6, self.info.chunks)

    def read(self, box, out, work):
        out[...] = self.values[box].view(out.dtype)

    def prefetch(self, box):
        self.prefetched.append(box)

    def holds(self, box):
        return bool(covered(self.info.shape, self.boxes)[box].any())

    def stored_boxes(self):
        return self.boxes


class AddPosition(ValueStep):
    """A step with a parameter along an axis, which changes the item size, and which can fail."""

    most_items = 5

    def __init__(self, axis, refused=None):
        self.axis, self.refused = axis, refused

    def describe(self, info):
        return replace(info, dtype=np.dtype("f8"), fill=None)

    def apply(self, items, out, at, work):
        for index in np.argwhere(items == self.refused):
            raise TposeError(f"{self.refused} is at {at.of(index)}.", "Change it.")
        out[...] = items.astype("f8") + 1000 * at.along(self.axis)


def add_position(values, rng):
    axis = int(rng.integers(values.ndim))
    return AddPosition(axis), values.astype("f8") + 1000 * np.indices(values.shape)[axis]


def swap(values, rng):
    dtype = values.dtype.newbyteorder()
    return (ByteSwap, Repack)[rng.integers(2)](dtype), values.astype(dtype)


def flip_sign(values, rng):
    if values.dtype.kind != "i":
        return swap(values, rng)
    dtype = np.dtype(values.dtype.str.replace("i", "u"))
    return SignFlip(dtype), (values.astype("i8") + 32768).astype(dtype)


def scale(values, rng):
    f8 = np.dtype("f8")
    expected = np.where(values == FILL, np.nan, values.astype(f8) * 0.5 + 3)
    return Scaling(values.dtype, f8, f8, 0.5, 3.0, (FILL,)), expected


STEPS = [add_position, swap, flip_sign, scale]


def in_file(values, files):
    """A contiguous array in a file, in C or in Fortran order as `values` is."""
    file = files.enter_context(contextlib.closing(File.temporary(".")))
    file.write_at(0, values.tobytes("A"))
    names = (None,) * values.ndim
    return FileReader(
        file, 0, ArrayInfo(values.shape, values.dtype, names, fortran=np.isfortran(values))
    )


@pytest.fixture
def files():
    with contextlib.ExitStack() as stack:
        yield stack


def stored(values, rng, files):
    if rng.random() < 0.5:
        return Sparse(values, FILL if rng.random() < 0.8 else 0)
    return in_file(values.copy("CF"[rng.integers(2)]), files)


def random_index(values, rng):
    """An `AxisMap` with every kind of step, and what NumPy makes of it."""
    slices = [slice(None, None, int(rng.choice([1, 1, -1, 2, -3]))) for _ in values.shape]
    ranges = tuple(range(n)[side] for n, side in zip(values.shape, slices, strict=True))
    factors = tuple(
        (2, len(r) // 2) if len(r) % 2 == 0 and rng.random() < 0.4 else None for r in ranges
    )
    added = int(rng.random() < 0.3)
    shape = [n for r, own in zip(ranges, factors, strict=True) for n in own or [len(r)]]
    order = rng.permutation(len(shape) + added).tolist()
    result = values[tuple(slices)].reshape(shape + [1] * added).transpose(order)
    groups = (1,) * result.ndim
    if result.ndim > 2 and rng.random() < 0.5:
        groups, result = (2, *groups[2:]), result.reshape(-1, *result.shape[2:])
    return AxisMap(
        Permutation(order), (None,) * result.ndim, added, ranges, factors, groups
    ), result


def read(array, box=None):
    box = whole(array.info.shape) if box is None else box
    out = np.empty(shape_of(box)[::-1], opaque(array.info.dtype)).T
    array.read(box, out, Workspace(np.copyto))
    return out.view(array.info.dtype)


def covered(shape, boxes):
    mask = np.zeros(shape, bool)
    for box in boxes:
        mask[box] = True
    return mask


def assert_gives(array, expected, rng):
    assert (array.info.shape, array.info.dtype) == (expected.shape, expected.dtype)
    assert sorted(array.access.order) == list(range(expected.ndim))
    fill = np.frombuffer(array.info.fill or bytes(expected.itemsize), expected.dtype)[0]
    is_fill = (expected == fill) | ((expected != expected) & (fill != fill))
    for each in (array, array.second_opinion()):
        np.testing.assert_array_equal(read(each), expected)
        box = tuple(
            slice(*sorted(rng.choice(n + 1, 2, replace=False).tolist())) for n in expected.shape
        )
        each.prefetch(box)
        np.testing.assert_array_equal(read(each, box), expected[box])
        assert each.holds(box) or is_fill[box].all()
        if (boxes := each.stored_boxes()) is not None:
            assert is_fill[~covered(expected.shape, boxes)].all()


@pytest.mark.parametrize("seed", range(100))
def test_compositions_give_what_numpy_gives(seed, files):
    rng = np.random.default_rng(seed)
    expected = rng.integers(-99, 99, rng.integers(2, 7, 3)).astype("<i2")
    expected[: rng.integers(5)] = FILL
    array = stored(expected, rng, files)
    for kind in rng.choice(["map", "index", "join"], 4):
        if kind == "map":
            step, expected = STEPS[rng.integers(len(STEPS))](expected, rng)
            array = mapped(array, step)
        elif kind == "index":
            axes, expected = random_index(expected, rng)
            array = indexed(array, axes)
        else:
            axis, other = int(rng.integers(expected.ndim)), np.flip(expected).copy()
            array = concatenated([array, stored(other, rng, files)], axis)
            expected = np.concatenate([expected, other], axis, dtype=expected.dtype)
        assert_gives(array, expected, rng)


def test_sparsity_and_prefetching_pass_through_all_three():
    values = np.full((4, 6), FILL, "<i2")
    values[3, 0] = 1
    parts = [Sparse(values), Sparse(values)]
    step, _ = scale(values, None)
    turned = AxisMap(Permutation([1, 0]), (None, None))
    array = indexed(concatenated([mapped(part, step) for part in parts], 0), turned)
    assert list(array.stored_boxes()) == [np.s_[0:2, 2:4], np.s_[0:2, 6:8]]
    assert array.holds(np.s_[0:6, 3:5]) and not array.holds(np.s_[2:6, 0:8])
    array.prefetch(np.s_[0:6, 3:5])
    assert [part.prefetched for part in parts] == [[np.s_[3:4, 0:6]], [np.s_[0:1, 0:6]]]


def test_a_sign_flip_keeps_the_compiled_road_through_a_cut(files):
    stored = in_file(np.zeros((4, 6), ">i2"), files)
    axes = AxisMap(Permutation([1, 0]), (None, None), ranges=(range(3, -1, -1), range(0, 6, 2)))
    found = indexed(mapped(stored, SignFlip(np.dtype(">u2"))), axes).in_file()
    assert (found.offset, found.shape, found.strides) == (36, (3, 4), (4, -12))
    assert np.array(found.inverted, "u2").tobytes() == b"\x80\0"
    assert mapped(stored, ByteSwap(np.dtype("<i2"))).in_file() is None


@pytest.mark.parametrize("seed", range(6))
def test_a_step_that_fails_names_the_position_in_its_own_array(seed, files):
    rng, values = np.random.default_rng(seed), np.zeros((4, 6, 4), "i2")
    values[1, 4, 2] = 500
    ranges, factors = (range(3, -1, -1), range(0, 6, 2), None), (None, None, (2, 2))
    axes = AxisMap(Permutation([3, 1, 0, 2]), (None,) * 4, 0, ranges, factors)
    with pytest.raises(TposeError, match=r"500 is at \(1, 4, 2\)"):
        read(indexed(mapped(stored(values, rng, files), AddPosition(0, 500)), axes))


def test_the_second_opinion_takes_the_plain_step(files):
    class Faulty(AddPosition):
        def apply(self, items, out, at, work):
            out[...] = -1

        def plain(self):
            return AddPosition(self.axis)

    backward = AxisMap(Permutation([0]), (None,), ranges=(range(2, -1, -1),))
    array = indexed(mapped(in_file(np.zeros(3, "i2"), files), Faulty(0)), backward)
    array = concatenated([array], 0)
    assert read(array).tolist() == [-1] * 3
    assert read(array.second_opinion()).tolist() == [2000, 1000, 0]


def test_a_join_of_sparse_stores_costs_what_they_store():
    arrays = [
        zarr.create_array(path, shape=(400, 200), chunks=(100, 200), dtype="i2", fill_value=FILL)
        for path in ("a.zarr", "b.zarr")
    ]
    for array in arrays:
        array[100:200] = 1
    sources = Sources((Location("a.zarr"), Location("b.zarr")), Reading(for_job=True), Join(0))
    with contextlib.closing(sources.open()) as source:
        rows = covered((800, 200), source.array("").stored_boxes()).sum() // 200
    assert rows == 200
    tpose.convert(["a.zarr", "b.zarr"], "o.zarr", (1, 0), concat=0, verify=True)
    expected = np.concatenate([array[...] for array in arrays]).T
    np.testing.assert_array_equal(zarr.open_array("o.zarr")[...], expected)
