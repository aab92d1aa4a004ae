"""A GPU: one stream for the network, and a few lanes on which frames come and go."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from numpy.typing import DTypeLike, NDArray

from lfrt.core.arrays import Array, DeviceArray, array_at
from lfrt.core.errors import Error
from lfrt.kernels.driver import open_gpu, release
from lfrt.kernels.launcher import Launcher
from lfrt.kernels.ops import gpu_ops
from lfrt.runtime.devices.base import Report
from lfrt.runtime.devices.lane import CudaJob, Lane
from lfrt.runtime.request import Request

LANES = 3  # one frame uploads, one computes and one downloads
FREE_MEMORY_SHARE = 0.8


class Cuda:
    staged_copies = LANES
    group_pixels = 2**23

    def __init__(self, index: int) -> None:
        self.gpu = gpu = open_gpu(index)
        self.name = f"cuda:{index}"
        with gpu.current():
            self.stream = stream = gpu.new_stream()
        self.ops = gpu_ops(Launcher(lambda launch: gpu.launch(launch, stream)))
        self._lanes: deque[Lane] = deque()

    def current(self) -> AbstractContextManager[None]:
        return self.gpu.current()

    def default_memory_limit(self) -> int:
        return int(self.gpu.free_memory() * FREE_MEMORY_SHARE)

    def empty(self, shape: Sequence[int], dtype: DTypeLike) -> DeviceArray:
        return self.gpu.empty(shape, dtype)

    def free(self, array: Array) -> None:
        self.wait()
        release(array)

    def read(self, array: Array) -> NDArray[Any]:
        pinned = self.gpu.empty(array.shape, array.dtype, pinned=True)
        self.ops.copy(array, pinned)
        self.wait()
        return array_at(pinned.pointer, array.shape, array.dtype).copy()

    def wait(self) -> None:
        self.gpu.call("cuStreamSynchronize", self.stream)

    def begin(
        self, request: Request, window: tuple[int, int], record: Callable[[Report], None]
    ) -> CudaJob:
        for array in [
            *request.full_size,
            *(raw.planes[0] for raw in request.raws),
            *(output.parts[0][1] for output in request.outputs),
        ]:
            holder = self.gpu.holder_of(array.pointer) if isinstance(array, DeviceArray) else None
            if holder not in (None, self.gpu.index):
                raise Error(
                    f"An array is on cuda:{holder}, but the engine is on cuda:{self.gpu.index}. "
                    f"Load it with device='cuda:{holder}'."
                )
        while len(self._lanes) < LANES:
            self._lanes.append(Lane(self.gpu))
        self._lanes.rotate()
        return CudaJob(self._lanes[0], self.stream, self.ops, request, window, record)

    def collect(self) -> None:
        for lane in reversed(self._lanes):
            lane.collect_if_done()

    def release(self) -> None:
        while self._lanes:
            self._lanes.pop().close()

    def close(self) -> None:
        self.release()
        self.gpu.call("cuStreamDestroy", self.stream)
