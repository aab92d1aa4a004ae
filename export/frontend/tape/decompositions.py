"""Operators that the quick tracer states through simpler ones."""

import itertools
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._decomp import core_aten_decompositions
from torch.nn import functional

from lfrt.export.frontend.lowering import forms
from lfrt.export.frontend.tape.operators import OPERATORS, name_of


def _split(x: Tensor, sizes: Any, dim: int = 0) -> list[Tensor]:
    ends = (
        [*range(sizes, x.shape[dim], sizes), x.shape[dim]]
        if isinstance(sizes, int)
        else list(itertools.accumulate(sizes))
    )
    return [torch.ops.aten.slice(x, dim, *pair) for pair in itertools.pairwise([0, *ends])]


def _im2col(x: Tensor, kernel: Any, dilation: Any, padding: Any, stride: Any) -> Tensor:
    padded = functional.pad(x, [padding[1]] * 2 + [padding[0]] * 2) if any(padding) else x

    def taps(axis: int) -> list[slice]:
        last = (kernel[axis] - 1) * dilation[axis]
        return [
            slice(n, n - last or None, stride[axis]) for n in range(0, last + 1, dilation[axis])
        ]

    patches = [padded[..., rows, columns] for rows in taps(0) for columns in taps(1)]
    return torch.stack(patches, -3).flatten(-2).flatten(-3, -2)


def _col2im(x: Tensor, size: Any, kernel: Any, dilation: Any, padding: Any, stride: Any) -> Any:
    square = all(pair[0] == pair[1] for pair in (kernel, padding, stride))
    if x.ndim != 3:
        return NotImplemented
    if square and set(dilation) == {1} and kernel[0] % stride[0] == 0:
        return forms.shifted_fold(x, size, kernel[0], padding[0], stride[0])
    # Any other fold is a transposed convolution that puts each tap back in its place.
    spans = (
        n + 2 * p - d * (k - 1) - 1
        for n, p, d, k in zip(size, padding, dilation, kernel, strict=True)
    )
    counts, spare = zip(*map(divmod, spans, stride), strict=True)
    taps, channels = kernel[0] * kernel[1], x.shape[1] // (kernel[0] * kernel[1])
    weight = torch.eye(taps).view(taps, 1, *kernel).repeat(channels, 1, 1, 1)
    cells = x.reshape(*x.shape[:2], counts[0] + 1, counts[1] + 1)
    return functional.conv_transpose2d(
        cells, weight, None, stride, padding, spare, channels, dilation
    )


def _bicubic(x: Tensor, size: Any, align_corners: bool, *scales: Any) -> Any:
    factor = size[0] // x.shape[2]
    exact = list(size) == [factor * side for side in x.shape[2:]] and set(scales) <= {None, factor}
    return (
        forms.fixed_bicubic(x, factor)
        if exact and factor > 1 and not align_corners
        else NotImplemented
    )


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
        return NotImplemented
    scores = query * (scale or query.shape[-1] ** -0.5) @ key.transpose(-1, -2)
    result = (scores if attn_mask is None else scores + attn_mask).softmax(-1) @ value
    # The fused kernel returns its heads interleaved, and its callers view them so.
    return result.transpose(1, 2).contiguous().transpose(1, 2), query.new_empty(query.shape[:-1])


def _variance(
    x: Tensor, dim: Any = None, *, correction: float | None = None, keepdim: bool = False
) -> Tensor:
    squares = (x - x.mean(dim, keepdim=True)).square().sum(dim, keepdim=keepdim)
    return squares / (x.numel() // squares.numel() - (1 if correction is None else correction))


def _group_norm(
    x: Tensor, weight: Any, bias: Any, batch: int, channels: int, _: int, groups: int, eps: float
) -> Any:
    split, spread = x.unflatten(1, (groups, -1)), (channels, *[1] * (x.ndim - 2))
    mean = split.mean(list(range(2, split.ndim)), keepdim=True)
    inverse = ((split - mean).square().mean(list(range(2, split.ndim)), keepdim=True) + eps).rsqrt()
    result = ((split - mean) * inverse).flatten(1, 2)
    result = result if weight is None else result * weight.view(spread)
    return result if bias is None else result + bias.view(spread), mean, inverse


def _on_four_axes(function: Callable[[Tensor, int], Tensor]) -> Callable[[Tensor, int], Any]:
    def shuffle(x: Tensor, factor: int) -> Any:
        if x.ndim == 4:
            return NotImplemented
        made = function(x.reshape(-1, *x.shape[-3:]), factor)
        return made.view(*x.shape[:-3], *made.shape[1:])

    return shuffle


def _put_where(x: Tensor, indices: Any, values: Tensor, accumulate: bool = False) -> Any:
    [mask, *others] = indices
    if others or mask is None or mask.dtype != torch.bool or values.numel() != 1 or accumulate:
        return NotImplemented
    return x.copy_(torch.where(mask[(..., *[None] * (x.ndim - mask.ndim))], values, x))


OWN: dict[str, Callable[..., Any]] = {
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    "addmm": lambda bias, a, b, beta=1, alpha=1: (
        a @ b + bias if beta == alpha == 1 else alpha * (a @ b) + beta * bias
    ),
    "baddbmm": lambda bias, a, b, beta=1, alpha=1: alpha * (a @ b) + beta * bias,
    "col2im": _col2im,
    "im2col": _im2col,
    "expm1": lambda x: x.exp() - 1,
    "log1p": lambda x: (x + 1).log(),
    "native_group_norm": _group_norm,
    "nansum": lambda x, dim=None, keepdim=False: torch.where(x != x, 0, x).sum(dim, keepdim),
    "pixel_shuffle": _on_four_axes(functional.pixel_shuffle),
    "pixel_unshuffle": _on_four_axes(functional.pixel_unshuffle),
    "silu": lambda x: x * x.sigmoid(),
    "split": _split,
    "split_with_sizes": _split,
    "std": lambda *args, **options: _variance(*args, **options).sqrt(),
    "unbind": lambda x, dim=0: [x.select(dim, index) for index in range(x.shape[dim])],
    "upsample_bicubic2d": _bicubic,
    "var": _variance,
}
IN_PLACE: dict[str, Callable[..., Any]] = {
    "index_put": _put_where,
    "silu": lambda x: x.mul_(x.sigmoid()),
}


@cache
def decomposed(func: Any) -> Callable[..., Any] | None:
    """It may return NotImplemented, and the operator is then taken as it is."""
    name = name_of(func)
    if func._opname.endswith("_"):
        return IN_PLACE.get(name)
    if name in OWN or name in OPERATORS:
        return OWN.get(name)
    # Inside a decomposition, PyTorch no longer takes its composite operators apart by itself.
    return _pytorchs().get(func) or func.decompose


@cache
def _pytorchs() -> dict[Any, Callable[..., Any]]:
    return dict(core_aten_decompositions())
