"""Stands in for CuPy. Nothing that is queued on a stream happens until something waits for it.

Device memory is host memory, and kernels run through the shim. Signatures follow CuPy 14.
"""

import ctypes
import math
import threading
import weakref
from collections import deque
from types import SimpleNamespace

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tests.kernels.gpu.host import PROCESSORS

POISON = 0xCD


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"cudaError{status}: from the double")
        self.status = status


class CUDADriverError(RuntimeError):
    pass


class OutOfMemoryError(MemoryError):
    pass


class Machine:
    """The state behind one fake module, which tests set and read."""

    def __init__(self, kernels):
        self.kernels = kernels
        self.devices, self.capacity = 2, 1 << 30
        self.failures = {}  # what to raise, by the name of a call
        self.allocations = weakref.WeakSet()
        self.pool = []  # CuPy's pool keeps memory that queued work may still use
        self.streams = {}
        self.launched = []  # (kernel, stream)
        self.peak = {"device": 0, "pinned": 0}
        self.before_wait = lambda stream: None
        self.lock = threading.RLock()
        self.local = threading.local()

    def call(self, name):
        if name in self.failures:
            raise self.failures[name]

    @property
    def device(self):
        return getattr(self.local, "device", 0)

    def stack(self, name):
        return self.local.__dict__.setdefault(name, [])

    def held(self, kind):
        with self.lock:
            return sum(each.size for each in self.allocations if each.kind == kind)

    def allocate(self, memory, kind, size):
        self.call(kind)
        with self.lock:
            if kind == "device" and self.held(kind) + size > self.capacity:
                raise CUDARuntimeError(2)
            raw = np.full(size + 512, POISON, np.uint8)
            memory.bytes = raw[-raw.ctypes.data % 256 :][:size]
            memory.kind, memory.size, memory.ptr = kind, size, memory.bytes.ctypes.data
            memory.device_id = self.device
            self.allocations.add(memory)
            self.peak[kind] = max(self.peak[kind], self.held(kind))

    def find(self, address, kind="device"):
        with self.lock:
            for each in self.allocations:
                if each.kind == kind and each.ptr <= address < each.ptr + each.size:
                    return each
        return None

    def owner(self, address, stream, nbytes=1):
        memory = self.find(address)
        assert memory is not None, "device memory was used after it was freed"
        assert address + nbytes <= memory.ptr + memory.size
        assert memory.device_id == stream.home, "memory of another device"
        return memory

    @property
    def pending(self):
        return sum(len(stream.queue) for stream in self.streams.values())


