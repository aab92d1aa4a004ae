"""The least and greatest value of a tensor over all pictures, by interval arithmetic.

It finds how far a data-dependent warp can move a pixel.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lfrt.export.graph import Graph, Node, Values, move

Interval = tuple[NDArray[Any], NDArray[Any]]

UNBOUNDED = 1e30  # finite, so that multiplying by zero gives zero
RANGES = {"Sigmoid": (0, 1), "Softmax": (0, 1), "Softsign": (-1, 1), "Tanh": (-1, 1)}


class Bounds:
    def __init__(
        self, graph: Graph, values: Values, inputs: Mapping[str, tuple[float, float]]
    ) -> None:
        self._values, self._varying = values, graph.dependants(graph.inputs)
        self._producers = {name: node for node in graph.nodes for name in node.outputs}
        self._known = {name: self._between(name, *limits) for name, limits in inputs.items()}

    def _between(self, name: str, low: Any, high: Any) -> Interval:
        shape = self._values[name].shape
        return np.broadcast_to(np.float64(low), shape), np.broadcast_to(np.float64(high), shape)

    def of(self, name: str) -> Interval:
        if name not in self._varying:
            return self._between(name, self._values[name], self._values[name])
        if name not in self._known:
            node = self._producers.get(name)
            limits = (node and self._derive(node, name)) or (-UNBOUNDED, UNBOUNDED)
            self._known[name] = self._between(
                name, *(np.clip(x, -UNBOUNDED, UNBOUNDED) for x in limits)
            )
        return self._known[name]

    def _derive(self, node: Node, name: str) -> tuple[Any, Any] | None:
        operator = node.operator
        if node.moves_only():
            data = [node.inputs[index] for index in node.data_inputs()]
            if operator == "Pad" or self._varying.intersection(node.inputs).difference(data):
                return None
            low, high = (
                move(node, self._values, {n: self.of(n)[end] for n in data})[
                    node.outputs.index(name)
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
