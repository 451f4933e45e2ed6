import ast
import re

import tpose
from tests.support import ROOT

LAYERS = {
    "cli": 11,
    "api": 10,
    "text": 9,
    "job": 8,
    "executors": 7,
    "engine": 6,
    "datasets": 5,
    "planning": 4,
    "formats": 4,
    "kernels": 3,
    "storage": 3,
    "axes": 2,
    "core": 1,
}
OWNERS = {
    "click": {"cli"},
    "rich": {"cli"},
    "h5py": {"formats"},
    "zarr": {"formats", "storage"},  # storage has zarr-python's stores, and nothing of the format
    "obstore": {"storage"},
    "numba": {"kernels"},
    "llvmlite": {"kernels"},
    "distributed": {"executors"},
}


def imports():
    for path in (ROOT / "tpose").glob("*/**/*.py"):
        layer = path.relative_to(ROOT).parts[1]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                module = getattr(node, "module", None)
                for alias in node.names:
                    yield (
                        path,
                        layer,
                        [*(module.split(".") if module else []), *alias.name.split(".")],
                    )


def test_imports_point_down_only():
    own = [(path, layer, name[1]) for path, layer, name in imports() if name[0] == "tpose"]
    assert len(own) > 100
    for path, layer, other in own:
        assert other == layer or LAYERS.get(other, 0) < LAYERS[layer], (path, other)


def test_each_library_belongs_to_one_layer():
    for path, layer, name in imports():
        assert layer in OWNERS.get(name[0], {layer}), (path, name)


def test_the_api_layer_is_thin():
    assert sum(len(path.read_text().splitlines()) for path in ROOT.glob("tpose/api/*.py")) < 1400


def test_little_is_exported():
    assert tpose.__all__ == [
        "Permutation",
        "Plan",
        "Progress",
        "Report",
        "TposeError",
        "UsageError",
        "View",
        "convert",
        "open",
        "plan",
        "transpose",
    ]
    assert all(getattr(tpose, name).__doc__ for name in tpose.__all__)


def test_links_in_the_docs_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for link in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), (page, link)
