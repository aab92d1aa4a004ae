"""The stages bound to the runtime's buffers and stream, compiled, and captured as CUDA graphs."""

import timeit
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from lfrt.core.errors import AbsentError, Error
from lfrt.kernels.driver import CAPTURE_LOCK
from lfrt.runtime.backends.base import Backend, LayerTime, Program, Tensors
from lfrt.runtime.backends.pytorch import interpreter, tuning
from lfrt.runtime.bundle.folder import Bundle
from lfrt.runtime.devices.base import Device
from lfrt.runtime.devices.cuda import Cuda
from lfrt.runtime.tiling.planner import MemoryUse


class OnCpu:
    """How PyTorch reaches a device's memory and stream."""

    kind = "cpu"
    gpu: str | None = None

    def tensor(self, array: Any) -> torch.Tensor:
        return torch.as_tensor(array)

    def current(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def captured(self, program: Program) -> Program:
        return program

    def wait(self) -> None:
        """Nothing is ever in flight."""

    release = wait

    def seconds(self, program: Program) -> float:
        """For one replay, at best."""
        replay = self.captured(program)

        def once() -> None:
            replay()
            self.wait()

        return min(timeit.repeat(once, number=1, repeat=8))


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

    def tensor(self, array: Any) -> torch.Tensor:
        return torch.as_tensor(array, device=self._stream.device)

    def current(self) -> AbstractContextManager[Any]:
        return torch.cuda.stream(self._stream)

    def captured(self, program: Program) -> Program:
        """The stages share one pool, since they never run at once."""
        program()  # cuDNN and cuBLAS set themselves up on a first call, which cannot be captured
        graph = torch.cuda.CUDAGraph()
        # Not `torch.cuda.graph`, which synchronises the device while others may be capturing.
        graph.capture_begin(self._pool and self._pool.pool(), capture_error_mode="relaxed")
        try:
            program()
        finally:
            graph.capture_end()
        self._pool = self._pool or graph

        def replay(owner_of_the_weights: Program = program) -> None:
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
        self, bundle: Bundle, precision: str, device: Device, stages: Sequence[int]
    ) -> None:
        super().__init__(bundle, precision, device, stages)
        self._place = OnGpu(device) if isinstance(device, Cuda) else OnCpu()
        self._programs: list[Program] = []
        self.for_each_stage(lambda _, model: interpreter.parse(model))

    @contextmanager
    def _settings(self) -> Iterator[None]:
        """Whatever the calling program has set, and only for the length of the call."""
        no_autocast = torch.autocast(self._place.kind, enabled=False)
        with self.failures_as_errors(), torch.no_grad(), no_autocast, self._place.current():
            yield

    @contextmanager
    def bound(self, stages: Sequence[Tensors]) -> Iterator[list[Program]]:
        place, replays = self._place, []
        try:
            # Compiling tunes kernels, which synchronises the whole device.
            with CAPTURE_LOCK, self._settings(), exact_float32(place.gpu is not None):
                for model, arrays in zip(self.models, stages, strict=True):
                    tensors = {name: place.tensor(array) for name, array in arrays.items()}
                    self._programs.append(
                        tuning.fastest_program(model, tensors, place.gpu, place.seconds)
                    )
                place.release()  # what the trials allocated
                replays += [partial(self._run, place.captured(p)) for p in self._programs]
            yield replays  # type: ignore[misc]
        finally:
            replays.clear()
            self._programs.clear()
            place.release()

    def _run(self, program: Program) -> None:
        with self._settings():
            program()

    def layer_times(self, index: int, tensors: Tensors) -> list[LayerTime]:
        on_gpu = self._place.kind == "cuda"
        activity = ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU
        with CAPTURE_LOCK, exact_float32(on_gpu), profile(activities=[activity]) as trace:
            self._run(self._programs[index])
            self._place.wait()
        events = trace.events() or []
        spent = [e.self_device_time_total if on_gpu else e.self_cpu_time_total for e in events]
        return [
            LayerTime(e.name, time / 1000)
            for e, time in zip(events, spent, strict=True)
            if time >= 1
        ]

    def close(self) -> None:
        self._programs.clear()


@contextmanager
def exact_float32(on_gpu: bool) -> Iterator[None]:
    """TF32 keeps ten bits of each factor, which would miss the FP32 gate."""
    # The older switches, since Inductor reads those and fails if the newer ones disagree.
    switches: list[Any] = [torch.backends.cudnn, torch.backends.cuda.matmul] if on_gpu else []
    with ExitStack() as stack:
        for switch in switches:
            stack.callback(setattr, switch, "allow_tf32", switch.allow_tf32)
            switch.allow_tf32 = False
        yield
