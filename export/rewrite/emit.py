"""A program's layers as ONNX, ordered so that features seldom have to move."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from lfrt.export.rewrite.lift import FOLLOWS
from lfrt.export.rewrite.places import Ids
from lfrt.export.rewrite.program import Adopted, Conv, InputViews, Layer, Mean, Pointwise, Program
from lfrt.export.rewrite.store import Store
from lfrt.graphs.graph import (
    Builder,
    Input,
    constant_of,
    moves_only,
    name_of,
)
from lfrt.runtime.bundle.manifest import AS_TRACED

ACCUMULATED = "concat → 1x1, accumulated in place"


def to_onnx(program: Program) -> tuple[ir.Graph, Counter[str]]:
    emitter = _Emitter(program)
    graph = emitter.finished()
    fired = program.fired.copy()
    for node in program.traced:
        moves = moves_only(node) and node.op_type != "Identity"
        if moves and node.outputs[0] in program.lifted and not emitter.graph.has(node.outputs[0]):
            fired[f"{_movement_name(node)} removed"] += 1
    for node, reason in program.as_traced:
        if reason != FOLLOWS:
            fired[f"{AS_TRACED}{node.op_type}, because {reason}"] += 1
    return graph, fired


def _movement_name(node: ir.Node) -> str:
    if node.op_type == "Slice":
        steps = constant_of(node.inputs[4]) if len(node.inputs) > 4 else None
        return "flip" if steps is not None and steps.min() < 0 else "crop"
    return "pixel shuffle" if "Depth" in node.op_type else "layout change"


def _wanted_rows(program: Program) -> Ids:
    """For each feature, the row (the view) in which a later layer wants it, or -1."""
    rows = program.table()
    for layer in reversed(program.layers):
        if isinstance(layer, Conv) and len(layer.inputs) > 1:
            rows[layer.inputs] = np.arange(len(layer.inputs))[:, None]
        elif isinstance(layer, Pointwise) and rows[layer.outputs].max() >= 0:
            for operand in layer.features():
                rows[operand] = rows[layer.outputs]
    return rows


def _hoist(graph: ir.Graph, eager: set[ir.Node]) -> None:
    """The eager nodes move up to just after their last input."""
    slot: dict[Input, int] = {}
    for index, node in enumerate(graph):
        ready = max(slot.get(value, -1) for value in node.inputs)
        slot |= dict.fromkeys(node.outputs, ready if node in eager else index)
    graph.extend(sorted(graph, key=lambda node: slot[node.outputs[0]]))


class _Emitter:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.graph = Builder()
        self.graph.take_inputs(program.traced)
        self.store = Store(program, self.graph)
        self.wanted_rows = _wanted_rows(program)
        self.eager: set[ir.Node] = set()

    def finished(self) -> ir.Graph:
        for layer in self.program.layers:
            self.graph.origin = {"module": layer.module}
            self._layer(layer)
        self.graph.origin = {}
        results = []
        for output in self.program.traced.outputs:
            features = self.program.results.get(output)
            result = self._traced(output) if features is None else self.store.fetch(features)
            results.append(self.graph.named(result, name_of(output)))
        graph = self.graph.finish(results)
        _hoist(graph, self.eager)
        return graph

    def _traced(self, wanted: ir.Value) -> ir.Value:
        """The tensor as it was traced: by a layout change if one will do, or else by its node."""
        graph = self.graph
        pending = [wanted]
        while pending:  # not by recursion, since a chain of nodes may be thousands long
            value = pending[-1]
            order = self.program.orders.get(value)
            node = value.producer()
            if graph.has(value) or node is None:
                pending.pop()
            elif order and self.store.holder[order.features].min() >= 0:
                graph.stand_in(value, self.store.to_layout(order))
            elif missing := [source for source in node.inputs if source and not graph.has(source)]:
                pending += reversed(missing)
            else:
                graph.copy(node)
        return graph.ours(wanted)

    def _layer(self, layer: Layer) -> None:
        store = self.store
        graph = self.graph
        match layer:
            case InputViews():
                store.put(graph.graph.inputs[0], layer.outputs)
            case Conv():
                self._conv(layer)
            case Pointwise():
                self._pointwise(layer)
            case Mean():
                chosen = self._arrangement(layer.inputs)
                means = graph.add(
                    "ReduceMean", store.fetch(layer.inputs[chosen]), graph.constant([2, 3])
                )
                store.put(means, layer.outputs[chosen])
            case Adopted():
                planes = store.from_layout(self._traced(layer.tensor), layer.order)
                store.put(planes, layer.outputs.reshape(1, -1))

    def _arrangement(self, features: Ids) -> NDArray[np.intp]:
        """Indices that put features in (rows, channels) as they lie, or as they are wanted."""
        order = self.store.in_memory_order(features)
        home = self.store.home(features).features
        if np.array_equal(features[order], home.ravel()):
            return order.reshape(home.shape)
        rows = self.wanted_rows[features[order]]
        counts = np.bincount(rows + 1)
        if len(counts) > 2 and not counts[0] and np.ptp(counts[1:]) == 0:
            return order[np.argsort(rows, kind="stable")].reshape(len(counts) - 1, -1)
        return order[None]

    def _pointwise(self, layer: Pointwise) -> None:
        graph = self.graph

        def weight(features: Ids) -> tuple[bool, int, int]:
            """The operand that is dearest to move sets the arrangement, and a batch wins ties."""
            rows = len(self.store.home(features).features)
            return not self.program.is_framewide(features), len(np.unique(features)), rows

        leading = max(layer.features(), key=weight)
        chosen = self._arrangement(leading)
        inputs: list[Input] = []
        for operand in layer.operands:
            if operand is None:
                inputs.append(None)
                continue
            arranged = operand[chosen]
            for axis in () if operand is leading else (0, 1):  # leave repeats to broadcasting
                if not np.ptp(arranged, axis).any():
                    arranged = arranged.take([0], axis)
            if operand.dtype.kind == "i":
                inputs.append(self.store.fetch(arranged))
            else:
                value = arranged.item() if arranged.size == 1 else arranged[..., None, None]
                inputs.append(graph.constant(value, np.float32))
        self.store.put(
            graph.add(layer.operator, *inputs, **layer.attributes), layer.outputs[chosen]
        )

    def _conv(self, layer: Conv) -> None:
        store = self.store
        rows = store.in_memory_order(layer.inputs[:, 0])
        inputs = layer.inputs[rows]
        outputs = layer.outputs[rows]
        weight = layer.weight
        bias = layer.bias
        if layer.groups > 1:
            store.put(
                self._convolve(layer, store.fetch(inputs), weight, bias, layer.groups), outputs
            )
            return
        columns = store.in_memory_order(inputs[0])
        inputs = inputs[:, columns]
        weight = weight[:, columns]
        if len(inputs) == 1:  # a pixel shuffle that follows is then only a reshape
            order = np.argsort(self.wanted_rows[outputs[0]], kind="stable")
            outputs = outputs[:, order]
            weight = weight[order]
            bias = bias[order]
        runs = store.runs(inputs)
        takes_entire_tensors = all(
            store.home(inputs[:, run]).features.size == inputs[:, run].size for run in runs
        )
        if layer.is_matrix and len(runs) > 1 and takes_entire_tensors:
            self._accumulate(
                replace(layer, outputs=outputs, inputs=inputs, weight=weight, bias=bias)
            )
        else:
            store.put(self._convolve(layer, store.fetch(inputs), weight, bias), outputs)

    def _accumulate(self, layer: Conv) -> None:
        """A sum of one 1x1 for each part, each added as soon as its part exists.

        No concatenation is made, and no part outlives its term. A part whose views lie side by
        side in one row is taken as it lies, as groups.
        """
        store = self.store
        inputs = layer.inputs
        start = len(self.graph.graph)
        arranged = layer.outputs
        count = len(inputs)
        total: Input = None
        for run in sorted(store.runs(inputs), key=lambda r: len(store.home(inputs[:, r]).features)):
            groups = count if len(store.home(inputs[:, run]).features) == 1 else 1
            part = store.fetch(inputs[:, run].reshape(count // groups, -1))
            weight = np.tile(layer.weight[:, run], (groups, 1, 1, 1))
            bias = None if total else np.tile(layer.bias, groups)
            term = self._convolve(layer, part, weight, bias, groups)
            if total and len(arranged) != count // groups:
                total = store.reshaped(total, layer.outputs)
            arranged = layer.outputs.reshape(count // groups, -1)
            total = self.graph.add("Add", term, total) if total else term
        assert total
        store.put(total, arranged)
        self.eager.update(self.graph.graph[n] for n in range(start - len(self.graph.graph), 0))
        self.program.fired[ACCUMULATED] += 1

    def _convolve(
        self,
        layer: Conv,
        source: ir.Value,
        weight: NDArray[Any],
        bias: NDArray[Any] | None,
        groups: int = 1,
    ) -> ir.Value:
        parameters = [self.graph.constant(p, np.float32) for p in (weight, bias) if p is not None]
        geometry: dict[str, Any] = {
            "kernel_shape": list(weight.shape[2:]),
            "pads": layer.pads,
            "dilations": layer.dilations,
        }
        return self.graph.add("Conv", source, *parameters, group=groups, **geometry)
