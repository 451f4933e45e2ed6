"""What the flavours of TIFF say about an image. `ome/xml.py` and `geotiff` have two more."""
