"""The traced graph, node by node, as layers over features.

A node that no rule takes stays as it was traced. If its result has the shape of its input, its
features are adopted, and the rules go on from there.
"""

from collections.abc import Set

import numpy as np
import onnx_ir as ir

from lfrt.export.rewrite.linear import lift_convolution, lift_product, lift_reduction
from lfrt.export.rewrite.places import ZERO, Ids, NearMissError, Order, Probe, distinct
from lfrt.export.rewrite.program import Adopted, InputViews, Pointwise, Program
from lfrt.graphs.evaluation import move
from lfrt.graphs.graph import (
    POINTWISE,
    Graph,
    Input,
    Values,
    attributes_of,
    data_inputs,
    dependants,
    module_of,
    moves_only,
    reduced_axes,
)

NO_RULE = "no rule takes it"
FOLLOWS = "it follows an operator that stayed as traced"
TOO_FAR = "it reaches further than the frame on which the rewrites examine it"
MEANS = ("ReduceMean", "GlobalAveragePool")
MAX_MISSES = 6  # of convolutions. A network with more gains nothing, and the search is slow.


def lift(traced: Graph, values: Values, irregular: Set[Input]) -> Program:
    first = traced.inputs[0]
    program = Program(traced, Probe(*values[first].shape[2:]))
    lifter = _Lifter(program, values, irregular)
    features = program.new_features(*values[first].shape[:2])
    program.layers.append(InputViews(features, ""))
    lifter.places[first] = program.probe.planes(features)
    varying = dependants(traced)
    last_reader = {
        value: node for node in traced if node.outputs[0] in varying for value in node.inputs
    }
    for node in traced:
        if node.outputs[0] in varying:
            lifter.take(node, varying)
            for value in node.inputs:
                if last_reader[value] is node and value not in traced.outputs:
                    lifter.forget(value)
    for value in traced.outputs:
        if value in lifter.places and lifter.places[value].ndim == 4:
            result = program.probe.split(lifter.places[value][:, :, 0, 0])[0]
            if np.array_equal(lifter.places[value], program.probe.planes(result)):
                program.results[value] = result
                program.pinned.append(result.ravel())
                continue
        lifter.pin(value)
    return program


