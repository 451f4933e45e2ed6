"""NeXus, the layout of HDF5 files from neutron and X-ray facilities."""
