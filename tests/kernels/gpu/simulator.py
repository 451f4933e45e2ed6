"""A simulated CUDA API under the real CuPy, for machines that have no GPU.

CuPy 14.3 calls CUDA through the function pointers that `cuda.bindings` exports as capsules.
`install` replaces those capsules with the methods of `Cuda` below, which have CUDA's names and
arguments. Everything above them is real: CuPy, its memory pools, and NVRTC.

Device memory is host memory, and tpose's kernels run on the host through `shim.h`. The kernels
that CuPy itself generates are compiled and launched, but do nothing.

Where CUDA leaves a choice, the simulator takes the one that exposes mistakes:

- Work that is queued on a stream does not happen until something waits for it.
- `cudaFree` waits for nothing, so queued work that uses the memory afterwards is a fault.
- New memory is filled with `POISON`.
- A thread with no context falls back on the device that it last gave to `cudaSetDevice`.

It checks how tpose uses CuPy and CUDA. It says nothing about the speed of a GPU.
"""

import ctypes
import importlib.metadata
import itertools
import mmap
import os
import sys
import threading
import time
import traceback
from collections import deque
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_uint
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tests.kernels.gpu import host
from tpose.kernels.gpu.nest import NEST

POISON = 0xCD
DEVICES = 2
OUT_OF_MEMORY, NO_DRIVER, NO_DEVICE, NOT_READY, ILLEGAL_ADDRESS = 2, 35, 100, 600, 700

_LARGEST_POISONED = 64 << 20  # larger allocations stay untouched, so that they take no memory
_DEFAULT_STREAMS = (0, 1)  # the null handle, and cudaStreamLegacy
_NON_BLOCKING = 1
_HOST_TO_DEVICE, _DEVICE_TO_HOST, _DEVICE_TO_DEVICE = 1, 2, 3
_CUDA_VERSION = 12090
# By cudaDeviceAttr: multiprocessors, the L2 cache's bytes, and compute capability 9.0.
_ATTRIBUTES = {16: host.PROCESSORS, 38: 1 << 12, 75: 9, 76: 0}
_TEXTS = ctypes.create_string_buffer(b"cudaErrorSimulated"), ctypes.create_string_buffer(b"made up")

address = c_size_t  # a pointer or a handle, as an integer
out_address, out_int = POINTER(c_size_t), POINTER(c_int)


class Status(Exception):
    """Makes the call that raises it return this error code."""


class Allocation(NamedTuple):
    kind: str  # "device" or "pinned"
    device: int
    start: int
    size: int
    mapping: mmap.mmap


@dataclass(eq=False)
class Stream:
    device: int
    blocking: bool  # whether it takes turns with the device's default stream
    queue: deque = field(default_factory=deque)
    finished: int = 0

    @property
    def end(self):
        return self.finished + len(self.queue)


@dataclass
class Event:
    stream: Stream | None = None
    mark: int = 0
    seconds: float = 0.0


def api(*argument_types, returns=c_int):
    """Marks a method as the CUDA function of that name."""

    def mark(method):
        method.prototype = ctypes.CFUNCTYPE(returns, *argument_types)
        return method

    return mark


def host_bytes(start, nbytes):
    return np.frombuffer((ctypes.c_char * nbytes).from_address(start), np.uint8)


