import random
from dataclasses import replace

import nibabel
import numpy as np
import pytest

from tpose.axes.axis_map import AxisMap
from tpose.axes.permutation import Permutation
from tpose.core.model import ArrayInfo
from tpose.core.placement import (
    EXACT,
    TOLERANCE,
    Frame,
    Linear,
    Listed,
    Placement,
    Sampling,
    sampling_of,
)
from tpose.core.quantity import PerPosition, Quantity

HEAD = Frame("anatomy")
SHAPE = (5, 6, 7)
AFFINE = np.array([[0, -2, 0.5, 30], [1.5, 0, 0, -40], [0, 0.25, 3, 16], [0, 0, 0, 1]])
ROWS = tuple(
    Linear(name, "millimeter", row[3], tuple(row[:3]), HEAD)
    for name, row in zip("xyz", AFFINE, strict=False)
)
SCAN = ArrayInfo(
    SHAPE,
    np.dtype("i2"),
    (None,) * 3,
    placement=Placement(3, ROWS, (Listed("echo", "second", 1, (1.0, 2, 4, 8, 16, 32)),)),
    quantity=Quantity("K", PerPosition(0, (1, 2, 3, 4, 5)), 270, (-1,)),
)


def world(info):
    """Each item's coordinates and its scale, as arrays of the array's shape."""
    at = np.indices(info.shape)

    def along(axis, values):
        return np.broadcast_to(np.array(values)[0 if axis is None else at[axis]], info.shape)

    placement, scale = info.placement, info.quantity.scale
    found = [row.origin + np.tensordot(row.steps[: info.ndim], at, 1) for row in placement.rows]
    found += [along(each.axis, each.values) for each in placement.lists]
    is_listed = isinstance(scale, PerPosition)
    return [*found, along(scale.axis, scale.values) if is_listed else along(None, [scale])]


@pytest.mark.parametrize("seed", range(30))
def test_each_item_keeps_its_coordinates_and_its_scale(seed):
    rng = random.Random(seed)
    cuts = [slice(None), slice(None, None, -1), slice(1, None, 2), slice(4, 0, -3), 2]
    key = [*rng.choices(cuts, k=2), rng.choice(cuts[:-1])]
    rng.shuffle(key)
    index = [range(n)[each] for n, each in zip(SHAPE, key, strict=True)]
    selection = AxisMap.selecting(SHAPE, SCAN.names, index)
    order = rng.sample(range(len(selection.names)), len(selection.names))
    result = AxisMap(Permutation(order), selection.names).after(selection).apply(SCAN)
    for before, after in zip(world(SCAN), world(result), strict=True):
        np.testing.assert_allclose(after, before[tuple(key)].transpose(order))


def test_a_single_slice_keeps_its_thickness_and_its_direction():
    result = AxisMap.selecting(SHAPE, SCAN.names, [range(5), range(6), 3]).apply(SCAN)
    expected = nibabel.Nifti1Image(np.zeros(SHAPE), AFFINE).slicer[:, :, 3:4].affine
    assert [[*row.steps, row.origin] for row in result.placement.rows] == expected[:3].tolist()


def test_oblique_axes_have_the_voxel_sizes_that_nibabel_gives():
    sizes = [abs(each.step) for each in SCAN.geometry]
    np.testing.assert_allclose(sizes, nibabel.affines.voxel_sizes(AFFINE))


def test_a_split_ends_the_frame_and_all_that_varies_along_the_axis():
    split = AxisMap(Permutation(range(4)), (None,) * 4, factors=(None, (2, 3), None))
    result = split.apply(replace(SCAN, quantity=Quantity("K", PerPosition(1, (1,) * 6), 5, (-1,))))
    assert (result.placement.frames, result.placement.lists) == ((), ())
    assert result.geometry == (SCAN.geometry[0], None, None, SCAN.geometry[2])
    assert result.quantity == Quantity(missing=(-1,))


def test_a_new_voxel_size_keeps_the_direction_and_the_first_voxel():
    resized = SCAN.placement.resized(1, Sampling(500, "micrometer"))
    column = np.array([row.steps[1] for row in resized.rows])
    np.testing.assert_allclose(column, 0.5 * AFFINE[:3, 1] / np.linalg.norm(AFFINE[:3, 1]))
    assert [row.origin for row in resized.rows] == AFFINE[:3, 3].tolist()


def test_even_steps_are_found_within_a_tolerance_or_the_rounding_of_the_type():
    tenths = (5000 + np.arange(50) / 10).astype("f4")
    assert sampling_of(tenths, EXACT).step == pytest.approx(0.1)
    assert sampling_of(np.array([9, 6, 3], "u1"), EXACT, "meter") == Sampling(-3, "meter", 9)
    jittered = np.array([0, 1.0002, 2])
    assert sampling_of(jittered, TOLERANCE) == Sampling(1.0)
    assert sampling_of(jittered, EXACT) is None
    for odd in ([1], [2, 2], [0, 1, 3], [0, np.nan, 2], ["a", "b"]):
        assert sampling_of(np.array(odd), TOLERANCE) is None
