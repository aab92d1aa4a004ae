"""How each operator spreads a pixel's influence.

Each element carries the last row (or column) that it depends on, counted from 1 so that padding
can be 0. Counting from the other end gives the first. An operator with no rule here may depend
on anything.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, NDArray

from lfrt.export.staging.bounds import Bounds
from lfrt.graphs.evaluation import move, windows
from lfrt.graphs.graph import (
    MIXED_POINTWISE,
    POINTWISE,
    REDUCTIONS,
    Values,
    attributes_of,
    data_inputs,
    moves_only,
    reduced_axes,
)

RESIZE_TAPS = {"nearest": 1, "linear": 1, "cubic": 2}


def compact(numbers: ArrayLike) -> NDArray[Any]:
    """Without the axes along which nothing changes, which usually leaves one line of numbers."""
    array = np.asarray(numbers)
    for axis in sorted(range(array.ndim), key=lambda axis: bool(array.strides[axis])):
        first = array[(*[slice(None)] * axis, slice(1))]
        ends = array[(*[slice(None)] * axis, slice(-1, None))]
        if not array.strides[axis] or ((first == ends).all() and (array == first).all()):
            array = first
    return np.array(array, np.int16)


def _lines(array: NDArray[Any]) -> NDArray[Any]:
    """A broadcast array without its repeats."""
    return array[tuple(slice(None if stride else 1) for stride in array.strides)]


def through(node: ir.Node, values: Values, last: Values, bounds: Bounds) -> list[NDArray[Any]]:
    operator = node.op_type
    source = node.inputs[0]
    reached = [value for value in node.inputs if value in last]
    if moves_only(node) and set(reached) <= set(data_inputs(node)):
        return move(node, values, last)
    if operator in POINTWISE | MIXED_POINTWISE:
        return [functools.reduce(np.maximum, (_lines(last[value]) for value in reached))]
    if operator == "GridSample" and values[source].ndim == 4:
        return [_sampled(node, values, last, bounds)]
    if operator == "MatMul" and all(values[value].ndim > 1 for value in node.inputs):
        sides = zip(node.inputs, (-1, -2), strict=True)
        return [
            functools.reduce(
                np.maximum, (_lines(last[n]).max(a, keepdims=True) for n, a in sides if n in last)
            )
        ]
    result = _from_first_input(node, values, last[source]) if reached == [source] else None
    if result is None:
        return [np.max([_lines(last[value]).max() for value in reached])] * len(node.outputs)
    return [result]


def _spread(last: NDArray[Any], kernel: Sequence[int], attributes: dict[str, Any]) -> NDArray[Any]:
    """The largest number under each window. Axes along which nothing changes are left out."""
    last = _lines(last).max(1, keepdims=True)
    axes = len(kernel)
    pads = attributes.get("pads", [0] * 2 * axes)
    strides, dilations = (attributes.get(name, [1] * axes) for name in ("strides", "dilations"))
    for axis in (axis for axis in range(axes) if last.shape[2 + axis] > 1):

        def only(numbers: Sequence[int], idle: int, axis: int = axis) -> list[int]:
            return [n if index % axes == axis else idle for index, n in enumerate(numbers)]

        along_axis = {
            "pads": only(pads, 0),
            "strides": only(strides, 1),
            "dilations": only(dilations, 1),
        }
        seen = windows(last, only(kernel, 1), along_axis)
        last = seen.max(tuple(range(last.ndim, seen.ndim)))
    return np.asarray(last)


def _transposed(
    last: NDArray[Any], kernel: Sequence[int], attributes: dict[str, Any], shape: Sequence[int]
) -> NDArray[Any]:
    last = _lines(last).max(1, keepdims=True)
    axes = len(kernel)
    strides, dilations = (attributes.get(name, [1] * axes) for name in ("strides", "dilations"))
    for axis, pad in enumerate(attributes.get("pads", [0] * axes)[:axes]):
        if (length := last.shape[2 + axis]) > 1:
            taps = (
                np.arange(shape[2 + axis])[:, None]
                + pad
                - np.arange(kernel[axis]) * dilations[axis]
            )
            sources, between = np.divmod(taps, strides[axis])
            sources[(between > 0) | (sources < 0) | (sources >= length)] = length
            padded = np.concatenate([last, 0 * last.take([0], 2 + axis)], 2 + axis)
            last = padded.take(sources, 2 + axis).max(3 + axis)
    return np.asarray(last)


def _from_first_input(node: ir.Node, values: Values, last: NDArray[Any]) -> NDArray[Any] | None:
    operator = node.op_type
    attributes = attributes_of(node)
    shape = values[node.outputs[0]].shape
    result: NDArray[Any]
    if operator in ("Conv", "ConvTranspose", "AveragePool", "MaxPool"):
        kernel = attributes.get("kernel_shape") or values[node.inputs[1]].shape[2:]
        transposed = operator == "ConvTranspose"
        result = (
            _transposed(last, kernel, attributes, shape)
            if transposed
            else _spread(last, kernel, attributes)
        )
        return (
            result
            if all(n in (1, length) for n, length in zip(result.shape, shape, strict=True))
            else None
        )
    if operator == "Resize" and not attributes.get("antialias"):
        taps = RESIZE_TAPS[attributes.get("mode", "nearest")]
        scales = values.get(node.inputs[2])
        corners = attributes.get("coordinate_transformation_mode") == "align_corners"
        sides = last.shape
        last = _lines(last)
        for axis, (old, new) in enumerate(zip(sides, shape, strict=True)):
            if old != new and last.shape[axis] > 1:
                ratio = float(scales[axis]) if scales is not None and scales.size else new / old
                # Otherwise a pixel's source shifts with its place in the frame.
                if (corners and np.ptp(last, axis).max() > 1) or not math.isclose(
                    max(ratio, 1 / ratio), round(max(ratio, 1 / ratio)), rel_tol=1e-6
                ):
                    return None
                nearest = ((np.arange(new) + 0.5) / ratio).astype(int)
                last = np.max(
                    [last.take(nearest + k, axis, mode="clip") for k in range(-taps, taps + 1)], 0
                )
        return np.asarray(last)
    if operator in REDUCTIONS:
        axes = reduced_axes(node, values)
        result = _lines(last).max(axes, keepdims=True)
        return np.asarray(result if len(shape) == last.ndim else result.squeeze(axes))
    axis = attributes.get("axis", -1)
    mixed = {
        "BatchNormalization": (),
        "LayerNormalization": tuple(range(axis % last.ndim, last.ndim)),
        "Softmax": (axis,),
    }.get(operator)
    return (
        None if mixed is None or len(shape) != last.ndim else _lines(last).max(mixed, keepdims=True)
    )


def _sampled(node: ir.Node, values: Values, last: Values, bounds: Bounds) -> NDArray[Any]:
    """The grid's own dependence, and that of every pixel that it can point to."""
    image, grid = node.inputs
    from_grid = last[grid].max(3) if grid in last else np.zeros(values[grid].shape[:3], np.int16)
    if image not in last:
        return from_grid[:, None]
    taps = RESIZE_TAPS[attributes_of(node).get("mode", "linear")]
    corners = attributes_of(node).get("align_corners", 0)
    estimates = []
    for coordinate, axis in enumerate((3, 2)):
        profile = last[image].max((1, 5 - axis))
        size = profile.shape[1]
        ends = [
            (end[..., coordinate] + 1) / 2 * (size - corners) - (1 - corners) / 2
            for end in bounds.of(grid)
        ]
        if attributes_of(node).get("padding_mode") == "reflection":
            ends = [np.minimum(ends[0], 2 * size - 1 - ends[1]), np.maximum(ends[1], -ends[0])]
        first, final = (
            (np.floor(end) + beyond).clip(0, size - 1).astype(int).reshape(len(profile), -1)
            for end, beyond in zip(ends, (1 - taps, taps), strict=True)
        )
        spread = range((final - first).max() + 1)
        taken = (np.take_along_axis(profile, np.minimum(first + k, final), 1) for k in spread)
        estimates.append(functools.reduce(np.maximum, taken).reshape(from_grid.shape))
    return np.asarray(np.maximum(from_grid, np.minimum(*estimates))[:, None])