class Cuda:
    """The state of a machine with two GPUs, which tests set and read."""

    def __init__(self):
        self.lock = threading.RLock()
        self.thread = threading.local()
        self.handles = itertools.count(0x1000)
        self.allocations, self.events, self.functions = {}, {}, {}
        self.defaults = [Stream(device, blocking=True) for device in range(DEVICES)]
        self.streams = {}
        self.reset()

    def reset(self):
        """Forget the settings and the records of the last test."""
        self.capacity = 8 << 30
        self.failures = {}  # the error code to return, by the name of a function
        self.before_wait = lambda stream: None
        self.faults = []  # misuses of CUDA, which would crash or corrupt on a GPU
        self.launched = []  # (kernel name, stream)
        self.contexts = set()  # the devices on which a context was needed
        self.peak = {"device": 0, "pinned": 0}

    def held(self, kind):
        return sum(each.size for each in list(self.allocations.values()) if each.kind == kind)

    @property
    def pending(self):
        return sum(len(stream.queue) for stream in self.all_streams())

    def all_streams(self):
        return [*self.defaults, *self.streams.values()]

    def drain(self):
        for stream in self.all_streams():
            self.wait(stream, stream.end)

    def discard_queued_work(self):
        """For a test that leaves out a wait on purpose."""
        for stream in self.all_streams():
            stream.finished = stream.end
            stream.queue.clear()

    # Devices and contexts. The handle of a device's primary context is its number plus one.

    @property
    def device(self):
        context = getattr(self.thread, "context", 0)
        return context - 1 if context else getattr(self.thread, "last_set", 0)

    def need_context(self):
        """Like most of the runtime's functions, open a context if the thread has none."""
        self.thread.context = self.device + 1
        self.contexts.add(self.device)
        return self.device

    @api(out_int)
    def cudaGetDeviceCount(self, count):
        count[0] = DEVICES

    @api(out_int)
    def cudaGetDevice(self, device):
        device[0] = self.device

    @api(c_int)
    def cudaSetDevice(self, device):
        assert 0 <= device < DEVICES
        self.thread.last_set, self.thread.context = device, 0
        self.need_context()

    @api(out_address)
    def cuCtxGetCurrent(self, context):
        context[0] = getattr(self.thread, "context", 0)

    @api(address)
    def cuCtxSetCurrent(self, context):
        assert 0 <= context <= DEVICES
        self.thread.context = context

    @api(out_int, c_int, c_int)
    def cudaDeviceGetAttribute(self, value, attribute, device):
        value[0] = _ATTRIBUTES.get(attribute, 0)

    @api(address, c_int)
    def cudaGetDeviceProperties(self, properties, device):
        name = b"a simulated GPU\0"  # the first field
        ctypes.memmove(properties, name, len(name))

    @api(out_int)
    def cudaDriverGetVersion(self, version):
        version[0] = _CUDA_VERSION

    @api(out_int)
    def cudaRuntimeGetVersion(self, version):
        version[0] = _CUDA_VERSION

    @api()
    def cudaGetLastError(self):
        return 0

    @api(c_int, returns=address)
    def cudaGetErrorName(self, status):
        return ctypes.addressof(_TEXTS[0])

    @api(c_int, returns=address)
    def cudaGetErrorString(self, status):
        return ctypes.addressof(_TEXTS[1])

    @api(c_int, out_address)
    def cuGetErrorName(self, status, text):
        text[0] = self.cudaGetErrorName(status)

    @api(c_int, out_address)
    def cuGetErrorString(self, status, text):
        text[0] = self.cudaGetErrorString(status)

    # Memory

    def allocate(self, kind, size):
        device = self.need_context()
        with self.lock:
            if kind == "device" and self.held(kind) + size > self.capacity:
                raise Status(OUT_OF_MEMORY)
            mapping = host.sparse_memory(size)
            memory = np.frombuffer(mapping, np.uint8)
            if size <= _LARGEST_POISONED:
                memory[:] = POISON
            start = memory.ctypes.data
            self.allocations[start] = Allocation(kind, device, start, size, mapping)
            self.peak[kind] = max(self.peak[kind], self.held(kind))
        return start

    def find(self, start):
        """The allocation that holds an address, if one does."""
        every = list(self.allocations.values())
        return next((each for each in every if 0 <= start - each.start < each.size), None)

    def check_on_device(self, start, stream, nbytes=1):
        found = self.find(start)
        assert found is not None, "device memory was used after it was freed"
        assert found.kind == "device", "host memory was given as device memory"
        assert start + nbytes <= found.start + found.size, "past the end of an allocation"
        assert found.device == stream.device, "memory of another device"
        return found

    @api(out_address, c_size_t)
    def cudaMalloc(self, start, size):
        start[0] = self.allocate("device", size)

    @api(out_address, c_size_t, c_uint)
    def cudaHostAlloc(self, start, size, flags):
        start[0] = self.allocate("pinned", size)

    @api(address)
    def cudaFree(self, start):
        self.need_context()
        assert self.allocations.pop(start).kind == "device"

    @api(address)
    def cudaFreeHost(self, start):
        self.need_context()
        assert self.allocations.pop(start).kind == "pinned"

    @api(out_address, out_address)
    def cudaMemGetInfo(self, free, total):
        self.need_context()
        free[0], total[0] = max(0, self.capacity - self.held("device")), self.capacity

    @api(out_int, address)
    def cudaPointerGetAttributes(self, attributes, start):
        found = self.find(start)
        attributes[0] = {"pinned": 1, "device": 2}[found.kind] if found else 0  # cudaMemoryType
        attributes[1] = found.device if found else -2

    @api(address, address, c_size_t, c_int, address)
    def cudaMemcpyAsync(self, target, source, nbytes, kind, handle):
        stream = self.stream(handle)
        if not nbytes:
            return
        on_device = {
            _HOST_TO_DEVICE: [target],
            _DEVICE_TO_HOST: [source],
            _DEVICE_TO_DEVICE: [source, target],
        }.get(kind) or [at for at in (source, target) if self.kind_at(at) == "device"]
        pinned = [at for at in (source, target) if self.kind_at(at) == "pinned"]
        values = host_bytes(source, nbytes)
        if not self.find(source):  # pageable memory is staged before the call returns
            values = values.copy()

        def copy():
            for start in on_device:
                self.check_on_device(start, stream, nbytes)
            for start in pinned:
                assert self.kind_at(start + nbytes - 1) == "pinned", "pinned memory was freed"
            host_bytes(target, nbytes)[:] = values

        self.enqueue(stream, copy)

    def kind_at(self, start):
        found = self.find(start)
        return found.kind if found else "pageable"

    @api(address, address, c_size_t, c_int)
    def cudaMemcpy(self, target, source, nbytes, kind):
        self.cudaMemcpyAsync(target, source, nbytes, kind, 0)
        self.cudaStreamSynchronize(0)

    @api(address, c_int, c_size_t, address)
    def cudaMemsetAsync(self, start, value, nbytes, handle):
        stream = self.stream(handle)

        def fill():
            self.check_on_device(start, stream, nbytes)
            ctypes.memset(start, value, nbytes)

        self.enqueue(stream, fill)

    # Streams and events

    def stream(self, handle):
        device = self.need_context()
        stream = self.defaults[device] if handle in _DEFAULT_STREAMS else self.streams[handle]
        assert stream.device == device, "a stream of another device"
        return stream

    def enqueue(self, stream, work):
        """The default stream waits for a device's blocking streams, and they wait for it."""
        with self.lock:
            default = self.defaults[stream.device]
            rivals = self.all_streams() if stream is default else [default] * stream.blocking
            for rival in rivals:
                ordered = rival.blocking and rival.device == stream.device
                if ordered and rival.queue and rival is not stream:
                    self.queue_wait(stream, rival, rival.end)
            stream.queue.append(work)

    def queue_wait(self, stream, other, mark):
        stream.queue.append(lambda: self.run_until(other, mark))

    def run_until(self, stream, mark):
        with self.lock:
            while stream.finished < mark:
                stream.finished += 1
                stream.queue.popleft()()

    def wait(self, stream, mark):
        self.before_wait(stream)
        self.run_until(stream, mark)

    @api(out_address, c_uint, c_int)
    def cudaStreamCreateWithPriority(self, handle, flags, priority):
        handle[0] = next(self.handles)
        self.streams[handle[0]] = Stream(self.need_context(), not flags & _NON_BLOCKING)

    @api(address)
    def cudaStreamDestroy(self, handle):
        self.need_context()
        if not self.streams[handle].queue:  # otherwise its work is still to be done
            del self.streams[handle]

    @api(address, out_int)
    def cudaStreamIsCapturing(self, handle, status):
        status[0] = 0

    @api(address)
    def cudaStreamSynchronize(self, handle):
        stream = self.stream(handle)
        self.wait(stream, stream.end)

    @api()
    def cudaDeviceSynchronize(self):
        device = self.need_context()
        for stream in self.all_streams():
            if stream.device == device:
                self.wait(stream, stream.end)

    @api(address, address, c_uint)
    def cudaStreamWaitEvent(self, handle, event, flags):
        if recorded := self.events[event].stream:
            self.queue_wait(self.stream(handle), recorded, self.events[event].mark)

    @api(out_address, c_uint)
    def cudaEventCreateWithFlags(self, handle, flags):
        self.need_context()
        handle[0] = next(self.handles)
        self.events[handle[0]] = Event()

    @api(address)
    def cudaEventDestroy(self, handle):
        self.need_context()
        del self.events[handle]

    @api(address, address)
    def cudaEventRecord(self, handle, stream):
        event = self.events[handle]
        with self.lock:
            event.stream = self.stream(stream)
            self.enqueue(event.stream, lambda: setattr(event, "seconds", time.perf_counter()))
            event.mark = event.stream.end

    @api(address)
    def cudaEventQuery(self, handle):
        event = self.events[handle]
        return NOT_READY if event.stream and event.stream.finished < event.mark else 0

    @api(address)
    def cudaEventSynchronize(self, handle):
        if (event := self.events[handle]).stream:
            self.wait(event.stream, event.mark)

    @api(POINTER(c_float), address, address)
    def cudaEventElapsedTime(self, milliseconds, start, end):
        milliseconds[0] = 1e3 * (self.events[end].seconds - self.events[start].seconds)
        return self.cudaEventQuery(start) or self.cudaEventQuery(end)

    # Kernels

    @api(out_address, address)
    def cuModuleLoadData(self, module, image):
        assert ctypes.string_at(image, 4) == b"\x7fELF", "not machine code"
        assert self.thread.context, "the driver's functions open no context"
        module[0] = self.thread.context

    @api(address)
    def cuModuleUnload(self, module):
        return 0

    @api(out_address, address, c_char_p)
    def cuModuleGetFunction(self, handle, module, name):
        handle[0] = next(self.handles)
        self.functions[handle[0]] = name.decode(), module

    @api(address, *[c_uint] * 7, address, out_address, address)
    def cuLaunchKernel(self, function, *settings):
        *sizes, shared_bytes, handle, arguments, _ = settings
        name, context = self.functions[function]
        assert self.thread.context == context, "a kernel of another context"
        stream = self.stream(handle)
        self.launched.append((name, stream))
        if not name.startswith("tpose_"):
            return
        blocks, threads = sizes[0], sizes[3]
        assert (*sizes, shared_bytes) == (blocks, 1, 1, threads, 1, 1, 0)
        source, target, table = (c_size_t.from_address(arguments[n]).value for n in range(3))
        nest = host_bytes(arguments[3], NEST.itemsize).copy()

        def run():
            found = [self.check_on_device(start, stream) for start in (source, target)]
            if table:
                self.check_on_device(table, stream)
                assert (host_bytes(table, 8) != POISON).all(), "the table has not arrived yet"
            bounds = [(each.start, each.start + each.size) for each in found]
            host.all_kernels().launch(name, blocks, threads, (source, target, table, nest), bounds)

        self.enqueue(stream, run)

    def call(self, name, *arguments):
        """Run one function for CuPy. An exception cannot cross C, so a fault is recorded."""
        try:
            return self.failures.get(name) or getattr(self, name)(*arguments) or 0
        except Status as status:
            return status.args[0]
        except Exception:
            self.faults.append(traceback.format_exc())
            print(self.faults[-1], file=sys.stderr)
            return ILLEGAL_ADDRESS


