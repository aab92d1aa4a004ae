"""`Engine`: frames in, views out."""

import weakref
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import replace
from types import TracebackType
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from lfrt.core.errors import Error
from lfrt.kernels.pixels import Space
from lfrt.runtime.backends.base import Backend
from lfrt.runtime.bundle.manifest import Manifest
from lfrt.runtime.devices.cuda import LANES, Cuda
from lfrt.runtime.executor import Executor
from lfrt.runtime.request import Intake, Request
from lfrt.runtime.stats import Recorder, Stats, chained
from lfrt.runtime.streaming import FrameStream
from lfrt.runtime.tiling.planner import Plan

Select = Sequence[Sequence[float]] | None


class Engine:
    """A model on a back end. `lfrt.load` makes one, and any thread may call it."""

    def __init__(
        self,
        manifest: Manifest,
        backend: Backend,
        *,
        tile: int | None = None,
        memory_limit: int | None = None,
        channel_order: Space = "rgb",
    ) -> None:
        self.manifest = manifest
        self.backend: str = backend.name
        self.device: str = backend.device.name
        self.precision: str = backend.precision
        self._recorder = Recorder()
        self._executor = Executor(manifest, backend, tile, memory_limit, self._recorder)
        on_gpu = backend.device.gpu.empty if isinstance(backend.device, Cuda) else None
        self._intake = Intake(manifest, channel_order, on_gpu)
        self._device = backend.device
        self._before: Engine | None = None
        weakref.finalize(self, self._executor.close).atexit = False

    def follow(self, before: "Engine") -> None:
        """Make a chain: this engine then takes the other's input, and closes it too."""
        first, own = before.manifest, self.manifest
        geometry = replace(
            own.geometry,
            views_in=first.geometry.views_in,
            scale=first.geometry.scale * own.geometry.scale,
        )
        self._before = before
        self.manifest = replace(
            own,
            name=f"{first.name} + {own.name}",
            geometry=geometry,
            random_weights=first.random_weights or own.random_weights,
        )
        if before.precision != self.precision:
            self.precision = f"{before.precision} + {self.precision}"

    def _request(self, frames: Any, stream: Any = None, **wishes: Any) -> Request:
        """In a chain, this runs the models before."""
        if self._before is None:
            return self._intake.request(frames, stream=stream, **wishes)
        earlier = self._before._request(frames, stream, relayed=True)
        made = self._before._answer(earlier)
        return self._intake.request(made, stream=stream, caller=earlier.caller, **wishes)

    def __call__(
        self,
        frames: Any,
        *,
        select: Select = None,
        out: Any = None,
        stream: Any = None,
        disparity: bool = False,
    ) -> Any:
        """Make the views, in the input's dtype and where the input lives.

        `frames` is (U, V, H, W, 3) colour, (U, V, H, W, 1) grey or (U, V, H, W) luma, or a list
        of the cameras' frames. With `select`, the result's two view axes become one. Given GPU
        arrays and a `stream`, the call returns once the work is ordered on that stream.
        With `disparity`, the result is (views, float32 disparity maps).
        """
        with self._device.current():
            return self._answer(
                self._request(frames, stream, select=select, out=out, disparity=disparity)
            )

    def _answer(self, request: Request, taken: Callable[[], None] | None = None) -> Any:
        report = self._executor.run(request, taken)
        if report and report.bad_input:
            raise Error("The input holds NaN or infinity. Replace those pixels.")
        if report and report.bad_output:
            remedy = "Check the weights." if self.precision == "fp32" else "Use precision fp32."
            raise Error(
                f"{self.manifest.name} made NaN or infinity from a finite frame in "
                f"{self.precision}. {remedy}"
            )
        results = tuple(product.result for product in request.products)
        return results if len(results) > 1 else results[0]

    def stream(
        self,
        frames: Iterable[Any],
        *,
        select: Select = None,
        disparity: bool = False,
        depth: int = 4,
        on_lag: Literal["wait", "drop"] = "wait",
    ) -> Generator[Any, None, None]:
        """Yield a result for each frame, in order, while later frames upload and compute.

        When `depth` results are waiting, `on_lag` either holds the source back or drops the
        oldest and counts it in `stats.dropped`. The source runs in a thread of its own, and may
        reuse a frame's buffer once it is asked for the next.
        """
        if on_lag not in ("wait", "drop") or depth < 1:
            raise Error("`on_lag` is 'wait' or 'drop', and `depth` is at least 1.")

        def prepare(frame: Any) -> Request:
            # In the source's thread, whose current CUDA stream is the one that made the frame.
            with self._device.current():
                return self._request(frame, select=select, disparity=disparity)

        def compute(request: Request, taken: Callable[[], None]) -> Any:
            if not self._device.staged_copies:  # the CPU reads its input to the very end
                request = replace(request, cameras=[np.array(c) for c in request.cameras])
                taken()
            with self._device.current():
                return self._answer(request, None if request.on_gpu else taken)

        on_drop = (lambda: self._recorder.count("dropped")) if on_lag == "drop" else None
        workers = max(1, self._device.staged_copies)
        return FrameStream(compute, workers, depth, on_drop).results(map(prepare, frames))

    def warm_up(
        self,
        size: tuple[int, int],
        *,
        dtype: DTypeLike = "uint8",
        channels: int | None = 3,
        select: Select = None,
        disparity: bool = False,
    ) -> None:
        """Do every allocation and compilation that (height, width) frames need, and reset `stats`.

        `channels` is None for luma.
        """
        side = self.manifest.geometry.views_in
        try:
            height, width = size
            shape = (side, side, height, width, *([] if channels is None else [channels]))
            black = np.broadcast_to(np.zeros((), dtype), shape)
        except (TypeError, ValueError) as error:
            raise Error(f"Cannot warm up for {size!r} {dtype}. Pass (height, width).") from error
        for _ in range(LANES if self._device.staged_copies else 1):
            self(black, select=select, disparity=disparity)
        self.reset_stats()

    def watch(self, progress: Callable[[float], object]) -> None:
        """For a progress bar: it gets the share of a frame's work that has been issued."""
        self._executor.progress = progress
        if self._before:
            self._before.watch(progress)

    def inner_tensors(self, frames: Any, select: Any) -> dict[str, NDArray[Any]]:
        """For `lfrt verify`: the stages' buffers after a frame, even one that went to NaN."""
        with self._device.current():
            self._executor.run(self._intake.request(frames, select))
            return self._executor.buffers()

    @property
    def stats(self) -> Stats:
        self._executor.collect()
        own = self._recorder.snapshot()
        return chained(self._before.stats, own) if self._before else own

    def reset_stats(self) -> None:
        self._executor.collect()
        self._recorder.reset()
        if self._before:
            self._before.reset_stats()

    @property
    def plan(self) -> Plan | None:
        """How the last frame was tiled."""
        return self._executor.plan

    def close(self) -> None:
        """Wait for the calls under way, then free everything. Later calls raise."""
        if self._before:
            self._before.close()
        self._executor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        self.close()

    def __str__(self) -> str:
        return f"{self.manifest.label} on {self.backend}, {self.device}, {self.precision}"
