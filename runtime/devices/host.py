"""The CPU: the kernels' twins work straight on the caller's arrays."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from lfrt.core.arrays import Array
from lfrt.kernels.ops import HOST_OPS
from lfrt.kernels.pixels import Frame
from lfrt.runtime.devices.base import Report
from lfrt.runtime.request import Output, Request
from lfrt.runtime.tiling.box import Box

DEFAULT_MEMORY_LIMIT = 4 * 2**30


class HostJob:
    def __init__(self, request: Request, record: Callable[[Report], None]) -> None:
        self._request = request
        self._record = record
        self.bad_input: Array = np.zeros(1, np.int32)
        self.bad_output: Array = np.zeros(1, np.int32)
        self._watched: dict[str, float] = {}
        self._milliseconds: dict[str, float] = defaultdict(float)
        self._clock = time.perf_counter()

    def frame(self, window: Box, origin: Box) -> Frame:
        request = self._request
        return Frame(request.cameras, request.colour, origin.rows.start, origin.columns.start)

    def targets(self, output: Output, box: Box) -> list[tuple[NDArray[Any], Array]]:
        return [(slots, views[:, *box]) for slots, views in output.parts]

    def on_device(self, name: str, array: Array) -> Array:
        return array

    def readable(self, values: NDArray[Any]) -> Array:
        return values

    def watch(self, means: Mapping[str, Array]) -> None:
        self._watched = {name: np.asarray(mean).item() for name, mean in means.items()}

    def mark(self, phase: str) -> None:
        before = self._clock
        self._clock = time.perf_counter()
        self._milliseconds[phase] += 1000 * (self._clock - before)

    def submit(self) -> None:
        """The work was done as it was given."""

    def finish(self) -> Report:
        flags = bool(self.bad_input[0]), bool(self.bad_output[0])
        report = Report(dict(self._milliseconds), *flags, self._watched)
        self._record(report)
        return report

    abandon = submit


class Host:
    name = "cpu"
    gpu = None
    ops = HOST_OPS
    staged_copies = 0
    group_pixels = 2**17  # about what stays in the cache

    def current(self) -> AbstractContextManager[None]:
        return nullcontext()

    def default_memory_limit(self) -> int:
        return DEFAULT_MEMORY_LIMIT

    def empty(self, shape: Sequence[int], dtype: DTypeLike) -> Array:
        return np.zeros(shape, dtype)

    def begin(
        self, request: Request, window: tuple[int, int], record: Callable[[Report], None]
    ) -> HostJob:
        return HostJob(request, record)

    def read(self, array: Array) -> NDArray[Any]:
        return np.array(array)

    def free(self, array: Array) -> None:
        """NumPy frees it."""

    def wait(self) -> None:
        """Nothing is ever in flight."""

    collect = release = close = wait
