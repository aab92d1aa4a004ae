"""Operators restated so that Inductor makes short GPU kernels of them.

They are for a compiled stage only. Run one call at a time, they would be far slower than
PyTorch's own.
"""

import functools
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch._inductor import ir as inductor
from torch._inductor.lowering import register_lowering
from torch.nn import functional

from lfrt.runtime.backends.pytorch import operators
from lfrt.runtime.backends.pytorch.interpreter import Function, attributes_of, function_of

CHANNEL_MULTIPLE = 8  # of 16-bit values, for the tensor cores
MAX_TAPS = 25
MAX_FILTERS = 4  # of one plane


def restate(graph: ir.Graph) -> None:
    for node in graph:
        form = FORMS.get(node.op_type)
        if form and (function := form(node)):
            node.meta["function"] = function


def stored(x: Tensor) -> Tensor:
    """Makes Inductor compute a tensor once, and not again in each kernel that reads it."""
    return x.as_strided(x.shape, x.stride())


def padded_channels(x: Tensor, axis: int = 1) -> Tensor:
    extra = -x.shape[axis] % CHANNEL_MULTIPLE
    return functional.pad(x, [0, 0] * (x.ndim - 1 - axis) + [0, extra]) if extra else x


@torch.library.custom_op("lfrt::concatenate", mutates_args=())
def _concatenate(parts: list[Tensor], axis: int) -> Tensor:
    return torch.cat(parts, axis)


_concatenate.register_fake(torch.cat)


@register_lowering(torch.ops.lfrt.concatenate.default, type_promotion_kind=None)
def _write_parts_in_place(parts: list[Any], axis: int) -> Any:
    """On a GPU, Inductor would have each element compute all of the parts and keep one."""
    return inductor.TensorBox(inductor.ConcatKernel.create(parts, axis))


def concatenate(*parts: Tensor, axis: int) -> Tensor:
    if len(parts) == 1 or parts[0].ndim < 3:
        return torch.cat(parts, axis)
    result: Tensor = _concatenate(list(parts), axis % parts[0].ndim)
    return result


def _concatenation_form(node: ir.Node) -> Function:
    return partial(concatenate, **attributes_of(node))


def _resizing_form(node: ir.Node) -> Function | None:
    """Unstored, an interpolation is expanded again at each use, which takes Inductor minutes."""
    if attributes_of(node).get("mode", "nearest") == "nearest":
        return None
    resize = function_of(node)
    return lambda x, *steering: stored(resize(stored(x), *steering))


def _sampling_form(node: ir.Node) -> Function | None:
    attributes = attributes_of(node)
    if (attributes.get("mode", "linear"), attributes.get("padding_mode")) != ("linear", "border"):
        return None
    return partial(sample_bilinear, align_corners=attributes.get("align_corners", 0))


def sample_bilinear(x: Tensor, grid: Tensor, align_corners: int) -> Tensor:
    """With the border repeated. Inductor's own form tests each tap's bounds in 64 bits."""
    if x.ndim != 4 or min(x.shape[2:]) < 2:
        return operators.grid_sample(x, grid, "linear", "border", align_corners)

    def tap(coordinates: Tensor, side: int) -> tuple[Tensor, Tensor]:
        place = coordinates[:, None].float() * ((side - align_corners) / 2) + (side - 1) / 2
        first = place.int().clamp(0, side - 2)  # safe as an index, even for a NaN
        return first, (place - first).clamp(0, 1)

    left, across = tap(grid[..., 0], x.shape[3])
    top, down = tap(grid[..., 1], x.shape[2])
    images = torch.arange(x.shape[0], dtype=torch.int32, device=x.device).view(-1, 1, 1, 1)
    channels = torch.arange(x.shape[1], dtype=torch.int32, device=x.device).view(1, -1, 1, 1)

    def along(row: Tensor) -> Tensor:
        a: Tensor = torch.ops.aten._unsafe_index(x, [images, channels, row, left]).float()
        b: Tensor = torch.ops.aten._unsafe_index(x, [images, channels, row, left + 1]).float()
        return a + (b - a) * across

    upper = along(top)
    return stored((upper + (along(top + 1) - upper) * down).to(x.dtype))


def _constant(node: ir.Node, index: int) -> ir.TensorProtocol | None:
    value = node.inputs[index]
    return None if value is None else value.const_value


