"""Checkpoints against PyTorch and transformers. `make test-pytorch` installs and runs these."""

import argparse
import os
import zipfile

import numpy as np
import pytest
import safetensors.numpy

import tpose
from tests.formats import checkpoints

pytestmark = pytest.mark.pytorch

TYPES = "float64 float32 float16 bfloat16 complex64 complex128 int64 int32 int16 int8 uint8 bool"
TYPES += " uint16 uint32 uint64 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz"
TYPES += " float8_e8m0fnu"


@pytest.fixture(scope="module")
def torch():
    """Imported here, so that collecting the other tests does not wait for it."""
    return pytest.importorskip("torch")


def bits(tensor):
    import torch

    return tensor.dtype, tensor.shape, tensor.contiguous().flatten().view(torch.uint8).tolist()


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("middle", ["mid.pt", "mid.h5", "mid.npz"])
def test_every_type_and_view_keeps_its_bits(torch, middle, protocol):
    base = torch.arange(1.0, 121).reshape(4, 5, 6)
    types = TYPES.split()[: 2 if middle == "mid.npz" else None]
    saved = {name: base.to(getattr(torch, name)) for name in types}
    views = [base.permute(2, 0, 1), base[1:, ::2, 3], base[0, 0].expand(3, 6), base[2, 3, 4]]
    views += [
        base.flatten().unfold(0, 4, 2),
        base[:0],
        base[None].to(memory_format=torch.channels_last),
    ]
    saved |= {f"view{number}": view for number, view in enumerate(views)}
    torch.save(saved, "in.pt", pickle_protocol=protocol)
    tpose.convert("in.pt", middle, "reverse", verify=True)
    tpose.convert(middle, "out.pt", "...", verify=True)
    for mmap in (False, True):
        found = torch.load("out.pt", weights_only=True, mmap=mmap)
        assert found.keys() == saved.keys()
        for name, tensor in saved.items():
            assert bits(found[name]) == bits(tensor.permute(tuple(range(tensor.ndim))[::-1]))
    with zipfile.ZipFile("out.pt") as archive:
        assert archive.testzip() is None


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float8_e4m3fn"])
def test_a_parameter_of_any_type_is_transposed_in_memory(torch, name):
    weight = torch.nn.Parameter(torch.arange(24.0).reshape(2, 3, 4).to(getattr(torch, name)))
    expected = weight.detach().permute(2, 0, 1)
    found = tpose.transpose(weight, (2, 0, 1))
    assert found.dtype.name == name and list(found.tobytes()) == bits(expected)[2]
    halves = tpose.transpose(weight, (2, 0, 1), dtype=torch.float32, divide=2)
    assert np.array_equal(halves, expected.float() / 2)
    with pytest.raises(tpose.UsageError, match="not a dense tensor"):
        tpose.transpose(torch.eye(2).to_sparse())


def test_training_goes_on_from_a_converted_checkpoint(torch):
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 2), torch.nn.BatchNorm2d(4))
    optimiser = torch.optim.Adam(model.parameters())
    model(torch.ones(2, 3, 5, 5)).sum().backward()
    optimiser.step()
    saved = {
        "model": model.state_dict(),
        "optimiser": optimiser.state_dict(),
        "bias": model[0].bias,
    }
    torch.save(saved | {"args": argparse.Namespace()}, "in.ckpt")
    assert "args" in tpose.convert("in.ckpt", "mid.pt", "OIHW:HWIO").warnings[0]
    tpose.convert("mid.pt", "out.pt", "HWIO:OIHW")
    found = torch.load("out.pt", weights_only=True)
    assert repr(found) == repr(saved) and found["model"]._metadata == saved["model"]._metadata
    model.load_state_dict(found["model"])
    optimiser.load_state_dict(found["optimiser"])


