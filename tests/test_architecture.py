import ast
import functools
import graphlib
import re

import tpose
from tests.support import ROOT
from tpose.core.options import TABLE
from tpose.formats.registry import ROWS

LAYERS = {
    "cli": 14,
    "api": 13,
    "text": 12,
    "job": 11,
    "executors": 10,
    "engine": 9,
    "datasets": 8,
    "planning": 7,
    "formats": 7,
    "metadata": 6,
    "arrays": 5,
    "publish": 4,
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
    "astropy": {"formats"},
    "mrcfile": {"formats"},
    "nibabel": set(),  # only the tests have it
    "tifffile": {"formats"},
    "obstore": {"storage"},
    "numba": {"kernels"},
    "llvmlite": {"kernels"},
    "distributed": {"executors"},
}


@functools.cache
def imports():
    """For each name that a module imports: the module's path, its layer, and the name's parts."""
    found = []
    for path in (ROOT / "tpose").glob("*/**/*.py"):
        layer = path.relative_to(ROOT).parts[1]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                base = node.module.split(".") if getattr(node, "module", None) else []
                found += [(path, layer, base + alias.name.split(".")) for alias in node.names]
    return found


def test_imports_point_down_only():
    own = [(path, layer, name[1]) for path, layer, name in imports() if name[0] == "tpose"]
    assert len(own) > 100
    for path, layer, other in own:
        assert other == layer or LAYERS.get(other, 0) < LAYERS[layer], (path, other)


def test_each_library_belongs_to_one_layer():
    for path, layer, name in imports():
        assert layer in OWNERS.get(name[0], {layer}), (path, name)


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def test_no_modules_import_each_other_in_a_circle():
    """Imports within functions count too."""
    graph = {module_name(path): set() for path in (ROOT / "tpose").rglob("*.py")}
    for path, _, name in imports():
        prefixes = (".".join(name[:length]) for length in range(len(name), 1, -1))
        if imported := next((prefix for prefix in prefixes if prefix in graph), None):
            graph[module_name(path)].add(imported)
    assert sum(map(len, graph.values())) > 500
    graphlib.TopologicalSorter(graph).prepare()  # raises a CycleError that lists the circle


def test_only_the_formats_know_the_names_and_modules_of_formats():
    modules = {row.module.partition(":")[0] for row in ROWS}
    for path, layer, name in imports():
        is_of_a_format = name[:2] == ["tpose", "formats"] and set(name[2:3]) & modules
        assert layer == "formats" or not is_of_a_format, (path, name)
    names = {row.name for row in ROWS}
    for path in (ROOT / "tpose").glob("*/**/*.py"):
        if path.relative_to(ROOT).parts[1] == "formats":
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            is_prefix = getattr(getattr(node, "func", None), "attr", "") == "startswith"
            if isinstance(node, ast.Compare | ast.MatchValue) or is_prefix:
                tested = {each.value for each in ast.walk(node) if isinstance(each, ast.Constant)}
                assert not tested & names, (path, node.lineno)


def modules_that(pattern, *, outside):
    """The modules whose text has the pattern, as in "job/run.py"."""
    paths = {str(p.relative_to(ROOT / "tpose")): p for p in (ROOT / "tpose").glob("*/**/*.py")}
    found = {name for name, path in paths.items() if re.search(pattern, path.read_text())}
    return {name for name in found if not name.startswith(outside)}


def assert_only_excused(modules, reasons):
    """A reason is for a module or a package. One that is no longer needed must go."""
    assert not {name for name in modules if not name.startswith(tuple(reasons))}
    assert not [each for each in reasons if not any(name.startswith(each) for name in modules)]


def test_few_modules_ask_whether_bytes_are_local():
    """Others ask `Location`, `Bytes` or `Target` for what they want to know."""
    asks = r"\.is_remote\b|\.remote\b|local_descriptor\(\)|isinstance\(\w+, ObjectLocation"
    reasons = {
        "arrays/chunk_reader.py": "compiled code reads a descriptor, or decodes what was fetched",
        "arrays/contiguous.py": "compiled code and a memory map need a descriptor",
        "datasets/join/helpers.py": "waiting for servers takes threads, and parsing processes",
        "datasets/patterns.py": "the label of an array object is no pattern",
        "formats/__init__.py": "a URL does not show whether it is a file or a store",
        "formats/envi/pairing.py": "a folder is searched in any letter case; a server is not",
        "formats/sidecars.py": "each look at a URL is a request, so they are looked at once",
        "formats/hdf5/": "the library's own driver reads, locks and links only local files",
        "formats/tiff/": "tifffile opens the other files of a set only by local paths",
        "formats/objects/": "it is the format of array objects",
        "formats/zarr/": "a bucket has no renames, and listing it costs more than asking",
        "job/target.py": "it chooses the staging",
        "job/append.py": "only S3 can replace a file on a condition",
        "job/batch/": "folders are walked, made and copied into only on this machine",
        "job/ends.py": "some options need a source that is a file",
        "job/fields.py": "URLs and file systems allow different names",
        "job/overlap.py": "an array object is guarded by the files behind it",
        "job/run.py": "each target that waits in a bucket holds a lease",
        "executors/dask.py": "workers must share a folder, but not a bucket's",
    }
    assert_only_excused(modules_that(asks, outside=("storage/", "publish/", "text/")), reasons)


def test_few_modules_ask_whether_a_format_is_a_folder():
    reasons = {
        "job/target.py": "it says what follows from that, as `is_store` and `copied_container`",
        "datasets/append/sources.py": "a store that grows is not listed for a fingerprint",
    }
    assert_only_excused(modules_that(r"\.is_folder\b", outside=("formats/",)), reasons)


def test_only_the_table_and_the_command_spell_a_flag():
    """Any other message names an `Option`, so that it reads right in the library too."""
    flags = [flag for option in TABLE for flag in (option.flag, option.short) if flag]
    # A short flag after `ulimit` is that program's, and so is one alone in a list of arguments.
    spelled = re.compile(rf"(?<![\w-])(?<!ulimit )(?!^-\w$)({'|'.join(flags)})(?![\w-])")
    for path in (ROOT / "tpose").glob("*/**/*.py"):
        if path.parent.name == "cli" or module_name(path) == "tpose.core.options":
            continue
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.Constant) and node not in docstrings:
                assert not spelled.search(str(node.value)), (path, node.lineno)


def test_no_test_patches_a_private_name():
    for path in (ROOT / "tests").rglob("*.py"):
        assert not re.findall(
            r"""setattr\([\w.]*(?:, )?["\w.]*[".]_[A-Za-z]""", path.read_text()
        ), path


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
        "info",
        "open",
        "plan",
        "transpose",
    ]
    assert all(getattr(tpose, name).__doc__ for name in tpose.__all__)


def anchors(page):
    """What GitHub makes of a page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def test_links_in_the_docs_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            other = page.parent / path if path else page
            assert other.exists(), (page, path)
            assert not anchor or anchor in anchors(other), (page, path, anchor)
