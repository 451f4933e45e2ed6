"""Chooses blocks and passes. Integers in, a frozen plan out; no I/O."""
