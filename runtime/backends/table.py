"""Every back end, from the fastest. To add one, subclass `Backend` and add its row."""

import importlib
from typing import NamedTuple

from lfrt.runtime.backends.base import Backend

# The precisions that are worth running, from the fastest. INT8 is only ever chosen by name.
ON_ANY_GPU = ("fp16", "bf16", "fp32")


class Row(NamedTuple):
    path: str  # of its class, which is imported on first use
    on_gpu: tuple[str, ...]
    on_cpu: tuple[str, ...]
    auto_on_cpu: bool = True

    def load(self) -> type[Backend]:
        module, _, name = f"lfrt.runtime.backends.{self.path}".rpartition(".")
        kind: type[Backend] = getattr(importlib.import_module(module), name)
        return kind


BACKENDS = {
    "tensorrt": Row("tensorrt.TensorRT", ON_ANY_GPU, ()),
    # PyTorch is never the fastest on a CPU, and is slow to import.
    "torch": Row("pytorch.backend.Torch", ON_ANY_GPU, ("fp32",), auto_on_cpu=False),
    "openvino": Row("openvino.OpenVino", (), ("bf16", "fp32")),
    "onnxruntime": Row("onnxruntime.OnnxRuntime", ("fp16", "fp32"), ("fp32",)),
}
ON_GPU = [name for name, row in BACKENDS.items() if row.on_gpu]
ON_CPU = [name for name, row in BACKENDS.items() if row.on_cpu]
