"""The threads that run the kernels, each with scratch memory of its own."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lfrt.core.threads import usable_cores
from lfrt.kernels.layers.jobs import VECTOR_BYTES
from lfrt.kernels.layers.sharing import COUNTERS, FINISHED, POSTED, STARTED, spin_until
from lfrt.runtime.backends.numba.memory import aligned_zeros
from lfrt.runtime.fallbacks import Runner

WORK_A_THREAD = 150_000  # values through memory, or their like, that repay another thread
NAP_SECONDS = 5e-5


@dataclass
class _Job:
    kernel: Callable[..., None]
    calls: dict[int, Sequence[object]]  # the arguments of each helper that has not yet begun


class Workers:
    """The calling thread is one of them. A layer may take only a tenth of a millisecond, so the
    helpers stay awake for a moment after each, in case another follows."""

    def __init__(self) -> None:
        self.count = usable_cores()
        self._pool = ThreadPoolExecutor(max(1, self.count - 1), "lfrt-layer")
        self._board = aligned_zeros(8 * (COUNTERS + self.count), np.int64).reshape(
            -1, VECTOR_BYTES // 8
        )
        self._address = self._board.ctypes.data
        self._seats: dict[int, NDArray[np.int64]] = {}  # by the number of threads
        self._scratch = [aligned_zeros(0, np.uint8)] * self.count
        self._job: _Job
        self._awake: set[int] = set()

    def scratch(self, size: int) -> list[NDArray[np.uint8]]:
        """For each thread. Its user must keep it, since a larger one may replace it."""
        if self._scratch[0].size < size:
            self._scratch = [aligned_zeros(2 * size, np.uint8) for _ in range(self.count)]
        return self._scratch

    def shared(self, kernel: Callable[..., None], arguments: Sequence[object], work: int) -> Runner:
        return self.apart(kernel, [arguments] * self.count, work)

    def apart(
        self, kernel: Callable[..., None], arguments: Sequence[Sequence[object]], work: int
    ) -> Runner:
        """Each thread has its own `arguments`. The kernel's last one is that thread's seat."""
        threads = min(self.count, 1 + work // WORK_A_THREAD)
        table = np.array([(thread, threads, self._address) for thread in range(threads)])
        seats = self._seats.setdefault(threads, table)
        calls = {
            thread: (*arguments[thread], seat.ctypes.data) for thread, seat in enumerate(seats)
        }
        return lambda: self._run(_Job(kernel, dict(calls)))

    def _run(self, job: _Job) -> None:
        own_call = job.calls.pop(0)
        helpers = list(job.calls)
        self._board[FINISHED:] = 0
        self._job = job
        self._board[POSTED, 0] += 1
        for helper in helpers:
            if helper not in self._awake:
                self._awake.add(helper)
                self._pool.submit(self._help, helper)
        try:
            job.kernel(*own_call)
        finally:
            # Either a helper takes its call or this does, so a late one is not waited for.
            begun = sum(job.calls.pop(helper, None) is None for helper in helpers)
            while begun and not spin_until(self._address, FINISHED, begun, False):
                time.sleep(NAP_SECONDS)

    def _help(self, helper: int) -> None:
        try:
            another_follows = True
            # A job may be posted after the spinning ends, while this waits for the GIL.
            while another_follows or helper in self._job.calls:
                following = int(self._board[POSTED, 0]) + 1
                job = self._job
                call = job.calls.pop(helper, None)
                try:
                    if call:
                        job.kernel(*call)
                finally:
                    another_follows = spin_until(self._address, STARTED, following, bool(call))
        finally:
            self._awake.discard(helper)

    def close(self) -> None:
        self._pool.shutdown()
