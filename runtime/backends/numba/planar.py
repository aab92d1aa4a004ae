"""ONNX's operators on pictures with few channels, as expressions of their planes."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
import onnx_ir as ir

from lfrt.graphs.graph import Input, attributes_of, reduced_axes
from lfrt.kernels.layers.jobs import Operator
from lfrt.kernels.layers.winograd import DIRECT
from lfrt.runtime.backends.numba.addresses import Addresses, NotInPlaceError
from lfrt.runtime.backends.numba.expressions import Expression
from lfrt.runtime.backends.numba.fusion import Flow
from lfrt.runtime.backends.numba.lazy_planes import Expressions, Split
from lfrt.runtime.backends.numba.tensors import Tensors
from lfrt.runtime.backends.numba.windows import windows_of

MAX_TERMS = 64  # of a sum, for each result


def _elementwise(operator: Operator, arity: int) -> Callable[..., Expressions]:
    on_arrays = np.frompyfunc(lambda *operands: Expression(operator, operands), arity, 1)
    return cast(Callable[..., Expressions], on_arrays)


add = _elementwise(Operator.ADD, 2)
subtract = _elementwise(Operator.SUBTRACT, 2)
multiply = _elementwise(Operator.MULTIPLY, 2)
divide = _elementwise(Operator.DIVIDE, 2)
minimum = _elementwise(Operator.MINIMUM, 2)
maximum = _elementwise(Operator.MAXIMUM, 2)
absolute = _elementwise(Operator.ABSOLUTE, 1)
root = _elementwise(Operator.ROOT, 1)
exp = _elementwise(Operator.EXP, 1)


def _clip(x: Expressions, low: object = None, high: object = None) -> Expressions:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def _leaky(x: Expressions, alpha: object = 0.01) -> Expressions:
    return add(maximum(x, 0.0), multiply(minimum(x, 0.0), alpha))


def _power(x: Expressions, exponent: Expressions) -> Expressions:
    if (exponent == 2).all():
        return multiply(x, x)
    if (exponent == 0.5).all():
        return root(x)
    raise NotInPlaceError


FORMULAS: dict[str, Callable[..., Expressions]] = {
    "Abs": absolute,
    "Add": add,
    "Clip": _clip,
    "Div": divide,
    "Exp": exp,
    "LeakyRelu": _leaky,
    "Max": lambda *terms: functools.reduce(maximum, terms),
    "Min": lambda *terms: functools.reduce(minimum, terms),
    "Mul": multiply,
    "Neg": lambda x: multiply(x, -1.0),
    "Pow": _power,
    "PRelu": _leaky,
    "Reciprocal": lambda x: divide(1.0, x),
    "Relu": lambda x: maximum(x, 0.0),
    "Sigmoid": lambda x: divide(1.0, add(exp(multiply(x, -1.0)), 1.0)),
    "Sqrt": root,
    "Sub": subtract,
}
REDUCTIONS = {"ReduceMax": maximum, "ReduceMean": add, "ReduceMin": minimum, "ReduceSum": add}
OPERATORS = (*FORMULAS, *REDUCTIONS, "AveragePool", "Conv", "GridSample", "MaxPool", "Resize")


class PlanarNode:
    """It raises `NotInPlaceError` for a node that is not of pictures, or has other settings."""

    def __init__(
        self, node: ir.Node, flow: Flow, tensors: Tensors, ready: Callable[[Input], Addresses]
    ) -> None:
        self._node = node
        self._flow = flow
        self._tensors = tensors
        self._ready = ready
        self._attributes = attributes_of(node)
        self._shape = flow.values[node.outputs[0]].shape
        self._split: Split

    def result(self) -> Addresses:
        operator = self._node.op_type
        self._find_split()
        if operator in FORMULAS:
            operands = [self._ready(value) if value else None for value in self._node.inputs]
            result = FORMULAS[operator](*self._planes(*operands), **self._attributes)
        elif operator in REDUCTIONS:
            result = self._reduced()
        elif len(self._shape) != 4 or len(self._node.outputs) > 1:
            raise NotInPlaceError
        elif operator == "GridSample":
            result = self._grid_sampled()
        elif operator == "Resize":
            result = self._resized()
        else:
            result = self._filtered()
        return self._tensors.lazy.put(result, self._split, self._shape)

    def _find_split(self) -> None:
        """As that of a lazy operand, which a reshape may have hidden. Otherwise by the shape."""
        operands = [self._tensors.places.get(value) for value in self._node.inputs]
        if self._node.op_type == "GridSample" and operands[1] and len(self._shape) == 4:
            operands = [self._coordinate(operands[1], 0)]
        elif self._node.op_type not in FORMULAS:
            operands = []
        self._split = self._tensors.split_for(self._shape, filter(None, operands))

    def _planes(self, *tensors: Addresses | None) -> list[Any]:
        lazy = self._tensors.lazy
        return [t and lazy.expressions(t.broadcast(self._shape), self._split) for t in tensors]

    def _reduced(self) -> Expressions:
        source = self._node.inputs[0]
        shape = self._flow.values[source].shape
        axes = reduced_axes(self._node, self._flow.values)
        count = math.prod(shape[axis] for axis in axes)
        if count > MAX_TERMS:
            raise NotInPlaceError
        others = [axis for axis in range(len(shape)) if axis not in axes]
        terms = self._ready(source).transposed([*axes, *others]).reshaped([count, *self._shape])
        planes = self._planes(
            *(terms.taken(0, np.array([n])).reshaped(self._shape) for n in range(count))
        )
        result: Expressions = functools.reduce(REDUCTIONS[self._node.op_type], planes)
        return multiply(result, 1 / count) if self._node.op_type == "ReduceMean" else result

    def _filtered(self) -> Expressions:
        """A pool, or a convolution with few terms, as shifted copies of its source."""
        node, attributes = self._node, self._attributes
        is_convolution = node.op_type == "Conv"
        weight = (
            self._flow.values[node.inputs[1]]
            if is_convolution
            else np.ones((1, 1, *attributes["kernel_shape"]))
        )
        windows = windows_of(node, weight.shape[2:], self._shape)
        leaves_padding_out = not attributes.get("count_include_pad") and any(
            attributes.get("pads", ())
        )
        if (
            weight[0].size > MAX_TERMS
            or self._split != Split.of_planes(self._shape)
            or attributes.get("auto_pad", "NOTSET") != "NOTSET"
            or attributes.get("ceil_mode")
            or (node.op_type == "AveragePool" and leaves_padding_out)
            or (node.op_type == "MaxPool" and max(window.dilation for window in windows) > 1)
            or not self._flow.varying.isdisjoint(node.inputs[1:])
        ):
            raise NotInPlaceError
        source = self._ready(node.inputs[0])
        channels = np.arange(self._shape[1])
        firsts = channels * attributes.get("group", 1) // len(channels) * weight.shape[1]
        terms = []
        for channel, *taps in itertools.product(*map(range, weight.shape[1:])):
            shifted = source.taken(1, firsts + channel) if is_convolution else source
            for axis, (window, tap) in enumerate(zip(windows, taps, strict=True), 2):
                indices = window.read(DIRECT)[np.argsort(window.written(DIRECT)[:, 0]), tap]
                if node.op_type == "MaxPool":  # the edge stands in for padding
                    indices = indices.clip(0, source.shape[axis] - 1)
                shifted = shifted.zero_padded(axis, indices)
            terms += self._planes(shifted)
        if node.op_type == "MaxPool":
            return functools.reduce(maximum, terms)
        if not is_convolution:
            return multiply(functools.reduce(add, terms), 1 / len(terms))
        factors = np.tile(weight.reshape(len(weight), -1).T, self._shape[0]).astype(object)
        if (factors == factors[0]).all():
            total = multiply(functools.reduce(add, terms), factors[0])
        else:
            total = functools.reduce(add, map(multiply, terms, factors))
        biases = [
            np.tile(self._flow.values[b], self._shape[0]).astype(object)
            for b in node.inputs[2:]
            if b
        ]
        return functools.reduce(add, biases, total)

    def _coordinate(self, grid: Addresses, index: int) -> Addresses:
        return grid.taken(3, np.array([index])).transposed([0, 3, 1, 2])

    def _grid_sampled(self) -> Expressions:
        padding = self._attributes.get("padding_mode", "zeros")
        if self._attributes.get("mode", "linear") != "linear" or padding == "reflection":
            raise NotInPlaceError
        source, grid = map(self._ready, self._node.inputs)
        corners = self._attributes.get("align_corners", 0)
        sides = source.shape[:1:-1]
        coordinates = self._planes(self._coordinate(grid, 0), self._coordinate(grid, 1))
        places = [
            add(multiply(coordinate, (side - corners) / 2), (side - 1) / 2)
            for coordinate, side in zip(coordinates, sides, strict=True)
        ]
        result = self._sampled(source, places)
        for place, side in zip(places, sides, strict=True) if padding == "zeros" else ():
            # Zeros beyond the edge fade the border out over one pixel.
            inside = minimum(add(place, 1.0), subtract(float(side), place))
            result = multiply(result, _clip(inside, 0.0, 1.0))
        return result

    def _resized(self) -> Expressions:
        attributes = self._attributes
        shape = self._flow.values[self._node.inputs[0]].shape
        is_plain = (
            attributes.get("mode") == "linear"
            and attributes.get("coordinate_transformation_mode", "half_pixel") == "half_pixel"
            and not (attributes.get("antialias") or "axes" in attributes)
        )
        is_whole_factor = shape[:2] == self._shape[:2] and not np.mod(self._shape, shape).any()
        scales = self._flow.values.get(self._node.inputs[2], np.zeros(0))
        if not (is_plain and is_whole_factor) or (scales % 1).any():
            raise NotInPlaceError
        x, y = ((np.arange(self._shape[a]) + 0.5) * shape[a] / self._shape[a] - 0.5 for a in (3, 2))
        places = self._planes(self._tensors.constant(x), self._tensors.constant(y[:, None]))
        return self._sampled(self._ready(self._node.inputs[0]), places)

    def _sampled(self, source: Addresses, places: Sequence[Expressions]) -> Expressions:
        firsts, pixels = self._tensors.lazy.sampled(self._tensors.with_dense_rows(source))
        spread = firsts.broadcast(self._shape).reshaped(self._split)
        starts = spread.offsets_along([0, 2, 4]).ravel() + spread.start
        is_one_source_each = not any(spread.offsets_along([axis]).any() for axis in (1, 3))
        if not is_one_source_each:
            raise NotInPlaceError
        samples = [
            Expression(Operator.SAMPLE, (x, y), start, pixels) if start >= 0 else 0.0
            for x, y, start in zip(*places, starts.tolist(), strict=True)
        ]
        return np.array(samples, object)
