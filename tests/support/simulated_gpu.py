"""A strict stand-in for the CUDA driver. It proves our side of each call, and nothing of CUDA's.

Work runs only when something waits for it, so a missing wait reads stale memory. New memory is
full of NaN. A call with no current context, a dead handle or freed memory fails the test.
"""

import contextlib
import ctypes
import itertools
import threading
from collections import Counter, deque

import numpy as np
from cuda.bindings import driver

from tests.support.cuda_on_cpu import cpu_kernel

OK = driver.CUresult.CUDA_SUCCESS
NEED_NO_CONTEXT = ("cuInit", "cuDevice", "cuCtxPush")
LEGACY_STREAM = 1


class Marker:
    """A point in a stream."""

    def __init__(self, stream):
        self.stream, self.reached = stream, None


class SimulatedDriver:
    def __init__(self, check_arguments):
        self.name, self.capability, self.capacity = "Simulated GPU", (8, 9), 2**31
        self.calls = Counter()
        self.copied_bytes = self.peak = 0
        self.kernels = {}  # symbol: (source, kernel), filled in as NVRTC compiles
        self.memory, self._make_size_dynamic = {}, deque(maxlen=64)
        self.streams, self.events, self.graphs = {LEGACY_STREAM: deque()}, {}, {}
        self.capturing = {}
        self.refuses = lambda call, arguments: False  # for tests of what follows a failure
        self._functions = {}
        self._check_arguments = check_arguments
        self._lock, self._thread = threading.RLock(), threading.local()
        self._handles, self._clock = itertools.count(16), itertools.count()

    def __getattr__(self, name):
        real = getattr(driver, name)
        if not name.startswith("cu"):
            return real

        def call(*arguments):
            with self._lock:
                if self._check_arguments and not self.calls[name]:
                    # The real bindings convert their arguments before they miss the driver.
                    with contextlib.suppress(RuntimeError):
                        real(*arguments)
                if not name.startswith(NEED_NO_CONTEXT):
                    self.assert_context()
                self.calls[name] += 1
                if self.refuses(name, arguments):
                    return driver.CUresult.CUDA_ERROR_NOT_SUPPORTED, None
                result = getattr(type(self), f"_{name}")(self, *arguments)
            failed = isinstance(result, driver.CUresult)
            values = () if result is None else result if isinstance(result, tuple) else (result,)
            return (result, None) if failed else (OK, *values)

        return call

    def assert_context(self):
        assert vars(self._thread).get("depth"), "this thread has no current context"

    def alive(self):
        return len(self.memory), len(self.streams), len(self.events), len(self.graphs)

    def used(self):
        return sum(size for _, size, pinned in self.memory.values() if not pinned)

    def enqueue(self, stream, work, pointers=()):
        def checked():
            for pointer, (block, size, _) in self._make_size_dynamic:
                assert not any(pointer <= p < pointer + size for p in pointers), "use after free"
                assert block is not None  # held so that its address is not reused
            work()

        with self._lock:
            self.capturing.get(int(stream), self.streams[int(stream)]).append(checked)

    def _reach(self, marker):
        while marker and marker.reached is None:
            self.streams[marker.stream].popleft()()

    def _within(self, pointer, size, pinned):
        return any(
            start <= pointer and pointer + size <= start + length and kind == pinned
            for start, (_, length, kind) in self.memory.items()
        )

    def _allocate(self, size, pinned):
        if not pinned and self.used() + size > self.capacity:
            return driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY
        block = np.full(size + 256, 0xFF, np.uint8)
        pointer = -(-block.ctypes.data // 256) * 256
        self.memory[pointer] = block, size, pinned
        self.peak = max(self.peak, self.used())
        return pointer if pinned else driver.CUdeviceptr(pointer)

    def _free(self, pointer, pinned):
        assert self.memory[pointer][2] == pinned
        self._make_size_dynamic.append((pointer, self.memory.pop(pointer)))

    def _copy(self, target, source, size, stream, upward):
        assert self._within(source, size, pinned=upward)
        assert self._within(target, size, pinned=not upward)
        self.copied_bytes += size
        self.enqueue(stream, lambda: ctypes.memmove(target, source, size), (target, source))

    def _new(self, table, value, kind):
        handle = next(self._handles)
        table[handle] = value
        return kind(handle)

    def _cuInit(self, flags):
        assert flags == 0

    def _cuDeviceGet(self, index):
        return driver.CUdevice(index)

    def _cuDeviceGetName(self, length, device):
        return self.name.encode().ljust(length, b"\0")

    def _cuDeviceGetAttribute(self, attribute, device):
        return self.capability[attribute.name.endswith("MINOR")]

    def _cuDevicePrimaryCtxRetain(self, device):
        return driver.CUcontext(7)

    def _cuCtxPushCurrent(self, context):
        assert int(context) == 7
        self._thread.depth = vars(self._thread).get("depth", 0) + 1

    def _cuCtxPopCurrent(self):
        self._thread.depth -= 1
        return driver.CUcontext(7)

    def _cuMemGetInfo(self):
        return self.capacity - self.used(), self.capacity

    def _cuMemAlloc(self, size):
        return self._allocate(size, pinned=False)

    def _cuMemHostAlloc(self, size, flags):
        return self._allocate(size, pinned=True)

    def _cuMemFree(self, pointer):
        self._free(pointer, pinned=False)

    def _cuMemFreeHost(self, pointer):
        self._free(pointer, pinned=True)

    def _cuMemcpyHtoDAsync(self, target, source, size, stream):
        self._copy(target, source, size, stream, upward=True)

    def _cuMemcpyDtoHAsync(self, target, source, size, stream):
        self._copy(target, source, size, stream, upward=False)

    def _cuPointerGetAttribute(self, attribute, pointer):
        return 0 if self._within(pointer, 1, False) else driver.CUresult.CUDA_ERROR_INVALID_VALUE

    def _cuStreamCreate(self, flags):
        assert flags == driver.CUstream_flags.CU_STREAM_NON_BLOCKING
        return self._new(self.streams, deque(), driver.CUstream)

    def _cuStreamSynchronize(self, stream):
        assert stream not in self.capturing
        while self.streams[stream]:
            self.streams[stream].popleft()()

    def _cuStreamDestroy(self, stream):
        self._cuStreamSynchronize(stream)
        del self.streams[stream]

    def _cuStreamWaitEvent(self, stream, event, flags):
        marker = self.events[int(event)]
        self.enqueue(stream, lambda: self._reach(marker))

    def _cuEventCreate(self, flags):
        return self._new(self.events, None, driver.CUevent)

    def _cuEventRecord(self, event, stream):
        assert int(event) in self.events
        marker = self.events[int(event)] = Marker(stream)
        self.enqueue(stream, lambda: setattr(marker, "reached", next(self._clock)))

    def _cuEventSynchronize(self, event):
        self._reach(self.events[int(event)])

    def _cuEventQuery(self, event):
        marker = self.events[int(event)]
        return driver.CUresult.CUDA_ERROR_NOT_READY if marker and marker.reached is None else None

    def _cuEventElapsedTime(self, start, end):
        return float(self.events[int(end)].reached - self.events[int(start)].reached)

    def _cuEventDestroy(self, event):
        del self.events[int(event)]

    def _cuModuleLoadData(self, cubin):
        assert cubin.startswith(b"\x7fELF")
        return self._new(self._functions, cubin, driver.CUmodule)

    def _cuModuleGetFunction(self, module, symbol):
        assert symbol in self._functions[int(module)]
        return self._new(self._functions, cpu_kernel(*self.kernels[symbol]), driver.CUfunction)

    def _cuLaunchKernel(self, function, x, y, z, block, by, bz, shared, stream, pointers, extra):
        kernel = self._functions[int(function)]
        assert kernel.argument_bytes <= 4096
        address = ctypes.c_uint64.from_address(pointers).value
        arguments = ctypes.string_at(address, kernel.argument_bytes)
        words = np.frombuffer(arguments, np.uint64)
        suspects = words[words > 2**32].tolist()
        self.enqueue(stream, lambda: kernel((x, y, z), block, arguments), suspects)

    def _cuStreamBeginCapture(self, stream, mode):
        assert stream != LEGACY_STREAM
        self.capturing[stream] = []

    def _cuStreamEndCapture(self, stream):
        return self._new(self.graphs, self.capturing.pop(stream), driver.CUgraph)

    def _cuGraphInstantiate(self, graph, flags):
        return self._new(self.graphs, self.graphs[int(graph)], driver.CUgraphExec)

    def _cuGraphLaunch(self, graph, stream):
        self.streams[stream].extend(self.graphs[int(graph)])

    def _cuGraphDestroy(self, graph):
        del self.graphs[int(graph)]

    _cuGraphExecDestroy = _cuGraphDestroy
