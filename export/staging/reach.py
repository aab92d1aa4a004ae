"""How far a stage looks, and on what grid it repeats. Both are measured on long, thin frames."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from lfrt.export.frontend.sites import at
from lfrt.export.size_dependence import far_thresholds, size_dependent
from lfrt.export.staging.bounds import Bounds
from lfrt.export.staging.spreading import compact, through
from lfrt.graphs.graph import (
    READS_SHAPE,
    Graph,
    Input,
    Values,
    attributes_of,
    constant_of,
    dependants,
    module_of,
    part,
)

# Each pair is a round length and a prime one. The longer pair is for what the shorter cuts short.
PROBE_LENGTHS = ((240, 251), (960, 967))
PROBE_BREADTH = 8
WINDOWED = ("AveragePool", "Conv", "ConvTranspose", "MaxPool")


class Reaches(NamedTuple):
    pixels: list[int]  # for each stage
    stride: int  # of the grid on which they all repeat


class UnboundedError(Exception):
    """Tiles would not give the whole frame's result. The message completes "because"."""

    def __init__(self, node: ir.Node, what: str) -> None:
        where = at(node.meta.get("line", "")) or (module_of(node) and f" in {module_of(node)}")
        super().__init__(f"its {node.op_type}{where} {what}")


class _CutShortError(UnboundedError):
    """The probe is too short to show what the node does."""


class Probing(NamedTuple):
    shapes_at: Callable[[int, int], Values]  # of the whole graph
    planar: set[Input]  # its tensors that hold the frame's pixels
    limits: dict[Input, tuple[float, float]]  # of its inputs that are bounded
    step: int  # of the sides that it takes


def reaches_of(stages: Sequence[Graph], network: Graph, probing: Probing) -> Reaches:
    """Raises UnboundedError."""
    shorter, longer = PROBE_LENGTHS
    try:
        reaches, stride = _measured(stages, network, probing, shorter)
    except _CutShortError:
        reaches, stride = _measured(stages, network, probing, longer)
    _refuse_shares_of_the_frame(stages, probing)
    return Reaches(reaches, math.lcm(stride, *_moduli(network)))


