"""Operators that are stated through simpler ones as they are traced.

Ours are for those that ONNX would spell slowly, or that TensorRT lacks. For any other that
onnxscript cannot translate, PyTorch has one.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.nn import functional

from lfrt.export.frontend.tracing import forms, resampling
from lfrt.export.frontend.tracing.tape import Tape, UnsupportedError
from lfrt.export.frontend.tracing.translation import can_translate

aten = torch.ops.aten

FOLD = "fold → shifted cells and a shuffle"

Decomposition = Callable[..., Any]  # it may return NotImplemented, to keep the operator


def _split(tape: Tape, x: Tensor, sizes: int | Sequence[int], dim: int = 0) -> list[Tensor]:
    if isinstance(sizes, Sequence):
        ends = [0, *itertools.accumulate(sizes)]
        return [aten.slice(x, dim, *pair) for pair in itertools.pairwise(ends)]
    with tape.looping((x.shape[dim] + sizes - 1) // sizes) as count:
        return [aten.slice(x, dim, n * sizes, (n + 1) * sizes) for n in range(count)]


def _unbind(tape: Tape, x: Tensor, dim: int = 0) -> list[Tensor]:
    with tape.looping(x.shape[dim]) as count:
        return [x.select(dim, index) for index in range(count)]


def _marked(tape: Tape, result: Tensor, name: str, *arguments: object) -> Tensor:
    """Note what the result was in the module's own words, for `patterns`."""
    node: Any = tape.operand(result)
    node.meta["was"] = name, [tape.operand(a) if torch.is_tensor(a) else a for a in arguments]
    return result


def _unfold(
    tape: Tape,
    x: Tensor,
    kernel: Sequence[int],
    dilation: Sequence[int],
    padding: Sequence[int],
    stride: Sequence[int],
) -> Tensor:
    padded = functional.pad(x, [padding[1]] * 2 + [padding[0]] * 2) if any(padding) else x

    def taps(axis: int) -> list[slice]:
        last = (kernel[axis] - 1) * dilation[axis]
        starts = range(0, last + 1, dilation[axis])
        return [slice(n, n - last or None, stride[axis]) for n in starts]

    patches = [padded[..., rows, columns] for rows in taps(0) for columns in taps(1)]
    result = torch.stack(patches, -3).flatten(-2).flatten(-3, -2)
    return _marked(tape, result, "unfold", x, kernel, stride)


def _fold(
    tape: Tape,
    x: Tensor,
    size: Sequence[int],
    kernel: Sequence[int],
    dilation: Sequence[int],
    padding: Sequence[int],
    stride: Sequence[int],
) -> Any:
    if x.ndim == 2:
        return aten.col2im(x[None], size, kernel, dilation, padding, stride)[0]
    is_square = all(pair[0] == pair[1] for pair in (kernel, padding, stride))
    if is_square and set(dilation) == {1} and kernel[0] % stride[0] == 0:
        tape.fired[FOLD] += 1
        result = forms.shifted_fold(x, size, kernel[0], padding[0], stride[0])
        return _marked(tape, result, "fold", x, size)
    # Any other fold is a transposed convolution that puts each tap back in its place.
    geometry = zip(size, padding, dilation, kernel, stride, strict=True)
    counts = [
        (n + 2 * pad - gap * (taps - 1) - 1) // step + 1 for n, pad, gap, taps, step in geometry
    ]
    taps = math.prod(kernel)
    channels = x.shape[1] // taps
    weight = torch.eye(taps).view(taps, 1, *kernel).repeat(channels, 1, 1, 1)
    cells = x.reshape(*x.shape[:2], *counts)
    folded = functional.conv_transpose2d(cells, weight, None, stride, 0, 0, channels, dilation)
    folded = functional.pad(folded, (0, stride[1], 0, stride[0]))
    return folded[..., padding[0] : padding[0] + size[0], padding[1] : padding[1] + size[1]]


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Any:
    if is_causal:
        is_later = torch.arange(key.shape[-2]) > torch.arange(query.shape[-2])[:, None]
        attn_mask = torch.where(is_later, -math.inf, 0.0)
    scores = query * (scale or query.shape[-1] ** -0.5) @ key.transpose(-1, -2)
    if attn_mask is None:
        result = scores.softmax(-1) @ value
    else:  # a query that may see no key gives zeros, where a plain softmax would give NaN
        sees_a_key = attn_mask.amax(-1, keepdim=True) > -math.inf
        result = (scores + torch.where(sees_a_key, attn_mask, 0)).softmax(-1) @ value * sees_a_key
    # The fused kernel returns its heads interleaved, and its callers view them so.
    return result.transpose(1, 2).contiguous().transpose(1, 2), query.new_empty(query.shape[:-1])