def host_bytes(address, nbytes):
    interface = {"data": (address, False), "shape": (nbytes,), "typestr": "|u1", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def make_cupy(machine):
    class Device:
        def __init__(self, device=None):
            self.id = machine.device if device is None else device
            self.attributes = {"MultiProcessorCount": PROCESSORS, "L2CacheSize": 1 << 12}

        def __enter__(self):
            machine.stack("devices").append(machine.device)
            machine.local.device = self.id

        def __exit__(self, *_):
            machine.local.device = machine.stack("devices").pop()

        def synchronize(self):
            for stream in list(machine.streams.values()):
                if stream.home == self.id:
                    stream.synchronize()

    class Stream:
        def __init__(self, null=False, non_blocking=False):
            self.home, self.queue, self.finished = machine.device, deque(), 0
            with machine.lock:
                self.ptr = len(machine.streams) + 1
                machine.streams[self.ptr] = self

        @staticmethod
        def from_external(stream):
            version, handle = stream.__cuda_stream__()
            assert version == 0
            return machine.streams[handle]

        def __enter__(self):
            assert self.home == machine.device, "a stream of another device"
            machine.stack(f"streams{self.home}").append(self)
            return self

        def __exit__(self, *_):
            machine.stack(f"streams{self.home}").pop()

        def run_until(self, mark):
            machine.before_wait(self)
            with machine.lock:
                while self.finished < mark:
                    self.finished += 1
                    self.queue.popleft()()

        def synchronize(self):
            self.run_until(self.finished + len(self.queue))

    def get_current_stream():
        return (machine.stack(f"streams{machine.device}") or [defaults[machine.device]])[-1]

    class Event:
        def __init__(self, block=False, disable_timing=False):
            self.stream = None

        def record(self, stream=None):
            self.stream = stream or get_current_stream()
            self.mark = self.stream.finished + len(self.stream.queue)

        def synchronize(self):
            if self.stream:
                self.stream.run_until(self.mark)

    class Memory:
        def __init__(self, size):
            machine.allocate(self, "device", size)

    class PinnedMemory:
        def __init__(self, size, flags=0):
            machine.allocate(self, "pinned", size)

    def pinned_memory_pointer(mem, offset):
        buffer = (ctypes.c_byte * (mem.size - offset)).from_address(mem.ptr + offset)
        buffer.mem = mem
        return buffer

    def memcpy_async(dst, src, size, kind, stream):
        stream = machine.streams[stream]
        machine.call("upload" if kind == 1 else "download")
        host, device = (src, dst) if kind == 1 else (dst, src)
        pinned = machine.find(host, "pinned") is not None
        # Pageable memory is staged before the call returns, but may arrive later.
        staged = host_bytes(src, size).copy() if kind == 1 and not pinned else None

        def copy():
            machine.owner(device, stream, size)
            assert not pinned or machine.find(host + size - 1, "pinned"), "pinned memory was freed"
            host_bytes(dst, size)[:] = host_bytes(src, size) if staged is None else staged

        stream.queue.append(copy)

    class RawKernel:
        def __init__(self, code, name, options=()):
            assert f"KERNEL({name}," in code
            self.name = name

        def compile(self):
            machine.call("compile")

        def __call__(self, grid, block, args):
            machine.call("launch")
            stream, (*addresses, nest) = get_current_stream(), args
            assert [type(each) for each in (*addresses, *grid, *block)] == [np.uint64] * 3 + [
                int
            ] * 2
            assert nest.size == 1
            source, target, table = map(int, addresses)
            machine.launched.append((self.name, stream))

            def launch():
                bounds = [byte_bounds(machine.owner(at, stream).bytes) for at in (source, target)]
                if table:
                    assert (machine.owner(table, stream).bytes[:8] != POISON).all(), "no table yet"
                machine.kernels.launch(
                    self.name, *grid, *block, (source, target, table, nest), bounds
                )

            stream.queue.append(launch)

    class ndarray:
        def __init__(self, values, device):
            self.values, self.device = values, device
            self.data = SimpleNamespace(ptr=values.ctypes.data)
            for name in ("shape", "strides", "dtype", "itemsize", "nbytes", "flags"):
                setattr(self, name, getattr(values, name))

        def __getitem__(self, index):
            return ndarray(self.values[index], self.device)

        def transpose(self, axes):
            return ndarray(self.values.transpose(axes), self.device)

        def reshape(self, shape):
            return ndarray(self.values.reshape(shape), self.device)

        def view(self, dtype):
            return ndarray(self.values.view(dtype), self.device)

        def get(self):
            get_current_stream().synchronize()
            return self.values.copy()

        def __dlpack_device__(self):
            return 2, self.device.id

        def __dlpack__(self, **_):
            return self

    def empty(shape, dtype=float):
        try:
            memory = Memory(-(-(math.prod(shape) * np.dtype(dtype).itemsize + 1) // 512) * 512)
        except CUDARuntimeError:
            raise OutOfMemoryError("Out of memory allocating") from None
        machine.pool.append(memory)
        return ndarray(np.ndarray(shape, dtype, memory.bytes), Device())

    def copyto(dst, src):
        get_current_stream().queue.append(lambda: np.copyto(dst.values, src.values))

    def asarray(array):
        result = empty(array.shape, array.dtype)
        copyto(result, SimpleNamespace(values=array.copy()))
        return result

    def get_device_count():
        machine.call("count")
        return machine.devices

    defaults = []
    for number in range(machine.devices):
        with Device(number):
            defaults.append(Stream(null=True))

    runtime = SimpleNamespace(
        CUDARuntimeError=CUDARuntimeError,
        getDeviceCount=get_device_count,
        getDeviceProperties=lambda device: {"name": b"the test double"},
        memGetInfo=lambda: (machine.capacity - machine.held("device"), machine.capacity),
        memcpyAsync=memcpy_async,
        memcpyHostToDevice=1,
        memcpyDeviceToHost=2,
        hostAllocPortable=1,
    )
    cuda = SimpleNamespace(
        runtime=runtime,
        driver=SimpleNamespace(CUDADriverError=CUDADriverError),
        memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
        get_current_stream=get_current_stream,
        get_elapsed_time=lambda start_event, end_event: float(end_event.mark - start_event.mark),
        Device=Device,
        Stream=Stream,
        Event=Event,
        Memory=Memory,
        PinnedMemory=PinnedMemory,
        PinnedMemoryPointer=pinned_memory_pointer,
    )
    return SimpleNamespace(
        cuda=cuda,
        RawKernel=RawKernel,
        ndarray=ndarray,
        empty=empty,
        asarray=asarray,
        copyto=copyto,
        from_dlpack=lambda array: array.__dlpack__(stream=get_current_stream().ptr),
    )
