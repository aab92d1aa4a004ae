"""What the tile loop needs of a device."""

import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from typing import Any, Protocol

from numpy.typing import DTypeLike, NDArray

from lfrt.core.arrays import Array
from lfrt.kernels.driver import Gpu
from lfrt.kernels.ops import Ops
from lfrt.kernels.pixels import Frame
from lfrt.runtime.request import Output, Request
from lfrt.runtime.tiling.box import Box


@dataclass(frozen=True)
class Report:
    """What became of one frame."""

    milliseconds: dict[str, float]
    bad_input: bool  # NaN or infinity
    bad_output: bool
    watched: dict[str, float]


class FrameJob(Protocol):
    """One frame's passage through the device."""

    bad_input: Array  # flags for the kernels
    bad_output: Array

    def frame(self, window: Box, origin: Box) -> Frame:
        """The cameras, readable over `window`, for planes that begin at `origin`."""

    def targets(self, output: Output, box: Box) -> list[tuple[NDArray[Any], Array]]:
        """Slots, and where to scatter them so that they end up in that box of the result."""

    def on_device(self, name: str, array: Array) -> Array:
        """A whole array where the kernels can read it. Each name has its own transfer buffer."""

    def readable(self, values: NDArray[Any]) -> Array:
        """A few float32 numbers, where the kernels can read them."""

    def watch(self, means: Mapping[str, Array]) -> None:
        """Report these one-element arrays once the frame is done."""

    def mark(self, phase: str) -> None:
        """Count the time since the last mark toward `phase`."""

    def submit(self) -> None:
        """Say that all the work is enqueued. The workspace may then serve the next frame."""

    def finish(self) -> Report | None:
        """Wait for the result, unless the call is asynchronous."""

    def abandon(self) -> None: ...


class Device(Protocol):
    name: str  # "cpu" or "cuda:N"
    ops: Ops
    staged_copies: int  # how many frames' transfer buffers the plan must leave room for
    group_pixels: int  # how much work it likes in one run of a per-view stage

    @property
    def gpu(self) -> Gpu | None: ...

    def current(self) -> AbstractContextManager[None]:
        """Every other method is called inside this."""

    def default_memory_limit(self) -> int: ...

    def empty(self, shape: Sequence[int], dtype: DTypeLike) -> Array: ...

    def free(self, array: Array) -> None: ...

    def read(self, array: Array) -> NDArray[Any]:
        """A copy on the host."""

    def wait(self) -> None: ...

    def begin(
        self, request: Request, window: tuple[int, int], record: Callable[[Report], None]
    ) -> FrameJob:
        """`record` gets the frame's report once it is done."""

    def collect(self) -> None:
        """Record every asynchronous frame that has ended."""

    def release(self) -> None:
        """Wait for every frame, and free the transfer buffers."""

    def close(self) -> None: ...


@cache
def _nvtx() -> Any:
    return importlib.import_module("nvtx") if find_spec("nvtx") else None


@contextmanager
def phase(job: FrameJob, name: str) -> Iterator[None]:
    """Time a part of a frame, and show it as a range in Nsight where `nvtx` is installed."""
    with _nvtx().annotate(name, domain="lfrt") if _nvtx() else nullcontext():
        yield
    job.mark(name)
