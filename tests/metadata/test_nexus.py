import h5py
import numpy as np

import tpose
from tests.support import assert_same, random_array


def test_axes_indices_and_companions_follow_a_shared_signal():
    cube = random_array((3, 3, 3))
    with h5py.File("scan.nxs", "w") as file:
        file["entry/detector/counts"] = cube
        for name in ("plot", "other"):
            group = file.create_group(f"entry/{name}")
            group.attrs.update(NX_class="NXdata", signal="data", axes=["angle", ".", "x"])
        file["entry/other/data"] = h5py.SoftLink("/entry/detector/counts")
        plot = file["entry/plot"]
        plot["data"], plot["angle"], plot["x"] = (
            file["entry/detector/counts"],
            np.arange(3),
            np.arange(4),
        )
        plot["data_errors"], plot["monitor"], plot["unrelated"] = cube[::-1], cube[:, ::-1], cube
        plot["q"], plot["r"], plot["r_errors"] = np.eye(3), np.tri(3), np.tri(3)
        plot.attrs.update(auxiliary_signals=["monitor"], angle_indices=np.int32(0), x_indices=[2])
        plot.attrs.update(q_indices=[0, 1], r_indices=[0, 1])
    assert not tpose.convert("scan.nxs", "out.nxs", rule=["*/data=1,2,0", "*/r=1,0"]).warnings
    with h5py.File("scan.nxs") as old, h5py.File("out.nxs") as new:
        plot = new["entry/plot"]
        for name in ("data", "data_errors", "monitor"):
            assert_same(plot[name][...], old["entry/plot"][name][...].transpose(1, 2, 0))
        assert_same(plot["unrelated"][...], cube)
        assert_same(plot["r_errors"][...], np.tri(3).T)
        assert plot["data"] == new["entry/detector/counts"] == new["entry/other/data"]
        assert (
            list(plot.attrs["axes"])
            == list(new["entry/other"].attrs["axes"])
            == [".", "x", "angle"]
        )
        found = {name: plot.attrs[f"{name}_indices"].tolist() for name in ("angle", "x", "q", "r")}
        assert found == {"angle": 2, "x": [1], "q": [2, 0], "r": [0, 2]}


def test_fields_that_are_numbered_in_the_old_way_are_renumbered():
    with h5py.File("scan.nxs", "w") as file:
        file["plot/data"] = np.eye(2)
        file["plot"].attrs["NX_class"] = "NXdata"
        file["plot/data"].attrs.update(signal=1)
        file["plot/x"] = np.arange(2)
        file["plot/x"].attrs["axis"] = 1
    assert not tpose.convert("scan.nxs", "out.nxs", "1,0").warnings
    with h5py.File("out.nxs") as file:
        assert file["plot/x"].attrs["axis"] == 2


def test_axes_on_the_signal_itself_follow_it():
    with h5py.File("scan.nxs", "w") as file:
        file["plot/data"] = np.eye(2)
        file["plot"].attrs["NX_class"] = "NXdata"
        file["plot/data"].attrs.update(signal=1, axes="y:x")
    assert not tpose.convert("scan.nxs", "out.nxs").warnings
    with h5py.File("out.nxs") as file:
        assert file["plot/data"].attrs["axes"] == "x:y"


def test_the_axes_of_a_public_nexus_file_follow(corpus):
    tpose.convert(corpus / "hdf5/nexus_example.nxs", "out.nxs", "1,0")
    with h5py.File("out.nxs") as file:
        assert list(file["entry/data"].attrs["axes"]) == ["x", "y"]


