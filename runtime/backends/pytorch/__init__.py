"""The bundle's graph compiled by PyTorch, channels-last: the GPU path that needs no TensorRT."""

from lfrt.core.cache import COMPILER_CACHES, library_caches
from lfrt.core.errors import require

require("torch", "torch", "The torch back end")
require("onnx_ir", "torch", "The torch back end")

with library_caches(COMPILER_CACHES):  # Inductor makes its folder as it is imported
    require("torch._inductor.lowering", "torch", "The torch back end")
