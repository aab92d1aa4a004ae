"""Resizing and pooling, stated so that every back end gives PyTorch's result at every size.

ONNX's own operators agree with PyTorch's only where the ratio of the sizes is exact in a float.
Otherwise the pixels to read, and their weights, are worked out in the graph as PyTorch does.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from lfrt.core.cubic import MATLAB_SHARPNESS, TORCH_SHARPNESS, cubic_weight
from lfrt.export.frontend.tracing import forms
from lfrt.export.frontend.tracing.sides import example_of
from lfrt.export.frontend.tracing.tape import Tape, UnsupportedError

aten = torch.ops.aten

BICUBIC = "bicubic resize → fixed convolution"
SLIDING_MEAN = "sliding mean → fixed convolution"
LARGEST_BOX = 15


def interpolate(
    tape: Tape,
    input: Tensor,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """`functional.interpolate`, under its own names for the arguments."""
    x = input
    corners = bool(align_corners)
    sides = input.shape[2:]
    scales = None if scale_factor is None else _per_axis(scale_factor, len(sides))
    if scales is None:
        lengths = _per_axis(size, len(sides))
    else:
        lengths = [_scaled(side, scale) for side, scale in zip(sides, scales, strict=True)]
    if scales is None or recompute_scale_factor or corners or mode == "area":
        scales = _whole_ratios(sides, lengths)
    if mode == "area":
        return adaptive_mean(x, lengths)
    is_exact = scales is not None and all(map(_is_exact, scales))
    factor = scales[0] if scales and is_exact and scales[0] == scales[-1] else 1
    if mode == "bicubic" and factor > 1 and not (corners or antialias):
        tape.fired[BICUBIC] += 1
        return forms.fixed_bicubic(x, int(factor))
    is_nearest = mode.startswith("nearest")
    if not antialias and mode != "nearest-exact" and (is_exact or not (scales or is_nearest)):
        resize = getattr(aten, f"upsample_{mode}{len(sides)}d").vec
        sizing = [None, list(map(float, scales))] if scales else [lengths, None]
        arguments = sizing if is_nearest else [sizing[0], corners, sizing[1]]
        resized: Tensor = tape.record(
            resize, x, *arguments, val=tape.blank([*x.shape[:2], *lengths])
        )
        return resized
    if corners:
        raise UnsupportedError("antialiasing with align_corners")
    for axis, length in enumerate(lengths, 2):
        ratio = 1 / scales[axis - 2] if scales else x.shape[axis] / length
        resample = _antialiased if antialias else _nearest if is_nearest else _interpolated
        x = resample(x, axis, length, ratio, mode)
    return x


def _per_axis(setting: object, axes: int) -> list[Any]:
    values = list(setting) if isinstance(setting, Sequence) else [setting]
    return values * (axes // len(values))


def _is_exact(scale: float) -> bool:
    return isinstance(scale, int | float) and (scale % 1 == 0 or math.log2(scale) % 1 == 0)


def _scaled(side: int, scale: float) -> Any:
    if not _is_exact(scale):
        return math.floor(side * scale)
    return side * int(scale) if scale >= 1 else side // round(1 / scale)


def _whole_ratios(sides: Sequence[Any], lengths: Sequence[Any]) -> list[Any] | None:
    pairs = list(zip(sides, lengths, strict=True))
    ratios = [example_of(length) // example_of(side) for side, length in pairs]
    holds = (
        statically_known_true(n == side * r) for (side, n), r in zip(pairs, ratios, strict=True)
    )
    return ratios if all(holds) else None


def _along(weights: Tensor, axis: int, x: Tensor) -> Tensor:
    return weights.view(-1, *[1] * (x.ndim - 1 - axis))


def _nearest(x: Tensor, axis: int, length: int, ratio: float, mode: str) -> Tensor:
    places = torch.arange(length).float()
    places = (places if mode == "nearest" else places + 0.5) * ratio
    return x.index_select(axis, places.floor().long().clamp(max=x.shape[axis] - 1))


def _weight(distance: Tensor, mode: str, sharpness: float) -> Tensor:
    if mode == "bicubic":
        return cubic_weight(distance, sharpness)
    return (1 - distance.abs()).clamp(min=0)


def _interpolated(x: Tensor, axis: int, length: int, ratio: float, mode: str) -> Tensor:
    places = (torch.arange(length).float() + 0.5) * ratio - 0.5
    terms = []
    for tap in range(-1, 3) if mode == "bicubic" else range(2):
        source = places.floor() + tap
        taken = x.index_select(axis, source.long().clamp(0, x.shape[axis] - 1))
        terms.append(taken * _along(_weight(source - places, mode, TORCH_SHARPNESS), axis, x))
    return sum(terms[1:], terms[0])


def _mixed(x: Tensor, axis: int, weights: Tensor) -> Tensor:
    """Each result is a weighted mean along the axis. `weights` is (sources, results)."""
    return (x.transpose(axis, -1) @ (weights / weights.sum(0, keepdim=True))).transpose(axis, -1)


def _antialiased(x: Tensor, axis: int, length: int, ratio: float, mode: str) -> Tensor:
    centres = (torch.arange(length).float() + 0.5) * ratio
    distances = (torch.arange(x.shape[axis]).float() + 0.5)[:, None] - centres
    return _mixed(x, axis, _weight(distances / torch.sym_max(ratio, 1), mode, MATLAB_SHARPNESS))


def adaptive_mean(x: Tensor, lengths: Sequence[Any]) -> Tensor:
    for axis, length in enumerate(lengths, x.ndim - len(lengths)):
        side = x.shape[axis]
        window = example_of(side) // example_of(length)
        if statically_known_true(length == 1):
            x = x.mean(axis, keepdim=True)
        elif statically_known_true(side == length * window):
            x = x.unflatten(axis, (length, window)).mean(axis + 1)
        else:
            results = torch.arange(length)
            sources = torch.arange(side)[:, None]
            is_inside = (results * side < (sources + 1) * length) & (
                sources * length < (results + 1) * side
            )
            x = _mixed(x, axis, is_inside.float())
    return x


def pooled_whole(
    reduce: Callable[..., Tensor],
    x: Tensor,
    kernel_size: int | Sequence[int],
    *more: Any,
    **named: Any,
) -> Any:
    """A 2-D pool whose window is a whole side, which PyTorch would take as a plain number."""
    window = _per_axis(kernel_size, 2)
    padding = named.get("padding", more[1] if more[1:] else 0)
    if not any(isinstance(n, torch.SymInt) for n in window) or any(_per_axis(padding, 2)):
        return NotImplemented
    axes = [axis for axis in (-2, -1) if statically_known_true(window[axis] == x.shape[axis])]
    stride = named.get("stride", more[0] if more else None) or window
    others = ((window[a], _per_axis(stride, 2)[a]) for a in (-2, -1) if a not in axes)
    if not all(statically_known_true(n == 1) for pair in others for n in pair):
        return NotImplemented
    return reduce(x, axes, keepdim=True)


def average_pool(
    tape: Tape,
    x: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Any:
    if x.ndim == 3:
        settings = kernel, stride, padding, ceil_mode, count_include_pad, divisor
        return aten.avg_pool2d(x[None], *settings)[0]
    kernel, stride, padding = (
        _per_axis(setting, 2) for setting in (kernel, stride or kernel, padding)
    )
    if ceil_mode or divisor:
        padded, pads = _padded_for_a_pool(x, kernel, stride, padding, ceil_mode, 0)
        sums = functional.avg_pool2d(padded, kernel, stride)
        if divisor:
            return sums * (math.prod(kernel) / divisor)
        inside = torch.ones(1, 1, *x.shape[2:])
        stated_pads = [padding[1]] * 2 + [padding[0]] * 2
        inside = functional.pad(inside, stated_pads, value=int(count_include_pad))
        inside = functional.pad(inside, [a - b for a, b in zip(pads, stated_pads, strict=True)])
        return sums / functional.avg_pool2d(inside, kernel, stride)
    side = kernel[0]
    is_sliding = (kernel, stride, padding) == ([side] * 2, [1, 1], [side // 2] * 2)
    if is_sliding and count_include_pad and side % 2 and side <= LARGEST_BOX:
        tape.fired[SLIDING_MEAN] += 1
        return forms.box_filter(x, side)
    return NotImplemented


def max_pool(
    x: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Any:
    if not ceil_mode:
        return NotImplemented
    kernel, stride, padding, dilation = (
        _per_axis(setting, 2) for setting in (kernel, stride or kernel, padding, dilation)
    )
    spans = [gap * (taps - 1) + 1 for taps, gap in zip(kernel, dilation, strict=True)]
    padded, _ = _padded_for_a_pool(x, spans, stride, padding, True, -math.inf)
    return aten.max_pool2d_with_indices(padded, kernel, stride, 0, dilation)


def _padded_for_a_pool(
    x: Tensor,
    spans: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    value: float,
) -> tuple[Tensor, list[int]]:
    """So that a pool which rounds down has PyTorch's windows. None of those starts in padding."""
    pads = []
    for span, step, pad in reversed(list(zip(spans, stride, padding, strict=True))):
        pads += [pad, min(pad + step - 1, span - 1) if ceil_mode else pad]
    return functional.pad(x, pads, value=value), pads
