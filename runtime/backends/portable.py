"""Stages as NVIDIA's libraries read them correctly.

Opset 20 renamed GridSample's modes. TensorRT up to 11.1 and TensorRT-RTX up to 1.5 take the new
names as nearest-neighbour in silence, and ONNX Runtime long had no CUDA kernel for the new version.
"""

from typing import Any

from lfrt.core.errors import require
from lfrt.kernels.driver import extra_for

OLD_MODES = {"linear": "bilinear", "cubic": "bicubic", "nearest": "nearest"}
OPSET = 20
OLD_OPSET = 19
NEW_IN_OPSET_20 = {"AffineGrid", "DFT", "Gelu"}


def with_old_sampling(model: bytes, *, valid: bool) -> tuple[bytes, dict[str, str]]:
    """The model with the old names, and each sampling node's mode.

    The old names are valid ONNX only at opset 19. With `valid`, a model that cannot go back to that
    is left alone. TensorRT takes them at any opset.
    """
    if b"GridSample" not in model:
        return model, {}
    ir: Any = require("onnx_ir", extra_for("cuda"), "A model that warps its views")
    parsed = ir.from_proto(require("onnx", extra_for("cuda"), "It").load_model_from_string(model))
    goes_back = parsed.opset_imports[""] == OPSET and not any(
        node.op_type in NEW_IN_OPSET_20 for node in parsed.graph
    )
    if valid and not goes_back:
        return model, {}
    modes = {}
    for node in parsed.graph:
        if node.op_type == "GridSample":
            modes[node.name] = mode = node.attributes.get_string("mode", "linear")
            node.attributes.add(ir.AttrString("mode", OLD_MODES[mode]))
    if goes_back:
        parsed.opset_imports[""] = OLD_OPSET
    return ir.to_proto(parsed).SerializeToString(), modes
