"""The operators after a convolution that its kernel can apply as it stores each result."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from lfrt.graphs.graph import Input, Values, dependants

ACTIVATIONS = ("LeakyRelu", "PRelu", "Relu")


class Flow:
    """A stage's graph with its shapes, as far as it depends on the frame."""

    def __init__(self, graph: ir.Graph, values: Values) -> None:
        self.graph = graph
        self.values = values
        self.varying = dependants(graph)

    def readers(self, value: ir.Value) -> list[ir.Node]:
        """Of its values, and not just of its shape."""
        return [use.node for use in value.uses() if use.node.outputs[0] in self.varying]

    def only_reader(self, value: ir.Value) -> ir.Node | None:
        readers = self.readers(value)
        return readers[0] if len(readers) == 1 and not value.is_graph_output() else None

    def for_each_channel(self, constant: Input, like: ir.Value, axis: int) -> NDArray[Any] | None:
        """A constant's numbers, if it varies along no other axis of that tensor."""
        shape = self.values[like].shape
        array = self.values[constant]
        if constant in self.varying or array.ndim > len(shape):
            return None
        array = array[(None,) * (len(shape) - array.ndim)]
        if array.size != array.shape[axis] or array.size not in (1, shape[axis]):
            return None
        return np.broadcast_to(array.ravel(), shape[axis])

    def slopes_of(self, node: ir.Node | None, axis: int) -> NDArray[Any] | None:
        """If it is an activation: the slope of its negative side, for each channel."""
        if node is None or node.op_type not in ACTIVATIONS:
            return None
        result = node.outputs[0]
        if node.op_type == "PRelu":
            return self.for_each_channel(node.inputs[1], result, axis)
        slope = 0 if node.op_type == "Relu" else node.attributes.get_float("alpha", 0.01)
        return np.full(self.values[result].shape[axis], slope)


def other_input(node: ir.Node, value: ir.Value) -> Input:
    return node.inputs[node.inputs[0] is value]


@dataclass
class Fused:
    """result = activation(convolution · scales + shifts), with a residual inside or outside."""

    result: ir.Value
    nodes: list[ir.Node]
    scales: NDArray[Any]
    shifts: NDArray[Any]
    slopes: NDArray[Any] | None = None
    residual: Input = None
    adds_last: bool = False  # the residual follows the activation


def fused_with(conv: ir.Node, flow: Flow, is_ready: Callable[[Input], bool]) -> Fused:
    shape = flow.values[conv.outputs[0]].shape
    fused = Fused(conv.outputs[0], [], np.ones(shape[1]), np.zeros(shape[1]))
    while node := flow.only_reader(fused.result):
        if flow.values[node.outputs[0]].shape != shape or not _absorb(fused, node, flow, is_ready):
            break
        fused.nodes.append(node)
        fused.result = node.outputs[0]
    return fused


def _absorb(fused: Fused, node: ir.Node, flow: Flow, is_ready: Callable[[Input], bool]) -> bool:
    is_linear = fused.slopes is None
    if is_linear and (slopes := flow.slopes_of(node, 1)) is not None:
        fused.slopes = slopes
        return True
    if node.op_type not in ("Add", "Mul") or fused.residual:
        return False
    other = other_input(node, fused.result)
    constant = flow.for_each_channel(other, fused.result, 1)
    if constant is not None and is_linear:
        is_product = node.op_type == "Mul"
        fused.scales = fused.scales * constant if is_product else fused.scales
        fused.shifts = fused.shifts * constant if is_product else fused.shifts + constant
        return True
    if node.op_type == "Add" and is_ready(other):
        fused.residual = other
        fused.adds_last = not is_linear
        return True
    return False
