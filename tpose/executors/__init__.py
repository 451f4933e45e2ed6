"""Where the passes of a job run: on this machine's threads, or on a Dask cluster."""
