"""Every back end, from the fastest. To add one, subclass `Backend` and add its row."""

import importlib
from typing import NamedTuple

from lfrt.core.precisions import BF16, FP16, FP32, GPU_PRECISIONS, Precision
from lfrt.runtime.backends.base import Backend


class BackendRow(NamedTuple):
    path: str  # of its class, which is imported on first use
    # The precisions that are worth running there, from the fastest.
    on_gpu: tuple[Precision, ...]
    on_cpu: tuple[Precision, ...]
    auto_on_cpu: bool = True

    def load(self) -> type[Backend]:
        module, _, name = f"lfrt.runtime.backends.{self.path}".rpartition(".")
        kind: type[Backend] = getattr(importlib.import_module(module), name)
        return kind


OWN_KERNELS = "numba"

BACKENDS = {
    "tensorrt": BackendRow("tensorrt.TensorRT", GPU_PRECISIONS, ()),
    # PyTorch is never the fastest on a CPU, and is slow to import.
    "torch": BackendRow("pytorch.backend.Torch", GPU_PRECISIONS, (FP32,), auto_on_cpu=False),
    OWN_KERNELS: BackendRow("numba.backend.Numba", (), (BF16, FP32)),
    "openvino": BackendRow("openvino.OpenVino", (), (BF16, FP32)),
    "onnxruntime": BackendRow("onnxruntime.OnnxRuntime", (FP16, FP32), (FP32,)),
}
ON_GPU = [name for name, row in BACKENDS.items() if row.on_gpu]
ON_CPU = [name for name, row in BACKENDS.items() if row.on_cpu]
