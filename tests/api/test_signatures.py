"""Each option is spelled in four places, which must agree."""

import inspect
import re
import typing

import pytest

import tpose
from tests.support import ROOT
from tpose.api.keywords import SWITCHES, Keywords
from tpose.api.options import parse_options
from tpose.cli.command import command
from tpose.text.keywords import SHORT_FLAGS

COMMAND_ONLY = {"paths", "output", "info", "dry_run", "json", "quiet", "verbose", "version"}
DECIDE_THE_RESULT = {"target_folder", "recursive"}  # so the overloads list them


def keywords(function):
    parameters = inspect.signature(function, eval_str=True).parameters.values()
    return {each.name: each for each in parameters if each.kind is each.KEYWORD_ONLY}


def test_convert_and_plan_take_the_same_typed_keywords():
    assert keywords(tpose.convert) == keywords(tpose.plan)
    types = {name: each.annotation for name, each in keywords(tpose.convert).items()}
    shared = {name: kind for name, kind in types.items() if name not in DECIDE_THE_RESULT}
    assert shared == typing.get_type_hints(Keywords)
    assert types.keys() - {"progress"} == keywords(parse_options).keys()


def test_every_parameter_has_a_line_of_help():
    documented = re.findall(r"^    ([a-z_]+): ", inspect.getdoc(tpose.convert), re.M)
    assert sorted(documented) == sorted(inspect.signature(tpose.convert).parameters)


def test_every_option_of_the_command_is_a_keyword():
    options = {each.name: each for each in command.params if each.name not in COMMAND_ONLY}
    assert options.keys() == {"axes", *keywords(tpose.convert)} == SWITCHES.keys()
    del options["progress"]  # a switch there, and a function here
    assert all(SWITCHES[name] == option.is_flag for name, option in options.items())
    short = {
        flag[1]: name for name, each in options.items() for flag in each.opts if len(flag) == 2
    }
    assert short == SHORT_FLAGS


def test_a_type_checker_knows_the_keywords_and_the_results(tmp_path, monkeypatch):
    mypy = pytest.importorskip("mypy.api", reason="mypy is in the lint extra")
    (tmp_path / "user.py").write_text(
        """
import tpose
report: tpose.Report = tpose.convert("a", "b", (1, 0), overwrite=True, target_folder=None)
passes: int = tpose.plan("a", "b", chunks={"lat": 16}).passes
first: tpose.Report = tpose.convert(["a"], target_folder="b").results[0]
view: tpose.View = tpose.open("a").T
tpose.convert("a", "b", overwirte=True)  # wrong
tpose.plan("a", "b", threads="all")  # wrong
tpose.convert("a", "b").second  # wrong
tpose.covnert  # wrong
"""
    )
    monkeypatch.setenv("MYPYPATH", str(ROOT))
    # Without the installed packages' own types, this takes seconds rather than a minute.
    options = ["--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent"]
    shown, _, _ = mypy.run([*options, "--cache-dir=/dev/null", "user.py"])
    lines = (tmp_path / "user.py").read_text().splitlines()
    wrong = {str(number) for number, line in enumerate(lines, 1) if line.endswith("# wrong")}
    assert set(re.findall(r"^user.py:(\d+): error", shown, re.M)) == wrong, shown
