"""A trace as ONNX. onnxscript's library has each operator, and PyTorch's exporter applies it."""

import logging
import operator
from collections.abc import Sequence
from functools import cache
from typing import Any

import onnx_ir as ir
import onnxscript
import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.onnx._internal.exporter import _building, _registration
from torch.onnx._internal.exporter._core import torch_dtype_to_onnx_dtype
from torch.onnx._internal.exporter._tensors import SymbolicTensor

from lfrt.core.errors import brief
from lfrt.export.frontend.simplifying import simplified
from lfrt.export.frontend.sites import at
from lfrt.export.frontend.tracing.formulas import FormulaWriter
from lfrt.export.frontend.tracing.sides import Formula, Sides
from lfrt.export.frontend.tracing.tape import UnsupportedError, value_of
from lfrt.graphs.graph import IR_VERSION, OPSET, Builder
from lfrt.runtime.backends.portable import OLD_MODES

aten = torch.ops.aten

# It warns that torchvision is not installed.
logging.getLogger(_registration.__name__).setLevel(logging.ERROR)

OPERATORS = onnxscript.values.Opset("", OPSET)
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
# PyTorch gives their operands the result's type, as it does for any pointwise operator.
PROMOTING = ("cat", "stack", "sum", "cumsum", "prod", "floor_divide")
CONDITIONS = {"where": 0, "masked_fill": 1}  # the index of the operand that stays a mask
SMALLEST_SQUEEZED = 1024  # values of a constant, from which repeats are left to the graph


@cache
def _library() -> _registration.ONNXRegistry:
    return _registration.ONNXRegistry.from_torchlib(OPSET)


def _translator(func: OpOverload) -> Any:
    known = [overload for overload in _library().get_decomps(func) if not overload.is_complex]
    return known[0].onnx_function if known else None


def can_translate(func: OpOverload) -> bool:
    return _translator(func) is not None


def translated(
    trace: fx.Graph, sides: Sides, inputs: Sequence[str], outputs: Sequence[str]
) -> ir.Graph:
    """Each node's `meta` has the module and the line that it came from."""
    translation = _Translation(sides)
    for name, node in zip(inputs, trace.find_nodes(op="placeholder"), strict=True):
        translation.add_input(node, name)
    for node in trace.nodes:
        if node.op == "call_function":
            translation.add(node)
    builder = translation.builder
    results = map(translation.argument, trace.output_node().args[0])  # type: ignore[arg-type]
    builder.origin = {}
    graph = builder.finish([builder.add("Identity", result) for result in results])
    model = ir.Model(graph, ir_version=IR_VERSION, functions=list(translation.functions.values()))
    return simplified(model, inputs, outputs)


