"""TIFF's tags that say where a pixel lies and what it means, in whichever file they are found."""
