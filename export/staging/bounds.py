"""The least and greatest value of a tensor over all pictures, by interval arithmetic.

It finds how far a data-dependent warp can move a pixel.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, NDArray

from lfrt.graphs.evaluation import move
from lfrt.graphs.graph import (
    Graph,
    Input,
    Values,
    data_inputs,
    dependants,
    moves_only,
)

Interval = tuple[NDArray[Any], NDArray[Any]]

UNBOUNDED = 1e30  # finite, so that multiplying by zero gives zero
RANGES = {"Sigmoid": (0, 1), "Softmax": (0, 1), "Softsign": (-1, 1), "Tanh": (-1, 1)}


class Bounds:
    def __init__(
        self, graph: Graph, values: Values, inputs: Mapping[Input, tuple[float, float]]
    ) -> None:
        self._values = values
        self._varying = dependants(graph)
        self._inputs = set(graph.inputs)
        self._known = {value: self._between(value, *limits) for value, limits in inputs.items()}

    def _between(self, value: Input, low: ArrayLike, high: ArrayLike) -> Interval:
        shape = self._values[value].shape
        return np.broadcast_to(np.asarray(low, float), shape), np.broadcast_to(
            np.asarray(high, float), shape
        )

    def of(self, value: Input) -> Interval:
        if value not in self._varying:
            return self._between(value, self._values[value], self._values[value])
        if value not in self._known:
            node = None if value is None or value in self._inputs else value.producer()
            limits = (node and self._derive(node, value)) or (-UNBOUNDED, UNBOUNDED)
            self._known[value] = self._between(
                value, *(np.clip(x, -UNBOUNDED, UNBOUNDED) for x in limits)
            )
        return self._known[value]

    def _derive(self, node: ir.Node, value: Input) -> tuple[Any, Any] | None:
        operator = node.op_type
        if moves_only(node):
            data = data_inputs(node)
            if operator == "Pad" or self._varying.intersection(node.inputs).difference(data):
                return None
            low, high = (
                move(node, self._values, {n: self.of(n)[end] for n in data})[
                    node.outputs.index(value)
                ]
                for end in (0, 1)
            )
            return low, high
        if operator not in ("Add", "Clip", "Div", "Max", "Min", "Mul", "Neg", "Sub"):
            return RANGES.get(operator)
        operands = [self.of(source) if source else None for source in node.inputs]
        (low, high), *others = (operand for operand in operands if operand)
        if operator == "Clip":
            floor, ceiling = [*operands, None, None][1:3]
            low, high = (
                np.clip(x, floor[end] if floor else None, ceiling[end] if ceiling else None)
                for end, x in enumerate((low, high))
            )
            return low, high
        if operator == "Neg":
            return -high, -low
        if len(others) != 1 or (operator == "Div" and (others[0][0] * others[0][1] <= 0).any()):
            return None
        combine = {
            "Add": np.add,
            "Div": np.divide,
            "Max": np.maximum,
            "Min": np.minimum,
            "Mul": np.multiply,
            "Sub": np.subtract,
        }[operator]
        corners = [combine(a, b) for a in (low, high) for b in others[0]]
        return np.min(corners, 0), np.max(corners, 0)
