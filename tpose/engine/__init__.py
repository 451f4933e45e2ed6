"""Runs plans: threads, buffers and scratch. It sees no paths of arrays, and no conventions."""
