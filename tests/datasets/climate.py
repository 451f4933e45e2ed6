"""A small climate record with most of what CF and netCDF allow. Its axes have equal lengths."""

import netCDF4
import numpy as np


def write_record(path, first_day=0, days=4, form="NETCDF4", **changes):
    rng = np.random.default_rng(first_day)
    with netCDF4.Dataset(path, "w", format=form) as file:
        file.title = "a record" if form == "NETCDF4_CLASSIC" else "a r\u00e9cord"
        for name, length in {
            "time": None,
            "level": 2,
            "lat": 4,
            "lon": 4,
            "nv": 2,
            "letters": 3,
        }.items():
            file.createDimension(name, length)

        def add(name, dtype, axes, values, fill=None, **attrs):
            variable = file.createVariable(
                name, dtype, axes, fill_value=fill, zlib=form == "NETCDF4"
            )
            variable.set_auto_maskandscale(False)
            variable[...] = values
            variable.setncatts(attrs | changes.get(name, {}))

        time = np.arange(first_day, first_day + days)
        add(
            "time",
            "f8",
            ["time"],
            time,
            units="days since 2000-01-01",
            calendar="standard",
            bounds="time_bnds",
        )
        add("time_bnds", "f8", ["time", "nv"], time[:, None] + [0, 1])
        add(
            "lat",
            "f4",
            ["lat"],
            np.arange(4) + changes.get("shift", 0),
            units="degrees_north",
            bounds="lat_bnds",
        )
        add("lat_bnds", "f4", ["lat", "nv"], np.arange(8).reshape(4, 2))
        add("lon", "f4", ["lon"], np.arange(4), units="degrees_east")
        add("height", "f8", [], 2.0)
        add("label", "S1", ["lat", "letters"], np.frombuffer(b"abcdefghijkl", "S1").reshape(4, 3))
        packed = rng.integers(-1, 9, (days, 4, 4))
        add(
            "tas",
            "i2",
            ["time", "lat", "lon"],
            packed,
            -1,
            scale_factor=0.5,
            add_offset=270.0,
            units="K",
            coordinates="height",
        )
        add("wind", "f4", ["time", "level", "lat", "lon"], rng.random((days, 2, 4, 4)), np.nan)
        add("count", "i4", ["lon", "lat"], np.arange(16).reshape(4, 4))
    return path
