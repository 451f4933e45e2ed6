import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy
import scipy.io

import tpose
from tests.support import assert_same, random_array, raw


def tensors(path):
    found = safetensors.deserialize(Path(path).read_bytes())
    return {name: (t["dtype"], t["shape"], bytes(t["data"])) for name, t in found}


def write(header, data, path="in.safetensors"):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    Path(path).write_bytes(len(text).to_bytes(8, "little") + text + bytes(data))


def entry(start, stop, shape, dtype="U8"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


def test_a_rule_permutes_matching_weights_and_inverse_undoes_it(command, refused):
    weights = {
        "conv1.weight": random_array((3, 3, 3, 3), ml_dtypes.bfloat16),
        "conv2.weight": random_array((2, 3, 4, 5), ml_dtypes.float8_e4m3fn),
        "conv_norm.weight": random_array((7,)),
        "head.weight": random_array((2, 3, 1, 1), "f8"),
        "steps": np.array(5),
    }
    safetensors.numpy.save_file(weights, "in.safetensors", {"format": "pt"})
    rule = ["--rule", "*conv*.weight=OIHW:HWIO"]
    assert command("in.safetensors", "out.safetensors", *rule, "--verify").err == ""
    for name, (_, shape, data) in tensors("out.safetensors").items():
        expected = weights[name].transpose(2, 3, 1, 0) if name[4] in "12" else weights[name]
        assert (tuple(shape), data) == (expected.shape, raw(expected))
    with safetensors.safe_open("out.safetensors", "np") as file:
        assert file.metadata() == {"format": "pt"}
    command("out.safetensors", "back.safetensors", *rule, "--inverse")
    assert tensors("back.safetensors") == tensors("in.safetensors")
    assert "matches no" in refused(
        "in.safetensors", "new.safetensors", "--rule", "x*=1,0", status=2
    )
    assert "bfloat16" in command("in.safetensors:conv1.weight", "w.npy", "--verify").err
    assert raw(np.load("w.npy")) == raw(weights["conv1.weight"].T)


def test_big_endian_values_are_swapped():
    np.save("in.npy", array := random_array((3, 4), ">f4"))
    tpose.convert("in.npy", "out.safetensors", verify=True)
    assert_same(
        safetensors.numpy.load_file("out.safetensors")["data"], array.T.byteswap().view("<f4")
    )


def test_white_space_may_come_before_the_header(command):
    write(" " + json.dumps({"a": entry(0, 6, [2, 3])}), range(6))
    command("in.safetensors", "out.npy")
    assert_same(np.load("out.npy"), safetensors.numpy.load_file("in.safetensors")["a"].T)


def test_text_that_is_not_unicode_stays_out_of_the_header(command):
    with scipy.io.netcdf_file("in.nc", "w") as file:
        file.title, file.note = "kept", "20 \u00b0C".encode("latin1")
        file.createDimension("x", 2)
        file.createVariable("v", "f4", ("x",))[:] = 1
    assert "note" in command("in.nc", "out.safetensors").err
    with safetensors.safe_open("out.safetensors", "np") as file:
        assert file.metadata() == {"title": "kept"}


def test_packed_types_are_copied_but_not_permuted(command, refused):
    write({"a": entry(0, 4, [2, 4], "F4"), "b": entry(4, 10, [2, 3])}, range(10))
    assert "(2, 4) F4" in command("--info", "in.safetensors").out
    assert "F4" in refused("in.safetensors", "out.safetensors", "-a", "1,0")
    command("in.safetensors", "out.safetensors", "--rule", "b=1,0")
    assert tensors("out.safetensors")["a"] == ("F4", [2, 4], bytes(range(4)))


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ({"a": entry(0, 6, [6]), "b": entry(4, 8, [4])}, "overlaps"),
        ({"a": entry(2, 8, [6])}, "gap"),
        ({"a": entry(0, 8, [10**9, 10**9])}, "shape takes"),
        ({"a": entry(0, 10**15, [10**15])}, "there are 8"),
        ({"a": entry(0, 8, [-8])}, "shape"),
        ({"a": 5}, "damaged"),
        ('{"a": {}, "a": {}}', "twice"),
        ('{"a":' + "[" * 10**5, "damaged"),
    ],
    ids=range(8),
)
def test_lying_headers_are_refused(refused, header, cause):
    write(header, 8)
    assert cause in refused("in.safetensors", "out.safetensors")


def test_a_header_past_the_limit_is_not_read():
    with open("in.safetensors", "wb") as file:
        file.write((10**9).to_bytes(8, "little") + b"{")
        file.truncate(2 * 10**9)
    with pytest.raises(tpose.TposeError, match="limit"):
        tpose.plan("in.safetensors", "out.npy")
