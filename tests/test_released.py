"""What release 05fbe3e offered keeps working: its flags, exported names and JSON keys.

Entries may be added to these lists, but none may be changed or removed.
"""

import json
import pickle

import numpy as np
import pytest
import zarr

import tpose
from tests.support import assert_same, random_array
from tpose.cli.command import command as click_command

SWITCHES = """--inverse --one-based --stack -f --overwrite -n --dry-run --verify --resume --info
    --json -q --quiet --progress -V --version"""
FLAGS_WITH_VALUES = """-a --axes --swap --rule --extract -o --output -t --target-folder --concat
    --raw --offset --chunks --shards --compress --zarr-format --format --order -m --memory
    -j --threads --device --scratch --scheduler"""
DEFAULTS = {
    "swap": (), "inverse": False, "one_based": False, "rule": (), "extract": (), "stack": False,
    "concat": None, "target_folder": None, "raw": None, "offset": None, "format": None,
    "chunks": None, "shards": None, "compress": None, "zarr_format": None, "order": None,
    "device": None, "memory": None, "threads": None, "scratch": None, "overwrite": False,
    "verify": False, "resume": False, "scheduler": None, "progress": None,
}  # fmt: skip

# Each JSON document as a pattern: a type, a list of one pattern, or patterns by key.
SHAPE = [int]
ARRAY = {
    "shape": SHAPE, "dtype": str, "nbytes": int, "names": [str], "order": str, "chunks": SHAPE,
    "shards": SHAPE, "compression": str,
}  # fmt: skip
ARRAY_PLAN = {
    "name": str, "target_name": str, "source": ARRAY, "target": ARRAY, "axes": SHAPE,
    "layout": str, "kernel": str, "collapsed": {"shape": SHAPE, "axes": SHAPE, "itemsize": int},
    "passes": [{"block": SHAPE, "blocks": int, "bytes_read": int, "bytes_written": int}],
    "other_files": list,
}  # fmt: skip
PLAN = {
    "source": str, "target": str, "format": str, "arrays": [ARRAY_PLAN], "device": str,
    "threads": int, "memory": int, "memory_cap": int, "warnings": list, "passes": int,
    "nbytes": int, "bytes_read": int, "bytes_written": int, "scratch": int,
}  # fmt: skip
REPORT = PLAN | {"seconds": float, "verified": bool, "resumed": int}
FOLDER = {"files": [REPORT], "failures": [{"source": str, "error": str}], "skipped": list}
INFO = {
    "source": str, "format": str, "version": int,
    "arrays": [ARRAY | {"name": str, "attributes": [str]}],
}  # fmt: skip


def assert_fits(value, pattern, path="the document"):
    if isinstance(pattern, dict):
        for key, inner in pattern.items():
            assert_fits(value[key], inner, f"{path}.{key}")
    elif isinstance(pattern, list):
        assert type(value) is list and value, path
        for item in value:
            assert_fits(item, pattern[0], path)
    else:
        assert type(value) is pattern, path


@pytest.fixture
def images():
    array = random_array((4, 3, 6, 8), "u1")
    zarr.create_array(
        "in.zarr", data=array, chunks=(1, 3, 6, 8), shards=(2, 3, 6, 8),
        dimension_names=list("nchw"), attributes={"units": "counts"},
    )  # fmt: skip
    np.save("in.npy", array)
    return array


def test_released_flags_remain():
    options = [each for each in click_command.params if hasattr(each, "is_flag")]
    takes_value = {name: not option.is_flag for option in options for name in option.opts}
    assert dict.fromkeys(SWITCHES.split(), False).items() <= takes_value.items()
    assert dict.fromkeys(FLAGS_WITH_VALUES.split(), True).items() <= takes_value.items()


def test_released_json_keys_keep_their_types(command, images):
    def document(*arguments, status=0):
        return json.loads(command(*arguments, "--json", status=status).out)

    job = ("in.zarr", "out.zarr", "-a", "0,2,3,1")
    assert_fits(document(*job, "-n"), PLAN)
    assert_fits(document(*job), REPORT)
    assert_fits(document("-t", "out", "in.zarr", "gone.npy", "-a", "0,2,3,1", status=1), FOLDER)
    assert_fits(info := document("--info", "in.zarr"), INFO)
    assert info["arrays"][0]["attributes"] == ["units"]
    assert_fits(document("--info", "in.zarr", "in.zarr"), [INFO])
    guessed = document("in.npy", "out.npy", "-a", "0,2,3,1", "-n")
    assert guessed["arrays"][0]["layout"] == "NCHW to NHWC"


def test_released_names_are_still_exported():
    assert {"Permutation", "TposeError", "convert", "open", "plan", "transpose"} <= {*tpose.__all__}
    error = pickle.loads(pickle.dumps(tpose.TposeError("cause.", "Remedy.")))
    assert (error.cause, error.remedy, str(error)) == ("cause.", "Remedy.", "cause.\nRemedy.")
    order = tpose.Permutation(axes=(1, 2, 0))
    assert order.then(other=order.inverse()).is_identity and order.axes == (1, 2, 0)
    assert order.apply(values="abc") == ("b", "c", "a")
    assert order.map_indices(flat=1, shape=(2, 3, 4)) == 2


def test_keywords_and_results_of_plan_and_convert(images):
    arguments = {"source": "in.npy", "target": "out.npy", "axes": (0, 2, 3, 1), **DEFAULTS}
    plan, report = tpose.plan(**arguments), tpose.convert(**arguments)
    assert_same(np.load("out.npy"), images.transpose(0, 2, 3, 1))
    assert all(hasattr(plan, name) for name in [*PLAN, "to_dict", "lines"])
    assert (report.nbytes, report.verified, report.resumed, report.warnings) == (576, False, 0, ())
    assert report.seconds > 0 and report.to_dict().keys() >= REPORT.keys()
    (array,) = report.plan.arrays
    assert (array.name, array.target_name, array.layout) == ("", "", "NCHW to NHWC")
    assert (array.source.shape, array.target.shape) == ((4, 3, 6, 8), (4, 6, 8, 3))
    assert array.permutation == tpose.Permutation((0, 2, 3, 1))
    assert (len(array.passes), array.scratch, array.other_files) == (1, 0, ())


def test_progress_and_folder_jobs(images):
    seen = []
    result = tpose.convert(["in.npy"], axes="reverse", target_folder="a", progress=seen.append)
    done, total, stage = seen[-1]
    assert (seen[-1].done, seen[-1].total, seen[-1].stage) == (total, done, stage)
    assert (len(result.results), result.failures, result.skipped) == (1, (), ())
    assert result.warnings == ()
    with pytest.raises(tpose.TposeError) as raised:
        tpose.convert(["in.npy", "gone.npy"], axes="reverse", target_folder="b")
    ((source, error),) = raised.value.report.failures
    assert source == "gone.npy" and isinstance(error, tpose.TposeError)
    assert len(raised.value.report.results) == 1


def test_views_and_transpose_keep_their_signatures(images):
    with tpose.open(source="in.zarr", raw=None, offset=0) as view:
        assert (view.shape, view.dtype, view.ndim, len(view)) == (images.shape, "u1", 4, 4)
        assert (view.size, view.nbytes, view.names) == (576, 576, tuple("nchw"))
        assert view.attrs == {"units": "counts"}
        assert_same(np.asarray(view.T.transpose(1, 0, 2, 3)), images.T.transpose(1, 0, 2, 3))
    view.close()
    out = np.empty(images.T.shape, "u1")
    assert tpose.transpose(a=images, axes=None, out=out, threads=1, device="cpu") is out
    assert_same(out, images.T)
