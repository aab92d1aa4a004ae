"""Finds a product, a softmax and a second product in a graph, and makes one step of them."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from lfrt.kernels.layers.attention import attend, scratch_parts
from lfrt.kernels.layers.jobs import LANES, PRODUCT_ROWS, VECTOR_BYTES, Attention
from lfrt.runtime.backends.numba.fusion import Flow, other_input
from lfrt.runtime.backends.numba.memory import Buffer, Memory
from lfrt.runtime.backends.numba.steps import Machine
from lfrt.runtime.fallbacks import Runner


@dataclass
class Pattern:
    nodes: list[ir.Node]  # from the first product to the second
    scale: float = 1
    # Such as a mask. It has the scores' shape, and mostly repeats itself.
    bias: NDArray[Any] | None = None

    @property
    def operands(self) -> list[Any]:
        """The queries, the transposed keys, and the values."""
        return [*self.nodes[0].inputs, self.nodes[-1].inputs[1]]


def attention_from(product: ir.Node, flow: Flow) -> Pattern | None:
    pattern = Pattern([product])
    scores = product.outputs[0]
    shape = flow.values[scores].shape
    has_softmax = False
    while (node := flow.only_reader(scores)) and len(shape) > 2 and shape[-2] >= PRODUCT_ROWS:
        pattern.nodes.append(node)
        result = flow.values[node.outputs[0]]
        if has_softmax and node.op_type == "MatMul" and node.inputs[0] is scores:
            operands = [flow.values[value].shape[:-2] for value in pattern.operands]
            is_unshared = operands[0] == operands[1] and operands[2] == result.shape[:-2]
            fits = is_unshared and math.prod(operands[2]) == math.prod(shape[:-2])
            return pattern if fits and flow.varying.issuperset(pattern.operands) else None
        if result.shape[-2:] != shape[-2:] or result.size != math.prod(shape):
            return None
        if node.op_type == "Softmax" and not has_softmax:
            has_softmax = True
            if node.attributes.get_int("axis", -1) not in (-1, result.ndim - 1):
                return None
        elif node.op_type not in ("Expand", "Reshape") and (
            has_softmax or not _absorb(pattern, node, scores, flow)
        ):
            return None
        scores = node.outputs[0]
    return None


def _absorb(pattern: Pattern, node: ir.Node, scores: ir.Value, flow: Flow) -> bool:
    if node.op_type not in ("Add", "Div", "Mul") or pattern.bias is not None:
        return False
    other = other_input(node, scores)
    constant = flow.values[other]
    if other in flow.varying or (node.op_type == "Div" and other is node.inputs[0]):
        return False
    if node.op_type == "Add":
        pattern.bias = np.broadcast_to(constant, flow.values[node.outputs[0]].shape)
    elif constant.size == 1 and constant.item():
        pattern.scale *= constant.item() ** (1 if node.op_type == "Mul" else -1)
    else:
        return False
    return True


class AttentionStep:
    def __init__(self, pattern: Pattern, flow: Flow, buffers: list[Buffer]) -> None:
        """`buffers` hold the pattern's operands and its result, each without gaps."""
        self._buffers = buffers
        self._scale = np.float32(pattern.scale)
        queries, _, values = (flow.values[value].shape for value in pattern.operands)
        self._sizes = *queries[-2:], *values[-2:]
        shape = *queries[:-1], values[-2]
        bias = np.broadcast_to(np.float32(0), shape) if pattern.bias is None else pattern.bias
        distinct = bias[tuple(slice(None if step else 1) for step in bias.strides[:-1])]
        padding = [(0, 0)] * (bias.ndim - 1) + [(0, -shape[-1] % LANES)]
        padded = np.ascontiguousarray(np.pad(distinct, padding, constant_values=-np.inf))
        self._bias = np.broadcast_to(padded, (*bias.shape[:-1], padded.shape[-1]))

    def buffers(self, memory: Memory) -> set[int]:
        return {buffer.number for buffer in self._buffers}

    def bound(self, machine: Machine) -> Runner:
        addresses = machine.memory.real(np.array([buffer.start for buffer in self._buffers]))
        bias = self._bias
        layer = Attention._make([*addresses.tolist(), *self._sizes, bias.strides[-2]])
        heads = np.indices(bias.shape[:-2]).reshape(bias.ndim - 2, -1)
        starts = bias.ctypes.data + np.array(bias.strides[:-2]) @ heads
        self._scratch = machine.workers.scratch(sum(scratch_parts(layer)) + VECTOR_BYTES)
        arguments = [(layer, self._scale, starts, each.ctypes.data) for each in self._scratch]
        return machine.workers.apart(attend, arguments, len(starts) * layer.queries * layer.keys)

    def __str__(self) -> str:
        queries, _, keys, _ = self._sizes
        return f"attention of {queries} queries to {keys} keys"
