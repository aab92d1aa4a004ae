"""A stage with its INT8 convolutions, in the form that each kind of back end fuses.

A residual path that reads the same tensor stays in float. The channels' gains come first as a
multiplication, which leaves one scale for the tensor.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes.common import RemoveUnusedNodesPass

from lfrt.calibration.layers import LEVELS, Quantised
from lfrt.runtime.bundle.manifest import EQUALISED

MIN_UNSIGNED_CHANNELS = 32
RESULT_HEADROOM = 1.25


Add = Callable[..., ir.Value]


def _replaced(
    stage: bytes, layers: Mapping[str, Quantised], write: Callable[[Add, ir.Node, Quantised], None]
) -> bytes:
    """`write` gets a function that adds a node before the layer's. Layers share one by its name."""
    model = ir.from_proto(onnx.load_model_from_string(stage))
    graph = model.graph
    added = dict[str, ir.Value]()

    def constant(name: str, array: NDArray[Any]) -> ir.Value:
        graph.register_initializer(
            value := ir.Value(name=name, const_value=ir.tensor(array, name=name))
        )
        return value

    def add(
        operator: str, name: str, *inputs: ir.Value | NDArray[Any], **attributes: Any
    ) -> ir.Value:
        if not operator:
            return constant(name, *inputs)  # type: ignore[arg-type]
        if name not in added:
            values = [
                v if isinstance(v, ir.Value) else constant(f"{name}.{i}", v)
                for i, v in enumerate(inputs)
            ]
            added[name] = ir.Value(name=name)
            graph.insert_before(
                node, ir.node(operator, values, attributes, outputs=[added[name]], name=name)
            )
        return added[name]

    for node in list(graph):
        if layer := layers.get(node.outputs[0].name or ""):
            write(add, node, layer)
    RemoveUnusedNodesPass()(model)
    return bytes(ir.to_proto(model).SerializeToString())


def _become(node: ir.Node, operator: str, *inputs: ir.Value) -> None:
    node.op_type = operator
    node.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        node.replace_input_with(index, value)


def with_qdq(stage: bytes, layers: Mapping[str, Quantised]) -> bytes:
    """For TensorRT and OpenVINO: symmetric Q/DQ on the input only, and a float bias.

    The stage may be FP32 or FP16. TensorRT wants FP32 scales, and fuses the casts around them.
    """
    step = np.array(1 / (LEVELS + 1), np.float32)
    zero = np.zeros((), np.int8)

    def write(add: Add, node: Any, layer: Quantised) -> None:
        name = node.outputs[0].name
        source = node.inputs[0]
        dtype = node.inputs[1].const_value.dtype
        # Values of order 1 stay well inside the range of FP16.
        gains = (layer.gains * step).astype(dtype.numpy()).reshape(1, -1, 1, 1)
        equalised = add("Mul", source.name + EQUALISED, source, gains)
        if dtype != ir.DataType.FLOAT:
            equalised = add("Cast", f"{source.name}.wide", equalised, to=ir.DataType.FLOAT)
        levels = add("QuantizeLinear", f"{source.name}.int8", equalised, step, zero)
        data = add("DequantizeLinear", f"{name}.data", levels, step, zero)
        scales = np.float32(layer.scales / step)
        zeros = np.zeros(len(layer.bias), np.int8)
        weight = add("DequantizeLinear", f"{name}.weight", layer.weight, scales, zeros, axis=0)
        inputs = data, weight, add("", f"{name}.bias", np.float32(layer.bias))
        if dtype == ir.DataType.FLOAT:
            return _become(node, "Conv", *inputs)
        geometry = {key: node.attributes.pop(key) for key in list(node.attributes)}
        _become(node, "Cast", add("Conv", f"{name}.sums", *inputs, **geometry))
        node.attributes.add(ir.AttrInt64("to", dtype))

    return _replaced(stage, layers, write)


def worth_unsigned(layers: Mapping[str, Quantised]) -> dict[str, Quantised]:
    """ONNX Runtime's integer kernel repays its conversions only on wide layers with a kernel."""
    return {
        name: layer
        for name, layer in layers.items()
        if layer.weight[0, 0].size > 1 and min(layer.weight.shape[:2]) >= MIN_UNSIGNED_CHANNELS
    }


def with_unsigned(stage: bytes, layers: Mapping[str, Quantised]) -> bytes:
    """For ONNX Runtime, whose fast kernel takes unsigned bytes and rounds its result too."""
    one = np.ones((), np.float32)
    middle = np.array(LEVELS + 1, np.uint8)

    def write(add: Add, node: Any, layer: Quantised) -> None:
        name = node.outputs[0].name
        source = node.inputs[0]
        steps = layer.result_peaks * np.float32(RESULT_HEADROOM / LEVELS)
        equalised = add("Mul", source.name + EQUALISED, source, layer.gains.reshape(1, -1, 1, 1))
        data = add("QuantizeLinear", f"{source.name}.uint8", equalised, one, middle), one, middle
        weight = layer.weight, layer.scales / steps, np.zeros(len(steps), np.int8)
        bias = np.rint(layer.bias / layer.scales).clip(-(2**30), 2**30).astype(np.int32)
        geometry = {key: node.attributes.pop(key) for key in list(node.attributes)}
        result = add("QLinearConv", f"{name}.sums", *data, *weight, one, middle, bias, **geometry)
        levels = add("DequantizeLinear", f"{name}.levels", result, one, middle)
        _become(node, "Mul", levels, add("", f"{name}.steps", steps.reshape(1, -1, 1, 1)))

    return _replaced(stage, layers, write)
