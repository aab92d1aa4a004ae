"""A stage with its INT8 convolutions, in the form that each kind of back end fuses.

A residual path that reads the same tensor stays in float. The channels' gains come first as a
multiplication, which leaves one scale for the tensor.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from lfrt.calibration.layers import LEVELS, Quantised
from lfrt.runtime.bundle.manifest import EQUALISED

LEAST_UNSIGNED_CHANNELS = 32
RESULT_HEADROOM = 1.25


class _Editor:
    def __init__(self, stage: bytes) -> None:
        self.model = onnx.load_model_from_string(stage)
        self.constants = {t.name: numpy_helper.to_array(t) for t in self.model.graph.initializer}
        self.nodes: dict[str, onnx.NodeProto] = {}  # by result, so that layers share a rounding

    def add(self, operator: str, name: str, *inputs: str | NDArray[Any], **attributes: Any) -> str:
        names = [each if isinstance(each, str) else f"{name}.{i}" for i, each in enumerate(inputs)]
        self.constants |= {
            n: v for n, v in zip(names, inputs, strict=True) if not isinstance(v, str)
        }
        self.nodes.setdefault(name, helper.make_node(operator, names, [name], name, **attributes))
        return name

    def replaced(
        self, layers: Mapping[str, Quantised], write: Callable[[onnx.NodeProto, Quantised], None]
    ) -> bytes:
        graph = self.model.graph
        for node in graph.node:
            if layer := layers.get(node.output[0]):
                write(node, layer)
            self.nodes.setdefault(node.output[0], node)
        nodes = list(self.nodes.values())
        used = {name for node in nodes for name in node.input}
        weights = [numpy_helper.from_array(v, n) for n, v in self.constants.items() if n in used]
        graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, weights))
        return bytes(self.model.SerializeToString())


def with_qdq(stage: bytes, layers: Mapping[str, Quantised]) -> bytes:
    """For TensorRT and OpenVINO: symmetric Q/DQ on the input only, and a float bias.

    The stage may be FP32 or FP16; each convolution keeps its own type around the integers.
    """
    editor = _Editor(stage)
    add = editor.add

    def write(node: onnx.NodeProto, layer: Quantised) -> None:
        name, source, dtype = node.output[0], node.input[0], editor.constants[node.input[1]].dtype
        # Values of order 1 keep every scale well inside the range of FP16.
        step, zero = np.array(1 / (LEVELS + 1), dtype), np.zeros((), np.int8)
        gains = (layer.gains * float(step)).astype(dtype).reshape(1, -1, 1, 1)
        equalised = add("Mul", source + EQUALISED, source, gains)
        levels = add("QuantizeLinear", f"{source}.int8", equalised, step, zero)
        data = add("DequantizeLinear", f"{name}.data", levels, step, zero)
        scales = (layer.scales / float(step)).astype(dtype)
        zeros = np.zeros(len(layer.bias), np.int8)
        weight = add("DequantizeLinear", f"{name}.weight", layer.weight, scales, zeros, axis=0)
        editor.constants[f"{name}.bias"] = layer.bias.astype(dtype)
        node.input[:] = [data, weight, f"{name}.bias"]

    return editor.replaced(layers, write)


def worth_unsigned(layers: Mapping[str, Quantised]) -> dict[str, Quantised]:
    """ONNX Runtime's integer kernel repays its conversions only on wide layers with a kernel."""
    return {
        name: layer
        for name, layer in layers.items()
        if layer.weight[0, 0].size > 1 and min(layer.weight.shape[:2]) >= LEAST_UNSIGNED_CHANNELS
    }


def with_unsigned(stage: bytes, layers: Mapping[str, Quantised]) -> bytes:
    """For ONNX Runtime, whose fast kernel takes unsigned bytes and rounds its result too."""
    editor = _Editor(stage)
    add, one, middle = editor.add, np.ones((), np.float32), np.array(LEVELS + 1, np.uint8)

    def write(node: onnx.NodeProto, layer: Quantised) -> None:
        name, source = node.output[0], node.input[0]
        steps = layer.result_peaks * np.float32(RESULT_HEADROOM / LEVELS)
        equalised = add("Mul", source + EQUALISED, source, layer.gains.reshape(1, -1, 1, 1))
        data = add("QuantizeLinear", f"{source}.uint8", equalised, one, middle), one, middle
        weight = layer.weight, layer.scales / steps, np.zeros(len(steps), np.int8)
        bias = np.rint(layer.bias / layer.scales).clip(-(2**30), 2**30).astype(np.int32)
        geometry = {a.name: helper.get_attribute_value(a) for a in node.attribute}
        result = add("QLinearConv", f"{name}.sums", *data, *weight, one, middle, bias, **geometry)
        levels = add("DequantizeLinear", f"{name}.levels", result, one, middle)
        add("Mul", name, levels, steps.reshape(1, -1, 1, 1))

    return editor.replaced(layers, write)
