"""The stages bound to the runtime's buffers and stream, compiled, and captured as CUDA graphs."""

import logging
import time
import timeit
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from lfrt.core.arrays import Array
from lfrt.core.cache import COMPILER_CACHES, library_caches
from lfrt.core.errors import AbsentError, Error
from lfrt.core.precisions import Precision
from lfrt.kernels.driver import CAPTURE_LOCK
from lfrt.runtime.backends.base import Backend, LayerTime, Tensors
from lfrt.runtime.backends.pytorch import interpreter, tuning
from lfrt.runtime.bundle.folder import Bundle
from lfrt.runtime.devices.base import Device
from lfrt.runtime.devices.cuda import Cuda
from lfrt.runtime.fallbacks import CUDA_GRAPHS, Runner
from lfrt.runtime.tiling.planner import MemoryUse

log = logging.getLogger("lfrt")

# Below these, compiling never repays its time.
MIN_GPU_PIXELS = 64 * 64
MIN_CPU_PIXELS = 200 * 200
TIMED_RUNS = 8


class OnCpu:
    """How PyTorch reaches a device's memory and stream."""

    kind = "cpu"
    gpu: str | None = None

    def tensor(self, array: Array) -> torch.Tensor:
        return torch.as_tensor(array)

    def current(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def run(self, runner: Runner) -> None:
        """After all that is on the stream."""
        runner()

    def captured(self, runner: Runner) -> Runner:
        return runner

    def wait(self) -> None:
        """Nothing is ever in flight."""

    release = wait


class OnGpu(OnCpu):
    kind = "cuda"

    def __init__(self, device: Cuda) -> None:
        if not torch.cuda.is_available():
            kind = Error if torch.version.cuda else AbsentError
            raise kind(
                f"PyTorch {torch.__version__} sees no GPU. Install a CUDA build that suits the "
                "driver."
            )
        self.gpu = device.gpu.name
        self._stream = torch.cuda.ExternalStream(device.stream, device.gpu.index)
        self._pool: Any = None

    def tensor(self, array: Array) -> torch.Tensor:
        return torch.as_tensor(array, device=self._stream.device)

    def current(self) -> AbstractContextManager[Any]:
        return torch.cuda.stream(self._stream)

    def captured(self, runner: Runner) -> Runner:
        """The stages share one pool, since they never run at once."""
        runner()  # cuDNN and cuBLAS set themselves up on a first call, which cannot be captured
        graph = torch.cuda.CUDAGraph()
        # Not `torch.cuda.graph`, which synchronises the device while others may be capturing.
        graph.capture_begin(self._pool and self._pool.pool(), capture_error_mode="relaxed")
        try:
            runner()
        finally:
            graph.capture_end()
        self._pool = self._pool or graph

        def replay(owner_of_the_weights: Runner = runner) -> None:
            graph.replay()

        return replay

    def wait(self) -> None:
        self._stream.synchronize()

    def release(self) -> None:
        self._pool = None
        with CAPTURE_LOCK:
            torch.cuda.empty_cache()


class Torch(Backend):
    name = "torch"
    channels_last = True
    memory_use = MemoryUse(slack=2.5)

    def __init__(
        self, bundle: Bundle, precision: Precision, device: Device, stages: Sequence[int]
    ) -> None:
        super().__init__(bundle, precision, device, stages)
        self._place = OnGpu(device) if isinstance(device, Cuda) else OnCpu()
        self._plain: list[interpreter.Specialised] = []
        self._runners: list[Runner] = []  # the best form of each bound stage
        self._replays: list[Runner] = []  # the same, captured
        self.for_each_stage(lambda _, model: interpreter.parse(model))

    @contextmanager
    def _settings(self) -> Iterator[None]:
        """Whatever the calling program has set, and only for the length of the call."""
        no_autocast = torch.autocast(self._place.kind, enabled=False)
        with self.failures_as_errors(), torch.no_grad(), no_autocast, self._place.current():
            yield

    @contextmanager
    def _uncaptured(self, benchmark: bool = False) -> Iterator[None]:
        """cuDNN's switches are the whole process's, and tuning synchronises the whole device."""
        if self._place.gpu is None:
            yield
            return
        with CAPTURE_LOCK, library_switches(benchmark):
            yield

    @contextmanager
    def bound(self, stages: Sequence[Tensors]) -> Iterator[list[Runner]]:
        try:
            with self._settings():
                for model, arrays in zip(self.models, stages, strict=True):
                    tensors = {name: self._place.tensor(array) for name, array in arrays.items()}
                    self._plain.append(interpreter.Specialised(interpreter.parse(model), tensors))
            self._runners += self._plain
            self._replays += [partial(self._call, index) for index in range(len(stages))]
            yield [partial(self._run, index) for index in range(len(stages))]
        finally:
            self.close()
            self._place.release()

    def _run(self, index: int) -> None:
        with self._settings():
            self._replays[index]()

    def _call(self, index: int) -> None:
        with self._uncaptured():
            self._place.run(self._runners[index])

    def _repays_compiling(self, plain: interpreter.Specialised) -> bool:
        pixels = max(tensor.shape[2:].numel() for tensor in plain.tensors.values())
        return pixels >= (MIN_GPU_PIXELS if self._place.gpu else MIN_CPU_PIXELS)

    def would_compile(self) -> bool:
        return any(map(self._repays_compiling, self._plain))

    def speed_up(self, compiling: bool) -> None:
        compiling = compiling and self.would_compile()
        with self._settings(), self._uncaptured(benchmark=compiling):
            self._place.wait()
            if compiling:
                with library_caches(COMPILER_CACHES):
                    self._compile()
                self._place.release()  # what the trials allocated
            for index, runner in enumerate(self._runners if self._place.gpu else ()):
                with self.fallbacks.attempt(CUDA_GRAPHS):
                    replay = self._place.captured(runner)
                    direct = partial(self._call, index)
                    self._replays[index] = self.fallbacks.guarded(CUDA_GRAPHS, replay, direct)

    def _compile(self) -> None:
        log.warning(
            "Compiling %s for this frame size. The first time, that may take a few minutes. "
            "To do without, load it with compile=False.",
            self.bundle.manifest.name,
        )
        for index, (model, plain) in enumerate(zip(self.models, self._plain, strict=True)):
            started = time.perf_counter()
            form = "interpreted"
            if self._repays_compiling(plain):
                ports = self.bundle.manifest.description.outputs[1:]
                maps = [port.name for port in ports if port.colour == "map"]
                fastest, form = tuning.fastest_runner(
                    model, plain, self._place.gpu, self._seconds, self.fallbacks, maps
                )
                self._runners[index] = self.fallbacks.guarded(tuning.COMPILER, fastest, plain)
            seconds = time.perf_counter() - started
            log.info("Stage %d runs %s, after %.1f s.", self.stages[index], form, seconds)

    def _seconds(self, runner: Runner) -> float:
        """For one run, at best."""

        def once() -> None:
            replay()
            self._place.wait()

        replay = runner
        with self.fallbacks.attempt(CUDA_GRAPHS):
            replay = self._place.captured(runner)
        return min(timeit.repeat(once, number=1, repeat=TIMED_RUNS))

    def layer_times(self, index: int, tensors: Tensors) -> list[LayerTime]:
        on_gpu = self._place.kind == "cuda"
        activity = ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU
        with self._settings(), profile(activities=[activity]) as trace:
            self._call(index)
            self._place.wait()
        events = trace.events() or []
        spent = [e.self_device_time_total if on_gpu else e.self_cpu_time_total for e in events]
        return [
            LayerTime(e.name, time / 1000)
            for e, time in zip(events, spent, strict=True)
            if time >= 1
        ]

    def close(self) -> None:
        for forms in (self._plain, self._runners, self._replays):
            forms.clear()


@contextmanager
def library_switches(benchmark: bool) -> Iterator[None]:
    """With `benchmark`, cuDNN times its kernels for each convolution, and keeps the fastest."""
    # TF32 keeps ten bits of each factor, which would miss the FP32 gate. These are the older
    # switches, since Inductor reads those and fails if the newer ones disagree.
    switches: list[tuple[object, str, bool]] = [
        (torch.backends.cudnn, "allow_tf32", False),
        (torch.backends.cuda.matmul, "allow_tf32", False),
        (torch.backends.cudnn, "benchmark", benchmark),
    ]
    with ExitStack() as stack:
        for library, name, value in switches:
            stack.callback(setattr, library, name, getattr(library, name))
            setattr(library, name, value)
        yield
