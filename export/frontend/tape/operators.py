"""ATen operators as ONNX nodes.

Each function takes a `Writer`, then the operator's own arguments.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from onnx import helper

from lfrt.export.frontend.tape.fitting import Fit, UnsupportedError
from lfrt.export.graph import Graph

END = 2**63 - 1
# No engine computes in float64, and widening a float changes nothing that a gate could see.
DTYPES = {torch.bool: np.bool_, torch.int64: np.int64, torch.int32: np.int64, torch.uint8: np.int64}
SAME_NAMES = (
    "Abs Ceil Cos Erf Exp Floor Log Mish Neg Pow Reciprocal Relu Round Sigmoid Sign Sin Sqrt Tanh"
).split()  # in ATen and ONNX


def numpy_type(dtype: torch.dtype) -> Any:
    return DTYPES.get(dtype, np.float32)


def name_of(func: Any) -> str:
    """An in-place operator has the name of its plain twin."""
    return str(func._opname).removesuffix("_") if func.namespace == "aten" else str(func)


@dataclass(frozen=True)
class Value:
    """A tensor of the graph, with its shape at the traced size."""

    name: str
    shape: tuple[int, ...]
    dtype: Any
    constant: Any = None

    @property
    def ndim(self) -> int:
        return len(self.shape)


class Writer:
    """Adds nodes to a graph. `made` is the result of the operator being written."""

    def __init__(self, graph: Graph, side: Callable[[str], str]) -> None:
        self.graph, self.made = graph, Value("", (), np.float32)
        self._side, self.number = cache(side), cache(self._number)

    def node(self, operator: str, *inputs: Value | str, **attributes: Any) -> str:
        return self.graph.add(
            operator, *(i if isinstance(i, str) else i.name for i in inputs), **attributes
        )

    def _number(self, fitted: Fit) -> str:
        """As a tensor of one element."""
        graph, side = self.graph, self._side(fitted.side)
        if not fitted.is_integer:
            slope, offset = (graph.constant([v], np.float32) for v in (fitted.slope, fitted.offset))
            value = graph.add("Add", graph.add("Mul", self.cast(side, np.float32), slope), offset)
            return graph.add("Reciprocal", value) if fitted.inverse else value
        steps = zip(
            ("Mul", "Div", "Add"),
            (*fitted.slope.as_integer_ratio(), fitted.offset),
            (1, 1, 0),
            strict=True,
        )
        for operator, operand, idle in steps:
            side = side if operand == idle else graph.add(operator, side, graph.constant([operand]))
        return side

    def cast(self, name: str, dtype: Any) -> str:
        return self.graph.add("Cast", name, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def ints(self, numbers: Sequence[Any]) -> str:
        if not any(isinstance(number, Fit) for number in numbers):
            return self.graph.constant(numbers)
        parts = (
            self.number(n) if isinstance(n, Fit) else self.graph.constant([n]) for n in numbers
        )
        return self.graph.add("Concat", *parts, axis=0)

    def operand(self, x: Any, dtype: Any = None) -> str:
        """A tensor or a number, in the result's type unless another is given."""
        dtype = dtype or self.made.dtype
        if isinstance(x, Fit):
            return self.cast(self.node("Squeeze", self.number(x)), dtype)
        if isinstance(x, Value) and x.dtype == dtype:
            return x.name
        if isinstance(x, Value) and x.constant is None:
            return self.cast(x.name, dtype)
        with np.errstate(over="ignore"):
            return self.graph.constant(getattr(x, "constant", x), dtype)

    def apply(self, operator: str, *operands: Any, **attributes: Any) -> str:
        return self.node(operator, *map(self.operand, operands), **attributes)

    def slice(self, x: Value | str, dim: int, start: Any, end: Any, step: Any = 1) -> str:
        return self.node("Slice", x, *(self.ints([n]) for n in (start, end, dim, step)))

    def filled(self, shape: str, value: Any) -> str:
        return self.node("Expand", self.operand(value), shape)


def _unless(problem: object, what: str) -> None:
    if problem:
        raise UnsupportedError(what)


def _sum(operator: str, w: Writer, a: Any, b: Any, alpha: Any = 1) -> str:
    scaled = w.operand(b) if alpha == 1 else w.apply("Mul", b, alpha)
    return w.node("Or" if w.made.dtype == np.bool_ else operator, w.operand(a), scaled)


