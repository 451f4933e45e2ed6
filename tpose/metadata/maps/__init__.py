"""What GeoTIFF, ENVI and CF's grid mappings share: a grid on a map, and the map's CRS."""
