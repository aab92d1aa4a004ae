"""How far a stage looks, and on what grid it repeats.

Each element carries the last row (or column) that it depends on, counted from 1 so that padding
can be 0. Counting from the other end gives the first. An operator with no rule here may depend
on anything.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lfrt.export.frontend.convert import Converted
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
from lfrt.model import POSITIONS
from lfrt.runtime.bundle.manifest import Tensor

ALSO_POINTWISE = {
    "And",
    "Cast",
    "Equal",
    "Greater",
    "GreaterOrEqual",
    "Less",
    "LessOrEqual",
    "Not",
    "Or",
    "Where",
}
RESIZE_TAPS = {"nearest": 1, "linear": 1, "cubic": 2}
# Each pair is a round length and a prime one. A reach over a third of a probe may have been cut
# short by it, so the longer pair is tried.
PROBE_LENGTHS = ((240, 251), (960, 967))
PROBE_BREADTH = 8
FEW_VIEWS = 2


def reaches_of(
    parts: Sequence[Graph],
    means: Sequence[Node],
    tensors: dict[str, Tensor],
    converted: Converted,
    step: int,
) -> tuple[list[int | None], int]:
    """Each stage's reach in pixels, and the stride of the grid on which they all repeat."""
    unbounded: tuple[list[int | None], int] = [None] * len(parts), 1
    before_mean = {node.output: node.inputs[0] for node in means}
    local = [part.part(before_mean.get(name, name) for name in part.outputs) for part in parts]
    limits = (
        {POSITIONS: (0, converted.description.views_out - 1)}
        if POSITIONS in converted.graph.inputs
        else {}
    )
    breadth = max(step, PROBE_BREADTH)
    for lengths in PROBE_LENGTHS:
        found, probes = [], []
        for length, axis in ((length, axis) for length in lengths for axis in (2, 3)):
            length = -(-length // step) * step
            values = converted.probe(
                *((length, breadth) if axis == 2 else (breadth, length)), FEW_VIEWS
            )
            probes.append(values)
            found.append(
                [
                    _reach_along(
                        part,
                        values,
                        _planar_inputs(part, tensors),
                        axis,
                        Bounds(part, values, limits),
                    )
                    for part in local
                ]
            )
            if max(reach for reach, _ in found[-1]) >= length - 2 * step - 16:  # it spans the frame
                return unbounded
        reaches, strides = np.moveaxis(np.array(found), 2, 0)
        if any(_uses_the_size(part, probes) for part in local):
            return unbounded
        if reaches.max() <= lengths[0] // 3 and not _grows(local, converted):
            return reaches.max(0).tolist(), math.lcm(*strides.flat, *_moduli(converted.graph))
    return unbounded


def _grows(parts: Sequence[Graph], converted: Converted) -> bool:
    """Whether a shift, a crop or a padding is a share of the frame, and not a number of pixels."""
    small, large = (converted.probe(side, side, FEW_VIEWS) for side in (96, 384))
    for part in parts:
        pictures = part.dependants(part.inputs)
        for node in part.nodes:
            if node.operator in ("Slice", "Pad") and node.inputs[0] in pictures:
                before, after = (
                    np.subtract(v[node.inputs[0]].shape, v[node.output].shape)
                    for v in (small, large)
                )
                # Taking every other pixel, or one view of a mosaic, drops half or more.
                if (
                    (before != after)
                    & (2 * np.abs(before) < np.subtract(small[node.inputs[0]].shape, 2))
                ).any():
                    return True
    return False


def _moduli(graph: Graph) -> list[int]:
    """Where a frame is padded to a multiple, its tiles must leave the same remainder."""
    pads = graph.part(node.inputs[1] for node in graph.nodes if node.operator == "Pad")
    sized = graph.dependants(graph.inputs, through_shapes=True) - graph.dependants(graph.inputs)
    divisions = [n for n in pads.nodes if n.output in sized and n.operator in ("Mod", "Div")]
    divisors = [graph.constants.get(node.inputs[1], np.zeros(0)).ravel() for node in divisions]
    return [int(each[0]) for each in divisors if each.size == 1 and each[0] >= 2]


def _planar_inputs(part: Graph, tensors: dict[str, Tensor]) -> list[str]:
    return [name for name in part.inputs if name in tensors and tensors[name].kind == "planar"]


def _uses_the_size(part: Graph, probes: Sequence[Values]) -> bool:
    """Whether a pixel's place or the frame's size enters the picture other than by a warp's
    grid."""
    pictures, needed = part.dependants(part.inputs), set(part.outputs)
    for node in reversed(part.nodes):
        if needed.intersection(node.outputs) and node.output in pictures:
            needed.update(node.inputs[:1] if node.operator == "GridSample" else node.inputs)
    for name in needed - pictures - part.constants.keys() - {""}:
        floats = [
            probe[name] for probe in probes if probe[name].dtype.kind in "fb" and probe[name].size
        ]
        if any((each != floats[0].flat[0]).any() for each in floats):
            return True
    return False


def _reach_along(
    stage: Graph, values: Values, planar: Iterable[str], axis: int, bounds: Bounds
) -> tuple[int, int]:
    """(reach, stride) in pixels, along axis 2 or 3 of the planar inputs and the outputs."""
    planar, last_reader = list(planar), {name: node for node in stage.nodes for name in node.inputs}
    length = values[stage.outputs[0]].shape[axis]
    reach, stride = 0, 1
    for numbers in (
        np.arange(1, length + 1, dtype=np.int16),
        np.arange(length, 0, -1, dtype=np.int16),
    ):
        own = numbers.reshape([-1] + [1] * (3 - axis))
        last = {name: np.broadcast_to(own, values[name].shape) for name in planar}
        for node in stage.nodes:
            if node.operator not in ("Shape", "Size") and last.keys() & node.inputs:
                results = map(_compact, _through(node, values, last, bounds))
                for name, result in zip(node.outputs, results, strict=False):
                    last[name] = np.broadcast_to(result, values[name].shape)
                    steps = np.diff(np.flatnonzero(np.bincount(result.ravel())))
                    if len(steps) > 2:
                        stride = math.lcm(stride, int(np.sort(steps)[len(steps) // 2]))
            for name in node.inputs:
                if last_reader[name] is node and name not in stage.outputs:
                    last.pop(name, None)
        reach = max(
            [
                reach,
                *(
                    int((_compact(last[name]) - own).max())
                    for name in stage.outputs
                    if name in last
                ),
            ]
        )
    return reach, stride


def _compact(array: Any) -> NDArray[Any]:
    """Without the axes along which nothing changes, which usually leaves one line of numbers."""
    array = np.asarray(array)
    for axis in sorted(range(array.ndim), key=lambda axis: bool(array.strides[axis])):
        first = array[(*[slice(None)] * axis, slice(1))]
        ends = array[(*[slice(None)] * axis, slice(-1, None))]
        if not array.strides[axis] or ((first == ends).all() and (array == first).all()):
            array = first
    return np.array(array, np.int16)


def _lines(array: NDArray[Any]) -> NDArray[Any]:
    """A broadcast array without its repeats."""
    return array[tuple(slice(None if stride else 1) for stride in array.strides)]


def _through(node: Node, values: Values, last: Values, bounds: Bounds) -> list[NDArray[Any]]:
    operator, source = node.operator, node.inputs[0]
    reached = [name for name in node.inputs if name in last]
    if node.moves_only() and set(reached) <= {node.inputs[index] for index in node.data_inputs()}:
        return move(node, values, last)
    if operator in POINTWISE | ALSO_POINTWISE:
        return [functools.reduce(np.maximum, (_lines(last[name]) for name in reached))]
    if operator == "GridSample" and values[source].ndim == 4:
        return [_sampled(node, values, last, bounds)]
    if operator == "MatMul" and all(values[name].ndim > 1 for name in node.inputs):
        sides = zip(node.inputs, (-1, -2), strict=True)
        return [
            functools.reduce(
                np.maximum, (_lines(last[n]).max(a, keepdims=True) for n, a in sides if n in last)
            )
        ]
    result = _from_first_input(node, values, last[source]) if reached == [source] else None
    if result is None:
        return [np.max([_lines(last[name]).max() for name in reached])] * len(node.outputs)
    return [result]


def _spread(last: NDArray[Any], kernel: Sequence[int], attributes: dict[str, Any]) -> NDArray[Any]:
    """The largest number under each window. Axes along which nothing changes are left out."""
    last, axes = _lines(last).max(1, keepdims=True), len(kernel)
    pads = attributes.get("pads", [0] * 2 * axes)
    strides, dilations = (attributes.get(name, [1] * axes) for name in ("strides", "dilations"))
    for axis in (axis for axis in range(axes) if last.shape[2 + axis] > 1):

        def only(numbers: Sequence[int], idle: int, axis: int = axis) -> list[int]:
            return [n if index % axes == axis else idle for index, n in enumerate(numbers)]

        own = {"pads": only(pads, 0), "strides": only(strides, 1), "dilations": only(dilations, 1)}
        seen = windows(last, only(kernel, 1), own)
        last = seen.max(tuple(range(last.ndim, seen.ndim)))
    return np.asarray(last)


def _transposed(
    last: NDArray[Any], kernel: Sequence[int], attributes: dict[str, Any], shape: Sequence[int]
) -> NDArray[Any]:
    last, axes = _lines(last).max(1, keepdims=True), len(kernel)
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


def _from_first_input(node: Node, values: Values, last: NDArray[Any]) -> NDArray[Any] | None:
    operator, attributes, shape = node.operator, dict(node.attributes), values[node.output].shape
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
            if all(n in (1, own) for n, own in zip(result.shape, shape, strict=True))
            else None
        )
    if operator == "Resize" and not attributes.get("antialias"):
        taps, scales = RESIZE_TAPS[attributes.get("mode", "nearest")], values.get(node.inputs[2])
        corners, sides, last = (
            attributes.get("coordinate_transformation_mode") == "align_corners",
            last.shape,
            _lines(last),
        )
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


def _sampled(node: Node, values: Values, last: Values, bounds: Bounds) -> NDArray[Any]:
    """The grid's own dependence, and that of every pixel that it can point to."""
    image, grid = node.inputs
    own = last[grid].max(3) if grid in last else np.zeros(values[grid].shape[:3], np.int16)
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
    return np.asarray(np.maximum(own, np.minimum(*estimates))[:, None])
