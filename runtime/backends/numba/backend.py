"""The stages as steps over one arena."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import onnx
import onnx_ir as ir

from lfrt.core.errors import AbsentError
from lfrt.core.precisions import BF16, FP32, INT8, Precision
from lfrt.kernels.layers.jobs import Word
from lfrt.kernels.layers.words import WORDS
from lfrt.runtime.backends.base import Backend, LayerTime, Tensors
from lfrt.runtime.backends.numba.budget import OPENVINO_SHARE, memory_use_of
from lfrt.runtime.backends.numba.libraries import Libraries
from lfrt.runtime.backends.numba.lowering import lowered
from lfrt.runtime.backends.numba.memory import Memory, aligned_zeros
from lfrt.runtime.backends.numba.narrow import narrow_layers
from lfrt.runtime.backends.numba.steps import Machine, Step
from lfrt.runtime.backends.numba.tensors import Tensors as StageTensors
from lfrt.runtime.backends.numba.workers import Workers
from lfrt.runtime.backends.onnxruntime import shrink_arena
from lfrt.runtime.bundle.folder import Bundle
from lfrt.runtime.devices.base import Device
from lfrt.runtime.fallbacks import Runner

BoundSteps = list[tuple[Step, Runner]]

OWN_LAYERS = "its own CPU kernels for a stage"
PRECISION_WORDS = {FP32: Word.FLOAT, BF16: Word.BF16, INT8: Word.BYTES}


class Numba(Backend):
    name = "numba"
    channels_last = True

    def __init__(
        self, bundle: Bundle, precision: Precision, device: Device, stages: Sequence[int]
    ) -> None:
        super().__init__(bundle, precision, device, stages)
        if PRECISION_WORDS.get(precision) not in WORDS:
            raise AbsentError(f"The numba back end does not run {precision} on this CPU. Use fp32.")
        self._narrow = self.for_each_stage(
            lambda _, model: {} if precision is FP32 else narrow_layers(_graph_of(model))
        )
        self.models = self.read(FP32.name)
        self._graphs = self.for_each_stage(lambda _, model: _graph_of(model))
        graphs = dict(zip(stages, self._graphs, strict=True))
        self.memory_use = memory_use_of(
            bundle,
            graphs,
            sum(map(len, self.models)),
            lambda stage, arrays: self._plan(list(stages).index(stage), arrays),
        )
        self.models = []
        self._workers = Workers()
        self._stages: list[BoundSteps] = []

    @contextmanager
    def bound(self, stages: Sequence[Tensors]) -> Iterator[list[Runner]]:
        try:
            with self.failures_as_errors():
                memories = self._bind(stages)
            yield [partial(self._run, index) for index in range(len(stages))]
            del memories  # the kernels hold only their addresses, so they had to last until here
        finally:
            self._stages.clear()
            shrink_arena()

    def _bind(self, stages: Sequence[Tensors]) -> list[Memory]:
        plans = [self._plan(index, tensors) for index, tensors in enumerate(stages)]
        # The stages run one at a time, so they share the arena.
        arena = aligned_zeros(max(plan.lay_out() for plan in plans), np.uint8)
        libraries = Libraries(self.bundle, self.device, OPENVINO_SHARE * arena.size)
        for plan in plans:
            plan.memory.settle_in(arena)
            machine = Machine(plan.memory, self._workers, libraries.runner_for)
            self._stages.append([(step, step.bound(machine)) for step in plan.steps])
        return [plan.memory for plan in plans]

    def _plan(self, index: int, tensors: Tensors) -> StageTensors:
        arrays = {name: np.asarray(array) for name, array in tensors.items()}
        graph, narrow = self._graphs[index], self._narrow[index]
        with self.fallbacks.attempt(OWN_LAYERS):
            return lowered(graph, narrow, arrays)
        return lowered(graph, narrow, arrays, tries_kernels=False)

    def _run(self, index: int) -> None:
        for _, runner in self._stages[index]:
            runner()

    def layer_times(self, index: int, tensors: Tensors) -> list[LayerTime]:
        times = []
        for step, runner in self._stages[index]:
            started = time.perf_counter()
            runner()
            times.append(LayerTime(str(step), 1000 * (time.perf_counter() - started)))
        return times

    def close(self) -> None:
        self._workers.close()


def _graph_of(model: bytes) -> ir.Graph:
    return ir.from_proto(onnx.load_model_from_string(model)).graph