def test_a_plot_is_never_left_half_turned(command, refused):
    with h5py.File("scan.nxs", "w") as file:
        for name in ("near", "far"):
            file[f"{name}/data_errors"], file[f"{name}/x"] = np.eye(2, 3), np.arange(3)
            file[name].attrs.update(
                NX_class="NXdata", signal="data", axes=[".", "x"], default_slice=[1, 2]
            )
        file["detector"] = np.eye(2, 3)
        file["near/data"], file["far/data"] = (
            h5py.SoftLink("/detector"),
            h5py.ExternalLink("d.h5", "/d"),
        )
    assert "--exclude far" in refused("scan.nxs", "out.nxs", "-a", "1,0", status=2)
    command("scan.nxs", "out.nxs", "-a", "1,0", "--exclude", "far")
    assert "--rule" in refused("scan.nxs:near/data", "scan.nxs:near/data", "-f", status=2)
    assert "/detector" in command("scan.nxs:near", "near.nxs", "-a", "...").err
    command("scan.nxs", "part.nxs", "--extract", "near/data", "-a", "1,0")
    with h5py.File("part.nxs") as file:
        assert file["near/data"].shape == (3, 2) and list(file["near"]) == ["data", "x"]
        assert file["near"].attrs["default_slice"].tolist() == [2, 1]


def test_fields_that_are_axes_only_by_their_indices_or_only_by_their_places():
    with h5py.File("scan.nxs", "w") as file:
        plot = file.create_group("plot")
        plot["data"], plot["q"], plot["energy"] = np.ones((2, 3, 4)), np.eye(2, 3), np.arange(4)
        plot["unrelated"] = np.arange(4)
        plot.attrs.update(NX_class="NXdata", signal="data", axes=["q", "q", "."])
        plot.attrs.update(energy_indices="2", odd_indices="-1,0")
    report = tpose.convert("scan.nxs", "out.nxs", "2,1,0", extract="plot/data")
    assert "odd_indices" in report.warnings[0]
    with h5py.File("out.nxs") as file:
        assert list(file["plot"]) == ["data", "energy", "q"]
        attrs = file["plot"].attrs
        assert list(attrs["axes"]) == [".", "q", "q"]
        assert (list(attrs["q_indices"]), list(attrs["energy_indices"])) == ([2, 1], [0])
        assert attrs["odd_indices"] == "-1,0"


def test_corrections_follow_their_field_and_come_along_with_it():
    cube = random_array((3, 3, 3))
    corrections = ["data_scaling_factor", "data_offset", "data_weights", "data_mask"]
    with h5py.File("scan.nxs", "w") as file:
        plot = file.create_group("plot")
        plot.update(dict.fromkeys(["data", "sigma", "monitor", *corrections], cube))
        plot.attrs.update(NX_class="NXdata", signal="data", auxiliary_signals=["monitor"])
        plot["data"].attrs["uncertainties"] = "sigma"
    tpose.convert("scan.nxs", "out.nxs", rule="plot/data=1,2,0")
    tpose.convert("scan.nxs", "part.nxs", "1,2,0", extract="plot/data")
    with h5py.File("out.nxs") as file, h5py.File("part.nxs") as part:
        for field in file["plot"].values():
            assert_same(field[...], cube.transpose(1, 2, 0))
        assert set(part["plot"]) == {"data", *corrections}
        assert "auxiliary_signals" not in part["plot"].attrs


def test_older_names_of_axes_follow_and_an_unread_companion_is_refused(refused):
    with h5py.File("scan.nxs", "w") as file:
        for name in ("both", "sas", "far"):
            file[f"{name}/I"] = np.eye(2)
            file[name].attrs.update(NX_class="NXdata", signal="I", axes=["y", "x"])
        file["both/y"] = np.arange(2)
        file["both/y"].attrs["axis"], file["sas"].attrs["I_axes"] = 2, "T,Q"
        file["far/I_errors"] = h5py.ExternalLink("d.h5", "/d")
    assert "--exclude far/I_errors" in refused("scan.nxs", "out.nxs", "--axes", "1,0", status=2)
    tpose.convert("scan.nxs", "out.nxs", "1,0", exclude="far/I_errors")
    with h5py.File("out.nxs") as file:
        assert (file["both/y"].attrs["axis"], file["sas"].attrs["I_axes"]) == (1, "Q,T")