def test_other_ways_of_saving(torch, refused):
    weight = torch.arange(6.0).reshape(2, 3)
    torch.save(weight, "old.pt", _use_new_zipfile_serialization=False)
    assert "legacy" in refused("old.pt", "out.npy")
    torch.save(torch.nn.Linear(2, 3), "module.pt")
    assert "state_dict" in refused("module.pt", "out.npz", "-a", "...")
    torch.save(torch.complex(weight, weight).conj(), "conjugate.pt")
    assert "clone" in refused("conjugate.pt", "out.npy")
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(weight, "unchecked.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    tpose.convert("unchecked.pt", "out.npy")
    assert np.array_equal(np.load("out.npy"), weight.T.numpy())


def test_the_stand_ins_of_the_other_tests_agree_with_pytorch(torch):
    for dtype in ("f4", "u8"):
        checkpoints.save("ours.pt", array := np.arange(6, dtype=dtype).reshape(2, 3))
        torch.save(torch.load("ours.pt", weights_only=True).T, "theirs.pt")
        assert np.array_equal(checkpoints.load("theirs.pt"), array.T)


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.filterwarnings("ignore")
def test_transformers_loads_the_shards_through_their_index(torch, name):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=99, n_positions=8)
    model = transformers.GPT2LMHeadModel(config)  # its head is tied to its embedding
    torch.save(model.state_dict(), "in.bin")
    config.save_pretrained("out")
    form = "pytorch" if name.endswith(".bin") else None
    assert not tpose.convert("in.bin", f"out/{name}", max_size="10KB", format=form).warnings
    assert len(os.listdir("out")) > 4
    # Its compiled kernels would be fetched from the hub.
    loaded, report = type(model).from_pretrained("out", output_loading_info=True, use_kernels=False)
    assert not any(report.values())
    for key, tensor in model.state_dict().items():
        assert torch.equal(loaded.state_dict()[key], tensor)


@pytest.mark.skipif(not os.environ.get("TPOSE_TEST_HUB"), reason="TPOSE_TEST_HUB is not set")
def test_a_checkpoint_from_the_model_hub(torch):
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    torch.save(weights, "pytorch_model.bin")
    names = {"rename": "*.weight=*.kernel", "rule": "*.kernel=OIHW:HWIO", "max_size": "20MB"}
    plan = tpose.convert("pytorch_model.bin", "out/model.safetensors", verify=True, **names).plan
    found = {
        k: v for path in plan.targets[:-1] for k, v in safetensors.numpy.load_file(path).items()
    }
    for name, tensor in weights.items():
        expected = tensor.permute(2, 3, 1, 0) if tensor.ndim == 4 else tensor
        assert np.array_equal(found[name.replace(".weight", ".kernel")], expected.numpy())


def test_tensors_in_memory_are_sources(torch):
    base = torch.arange(24.0).reshape(2, 3, 4)
    given = {name: base.to(getattr(torch, name)).mT for name in ("bfloat16", "float8_e5m2", "bool")}
    given |= {"parameter": torch.nn.Parameter(base), "conjugate": (base * 1j).conj()}
    tpose.convert(given, "out.pt", "2,0,1", verify=True)
    for name, found in torch.load("out.pt", weights_only=True).items():
        assert bits(found) == bits(given.pop(name).detach().resolve_conj().permute(2, 0, 1))
    assert not given
    with pytest.raises(tpose.UsageError, match="dense"):
        tpose.convert(base.to_sparse(), "out.npy")


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_views_feed_a_data_loader(torch, start):
    images = np.arange(360, dtype="i2").reshape(6, 4, 5, 3)
    np.savez("train.npz", images=images, labels=np.arange(6))
    views = tpose.open("train.npz:images").transpose("NHWC:NCHW"), tpose.open("train.npz:labels")
    pairs = torch.utils.data.StackDataset(*views)
    ((x, y),) = torch.utils.data.DataLoader(
        pairs, batch_size=6, shuffle=True, num_workers=1, multiprocessing_context=start
    )
    assert np.array_equal(x, images[y.tolist()].transpose(0, 3, 1, 2))
