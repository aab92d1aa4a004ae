"""The bundle's graph compiled by PyTorch, channels-last: the GPU path that needs no TensorRT."""

from lfrt.core.errors import require

require("torch", "torch", "The torch back end")
require("onnx_ir", "torch", "The torch back end")
