"""What a user could do without lfrt: PyTorch's own export on a back end, or `torch.compile`.

These run the network alone, on floats that are already in its layout and on its device. lfrt's own
times include the pixels' way in and out.
"""

import copy
import io
import warnings
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lfrt.core.cache import COMPILER_CACHES, library_caches
from lfrt.core.errors import Error, brief
from lfrt.core.precisions import FP32, PRECISIONS
from lfrt.evaluation.timing import milliseconds
from lfrt.export.checks.cases import generated_views, with_images
from lfrt.export.frontend.adapter import Adapter, item_of
from lfrt.export.frontend.sources import Source
from lfrt.export.planes import graph_inputs
from lfrt.runtime.backends import tensorrt_builder
from lfrt.runtime.backends.openvino import import_openvino
from lfrt.runtime.backends.table import BACKENDS, OWN_KERNELS

Run = Callable[[], object]


class _Plain(nn.Module):
    """The module on its own inputs, returning only its result."""

    def __init__(self, adapter: Adapter, size: Sequence[int]) -> None:
        super().__init__()
        self.adapter = adapter
        self.size = size

    def forward(self, *given: Tensor) -> Any:
        return item_of(
            self.adapter.call_with(given, self.size), self.adapter.description.outputs[0].key
        )


def plain_module(source: Source, size: tuple[int, int]) -> tuple[nn.Module, list[Tensor]]:
    """With inputs for it, from a generated scene."""
    description = source.description
    planes, *positions = map(
        torch.tensor,
        graph_inputs(
            with_images(generated_views(description, size), description), description
        ).values(),
    )
    module = _Plain(source.adapter, planes.shape[2:])
    inputs = [*source.adapter.arguments(planes), *positions]
    return module, inputs


def stock_time(
    source: Source, size: tuple[int, int], backend: str, device: str, precision: str, seconds: float
) -> dict[str, Any]:
    """INT8 has no stock path without a calibration, so its peer is the fastest float type.

    The peer of our own kernels is the fastest library that is installed.
    """
    if backend == OWN_KERNELS:
        backend = "openvino" if find_spec("openvino") else "onnxruntime"
    if PRECISIONS[precision].is_quantised:
        row = BACKENDS[backend]
        precision = (row.on_cpu if device == "cpu" else row.on_gpu)[0].name
    if backend == "onnxruntime" and device == "cpu":  # it has nothing narrower there
        precision = FP32.name
    module, inputs = plain_module(source, size)
    label = "torch.compile" if backend == "torch" else f"torch.onnx.export on {backend}"
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            run = PEERS[backend](module, inputs, device, precision)
            run()
            times = milliseconds(run, seconds, least=2)
    except Exception as error:  # a peer may fail in any way, and lfrt's own figure still stands
        raise Error(f"{label} fails on {source.name} ({brief(error)}).") from error
    return {
        "protocol": label,
        "device": device,
        "precision": precision,
        "ms": float(np.median(times)),
    }


def _exported(module: nn.Module, inputs: Sequence[Tensor]) -> bytes:
    stream = io.BytesIO()
    torch.onnx.export(module, tuple(inputs), stream, opset_version=20, dynamo=False)  # type: ignore[arg-type]
    return stream.getvalue()


def _openvino(module: nn.Module, inputs: list[Tensor], device: str, precision: str) -> Run:
    core = import_openvino().Core()
    hint = {"INFERENCE_PRECISION_HINT": "bf16" if precision == "bf16" else "f32"}
    request = core.compile_model(
        core.read_model(_exported(module, inputs)), "CPU", hint
    ).create_infer_request()
    arrays = [tensor.numpy() for tensor in inputs]
    return lambda: request.infer(arrays, share_inputs=True, share_outputs=True)


def _onnxruntime(module: nn.Module, inputs: list[Tensor], device: str, precision: str) -> Run:
    import onnxruntime

    if device != "cpu":
        module, inputs = _on_gpu(module, inputs, device, precision)
    provider = "CPUExecutionProvider" if device == "cpu" else "CUDAExecutionProvider"
    session = onnxruntime.InferenceSession(_exported(module, inputs), providers=[provider])
    feed = {
        port.name: tensor.cpu().numpy()
        for port, tensor in zip(session.get_inputs(), inputs, strict=True)
    }
    return lambda: session.run(None, feed)


def _on_gpu(
    module: nn.Module, inputs: list[Tensor], device: str, precision: str
) -> tuple[nn.Module, list[Tensor]]:
    dtype = getattr(torch, PRECISIONS[precision].float_type)
    return copy.deepcopy(module).to(device, dtype), [tensor.to(device, dtype) for tensor in inputs]


def _tensorrt(module: nn.Module, inputs: list[Tensor], device: str, precision: str) -> Run:
    module, inputs = _on_gpu(module, inputs, device, precision)
    trt = tensorrt_builder.library().trt
    logger = tensorrt_builder.library().logger
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    if not (parser := trt.OnnxParser(network, logger)).parse(_exported(module, inputs)):
        raise ValueError(parser.get_error(0))
    engine = trt.Runtime(logger).deserialize_cuda_engine(
        builder.build_serialized_network(network, builder.create_builder_config())
    )
    context = engine.create_execution_context()
    tensors = [*inputs, module(*inputs).contiguous()]

    def run() -> None:
        context.execute_v2([tensor.data_ptr() for tensor in tensors])

    return run


def _compiled(module: nn.Module, inputs: list[Tensor], device: str, precision: str) -> Run:
    on_gpu = device != "cpu"
    mode = "max-autotune-no-cudagraphs" if on_gpu else None
    compiled = torch.compile(copy.deepcopy(module).to(device), mode=mode)
    inputs = [tensor.to(device) for tensor in inputs]

    def run() -> None:
        with torch.autocast(
            "cuda" if on_gpu else "cpu",
            getattr(torch, PRECISIONS[precision].float_type),
            enabled=precision != "fp32",
        ):
            compiled(*inputs)
        if on_gpu:
            torch.cuda.synchronize(device)

    with library_caches(COMPILER_CACHES):
        run()
    return run


PEERS = {
    "openvino": _openvino,
    "onnxruntime": _onnxruntime,
    "tensorrt": _tensorrt,
    "torch": _compiled,
}
