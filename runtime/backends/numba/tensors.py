"""Where a stage's tensors lie, and the copies that bring one into the form that a step needs."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from lfrt.core.aliases import Arrays
from lfrt.graphs.graph import Input, name_of
from lfrt.kernels.layers.jobs import LANES, Table
from lfrt.runtime.backends.numba.addresses import Addresses, NotInPlaceError
from lfrt.runtime.backends.numba.convolutions import ConvolutionStep, WeightStore
from lfrt.runtime.backends.numba.fusion import Flow
from lfrt.runtime.backends.numba.lazy_planes import LazyPlanes, Split
from lfrt.runtime.backends.numba.memory import Buffer, Memory
from lfrt.runtime.backends.numba.steps import ChannelEnding, Combination, Copy, Packing, Step
from lfrt.runtime.backends.numba.tables import Blocks

MAX_PLANES = 2048  # of a tensor that is worked out plane by plane
MAX_MARGIN = 16  # pixels


def as_planes(tensor: Addresses, axis: int) -> Addresses:
    """(images, channels, rows, columns), with that axis as the channels."""
    others = [other for other in range(len(tensor.shape)) if other != axis]
    *leading, rows, columns = [1, 1, *(tensor.shape[other] for other in others)]
    split = tensor.transposed([*others, axis])
    return split.reshaped([math.prod(leading), rows, columns, tensor.shape[axis]]).transposed(
        [0, 3, 1, 2]
    )


def from_planes(planes: Addresses, shape: Sequence[int], axis: int) -> Addresses:
    """The inverse of `as_planes`."""
    order = [*(other for other in range(len(shape)) if other != axis), axis]
    split = planes.transposed([0, 2, 3, 1]).reshaped([shape[other] for other in order])
    return split.transposed(np.argsort(order).tolist())


def _is_like(frame: Sequence[int], height: int, width: int) -> bool:
    """At any scale, and give or take a margin."""
    rows, columns = frame
    scale = 2.0 ** round(math.log2(max(height, width) / max(rows, columns)))
    is_near = max(abs(height - rows * scale), abs(width - columns * scale)) <= MAX_MARGIN
    return min(height, width) > 2 and (is_near or height * columns == width * rows)


class Tensors:
    def __init__(self, flow: Flow, arrays: Arrays, still_needed: Callable[[Input], bool]) -> None:
        self.memory = Memory()
        self.steps: list[Step] = []
        self.lazy = LazyPlanes(
            self.memory, self.steps, lambda: (t for v, t in self.places.items() if still_needed(v))
        )
        # A tile and the whole frame may both be among them.
        self._frames = {
            a.shape[2:] for a in arrays.values() if a.ndim == 4 and min(a.shape[2:]) > 1
        }
        self.places: dict[Input, Addresses] = {}  # of the float tensors that exist so far
        self.whole_buffers: dict[Input, Buffer] = {}  # of those that fill one, as an array
        self.packed: dict[tuple[Input, Packing], Addresses] = {}  # with words as channels
        self.weights: WeightStore = {}
        self._values = flow.values
        self._ends = {
            value: self.memory.around(arrays[name_of(value)])
            for value in (*flow.graph.inputs, *flow.graph.outputs)
        }
        self._copies: dict[tuple[Any, ...], Addresses] = {}
        for value in flow.graph.inputs:
            self.put_in_buffer(value, self._ends[value])

    def lay_out(self) -> int:
        """Gives each buffer its place in the arena, and returns the size of that."""
        heirs = {
            index: pair
            for index, step in enumerate(self.steps)
            if isinstance(step, ConvolutionStep) and (pair := step.may_overwrite(self.memory))
        }
        return self.memory.lay_out([step.buffers(self.memory) for step in self.steps], heirs)

    def of(self, value: Input) -> Addresses:
        if value not in self.places:  # a constant
            self.places[value] = self.constant(self._values[value])
        return self.places[value]

    def constant(self, values: NDArray[Any]) -> Addresses:
        array = np.array(values, np.float32, order="C")
        start = self.memory.around(array, is_constant=True).start
        return Addresses.strided(array.shape, start, array.strides)

    def split_for(self, shape: Sequence[int], operands: Iterable[Addresses]) -> Split:
        """Into planes. It raises `NotInPlaceError` for a tensor that is no picture, or is many."""
        splits = [self.lazy.split_of(operand.broadcast(shape)) for operand in operands]
        for after in (0, 1) if len(shape) > 2 else ():
            *before, height, width = shape[: len(shape) - after]
            if (
                any(_is_like(frame, height, width) for frame in self._frames)
                and math.prod(shape[len(shape) - after :]) <= 2
            ):
                splits.append(Split(math.prod(before), height, 1, width, shape[-1] if after else 1))
        split = next(filter(None, splits), None)
        if split is None or split.planes > MAX_PLANES:
            raise NotInPlaceError
        return split

    def with_dense_rows(self, source: Addresses) -> Addresses:
        """An (N, C, H, W) tensor, copied if its pixels are not neighbours in memory."""
        shape = source.shape
        if all(Addresses.dense(shape, 0).agrees_along(source, axis) for axis in (2, 3)):
            return source
        target = Addresses.dense(shape, self.memory.new(4 * math.prod(shape)).start)
        self.copy(source, target)
        return target

    def _in_buffer(self, value: Input, buffer: Buffer) -> Addresses:
        shape = self._values[value].shape
        if buffer.array is None:
            return Addresses.dense(shape, buffer.start)
        return Addresses.strided(shape, buffer.start, buffer.array.strides)

    def put_in_buffer(self, value: Input, buffer: Buffer) -> None:
        self.whole_buffers[value] = buffer
        if self._values[value].dtype == np.float32 and self._values[value].size:
            self.places[value] = self._in_buffer(value, buffer)

    def buffer_for(self, value: ir.Value) -> Buffer:
        """For a library to fill."""
        end = self._ends.get(value)
        if end and end.array is not None and end.array.flags.c_contiguous:
            return end
        return self.memory.new(self._values[value].nbytes)

    def as_array(self, value: ir.Value) -> Buffer:
        """For a library to read."""
        held = self.whole_buffers.get(value)
        if held and (held.array is None or held.array.flags.c_contiguous):
            return held
        if same := self._buffer_filled_by(value):
            return same
        buffer = self.whole_buffers[value] = self.memory.new(self._values[value].nbytes)
        self.copy(self.places[value], self._in_buffer(value, buffer))
        return buffer

    def _buffer_filled_by(self, value: ir.Value) -> Buffer | None:
        """If it is only another shape of an array."""
        place = self.places[value]
        for buffer in self.whole_buffers.values():
            if buffer.start == place.start and buffer.array is None:
                dense = self._in_buffer(value, buffer)
                is_same = all(dense.agrees_along(place, axis) for axis in range(len(place.shape)))
                return buffer if is_same else None
        return None

    def new_planes(
        self, result: ir.Value, shape: Sequence[int], lanes: Table, axis: int
    ) -> Addresses:
        """For a kernel to fill. A result of the stage goes straight to its array, if it can."""
        if result in self._ends and len(lanes) % LANES == 0:
            planes = as_planes(self._in_buffer(result, self._ends[result]), axis)
            if self._in_lanes(planes, lanes):
                self.whole_buffers[result] = self._ends[result]
                return planes
        return self.memory.new_planes(shape[0], lanes, *shape[2:])

    def deliver(self, result: ir.Value) -> None:
        if self.whole_buffers.get(result) is not self._ends[result]:
            self.copy(self.of(result), self._in_buffer(result, self._ends[result]))

    def _in_lanes(self, planes: Addresses, lanes: Table) -> Blocks | None:
        blocks = Blocks.of(planes, self.memory)
        return blocks if blocks and np.array_equal(blocks.lanes, lanes) else None

    def blocks(self, planes: Addresses, lanes: Table | None = None) -> Blocks:
        """With its channels in these `lanes`, or else in any that waste little."""
        found = Blocks.of(planes, self.memory) if lanes is None else self._in_lanes(planes, lanes)
        if found and (lanes is not None or found.lengths.sum() <= 2 * planes.shape[1]):
            self.lazy.store(planes)
            return found
        blocks = Blocks.of(self.copied(planes, lanes), self.memory)
        assert blocks
        return blocks

    def copied(self, planes: Addresses, lanes: Table | None = None) -> Addresses:
        """Into planes of the stage's own. A tensor that is wanted twice is copied once."""
        images, channels, height, width = planes.shape
        lanes = np.arange(channels) if lanes is None else lanes
        terms = (term.tobytes() for term in planes.terms)
        key = planes.shape, planes.start, *(t.shape for t in planes.terms), *terms, lanes.tobytes()
        if key not in self._copies:
            target = self.memory.new_planes(images, lanes, height, width)
            self.copy(planes, target)
            self._copies[key] = target
        return self._copies[key]

    def copy(self, source: Addresses, target: Addresses) -> None:
        """By vectors of channels or of pixels, where the two arrangements allow."""
        if self.lazy.holds(source):
            with suppress(NotInPlaceError):
                self.lazy.copy(source, target, self.split_for(source.shape, [source]))
                return
            self.lazy.store(source)
        written = Blocks.of(target, self.memory) if len(target.shape) == 4 else None
        fills_vectors = written and len(written.lanes) == written.blocks.shape[1] * LANES
        if written and fills_vectors and (read := self._in_lanes(source, written.lanes)):
            ending = ChannelEnding(np.ones(1), written.lanes)
            self.steps.append(Combination(read, None, None, 0, ending, written))
            return
        try:
            self.lazy.copy(source, target, self.split_for(source.shape, []))
        except NotInPlaceError:
            self.steps.append(Copy(source, target))