def _divide(w: Writer, a: Any, b: Any, rounding_mode: str | None = None) -> str:
    _unless(rounding_mode == "trunc", "a truncating division")
    if not rounding_mode:
        return w.apply("Div", a, b)
    quotient = w.node("Div", w.operand(a, np.float32), w.operand(b, np.float32))
    return w.cast(w.node("Floor", quotient), w.made.dtype)


def _compare(operator: str, w: Writer, a: Any, b: Any) -> str:
    floats = any(getattr(x, "dtype", type(x)) in (np.float32, float) for x in (a, b))
    return w.node(operator, *(w.operand(x, np.float32 if floats else np.int64) for x in (a, b)))


def _clamp(w: Writer, x: Value, low: Any = None, high: Any = None) -> str:
    if not any(isinstance(end, Value) for end in (low, high)):
        return w.node(
            "Clip", w.operand(x), *("" if e is None else w.operand(e) for e in (low, high))
        )
    result = w.operand(x) if low is None else w.apply("Max", x, low)
    return result if high is None else w.node("Min", result, w.operand(high))


def _reduce(
    operator: str, w: Writer, x: Value, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> str:
    axes = [axis % x.ndim for axis in (dim or range(x.ndim))]
    pooled = w.node(operator, w.operand(x), w.ints(sorted(axes)))
    return pooled if keepdim else w.node("Squeeze", pooled, w.ints(sorted(axes)))


def _extreme(operator: str, w: Writer, x: Value, dim: Any = None, keepdim: bool = False) -> str:
    """Without the indices, which the symbolic tracer has."""
    return _reduce(operator, w, x, None if dim is None else [dim], keepdim)


def _convolution(
    w: Writer,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    extra: Any,
    groups: int,
) -> str:
    def each(setting: Sequence[int]) -> list[int]:
        return [int(n) for n in setting] * ((x.ndim - 2) // len(setting))

    geometry = {
        "kernel_shape": weight.shape[2:],
        "strides": each(stride),
        "pads": each(padding) * 2,
        "dilations": each(dilation),
    }
    geometry |= {"output_padding": each(extra)} if transposed else {}
    inputs = [x, weight] if bias is None else [x, weight, bias]
    return w.apply(
        "ConvTranspose" if transposed else "Conv", *inputs, group=int(groups), **geometry
    )


def _window(x: Value, axes: int, kernel: Any, stride: Any, padding: Any) -> dict[str, list[int]]:
    _unless(x.ndim != axes + 2, "pooling with no batch axis")
    kernel, stride, padding = (
        [int(n) for n in s] * (axes // len(s)) for s in (kernel, stride or kernel, padding)
    )
    return {"kernel_shape": kernel, "strides": stride, "pads": padding * 2}


def _average_pool(
    axes: int,
    w: Writer,
    x: Value,
    kernel: Any,
    stride: Any = (),
    padding: Any = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: Any = None,
) -> str:
    _unless(ceil_mode or divisor, "this kind of pooling")
    return w.node(
        "AveragePool",
        x,
        count_include_pad=int(count_include_pad),
        **_window(x, axes, kernel, stride, padding),
    )


def _max_pool(
    axes: int,
    w: Writer,
    x: Value,
    kernel: Any,
    stride: Any = (),
    padding: Any = (0,),
    dilation: Any = (1,),
    ceil_mode: bool = False,
) -> str:
    _unless(ceil_mode or set(dilation) != {1}, "this kind of pooling")
    return w.node("MaxPool", x, **_window(x, axes, kernel, stride, padding))


def _resize(mode: str, w: Writer, x: Value, size: Sequence[Any], *settings: Any) -> str:
    corners, scales = (False, settings) if mode == "nearest" else (settings[0], settings[1:])
    placing = "align_corners" if corners else "asymmetric" if mode == "nearest" else "half_pixel"
    attributes = {"mode": mode, "coordinate_transformation_mode": placing, "nearest_mode": "floor"}
    by_scales = len(scales) == len(size) and all(isinstance(scale, float) for scale in scales)
    if by_scales and (not corners or all(scale % 1 == 0 for scale in scales)):
        return w.node("Resize", x, "", w.graph.constant([1, 1, *scales], np.float32), **attributes)
    sizes = w.node("Concat", w.node("Shape", x, end=2), w.ints(size), axis=0)
    return w.node("Resize", x, "", "", sizes, **attributes)


def _grid_sample(w: Writer, x: Value, grid: Value, mode: int, padding: int, corners: bool) -> str:
    modes, paddings = ("linear", "nearest", "cubic"), ("zeros", "border", "reflection")
    return w.apply(
        "GridSample",
        x,
        grid,
        mode=modes[mode],
        padding_mode=paddings[padding],
        align_corners=int(corners),
    )


def _layer_norm(
    w: Writer, x: Value, shape: Sequence[Any], weight: Value | None, bias: Value | None, eps: float
) -> str:
    scale = w.filled(w.ints(shape), 1) if weight is None else w.operand(weight)
    shift = [] if bias is None else [w.operand(bias)]
    return w.node("LayerNormalization", x, scale, *shift, axis=-len(shape), epsilon=eps)


def _batch_norm(
    w: Writer,
    x: Value,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    training: bool,
    _: float,
    eps: float,
) -> str:
    _unless(
        training
        or any(v is not None and v.constant is None for v in (weight, bias, mean, variance)),
        "a norm by the frame's statistics",
    )
    scale = (1 if weight is None else weight.constant) / np.sqrt(variance.constant + eps)
    shift, spread = (
        (0 if bias is None else bias.constant) - scale * mean.constant,
        (-1, *[1] * (x.ndim - 2)),
    )
    return w.node("Add", w.apply("Mul", x, scale.reshape(spread)), w.operand(shift.reshape(spread)))


def _pad(mode: str, w: Writer, x: Value, pads: Sequence[Any], value: Any = 0) -> str:
    pairs = [*pads, *[0] * (2 * x.ndim - len(pads))]
    filling = [w.operand(value)] if mode == "constant" else []
    return w.node("Pad", x, w.ints([*pairs[-2::-2], *pairs[::-2]]), *filling, mode=mode)


def _transpose(w: Writer, x: Value, first: int = 0, second: int = -1) -> str:
    order = list(range(x.ndim))
    order[first], order[second] = order[second], order[first]
    return w.node("Transpose", x, perm=order)


def _squeeze(w: Writer, x: Value, dim: Any = None) -> str:
    wanted = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    axes = [axis for axis in wanted if x.ndim and x.shape[axis] == 1]
    return w.node("Squeeze", x, w.ints(axes)) if axes else x.name


def _slice(
    w: Writer, x: Value, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> str:
    start, end = start or 0, END if end is None else end
    return x.name if (start, end, step) == (0, END, 1) else w.slice(x, dim, start, end, step)


def _flip(w: Writer, x: Value, dims: Sequence[int]) -> str:
    each = [[-1] * len(dims), [-END] * len(dims), dims, [-1] * len(dims)]
    return w.node("Slice", x, *map(w.ints, each))


def _roll(w: Writer, x: Value, shifts: Sequence[Any], dims: Sequence[int] = ()) -> str:
    _unless(not dims, "a roll of the flattened tensor")
    name = x.name
    for shift, dim in zip(shifts, dims, strict=True):
        length = w.node("Shape", name, start=dim % x.ndim, end=dim % x.ndim + 1)
        cut = w.node("Sub", length, w.node("Mod", w.ints([shift]), length))
        ends = [(cut, w.ints([END])), (w.ints([0]), cut)]
        name = w.node("Concat", *(w.node("Slice", name, *e, w.ints([dim])) for e in ends), axis=dim)
    return name


def _concat(w: Writer, parts: Sequence[Value], dim: int = 0) -> str:
    return w.apply("Concat", *(part for part in parts if part.shape != (0,)), axis=dim)


def _stack(w: Writer, parts: Sequence[Value], dim: int = 0) -> str:
    axis = w.ints([dim])
    return w.node(
        "Concat", *(w.node("Unsqueeze", w.operand(part), axis) for part in parts), axis=dim
    )


def _repeat(w: Writer, x: Value, repeats: Sequence[Any]) -> str:
    more = list(range(len(repeats) - x.ndim))
    return w.node("Tile", w.node("Unsqueeze", x, w.ints(more)) if more else x, w.ints(repeats))


def _index(w: Writer, x: Value, indices: Sequence[Value | None]) -> str:
    """Neighbouring axes that are indexed together count as one long axis."""
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    given = [index for index in indices if index is not None]
    _unless(
        axes[-1] - axes[0] >= len(axes) or any(i.dtype != np.int64 for i in given),
        "this kind of indexing",
    )
    if len(axes) == 1:
        return w.node("Gather", x, given[0], axis=axes[0])
    _unless(any(index.constant is None for index in given), "this kind of indexing")
    flat = np.ravel_multi_index([i.constant for i in given], [x.shape[a] for a in axes], "wrap")
    shape = [
        w.node("Shape", x, end=axes[0]),
        w.ints([int(np.prod([x.shape[a] for a in axes]))]),
        w.node("Shape", x, start=axes[-1] + 1),
    ]
    joined = w.node("Reshape", x, w.node("Concat", *shape, axis=0))
    return w.node("Gather", joined, w.graph.constant(flat), axis=axes[0])


def _pixel_unshuffle(w: Writer, x: Value, factor: int) -> str:
    """ONNX's own puts the channels in another order."""
    planes = w.node("SpaceToDepth", x, blocksize=factor)
    order = np.arange(w.made.shape[1]).reshape(factor**2, -1).T.ravel()
    return planes if x.shape[1] == 1 else w.node("Gather", planes, w.graph.constant(order), axis=1)


def _arange(w: Writer, *ends: Any, **_: Any) -> str:
    start, end, step = (0, *ends, 1) if len(ends) == 1 else (*ends, 1)[:3]
    return w.apply("Range", start, end, step)


def _linspace(w: Writer, start: Any, end: Any, steps: Any, **_: Any) -> str:
    gaps = w.node("Max", w.apply("Sub", steps, 1), w.operand(1))
    shares = w.node("Div", w.apply("Range", 0, steps, 1), gaps)
    return w.node("Add", w.node("Mul", shares, w.apply("Sub", end, start)), w.operand(start))


def _gelu(w: Writer, x: Value, approximate: str = "none") -> str:
    return w.node("Gelu", x, approximate=approximate)


def _elu(w: Writer, x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> str:
    _unless(input_scale != 1, "a CELU")
    result = w.node("Elu", x, alpha=float(alpha))
    return result if scale == 1 else w.node("Mul", result, w.operand(scale))


def _simple(operator: str) -> Callable[..., str]:
    return lambda w, *operands: w.apply(operator, *operands)


def _logical(operator: str) -> Callable[..., str]:
    def write(w: Writer, *operands: Any) -> str:
        _unless(w.made.dtype != np.bool_, "arithmetic on bits")
        return w.apply(operator, *operands)

    return write


OPERATORS: dict[str, Callable[..., str]] = {
    **{name.lower(): _simple(name) for name in SAME_NAMES},
    **{
        name: _simple(operator)
        for name, operator in {
            "_prelu_kernel": "PRelu",
            "bmm": "MatMul",
            "hardswish": "HardSwish",
            "maximum": "Max",
            "minimum": "Min",
            "mm": "MatMul",
        }.items()
    },
    **{
        f"{kind}_{name.lower()}": _logical(name)
        for kind in ("logical", "bitwise")
        for name in ("And", "Not", "Or")
    },
    **{
        name: partial(_compare, operator)
        for name, operator in {
            "eq": "Equal",
            "ge": "GreaterOrEqual",
            "gt": "Greater",
            "le": "LessOrEqual",
            "lt": "Less",
        }.items()
    },
    **dict.fromkeys(
        ["_to_copy", "alias", "clone", "detach", "lift_fresh"], lambda w, x, **_: w.operand(x)
    ),
    **dict.fromkeys(
        ["_unsafe_view", "view"], lambda w, x, shape: w.node("Reshape", x, w.ints(shape))
    ),
    **{
        name: lambda w, shape, *value, fill=fill, **_: w.filled(w.ints(shape), (*value, fill)[0])
        for name, fill in (("empty", 0), ("zeros", 0), ("ones", 1), ("full", 0))
    },
    **{
        f"new_{name}": lambda w, x, shape, *value, fill=fill, **_: w.filled(
            w.ints(shape), (*value, fill)[0]
        )
        for name, fill in (("empty", 0), ("zeros", 0), ("ones", 1), ("full", 0))
    },
    **{
        name: lambda w, x, *value, fill=fill, **_: w.filled(w.node("Shape", x), (*value, fill)[0])
        for name, fill in (
            ("empty_like", 0),
            ("zeros_like", 0),
            ("ones_like", 1),
            ("full_like", 0),
            ("zero", 0),
            ("fill", 0),
        )
    },
    **{
        f"{name}_pad{axes}d": partial(_pad, mode)
        for name, mode in (("reflection", "reflect"), ("replication", "edge"))
        for axes in (1, 2, 3)
    },
    **{f"avg_pool{axes}d": partial(_average_pool, axes) for axes in (2, 3)},
    **{f"max_pool{axes}d_with_indices": partial(_max_pool, axes) for axes in (2, 3)},
    **{f"upsample_nearest{axes}d": partial(_resize, "nearest") for axes in (1, 2, 3)},
    **{
        f"upsample_{name}": partial(_resize, "linear")
        for name in ("linear1d", "bilinear2d", "trilinear3d")
    },
    "_softmax": lambda w, x, dim, _: w.node("Softmax", x, axis=dim),
    "add": partial(_sum, "Add"),
    "amax": partial(_reduce, "ReduceMax"),
    "amin": partial(_reduce, "ReduceMin"),
    "arange": _arange,
    "cat": _concat,
    "clamp": _clamp,
    "clamp_max": lambda w, x, high: _clamp(w, x, None, high),
    "clamp_min": _clamp,
    "constant_pad_nd": partial(_pad, "constant"),
    "convolution": _convolution,
    "copy": lambda w, x, new, *_: (
        w.operand(new) if x.shape == new.shape else w.filled(w.node("Shape", x), new)
    ),
    "div": _divide,
    "elu": _elu,
    "expand": lambda w, x, shape, **_: (
        x.name
        if x.shape == w.made.shape
        else w.node("Expand", x, w.ints([1 if n == -1 else n for n in shape]))
    ),
    "flip": _flip,
    "floor_divide": partial(_divide, rounding_mode="floor"),
    "gather": lambda w, x, dim, index: w.node("GatherElements", x, index, axis=dim),
    "gelu": _gelu,
    "grid_sampler_2d": _grid_sample,
    "hardsigmoid": lambda w, x: w.node("HardSigmoid", x, alpha=1 / 6),
    "hardtanh": lambda w, x, low=-1, high=1: _clamp(w, x, low, high),
    "index": _index,
    "index_select": lambda w, x, dim, index: w.node(
        "Gather", x, w.node("Reshape", index, w.ints([-1])), axis=dim
    ),
    "isnan": lambda w, x: w.node("Not", w.node("Equal", x, x)),
    "leaky_relu": lambda w, x, slope=0.01: w.node("LeakyRelu", x, alpha=float(slope)),
    "linspace": _linspace,
    "masked_fill": lambda w, x, mask, value: w.node("Where", mask, w.operand(value), x),
    "max": partial(_extreme, "ReduceMax"),
    "mean": partial(_reduce, "ReduceMean"),
    "min": partial(_extreme, "ReduceMin"),
    "mul": lambda w, a, b: w.apply("And" if w.made.dtype == np.bool_ else "Mul", a, b),
    "native_batch_norm": _batch_norm,
    "native_layer_norm": _layer_norm,
    "ne": lambda w, a, b: w.node("Not", _compare("Equal", w, a, b)),
    "permute": lambda w, x, order: w.node("Transpose", x, perm=[axis % x.ndim for axis in order]),
    "pixel_shuffle": lambda w, x, factor: w.node("DepthToSpace", x, blocksize=factor, mode="CRD"),
    "pixel_unshuffle": _pixel_unshuffle,
    "remainder": lambda w, a, b: w.node(
        "Sub", w.operand(a), w.node("Mul", _divide(w, a, b, "floor"), w.operand(b))
    ),
    "repeat": _repeat,
    "roll": _roll,
    "rsqrt": lambda w, x: w.node("Reciprocal", w.apply("Sqrt", x)),
    "rsub": lambda w, a, b, alpha=1: _sum("Sub", w, b, a, alpha),
    "scalar_tensor": lambda w, value, **_: w.operand(value),
    "select": lambda w, x, dim, index: w.node("Gather", x, w.operand(index, np.int64), axis=dim),
    "slice": _slice,
    "squeeze": _squeeze,
    "stack": _stack,
    "sub": partial(_sum, "Sub"),
    "sum": partial(_reduce, "ReduceSum"),
    "t": _transpose,
    "transpose": _transpose,
    "unsqueeze": lambda w, x, dim: w.node("Unsqueeze", x, w.ints([dim])),
    "upsample_bicubic2d": partial(_resize, "cubic"),
    "where": lambda w, mask, a, b: w.node("Where", mask, w.operand(a), w.operand(b)),
}
