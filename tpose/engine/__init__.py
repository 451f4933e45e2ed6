"""Runs planned passes: threads, buffers and scratch. It knows no formats and no metadata."""
