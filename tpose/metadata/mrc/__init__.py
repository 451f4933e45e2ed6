"""The fields of an MRC header."""