def _safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    sees_a_key = x.amax(dim, keepdim=True) > -math.inf
    return torch.where(sees_a_key, x, 0).softmax(dim) * sees_a_key


def _mean(
    x: Tensor,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Any:
    """A mean over the frame can be summed over tiles only if it keeps its axes."""
    axes = sorted(axis % x.ndim for axis in dim or range(x.ndim))
    return NotImplemented if keepdim else x.mean(axes, keepdim=True).squeeze(axes)


def _variance(
    x: Tensor,
    dim: Sequence[int] | None = None,
    *,
    correction: float | None = None,
    keepdim: bool = False,
) -> Tensor:
    axes = list(dim or range(x.ndim))
    squares = (x - x.mean(axes, keepdim=True)).square().mean(axes, keepdim=keepdim)
    count = math.prod(x.shape[axis] for axis in axes)
    return squares if correction == 0 else squares * (count / (count - (correction or 1)))


def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    """As a product and a sum, which the rewrites take."""
    spread = (-1, *[1] * (x.ndim - 2))
    if training:  # also how PyTorch spells an instance norm
        axes = [0, *range(2, x.ndim)] if x.shape[0] != 1 else list(range(2, x.ndim))
        x = x - x.mean(axes, keepdim=True)
        mean = torch.zeros(())
        variance = x.square().mean(axes, keepdim=True)
    else:
        assert mean is not None and variance is not None
        mean = mean.view(spread)
        variance = variance.view(spread)
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight.view(spread))
    return x * scale + ((0 if bias is None else bias.view(spread)) - scale * mean), mean, variance


def _batch_norm_with_any_statistics(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, *others: Any
) -> Any:
    *running, training, momentum, eps = others
    mean, variance = running or (None, None)
    return _batch_norm(x, weight, bias, mean, variance, training, momentum, eps)


def _group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: int,
    channels: int,
    _: int,
    groups: int,
    eps: float,
) -> Any:
    split = x.unflatten(1, (groups, -1))
    spread = (channels, *[1] * (x.ndim - 2))
    mean = split.mean(list(range(2, split.ndim)), keepdim=True)
    inverse = ((split - mean).square().mean(list(range(2, split.ndim)), keepdim=True) + eps).rsqrt()
    result = ((split - mean) * inverse).flatten(1, 2)
    result = result if weight is None else result * weight.view(spread)
    return result if bias is None else result + bias.view(spread), mean, inverse


def _arange(*ends: float, dtype: torch.dtype | None = None, **placing: object) -> Any:
    """ONNX's range adds its step again and again, which drifts in floats."""
    start, stop, step = (0, ends[0], 1) if len(ends) == 1 else (*ends, 1)[:3]
    if all(isinstance(end, int | torch.SymInt) for end in ends):
        return NotImplemented if dtype in (None, torch.int64) else torch.arange(*ends).to(dtype)
    values = torch.arange(math.ceil((stop - start) / step)).float() * step + start
    return values.to(dtype or torch.float32)


def linspace(
    start: float, end: float, steps: int, *, dtype: torch.dtype | None = None, **placing: object
) -> Any:
    if not any(isinstance(n, torch.SymInt | torch.SymFloat) for n in (start, end, steps)):
        return NotImplemented
    step = (end - start) / torch.sym_max(steps - 1, 1)
    values: Tensor = torch.arange(steps).float() * step + start
    return values.to(dtype or torch.float32)


def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """As a sum of one term for each axis, none of which is as large as the grid."""
    sides = size[2:]
    grid = theta[:, :, -1].view(-1, *[1] * len(sides), len(sides))
    for index, side in enumerate(reversed(sides)):
        steps = torch.arange(side).float() * 2 - (side - 1)
        places = steps / (torch.sym_max(side - 1, 1) if align_corners else side)
        slope = theta[:, :, index].view(-1, *[1] * len(sides), len(sides))
        grid = grid + slope * places.view(-1, *[1] * (index + 1))
    return grid


def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    if not dims:
        return x.flatten().roll(shifts, 0).view(x.shape)
    for shift, axis in zip(shifts, dims, strict=True):
        length = x.shape[axis]
        cut = length - shift % length
        x = torch.cat([aten.slice(x, axis, cut), aten.slice(x, axis, 0, cut)], axis)
    return x


def _index(x: Tensor, indices: Any) -> Any:
    """One index is a gather. Neighbouring axes that are indexed together count as one."""
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    if any(indices[axis].dtype == torch.bool for axis in axes):  # a constant mask
        expanded: list[Any] = []
        for index in indices:
            is_mask = index is not None and index.dtype == torch.bool
            expanded += index.nonzero(as_tuple=True) if is_mask else [index]
        return aten.index(x, expanded)
    if axes[-1] - axes[0] >= len(axes):
        return NotImplemented
    flat = indices[axes[0]] if len(axes) == 1 else indices[axes[0]] % x.shape[axes[0]]
    for axis in axes[1:]:
        flat = flat * x.shape[axis] + indices[axis] % x.shape[axis]
    taken = x.flatten(axes[0], axes[-1]).index_select(axes[0], flat.flatten())
    return taken.view(*x.shape[: axes[0]], *flat.shape, *x.shape[axes[-1] + 1 :])


