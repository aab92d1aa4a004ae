"""Explicit Q/DQ in the form that TensorRT fuses: symmetric, with a float bias.

Only a convolution's input is quantised, so a residual path that reads the same tensor stays in
float. The channels' gains come first as a multiplication, which leaves one scale for the tensor.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from calibration.layers import LEVELS, Quantised


def with_qdq(stage: bytes, layers: Mapping[str, Quantised]) -> bytes:
    """The stage may be FP32 or FP16; each convolution keeps its own type around the integers."""
    model = onnx.load_model_from_string(stage)
    graph = model.graph
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    nodes: list[onnx.NodeProto] = []
    quantised: dict[str, str] = {}

    def add(operator: str, name: str, *inputs: str | NDArray[Any], **attributes: Any) -> str:
        names = [each if isinstance(each, str) else f"{name}.{i}" for i, each in enumerate(inputs)]
        constants.update(
            {n: v for n, v in zip(names, inputs, strict=True) if not isinstance(v, str)}
        )
        nodes.append(helper.make_node(operator, names, [name], name, **attributes))
        return name

    for node in graph.node:
        if layer := layers.get(node.output[0]):
            name, source, dtype = node.output[0], node.input[0], constants[node.input[1]].dtype
            # Values of order 1 keep every scale well inside the range of FP16.
            step, zero = np.array(1 / (LEVELS + 1), dtype), np.zeros((), np.int8)
            if source not in quantised:
                gains = (layer.gains * float(step)).astype(dtype).reshape(1, -1, 1, 1)
                equalised = add("Mul", f"{source}.equalised", source, gains)
                quantised[source] = add("QuantizeLinear", f"{source}.int8", equalised, step, zero)
            data = add("DequantizeLinear", f"{name}.data", quantised[source], step, zero)
            scales, zeros = (
                (layer.scales / float(step)).astype(dtype),
                np.zeros(len(layer.bias), np.int8),
            )
            weight = add("DequantizeLinear", f"{name}.weight", layer.weight, scales, zeros, axis=0)
            constants[f"{name}.bias"] = layer.bias.astype(dtype)
            node.input[:] = [data, weight, f"{name}.bias"]
        nodes.append(node)
    used = {name for node in nodes for name in node.input}
    weights = [
        numpy_helper.from_array(value, name) for name, value in constants.items() if name in used
    ]
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, weights))
    return bytes(model.SerializeToString())
