import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import zarr
from ome_zarr_models import v04, v05

import tpose
from tests.formats.oracles import load_zarr
from tests.support import assert_same, random_array

pytestmark = pytest.mark.filterwarnings("ignore")


def validated(path, kind="Image"):
    group = zarr.open_group(path, mode="r")
    model = getattr(v04 if group.metadata.zarr_format == 2 else v05, kind).from_zarr(group)
    return getattr(model.attributes, "ome", model.attributes).multiscales[0]


def scales(image):
    return [level.coordinateTransformations[0].scale for level in image.datasets]


@pytest.mark.parametrize("version", [2, 3])
def test_a_stack_becomes_an_image(command, refused, version):
    with h5py.File("in.h5", "w") as file:
        file["stack"], file["volume"] = (
            (stack := random_array((3, 3, 3, 3, 3), "u2")),
            np.ones((2, 3, 4)),
        )
        file["volume"].attrs["element_size_um"] = [2.0, 0.5, 0.25]
    options = ["--zarr-format", version, "--verify", "-f"]
    assert (
        "pixel sizes" in command("in.h5:/stack", "out.ome.zarr", "-a", "ZYXCT:TCZYX", *options).err
    )
    assert [axis.name for axis in validated("out.ome.zarr").axes] == list("tczyx")
    assert_same(load_zarr("out.ome.zarr", "0"), stack.transpose(4, 3, 0, 1, 2))
    assert not command("in.h5:volume", "out.ome.zarr", "-a", "ZYX:TCXYZ", *options).err
    assert scales(validated("out.ome.zarr")) == [[1, 1, 0.25, 0.5, 2]]
    for axes in ("ZYXCT:ZYXTC", "4,3,0,1,2"):
        message = refused("in.h5:stack", "new.ome.zarr", "-a", axes, status=2)
        assert "TCZYX" in message and "out.zarr" in message


def pyramid(path, version, label_axes="zyx"):
    def image(group, names, shape):
        kinds = {"c": {"type": "channel"}}
        axes = [{"name": n, **kinds.get(n, {"type": "space", "unit": "micrometer"})} for n in names]
        levels = []
        for level in range(2):
            named = {"dimension_names": names} if version == 3 else {}
            group.create_array(
                str(level), data=random_array([max(1, n >> level) for n in shape], "u2"), **named
            )
            vector = [(level + 1.0) * ("czyx".index(name) + 1) for name in names]
            steps = [{"type": kind, kind: vector} for kind in ("scale", "translation")]
            levels.append({"path": str(level), "coordinateTransformations": steps})
        return {
            "multiscales": [
                {"axes": axes, "datasets": levels, **({"version": "0.4"} if version == 2 else {})}
            ]
        }

    def describe(group, metadata):
        group.attrs.update(metadata if version == 2 else {"ome": {"version": "0.5", **metadata}})

    root = zarr.create_group(path, zarr_format=version)
    describe(root, image(root, list("czyx"), (4, 4, 4, 4)))
    describe(root.create_group("labels"), {"labels": ["cells"]})
    cells = root.create_group("labels/cells")
    shape = [1 if name == "c" else 4 for name in label_axes]
    describe(cells, {**image(cells, list(label_axes), shape), "image-label": {}})


@pytest.mark.parametrize(("before", "after"), [(2, 2), (3, 3), (2, 3), (3, 2)])
@pytest.mark.parametrize("axes", ["y,x,z", "0,2,3,1", "CZYX:CYXZ"])
def test_levels_transformations_and_labels_follow(before, after, axes):
    pyramid("in.ome.zarr", before)
    tpose.convert("in.ome.zarr", "out.ome.zarr", axes, zarr_format=after)
    image, labels = validated("out.ome.zarr"), validated("out.ome.zarr/labels/cells", "ImageLabel")
    assert [axis.name for axis in image.axes] == list("cyxz") and image.axes[1].unit == "micrometer"
    assert scales(image) == [[1, 3, 4, 2], [2, 6, 8, 4]] and scales(labels)[0] == [3, 4, 2]
    assert image.datasets[1].coordinateTransformations[1].translation == [2, 6, 8, 4]
    for name, order in (("1", (0, 2, 3, 1)), ("labels/cells/0", (1, 2, 0))):
        assert_same(
            load_zarr("out.ome.zarr", name), load_zarr("in.ome.zarr", name).transpose(order)
        )


def test_new_axes_and_forbidden_orders(command, refused):
    pyramid("in.ome.zarr", 3)
    command("in.ome.zarr", "out.ome.zarr", "-a", "CZYX:TCZYX")
    assert scales(validated("out.ome.zarr"))[1] == [1, 2, 4, 6, 8]
    assert "in.ome.zarr:0 out.zarr" in refused(
        "in.ome.zarr", "new.ome.zarr", "-a", "...,c", status=2
    )
    command("in.ome.zarr:0", "plain.zarr", "-a", "...,c")


