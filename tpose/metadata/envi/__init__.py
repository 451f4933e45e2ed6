"""The fields of an ENVI header."""