installed = None
"""The simulated machine, once `install` has run."""


def is_possible():
    """Whether there is a CuPy that the simulator can carry, and a compiler for the kernels."""
    for name in ("cupy-cuda12x", "cupy-cuda13x"):
        try:
            needs = importlib.metadata.requires(name)
        except importlib.metadata.PackageNotFoundError:
            continue
        # Up to 14.2, CuPy has CUDA's runtime linked in, where nothing can take its place.
        return bool(host.COMPILER) and any(need.startswith("cuda-bindings") for need in needs)
    return False


def install(instant=False):
    """Put the simulator under CuPy, which must not have been imported yet.

    With `instant`, launches and copies do nothing and take no time, so that a timing holds only
    what Python and CuPy spend.
    """
    global installed
    os.environ.setdefault("CUPY_CACHE_DIR", str(host.CACHE / "cupy"))
    installed = cuda = Cuda()
    for name, method in vars(Cuda).items():
        if hasattr(method, "prototype"):

            def function(*arguments, name=name, is_finalizing=sys.is_finalizing):
                # CuPy frees its memory while the interpreter is taking this module apart.
                return 0 if is_finalizing() else cuda.call(name, *arguments)

            replace(name, method.prototype(function))
    if instant:
        _make_instant()
    return cuda


def _make_instant():
    """Replace the functions on a launch's path with compiled ones that only report success."""
    from numba import cfunc

    @cfunc("int32(CPointer(int32))")
    def get_device(device):
        device[0] = 0
        return 0

    succeed = cfunc("int32()")(lambda: 0)  # in C, a function may ignore its arguments
    installed.compiled = get_device, succeed  # these objects own the machine code
    replace("cudaGetDevice", get_device.ctypes)
    for name in ("cudaSetDevice", "cuLaunchKernel", "cudaMemcpyAsync"):
        replace(name, succeed.ctypes)


def replace(name, function):
    """Export a ctypes function from `cuda.bindings` in place of the CUDA function `name`."""
    from cuda.bindings import cydriver, cyruntime

    get_name = ctypes.PYFUNCTYPE(address, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, address, address)(
        ("PyCapsule_New", ctypes.pythonapi)
    )
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(function))  # CuPy may call it until the very end
    exports = (cyruntime if name.startswith("cuda") else cydriver).__pyx_capi__
    # A capsule's name is the function's C signature, which Cython checks when CuPy is imported.
    exports[name] = new_capsule(ctypes.cast(function, ctypes.c_void_p), get_name(exports[name]), 0)
