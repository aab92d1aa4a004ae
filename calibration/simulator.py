"""The whole graph in PyTorch, with any of its convolutions switched to INT8."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import onnx
import torch
from numpy.typing import NDArray
from torch import Tensor

from lfrt.calibration.layers import Layer
from lfrt.runtime.backends.pytorch import interpreter
from lfrt.runtime.backends.pytorch.interpreter import Graph, Specialised, Step
from lfrt.runtime.bundle.manifest import DENSE

Inputs = Mapping[str, NDArray[Any]]
Behaviour = Callable[[Layer, Tensor], Tensor]

LEAST_CHANNELS = 8  # narrower layers leave the integer units idle


def as_chosen(layer: Layer, x: Tensor) -> Tensor:
    return layer.in_int8(x) if layer.enabled else layer.in_float(x)


class Simulator:
    """`layers` are the candidates. First and last layers, and residual paths, stay in float."""

    def __init__(self, model: bytes, example: Inputs) -> None:
        graph = interpreter.parse(model)
        modules = {n.output[0]: n.name for n in onnx.load_model_from_string(model).graph.node}
        layers = {
            s.outputs[0]: _layer(s, graph, modules[s.outputs[0]])
            for s in graph.steps
            if _is_conv(s, graph)
        }
        steps = [
            replace(step, function=partial(self._call, layers[step.outputs[0]]))
            if step.outputs[0] in layers
            else step
            for step in graph.steps
        ]
        self._graph = replace(graph, steps=steps, outputs=[DENSE])
        self._programs: dict[Any, Specialised] = {}
        self._behaviour: Behaviour = Layer.in_float
        self._watched = set(layers.values())

        def measure(layer: Layer, x: Tensor) -> Tensor:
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
            if name in inner
            and layer.multiply_adds
            and min(layer.weight.shape[:2]) >= LEAST_CHANNELS
        ]
        self._watched = set(self.layers)
        shared: dict[str, Tensor] = {}
        for layer in self.layers:
            layer.log_gains = shared.setdefault(layer.source, layer.log_gains)

    def _call(self, layer: Layer, x: Tensor, *_: Tensor) -> Tensor:
        return self._behaviour(layer, x) if layer in self._watched else layer.in_float(x)

    def run(self, inputs: Inputs, behaviour: Behaviour = as_chosen) -> Tensor:
        """`behaviour` stands in for each candidate."""
        tensors = {name: torch.tensor(array) for name, array in inputs.items()}
        shapes = tuple(tensor.shape for tensor in tensors.values())
        if shapes not in self._programs:
            self._behaviour = Layer.in_float
            with torch.no_grad():
                self._programs[shapes] = Specialised(self._graph, tensors)
        self._behaviour = behaviour
        return self._programs[shapes].evaluate(tensors)[DENSE]

    def share(self) -> float:
        """Of the convolutions' multiply-adds, in INT8."""
        return (
            sum(layer.multiply_adds for layer in self.layers if layer.enabled) / self.multiply_adds
        )


def _is_conv(step: Step, graph: Graph) -> bool:
    fixed = step.operator == "Conv" and graph.constants.keys() >= {*step.inputs[1:]}
    return fixed and graph.constants[step.inputs[1]].ndim == 4


def _layer(step: Step, graph: Graph, node_name: str) -> Layer:
    weight, groups = graph.constants[step.inputs[1]], step.attributes.get("group", 1)
    bias = graph.constants[step.inputs[2]] if len(step.inputs) > 2 else torch.zeros(len(weight))
    gains = torch.zeros(groups * weight.shape[1])
    module = node_name.partition(":")[0]
    return Layer(
        step.outputs[0],
        step.inputs[0],
        module,
        step.function,
        groups,
        step.attributes.get("dilations", (1, 1)),
        (weight, bias),
        weight.clone(),
        bias.clone(),
        gains,
        torch.full_like(bias, 1e-6),
    )


def _after_a_convolution(graph: Graph) -> set[str]:
    reached: set[str] = set()
    after: set[str] = set()
    for step in graph.steps:
        if reached.intersection(step.inputs):
            after.update(step.outputs)
        if step.operator == "Conv" or step.outputs[0] in after:
            reached.update(step.outputs)
    return after


def _before_a_convolution(graph: Graph) -> set[str]:
    before: set[str] = set()
    for step in reversed(graph.steps):
        if step.operator == "Conv" or before.intersection(step.outputs):
            before.update(step.inputs)
    return before
