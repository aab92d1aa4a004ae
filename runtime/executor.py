"""One frame at a time through the one workspace, which is remade when frames change."""

import threading
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from lfrt.core.errors import Error, OutOfMemoryError, brief
from lfrt.runtime.backends.base import Backend
from lfrt.runtime.bundle.manifest import Manifest
from lfrt.runtime.devices.base import Job, Report
from lfrt.runtime.request import Request
from lfrt.runtime.stats import Recorder
from lfrt.runtime.tiling.planner import Demand, Plan, plan_tiles, smaller_plan
from lfrt.runtime.tiling.workspace import Workspace


class Executor:
    def __init__(
        self,
        manifest: Manifest,
        backend: Backend,
        tile: int | None,
        memory_limit: int | None,
        recorder: Recorder,
    ) -> None:
        self._manifest, self._backend, self._device = manifest, backend, backend.device
        self._tile, self._recorder = tile, recorder
        with self._device.current():
            self._limit = memory_limit or self._device.default_memory_limit()
        self._lock = threading.Lock()
        self._closed = False
        self._ready: tuple[Demand, Workspace] | None = None
        self.plan: Plan | None = None
        self.progress: Callable[[float], object] = float

    def run(self, request: Request, submitted: Callable[[], None] | None = None) -> Report | None:
        with self._lock:
            if self._closed:
                raise Error("This engine is closed. Load another.")
            job = self._submit(request)
        if submitted:
            submitted()
        return job.finish()  # outside the lock, so that the next frame starts meanwhile

    def _submit(self, request: Request) -> Job:
        demand = Demand(
            *request.size,
            views=len(request.selection.positions),
            group_pixels=self._device.group_pixels,
            half=self._backend.half,
            staging=request.pixel_bytes() * self._device.staged_copies,
            held=request.relayed_bytes,
            tile=self._tile,
            appetite=self._backend.appetite,
        )
        if self._ready and self._ready[0] == demand:
            plan = self._ready[1].plan
        else:
            plan = plan_tiles(self._manifest, demand, self._limit)
            self._release()
        while True:
            try:
                return self._attempt(request, demand, plan)
            except (OutOfMemoryError, MemoryError) as error:
                cause = brief(error)  # leaving the handler lets go of the failed attempt's buffers
            self._release()
            plan = self._smaller(plan, demand, cause)
            self._recorder.count("retries")

    def _smaller(self, plan: Plan, demand: Demand, cause: str) -> Plan:
        if smaller := smaller_plan(self._manifest, demand, plan):
            return smaller
        remedy = "Use a smaller tile" if self._tile else "Free some memory"
        raise OutOfMemoryError(
            f"Memory ran out on {plan.window[1]}x{plan.window[0]} tiles ({cause}). "
            f"{remedy}, or select fewer views."
        )

    def _attempt(self, request: Request, demand: Demand, plan: Plan) -> Job:
        if self._ready is None:
            self._ready = demand, Workspace(self._manifest, self._backend, plan)
            self.plan = plan
        job = self._device.begin(request, plan.window, self._recorder.record)
        try:
            self._ready[1].run(request, job, self.progress)
            job.submit()
        except BaseException:
            job.abandon()
            raise
        return job

    def _release(self) -> None:
        self._device.release()
        ready, self._ready = self._ready, None
        if ready:
            ready[1].close()

    def buffers(self) -> dict[str, NDArray[Any]]:
        with self._lock:
            assert self._ready
            return {
                name: self._device.read(array) for name, array in self._ready[1].buffers.items()
            }

    def collect(self) -> None:
        """Never waits: a frame under way is counted the next time."""
        if self._lock.acquire(blocking=False):
            try:
                with self._device.current():
                    self._device.collect()
            finally:
                self._lock.release()

    def close(self) -> None:
        with self._lock, self._device.current():
            if not self._closed:
                self._closed = True
                self._release()
                self._backend.close()
                self._device.close()
