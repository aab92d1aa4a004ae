"""ONNX's operators on tensors with many channels, a vector of those at a time."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from lfrt.core.aliases import Arrays
from lfrt.graphs.graph import Input, attributes_of, name_of, reduced_axes
from lfrt.kernels.layers.jobs import VECTOR_BYTES, Table
from lfrt.runtime.backends.numba.addresses import Addresses, concatenated
from lfrt.runtime.backends.numba.fusion import Flow, other_input
from lfrt.runtime.backends.numba.memory import MIN_CHANNELS, blocks_for, pixel_strides
from lfrt.runtime.backends.numba.steps import ChannelEnding, Combination, PlaneSums
from lfrt.runtime.backends.numba.tables import Blocks
from lfrt.runtime.backends.numba.tensors import Tensors, as_planes, from_planes
from lfrt.runtime.bundle.manifest import SHARE


class FeatureNodes:
    """Each public method takes a node if it can, and returns whether it did."""

    def __init__(
        self,
        flow: Flow,
        tensors: Tensors,
        arrays: Arrays,
        ready: Callable[..., list[Addresses]],
        absorbed: set[ir.Node],
    ) -> None:
        """`ready` gives tensors that exist. Later nodes that a step covers join `absorbed`."""
        self._flow = flow
        self._values = flow.values
        self._tensors = tensors
        self._arrays = arrays
        self._ready = ready
        self._absorbed = absorbed

    def _channel_axis(self, value: Input) -> int | None:
        """That along which it can be read by vectors, if it exists already."""
        tensor = self._tensors.places.get(value)
        if tensor is None or value not in self._flow.varying or len(tensor.shape) < 3:
            return None
        for axis, length in enumerate(tensor.shape[:-2]):
            if MIN_CHANNELS <= length < math.prod(tensor.shape):
                line = np.moveaxis(tensor.offsets_along([axis]), axis, -1).reshape(-1, length)[0]
                is_dense = (np.diff(line[:MIN_CHANNELS]) == 4).all()
                if is_dense and Blocks.of(as_planes(tensor, axis), self._tensors.memory):
                    return axis
        return None

    def concatenate(self, node: ir.Node) -> bool:
        rank = self._values[node.outputs[0]].ndim
        axis = attributes_of(node)["axis"] % rank
        present = [value for value in node.inputs if self._values[value].size]
        channel_axes = set(map(self._channel_axis, present)) - {None}
        if rank < 4 or axis >= rank - 2 or len(channel_axes) != 1:
            return False
        [channel_axis] = channel_axes
        if channel_axis is None or channel_axis >= rank - 2:
            return False
        parts = self._ready(*present)
        if not all(parts[0].agrees_along(p, a) for p in parts for a in (rank - 2, rank - 1)):
            parts = [self._with_usual_pixels(part, channel_axis) for part in parts]
        self._tensors.places[node.outputs[0]] = concatenated(parts, axis)
        return True

    def _with_usual_pixels(self, tensor: Addresses, channel_axis: int) -> Addresses:
        rank = len(tensor.shape)
        usual = Addresses.strided(
            tensor.shape, 0, [*[0] * (rank - 2), *pixel_strides(tensor.shape[-1])]
        )
        if all(usual.agrees_along(tensor, axis) for axis in (rank - 2, rank - 1)):
            return tensor
        copy = self._tensors.copied(as_planes(tensor, channel_axis))
        return from_planes(copy, tensor.shape, channel_axis)

    def _operand(self, value: Input, shape: Sequence[int], axis: int, lanes: Table) -> Blocks:
        """It is copied at its own size, if it must be, and only then broadcast."""
        [tensor] = self._ready(value)
        own_shape = [*[1] * (len(shape) - len(tensor.shape)), *tensor.shape]
        own_shape[axis] = shape[axis]
        planes = as_planes(tensor.broadcast(own_shape), axis)
        if own_shape != list(shape):
            found = Blocks.of(planes, self._tensors.memory)
            if not (found and np.array_equal(found.lanes, lanes)):
                planes = self._tensors.copied(planes, lanes)
            planes = as_planes(from_planes(planes, own_shape, axis).broadcast(shape), axis)
        return self._tensors.blocks(planes, lanes)

    def combine(self, node: ir.Node) -> bool:
        """A product, a sum and an activation, or any of them, in that order."""
        result = node.outputs[0]
        shape = self._values[result].shape
        full = [value for value in node.inputs if self._values[value].shape == shape]
        axis = next((a for a in map(self._channel_axis, full) if a is not None), None)
        if axis is None or (node.op_type == "PRelu" and self._flow.slopes_of(node, axis) is None):
            return False
        nodes = [node]
        factor = node.inputs[1] if node.op_type == "Mul" else None
        addend = node.inputs[1] if node.op_type in ("Add", "Sub") else None
        following = self._flow.only_reader(result)
        if factor and following and following.op_type == "Add":
            other = other_input(following, result)
            if other in self._tensors.places and self._values[following.outputs[0]].shape == shape:
                addend = other
                nodes.append(following)
                following = self._flow.only_reader(following.outputs[0])
        slopes = self._flow.slopes_of(node, axis)
        if slopes is None and (slopes := self._flow.slopes_of(following, axis)) is not None:
            assert following
            nodes.append(following)

        lanes = np.arange(shape[axis])
        source, *others = (
            self._operand(value, shape, axis, lanes) if value else None
            for value in (node.inputs[0], factor, addend)
        )
        assert source
        result = nodes[-1].outputs[0]
        planes_shape = len(source.images), len(lanes), len(source.rows), len(source.columns)
        target = self._tensors.new_planes(result, planes_shape, lanes, axis)
        sign = -1 if node.op_type == "Sub" else 1
        ending = ChannelEnding(np.ones(1) if slopes is None else slopes, lanes)
        step = Combination(
            source, others[0], others[1], sign, ending, self._tensors.blocks(target, lanes)
        )
        self._tensors.steps.append(step)
        self._tensors.places[result] = from_planes(target, shape, axis)
        self._absorbed.update(nodes)
        return True

    def sum_over_share(self, product: ir.Node) -> bool:
        """A tile's part of a mean over the frame. Two sums always follow that product."""
        if name_of(product.inputs[-1]) != SHARE or self._channel_axis(product.inputs[0]) != 1:
            return False
        [rows] = self._flow.readers(product.outputs[0])
        [columns] = self._flow.readers(rows.outputs[0])
        self._sum_planes(product.inputs[0], self._arrays[SHARE][0, 0], columns.outputs[0])
        self._absorbed.update((rows, columns))
        return True

    def mean(self, node: ir.Node) -> bool:
        source = node.inputs[0]
        shape = self._values[source].shape
        is_of_planes = len(shape) == 4 and reduced_axes(node, self._values) == (2, 3)
        if not is_of_planes or self._channel_axis(source) != 1:
            return False
        weights = np.broadcast_to(np.float32(1 / math.prod(shape[2:])), shape[2:])
        self._sum_planes(source, weights, node.outputs[0])
        return True

    def _sum_planes(self, source: Input, weights: NDArray[np.float32], result: ir.Value) -> None:
        images, channels = self._values[source].shape[:2]
        blocks = self._tensors.blocks(self._tensors.of(source), np.arange(channels))
        row_bytes = blocks_for(channels) * VECTOR_BYTES
        buffer = self._tensors.memory.new(images * row_bytes)
        self._tensors.steps.append(PlaneSums(blocks, weights, buffer))
        sums = Addresses.strided([images, channels], buffer.start, [row_bytes, 4])
        self._tensors.places[result] = sums.reshaped(self._values[result].shape)
