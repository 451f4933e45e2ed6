"""Metadata that no convention knows, but that seems to describe axes."""
