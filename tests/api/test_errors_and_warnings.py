import errno
import logging
import pickle

import numpy as np
import pytest
import zarr

import tpose


@pytest.fixture(autouse=True)
def _source():
    np.save("in.npy", np.zeros((2, 3, 4), "u1"))


def failure(*arguments, **keywords):
    with pytest.raises(tpose.TposeError) as raised:
        tpose.convert(*arguments, **keywords)
    return raised.value


@pytest.mark.parametrize(
    ("source", "target", "kind", "number"),
    [
        ("gone.npy", "out.npy", FileNotFoundError, errno.ENOENT),
        ("gone.zarr", "out.npy", FileNotFoundError, errno.ENOENT),
        ("in.npy", "in.npy", FileExistsError, errno.EEXIST),
    ],
)
def test_errors_fit_python_and_pickle(source, target, kind, number):
    error = failure(source, target)
    for each in (error, pickle.loads(pickle.dumps(error))):
        assert isinstance(each, kind) and isinstance(each, tpose.TposeError)
        assert (each.errno, each.filename) == (number, source)
        assert str(each) == f"{error.cause}\n{error.remedy}"


def test_a_missing_source_is_not_found_by_plan_and_open():
    with pytest.raises(FileNotFoundError):
        tpose.plan("gone.npy", "out.npy")
    with pytest.raises(FileNotFoundError):
        tpose.open("gone.h5:/x")


@pytest.mark.parametrize(
    ("target", "keywords", "expected"),
    [
        ("in.npy", {}, "Add overwrite=True to replace it."),
        ("out.npy", {"axes": (0, 0, 1)}, "axes='0,0,1'"),
        ("out.npy", {"axes": "1,2,3"}, "one_based=True"),
        ("out.npy", {"threads": 0}, "threads=0 is not"),
        ("out.npy", {"memory": "a lot"}, "memory='a lot' is not"),
        ("out.npy", {"scratch": "no such folder"}, "scratch='no such folder' is not"),
        ("out.npy", {"offset": 4}, "raw='i2:-1,385'."),
        ("out.npy", {"axes": "...", "chunks": 4}, "chunks= does not apply"),
        ("out.txt", {}, "format="),
    ],
)
def test_errors_name_keywords(target, keywords, expected):
    text = str(failure("in.npy", target, **keywords))
    assert expected in text and "--" not in text


def test_transpose_and_views_name_keywords():
    with pytest.raises(tpose.UsageError, match="threads=0"):
        tpose.transpose(np.eye(2), threads=0)
    with tpose.open("in.npy") as view, pytest.raises(ValueError, match="axes='0,0,1'"):
        view.transpose(0, 0, 1)


def test_the_command_still_names_flags(refused):
    failure("in.npy", "in.npy")
    assert "Add -f to" in refused("in.npy", "in.npy")


@pytest.mark.parametrize("name", ["a -f b.npy", "--axes 0,1.npy", "x --memory 1G " * 9 + ".npy"])
def test_a_users_path_keeps_its_spelling(name, tmp_path):
    np.save(name, np.eye(2))
    for path in (name, tmp_path / name):
        error = failure("in.npy", path)
        assert str(path) in error.cause and "overwrite=True" in error.remedy


def test_names_from_a_file_keep_their_spelling():
    np.savez("in.npz", **{"--resume": np.eye(2), "the -f array": np.eye(3)})
    text = str(failure("in.npz", "out.npy"))
    assert "--resume (2, 2), the -f array (3, 3)" in text and "=" not in text
    assert "--resume, the -f array" in failure("in.npz:other", "out.npy").remedy
    zarr.create_array("in.zarr", data=np.eye(2), dimension_names=["y", "x --sort"])
    assert (
        "axes='0,0'" in (text := str(failure("in.zarr", "out.npy", "0,0"))) and "x --sort" in text
    )


def test_warnings_name_keywords_and_are_logged(caplog, capfd):
    with caplog.at_level(logging.WARNING, "tpose"):
        (warning,) = tpose.plan("in.npy", "in.npy").warnings
    assert "overwrite=True" in warning
    assert caplog.record_tuples == [("tpose", logging.WARNING, warning)]
    assert [type(each) for each in logging.getLogger("tpose").handlers] == [logging.NullHandler]
    assert capfd.readouterr() == ("", "")


def test_a_logged_warning_is_one_line_of_text_whatever_a_file_is_called(caplog):
    name = "two\nlines\x1b[2J.npy"
    np.save(name, np.zeros((2, 3)))
    with caplog.at_level(logging.WARNING, "tpose"):
        tpose.plan(name, name)
    (logged,) = caplog.messages
    assert "two\\nlines\\x1b[2J.npy" in logged


def test_the_failures_of_a_folder_job_name_keywords_and_pickle():
    tpose.convert(["in.npy"], target_folder="out")
    error = pickle.loads(pickle.dumps(failure(["in.npy", "gone.npy"], target_folder="out")))
    (_, exists), (_, missing) = error.report.failures
    assert isinstance(exists, FileExistsError) and "overwrite=True" in exists.remedy
    assert isinstance(missing, FileNotFoundError)
