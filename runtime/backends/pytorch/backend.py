"""The stages bound to the runtime's buffers and stream, and captured as CUDA graphs."""

import timeit
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch

from lfrt.core.errors import Error
from lfrt.runtime.backends.base import Backend, Program, Tensors
from lfrt.runtime.backends.pytorch import interpreter, tuning
from lfrt.runtime.bundle.folder import Bundle
from lfrt.runtime.devices.base import Device
from lfrt.runtime.devices.cuda import Cuda
from lfrt.runtime.tiling.planner import Appetite


class Torch(Backend):
    name = "torch"
    channels_last = True
    appetite = Appetite(slack=2.5)

    def __init__(self, bundle: Bundle, precision: str, device: Device) -> None:
        super().__init__(bundle, precision, device)
        self._stream = None
        if isinstance(device, Cuda):
            if not torch.cuda.is_available():
                raise Error(f"PyTorch {torch.__version__} sees no GPU. Install a CUDA build of it.")
            self._stream = torch.cuda.ExternalStream(device.stream, device.gpu.index)
        self._graphs = [interpreter.parse(model) for model in self.models]

    @contextmanager
    def _settings(self) -> Iterator[None]:
        """Whatever the calling program has set, and only for the length of the call."""
        with ExitStack() as stack:
            stack.enter_context(self.failures_as_errors())
            stack.enter_context(torch.no_grad())
            stack.enter_context(
                torch.autocast("cpu" if self._stream is None else "cuda", enabled=False)
            )
            if self._stream is not None:
                stack.enter_context(torch.cuda.stream(self._stream))
            yield

    @contextmanager
    def bound(self, stages: Sequence[Tensors]) -> Iterator[list[Program]]:
        programs: list[Program] = []
        try:
            with self._settings(), exact_float32():
                pool = None if self._stream is None else torch.cuda.graph_pool_handle()
                for index, arrays in enumerate(stages):
                    programs.append(partial(self._run, self._program(index, arrays, pool)))
            yield programs
        finally:
            programs.clear()
            if self._stream is not None:
                torch.cuda.empty_cache()

    def _program(self, stage: int, arrays: Tensors, pool: object) -> Program:
        graph, stream = self._graphs[stage], self._stream
        tensors = {
            n: torch.as_tensor(a, device=getattr(stream, "device", None)) for n, a in arrays.items()
        }
        if stream is None:
            return interpreter.Specialised(graph, tensors)
        gpu = torch.cuda.get_device_name(stream.device)
        graph = tuning.fastest_graph(
            graph, self.models[stage], tensors, gpu, partial(_time, stream)
        )
        return Captured(interpreter.Specialised(graph, tensors), stream, pool)

    def _run(self, program: Program) -> None:
        with self._settings():
            program()

    def close(self) -> None:
        self._graphs.clear()


class Captured:
    """A program as a CUDA graph. The stages share one pool, since they never run at once."""

    def __init__(self, program: Program, stream: torch.cuda.Stream, pool: object) -> None:
        self._program = program  # it owns the weights that the graph reads
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, pool, stream, "relaxed"):  # type: ignore[arg-type]
            program()

    def __call__(self) -> None:
        self._graph.replay()


def _time(stream: torch.cuda.Stream, program: Program) -> float:
    """Seconds for one replay, at best."""
    captured = Captured(program, stream, None)

    def replay() -> None:
        captured()
        stream.synchronize()

    return min(timeit.repeat(replay, number=1, repeat=8))


@contextmanager
def exact_float32() -> Iterator[None]:
    """TF32 keeps ten bits of each factor, which would miss the FP32 gate."""
    switches = [torch.backends.cudnn.conv, torch.backends.cuda.matmul]  # type: ignore[attr-defined]
    with ExitStack() as stack:
        for switch in switches:
            stack.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
            switch.fp32_precision = "ieee"
        yield
