"""OME-Zarr 0.4 and 0.5: axes, transformations and label images follow the pixels."""