@pytest.mark.parametrize("name", ["ome_v04.zarr", "ome_v05.zarr"])
def test_the_labels_of_public_images_follow(corpus, name):
    tpose.convert(corpus / "zarr" / name, "out.ome.zarr", "x,y,z", verify=True)
    labels = validated("out.ome.zarr/labels/nuclei")  # the whole is not valid in the source either
    assert [axis.name for axis in labels.axes] == list("xyz")
    assert load_zarr("out.ome.zarr", "labels/nuclei/0").shape == (16, 16, 8)


def test_one_level_keeps_its_scale_and_labels_follow_a_swap(command, refused):
    pyramid("in.ome.zarr", 2)
    command("in.ome.zarr", "small.ome.zarr", "--extract", "1", "--swap", "1,3")
    assert scales(validated("small.ome.zarr")) == [[2, 8, 6, 4]]
    command("in.ome.zarr", "out.ome.zarr", "--swap", "1,2")
    assert scales(validated("out.ome.zarr/labels/cells", "ImageLabel"))[0] == [3, 2, 4]
    assert "--rule" in refused("in.ome.zarr:0", "in.ome.zarr:0", "-fa", "0,2,3,1", status=2)


@pytest.mark.parametrize(("before", "after"), [(2, 2), (3, 3), (2, 3), (3, 2)])
@pytest.mark.parametrize("source", ["in.ome.zarr:1", "in.ome.zarr/1"])
def test_a_named_level_brings_its_axes_and_its_place(command, before, after, source):
    pyramid("in.ome.zarr", before)
    assert not command(source, "out.ome.zarr", "-a", "CZYX:TCYXZ", "--zarr-format", after).err
    image = validated("out.ome.zarr")
    assert [axis.name for axis in image.axes] == list("tcyxz")
    assert image.axes[2].unit == "micrometer"
    assert scales(image) == [[1, 2, 6, 8, 4]]
    assert image.datasets[0].coordinateTransformations[1].translation == [0, 2, 6, 8, 4]
    level = load_zarr("in.ome.zarr", "1")
    assert_same(load_zarr("out.ome.zarr", "0"), level.transpose(0, 2, 3, 1)[None])
    with tpose.open(source) as view:
        assert view.names == tuple("czyx")


@pytest.mark.parametrize("version", [2, 3])
def test_images_are_joined_by_axis_name(command, version):
    for path in ("a.ome.zarr", "b.ome.zarr"):
        pyramid(path, version)
    zarr.open_array("b.ome.zarr/1")[...] = 7
    options = ["--concat", "z", "-a", "y,x,z", "--verify", "--like-first"]  # both start at 2 um
    command("a.ome.zarr", "b.ome.zarr", "-o", "all.ome.zarr", *options)
    command("a.ome.zarr:1", "b.ome.zarr:1", "-o", "one.ome.zarr", *options)
    joined = np.concatenate([load_zarr(f"{name}.ome.zarr", "1") for name in "ab"], 1)
    for path, level in (("all.ome.zarr", "1"), ("one.ome.zarr", "0")):
        assert_same(load_zarr(path, level), joined.transpose(0, 2, 3, 1))
        assert scales(validated(path))[-1] == [2, 6, 8, 4]
    assert load_zarr("all.ome.zarr", "labels/cells/0").shape == (4, 4, 8)


def test_attributes_that_only_look_like_omes_are_copied():
    pyramid("in.ome.zarr", 2)
    root = zarr.open_group("in.ome.zarr")
    root.attrs["version"] = "7.1"
    foreign = {"multiscales": {"layout": []}, "plate": "P1"}
    root.create_group("map", attributes=foreign)["tiles"] = np.eye(2, 3)
    tpose.convert("in.ome.zarr", "out.ome.zarr", "y,x,z")
    tpose.convert("in.ome.zarr:map", "map.zarr", "1,0")
    assert zarr.open_group("out.ome.zarr").attrs["version"] == "7.1"
    for path in ("out.ome.zarr/map", "map.zarr"):
        assert dict(zarr.open_group(path).attrs) == foreign


def test_levels_of_version_0_4_keep_their_fill_value_and_gain_no_attributes():
    pyramid("in.ome.zarr", 2)
    tpose.convert("in.ome.zarr", "out.ome.zarr", "y,x,z")
    tpose.convert("in.ome.zarr:1", "one.ome.zarr", "y,x,z")
    for path in ("out.ome.zarr/0", "one.ome.zarr/0"):
        level = zarr.open_array(path)
        assert (level.fill_value, dict(level.attrs)) == (0, {})


def test_labels_that_are_not_extracted_are_unlisted():
    pyramid("in.ome.zarr", 2)
    shutil.copytree("in.ome.zarr/labels/cells", "in.ome.zarr/labels/nuclei")
    zarr.open_group("in.ome.zarr/labels").attrs["labels"] = ["cells", "nuclei"]
    tpose.convert("in.ome.zarr", "out.ome.zarr", "y,x,z", extract=["0", "labels/nuclei"])
    assert zarr.open_group("out.ome.zarr/labels").attrs["labels"] == ["nuclei"]
    validated("out.ome.zarr")


