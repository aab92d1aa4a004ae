"""A frame's way onto and off a GPU.

Host frames cross one tile at a time, through pinned memory and on the lane's own stream. So
the GPU never holds the whole frame, and other lanes' transfers overlap the network's work.
"""

import itertools
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lfrt.core.arrays import Array, DeviceArray, array_at
from lfrt.core.limits import MAX_SELECTED
from lfrt.core.threads import copy_in_threads
from lfrt.kernels.driver import Gpu, release
from lfrt.kernels.ops import Ops
from lfrt.kernels.pixels import Frame
from lfrt.runtime.devices.base import Report
from lfrt.runtime.request import Output, Request
from lfrt.runtime.tiling.box import Box

# The words of a lane's mailbox at which each of its parts begins.
BAD_INPUT = 0
BAD_OUTPUT = 1
WATCHED = 2
VALUES = 64
MAILBOX_WORDS = VALUES + 2 * MAX_SELECTED


class Lane:
    """What one frame in flight needs. It is made once and reused."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        # Pinned words that kernels read and write directly.
        self.mailbox = gpu.empty([MAILBOX_WORDS], np.float32, pinned=True)
        self.words = array_at(self.mailbox.pointer, self.mailbox.shape, np.float32)
        self.stream = gpu.new_stream()
        self.handover = gpu.new_event()
        self.downloading = gpu.new_event()
        self.done = gpu.new_event()
        self.in_use = threading.Lock()
        self.unreported: CudaJob | None = None
        self.clocks: list[Any] = []
        self._staging: dict[str, list[DeviceArray]] = defaultdict(list)

    def staging(
        self, name: str, capacity: int, shape: Sequence[int], dtype: np.dtype[Any]
    ) -> tuple[NDArray[Any], DeviceArray]:
        """A pinned array and its mirror on the GPU, over buffers of at least `capacity` bytes."""
        pair = self._staging[name]
        if len(pair) < 2 or pair[0].nbytes < capacity:
            while pair:
                release(pair.pop())
            pair.extend(self.gpu.empty([capacity], np.uint8, pinned=p) for p in (True, False))
        return array_at(pair[0].pointer, shape, dtype), DeviceArray.at(
            pair[1].pointer, shape, dtype
        )

    def collect(self) -> None:
        job = self.unreported
        self.unreported = None
        if job:
            job.report()

    def collect_if_done(self) -> None:
        if self.in_use.acquire(blocking=False):
            try:
                if self.gpu.api.cuEventQuery(self.done)[0] == self.gpu.api.CUresult.CUDA_SUCCESS:
                    self.collect()
            finally:
                self.in_use.release()

    def close(self) -> None:
        with self.in_use:
            self.collect()
            for array in [self.mailbox, *itertools.chain(*self._staging.values())]:
                release(array)
            for event in [self.handover, self.downloading, self.done, *self.clocks]:
                self.gpu.call("cuEventDestroy", event)
            self.gpu.call("cuStreamDestroy", self.stream)


class CudaJob:
    def __init__(
        self,
        lane: Lane,
        compute: int,
        ops: Ops,
        request: Request,
        window: tuple[int, int],
        record: Callable[[Report], None],
    ) -> None:
        self._lane = lane
        self._gpu = lane.gpu
        self._compute = compute
        self._ops = ops
        self._request = request
        self._window_pixels = math.prod(window)
        self._record = record
        self._phases: list[str] = []
        self._uploaded: tuple[Box, list[DeviceArray]] | None = None
        self._to_download: list[tuple[DeviceArray, NDArray[Any], Output, Box]] = []
        self._watched: list[str] = []
        self._download_milliseconds: list[float] = []
        self.bad_input: Array = lane.mailbox[BAD_INPUT]
        self.bad_output: Array = lane.mailbox[BAD_OUTPUT]
        lane.in_use.acquire()
        try:
            lane.collect()
            lane.words[:VALUES] = 0
            for stream in request.streams:
                self._gpu.order(stream, compute, lane.handover)
            self.mark("start")
        except BaseException:
            lane.in_use.release()
            raise

    def frame(self, window: Box, origin: Box) -> Frame:
        request = self._request
        if request.on_gpu:
            return Frame(request.cameras, request.colour, origin.rows.start, origin.columns.start)
        if self._uploaded is None or self._uploaded[0] != window:
            self._uploaded = window, self._upload(window.clipped(*request.size))
        inside = origin.within(window)
        return Frame(self._uploaded[1], request.colour, inside.rows.start, inside.columns.start)

    def _upload(self, box: Box) -> list[DeviceArray]:
        if self._uploaded:
            self._drain()
        lane = self._lane
        cameras = self._request.cameras
        shape = (len(cameras), *box.size, cameras[0].shape[2])
        pinned, mirror = self._staging("cameras", shape, cameras[0].dtype, 1)
        for camera, target in zip(cameras, pinned, strict=True):
            copy_in_threads(np.asarray(camera[box]), target)
        self._gpu.call(
            "cuMemcpyHtoDAsync", mirror.pointer, pinned.ctypes.data, pinned.nbytes, lane.stream
        )
        self._gpu.order(lane.stream, self._compute, lane.handover)
        return [mirror[index] for index in range(len(cameras))]

    def _staging(
        self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any], scale: int
    ) -> tuple[NDArray[Any], DeviceArray]:
        capacity = shape[0] * self._window_pixels * scale**2 * shape[3] * dtype.itemsize
        return self._lane.staging(name, capacity, shape, dtype)

    def targets(self, output: Output, box: Box) -> list[tuple[NDArray[Any], Array]]:
        if isinstance(output.parts[0][1], DeviceArray):
            return [(slots, views[:, *box]) for slots, views in output.parts]
        if any(waiting is output for _, _, waiting, _ in self._to_download):
            self._drain()
        slots = np.concatenate([slots for slots, _ in output.parts])
        views = output.parts[0][1]
        shape = (len(slots), *box.size, views.shape[3])
        pinned, mirror = self._staging(output.tensor, shape, views.dtype, output.scale)
        self._to_download.append((mirror, pinned, output, box))
        return [(slots, mirror)]

    def _start_downloads(self) -> None:
        lane = self._lane
        self._gpu.order(self._compute, lane.stream, lane.handover)
        self._gpu.call("cuEventRecord", lane.downloading, lane.stream)
        for mirror, pinned, _, _ in self._to_download:
            self._gpu.call(
                "cuMemcpyDtoHAsync", pinned.ctypes.data, mirror.pointer, pinned.nbytes, lane.stream
            )
        self._gpu.call("cuEventRecord", lane.done, lane.stream)

    def _end_downloads(self) -> None:
        lane = self._lane
        self._gpu.call("cuEventSynchronize", lane.done)
        if not self._to_download:
            return
        on_the_bus = self._gpu.call("cuEventElapsedTime", lane.downloading, lane.done)
        started = time.perf_counter()
        while self._to_download:
            _, pinned, output, box = self._to_download.pop()
            for (_, views), part in zip(
                output.parts, np.split(pinned, len(output.parts)), strict=True
            ):
                assert isinstance(views, np.ndarray)
                copy_in_threads(part, views[:, *box])
        self._download_milliseconds.append(on_the_bus + 1000 * (time.perf_counter() - started))

    def _drain(self) -> None:
        """Make the transfer buffers free for the next tile."""
        self._start_downloads()
        self._end_downloads()

    def on_device(self, name: str, array: Array) -> Array:
        if isinstance(array, DeviceArray):
            return array
        lane = self._lane
        pinned, mirror = lane.staging(name, array.nbytes, array.shape, array.dtype)
        pinned[...] = array
        self._gpu.call(
            "cuMemcpyHtoDAsync", mirror.pointer, pinned.ctypes.data, pinned.nbytes, lane.stream
        )
        self._gpu.order(lane.stream, self._compute, lane.handover)
        return mirror

    def readable(self, values: NDArray[Any]) -> DeviceArray:
        words = slice(VALUES, VALUES + values.size)
        self._lane.words[words] = values.ravel()
        return self._lane.mailbox[words].reshape(*values.shape)

    def watch(self, means: Mapping[str, Array]) -> None:
        self._watched = list(means)
        for word, mean in enumerate(means.values(), WATCHED):
            self._ops.copy(mean.reshape(1), self._lane.mailbox[word : word + 1])

    def mark(self, phase: str) -> None:
        clocks = self._lane.clocks
        if len(clocks) == len(self._phases):
            clocks.append(self._gpu.new_event())
        self._gpu.call("cuEventRecord", clocks[len(self._phases)], self._compute)
        self._phases.append(phase)

    def submit(self) -> None:
        self._start_downloads()
        for stream in self._request.streams:
            self._gpu.call("cuStreamWaitEvent", stream, self._lane.done, 0)

    def finish(self) -> Report | None:
        try:
            if not self._request.asynchronous:
                return self.report()
            self._lane.unreported = self  # which also keeps the caller's arrays alive
            return None
        finally:
            self._lane.in_use.release()

    def report(self) -> Report:
        self._end_downloads()
        words = self._lane.words
        milliseconds: dict[str, float] = defaultdict(float)
        for phase, pair in zip(
            self._phases[1:], itertools.pairwise(self._lane.clocks), strict=False
        ):
            milliseconds[phase] += self._gpu.call("cuEventElapsedTime", *pair)
        if self._download_milliseconds:
            milliseconds["download"] = sum(self._download_milliseconds)
        bad = words.view(np.int32)[:WATCHED].astype(bool).tolist()
        watched = dict(zip(self._watched, words[WATCHED:].tolist(), strict=False))
        report = Report(dict(milliseconds), bad[BAD_INPUT], bad[BAD_OUTPUT], watched)
        self._record(report)
        return report

    def abandon(self) -> None:
        try:
            self._to_download.clear()
            self._drain()
        finally:
            self._lane.in_use.release()
