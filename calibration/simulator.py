"""The whole graph in PyTorch, with any of its convolutions switched to INT8."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import onnx_ir as ir
import torch
from numpy.typing import NDArray
from torch import Tensor

from lfrt.calibration.layers import QuantisableConv
from lfrt.graphs.graph import name_of
from lfrt.model import DENSE
from lfrt.runtime.backends.pytorch import interpreter
from lfrt.runtime.backends.pytorch.interpreter import Specialised, as_torch, function_of

Inputs = Mapping[str, NDArray[Any]]
Behaviour = Callable[[QuantisableConv, Tensor], Tensor]

MIN_CHANNELS = 8  # narrower layers leave the integer units idle


def as_chosen(layer: QuantisableConv, x: Tensor) -> Tensor:
    return layer.in_int8(x) if layer.enabled else layer.in_float(x)


class Simulator:
    """`layers` are the candidates. First and last layers, and residual paths, stay in float."""

    def __init__(self, model: bytes, example: Inputs) -> None:
        self._graph = graph = interpreter.parse(model)
        layers = {}
        for node in filter(_is_conv, graph):
            layer = layers[name_of(node.outputs[0])] = _layer(node)
            node.meta["function"] = partial(self._call, layer)
        self._programs: dict[Any, Specialised] = {}
        self._behaviour: Behaviour = QuantisableConv.in_float
        self._watched = set(layers.values())

        def measure(layer: QuantisableConv, x: Tensor) -> Tensor:
            result = layer.in_float(x)
            layer.multiply_adds = result.numel() * layer.weight[0].numel() * (x[0, 0].numel() > 1)
            return result

        with torch.no_grad():
            self.run(example, measure)
        self.multiply_adds = sum(layer.multiply_adds for layer in layers.values())
        inner = _after_a_convolution(graph) & _before_a_convolution(graph)
        self.layers = [
            layer
            for name, layer in layers.items()
            if name in inner and layer.multiply_adds and min(layer.weight.shape[:2]) >= MIN_CHANNELS
        ]
        self._watched = set(self.layers)
        shared: dict[str, Tensor] = {}
        for layer in self.layers:
            layer.log_gains = shared.setdefault(layer.source, layer.log_gains)

    def _call(self, layer: QuantisableConv, x: Tensor, *_: Tensor) -> Tensor:
        return self._behaviour(layer, x) if layer in self._watched else layer.in_float(x)

    def run(self, inputs: Inputs, behaviour: Behaviour = as_chosen) -> Tensor:
        """The result. `behaviour` stands in for each candidate."""
        return self.outputs(inputs, behaviour)[DENSE]

    def outputs(self, inputs: Inputs, behaviour: Behaviour = as_chosen) -> dict[str, Tensor]:
        tensors = {name: torch.tensor(array) for name, array in inputs.items()}
        shapes = tuple(tensor.shape for tensor in tensors.values())
        if shapes not in self._programs:
            self._behaviour = QuantisableConv.in_float
            with torch.no_grad():
                self._programs[shapes] = Specialised(self._graph, tensors)
        self._behaviour = behaviour
        program = self._programs[shapes]
        results = program.evaluate(tensors)
        return {name: results[name] for name in program.outputs}

    def share(self) -> float:
        """Of the convolutions' multiply-adds, in INT8."""
        return (
            sum(layer.multiply_adds for layer in self.layers if layer.enabled) / self.multiply_adds
        )


def _is_conv(node: ir.Node) -> bool:
    weights = [value and value.const_value for value in node.inputs[1:]]
    return node.op_type == "Conv" and None not in weights and len(weights[0].shape) == 4  # type: ignore[union-attr,arg-type]


def _layer(node: ir.Node) -> QuantisableConv:
    weight, *biases = (as_torch(value and value.const_value) for value in node.inputs[1:])
    bias = biases[0] if biases else torch.zeros(len(weight))
    groups = node.attributes.get_int("group", 1)
    return QuantisableConv(
        name_of(node.outputs[0]),
        name_of(node.inputs[0]),
        (node.name or "").partition(":")[0],
        function_of(node),
        groups,
        node.attributes.get_ints("dilations", (1, 1)),
        (weight, bias),
        weight.clone(),
        bias.clone(),
        torch.zeros(groups * weight.shape[1]),
        torch.full_like(bias, 1e-6),
    )


def _after_a_convolution(graph: ir.Graph) -> set[str]:
    reached: set[str] = set()
    after: set[str] = set()
    for node in graph:
        if reached.intersection(map(name_of, node.inputs)):
            after.update(map(name_of, node.outputs))
        if node.op_type == "Conv" or name_of(node.outputs[0]) in after:
            reached.update(map(name_of, node.outputs))
    return after


def _before_a_convolution(graph: ir.Graph) -> set[str]:
    before: set[str] = set()
    for node in reversed(graph):
        if node.op_type == "Conv" or before.intersection(map(name_of, node.outputs)):
            before.update(map(name_of, node.inputs))
    return before
