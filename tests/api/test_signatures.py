"""The library's keywords agree with the table of options."""

import inspect
import re

import numpy as np
import pytest

import tpose
from tests.support import ROOT
from tpose.core.options import DEFAULTS


@pytest.mark.parametrize("function", [tpose.convert, tpose.plan])
def test_the_signature_shows_every_option_with_its_type_and_default(function):
    shown = dict(inspect.signature(function).parameters)
    assert shown.pop("progress").default is None  # a switch of the command, and a function here
    assert {name: each.default for name, each in list(shown.items())[2:]} == DEFAULTS
    assert all((shown[name].annotation == "bool") == (DEFAULTS[name] is False) for name in DEFAULTS)


@pytest.mark.parametrize("function", [tpose.convert, tpose.plan])
@pytest.mark.parametrize("keyword", ["overwirte", "dry_run"])
def test_an_unknown_keyword_is_a_type_error(function, keyword):
    with pytest.raises(TypeError, match=f"unexpected keyword argument '{keyword}'"):
        function(np.eye(2), "out.npy", **{keyword: True})


def test_every_parameter_has_a_line_of_help():
    documented = re.findall(r"^    ([a-z_]+): ", inspect.getdoc(tpose.convert), re.M)
    assert sorted(documented) == sorted(inspect.signature(tpose.convert).parameters)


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
