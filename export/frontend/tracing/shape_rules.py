"""Results' shapes, where PyTorch's own rule would assume something needless of the sides.

It does so to choose a library or a memory order, neither of which changes a value.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lfrt.export.frontend.tracing.sides import example_of, smaller

aten = torch.ops.aten


def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    extra: Sequence[int],
    groups: int,
) -> Tensor:
    lengths = []
    for axis, (length, kernel) in enumerate(zip(x.shape[2:], weight.shape[2:], strict=True)):
        step, pad, gap, more = (
            setting[axis % len(setting)] for setting in (stride, padding, dilation, extra)
        )
        span = gap * (kernel - 1) + 1 - 2 * pad
        lengths.append(
            (length - 1) * step + span + more if transposed else (length - span) // step + 1
        )
    channels = weight.shape[1] * groups if transposed else weight.shape[0]
    return x.new_empty([x.shape[0], channels, *lengths])


def _view(x: Tensor, shape: Sequence[Any]) -> Any:
    """The module's real tensor may lie in another order than ours, and so allow more views."""
    try:
        return aten.view.default(x, shape)
    except (ValueError, RuntimeError):
        return aten.view.default(x.new_empty(x.shape), shape)


def _slice(
    x: Tensor, axis: int = 0, start: int | None = None, stop: int | None = None, step: int = 1
) -> Any:
    """PyTorch's own gives up on the length wherever it cannot prove an end's sign."""
    length = x.shape[axis]
    if not any(isinstance(number, torch.SymInt) for number in (length, start, stop, step)):
        return aten.slice.Tensor(x, axis, start, stop, step)
    shape = list(x.shape)
    strides = list(x.stride())
    taken = -smaller(within(start, 0, length) - within(stop, length, length), 0)
    shape[axis] = (taken + step - 1) // step
    strides[axis] = strides[axis] * step
    return x.new_empty_strided(shape, strides)


def within(end: int | None, default: int, length: int) -> Any:
    """One end of a slice, counted from the start of its axis."""
    if end is None or example_of(end) >= 2**62:
        return default
    return -smaller(-end - length, 0) if end < 0 else smaller(end, length)


def _grid_sample(x: Tensor, grid: Tensor, *settings: object) -> Tensor:
    return x.new_empty([*x.shape[:2], *grid.shape[1:-1]])


def _pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    *batch, channels, height, width = x.shape
    return x.new_empty([*batch, channels // factor**2, height * factor, width * factor])


SHAPE_RULES: dict[Any, Callable[..., Any]] = {
    aten._unsafe_view.default: _view,
    aten.convolution.default: _convolution,
    aten.grid_sampler_2d.default: _grid_sample,
    aten.pixel_shuffle.default: _pixel_shuffle,
    aten.slice.Tensor: _slice,
    aten.view.default: _view,
}
