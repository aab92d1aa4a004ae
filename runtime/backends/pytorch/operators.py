"""ONNX operators (opset 20) in PyTorch. Inputs are positional, and attributes are keywords."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Ints = list[int]

# Set while a GPU's launches are counted on tensors that only claim to be on the CPU.
COUNTING = ContextVar("counting", default=False)

DTYPES = {
    1: torch.float32,
    6: torch.int32,
    7: torch.int64,
    9: torch.bool,
    10: torch.float16,
    16: torch.bfloat16,
}

# These inputs steer an operator. They come as Python values, so no run reads them from a GPU.
STEERING = {
    "Clip": (1, 2),
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "Pad": (1, 2, 3),
    "Range": (0, 1, 2),
    "ReduceL1": (1,),
    "ReduceL2": (1,),
    "ReduceMax": (1,),
    "ReduceMean": (1,),
    "ReduceMin": (1,),
    "ReduceSum": (1,),
    "Reshape": (1,),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
    "Split": (1,),
    "Squeeze": (1,),
    "Tile": (1,),
    "Unsqueeze": (1,),
}


def _only(**settings: tuple[Any, Any]) -> None:
    for name, (value, supported) in settings.items():
        if value != supported:
            raise NotImplementedError(f"{name}={value}")


def _pad_pairs(pads: Ints) -> Ints:
    """ONNX lists all starts, then all ends. PyTorch lists pairs, from the last axis."""
    half = len(pads) // 2
    return [pads[axis + end] for axis in reversed(range(half)) for end in (0, half)]


def conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, **attributes: Any) -> Tensor:
    _only(auto_pad=(attributes.get("auto_pad", "NOTSET"), "NOTSET"))
    axes = x.ndim - 2
    pads = attributes.get("pads", [0] * 2 * axes)
    if pads[:axes] != pads[axes:]:
        x = functional.pad(x, _pad_pairs(pads))
        pads = [0] * axes
    if axes == 2:
        x = x.contiguous(memory_format=torch.channels_last)
    strides, dilations = (attributes.get(name, [1] * axes) for name in ("strides", "dilations"))
    groups = attributes.get("group", 1)
    spread = [-1, *[1] * axes]
    if x.shape[2:].numel() == weight.shape[2:].numel() == groups == 1 and not any(pads):
        result = (x[:, None] * weight).sum(2)  # on a frame's means; a compiler fuses this form
    elif x.is_cpu and x.dtype == torch.float16 and not COUNTING.get():
        # A CPU is far slower in FP16 than in FP32.
        geometry = strides, pads[:axes], dilations, False, [0] * axes, groups
        result = torch.convolution(x.float(), weight.float(), None, *geometry).half()
    else:
        result = torch.convolution(
            x, weight, None, strides, pads[:axes], dilations, False, [0] * axes, groups
        )
    # cuDNN adds no bias, so it is written as an addition, which fuses with what follows.
    return result if bias is None else result + bias.view(spread)


def conv_transpose(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, **attributes: Any
) -> Tensor:
    axes = x.ndim - 2
    pads = attributes.get("pads", [0] * 2 * axes)
    _only(pads=(pads, pads[:axes] * 2), output_shape=(attributes.get("output_shape"), None))
    strides, dilations = (attributes.get(name, [1] * axes) for name in ("strides", "dilations"))
    extra = attributes.get("output_padding", [0] * axes)
    groups = attributes.get("group", 1)
    return torch.convolution(x, weight, bias, strides, pads[:axes], dilations, True, extra, groups)


def layer_norm(x: Tensor, scale: Tensor, bias: Tensor | None = None, **attributes: Any) -> Tensor:
    shape = x.shape[attributes.get("axis", -1) :]
    return functional.layer_norm(x, shape, scale, bias, attributes.get("epsilon", 1e-5))


def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    _only(reduction=(reduction, "none"))
    return x.index_put(indices.unbind(-1), updates)


def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, axis: int = 0, reduction: str = "none"
) -> Tensor:
    _only(reduction=(reduction, "max"))
    return x.scatter_reduce(axis, indices % x.shape[axis], updates, "amax")


def pool(kind: str, x: Tensor, *, kernel_shape: Ints, **attributes: Any) -> Tensor:
    pads = attributes.get("pads", [0] * 4)
    _only(
        auto_pad=(attributes.get("auto_pad", "NOTSET"), "NOTSET"),
        dilations=(attributes.get("dilations", [1, 1]), [1, 1]),
        pads=(pads, pads[:2] * 2),
    )
    window = (kernel_shape, attributes.get("strides", 1), pads[:2])
    ceil = bool(attributes.get("ceil_mode"))
    if kind == "max":
        return torch.max_pool2d(x, *window, ceil_mode=ceil)
    return functional.avg_pool2d(x, *window, ceil, bool(attributes.get("count_include_pad")))


def reduce(
    function: Callable[..., Tensor],
    x: Tensor,
    axes: Ints | None = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Any:
    if not axes and noop_with_empty_axes:
        return x
    return function(x, axes or list(range(x.ndim)), bool(keepdims))


def norm(order: int, x: Tensor, axes: Ints, keepdims: bool) -> Tensor:
    result: Tensor = torch.linalg.vector_norm(x, order, axes, keepdims)
    return result


def divide(a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


def reshape(x: Tensor, shape: Ints, allowzero: int = 0) -> Tensor:
    return x.reshape([n if n or allowzero else x.shape[axis] for axis, n in enumerate(shape)])


def slice_(
    x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Tensor:
    for start, end, axis, step in zip(
        starts, ends, axes or range(len(starts)), steps or [1] * len(starts), strict=True
    ):
        taken = range(x.shape[axis])[start:end:step]
        if step < 0:
            last = x.shape[axis] - 1
            x = x.flip(axis)
            taken = range(last - taken.start, last - taken.stop, -step)
        x = x[(slice(None),) * (axis % x.ndim) + (slice(taken.start, taken.stop, taken.step),)]
    return x


def gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    axis %= x.ndim
    taken = x.index_select(axis, indices.flatten() % x.shape[axis])
    return (
        taken.reshape(*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
        if indices.ndim
        else taken.squeeze(axis)
    )


def gather_nd(x: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    _only(batch_dims=(batch_dims, 0))
    return x[indices.unbind(-1)]


def pad(
    x: Tensor,
    pads: Ints,
    value: float | None = None,
    axes: Ints | None = None,
    mode: str = "constant",
) -> Tensor:
    _only(axes=(axes, None))
    pairs = _pad_pairs(pads)
    if mode == "constant":
        return functional.pad(x, pairs, value=value)
    _only(leading_pads=(any(pairs[-4:]), False))
    return functional.pad(x, pairs[:-4], {"edge": "replicate", "wrap": "circular"}.get(mode, mode))


def resize(
    x: Tensor,
    roi: list[float] | None = None,
    scales: list[float] | None = None,
    sizes: Ints | None = None,
    **attributes: Any,
) -> Tensor:
    mode = attributes.get("mode", "nearest")
    placing = attributes.get("coordinate_transformation_mode", "half_pixel").removeprefix(
        "pytorch_"
    )
    _only(antialias=(attributes.get("antialias", 0), 0), axes=(attributes.get("axes"), None))
    size: dict[str, Any] = {"size": sizes[2:]} if sizes else {"scale_factor": (scales or [])[2:]}
    result: Tensor
    if mode == "nearest":
        _only(rounding=((placing, attributes.get("nearest_mode")), ("asymmetric", "floor")))
        result = functional.interpolate(x, **size)
        return result
    corners = placing == "align_corners"
    _only(
        placing=("half_pixel" if corners else placing, "half_pixel"),
        cubic_coeff_a=(attributes.get("cubic_coeff_a", -0.75), -0.75),
        exclude_outside=(attributes.get("exclude_outside", 0), 0),
    )
    result = functional.interpolate(x, **size, mode=f"bi{mode}", align_corners=corners)
    return result


def grid_sample(
    x: Tensor,
    grid: Tensor,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Tensor:
    kind = mode if mode == "nearest" else f"bi{mode}"
    return functional.grid_sample(x, grid, kind, padding_mode, bool(align_corners))


def split(x: Tensor, sizes: Ints | None = None, axis: int = 0, num_outputs: int = 1) -> Any:
    return torch.split(x, sizes or -(-x.shape[axis] // num_outputs), axis)


def unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    return functools.reduce(torch.unsqueeze, sorted(a % (x.ndim + len(axes)) for a in axes), x)


def depth_to_space(x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":
        x = torch.unflatten(x, 1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return functional.pixel_shuffle(x, blocksize)


def space_to_depth(x: Tensor, blocksize: int) -> Tensor:
    planes = functional.pixel_unshuffle(x, blocksize)
    return torch.unflatten(planes, 1, (-1, blocksize**2)).transpose(1, 2).flatten(1, 2)


def gemm(a: Tensor, b: Tensor, c: Tensor | None = None, **attributes: Any) -> Tensor:
    a, b = (m.T if attributes.get(flag) else m for m, flag in ((a, "transA"), (b, "transB")))
    product: Tensor = attributes.get("alpha", 1) * (a @ b)
    return product if c is None else torch.add(product, c, alpha=attributes.get("beta", 1))


def quantise(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """PyTorch has no INT8 convolution on a GPU, so these give INT8's picture and not its speed."""
    _only(zero_point=((zero.dtype, scale.ndim), (torch.int8, 0)))
    return ((x / scale).round() + zero).clamp(-128, 127).to(torch.int8)


