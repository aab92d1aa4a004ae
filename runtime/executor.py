"""One frame at a time through the one workspace, which is remade when frames change."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from numpy.typing import NDArray

from lfrt.core.errors import Error, OutOfMemoryError, brief
from lfrt.runtime.backends.stages import StageBackends
from lfrt.runtime.devices.base import Device, FrameJob, Report
from lfrt.runtime.fallbacks import Fallbacks, KernelError
from lfrt.runtime.input.step import InputStep
from lfrt.runtime.output.magnifier import SKETCH_BYTES
from lfrt.runtime.request import Request
from lfrt.runtime.sample import sample_request
from lfrt.runtime.stats import Recorder
from lfrt.runtime.tiling.planner import (
    OverLimitError,
    Plan,
    Workload,
    plan_tiles,
    smaller_plan,
    still_serves,
)
from lfrt.runtime.tiling.workspace import Workspace
from lfrt.runtime.zoom import shrunk_size, zoom_for

KERNEL = "its own kernel for the last stage"

_INHERITED: list["Executor"] = []


class _Prepared(NamedTuple):
    graph: StageBackends
    workload: Workload
    workspace: Workspace


class Executor:
    def __init__(
        self,
        graphs: Sequence[StageBackends],
        tile: int | None,
        memory_limit: int | None,
        compile: bool,
        recorder: Recorder,
    ) -> None:
        self._graphs = list(graphs)
        self._device = graphs[0].device
        # A back end that needs less memory, for a frame that is too large for the usual one.
        self.start_leaner: Callable[[Device], list[StageBackends]] | None = None
        self._leaner: list[StageBackends] = []
        self._process = os.getpid()
        self._tile = tile
        self._compile = compile
        self._recorder = recorder
        with self._device.current():
            self._limit = memory_limit or self._device.default_memory_limit()
        self._lock = threading.Lock()
        self._input = InputStep(self._device)
        self._closed = False
        self._ready: _Prepared | None = None
        self.plan: Plan | None = None
        self.progress: Callable[[float], object] = _ignore

    def run(self, request: Request, submitted: Callable[[], None] | None = None) -> Report | None:
        if os.getpid() != self._process:  # the back ends' threads did not survive the fork
            raise Error(
                "This engine was loaded before the process forked. Load one in the child, which "
                "must be started with multiprocessing's 'spawn' or 'forkserver'."
            )
        with self._lock:
            if self._closed:
                raise Error("This engine is closed. Load another.")
            job = self._submit(request)
        if submitted:
            submitted()
        return job.finish()  # outside the lock, so that the next frame starts meanwhile

    def _graph_for(self, request: Request, graphs: Sequence[StageBackends]) -> StageBackends:
        if request.graph is not None:
            return graphs[request.graph]
        if graph := next((g for g in graphs if g.manifest.takes(*request.size)), None):
            graph.manifest.check_shape(*request.size)
            return graph
        (height, width) = request.size
        name = self._graphs[0].manifest.name
        known = " or ".join(str(graph.manifest.sizes) for graph in self._graphs)
        raise Error(
            f"{name} was not built for {width}x{height} views, only for those where {known}. "
            f"Build it with --size {width}x{height}."
        )

    def _submit(self, request: Request) -> FrameJob:
        try:
            return self._submit_on_any_back_end(request)
        except KernelError as error:
            cause = str(error)
        self._drop_kernels()
        Fallbacks().warn(KERNEL, cause)
        return self._submit_on_any_back_end(request)

    def _submit_on_any_back_end(self, request: Request) -> FrameJob:
        try:
            return self._submit_in_any_tiles(request, self._graphs)
        except OverLimitError:
            if self.start_leaner:
                self._leaner = self.start_leaner(self._device)
                self.start_leaner = None
            if not self._leaner:
                raise
        return self._submit_in_any_tiles(request, self._leaner)

    def drop_kernels(self) -> bool:
        """From now on, every stage runs as its graph. Returns whether that is a change."""
        with self._lock, self._device.current():
            had_kernels = any(graph.kernel for graph in self._graphs)
            self._drop_kernels()
            return had_kernels

    def _drop_kernels(self) -> None:
        self._release()
        for graphs in (self._graphs, self._leaner):
            for index, graph in enumerate(graphs):
                if graph.kernel:
                    graphs[index] = graph.without_kernel()
                    graph.close()

    def _submit_in_any_tiles(self, request: Request, graphs: Sequence[StageBackends]) -> FrameJob:
        graph = self._graph_for(request, graphs)
        zoom = _zoom_of(request, graph)
        workload = Workload(
            *shrunk_size(request.size, zoom),
            views=len(request.selection.positions),
            group_pixels=self._device.group_pixels,
            half=graph.half,
            kernel_bytes=graph.kernel.bytes_a_pixel if graph.kernel else None,
            staging=request.transferred_bytes() * self._device.staged_copies,
            held=request.converted_bytes + self._bytes_to_shrink(request, zoom),
            tile=self._tile,
            memory_use=graph.memory_use,
        )
        plan = self._prepared_plan(graph, workload)
        if plan is None:
            plan = plan_tiles(graph.manifest, workload, self._limit)
            self._release()
        while True:
            try:
                if self._ready is None:
                    self._prepare(request, graph, workload, plan)
                record = partial(self._recorder.record, continues=request.continues)
                return self._begin(request, record, self.progress)
            except (OutOfMemoryError, MemoryError) as error:
                cause = brief(error)  # leaving the handler lets go of the failed attempt's buffers
            self._release()
            plan = self._smaller(graph, plan, workload, cause)
            self._recorder.count("retries")

    def _bytes_to_shrink(self, request: Request, zoom: int) -> int:
        if zoom == 1:
            return 0
        cameras = sum(camera.nbytes for camera in request.cameras)
        uploads = 0 if request.on_gpu else self._device.staged_copies
        return SKETCH_BYTES + cameras // zoom**2 + cameras * uploads

    def _prepared_plan(self, graph: StageBackends, workload: Workload) -> Plan | None:
        if self._ready is None or self._ready.graph is not graph:
            return None
        plan = self._ready.workspace.plan
        return plan if still_serves(plan, self._ready.workload, workload, self._limit) else None

    def _smaller(self, graph: StageBackends, plan: Plan, workload: Workload, cause: str) -> Plan:
        if smaller := smaller_plan(graph.manifest, workload, plan):
            return smaller
        remedy = "Use a smaller tile" if self._tile else "Free some memory"
        raise OutOfMemoryError(
            f"Memory ran out on {plan.window[1]}x{plan.window[0]} tiles ({cause}). "
            f"{remedy}, or select fewer views."
        )

    def _prepare(
        self, request: Request, graph: StageBackends, workload: Workload, plan: Plan
    ) -> None:
        self._ready = _Prepared(graph, workload, Workspace(graph, plan))
        self.plan = plan
        try:
            compiling = self._compile and graph.would_compile()
            if compiling:
                sample = sample_request(graph.bundle, request, workload.height, workload.width)
                self._begin(sample, _ignore, _ignore).finish()
                self._device.release()
            graph.speed_up(compiling)
        except BaseException:
            self._release()
            raise

    def _begin(
        self,
        request: Request,
        record: Callable[[Report], None],
        progress: Callable[[float], object],
    ) -> FrameJob:
        assert self._ready
        workspace = self._ready.workspace
        request = self._input.prepared(request, _zoom_of(request, self._ready.graph))
        job = self._device.begin(request, workspace.plan.window, record)
        try:
            request = self._input.run(request, job)
            if workspace.manifest.description.is_matched and not request.maps:
                request = self._input.matched(request, job)
            workspace.run(request, job, progress)
            job.submit()
        except BaseException:
            job.abandon()
            raise
        return job

    def _release(self) -> None:
        self._device.release()
        self._input.close()
        ready = self._ready
        self._ready = None
        if ready:
            ready.workspace.close()

    @contextmanager
    def last_workspace(self) -> Iterator[tuple[StageBackends, Workspace]]:
        with self._lock, self._device.current():
            assert self._ready
            yield self._ready.graph, self._ready.workspace

    def last_cameras(self) -> NDArray[Any] | None:
        """(cameras, H, W, C) on the host, if the last frame had a pixel format or a rig."""
        with self._lock, self._device.current():
            converted = self._input.converted
            return None if converted is None else self._device.read(converted)

    def collect(self) -> None:
        """Never waits: a frame under way is counted the next time."""
        if self._lock.acquire(blocking=False):
            try:
                with self._device.current():
                    self._device.collect()
            finally:
                self._lock.release()

    def close_if_idle(self) -> None:
        """For the end of the program, when a daemon's frame may never finish."""
        if not self._lock.locked():
            self.close()

    def close(self) -> None:
        if os.getpid() != self._process:
            _INHERITED.append(self)  # freeing it would wait for threads that the child lacks
            return
        with self._lock, self._device.current():
            if not self._closed:
                self._closed = True
                self._release()
                for graph in (*self._graphs, *self._leaner):
                    graph.close()
                self._device.close()


def _zoom_of(request: Request, graph: StageBackends) -> int:
    """Only a last stage that is a kernel can give its views the full cameras' detail."""
    return (
        zoom_for(*request.size) if graph.kernel and request.may_shrink and not request.maps else 1
    )


def _ignore(_: object) -> None:
    pass