def _measured(
    stages: Sequence[Graph], network: Graph, probing: Probing, lengths: tuple[int, int]
) -> Reaches:
    step = probing.step
    found = []
    breadth = max(step, PROBE_BREADTH)
    first = -(-lengths[0] // step) * step
    for axis in (2, 3):
        probe_lengths = first, max(first + step, -(-lengths[1] // step) * step)
        sizes = [(length, breadth) if axis == 2 else (breadth, length) for length in probe_lengths]
        probes = [probing.shapes_at(*size) for size in sizes]
        for values, other in (probes, probes[::-1]):
            found.append([_Walk(stage, values, other, probing, axis).reach() for stage in stages])
        for stage in stages:
            _refuse_places_and_sizes(stage, probes)
    for node in far_thresholds(network, lengths[0] // 3):
        raise _CutShortError(node, "treats far pixels otherwise than near ones")
    reaches, strides = np.moveaxis(np.array(found), 2, 0)
    return Reaches(reaches.max(0).tolist(), math.lcm(*strides.flat))


class _Walk:
    """Numbers that stand for rows, or for columns, sent through a stage."""

    def __init__(
        self, stage: Graph, values: Values, other: Values, probing: Probing, axis: int
    ) -> None:
        """`values` and `other` are the graph's shapes at two lengths along that axis."""
        self._stage = stage
        self._values = values
        self._other = other
        self._bounds = Bounds(stage, values, probing.limits)
        self._planar = [value for value in stage.inputs if value in probing.planar]
        self._length = length = values[stage.outputs[0]].shape[axis]
        self._spans_the_frame = length - 2 * probing.step - 16
        forward = np.arange(1, length + 1, dtype=np.int16).reshape([-1] + [1] * (3 - axis))
        self._numberings = forward, length + 1 - forward

    def _results(self, numbers: NDArray[Any]) -> Iterator[tuple[ir.Node, ir.Value, NDArray[Any]]]:
        values = self._values
        last_reader = {value: node for node in self._stage for value in node.inputs}
        last: Values = {v: np.broadcast_to(numbers, values[v].shape) for v in self._planar}
        for node in self._stage:
            if node.op_type not in READS_SHAPE and not last.keys().isdisjoint(node.inputs):
                results = map(compact, through(node, values, last, self._bounds))
                for value, result in zip(node.outputs, results, strict=False):
                    last[value] = np.broadcast_to(result, values[value].shape)
                    yield node, value, result
            for used in node.inputs:
                if last_reader[used] is node:
                    last.pop(used, None)

    def reach(self) -> tuple[int, int]:
        """(reach, stride) in pixels."""
        reach = 0
        stride = 1
        cut_short = None
        for numbers in self._numberings:
            for node, value, result in self._results(numbers):
                present = np.flatnonzero(np.bincount(result.ravel())[1:])
                if len(steps := np.diff(present)) > 2:
                    stride = math.lcm(stride, int(np.sort(steps)[len(steps) // 2]))
                if self._overreaches(node, present):
                    cut_short = cut_short or node
                if value in self._stage.outputs:
                    reach = max(reach, int((result - numbers).max()))
        if reach >= self._spans_the_frame:
            raise UnboundedError(self._widest(), "combines pixels from all over the frame")
        if cut_short or reach > self._length // 3:
            raise _CutShortError(cut_short or self._widest(), "reaches hundreds of pixels away")
        return reach, stride

    def _overreaches(self, node: ir.Node, present: NDArray[Any]) -> bool:
        """Whether it shifts much of this frame out of sight, or has taps that miss it wholly."""
        values = self._values
        source = node.inputs[0]
        result = node.outputs[0]
        if values[result].shape == self._other[result].shape:
            return False
        if node.op_type in WINDOWED:
            return bool(max(attributes_of(node).get("pads", [0])) > self._length // 3)
        if node.op_type not in ("Gather", "Pad", "Slice"):
            return False
        lengths = np.array(values[source].shape)
        is_growing = lengths != self._other[source].shape
        if node.op_type == "Gather":
            is_changed = is_growing[node.attributes.get_int("axis", 0)]
        elif node.op_type == "Pad":
            is_changed = (is_growing & (values[node.inputs[1]].reshape(2, -1) < 0).any(0)).any()
        else:
            axes = (
                values[node.inputs[3]]
                if any(node.inputs[3:4])
                else np.arange(len(values[node.inputs[1]]))
            )
            ends = np.abs([values[end] for end in node.inputs[1:3]])
            if (is_growing[axes] & (lengths[axes] < ends) & (ends < 2**31)).any():
                return True
            is_changed = is_growing[axes].any()
        return bool(is_changed) and (not len(present) or np.ptp(present) < self._length // 2)

    def _widest(self) -> ir.Node:
        """The node that widens what one element depends on the most. Failing that, one that
        moves pixels far."""
        widths: dict[Input, int] = {}
        gains: dict[ir.Node, tuple[int, bool]] = {}
        forward, backward = map(self._results, self._numberings)
        for (node, value, last), (_, _, from_the_end) in zip(forward, backward, strict=True):
            widths[value] = int((last.astype(int) + from_the_end).max()) - self._length - 1
            gain = widths[value] - max(widths.get(used, 0) for used in node.inputs)
            gains[node] = gain * (gain > self._length // 8), node.op_type in ("Gather", "Slice")
        return max(gains, key=gains.__getitem__)


def _refuse_places_and_sizes(stage: Graph, probes: Sequence[Values]) -> None:
    """Neither a pixel's place nor the frame's size may enter the picture, but for a warp's grid."""
    pictures = dependants(stage)
    needed = set[Input](stage.outputs)
    counted = size_dependent(stage)
    # An index that went through a float or a product of two counts is no plain shift.
    ratios = [
        node.outputs[0]
        for node in stage
        if node.outputs[0] in counted
        and node.outputs[0] not in pictures
        and (
            node.op_type in ("Cast", "Gather")
            or (node.op_type in ("Mul", "Div") and counted.issuperset(node.inputs))
        )
        and probes[0][node.outputs[0]].size > 1
    ]
    stretched = dependants(stage, ratios)
    for node in reversed(stage):
        if node.outputs[0] not in pictures or needed.isdisjoint(node.outputs):
            continue
        used = node.inputs[:1] if node.op_type == "GridSample" else node.inputs
        needed.update(used)
        for value in used:
            if value and value not in pictures and value.const_value is None:
                if node.op_type.startswith("Gather") and value in stretched:
                    raise UnboundedError(node, "picks pixels by the ratio of two sizes")
                arrays = [values[value] for values in probes]
                if arrays[0].dtype.kind not in "fb" or not arrays[0].size:
                    continue
                if value in counted or any((array != arrays[0].flat[0]).any() for array in arrays):
                    raise UnboundedError(node, "uses a pixel's place or the frame's size")


def _refuse_shares_of_the_frame(stages: Sequence[Graph], probing: Probing) -> None:
    """A shift, a crop or a padding must be a number of pixels."""
    small, large = (probing.shapes_at(side, side) for side in (96, 384))
    for stage in stages:
        pictures = dependants(stage)
        for node in stage:
            source = node.inputs[0]
            result = node.outputs[0]
            if node.op_type in ("Slice", "Pad") and source in pictures:
                before, after = (
                    np.subtract(v[source].shape, v[result].shape) for v in (small, large)
                )
                # Taking every other pixel, or one view of a mosaic, drops half or more.
                is_small = 2 * np.abs(before) < np.subtract(small[source].shape, 2)
                if ((before != after) & is_small).any():
                    raise UnboundedError(node, "shifts the picture by a share of the frame")


def _moduli(graph: Graph) -> list[int]:
    """Where a frame is padded to a multiple, its tiles must leave the same remainder."""
    pads = part(graph, (node.inputs[1] for node in graph if node.op_type == "Pad"))
    sized = dependants(graph, through_shapes=True) - dependants(graph)
    divisions = [
        node for node in pads if node.outputs[0] in sized and node.op_type in ("Mod", "Div")
    ]
    divisors = (constant_of(node.inputs[1]) for node in divisions)
    return [
        int(divisor.item())
        for divisor in divisors
        if divisor is not None and divisor.size == 1 and divisor >= 2
    ]
