"""A stand-in for the few parts of PyTorch that tpose and its tests use.

PyTorch links CUDA's runtime itself, so the simulator cannot carry it. The tests that use this
stand-in run unchanged against the real PyTorch on a GPU. Like PyTorch, it has an allocator and a
current stream that are not CuPy's.
"""

import contextlib
import math
from types import SimpleNamespace

import numpy as np


def make_torch(cupy):
    allocations = []

    class Stream:
        def __init__(self, inner=None):
            self.inner = inner or cupy.cuda.Stream(non_blocking=True)
            self.cuda_stream = self.inner.ptr

    streams = [Stream(cupy.cuda.Stream.null)]

    @contextlib.contextmanager
    def use_stream(stream):
        streams.append(stream)
        yield
        streams.pop()

    class Tensor:
        is_cuda, layout = True, "strided"
        requires_grad = is_quantized = is_nested = conjugated = False

        def __init__(self, array):
            self.array, self._version = array, 0
            self.shape, self.dtype, self.itemsize = array.shape, array.dtype, array.itemsize

        def __dlpack_device__(self):
            return 2, self.get_device()

        def __getitem__(self, index):
            return Tensor(self.array[index])

        def get_device(self):
            return self.array.data.device_id

        def data_ptr(self):
            return self.array.data.ptr

        def numel(self):
            return self.array.size

        def stride(self):
            return tuple(stride // self.itemsize for stride in self.array.strides)

        def is_neg(self):
            return False

        def is_conj(self):
            return self.conjugated

        def conj(self):
            return self.altered(conjugated=True)

        def requires_grad_(self):
            return self.altered(requires_grad=True)

        def to_sparse(self):
            return self.altered(layout="sparse_coo")

        def altered(self, **flags):
            tensor = Tensor(self.array)
            vars(tensor).update(flags)
            return tensor

        def expand(self, shape):
            return Tensor(cupy.broadcast_to(self.array, shape))

        def view(self, dtype):
            return Tensor(self.array.view(dtype))

        def new_empty(self, shape):
            return empty(shape, self.dtype)

        def cpu(self):
            return SimpleNamespace(numpy=lambda: self.array.get(streams[-1].inner))

    def empty(shape, dtype):
        allocations.append(cupy.cuda.Memory(math.prod(shape) * dtype.itemsize))
        return Tensor(cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(allocations[-1], 0)))

    def upload(array):
        tensor = empty(array.shape, array.dtype)
        tensor.array.set(array, streams[-1].inner)
        return tensor

    def increment_version(tensor):
        tensor._version += 1

    return SimpleNamespace(
        Tensor=Tensor,
        strided="strided",
        int16=np.dtype("i2"),
        bfloat16=np.dtype("f2"),
        from_numpy=lambda array: SimpleNamespace(cuda=lambda: upload(array)),
        autograd=SimpleNamespace(graph=SimpleNamespace(increment_version=increment_version)),
        cuda=SimpleNamespace(
            is_available=lambda: True,
            Stream=Stream,
            stream=use_stream,
            default_stream=lambda: streams[0],
            current_stream=lambda device=None: streams[-1],
            memory_allocated=lambda: sum(memory.size for memory in allocations),
        ),
    )
