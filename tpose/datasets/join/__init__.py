"""Several sources as one, for `--stack` and `--concat`."""
