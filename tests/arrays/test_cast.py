"""The step that casts gives the bits of NumPy and ml_dtypes, compiled or not."""

import itertools
import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from tpose.arrays.mapped import Positions
from tpose.arrays.steps.cast import Along, Cast, MisfitError
from tpose.core.access import View, ViewAxis, Workspace
from tpose.core.box import whole

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

FLOAT8 = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"]
SMALL_FLOATS = ["f2", "bfloat16", *FLOAT8]
INTEGERS = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"]


def typed(name):
    return np.dtype(getattr(ml_dtypes, name, name))


def samples(dtype):
    """Every value of a small type. Of a wide one, the ties of the small types and those beside."""
    if dtype.itemsize <= 2:
        return np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
    random = np.random.default_rng(0).integers(0, 256, 4096 * dtype.itemsize, "u1").view(dtype)
    powers = [sign * 2**n + by for n in range(65) for by in (-1, 0, 1) for sign in (1, -1)]
    if dtype.kind != "f":
        own = np.iinfo(dtype)
        near = [n for n in (*powers, 2**24 + 2**16 + 1) if own.min <= n <= own.max]
        return np.concatenate([random, np.array(near, dtype)])
    exact = [np.array([*powers, np.inf, -np.inf], "f8"), np.arange(-300, 300) + 0.5]
    for name in SMALL_FLOATS:
        every = np.unique(samples(typed(name)).astype("f8"))
        every = every[np.isfinite(every)]
        beyond = every[-1] + (every[-1] - every[-2]) / 2
        exact += [(every[1:] + every[:-1])[:: 1 + len(every) // 8000] / 2, [beyond, -beyond]]
    ties = np.concatenate(exact).astype(dtype)
    around = [np.nextafter(ties, dtype.type(side)) for side in (-np.inf, np.inf)]
    return np.concatenate([random, ties, *around, np.array([np.nan, -np.nan, -0.0], dtype)])


def applied(step, items):
    out = np.empty(items.shape, step.result)
    view = View((0,) * items.ndim, tuple(ViewAxis(n, e, 1) for n, e in enumerate(items.shape)))
    step.apply(items, out, Positions(view, whole(items.shape)), Workspace(np.copyto))
    return out


def by_loop(step, items):
    """The result of the compiled loop alone, or None if it hands the items back."""
    out, call = np.empty(items.shape, step.result), step.call(whole(items.shape), range(items.ndim))
    return out if call.run(items, out) else None


def is_quiet(items):
    if items.dtype.kind in "iu" or "fn" in items.dtype.name:
        return np.ones(items.shape, bool)
    bits = items.view(f"u{items.itemsize}") >> (ml_dtypes.finfo(items.dtype).nmant - 1)
    return ~np.isnan(items) | (bits & 1 == 1)


def expected(items, result):
    """What NumPy gives, and which of the items fit."""
    wide = items if items.dtype.kind in "iu" or items.itemsize > 1 else items.astype("f4")
    if result.kind not in "iu":
        values = wide.astype(result)
        has_infinity = np.isinf(np.array(np.inf).astype(result))
        return values, np.isfinite(values) | np.isnan(wide) | (np.isinf(wide) & has_infinity)
    whole_numbers = wide if wide.dtype.kind in "iu" else np.rint(wide.astype("f8"))
    own = np.iinfo(result)
    fits = [own.min <= n <= own.max for n in whole_numbers.tolist()]
    return whole_numbers.astype(result), np.array(fits)


PAIRS = [
    *itertools.product(["f4", "f8"], [*SMALL_FLOATS, *INTEGERS]),
    *itertools.product([*SMALL_FLOATS, "i1", "u2", "i4", "u8"], ["f4", "f2", "bfloat16", "i1"]),
    *[("f8", "f4"), ("f4", "f8"), ("f2", "f8"), ("i8", "f8"), ("i8", "f4"), ("u1", "float8_e5m2")],
    *[("i2", "u8"), ("u4", "i4"), ("i8", "u2"), ("u8", "i8"), ("i2", "u1"), ("u1", "i8")],
]


@pytest.mark.parametrize(("source", "result"), [pair for pair in PAIRS if pair[0] != pair[1]])
def test_a_cast_has_the_bits_of_numpy(source, result):
    items, step = samples(typed(source)), Cast(typed(source), typed(result), clips=True)
    values, fits = expected(items, step.result)
    ordinary = (
        fits & is_quiet(items) & ~(np.isnan(items) & ((source, result) == ("bfloat16", "f2")))
    )
    assert by_loop(step, items[ordinary]).tobytes() == values[ordinary].tobytes()
    assert applied(step, items[fits]).tobytes() == values[fits].tobytes()

    numbers = items[~np.isnan(items)]
    clipped, beyond = by_loop(step, numbers), ~fits[~np.isnan(items)]
    assert clipped.tobytes() == applied(step.plain(), numbers).tobytes()
    own = np.iinfo(step.result) if step.result.kind in "iu" else ml_dtypes.finfo(step.result)
    assert (clipped[beyond & (numbers > 0)] == own.max).all()
    assert (clipped[beyond & (numbers < 0)] == own.min).all()


@pytest.mark.parametrize(
    ("source", "result", "value"),
    [
        ("f4", "f2", 65520),
        ("f4", "bfloat16", 3.4e38),
        ("f4", "float8_e4m3fn", 500),
        ("f4", "float8_e4m3fn", -np.inf),
        ("f8", "f4", -1e39),
        ("f4", "u1", 255.5),
        ("f4", "u1", np.nan),
        ("f8", "i8", 2.0**63),
        ("i2", "u1", -1),
        ("u1", "?", 2),
    ],
)
def test_a_value_that_does_not_fit_is_named_with_its_position(source, result, value):
    items = np.zeros((5, 21), source)
    items[3, 20] = value
    step = Cast(items.dtype, typed(result))
    for each in step, step.plain():
        with pytest.raises(MisfitError, match=r"at \(3, 20\)") as caught:
            applied(each, items)
        assert str(items[3, 20]) in caught.value.cause


def test_a_double_is_rounded_once():
    value = 1 + Fraction(1, 2**8) + Fraction(1, 2**40)  # by way of float32, it would be a tie
    step = Cast(np.dtype("f8"), typed("bfloat16"))
    for each in step, step.plain():
        assert set(applied(each, np.full(20, float(value))).tolist()) == {1 + 2**-7}


@pytest.mark.parametrize("shape", [(2, 3, 200), (2, 3, 7), (700, 3, 1), (1, 3, 6), (1, 3, 2)])
@pytest.mark.parametrize(
    ("source", "arithmetic", "result"),
    [("u1", "f4", "f4"), (">i2", "f4", ">f2"), ("i4", "f8", "f4"), ("u1", "f8", "f8")],
)
def test_arithmetic_has_the_bits_of_numpy(shape, source, arithmetic, result):
    items = np.random.default_rng(1).integers(0, 256, shape).astype(source)
    means, last = (123.7, 116.3, 103.5), tuple(np.linspace(3, 58.4, shape[2]))
    for divide in Along((1, 3, 1), means), Along((1, 1, shape[2]), last), Along((1, 1, 1), (255,)):
        step = Cast(items.dtype, np.dtype(result), Along((1, 3, 1), means[::-1]), divide)
        a, b = (np.array(n, arithmetic).reshape(s) for s, n in (step.subtract, divide))
        wanted = ((items.astype(arithmetic) - a) / b).astype(result).tobytes()
        assert applied(step, items).tobytes() == applied(step.plain(), items).tobytes() == wanted
        assert math.prod(shape) < 16 or by_loop(step, items).tobytes() == wanted


def test_arithmetic_that_overflows_does_not_fit():
    items = np.full(20, 3e38, "f4")
    with pytest.raises(MisfitError, match="once normalised"):
        applied(Cast(items.dtype, items.dtype, divide=Along((1,), (0.5,))), items)


def test_missing_items_stay_missing_and_no_value_joins_them():
    items = np.tile(np.array([1e20, np.nan, 2.5, -7], "f4"), 5)
    step = Cast(items.dtype, np.dtype("i2"), missing=((1e20, -99),))
    assert by_loop(step, items)[:4].tolist() == [-99, -99, 2, -7]
    assert applied(step.plain(), items)[:4].tolist() == [-99, -99, 2, -7]
    items[-2:] = -99.2, -98.9
    with pytest.raises(MisfitError, match="missing value"):
        applied(step, items)
    clipping = Cast(items.dtype, step.result, clips=True, missing=step.missing)
    assert applied(clipping, items)[-2:].tolist() == [-100, -98]