class _Lifter:
    def __init__(self, program: Program, values: Values, irregular: Set[Input]) -> None:
        self.program = program
        self.values = values
        self.irregular = irregular
        self.probe = program.probe
        self.places: dict[Input, Ids] = {}
        self.orders: dict[Input, Order | None] = {}
        self.needs: dict[Input, Ids] = {}
        self.misses = 0

    def take(self, node: ir.Node, varying: set[Input]) -> None:
        try:
            if any(value in varying and value not in self.places for value in node.inputs):
                raise NearMissError(FOLLOWS)
            if node.outputs[0] in self.irregular:
                raise NearMissError("its shape does not simply follow the frame's")
            if self._overreaches(node):
                raise NearMissError(TOO_FAR)
            results = self._moved(node) if moves_only(node) else [self._computed(node)]
        except NearMissError as reason:
            self._leave(node, str(reason))
            return
        for value, places in zip(node.outputs, results, strict=True):
            self.places[value] = places.reshape(self.values[value].shape)
            self.program.lifted.add(value)

    def _overreaches(self, node: ir.Node) -> bool:
        """A tap that only ever falls on padding here may fall on pixels in a larger frame."""
        places = self.places.get(node.inputs[0])
        if places is None or node.op_type not in ("Conv", "Pad"):
            return False
        if node.op_type == "Conv":
            pads = np.reshape(attributes_of(node).get("pads", [0] * 2 * (places.ndim - 2)), (2, -1))
            pads = np.pad(pads, [(0, 0), (2, 0)])
        elif len(node.inputs) > 3:
            return True
        else:
            pads = self.values[node.inputs[1]].reshape(2, -1)
        for axis in np.flatnonzero(pads.any(0)):
            line = self.probe.split(np.moveaxis(places, axis, -1)[(0,) * (places.ndim - 1)])[1]
            if np.ptp(line) and 2 * pads[:, axis].max() >= len(line):
                return True
        return False

    def _order(self, value: Input) -> Order | None:
        if value not in self.orders:
            self.orders[value] = (
                self.probe.order(self.places[value]) if value in self.places else None
            )
        return self.orders[value]

    def forget(self, value: Input) -> None:
        """Places take twice a tensor's memory, so only the order of a finished one is held."""
        self._order(value)
        self.places.pop(value, None)

    def pin(self, value: Input) -> Ids:
        """Note that the tensor is wanted as it was traced. Returns the features that it takes."""
        if value not in self.needs:
            if order := self._order(value):
                self.needs[value] = order.features.ravel()
                self.program.orders[value] = order
                self.program.pinned.append(self.needs[value])
            else:
                producer = value and value.producer()
                inputs = producer.inputs if producer else []
                self.needs[value] = np.unique(
                    np.concatenate([np.zeros(0, int), *map(self.pin, inputs)])
                )
        return self.needs[value]

    def _leave(self, node: ir.Node, reason: str) -> None:
        self.program.as_traced.append((node, reason))
        self.misses += node.op_type == "Conv" and reason != FOLLOWS
        needs = self.pin(node.outputs[0])
        result = self.values[node.outputs[0]]
        if (
            result.dtype != np.float32
            or len(node.outputs) > 1
            or self.misses > MAX_MISSES
            or node.outputs[0] in self.irregular
        ):
            return
        for value in node.inputs:
            alike = value in self.places and self.values[value].shape == result.shape
            if alike and (order := self._order(value)):
                features = self.program.new_features(*order.features.shape)
                self.program.layers.append(
                    Adopted(features, module_of(node), node.outputs[0], order, needs)
                )
                self.places[node.outputs[0]] = order.arrange(self.probe, features).reshape(
                    result.shape
                )
                return

    def _moved(self, node: ir.Node) -> list[Ids]:
        filling = node.inputs[2:3] if node.op_type == "Pad" else ()
        if any(value in self.places and value not in data_inputs(node) for value in node.inputs):
            raise NearMissError("the picture steers it")
        for value in [*data_inputs(node), *filling]:
            if value and value not in self.places and self.values[value].any():
                raise NearMissError("it mixes constants into the picture")
        return [np.asarray(moved, np.int64) for moved in move(node, self.values, self.places)]

    def _computed(self, node: ir.Node) -> Ids:
        if node.op_type in POINTWISE:
            return self._pointwise(node)
        program = self.program
        value = node.inputs[0]
        if node.op_type in (*MEANS, "ReduceSum"):
            axes = reduced_axes(node, self.values)
            mean = node.op_type in MEANS
            return lift_reduction(program, self.places[value], axes, mean, module_of(node))
        if node.op_type not in ("Conv", "MatMul", "Gemm"):
            raise NearMissError(NO_RULE)
        if any(other and other.const_value is None for other in node.inputs[1:]):
            raise NearMissError("its weights are not constant")
        weight, *rest = (self.values[n].astype(np.float64) for n in node.inputs[1:] if n)
        places = self.places[value]
        attributes = attributes_of(node)
        if node.op_type == "Conv":
            bias = rest[0] if rest else np.zeros(len(weight))
            return lift_convolution(program, places, weight, bias, attributes, module_of(node))
        if weight.ndim != 2 or attributes.get("transA") or (rest and rest[0].ndim > 1):
            raise NearMissError(NO_RULE)
        weight = (weight if attributes.get("transB") else weight.T) * attributes.get("alpha", 1)
        bias = np.zeros(len(weight)) + (rest[0] * attributes.get("beta", 1) if rest else 0)
        patches = places.reshape(-1, weight.shape[1], 1)
        return lift_product(program, patches, weight[:, :, None], bias, module_of(node))

    def _pointwise(self, node: ir.Node) -> Ids:
        shape = self.values[node.outputs[0]].shape
        probe = self.probe
        if any(n and n not in self.places and n.const_value is None for n in node.inputs):
            raise NearMissError("it uses the frame's size")
        spread = {
            value: np.broadcast_to(self.places.get(value, self.values[value]), shape).ravel()
            for value in node.inputs
            if value
        }
        parts = {value: probe.split(spread[value]) for value in spread if value in self.places}
        features = np.stack([feature for feature, _ in parts.values()], 1)
        pixel = np.min([pixels for _, pixels in parts.values()], 0)
        if (features == ZERO).any():
            raise NearMissError("it works on padding")
        framewide = bool((pixel == probe.pixels).all())
        for _, pixels in parts.values():
            if (
                not (pixels == probe.pixels).all()
                and ((pixels != pixel) | (pixels == probe.pixels)).any()
            ):
                raise NearMissError("it combines different pixels")
        first, numbers = distinct(features)
        if any((spread[n] != spread[n][first][numbers]).any() for n in spread if n not in parts):
            raise NearMissError("its constant varies across the frame")
        operands = [
            parts[value][0][first]
            if value in parts
            else spread[value][first].astype(float)
            if value
            else None
            for value in node.inputs
        ]
        outputs = self.program.new_features(len(first), framewide=framewide)
        self.program.layers.append(
            Pointwise(outputs, module_of(node), node.op_type, operands, attributes_of(node))
        )
        return probe.places(outputs[numbers], pixel)
