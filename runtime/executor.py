"""One frame at a time through the one workspace, which is remade when frames change."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from lfrt.core.errors import Error, OutOfMemoryError, brief
from lfrt.runtime.backends.stages import StageBackends
from lfrt.runtime.developing import Developer
from lfrt.runtime.devices.base import Job, Report
from lfrt.runtime.request import Request
from lfrt.runtime.stats import Recorder
from lfrt.runtime.tiling.planner import Plan, Workload, plan_tiles, smaller_plan
from lfrt.runtime.tiling.workspace import Workspace

_INHERITED: list["Executor"] = []


class Executor:
    def __init__(
        self,
        graphs: Sequence[StageBackends],
        tile: int | None,
        memory_limit: int | None,
        recorder: Recorder,
    ) -> None:
        self._graphs, self._device, self._process = graphs, graphs[0].device, os.getpid()
        self._tile, self._recorder = tile, recorder
        with self._device.current():
            self._limit = memory_limit or self._device.default_memory_limit()
        self._lock, self._developer = threading.Lock(), Developer(self._device)
        self._closed = False
        self._ready: tuple[StageBackends, Workload, Workspace] | None = None
        self.plan: Plan | None = None
        self.progress: Callable[[float], object] = float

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

    def _graph_for(self, request: Request) -> StageBackends:
        if request.graph is not None:
            return self._graphs[request.graph]
        if graph := next((g for g in self._graphs if g.manifest.takes(*request.size)), None):
            return graph
        (height, width), name = request.size, self._graphs[0].manifest.name
        known = " or ".join(str(graph.manifest.sizes) for graph in self._graphs)
        raise Error(
            f"{name} was not built for {width}x{height} views, only for those where {known}. "
            f"Build it with --size {width}x{height}."
        )

    def _submit(self, request: Request) -> Job:
        graph = self._graph_for(request)
        workload = Workload(
            *request.size,
            views=len(request.selection.positions),
            group_pixels=self._device.group_pixels,
            half=graph.half,
            fused_views=graph.views_kernel is not None,
            staging=request.pixel_bytes() * self._device.staged_copies,
            held=request.relayed_bytes,
            tile=self._tile,
            memory_use=graph.memory_use,
        )
        if self._ready and self._ready[:2] == (graph, workload):
            plan = self._ready[2].plan
        else:
            plan = plan_tiles(graph.manifest, workload, self._limit)
            self._release()
        while True:
            try:
                return self._attempt(request, graph, workload, plan)
            except (OutOfMemoryError, MemoryError) as error:
                cause = brief(error)  # leaving the handler lets go of the failed attempt's buffers
            self._release()
            plan = self._smaller(graph, plan, workload, cause)
            self._recorder.count("retries")

    def _smaller(self, graph: StageBackends, plan: Plan, workload: Workload, cause: str) -> Plan:
        if smaller := smaller_plan(graph.manifest, workload, plan):
            return smaller
        remedy = "Use a smaller tile" if self._tile else "Free some memory"
        raise OutOfMemoryError(
            f"Memory ran out on {plan.window[1]}x{plan.window[0]} tiles ({cause}). "
            f"{remedy}, or select fewer views."
        )

    def _attempt(
        self, request: Request, graph: StageBackends, workload: Workload, plan: Plan
    ) -> Job:
        if self._ready is None:
            self._ready = graph, workload, Workspace(graph, plan)
            self.plan = plan
        request = self._developer.prepared(request) if request.raws else request
        job = self._device.begin(request, plan.window, self._recorder.record)
        try:
            if request.raws:
                self._developer.run(request, job)
            self._ready[2].run(request, job, self.progress)
            job.submit()
        except BaseException:
            job.abandon()
            raise
        return job

    def _release(self) -> None:
        self._device.release()
        self._developer.close()
        ready, self._ready = self._ready, None
        if ready:
            ready[2].close()

    @contextmanager
    def last_workspace(self) -> Iterator[tuple[StageBackends, Workspace]]:
        with self._lock, self._device.current():
            assert self._ready
            yield self._ready[0], self._ready[2]

    def last_cameras(self) -> Any:
        """(cameras, H, W, C) on the host, if the last frame had a pixel format or a rig."""
        with self._lock, self._device.current():
            return (
                None
                if self._developer.pixels is None
                else self._device.read(self._developer.pixels)
            )

    def collect(self) -> None:
        """Never waits: a frame under way is counted the next time."""
        if self._lock.acquire(blocking=False):
            try:
                with self._device.current():
                    self._device.collect()
            finally:
                self._lock.release()

    def close(self) -> None:
        if os.getpid() != self._process:
            _INHERITED.append(self)  # freeing it would wait for threads that the child lacks
            return
        with self._lock, self._device.current():
            if not self._closed:
                self._closed = True
                self._release()
                for graph in self._graphs:
                    graph.close()
                self._device.close()
