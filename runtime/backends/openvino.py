"""OpenVINO on the CPU, compiled for each window size."""

import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import numpy as np

from lfrt.core.errors import AbsentError, require
from lfrt.core.precisions import BF16, Precision
from lfrt.runtime.backends.base import Backend, LayerTime, Tensors
from lfrt.runtime.bundle.folder import Bundle
from lfrt.runtime.bundle.manifest import EQUALISED
from lfrt.runtime.devices.base import Device
from lfrt.runtime.fallbacks import Runner
from lfrt.runtime.tiling.planner import MemoryUse

TELEMETRY = "openvino_telemetry"
# As measured: in any other precision, and in BF16. The planner counts four bytes a value in both.
SLACKS = (1, 0.85)
SLACKS_WITH_FEATURES = (1.85, 1.05)  # which pass from stage to stage


@cache
def import_openvino() -> Any:
    """OpenVINO reports its own import over the network, unless its telemetry fails to import."""
    hidden = sys.modules.get(TELEMETRY)
    sys.modules[TELEMETRY] = None  # type: ignore[assignment]
    try:
        return require("openvino", "openvino", "The openvino back end")
    finally:
        del sys.modules[TELEMETRY]
        if hidden:
            sys.modules[TELEMETRY] = hidden


def read_model(core: Any, stage: bytes) -> Any:
    """OpenVINO moves an INT8 rounding above a concatenation, and the convolution that follows
    then comes out wrong. A maximum that changes nothing holds the rounding in place."""
    model = core.read_model(stage)
    operators = import_openvino().opset13
    for node in model.get_ordered_ops():
        if node.get_type_name() == "Multiply" and node.get_friendly_name().endswith(EQUALISED):
            source = node.input_value(0)
            if source.get_node().get_type_name() == "Concat":
                lowest = operators.constant(-3e38, source.get_element_type())
                node.input(0).replace_source_output(operators.maximum(source, lowest).output(0))
    return model


class OpenVino(Backend):
    name = "openvino"
    channels_last = True

    def __init__(
        self, bundle: Bundle, precision: Precision, device: Device, stages: Sequence[int]
    ) -> None:
        super().__init__(bundle, precision, device, stages)
        self._ov = import_openvino()
        slacks = SLACKS_WITH_FEATURES if bundle.manifest.channels_last_tensors() else SLACKS
        self.memory_use = MemoryUse(slacks[precision is BF16], stages_share_memory=False)
        with self.failures_as_errors():
            self._core = self._ov.Core()
            abilities = self._core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
            if precision is BF16 and "BF16" not in abilities:
                raise AbsentError("This CPU has no BF16 instructions. Use fp32.")
        self._networks = self.for_each_stage(lambda _, model: read_model(self._core, model))

    @contextmanager
    def bound(self, stages: Sequence[Tensors]) -> Iterator[list[Runner]]:
        with self.failures_as_errors():
            requests = [self._request(*pair) for pair in zip(self._networks, stages, strict=True)]
        runners: list[Runner] = [partial(self._run, request) for request in requests]
        del requests
        try:
            yield runners
        finally:
            runners.clear()

    def runner_for(self, model: bytes, tensors: Tensors) -> Runner:
        """For a piece of another back end's stage."""
        return partial(self._run, self._request(read_model(self._core, model), tensors))

    def _request(self, model: Any, tensors: Tensors, profile: bool = False) -> Any:
        sized = model.clone()
        inputs = {name for port in sized.inputs for name in port.names}
        sized.reshape(
            {name: list(array.shape) for name, array in tensors.items() if name in inputs}
        )
        self._regroup_without_reordering(sized)
        arrays = {name: np.asarray(array) for name, array in tensors.items()}
        ends = self._ov.preprocess.PrePostProcessor(sized)
        for name, array in arrays.items():
            if not array.flags.c_contiguous:
                end = ends.input(name) if name in inputs else ends.output(name)
                end.model().set_layout(self._ov.Layout("NCHW"))
                end.tensor().set_layout(self._ov.Layout("NHWC"))
                arrays[name] = array.transpose(0, 2, 3, 1)
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            # Left alone, it would compute everything in BF16. "dynamic" keeps the graph's types.
            "INFERENCE_PRECISION_HINT": "dynamic" if self.precision is BF16 else "f32",
            "ENABLE_CPU_PINNING": False,  # the cores belong to the calling program
            "PERF_COUNT": profile,
        }
        request = self._core.compile_model(ends.build(), "CPU", settings).create_infer_request()
        for name, array in arrays.items():
            request.set_tensor(name, self._ov.Tensor(array, shared_memory=True))
        return request

    def _regroup_without_reordering(self, model: Any) -> None:
        """Its convolutions are channels-last, where a reshape between views and channels takes
        two slow reorderings. A split and a concatenation take one copy."""
        operators = self._ov.opset13
        for node in model.get_ordered_ops():
            if node.get_type_name() != "Reshape" or node.get_output_partial_shape(0).is_dynamic:
                continue
            before, after = list(node.get_input_shape(0)), list(node.get_output_shape(0))
            regroups = len(before) == 4 and before[2:] == after[2:] and before[0] != after[0]
            if regroups and 1 in (before[0], after[0]) and min(before[1], after[1]) >= 16:
                axis = int(before[0] == 1)
                parts = operators.split(node.input_value(0), axis, max(before[0], after[0]))
                node.output(0).replace(operators.concat(parts.outputs(), 1 - axis).output(0))

    def _run(self, request: Any) -> None:
        with self.failures_as_errors():
            request.infer(share_outputs=True)

    def layer_times(self, index: int, tensors: Tensors) -> list[LayerTime]:
        request = self._request(self._networks[index], tensors, profile=True)
        self._run(request)
        # The counters are means over all runs, and the first run also touches its memory.
        first = {counter.node_name: counter.real_time for counter in request.profiling_info}
        self._run(request)
        moved = {
            node.get_friendly_name(): sum(
                math.prod(port.get_shape()) * port.get_element_type().size
                for port in (*node.inputs(), *node.outputs())
                if port.get_partial_shape().is_static
            )
            for node in request.get_compiled_model().get_runtime_model().get_ordered_ops()
        }
        return [
            LayerTime(
                f"{counter.node_type} {counter.node_name} ({counter.exec_type})",
                max(0, (2 * counter.real_time - first[counter.node_name]).total_seconds()) * 1000,
                moved.get(counter.node_name),
            )
            for counter in request.profiling_info
            if counter.real_time
        ]

    def close(self) -> None:
        self._networks.clear()
