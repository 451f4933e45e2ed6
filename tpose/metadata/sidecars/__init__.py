"""The content of the files beside a source that describe its axes (see `core/sidecar.py`)."""