def dequantise(x: Tensor, scale: Tensor, zero: Tensor, axis: int = 1) -> Tensor:
    shape = [-1] + [1] * (x.ndim - 1 - axis % x.ndim)
    return (x.to(scale.dtype) - zero.view(shape)) * scale.view(shape)


def constant_of_shape(shape: Ints, value: Tensor | None = None) -> Tensor:
    return (torch.zeros(()) if value is None else value.reshape(())).expand(shape)


OPERATORS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(torch, name.lower())
        for name in (
            "Abs Add Ceil Cos Erf Exp Floor Greater Less Log MatMul Mul Neg Reciprocal Relu Round "
            "Sigmoid Sign Sin Sqrt Sub Tanh Where"
        ).split()
    },
    "ArgMax": lambda x, axis=0, keepdims=1, select_last_index=0: x.argmax(axis, bool(keepdims)),
    "AveragePool": functools.partial(pool, "average"),
    "BatchNormalization": lambda x, scale, bias, mean, variance, epsilon=1e-5, **_: (
        functional.batch_norm(x, mean, variance, scale, bias, eps=epsilon)
    ),
    "Cast": lambda x, to, saturate=1: x.to(DTYPES[to]),
    "Clip": lambda x, low=None, high=None: x.clamp(low, high),
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "ConstantOfShape": constant_of_shape,
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "DepthToSpace": depth_to_space,
    "DequantizeLinear": dequantise,
    "Div": divide,
    "Elu": lambda x, alpha=1.0: functional.elu(x, alpha),
    "Equal": torch.eq,
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape)),
    "Gather": gather,
    "GatherElements": lambda x, indices, axis=0: x.gather(axis, indices % x.shape[axis]),
    "GreaterOrEqual": torch.ge,
    "LessOrEqual": torch.le,
    "And": torch.logical_and,
    "Or": torch.logical_or,
    "Not": torch.logical_not,
    "GatherND": gather_nd,
    "Gelu": functional.gelu,
    "Gemm": gemm,
    "GridSample": grid_sample,
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "HardSwish": functional.hardswish,
    "Identity": lambda x: x,
    "LayerNormalization": layer_norm,
    "LeakyRelu": lambda x, alpha=0.01: functional.leaky_relu(x, alpha),
    "LogSoftmax": lambda x, axis=-1: x.log_softmax(axis),
    "Max": lambda *parts: functools.reduce(torch.maximum, parts),
    "MaxPool": functools.partial(pool, "max"),
    "Min": lambda *parts: functools.reduce(torch.minimum, parts),
    "Mish": functional.mish,
    "Mod": lambda a, b, fmod=0: torch.fmod(a, b) if fmod else a % b,
    "PRelu": lambda x, slope: torch.where(x < 0, x * slope, x),
    "Pad": pad,
    "Pow": lambda x, power: torch.pow(x, power).to(x.dtype),
    "QuantizeLinear": quantise,
    "Range": torch.arange,
    "ReduceL1": functools.partial(reduce, functools.partial(norm, 1)),
    "ReduceL2": functools.partial(reduce, functools.partial(norm, 2)),
    "ReduceMax": functools.partial(reduce, torch.amax),
    "ReduceMean": functools.partial(reduce, torch.mean),
    "ReduceMin": functools.partial(reduce, torch.amin),
    "ReduceSum": functools.partial(reduce, torch.sum),
    "Reshape": reshape,
    "Resize": resize,
    "ScatterElements": scatter_elements,
    "ScatterND": scatter_nd,
    "Shape": lambda x, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.int64),
    "Slice": slice_,
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "Softplus": functional.softplus,
    "Softsign": functional.softsign,
    "SpaceToDepth": space_to_depth,
    "Split": split,
    "Squeeze": lambda x, axes=None: x.squeeze(axes) if axes else x.squeeze(),
    "Tile": lambda x, repeats: x.repeat(repeats),
    "Transpose": lambda x, perm: x.permute(perm),
    "Unsqueeze": unsqueeze,
}
