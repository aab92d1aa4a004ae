"""An ONNX stage as a list of PyTorch calls, specialised to fixed inputs.

Whatever depends only on shapes and weights is worked out once, on the CPU. What is left never
waits for the GPU, so it can be captured as a CUDA graph.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor

from lfrt.core.errors import Error
from lfrt.runtime.backends.pytorch.operators import OPERATORS, STEERING


@dataclass(frozen=True)
class Step:
    operator: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: Mapping[str, Any]
    function: Callable[..., Any]


@dataclass(frozen=True)
class Graph:
    steps: Sequence[Step]
    constants: Mapping[str, Tensor]
    outputs: Sequence[str]


def parse(model: bytes) -> Graph:
    graph = onnx.load_model_from_string(model).graph
    unknown = sorted({n.op_type for n in graph.node if n.domain or n.op_type not in OPERATORS})
    if unknown:
        raise Error(f"The torch back end has no {' or '.join(unknown)}. Use onnxruntime.")
    steps = []
    for node in graph.node:
        attributes = {a.name: _plain(helper.get_attribute_value(a)) for a in node.attribute}
        function = partial(OPERATORS[node.op_type], **attributes)
        steps.append(Step(node.op_type, list(node.input), list(node.output), attributes, function))
    constants = {tensor.name: _plain(tensor) for tensor in graph.initializer}
    return Graph(steps, constants, [output.name for output in graph.output])


def _plain(value: Any) -> Any:
    if isinstance(value, onnx.TensorProto):
        array = numpy_helper.to_array(value)
        if value.data_type == onnx.TensorProto.BFLOAT16:
            return torch.tensor(array.astype("float32")).bfloat16()
        return torch.tensor(array)
    return value.decode() if isinstance(value, bytes) else value


class Specialised:
    """Calling it reads the inputs among `tensors`, and fills the outputs among them."""

    def __init__(self, graph: Graph, tensors: Mapping[str, Tensor]) -> None:
        self._tensors, self._outputs = tensors, graph.outputs
        self._device = next(iter(tensors.values())).device
        self._calls: list[tuple[Step, list[Any], list[str]]] = []
        last_reader = {name: step for step in graph.steps for name in step.inputs}
        known, live = dict(graph.constants), self._inputs()
        for step in graph.steps:
            if step.operator == "Shape" or not any(name in live for name in step.inputs):
                known.update(self._apply(step, self._arguments(step, known, "cpu"), live))
            else:
                arguments = self._arguments(step, known, self._device)
                live.update(self._apply(step, arguments, live))
                self._calls.append((step, arguments, []))
            spent = {n for n in step.inputs if last_reader[n] is step and n not in graph.outputs}
            for name in spent & live.keys():
                del live[name]
                if self._calls:
                    self._calls[-1][2].append(name)

    def _inputs(self) -> dict[str, Tensor]:
        return {name: t for name, t in self._tensors.items() if name not in self._outputs}

    @staticmethod
    def _arguments(step: Step, known: Mapping[str, Tensor], device: Any) -> list[Any]:
        """Known values in the form that the operator takes, and the names of the others."""
        arguments: list[Any] = []
        for index, name in enumerate(step.inputs):
            steers = index in STEERING.get(step.operator, ())
            if name not in known:
                if name and steers:
                    raise Error(
                        f"The torch back end has no {step.operator} that is steered by the "
                        "picture. Use onnxruntime."
                    )
                arguments.append(name or None)
            elif steers:
                arguments.append(known[name].tolist())
            elif step.operator == "Conv" and known[name].ndim == 4:
                arguments.append(known[name].to(device, memory_format=torch.channels_last))
            else:
                arguments.append(known[name].to(device))
        return arguments

    @staticmethod
    def _apply(step: Step, arguments: list[Any], live: Mapping[str, Tensor]) -> dict[str, Tensor]:
        try:
            results = step.function(*(live[a] if isinstance(a, str) else a for a in arguments))
        except NotImplementedError as error:
            raise Error(
                f"The torch back end has no {step.operator} with {error}. Use onnxruntime."
            ) from error
        results = [results] if isinstance(results, Tensor) else results
        return dict(zip(step.outputs, results, strict=True))

    def evaluate(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The outputs for other inputs of the same shapes."""
        live = dict(inputs)
        for step, arguments, spent in self._calls:
            live.update(self._apply(step, arguments, live))
            for name in spent:
                del live[name]
        return live

    def __call__(self) -> None:
        results = self.evaluate(self._inputs())
        for name in self._outputs:
            self._tensors[name].copy_(results[name])
