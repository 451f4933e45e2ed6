"""Daily files as archives have them, and what xarray makes of them."""

import numpy as np
import xarray as xr

SHAPE = (5, 5)  # equal lengths, so that exchanged axes cannot go unnoticed


def day(number, steps=1, shape=SHAPE, *, packed=True, start="2020-01-01", **time_attrs):
    """An undecoded dataset with its own epoch, packing and history."""
    rng, hours = np.random.default_rng(number), 24.0 * np.arange(steps)
    units = f"hours since {np.datetime64(start) + number}"
    values, attrs = rng.integers(-9, 30000, (steps, *shape), "i2"), {"units": "K"}
    values[0, 0, 1] = -32767
    if packed:
        attrs |= {"scale_factor": 0.01 + number / 1e4, "add_offset": 270.0 + number}
        attrs |= {"_FillValue": np.int16(-32767)}
    time_attrs = {"units": units, "calendar": "standard", "bounds": "time_bnds"} | time_attrs
    return xr.Dataset(
        {
            "tas": (("time", "lat", "lon"), values, attrs),
            "time_bnds": (("time", "nv"), hours[:, None] + [0, 24]),
            "mask": (("lat", "lon"), np.arange(np.prod(shape), dtype="i4").reshape(shape)),
        },
        {
            "time": ("time", (hours + 12).astype("i4"), time_attrs),
            "lat": np.arange(shape[0], dtype="f4"),
            "lon": np.arange(shape[1], dtype="f4") * 2,
        },
        {"history": f"day {number}"},
    )


def save(dataset, path, form="NETCDF4", **encoding):
    if path.endswith(".zarr"):
        dataset.to_zarr(path, encoding=encoding, consolidated=False)
    else:
        dataset.to_netcdf(path, format=form, encoding=encoding)
    return path


def load(path):
    return xr.load_dataset(path, engine="zarr" if path.endswith(".zarr") else "netcdf4")


def joined(paths, dtype="f4"):
    parts = [load(path).transpose("time", "lat", "lon", ...) for path in paths]
    whole = xr.concat(parts, "time", data_vars="minimal", coords="minimal", compat="equals")
    return whole.assign(tas=whole.tas.astype(dtype))


def assert_record(path, wanted, order=("lat", "lon", "time")):
    found = load(path)
    assert found.tas.dims == order and found.tas.dtype == wanted.tas.dtype
    assert found.tas.values.tobytes() == wanted.tas.transpose(*order).values.tobytes()
    xr.testing.assert_equal(found.transpose(*order, ...), wanted.transpose(*order, ...))
