"""An ONNX stage as a list of PyTorch calls, specialised to fixed shapes.

Whatever depends only on shapes and weights is worked out once, on the CPU. What is left never
waits for the GPU, so it can be compiled and captured as a CUDA graph.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir
import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode

from lfrt.core.errors import Error
from lfrt.graphs.graph import name_of
from lfrt.runtime.backends.pytorch.operators import OPERATORS, STEERING

Function = Callable[..., Any]

OWN_DOMAIN = "lfrt"  # of the fused kernels, which take `out` to write their result in place
FIXED = "fixed."  # marks the value of an output that depends on the size alone


def parse(model: bytes) -> ir.Graph:
    graph = ir.from_proto(onnx.load_model_from_string(model)).graph
    unknown = sorted({n.op_type for n in graph if n.domain or n.op_type not in OPERATORS})
    if unknown:
        raise Error(f"The torch back end has no {' or '.join(unknown)}. Use onnxruntime.")
    return graph


def as_torch(constant: object) -> Any:
    if not isinstance(constant, ir.TensorProtocol):
        return list(constant) if isinstance(constant, tuple) else constant
    if constant.dtype == ir.DataType.BFLOAT16:
        return torch.tensor(constant.numpy().astype("float32")).bfloat16()
    return torch.tensor(constant.numpy())


def attributes_of(node: ir.Node) -> dict[str, Any]:
    return {name: as_torch(attribute.value) for name, attribute in node.attributes.items()}


def function_of(node: ir.Node) -> Function:
    """A node's `meta` may hold a function to call in place of its operator."""
    return node.meta.get("function") or partial(OPERATORS[node.op_type], **attributes_of(node))


class _Call(NamedTuple):
    node: ir.Node
    function: Function
    arguments: list[Any]  # a string names a tensor
    spent: list[str]  # tensors that nothing reads afterwards


class Specialised:
    """Calling it reads the inputs among `tensors`, and fills the outputs among them."""

    def __init__(self, graph: ir.Graph, tensors: Mapping[str, Tensor]) -> None:
        self.tensors = dict(tensors)
        self.outputs = list(map(name_of, graph.outputs))
        self.constants: dict[str, Tensor] = {}  # on the device, as the calls read them
        self.device = next(iter(tensors.values())).device
        self.operators = {node.op_type for node in graph}
        self._calls: list[_Call] = []
        last_reader = {name_of(value): node for node in graph for value in node.inputs}
        known = {name: as_torch(value.const_value) for name, value in graph.initializers.items()}
        shapes_only = FakeTensorMode(allow_non_fake_inputs=True)
        live: dict[str, Any] = {
            n: shapes_only.from_tensor(t) for n, t in tensors.items() if n not in self.outputs
        }
        for node in graph:
            names = list(map(name_of, node.inputs))
            fixed = node.op_type == "Shape" or not live.keys() & names
            call = _Call(node, function_of(node), self._arguments(node, known, fixed), [])
            if fixed:
                known.update(self._apply(call, live))
            else:
                with shapes_only:
                    live.update(self._apply(call, live | self.constants))
                self._calls.append(call)
            if self._calls:
                spent = {n for n in names if last_reader[n] is node and n not in self.outputs}
                self._calls[-1].spent.extend(sorted(spent & live.keys()))
        self.shapes: dict[str, Tensor] = known | live  # each tensor, or one of its shape and type
        for name in known.keys() & self.outputs:
            self.constants[FIXED + name] = known[name].to(self.device)

    def _arguments(self, node: ir.Node, known: Mapping[str, Tensor], fixed: bool) -> list[Any]:
        """Known values in the form that the operator takes, and the names of the others."""
        arguments: list[Any] = []
        for index, name in enumerate(map(name_of, node.inputs)):
            steers = index in STEERING.get(node.op_type, ())
            if name and steers and name not in known:
                raise Error(
                    f"The torch back end has no {node.op_type} that is steered by the picture. "
                    "Use onnxruntime."
                )
            if name in known and (steers or fixed):
                arguments.append(known[name].tolist() if steers else known[name])
                continue
            if name in known and name not in self.constants:
                is_kernel = node.op_type == "Conv" and known[name].ndim == 4
                layout = torch.channels_last if is_kernel else torch.preserve_format
                self.constants[name] = known[name].to(self.device, memory_format=layout)
            arguments.append(name or None)
        return arguments

    @staticmethod
    def _apply(call: _Call, live: Mapping[str, Tensor], **options: Tensor) -> dict[str, Tensor]:
        arguments = (live[a] if isinstance(a, str) else a for a in call.arguments)
        try:
            results = call.function(*arguments, **options)
        except NotImplementedError as error:
            raise Error(
                f"The torch back end has no {call.node.op_type} with {error}. Use onnxruntime."
            ) from error
        results = [results] if isinstance(results, Tensor) else results
        return dict(zip(map(name_of, call.node.outputs), results, strict=True))

    def evaluate(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The outputs for other tensors of the same shapes."""
        live: dict[str, Any] = {**self.constants, **tensors}
        for call in self._calls:
            first = name_of(call.node.outputs[0])
            in_place = call.node.domain == OWN_DOMAIN and first in tensors
            live.update(self._apply(call, live, **({"out": tensors[first]} if in_place else {})))
            for name in call.spent:
                del live[name]
        return live

    @property
    def arguments(self) -> list[Tensor]:
        return list((self.constants | self.tensors).values())

    def run(self, arguments: Sequence[Tensor]) -> None:
        """The whole stage as a function of `arguments`, which is what a compiler needs."""
        tensors = dict(zip(self.constants | self.tensors, arguments, strict=True))
        results = self.evaluate(tensors)
        for name in self.outputs:
            result = results.get(FIXED + name, results[name])
            if result is not tensors[name]:
                tensors[name].copy_(result)

    def __call__(self) -> None:
        self.run(self.arguments)
