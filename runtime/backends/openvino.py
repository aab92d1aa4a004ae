"""OpenVINO on the CPU, compiled for each window size."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

from lfcore.errors import require
from runtime.backends.base import Backend, Program, Tensors
from runtime.bundle import Bundle
from runtime.devices.base import Device
from runtime.planner import Appetite

TELEMETRY = "openvino_telemetry"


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


class OpenVino(Backend):
    name = "openvino"
    appetite = Appetite(slack=1, stages_share_memory=False)

    def __init__(self, bundle: Bundle, precision: str, device: Device) -> None:
        super().__init__(precision, device)
        self._ov = import_openvino()
        with self.failures_as_errors():
            self._core = self._ov.Core()
            self._models = [self._core.read_model(stage) for stage in bundle.stages(precision)]

    @contextmanager
    def bound(self, stages: Sequence[Tensors]) -> Iterator[list[Program]]:
        with self.failures_as_errors():
            requests = [self._request(*pair) for pair in zip(self._models, stages, strict=True)]
        programs: list[Program] = [partial(self._run, request) for request in requests]
        del requests
        try:
            yield programs
        finally:
            programs.clear()

    def _request(self, model: Any, tensors: Tensors) -> Any:
        sized = model.clone()
        names = {name for port in sized.inputs for name in port.names}
        sized.reshape({name: list(array.shape) for name, array in tensors.items() if name in names})
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            # Left alone, it would compute FP32 graphs in BF16 wherever the CPU can.
            "INFERENCE_PRECISION_HINT": "f32",
            "ENABLE_CPU_PINNING": False,  # the cores belong to the calling program
        }
        request = self._core.compile_model(sized, "CPU", settings).create_infer_request()
        for name, array in tensors.items():
            request.set_tensor(name, self._ov.Tensor(array, shared_memory=True))
        return request

    def _run(self, request: Any) -> None:
        with self.failures_as_errors():
            request.infer(share_outputs=True)

    def close(self) -> None:
        self._models.clear()
