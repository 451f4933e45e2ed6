"""PyTorch's checkpoints, without PyTorch. `tests/test_with_pytorch.py` has the tests with it."""

import argparse
import collections
import os
import pickle
import random
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors

import tpose
from tests.formats.checkpoints import Tensor, load, save, save_members
from tests.support import assert_same, random_array
from tpose.formats import pytorch
from tpose.formats.pytorch import tree

WEIGHT = random_array((4, 3, 2, 5))
RULE = "*.weight=OIHW:HWIO"


def training_state(**more):
    model = collections.OrderedDict({"conv.weight": WEIGHT, "a/b": np.arange(3)})
    model._metadata = collections.OrderedDict({"": {"version": 1}})
    groups = [{"lr": 0.1, "betas": (0.9, 0.99), "fused": None}]
    optimiser = {"state": {0: {"step": np.array(2.0)}}, "param_groups": groups}
    return {"epoch": 3, "model": model, "optimiser": optimiser, "pair": (1, WEIGHT[0]), **more}


def test_a_checkpoint_keeps_its_structure():
    save("in.ckpt", training_state())
    assert not tpose.convert("in.ckpt", "out.pth", rule=RULE, verify=True).warnings
    found, expected = load("out.pth"), training_state()
    expected["model"]["conv.weight"] = WEIGHT.transpose(2, 3, 1, 0)
    assert repr(found) == repr(expected) and vars(found["model"]) == vars(expected["model"])
    assert_same(found["model"]["conv.weight"], WEIGHT.transpose(2, 3, 1, 0))


def test_safetensors_get_their_mark_and_a_state_dictionary_gets_no_other_entry():
    save("model.bin", {"conv.weight": WEIGHT})
    assert not tpose.convert("model.bin", "a.safetensors", rule=RULE).warnings
    with safetensors.safe_open("a.safetensors", "np") as file:
        assert file.metadata() == {"format": "pt"}
    assert not tpose.convert("a.safetensors", "b.pt", rule=RULE, inverse=True).warnings
    assert list(load("b.pt")) == ["conv.weight"]
    assert_same(load("b.pt")["conv.weight"], WEIGHT)


@pytest.mark.parametrize("byte_order", ["little", "big"])
def test_views_of_one_storage_have_the_values_of_numpy(tight, byte_order):
    tight(2 << 20)
    storage, rng = (
        random_array((300_000,), ">i4" if byte_order == "big" else "<i4"),
        random.Random(0),
    )
    layouts = [(7, (20, 30, 40), (1, 800, 20)), (0, (3, 100_000), (0, 3)), (0, (2, 2), (0, 3))]
    for _ in range(20):
        shape = tuple(rng.randint(1, 6) for _ in range(rng.randint(0, 4)))
        layouts.append(
            (rng.randrange(9), shape, tuple(rng.choice([0, 1, 2, 6, 9999]) for _ in shape))
        )
    save("in.pt", [Tensor(storage, *each) for each in layouts], byte_order)
    tpose.convert("in.pt", "out.npz", "reverse", verify=True)
    with np.load("out.npz") as found:
        for number, (offset, shape, strides) in enumerate(layouts):
            view = np.ndarray(shape, storage.dtype, storage, 4 * offset, [4 * n for n in strides])
            assert_same(found[str(number)], view.T)


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        ((0, (3, 5), (5, 1)), "beyond its storage"),
        ((1, (3, 4), (4, 1)), "beyond its storage"),
        ((0, (2,), (2**62,)), "beyond its storage"),
        ((11, (3,), (-1,)), "no valid"),
        ((-1, (3,), (1,)), "no valid"),
        ((0, (3, 4), (1,)), "no valid"),
        ((0, (2**40, 2**40), (0, 0)), "has the shape"),
        ((0, (12,), (1,), {"neg": True}), "negative view"),
    ],
)
def test_a_tensor_that_its_storage_does_not_hold_is_refused(refused, layout, cause):
    save("in.pt", {"x": Tensor(np.zeros(12, "f4"), *layout), "next": WEIGHT})
    assert cause in refused("in.pt", "out.npz", "-a", "...")


