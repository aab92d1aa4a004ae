"""The traced graph, node by node, as layers over features.

A node that no rule takes stays as it was traced. If its result has the shape of its input, its
features are adopted, and the rules go on from there.
"""

from collections.abc import Set

import numpy as np

from lfrt.export.graph import POINTWISE, Graph, Node, Values, move, reduced_axes
from lfrt.export.rewrite.linear import lift_convolution, lift_product, lift_reduction
from lfrt.export.rewrite.places import ZERO, Ids, NearMissError, Order, Probe, distinct
from lfrt.export.rewrite.program import Adopted, Input, Pointwise, Program

NO_RULE = "no rule takes it"
FOLLOWS = "it follows an operator that stayed as traced"
TOO_FAR = "it reaches further than the frame on which the rewrites examine it"
MEANS = ("ReduceMean", "GlobalAveragePool")
MOST_MISSES = 6  # of convolutions. A network with more gains nothing, and the search is slow.


def lift(traced: Graph, values: Values, irregular: Set[str]) -> Program:
    first = traced.inputs[0]
    program = Program(traced, Probe(*values[first].shape[2:]))
    lifter, features = (
        _Lifter(program, values, irregular),
        program.new_features(*values[first].shape[:2]),
    )
    program.layers.append(Input(features, ""))
    lifter.places[first] = program.probe.planes(features)
    varying = traced.dependants(traced.inputs)
    last_reader = {
        name: node for node in traced.nodes if node.output in varying for name in node.inputs
    }
    for node in traced.nodes:
        if node.output in varying:
            lifter.take(node, varying)
            for name in node.inputs:
                if last_reader[name] is node and name not in traced.outputs:
                    lifter.forget(name)
    for name in traced.outputs:
        if name in lifter.places and lifter.places[name].ndim == 4:
            result = program.probe.split(lifter.places[name][:, :, 0, 0])[0]
            if np.array_equal(lifter.places[name], program.probe.planes(result)):
                program.results[name] = result
                program.pinned.append(result.ravel())
                continue
        lifter.pin(name)
    return program


