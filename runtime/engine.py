"""`Engine`: frames in, views out."""

import weakref
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import replace
from types import TracebackType
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from lfrt.core.errors import Error
from lfrt.model import VIEWS
from lfrt.runtime.backends.base import LayerTime
from lfrt.runtime.backends.stages import StageBackends
from lfrt.runtime.bundle.folder import Arrays
from lfrt.runtime.devices.cuda import LANES
from lfrt.runtime.executor import Executor
from lfrt.runtime.frames import PLAIN, FrameFormat
from lfrt.runtime.request import Call, Request, RequestMaker
from lfrt.runtime.stats import Recorder, Stats, chained
from lfrt.runtime.streaming import FrameStream
from lfrt.runtime.tiling.planner import Plan

Select = Sequence[Sequence[float]] | None


class Engine:
    """A model on a back end. `lfrt.load` makes one, and any thread may call it."""

    def __init__(
        self,
        graphs: Sequence[StageBackends],
        *,
        tile: int | None = None,
        memory_limit: int | None = None,
        form: FrameFormat = PLAIN,
        compile: bool = True,
    ) -> None:
        first = graphs[0]
        self.manifest, self._device, gpu = first.manifest, first.device, first.device.gpu
        self.backend: str = first.name
        self.device: str = first.device.name  # "cpu" or "cuda:N", as `load` takes it
        self.gpu_name: str | None = gpu.name if gpu else None
        self.precision: str = first.precision
        self._recorder = Recorder(self.manifest.description.watches)
        self._executor = Executor(graphs, tile, memory_limit, compile, self._recorder)
        self._requests = RequestMaker(self.manifest, form, gpu.empty if gpu else None)
        self._before: Engine | None = None
        weakref.finalize(self, self._executor.close).atexit = False

    def follow(self, before: "Engine") -> None:
        """Make a chain: this engine then takes the other's input, and closes it too."""
        first, own = before.manifest, self.manifest
        description = replace(
            own.description,
            views_in=first.description.views_in,
            scale=first.description.scale * own.description.scale,
            inputs=first.description.inputs,
            watches=first.description.watches + own.description.watches,
        )
        self._before = before
        self.manifest = replace(
            own,
            name=f"{first.name} + {own.name}",
            description=description,
            random_weights=first.random_weights or own.random_weights,
        )
        if before.precision != self.precision:
            self.precision = f"{before.precision} + {self.precision}"

    def _request(self, frames: Any, call: Call) -> Request:
        """In a chain, this runs the models before."""
        if self._before is None:
            return self._requests.request(frames, call)
        first = Call(stream=call.stream, images=call.images, relayed=True)
        earlier = self._before._request(frames, first)
        made = self._before._answer(earlier)
        return self._requests.request(made, replace(call, images={}, caller=earlier.caller))

    def __call__(
        self,
        frames: Any,
        *,
        select: Select = None,
        out: Any = None,
        stream: Any = None,
        disparity: bool = False,
        outputs: Sequence[str] = (),
        images: Mapping[str, Any] | None = None,
    ) -> Any:
        """Make the views, in the input's dtype and where the input lives.

        `frames` is (U, V, H, W, 3) colour, (U, V, H, W, 1) grey or (U, V, H, W) luma, or a list
        of the cameras' frames. With `select`, the result's two view axes become one. Given GPU
        arrays and a `stream`, the call returns once the work is ordered on that stream.
        `outputs` names further results, which follow the views in a tuple; `disparity=True` is
        short for ["disparity"]. `images` are the further inputs of a model that has some.
        """
        call = Call(select, out, stream, _named(outputs, disparity), images or {})
        with self._device.current():
            return self._answer(self._request(frames, call))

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
        results = tuple(output.result for output in request.outputs)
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
                return self._request(frame, Call(select, outputs=_named((), disparity)))

        def compute(request: Request, taken: Callable[[], None]) -> Any:
            if not self._device.staged_copies:  # the CPU reads its input to the very end
                request = request.copied()
                taken()
            with self._device.current():
                return self._answer(
                    request,
                    None
                    if request.caller.on_gpu or (request.on_gpu and not request.raws)
                    else taken,
                )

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
        description, form = self.manifest.description, self._first._requests.form
        side = description.views_in
        try:
            height, width = size
            pixel, (down, across) = (
                [] if channels is None else [channels],
                form.grid or (side, side),
            )
            leading, sides = (
                ((), (down * height, across * width))
                if form.layout
                else ((side, side), (height, width))
            )
            shape = form.pixel_format.shape(*sides) if form.pixel_format else (*sides, *pixel)
            black = np.broadcast_to(np.zeros(shape, dtype), (*leading, *shape))
            images = {
                port.name: np.zeros((height * port.scale, width * port.scale, *pixel), dtype)
                for port in description.inputs[1:]
            }
        except (TypeError, ValueError) as error:
            raise Error(f"Cannot warm up for {size!r} {dtype}. Pass (height, width).") from error
        for _ in range(LANES if self._device.staged_copies else 1):
            self(black, select=select, disparity=disparity, images=images)
        self.reset_stats()

    def watch(self, progress: Callable[[float], object]) -> None:
        """For a progress bar: it gets the share of a frame's work that has been issued."""
        self._executor.progress = progress
        if self._before:
            self._before.watch(progress)

    @property
    def _first(self) -> "Engine":
        return self._before._first if self._before else self

    def raw(self, inputs: Arrays, graph: int | None = None, select: Select = None) -> Arrays:
        """For the gates: every output for a `Reference`'s inputs, even if it went to NaN."""
        ports = self.manifest.description.outputs
        images = {name: image for name, image in inputs.items() if name != VIEWS}
        call = Call(
            select, outputs=[p.name for p in ports[1:]], images=images, raw=True, graph=graph
        )
        with self._device.current():
            request = self._requests.request(inputs[VIEWS], call)
            report = self._executor.run(request)
        assert report
        watched = {n: np.full((1, 1, 1, 1), v, np.float32) for n, v in report.watched.items()}
        return {p.name: o.result for p, o in zip(ports, request.outputs, strict=True)} | watched

    def drop_kernels(self) -> bool:
        """For the gates: run every stage as its graph. Returns whether that is a change."""
        return self._executor.drop_kernels()

    def inner_tensors(self) -> dict[str, NDArray[Any]]:
        """For `lfrt verify`: the stages' buffers after the last frame."""
        with self._executor.last_workspace() as (_, workspace):
            return {name: self._device.read(array) for name, array in workspace.buffers.items()}

    def layer_times(self) -> list[tuple[int, list[LayerTime]]]:
        """For `lfrt profile`: how often each stage ran in the last frame, and one run's layers."""
        with self._executor.last_workspace() as (backends, workspace):
            layers = backends.layer_times(workspace.stage_tensors)
            return list(zip(workspace.runs, layers, strict=False))

    @property
    def stats(self) -> Stats:
        self._executor.collect()
        own = self._recorder.snapshot()
        stats = chained(self._before.stats, own) if self._before else own
        return (
            stats.with_drift(self._first._drift) if self._first._requests.form.develops else stats
        )

    def _drift(self) -> float | None:
        from lfrt.core import alignment

        if (cameras := self._executor.last_cameras()) is None or len(cameras) != 4:
            return None
        tracks = alignment.track([cameras.reshape(2, 2, *cameras.shape[1:])])
        try:
            return alignment.misalignment(tracks, alignment.solve(tracks))
        except alignment.TextureError:
            return None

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
        place = f"{self.device} ({self.gpu_name})" if self.gpu_name else self.device
        return f"{self.manifest.label} on {self.backend}, {place}, {self.precision}"


def _named(outputs: Sequence[str], disparity: bool) -> list[str]:
    named = [outputs] if isinstance(outputs, str) else outputs
    return list(dict.fromkeys([*(["disparity"] if disparity else []), *named]))
