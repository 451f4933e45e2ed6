"""The GPU back end: CUDA kernels, their geometry, and the CuPy calls that run them."""