class _Lifter:
    def __init__(self, program: Program, values: Values, irregular: Set[str]) -> None:
        self.program, self.values, self.irregular = program, values, irregular
        self.probe, self.constants = program.probe, program.traced.constants
        self.producers = {name: node for node in program.traced.nodes for name in node.outputs}
        self.places: dict[str, Ids] = {}
        self.orders: dict[str, Order | None] = {}
        self.needs: dict[str, Ids] = {}
        self.misses = 0

    def take(self, node: Node, varying: set[str]) -> None:
        try:
            if any(name in varying and name not in self.places for name in node.inputs):
                raise NearMissError(FOLLOWS)
            if node.output in self.irregular:
                raise NearMissError("its shape does not simply follow the frame's")
            if self._overreaches(node):
                raise NearMissError(TOO_FAR)
            results = self._moved(node) if node.moves_only() else [self._computed(node)]
        except NearMissError as reason:
            self._leave(node, str(reason))
            return
        for name, places in zip(node.outputs, results, strict=True):
            self.places[name] = places.reshape(self.values[name].shape)
            self.program.lifted.add(name)

    def _overreaches(self, node: Node) -> bool:
        """A tap that only ever falls on padding here may fall on pixels in a larger frame."""
        places = self.places.get(node.inputs[0])
        if places is None or node.operator not in ("Conv", "Pad"):
            return False
        if node.operator == "Conv":
            pads = np.reshape(node.attributes.get("pads", [0] * 2 * (places.ndim - 2)), (2, -1))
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

    def _order(self, name: str) -> Order | None:
        if name not in self.orders:
            self.orders[name] = self.probe.order(self.places[name]) if name in self.places else None
        return self.orders[name]

    def forget(self, name: str) -> None:
        """Places take twice a tensor's memory, so only the order of a finished one is held."""
        self._order(name)
        self.places.pop(name, None)

    def pin(self, name: str) -> Ids:
        """Note that the tensor is wanted as it was traced. Returns the features that it takes."""
        if name not in self.needs:
            if order := self._order(name):
                self.needs[name] = order.features.ravel()
                self.program.orders[name] = order
                self.program.pinned.append(self.needs[name])
            else:
                inputs = self.producers[name].inputs if name in self.producers else []
                self.needs[name] = np.unique(
                    np.concatenate([np.zeros(0, int), *map(self.pin, inputs)])
                )
        return self.needs[name]

    def _leave(self, node: Node, reason: str) -> None:
        self.program.as_traced.append((node, reason))
        self.misses += node.operator == "Conv" and reason != FOLLOWS
        needs = self.pin(node.output)
        result = self.values[node.output]
        if (
            result.dtype != np.float32
            or len(node.outputs) > 1
            or self.misses > MOST_MISSES
            or node.output in self.irregular
        ):
            return
        for name in node.inputs:
            alike = name in self.places and self.values[name].shape == result.shape
            if alike and (order := self._order(name)):
                features = self.program.new_features(*order.features.shape)
                self.program.layers.append(
                    Adopted(features, node.module, node.output, order, needs)
                )
                self.places[node.output] = order.arrange(self.probe, features).reshape(result.shape)
                return

    def _moved(self, node: Node) -> list[Ids]:
        filling = node.inputs[2:3] if node.operator == "Pad" else []
        for name in [*(node.inputs[index] for index in node.data_inputs()), *filling]:
            if name and name not in self.places and self.values[name].any():
                raise NearMissError("it mixes constants into the picture")
        if any(name in self.places for name in filling):
            raise NearMissError(NO_RULE)
        return [np.asarray(moved, np.int64) for moved in move(node, self.values, self.places)]

    def _computed(self, node: Node) -> Ids:
        if node.operator in POINTWISE:
            return self._pointwise(node)
        program, name = self.program, node.inputs[0]
        if node.operator in (*MEANS, "ReduceSum"):
            axes, mean = reduced_axes(node, self.values), node.operator in MEANS
            return lift_reduction(program, self.places[name], axes, mean, node.module)
        if node.operator not in ("Conv", "MatMul", "Gemm"):
            raise NearMissError(NO_RULE)
        if any(other and other not in self.constants for other in node.inputs[1:]):
            raise NearMissError("its weights are not constant")
        weight, *rest = (self.constants[n].astype(np.float64) for n in node.inputs[1:] if n)
        places, attributes = self.places[name], node.attributes
        if node.operator == "Conv":
            bias = rest[0] if rest else np.zeros(len(weight))
            return lift_convolution(program, places, weight, bias, attributes, node.module)
        if weight.ndim != 2 or attributes.get("transA") or (rest and rest[0].ndim > 1):
            raise NearMissError(NO_RULE)
        weight = (weight if attributes.get("transB") else weight.T) * attributes.get("alpha", 1)
        bias = np.zeros(len(weight)) + (rest[0] * attributes.get("beta", 1) if rest else 0)
        patches = places.reshape(-1, weight.shape[1], 1)
        return lift_product(program, patches, weight[:, :, None], bias, node.module)

    def _pointwise(self, node: Node) -> Ids:
        shape, probe = self.values[node.output].shape, self.probe
        if any(n and n not in self.places and n not in self.constants for n in node.inputs):
            raise NearMissError("it uses the frame's size")
        spread = {
            name: np.broadcast_to(self.places.get(name, self.values[name]), shape).ravel()
            for name in node.inputs
            if name
        }
        parts = {name: probe.split(spread[name]) for name in spread if name in self.places}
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
            parts[name][0][first]
            if name in parts
            else spread[name][first].astype(float)
            if name
            else None
            for name in node.inputs
        ]
        outputs = self.program.new_features(len(first), framewide=framewide)
        self.program.layers.append(
            Pointwise(outputs, node.module, node.operator, operands, node.attributes)
        )
        return probe.places(outputs[numbers], pixel)