def _put_where(x: Tensor, indices: Any, values: Tensor, accumulate: bool = False) -> Any:
    [mask, *others] = indices
    if others or mask is None or mask.dtype != torch.bool or values.numel() != 1 or accumulate:
        return NotImplemented
    return torch.where(mask[(..., *[None] * (x.ndim - mask.ndim))], values, x)


def _on_four_axes(function: Callable[[Tensor, int], Tensor], x: Tensor, factor: int) -> Any:
    if x.ndim == 4:
        return NotImplemented
    result = function(x.reshape(-1, *x.shape[-3:]), factor)
    return result.view(*x.shape[:-3], *result.shape[1:])


def _product_and_sum(
    bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1
) -> Tensor:
    return a @ b + bias if beta == alpha == 1 else alpha * (a @ b) + beta * bias


def _filled(value: float | None, *, like: bool) -> Decomposition:
    """A scalar that is expanded, whatever PyTorch's spelling."""

    def fill(*args: Any, dtype: torch.dtype | None = None, **placing: object) -> Tensor:
        model, rest = (args[0], args[1:]) if torch.is_tensor(args[0]) else (None, args)
        shape = model.shape if like and model is not None else rest[0]
        content = rest[-1] if value is None else value
        is_integer = value is None and isinstance(content, int | torch.SymInt)
        usual = torch.int64 if is_integer else torch.float32
        dtype = dtype or (usual if model is None else model.dtype)
        scalar: Tensor = torch.zeros((), dtype=dtype) + content
        return scalar.to(dtype).expand(shape).clone()

    return fill


WITH_THE_TAPE: dict[str, Decomposition] = {
    "avg_pool2d": resampling.average_pool,
    "col2im": _fold,
    "im2col": _unfold,
    "split": _split,
    "split_with_sizes": _split,
    "unbind": _unbind,
    "unsafe_split": _split,
}
PLAIN: dict[str, Decomposition] = {
    "_adaptive_avg_pool2d": resampling.adaptive_mean,
    "_adaptive_avg_pool3d": resampling.adaptive_mean,
    "_native_batch_norm_legit": _batch_norm_with_any_statistics,
    "_native_batch_norm_legit_no_training": lambda x, weight, bias, mean, variance, momentum, eps: (
        _batch_norm(x, weight, bias, mean, variance, False, momentum, eps)
    ),
    "_safe_softmax": _safe_softmax,
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "addmm": _product_and_sum,
    "affine_grid_generator": affine_grid,
    "arange": _arange,
    "baddbmm": _product_and_sum,
    "expm1": lambda x: x.exp() - 1,
    "index": _index,
    "index_put": _put_where,
    "isnan": lambda x: x != x,
    "linspace": linspace,
    "max_pool2d_with_indices": resampling.max_pool,
    "mean": _mean,
    "nansum": lambda x, dim=None, keepdim=False: torch.where(x != x, 0, x).sum(dim, keepdim),
    "native_batch_norm": _batch_norm,
    "native_group_norm": _group_norm,
    "pixel_shuffle": partial(_on_four_axes, functional.pixel_shuffle),
    "pixel_unshuffle": partial(_on_four_axes, functional.pixel_unshuffle),
    "roll": _roll,
    "silu": lambda x: x * x.sigmoid(),
    "std": lambda *args, **options: _variance(*args, **options).sqrt(),
    "var": _variance,
    "zero": _filled(0, like=True),
    "fill": _filled(None, like=True),
}
for _name, _value in (("empty", 0), ("zeros", 0), ("ones", 1), ("full", None)):
    PLAIN[_name] = PLAIN[f"new_{_name}"] = _filled(_value, like=False)
    PLAIN[f"{_name}_like"] = _filled(_value, like=True)


def decomposition(tape: Tape, func: OpOverload) -> Decomposition | None:
    if func.namespace == "aten" and func._opname in WITH_THE_TAPE:
        return partial(WITH_THE_TAPE[func._opname], tape)
    return _without_the_tape(func)


@cache
def _without_the_tape(func: OpOverload) -> Decomposition | None:
    if func.namespace == "aten" and func._opname in PLAIN:
        return PLAIN[func._opname]
    # Inside a decomposition, PyTorch no longer takes its composite operators apart by itself.
    if func._can_decompose():
        return func.decompose
    if can_translate(func):
        return None
    if func not in decomposition_table:
        raise UnsupportedError(f"the operator {func._opname}")
    return decomposition_table[func]
