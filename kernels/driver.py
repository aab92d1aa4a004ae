"""The few CUDA driver calls that lfrt makes, in a GPU's primary context."""

import ctypes
import math
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from lfrt.core.arrays import Array, DeviceArray
from lfrt.core.errors import Error, OutOfMemoryError, require
from lfrt.kernels.compiler import compile_kernel
from lfrt.kernels.launcher import BLOCK, Launch

# Held by whoever captures a graph or synchronises the whole device: CUDA forbids both at once.
CAPTURE_LOCK = threading.RLock()
OLDEST_CUDA = 12


def _ask_driver(function: str) -> int:
    """Asks the driver itself, so the answer is the same with no CUDA package installed."""
    try:
        library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return 0
    answer = ctypes.c_int()
    failed = library.cuInit(0) or getattr(library, function)(ctypes.byref(answer))
    return 0 if failed else answer.value


def gpu_count() -> int:
    return _ask_driver("cuDeviceGetCount")


def driver_cuda() -> int:
    """The major CUDA version of the driver, or 0 without one."""
    return _ask_driver("cuDriverGetVersion") // 1000


def extra_for(extra: str) -> str:
    """The variant of `cuda`, `tensorrt` or `tensorrt-rtx` that suits this machine's driver."""
    if driver_cuda() != OLDEST_CUDA:
        return extra
    return "cuda12" if extra == "cuda" else f"{extra}-cuda12"


def bindings() -> Any:
    driver = driver_cuda()
    extra = extra_for("cuda")
    if 0 < driver < OLDEST_CUDA:
        raise Error(f"The NVIDIA driver is for CUDA {driver}. Update it to CUDA 12 or later.")
    installed = int(require("cuda.bindings", extra, "A GPU back end").__version__.split(".")[0])
    if 0 < driver < installed:
        raise Error(
            f"The NVIDIA driver is for CUDA {driver}, but cuda-bindings is for CUDA {installed}. "
            f"Run `pip install '.[{extra}]'` in the lfrt checkout."
        )
    return require("cuda.bindings.driver", extra, "A GPU back end")


@cache
def open_gpu(index: int) -> "Gpu":
    """The process's one handle on that GPU. Compiled kernels stay loaded in it."""
    count = gpu_count()
    if index >= count:
        found = f"only {count} GPU(s)" if count else "no NVIDIA driver or GPU"
        raise Error(f"Device cuda:{index} is not there: this machine has {found}. Choose another.")
    return Gpu(index)


class Allocation:
    """Memory that is freed by `release`, or else when the last array over it goes."""

    def __init__(self, gpu: "Gpu", pointer: int, free: str) -> None:
        self.pointer = pointer
        self.release = weakref.finalize(self, gpu.destroy, free, pointer)
        self.release.atexit = False


class Gpu:
    """Every method but `destroy` must be called inside `with gpu.current()`."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.api = bindings()
        self.call("cuInit", 0)
        device = self.call("cuDeviceGet", index)
        self.name: str = self.call("cuDeviceGetName", 256, device).split(b"\0")[0].decode()
        attribute = self.api.CUdevice_attribute
        major, minor = (
            self.call("cuDeviceGetAttribute", which, device)
            for which in (
                attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        self.architecture: int = 10 * major + minor
        self._context = self.call("cuDevicePrimaryCtxRetain", device)
        self._functions: dict[str, Any] = {}

    def call(self, function: str, *arguments: object) -> Any:
        status, *results = getattr(self.api, function)(*arguments)
        if status == self.api.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise OutOfMemoryError(f"cuda:{self.index} is out of memory.")
        if status != self.api.CUresult.CUDA_SUCCESS:
            raise Error(f"{function} failed with {status.name}. Run `lfrt doctor`.")
        return results[0] if len(results) == 1 else results

    @contextmanager
    def current(self) -> Iterator[None]:
        """Lend the context to this thread, and give the thread back whatever it had."""
        self.call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self.call("cuCtxPopCurrent")

    def destroy(self, function: str, handle: object) -> None:
        with self.current():
            self.call(function, handle)

    def free_memory(self) -> int:
        return int(self.call("cuMemGetInfo")[0])

    def empty(self, shape: Sequence[int], dtype: DTypeLike, *, pinned: bool = False) -> DeviceArray:
        """Pinned memory is on the host, and both sides reach it at the same address."""
        size = max(1, math.prod(shape) * np.dtype(dtype).itemsize)
        if pinned:
            pointer = int(self.call("cuMemHostAlloc", size, self.api.CU_MEMHOSTALLOC_DEVICEMAP))
        else:
            pointer = int(self.call("cuMemAlloc", size))
        owner = Allocation(self, pointer, "cuMemFreeHost" if pinned else "cuMemFree")
        return DeviceArray.at(pointer, shape, dtype, owner=owner)

    def holder_of(self, pointer: int) -> int:
        """The index of the GPU that an address is on."""
        ordinal = self.api.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        return int(self.call("cuPointerGetAttribute", ordinal, pointer))

    def new_stream(self) -> int:
        return int(self.call("cuStreamCreate", self.api.CUstream_flags.CU_STREAM_NON_BLOCKING))

    def new_event(self) -> Any:
        return self.call("cuEventCreate", self.api.CUevent_flags.CU_EVENT_DEFAULT)

    def order(self, first: int, then: int, event: object) -> None:
        """Make what `then` does from now on wait for what `first` has been given so far."""
        self.call("cuEventRecord", event, first)
        self.call("cuStreamWaitEvent", then, event, 0)

    def launch(self, launch: Launch, stream: int) -> None:
        if launch.kernel not in self._functions:
            compiled = compile_kernel(launch.source, launch.kernel, self.architecture)
            module = self.call("cuModuleLoadData", compiled.cubin)
            self._functions[launch.kernel] = self.call(
                "cuModuleGetFunction", module, compiled.symbol
            )
        pointers = np.array([launch.arguments.ctypes.data], np.uint64)
        shape = (*launch.grid, BLOCK, 1, 1)
        function = self._functions[launch.kernel]
        self.call("cuLaunchKernel", function, *shape, 0, stream, pointers.ctypes.data, 0)

    def capture(self, stream: int, enqueue: Callable[[], object]) -> Any:
        """Record what `enqueue` puts on the stream as a graph, for cuGraphLaunch."""
        # Relaxed, so that other threads and the garbage collector may go on using CUDA.
        mode = self.api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        with CAPTURE_LOCK:
            self.call("cuStreamBeginCapture", stream, mode)
            try:
                enqueue()
            finally:
                graph = self.call("cuStreamEndCapture", stream)
        try:
            return self.call("cuGraphInstantiate", graph, 0)
        finally:
            self.call("cuGraphDestroy", graph)


def release(array: Array) -> None:
    assert isinstance(array, DeviceArray) and isinstance(array.owner, Allocation)
    array.owner.release()
