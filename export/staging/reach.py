"""How far a stage looks, and on what grid it repeats.

Each element carries the last row (or column) that it depends on, counted from 1 so that padding
can be 0. Counting from the other end gives the first. An operator with no rule here may depend
on anything.
"""

import functools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lfrt.export.graph import (
    POINTWISE,
    REDUCTIONS,
    Graph,
    Node,
    Values,
    move,
    reduced_axes,
    windows,
)
from lfrt.export.staging.bounds import Bounds

ALSO_POINTWISE = {"And", "Cast", "Equal", "Greater", "Less", "Not", "Or", "Where"}
RESIZE_TAPS = {"nearest": 1, "linear": 1, "cubic": 2}


def reach_along(
    stage: Graph, values: Values, planar: Iterable[str], axis: int, bounds: Bounds
) -> tuple[int, int]:
    """(reach, stride) in pixels, along axis 2 or 3 of the planar inputs and the outputs."""
    planar = list(planar)
    length = values[stage.outputs[0]].shape[axis]
    reach, stride = 0, 1
    for numbers in (np.arange(1.0, length + 1), np.arange(length, 0.0, -1)):
        own = numbers.reshape([-1] + [1] * (3 - axis))
        last = {name: np.broadcast_to(own, values[name].shape) for name in planar}
        for node in stage.nodes:
            if node.operator not in ("Shape", "Size") and last.keys() & node.inputs:
                results = _through(node, values, last, bounds)
                for name, result in zip(node.outputs, results, strict=False):
                    last[name] = np.broadcast_to(result, values[name].shape)
                    steps = np.diff(np.unique(result))
                    if len(steps) > 2:
                        stride = math.lcm(stride, int(np.sort(steps)[len(steps) // 2]))
        reach = max(
            [reach, *(int((last[name] - own).max()) for name in stage.outputs if name in last)]
        )
    return reach, stride


def _through(node: Node, values: Values, last: Values, bounds: Bounds) -> list[NDArray[Any]]:
    operator, source = node.operator, node.inputs[0]
    reached = [name for name in node.inputs if name in last]
    if node.moves_only() and set(reached) <= {node.inputs[index] for index in node.data_inputs()}:
        return move(node, values, last)
    if operator in POINTWISE | ALSO_POINTWISE:
        return [functools.reduce(np.maximum, (last[name] for name in reached))]
    if operator == "GridSample" and values[source].ndim == 4:
        return [_sampled(node, values, last, bounds)]
    if operator == "MatMul" and len(reached) == 2 and all(values[n].ndim > 1 for n in reached):
        left, right = (last[name] for name in reached)
        return [np.maximum(left.max(-1, keepdims=True), right.max(-2, keepdims=True))]
    result = _from_first_input(node, values, last[source]) if reached == [source] else None
    if result is None:
        return [np.max([last[name].max() for name in reached])] * len(node.outputs)
    return [result]


def _from_first_input(node: Node, values: Values, last: NDArray[Any]) -> NDArray[Any] | None:
    operator, attributes, shape = node.operator, node.attributes, values[node.output].shape
    result: NDArray[Any]
    if operator in ("Conv", "AveragePool", "MaxPool"):
        kernel = attributes.get("kernel_shape") or values[node.inputs[1]].shape[2:]
        seen = windows(last.max(1, keepdims=True), kernel, attributes)
        result = seen.max(tuple(range(last.ndim, seen.ndim)))
        return result if result.shape[2:] == shape[2:] else None
    if operator == "Resize" and not attributes.get("antialias"):
        taps = RESIZE_TAPS[attributes.get("mode", "nearest")]
        for axis, (old, new) in enumerate(zip(last.shape, shape, strict=True)):
            if old != new:
                nearest = ((np.arange(new) + 0.5) * old / new).astype(int)
                last = np.max(
                    [last.take(nearest + k, axis, mode="clip") for k in range(-taps, taps + 1)], 0
                )
        return last
    if operator in REDUCTIONS:
        return last.max(reduced_axes(node, values)).reshape(shape)  # type: ignore[no-any-return]
    axis = attributes.get("axis", -1)
    mixed = {
        "BatchNormalization": (),
        "LayerNormalization": tuple(range(axis % last.ndim, last.ndim)),
        "MatMul": (-1,),
        "Softmax": (axis,),
    }.get(operator)
    return None if mixed is None or len(shape) != last.ndim else last.max(mixed, keepdims=True)


def _sampled(node: Node, values: Values, last: Values, bounds: Bounds) -> NDArray[Any]:
    """The grid's own dependence, and that of every pixel that it can point to."""
    image, grid = node.inputs
    own = last[grid].max(3) if grid in last else np.zeros(values[grid].shape[:3])
    if image not in last:
        return own[:, None]
    taps = RESIZE_TAPS[node.attributes.get("mode", "linear")]
    corners = node.attributes.get("align_corners", 0)
    estimates = []
    for coordinate, axis in enumerate((3, 2)):
        profile = last[image].max((1, 5 - axis))
        size = profile.shape[1]
        ends = [
            (end[..., coordinate] + 1) / 2 * (size - corners) - (1 - corners) / 2
            for end in bounds.of(grid)
        ]
        if node.attributes.get("padding_mode") == "reflection":
            ends = [np.minimum(ends[0], 2 * size - 1 - ends[1]), np.maximum(ends[1], -ends[0])]
        first, final = (
            (np.floor(end) + beyond).clip(0, size - 1).astype(int).reshape(len(profile), -1)
            for end, beyond in zip(ends, (1 - taps, taps), strict=True)
        )
        spread = range((final - first).max() + 1)
        taken = (np.take_along_axis(profile, np.minimum(first + k, final), 1) for k in spread)
        estimates.append(functools.reduce(np.maximum, taken).reshape(own.shape))
    return np.maximum(own, np.minimum(*estimates))[:, None]
