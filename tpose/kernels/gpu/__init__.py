"""The GPU back end: CUDA kernels, their launch geometry, and the CuPy calls that run them.

    arrays, libraries   `tpose.transpose` for arrays of CuPy, PyTorch and other libraries
    streaming           blocks of a file, taken to the device and back
    device              one GPU: its context, memory, compiled kernels and errors
    geometry            from shapes and strides to kernel launches, with no GPU needed
    nest, boxes, table, banks, variants   the parts of a launch
    kernels.cu          the kernels

An *item* is an element of the array. A *unit* is the largest power of two of bytes, up to 16,
that the kernels can move as one piece. A *word* is what a thread loads or stores at once: a unit,
or four bytes that hold several units. A *tile* is the box of units that a thread block moves.
"""
