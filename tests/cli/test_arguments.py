"""A command line is read in GNU's syntax, and a misuse is named."""

import pytest

from tpose.cli.arguments import parse
from tpose.core.errors import UsageError


def test_options_and_paths_may_come_in_any_order(monkeypatch):
    monkeypatch.setenv("POSIXLY_CORRECT", "1")
    given = parse(["in.npy", "-qfa-1,0", "--slice", "0=1", "--slice=1=2", "-", "--", "--verify"])
    assert given["paths"] == ("in.npy", "-", "--verify")
    assert (given["quiet"], given["overwrite"], given["verify"]) == (True, True, False)
    assert (given["axes"], given["slice"]) == ("-1,0", ("0=1", "1=2"))
    assert parse(["--axes", "-range"])["axes"] == "-range"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--axis 1,0", "--axis is no option. Did you mean --axes"),
        ("--ax 1,0", "--ax is no option."),
        ("-fx", "-x is no option."),
        ("-threads 2", "write --threads"),
        ("\u2014axes 1,0", "write --axes"),
        ("--verify=yes", "--verify takes no value."),
        ("a b --axes", "--axes needs a value, as in --axes ORDER."),
        ("a b --exclude --dry-run", "--exclude needs a value"),
        ("a b --shuffle --seed=1", "--shuffle needs a value"),
        ("--dry", "Did you mean --dry-run?"),
        ("--threads many", "--threads takes an integer, not 'many'."),
        ("-a 0 --axes 1", "--axes takes one value, and is given 2."),
    ],
)
def test_a_misuse_is_named(line, cause):
    with pytest.raises(UsageError) as caught:
        parse(line.split())
    assert cause in caught.value.cause


@pytest.mark.parametrize("word", ["--mean", "--workers", "--normalize"])
def test_no_unrelated_option_is_offered(word):
    with pytest.raises(UsageError) as caught:
        parse([word])
    assert caught.value.cause == f"{word} is no option."


def test_a_short_option_may_have_an_equals_sign_and_a_question_ends_the_line():
    assert parse(["-fo=a.npy"]) == parse(["-f", "-o", "a.npy"])
    assert parse(["a.npy", "-h", "--threads", "many"]) == "--help"
    assert parse(["-V"]) == "--version"
    assert parse(["--axes", "-h"])["axes"] == "-h"
