"""`frozen` behaves as the standard library's frozen dataclass does."""

import dataclasses
import functools
import pickle

import pytest

from tpose.core.frozen import frozen, replace


@pytest.fixture(params=[frozen, dataclasses.dataclass(frozen=True)], ids=["ours", "standard"])
def kind(request, monkeypatch):
    class Value:
        name: str
        size: int = 3
        marks: frozenset = dataclasses.field(default_factory=frozenset)
        handle: object = dataclasses.field(default=None, compare=False, repr=False)

        def __post_init__(self):
            object.__setattr__(self, "size", abs(self.size))

        @functools.cached_property
        def twice(self):
            return 2 * self.size

    Value.__qualname__ = "Value"
    monkeypatch.setitem(globals(), "Value", Value)
    return request.param(Value)


def test_values_compare_hash_print_and_travel_by_their_fields(kind):
    value, same = kind("a", -4, handle=[]), kind(size=4, name="a")
    assert value.twice == 8
    assert value == same != kind("a") and hash(value) == hash(same)
    assert value != ("a", 4, frozenset())
    assert repr(value) == "Value(name='a', size=4, marks=frozenset())"
    assert dataclasses.replace(value, size=-5).twice == 10
    assert dataclasses.astuple(pickle.loads(pickle.dumps(value))) == ("a", 4, frozenset(), [])


def test_fields_cannot_change(kind):
    with pytest.raises(dataclasses.FrozenInstanceError):
        kind("a").size = 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        del kind("a").size


@pytest.mark.parametrize(
    ("positional", "named"), [((), {}), ("a", {"name": "b"}), ("a", {"other": 1}), ("abcde", {})]
)
def test_wrong_arguments_are_refused(kind, positional, named):
    with pytest.raises(TypeError):
        kind(*positional, **named)


def test_the_first_instances_are_made_as_the_later_ones_are():
    @frozen
    class Span:
        start: int
        stop: int = 9
        notes: list = dataclasses.field(default_factory=list)

    made = [(Span(1), Span(1, 2), Span(stop=2, start=1, notes=[3])) for _ in range(40)]
    for spans in made:
        assert [list(vars(each).values()) for each in spans] == [
            [1, 9, []],
            [1, 2, []],
            [1, 2, [3]],
        ]
    assert made[0][0].notes is not made[1][0].notes


@pytest.mark.parametrize("is_cached", [False, True])
def test_replace_makes_a_new_record_of_the_fields_alone(is_cached):
    @frozen
    class Span:
        start: int
        stop: int

        @functools.cached_property
        def length(self):
            return self.stop - self.start

    span = Span(1, 3)
    if is_cached:
        assert span.length == 2
    longer = replace(span, stop=9)
    assert (span, longer, longer.length) == (Span(1, 3), Span(1, 9), 8)
    with pytest.raises(TypeError):
        replace(span, other=1)