def _gathering_form(node: ir.Node) -> Function | None:
    """Fixed indices that are not negative need no wrapping at each element."""
    constant = _constant(node, 1)
    if constant is None or len(constant.shape) > 1 or constant.numpy().min(initial=0) < 0:
        return None
    axis = attributes_of(node).get("axis", 0)
    if len(constant.shape) == 0:
        index = constant.numpy().item()
        return lambda x, _: x.select(axis, index)
    return lambda x, indices: x.index_select(axis, indices.int())


def _arithmetic_form(node: ir.Node) -> Function | None:
    """A constant number goes into the kernel's code, so that no thread loads it."""
    constant = _constant(node, 1)
    if constant is None or len(constant.shape) or not constant.dtype.is_floating_point():
        return None
    function = function_of(node)
    number = float(constant.numpy())
    return lambda x, _: function(x, number)


def _convolution_form(node: ir.Node) -> Function | None:
    constant = _constant(node, 1)
    if constant is None or len(constant.shape) != 4:
        return None
    attributes = attributes_of(node)
    if constant.shape[1] == 1 and (form := _filtering_form(constant.numpy(), attributes)):
        return form
    is_padded = constant.dtype != ir.DataType.FLOAT and attributes.get("group", 1) == 1
    return partial(convolve_padded, **attributes) if is_padded else None


def _filtering_form(weight: NDArray[Any], attributes: dict[str, Any]) -> Function | None:
    weight = weight.astype(np.float32)
    steps = [*attributes.get("strides", ()), *attributes.get("dilations", ())]
    has_own_padding = attributes.get("auto_pad", "NOTSET") != "NOTSET"
    if any(step != 1 for step in steps) or has_own_padding:
        return None
    pads = attributes.get("pads", [0] * 4)
    groups = attributes.get("group", 1)
    is_box = np.all(weight == weight.flat[0])
    if not is_box and weight[0].size > MAX_TAPS:
        return None
    if groups == len(weight) and np.all(weight == weight[0]):
        return partial(filter_planes, filters=weight[:1, 0], pads=pads)
    if groups == 1 and len(weight) <= MAX_FILTERS:
        return partial(filter_planes, filters=weight[:, 0], pads=pads)
    return None


def convolve_padded(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, **attributes: Any
) -> Tensor:
    """cuDNN would pad the channels in copies of its own. These fuse with their neighbours."""
    if x.shape[2:].numel() == 1:
        return operators.conv(x, weight, bias, **attributes)
    padded_weight = padded_channels(padded_channels(weight), axis=0)
    result = operators.conv(padded_channels(x), padded_weight, **attributes)[:, : len(weight)]
    return result if bias is None else result + bias.view(-1, 1, 1)


def filter_planes(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    filters: NDArray[np.float32],
    pads: list[int],
) -> Tensor:
    """One filter on every plane, or a few on one, as sums that fuse with what follows.

    As a convolution it would go to cuDNN, between two changes of layout.
    """
    top, left, bottom, right = pads
    source = stored(x.contiguous()).float()
    results = []
    for taps in filters:
        if taps.size > 9 and np.all(taps == taps.flat[0]):
            rows = _weighted_sum(functional.pad(source, [left, right]), np.ones_like(taps[:1]))
            padded = functional.pad(stored(rows), [0, 0, top, bottom])
            results.append(_weighted_sum(padded, taps[:, :1]))
        else:
            results.append(_weighted_sum(functional.pad(source, [left, right, top, bottom]), taps))
    result = stored(concatenate(*results, axis=1).to(x.dtype))
    return result if bias is None else result + bias.view(-1, 1, 1)


def _weighted_sum(x: Tensor, taps: NDArray[np.float32]) -> Tensor:
    height = x.shape[2] - taps.shape[0] + 1
    width = x.shape[3] - taps.shape[1] + 1
    terms = (
        x[:, :, row : row + height, column : column + width] * float(tap)
        for (row, column), tap in np.ndenumerate(taps)
    )
    return functools.reduce(operator.add, terms)


FORMS: dict[str, Callable[[ir.Node], Function | None]] = {
    **dict.fromkeys(("Add", "Sub", "Mul", "Div"), _arithmetic_form),
    "Concat": _concatenation_form,
    "Conv": _convolution_form,
    "Gather": _gathering_form,
    "GridSample": _sampling_form,
    "Resize": _resizing_form,
}
