"""A command line is read as GNU's getopt reads it."""

import getopt
import random

import pytest

from tpose.cli.arguments import parse
from tpose.core.errors import UsageError
from tpose.core.options import TABLE, Kind

WORDS = (
    "-f", "-qf", "-fa", "-a1,0", "-qo", "-a", "--axes", "--axes=", "--swap", "--swap=0,1", "-x",
    "--verify", "--verify=1", "--slice", "--nothing", "--", "-", "in.npy", "a=b", "-1,0", "",
)  # fmt: skip


def by_getopt(words):
    short = "".join(each.short[1] + ":" * bool(each.metavar) for each in TABLE if each.short)
    long = [each.flag[2:] + "=" * bool(each.metavar) for each in TABLE]
    pairs, paths = getopt.gnu_getopt(words, short, long)
    found = {"paths": tuple(paths)}
    for each in TABLE:
        texts = [text for name, text in pairs if name in (each.flag, each.short)]
        if not each.metavar:
            found[each.keyword] = bool(texts)
        elif each.kind is Kind.REPEATED:
            found[each.keyword] = tuple(texts)
        elif len(texts) > 1:
            return None
        else:
            found[each.keyword] = texts[0] if texts else None
    return found


def test_random_lines_are_read_as_getopt_reads_them():
    rng = random.Random(0)
    for _ in range(1000):
        words = rng.choices(WORDS, k=rng.randrange(6))
        try:
            expected = by_getopt(words)
        except getopt.GetoptError:
            with pytest.raises(UsageError):
                parse(words)
        else:
            assert expected is None or parse(words) == expected, words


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
        ("--threads many", "--threads takes an integer, not 'many'."),
        ("-a 0 --axes 1", "--axes takes one value, and is given 2."),
    ],
)
def test_a_misuse_is_named(line, cause):
    with pytest.raises(UsageError) as caught:
        parse(line.split())
    assert cause in caught.value.cause


def test_a_short_option_may_have_an_equals_sign_and_a_question_ends_the_line():
    assert parse(["-fo=a.npy"]) == parse(["-f", "-o", "a.npy"])
    assert parse(["a.npy", "-h", "--threads", "many"]) == "--help"
    assert parse(["-V"]) == "--version"
    assert parse(["--axes", "-h"])["axes"] == "-h"
