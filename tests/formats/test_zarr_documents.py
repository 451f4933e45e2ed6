"""tpose reads and writes the usual Zarr documents itself, with zarr-python's results."""

import copy
import json
import random
import subprocess
import sys
from pathlib import Path

import h5py
import numcodecs
import numpy as np
import pytest
import xarray as xr
import zarr
from zarr import codecs as z
from zarr.storage import MemoryStore

import tpose
from tpose.formats.zarr.header import TYPES, usual_header
from tpose.formats.zarr.library import array_in_memory

pytestmark = pytest.mark.filterwarnings("ignore")

SHAPE, CHUNKS = (6, 8), (3, 2)
STORAGE = [
    {"compressors": None},
    {"compressors": [z.GzipCodec(level=1), z.Crc32cCodec()], "dimension_names": ["y", None]},
    {"compressors": z.ZstdCodec(level=1), "shards": (6, 4)},
    {"compressors": z.BloscCodec(), "chunk_key_encoding": {"name": "v2", "separator": "."}},
    {"zarr_format": 2, "compressors": None},
    {"zarr_format": 2, "compressors": numcodecs.Zlib()},
    {"zarr_format": 2, "compressors": numcodecs.Zstd(2)},
    {"zarr_format": 2, "compressors": numcodecs.Blosc("zstd", 2, 2)},
]
FILLS = {
    "b": [True],
    "i": [-128],
    "u": [255],
    "f": [0.1, -0.0, np.nan, -np.inf],
    "c": [complex(np.inf, 0.1)],
}
ODD_VALUES = [
    None, True, 0, -1, 1, 3, 1.0, 0.5, 300, 2**64, 1e300, 10**400, "", "NaN", "nan", "0x7fc00001",
    "/", "F", "big", "start", "zstd", "v2", "bytes", "<f2", "|S2", "uint8", [], [2], [3, 1], [0, 2],
    [1.5, "NaN"], {}, {"name": "crc32c"},
]  # fmt: skip


def cases():
    for number, dtype in enumerate(TYPES[3].values()):
        for step, fill in enumerate(FILLS[dtype.kind] * 2):
            storage = STORAGE[(3 * number + step) % len(STORAGE)]
            yield {"shape": SHAPE, "chunks": CHUNKS, "dtype": dtype, "fill_value": fill, **storage}


def document_of(array):
    files = array.metadata.to_buffer_dict(zarr.buffer.default_buffer_prototype())
    return json.loads((files.get("zarr.json") or files[".zarray"]).to_bytes())


def assert_agrees(header, document):
    array = array_in_memory(document, {})
    assert (header.shape, header.chunks, header.shards) == (array.shape, array.chunks, array.shards)
    assert header.dtype == array.dtype
    assert type(header.fill_value) is type(array.fill_value)
    assert repr(header.fill_value) == repr(array.fill_value)
    assert header.spell((1, 2)) == array.metadata.encode_chunk_key((1, 2))


def places(value):
    """Each container within a document, with each of its keys."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def test_a_document_is_usual_only_if_zarr_python_reads_it_alike():
    rng, still_usual = random.Random(0), 0
    for arguments in cases():
        document = document_of(zarr.create_array(MemoryStore(), **arguments))
        assert_agrees(usual_header(document), document)
        for _ in range(150):
            changed = copy.deepcopy(document)
            holder, key = rng.choice(list(places(changed)))
            if key in ("zarr_format", "node_type", "attributes"):  # `read_document` checks these
                continue
            if rng.random() < 0.3:
                del holder[key]
            else:
                is_new = isinstance(holder, dict) and rng.random() < 0.2
                holder["more" if is_new else key] = rng.choice(ODD_VALUES)
            if header := usual_header(changed):
                assert_agrees(header, changed)
                still_usual += 1
    assert still_usual > 100


def test_the_documents_written_are_those_of_zarr_python():
    for number, arguments in enumerate(cases()):
        zarr.create_array(f"{number}.zarr", **arguments)
        tpose.convert(f"{number}.zarr", f"{number}-out.zarr", axes="0,1", chunks="keep")
        name = ".zarray" if "zarr_format" in arguments else "zarr.json"
        written = json.loads(Path(f"{number}-out.zarr", name).read_text())
        assert written == document_of(zarr.open_array(f"{number}-out.zarr"))
        source = json.loads(Path(f"{number}.zarr", name).read_text())
        assert json.dumps(written["fill_value"]) == json.dumps(source["fill_value"])


@pytest.mark.parametrize("version", [2, 3])
def test_consolidated_metadata_names_what_a_listing_does(version):
    with h5py.File("in.h5", "w") as file:
        for name in "a/x", "a/y/z", "a b/x", "b/w", "top":
            file[name] = np.arange(4)
            file[name].attrs["name"] = name
            file[name].dims[0].label = "x"
        file.create_group("a/empty").attrs["n"] = 1
    tpose.convert("in.h5", "out.zarr", axes="0", zarr_format=version)

    def members(*, use_consolidated):
        group = zarr.open_group("out.zarr", mode="r", use_consolidated=use_consolidated)
        found = group.members(max_depth=None)
        return {name: (dict(node.attrs), getattr(node, "shape", None)) for name, node in found}

    assert len(members(use_consolidated=True)) == 10
    assert members(use_consolidated=True) == members(use_consolidated=False)


_JOBS = """
import sys, tpose.cli
for job in sys.argv[1:]:
    assert not tpose.cli.run([*job.split(), "-q"])
    print(*{"zarr", "numcodecs"} & sys.modules.keys(), sep=",")
"""


def test_usual_jobs_import_no_zarr_python_and_large_ones_no_numcodecs():
    np.save("large.npy", np.ones((8, 512, 512), "f4"))
    xr.Dataset({"a": (("y", "x"), np.ones((2, 3))), "crs": 7}, {"x": [1, 2, 3]}).to_netcdf("in.nc")
    large = [
        "large.npy a.zarr -a 2,1,0 --chunks 64,64,8 --shards 128,128,8",
        "a.zarr b.zarr -a 2,1,0 --zarr-format 2 --compress blosc-lz4",
        "b.zarr c.ome.zarr -a ZYX:ZYX --levels 2 --compress gzip",
        "c.ome.zarr d.ome.zarr -a ... --compress none",
    ]
    small = ["in.nc e.zarr -a x,y", "e.zarr f.zarr -a y,x --zarr-format 2"]
    imported = subprocess.check_output([sys.executable, "-c", _JOBS, *large, *small], text=True)
    assert imported.splitlines() == [""] * len(large) + ["numcodecs"] * len(small)
