"""Lazy arrays, and the few ways to combine them."""