class _Translation:
    def __init__(self, sides: Sides) -> None:
        self.builder = Builder("traced.")
        self.functions: dict[Any, ir.Function] = {}
        self._formulas = FormulaWriter(self.builder, sides)
        self._values: dict[fx.Node, Any] = {}
        self._constants: dict[int, ir.Value] = {}
        self._numbers: dict[Any, ir.Value] = {}

    def add_input(self, node: fx.Node, name: str) -> None:
        self._values[node] = self._operand(self.builder.input(name), node.meta["val"])

    def _operand(self, value: ir.Value, like: Tensor | ir.Value) -> ir.Value:
        """The library does arithmetic on tensors, which only its own class of them allows."""
        _describe(value, like)
        if isinstance(value, SymbolicTensor):
            return value
        operand = SymbolicTensor(OPERATORS)
        self.builder.graph.append(ir.Node("", "Identity", [value], outputs=[operand]))
        _describe(operand, like)
        return operand

    def _constant(self, tensor: Tensor) -> ir.Value:
        if id(tensor) not in self._constants:
            array = squeezed = tensor.numpy()
            for axis in range(array.ndim if array.size >= SMALLEST_SQUEEZED else 0):
                first = squeezed.take([0], axis)
                squeezed = first if (squeezed == first).all() else squeezed
            is_repeated = squeezed.size * 64 <= array.size > 2**16
            value = self.builder.constant(squeezed if is_repeated else array, array.dtype)
            if is_repeated:
                value = self.builder.add("Expand", value, self.builder.constant(array.shape))
            self._constants[id(tensor)] = self._operand(value, tensor)
        return self._constants[id(tensor)]

    def argument(self, operand: object, dtype: torch.dtype | None = None) -> Any:
        """As the library takes it. With a `dtype`, tensors and formulas are cast to that."""
        if isinstance(operand, list | tuple):
            return [self.argument(step, dtype) for step in operand]
        if isinstance(operand, torch.dtype):
            return torch_dtype_to_onnx_dtype(operand)
        if isinstance(operand, torch.device | torch.memory_format | torch.layout):
            return str(operand)
        if isinstance(operand, Formula):
            number = self._formulas(operand)
            value = self._operand(number, number)
        elif isinstance(operand, fx.Node | Tensor):
            value = (
                self._values[operand] if isinstance(operand, fx.Node) else self._constant(operand)
            )
        elif isinstance(operand, int | float) and dtype:
            return float(operand) if dtype.is_floating_point else operand
        else:
            return operand
        if dtype is None or value.dtype == (wanted := torch_dtype_to_onnx_dtype(dtype)):
            return value
        cast = self._operand(self.builder.add("Cast", value, to=wanted), value)
        for item in (cast, cast.producer().inputs[0]):  # type: ignore[union-attr]
            item.dtype = wanted  # type: ignore[union-attr]
        return cast

    def add(self, node: fx.Node) -> None:
        func: Any = node.target
        self.builder.origin = {k: v for k, v in node.meta.items() if k not in ("val", "was")}
        if func is operator.getitem:
            source, index = node.args
            result = self._values[source][index]  # type: ignore[index]
        else:
            result = self._call(node, func)
        like = node.meta.get("val")
        if not isinstance(result, ir.Value):
            self._values[node] = result
        elif isinstance(like, Tensor):
            self._values[node] = self._operand(result, like)
        else:
            # The library leaves out the further results that only a gradient needs.
            self._values[node] = [self._operand(result, node.meta["val"][0])]

    def _call(self, node: fx.Node, func: OpOverload) -> Any:
        dtype = _operand_type(node)
        name = func._opname
        is_pointwise = torch.Tag.pointwise in func.tags or name in (*CONDITIONS, "floor_divide")
        args = [
            self.argument(new_node, dtype if is_pointwise or index == 0 else None)
            if CONDITIONS.get(name) != index
            else self.argument(new_node)
            for index, new_node in enumerate(node.args)
        ]
        kwargs = {
            key: self.argument(operand)
            for key, operand in node.kwargs.items()
            if operand is not None
        }
        recorder = _building.OpRecorder(OPERATORS, self._numbers)  # type: ignore[abstract]
        try:
            with onnxscript.evaluator.default_as(recorder):
                result = _translator(func)(*args, **kwargs)
        except Exception as error:  # the library raises many kinds
            cause = brief(error.__cause__ or error, 120)
            raise UnsupportedError(
                f"this form of {name}{at(node.meta['line'])} ({cause})"
            ) from error
        for operand in recorder.nodes:
            operand.meta.update(self.builder.origin)
            _mend(operand)
        self.builder.graph.extend(recorder.nodes)
        for key, function in recorder.functions.items():
            if key not in self.functions:
                self.functions[key] = _as_function(function)
        return result


def _operand_type(node: fx.Node) -> torch.dtype | None:
    """ONNX wants all operands of one type, where PyTorch promotes them."""
    func: Any = node.target
    if func._opname in COMPARISONS:
        operands = [_like(operand) for operand in node.args[:2]]
        return torch.result_type(*operands)
    is_pointwise = torch.Tag.pointwise in func.tags or func._opname in CONDITIONS
    result = node.meta["val"]
    if not (is_pointwise or func._opname in PROMOTING) or not isinstance(result, Tensor):
        return None
    return None if result.dtype == torch.bool else result.dtype


def _like(operand: object) -> Any:
    if isinstance(operand, Formula):
        return 1 if operand.expression.is_integer else 1.0
    if isinstance(operand, fx.Node | Tensor):
        tensor = value_of(operand)
        return torch.empty([1] * tensor.ndim, dtype=tensor.dtype)
    return operand


def _describe(value: ir.Value, like: Tensor | ir.Value) -> None:
    if isinstance(like, ir.Value):
        value.dtype, value.shape = like.dtype, like.shape  # type: ignore[assignment]
        return
    value.dtype = torch_dtype_to_onnx_dtype(like.dtype)
    value.shape = ir.Shape([n if isinstance(n, int) else None for n in like.shape])


def _mend(node: ir.Node) -> None:
    if node.op_type == "GridSample":  # the library writes opset 18, which had other names
        modes = {old: new for new, old in OLD_MODES.items()}
        mode = node.attributes.get_string("mode", "linear")
        node.attributes.add(ir.AttrString("mode", modes.get(mode, mode)))
    # It places a result of one pixel at the corner, and PyTorch at the centre.
    if node.attributes.get_string("coordinate_transformation_mode") == "pytorch_half_pixel":
        node.attributes.add(ir.AttrString("coordinate_transformation_mode", "half_pixel"))


def _as_function(function: Any) -> ir.Function:
    """A copy, since the library keeps its own. Ours is the same at either opset."""
    is_parsed = isinstance(function, ir.Function)
    proto = ir.serde.serialize_function(function) if is_parsed else function.to_function_proto()
    copy = ir.serde.deserialize_function(proto)
    copy.opset_imports[""] = OPSET
    return copy
