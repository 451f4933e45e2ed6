"""The CF conventions of netCDF and xarray."""
