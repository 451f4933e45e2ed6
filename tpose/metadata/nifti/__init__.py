"""The fields of a NIfTI header."""
