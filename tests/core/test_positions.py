"""Lists of positions and bins, and what they do to a placement and a quantity."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

from tpose.axes.axis_map import unchanged
from tpose.core.errors import UsageError
from tpose.core.model import ArrayInfo
from tpose.core.placement import Frame, Linear, Listed, Placement, Sampling
from tpose.core.positions import Binned, Picked, positions_of
from tpose.core.quantity import PerPosition, Quantity


def listed(*numbers):
    return positions_of(np.array(numbers))


def result(taken, **labels):
    info = ArrayInfo((7, 4), np.dtype("u1"), ("z", "x"), **labels)
    return replace(unchanged(info.names), ranges=(taken, None)).apply(info)


@pytest.mark.parametrize("numbers", [(4,), (5, 2), (1, 3, 5), (2, 1, 0), (3, 3), (3, 1, 2)])
def test_an_even_list_is_a_range(numbers):
    taken = listed(*numbers)
    assert tuple(taken) == numbers
    assert isinstance(taken, Picked) == (numbers in ((3, 3), (3, 1, 2)))


def test_lists_compare_by_their_positions():
    one = listed(3, 1, 2)
    assert {one, pickle.loads(pickle.dumps(one)), listed(3, 1, 2)} == {one}
    assert one != listed(3, 2, 2)


def test_only_a_permutation_is_complete():
    for numbers, is_complete in ((2, 0, 1), True), ((2, 0, 0), False):
        axes = replace(unchanged((None,)), ranges=(listed(*numbers),))
        assert axes.is_complete((3,)) == is_complete


STEPS = Placement.aligned((Sampling(2, "micrometer", 10), Sampling(0.5, "micrometer")))


def test_a_list_turns_a_step_into_coordinates():
    placement = result(listed(3, 1, 2), placement=STEPS).placement
    assert placement.lists == (Listed("", "micrometer", 0, (16, 12, 14)),)
    assert placement.geometry == (None, Sampling(0.5, "micrometer"))


def test_a_list_ends_a_frame():
    frame = Frame("map", "EPSG:32633")
    rows = Linear("x", "meter", 5, (0, 30), frame), Linear("y", "meter", 100, (-30, 0), frame)
    placement = result(listed(3, 1, 2), placement=Placement(2, rows)).placement
    assert not placement.frames
    assert placement.lists == (Listed("y", "meter", 0, (10, 70, 40)),)


@pytest.mark.parametrize(
    ("taken", "expected"),
    [
        (Binned(range(7), 2), Sampling(4, "micrometer", 11)),
        (Binned(range(6, -1, -2), 3), Sampling(-12, "micrometer", 18)),
        (Binned(range(1, 3), 5), Sampling(10, "micrometer", 13)),
    ],
)
def test_bins_keep_a_step(taken, expected):
    info = result(taken, placement=STEPS)
    assert info.shape == (len(taken), 4)
    assert info.geometry[0] == expected


def test_bins_average_numbers_and_end_names():
    lists = Listed("w", None, 0, (0, 1, 4, 9, 16, 25, 36)), Listed("n", None, 0, tuple("abcdefg"))
    placement = result(Binned(range(7), 3), placement=Placement(2, (), lists)).placement
    assert placement.lists == (Listed("w", None, 0, (5 / 3, 50 / 3, 36)),)


def test_a_scale_must_be_the_same_within_a_bin():
    quantity = Quantity(scale=PerPosition(0, (1, 1, 2, 2, 3, 3, 4)))
    assert result(Binned(range(7), 2), quantity=quantity).quantity.scale.values == (1, 2, 3, 4)
    with pytest.raises(UsageError, match="within a bin"):
        result(Binned(range(7), 3), quantity=quantity)
