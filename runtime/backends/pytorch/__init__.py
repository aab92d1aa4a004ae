"""The bundle's graph run by PyTorch, channels-last: the GPU path that needs no TensorRT."""

from lfrt.core.errors import require

require("torch", "torch", "The torch back end")
require("onnx", "torch", "The torch back end")
