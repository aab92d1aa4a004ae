"""`Engine`: frames in, views out."""

import weakref
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import replace
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from lfrt.core.aliases import Arrays, PathLike, UserArray
from lfrt.core.errors import Error
from lfrt.core.grid import GridShape
from lfrt.core.precisions import FP32
from lfrt.model import VIEWS
from lfrt.runtime.backends.base import LayerTime
from lfrt.runtime.backends.stages import StageBackends
from lfrt.runtime.bundle.manifest import Manifest
from lfrt.runtime.devices.base import Device
from lfrt.runtime.devices.cuda import LANES
from lfrt.runtime.executor import Executor
from lfrt.runtime.input.cameras import Frames
from lfrt.runtime.input.format import PLAIN, FrameFormat, as_rig
from lfrt.runtime.input.keeping import kept_copy
from lfrt.runtime.request import Call, Relay, Request, RequestMaker
from lfrt.runtime.selection import Select
from lfrt.runtime.stats import Recorder, Stats
from lfrt.runtime.streaming import FrameStream
from lfrt.runtime.tiling.planner import Plan

if TYPE_CHECKING:
    from lfrt.core.rig import Rig

CHANGEABLE = ("rig", "bits", "orientation")


class Engine:
    """A model on a back end. `lfrt.load` makes one, and any thread may call it."""

    manifest: Manifest
    backend: str
    device: str  # "cpu" or "cuda:N", as `load` takes it
    gpu_name: str | None
    precision: str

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
        gpu = graphs[0].device.gpu
        self._describe(first.manifest, first.device, first.name, first.precision.name)
        self._format = form
        self._runs_each_view = self.manifest.description.each_view
        self._recorder = Recorder(self.manifest.description.watches, self.precision)
        self._executor = Executor(graphs, tile, memory_limit, compile, self._recorder)
        self._requests = RequestMaker(self.manifest, gpu.empty if gpu else None)
        # This also runs at exit, before Python takes the back ends' modules apart.
        weakref.finalize(self, self._executor.close_if_idle)

    def _describe(self, manifest: Manifest, device: Device, backend: str, precision: str) -> None:
        self._device = device
        vars(self).update(
            manifest=manifest,
            backend=backend,
            device=device.name,
            gpu_name=device.gpu.name if device.gpu else None,
            precision=precision,
        )

    def __setattr__(self, name: str, value: object) -> None:
        if not name.startswith("_") and name not in CHANGEABLE:
            raise Error(
                f"Setting `{name}` would have no effect. A running engine takes a new "
                f"{', '.join(CHANGEABLE)}. For the rest, load another."
            )
        super().__setattr__(name, value)

    def _change_format(self, **changes: Any) -> None:
        form = replace(self._format, **changes)
        form.check_for(self.manifest)
        self._format = form

    @property
    def rig(self) -> "Rig | None":
        """It may be given another, a rig's file or None, which holds from the next frame on."""
        return self._format.rig

    @rig.setter
    def rig(self, rig: "Rig | PathLike | None") -> None:
        self._change_format(rig=as_rig(rig))

    @property
    def bits(self) -> int | None:
        return self._format.bits

    @bits.setter
    def bits(self, bits: int | None) -> None:
        self._change_format(bits=bits)

    @property
    def orientation(self) -> str | None:
        return self._format.orientation

    @orientation.setter
    def orientation(self, name: str | None) -> None:
        self._change_format(orientation=name)

    def _request(self, frames: Frames, call: Call, form: FrameFormat, relay: Relay) -> Request:
        return self._requests.request(frames, call, form, relay)

    def _callers_request(self, frames: Frames, call: Call) -> Request:
        form = self._format  # read once, since another thread may change it
        return self._request(frames, call, form, Relay(result_order=form.order))

    def __call__(
        self,
        frames: Frames,
        *,
        select: Select = None,
        views: GridShape | None = None,
        span: float = 1,
        out: UserArray | tuple[UserArray, ...] | None = None,
        stream: object = None,
        disparity: bool = False,
        outputs: Sequence[str] = (),
        images: Mapping[str, UserArray] | None = None,
    ) -> Any:
        """Make the views, in the input's dtype and where the input lives.

        `frames` is (U, V, H, W, 3) colour, (U, V, H, W, 1) grey or (U, V, H, W) luma, or a list
        of the cameras' frames. `views` is the result's grid, from the first camera to the last,
        and `span` widens or narrows that stretch about its middle.
        With `select`, the result's two view axes become one. Given GPU
        arrays and a `stream`, the call returns once the work is ordered on that stream.
        `outputs` names further results, which follow the views in a tuple; `disparity=True` is
        short for ["disparity"]. `images` are the further inputs of a model that has some.
        """
        call = Call(select, out, stream, _named(outputs, disparity), images or {}, views, span)
        with self._device.current():
            return self._answer(self._callers_request(frames, call))

    def _answer(self, request: Request, taken: Callable[[], None] | None = None) -> Any:
        parts = request.each_view() if self._runs_each_view else request.each_cell()
        *earlier, last = list(parts) or [request]
        for part in earlier:
            self._run(part)
        self._run(last, taken)
        results = tuple(output.result for output in request.outputs)
        return results if len(results) > 1 else results[0]

    def _run(self, request: Request, taken: Callable[[], None] | None = None) -> None:
        report = self._executor.run(request, taken)
        if report and report.bad_input:
            raise Error("The input holds NaN or infinity. Replace those pixels.")
        if report and report.bad_output:
            remedy = "Check the weights." if self.precision == FP32.name else "Use precision fp32."
            raise Error(
                f"{self.manifest.name} made NaN or infinity from a finite frame in "
                f"{self.precision}. {remedy}"
            )

    def stream(
        self,
        frames: Iterable[Frames],
        *,
        select: Select = None,
        views: GridShape | None = None,
        span: float = 1,
        disparity: bool = False,
        depth: int = 4,
        on_lag: Literal["wait", "drop"] = "wait",
    ) -> Generator[Any, None, None]:
        """Yield a result for each frame, in order, while later frames upload and compute.

        With `on_lag="wait"`, a slow engine or consumer holds the source back. With "drop", the
        engine always takes the newest frame, and when `depth` results are waiting, the oldest
        goes. `stats.dropped` counts both. The source runs in a thread of its own, and may reuse
        a frame's buffer once it is asked for the next.
        """
        if on_lag not in ("wait", "drop") or depth < 1:
            raise Error("`on_lag` is 'wait' or 'drop', and `depth` is at least 1.")
        call = Call(select, outputs=_named((), disparity), views=views, span=span)
        device = self._device
        drops = on_lag == "drop"

        def prepare(frame: Frames) -> Request:
            # In the source's thread, whose current CUDA stream is the one that made the frame.
            with device.current():
                return self._callers_request(frame, call)

        def compute(request: Request, taken: Callable[[], None]) -> Any:
            if device.gpu is None and not drops:  # a CPU reads its input to the very end
                request = request.with_copies(np.array)
                taken()
            is_uploaded = not request.caller.on_gpu and (bool(request.raws) or not request.on_gpu)
            with device.current():
                return self._answer(request, taken if is_uploaded else None)

        workers = max(1, device.staged_copies)
        if not drops:
            return FrameStream(compute, workers, depth).results(map(prepare, frames))

        def keep(frame: Frames) -> Any:
            with device.current():
                return kept_copy(frame, device)

        def compute_kept(frame: Frames, taken: Callable[[], None]) -> Any:
            return compute(prepare(frame), taken)

        def on_drop() -> None:
            self._recorder.count("dropped")

        stream = FrameStream(compute_kept, workers, depth, on_drop)
        return stream.results(map(keep, frames))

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
        description = self.manifest.description
        form = self._format
        cameras = description.grid.cameras
        pixel = [] if channels is None else [channels]
        try:
            height, width = size
            down, across = (form.grid or cameras) if form.layout else (1, 1)
            sides = down * height, across * width
            shape = form.pixel_format.shape(*sides) if form.pixel_format else (*sides, *pixel)
            leading = () if form.layout else cameras
            black = np.broadcast_to(np.zeros(shape, dtype), (*leading, *shape))
            images = {}
            for port in description.given_inputs:
                image_size = height * port.scale, width * port.scale
                is_map = port.colour == "map"
                images[port.name] = (
                    np.zeros(image_size, "f4") if is_map else np.zeros((*image_size, *pixel), dtype)
                )
        except (TypeError, ValueError) as error:
            raise Error(f"Cannot warm up for {size!r} {dtype}. Pass (height, width).") from error
        for _ in range(LANES if self._device.staged_copies else 1):
            self(black, select=select, disparity=disparity, images=images)
        self.reset_stats()

    def watch(self, progress: Callable[[float], object]) -> None:
        """For a progress bar: it gets the share of a frame's work that has been issued."""
        self._executor.progress = progress

    @property
    def _first(self) -> "Engine":
        return self

    def raw(self, inputs: Arrays, graph: int | None = None, select: Select = None) -> Arrays:
        """For the gates: every output for a `Reference`'s inputs, even if it went to NaN."""
        ports = self.manifest.description.outputs
        images = {name: image for name, image in inputs.items() if name != VIEWS}
        call = Call(select, outputs=[port.name for port in ports[1:]], images=images)
        with self._device.current():
            request = self._requests.raw_request(inputs[VIEWS], call, graph)
            report = self._executor.run(request)
        assert report
        watched = {n: np.full((1, 1, 1, 1), v, np.float32) for n, v in report.watched.items()}
        return {p.name: o.result for p, o in zip(ports, request.outputs, strict=True)} | watched

    def keep_in_reserve(self, start: Callable[[Device], list[StageBackends]]) -> None:
        """For `auto`: another back end, for any frame that this one cannot fit in memory."""
        self._executor.start_leaner = start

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

    def _counted(self) -> Stats:
        self._executor.collect()
        return self._recorder.snapshot()

    @property
    def stats(self) -> Stats:
        stats = self._counted()
        return stats.with_drift(self._first._drift) if self._format.converts else stats

    def _drift(self) -> float | None:
        from lfrt.core import fitting
        from lfrt.core.encoding import Encoding

        cameras = self._executor.last_cameras()
        rig = self._format.rig
        grid = rig.grid if rig else self.manifest.description.grid.cameras
        if cameras is None or not fitting.can_be_fitted(grid):
            return None
        if len(cameras) != grid[0] * grid[1]:  # only the last few of more cameras are kept
            grid = self.manifest.description.grid.cameras
        frame = cameras.reshape(*grid, *cameras.shape[1:])
        lumas = fitting.camera_lumas([frame], Encoding.of(frame))
        return fitting.fit_geometry(lumas, None, grid).report.get("misalignment")

    def reset_stats(self) -> None:
        self._executor.collect()
        self._recorder.reset()

    @property
    def plan(self) -> Plan | None:
        """How the last frame was tiled."""
        return self._executor.plan

    def close(self) -> None:
        """Wait for the calls under way, then free everything. Later calls raise."""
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