@pytest.mark.parametrize("protocol", [2, 5])
def test_nothing_that_a_checkpoint_names_is_imported_or_run(command, monkeypatch, protocol):
    class Maker:
        def __reduce__(self):
            return os.mkdir, ("made",)

    Path("witness.py").write_text("import os; os.mkdir('imported')")
    monkeypatch.syspath_prepend(".")
    save("in.pt", {"x": WEIGHT, "odd": Maker()})
    assert "mkdir object odd" in command("in.pt", "out.pt", "-a", "...").err
    assert list(load("out.pt")) == ["x"]
    for data in (b"\x80\x02cwitness\nf\n)R.", pickle.dumps({"a": Maker(), "b": {1}}, protocol)):
        save_members("other.pt", {"data.pkl": data})
        assert " object" in command("--info", "other.pt").out
    assert not {"made", "imported"} & set(os.listdir()) and "witness" not in sys.modules


def test_an_object_is_not_lost_in_place(refused):
    save("in.pt", training_state(args=argparse.Namespace()))
    assert "more of it" in refused("in.pt", "in.pt", "-f", "--rule", RULE)
    assert "args" in refused("in.pt:model/conv.weight", "in.pt:new")


def test_limits_and_other_kinds_of_checkpoint_are_named(refused, monkeypatch):
    monkeypatch.setattr(tree, "MAX_VALUES", 10_000)
    monkeypatch.setattr(pytorch, "MAX_PICKLE", 100_000)
    loop, doubled = [], [0]
    loop.append(loop)
    for _ in range(25):
        doubled = [doubled, doubled]
    values = {"nested more": loop, "10,000 values": doubled, "pickle has more": "x" * 100_000}
    values["state_dict()"] = argparse.Namespace(weight=WEIGHT)
    for cause, value in values.items():
        save("in.pt", value)
        assert cause in refused("in.pt", "out.npz", "-a", "...")
    deep_key, far_memo = b"})" + b"\x85" * 90_000 + b"Ns.", b"Nr\xff\xff\xff\x7f."
    for data in (deep_key, far_memo):
        save_members("in.pt", {"data.pkl": data})
        assert "no arrays" in refused("in.pt", "out.npz", "-a", "...")
    Path("old.pt").write_bytes(pickle.dumps(0x1950A86A20F9469CFC6C, 2) + pickle.dumps(1001, 2))
    assert "legacy" in refused("old.pt", "out.npz")


def test_a_damaged_pickle_gives_a_result_or_a_message():
    save("good.pt", training_state(args=argparse.Namespace(a=[1])))
    with zipfile.ZipFile("good.pt") as archive:
        members = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    rng, outcomes = random.Random(0), collections.Counter()
    for _ in range(int(os.environ.get("TPOSE_FUZZ_ROUNDS", 300))):
        data = bytearray(members["data.pkl"])
        for _ in range(rng.randint(1, 2)):
            data[rng.randrange(len(data))] = rng.choice([rng.randrange(256), rng.choice(data)])
        save_members("in.pt", members | {"data.pkl": bytes(data)})
        try:
            tpose.convert("in.pt", "out.pt", "...", overwrite=True)
            outcomes["converted"] += 1
        except tpose.TposeError:
            outcomes["refused"] += 1
    assert min(outcomes["converted"], outcomes["refused"]) > 10


def test_a_folder_converts_the_checkpoints_that_change_and_copies_the_others(command):
    os.mkdir("in")
    save("in/pytorch_model.bin", {"conv.weight": WEIGHT})
    save("in/other.pt", {"x": WEIGHT, "args": argparse.Namespace()})
    save("in/training_args.bin", argparse.Namespace())
    Path("in/site.pth").write_text("../lib\n")
    command("-r", "in", "out", "--rule", RULE)
    assert_same(load("out/pytorch_model.bin")["conv.weight"], WEIGHT.transpose(2, 3, 1, 0))
    for name in ("other.pt", "training_args.bin", "site.pth"):
        assert Path("out", name).read_bytes() == Path("in", name).read_bytes()

    save("in/last.ckpt", training_state(args=argparse.Namespace()))
    said = command("-r", "in", "failed", "--rule", RULE, status=1).err
    assert "Namespace" in said and "--exclude 'args'" in said
    assert not os.path.exists("failed/last.ckpt")
    command("-r", "in", "without", "--rule", RULE, "--exclude", "args")
    assert list(load("without/last.ckpt")) == list(training_state())