@pytest.mark.parametrize("version", [2, 3])
def test_labels_gain_the_axes_that_their_image_gains(version):
    pyramid("in.ome.zarr", version)
    tpose.convert("in.ome.zarr", "out.ome.zarr", "CZYX:TCYXZ")
    labels = validated("out.ome.zarr/labels/cells", "ImageLabel")
    assert [axis.name for axis in labels.axes] == list("tyxz")
    cells = load_zarr("in.ome.zarr", "labels/cells/0")
    assert_same(load_zarr("out.ome.zarr", "labels/cells/0"), cells.transpose(1, 2, 0)[None])


@pytest.mark.parametrize(("axis", "wanted"), [("c", "aaaabbbb"), ("z", "aaaa")])
def test_joined_channels_keep_their_names(axis, wanted):
    window = {"min": 0, "max": 9, "start": 0, "end": 9}
    for name in "ab":
        pyramid(f"{name}.zarr", 2)
        channel = {"label": name, "color": "FF0000", "window": window}
        zarr.open_group(f"{name}.zarr").attrs["omero"] = {"channels": [channel] * 4}
    job = {"concat": axis, "zarr_format": 3}
    if axis == "z":
        with pytest.raises(tpose.TposeError, match="differ in the names of the channels"):
            tpose.convert(["a.zarr", "b.zarr"], "out.zarr", **job)
    report = tpose.convert(["a.zarr", "b.zarr"], "out.zarr", like_first=True, **job)
    channels = zarr.open_group("out.zarr").attrs["ome"]["omero"]["channels"]
    assert "".join(channel["label"] for channel in channels) == wanted
    assert not report.warnings


def test_a_plate_lists_only_what_is_extracted_and_stale_xml_is_left_out():
    wells = [{"path": f"A/{n + 1}", "rowIndex": 0, "columnIndex": n} for n in range(2)]
    plate = {"rows": [{"name": "A"}], "columns": [{"name": "1"}, {"name": "2"}], "wells": wells}
    root = zarr.create_group("in.zarr", zarr_format=2, attributes={"plate": plate})
    for well in wells:
        root.create_group(well["path"]).attrs["well"] = {"images": [{"path": "0"}, {"path": "1"}]}
        for field in "01":
            pyramid(f"in.zarr/{well['path']}/{field}", 2)
    root.create_group("OME")
    Path("in.zarr/OME/METADATA.ome.xml").write_text("<OME/>")
    assert not tpose.convert("in.zarr", "same.zarr", "...").warnings
    assert "METADATA.ome.xml" in tpose.convert("in.zarr", "all.zarr", "y,x,z").warnings[0]
    assert "XML" in str(
        tpose.convert(["in.zarr"] * 2, "two.zarr", "...", concat="z", like_first=True).warnings
    )
    assert "XML" in str(tpose.convert("in.zarr", "big.zarr", spacing="z=9um").warnings)
    assert [path.parts[0] for path in Path().glob("*/OME/*.xml") if path.parts[0] != "in.zarr"] == [
        "same.zarr"
    ]
    tpose.convert("in.zarr", "out.zarr", "y,x,z", extract="A/2/1")
    result = zarr.open_group("out.zarr", mode="r")
    assert result.attrs["plate"]["wells"] == wells[1:]
    assert result["A/2"].attrs["well"]["images"] == [{"path": "1"}]
    v04.HCS.from_zarr(result)


def test_labels_that_hold_for_all_channels_are_written_once():
    for name in "ab":
        pyramid(f"{name}.zarr", 3, "czyx")
    tpose.convert(["a.zarr", "b.zarr"], "out.zarr", "...", concat="c", like_first=True)
    assert load_zarr("out.zarr", "0").shape == (8, 4, 4, 4)
    assert_same(load_zarr("out.zarr", "labels/cells/0"), load_zarr("a.zarr", "labels/cells/0"))


def test_an_image_of_another_version_is_rechunked_and_nothing_more():
    image = zarr.open_group("in.zarr", mode="w", zarr_format=2)
    image["0"] = values = random_array((2, 4, 6))
    image.attrs["multiscales"] = described = [{"version": "0.3", "datasets": [{"path": "0"}]}]
    tpose.convert("in.zarr", "out.zarr", "...", chunks=(1, 2, 3))
    assert zarr.open_group("out.zarr").attrs["multiscales"] == described
    assert_same(zarr.open_array("out.zarr/0")[...], values)
    for sources, axes, options in [
        ("in.zarr", "2,1,0", {}),
        ("in.zarr", "...", {"zarr_format": 3}),
        ("in.zarr", "...", {"slice": "::2"}),
        (["in.zarr", "out.zarr"], "...", {"stack": True}),
    ]:
        with pytest.raises(tpose.TposeError, match=r"its version is 0\.3"):
            tpose.convert(sources, "new.zarr", axes, **options)
