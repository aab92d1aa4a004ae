"""A 2-D convolution as a step: its tiles, and its weights as the kernels read them."""

import hashlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from lfrt.kernels.layers.convolution import (
    TILE_BYTES,
    UNITS_BYTES,
    convolve_by_tiles,
    convolve_directly,
    point_stride,
)
from lfrt.kernels.layers.jobs import (
    LANES,
    PADDING,
    PRODUCT_ROWS,
    Convolution,
    Finish,
    Word,
)
from lfrt.kernels.layers.winograd import ON_BYTES
from lfrt.kernels.layers.words import WORDS
from lfrt.runtime.backends.numba.memory import NUMBER_SHIFT, Memory, aligned_zeros
from lfrt.runtime.backends.numba.steps import (
    FLOATS,
    ChannelEnding,
    Machine,
    Packing,
    buffers_of,
    in_lanes,
)
from lfrt.runtime.backends.numba.tables import Blocks
from lfrt.runtime.backends.numba.weights import (
    as_exact_shorts,
    as_shorts,
    between_lanes,
    in_panels,
    largest_short,
    suits_exact_shorts,
    transformed,
)
from lfrt.runtime.backends.numba.windows import (
    Method,
    Window,
    cheapest_method,
    cheapest_narrow_method,
)
from lfrt.runtime.fallbacks import Runner

PIXELS_AT_ONCE = 16 * PRODUCT_ROWS  # of a direct convolution
MIN_SHORT_OUTPUTS = 32  # with fewer, rounding the points costs what their products save
# By the points of a tile: the depth up to which shorts round about as BF16 does on pure
# noise. On pictures they round far less.
DEEPEST_SHORTS = {36: 1024, 42: 128, 49: 64}
CACHED_WEIGHT_BYTES = 1_000_000  # about what a core's own cache has room for


@dataclass(frozen=True)
class Filter:
    """With all that the kernel applies to its sums."""

    weight: NDArray[Any]  # (outputs, inputs, the taps along each axis)
    bias: NDArray[Any]
    slopes: NDArray[Any]
    windows: tuple[Window, ...]
    adds_last: bool = False
    word: Word = Word.FLOAT  # of the source, and of `weight`, whose inputs are then words too
    may_round: bool = False  # whether Winograd's points may be 16-bit integers
    scales: NDArray[Any] | float = 1
    packing: Packing = FLOATS  # of the results

    def _for_each_output(self) -> list[NDArray[Any]]:
        numbers = self.bias, self.slopes, self.scales, self.packing.gains
        return [self.weight, *(np.broadcast_to(each, len(self.weight)) for each in numbers)]

    def split(self, groups: int) -> list[Self]:
        parts = zip(*(np.split(array, groups) for array in self._for_each_output()), strict=True)
        return [
            replace(
                self,
                weight=weight,
                bias=bias,
                slopes=slopes,
                scales=scales,
                packing=Packing(self.packing.word, tuple(gains)),
            )
            for weight, bias, slopes, scales, gains in parts
        ]

    def equals(self, other: Self) -> bool:
        return all(map(np.array_equal, self._for_each_output(), other._for_each_output()))


def _suits_shorts(points: int, depth: int, outputs: int) -> bool:
    is_fine_enough = depth <= DEEPEST_SHORTS.get(max(36, points), 0)
    is_faster = Word.SHORTS in WORDS and outputs >= MIN_SHORT_OUTPUTS
    return is_fine_enough and is_faster and depth % LANES == 0


class PreparedWeights(NamedTuple):
    word: Word
    depth: int  # in words
    panels: NDArray[Any]
    point_tables: Sequence[NDArray[np.float32]]  # the gains and the scales of shorts


# A network that applies one layer to each view in turn needs its weights only once.
WeightStore = dict[Hashable, PreparedWeights]


def _method_for(layer: Filter, weight: NDArray[Any], source: Blocks) -> Method:
    inputs, outputs = weight.shape[2:]
    if layer.word is Word.FLOAT:
        down, across = layer.windows
        return cheapest_method(down, across, inputs, outputs)
    widens = layer.word is Word.BYTES and source.fills_halves and suits_exact_shorts(weight)
    return cheapest_narrow_method(layer.windows, inputs, outputs, widens)


def _prepared(weight: NDArray[Any], layer: Filter, method: Method) -> PreparedWeights:
    if method.down is ON_BYTES:
        words, *tables = as_exact_shorts(weight)
        return PreparedWeights(Word.SHORTS, words.shape[1], in_panels(words), tables)
    down, across = layer.windows
    transforms = down.filter_transform(method.down), across.filter_transform(method.across)
    weights = transformed(weight, *transforms)
    if layer.may_round and not method.is_direct and _suits_shorts(*weights.shape):
        words, *tables = as_shorts(weights, method.down, method.across)
        return PreparedWeights(Word.SHORTS, words.shape[1], in_panels(words), tables)
    return PreparedWeights(layer.word, weights.shape[1], in_panels(weights), [aligned_zeros(0)] * 2)


class ConvolutionStep:
    def __init__(
        self,
        layer: Filter,
        source: Blocks,
        residual: Blocks | None,
        target: Blocks,
        store: WeightStore,
    ) -> None:
        down, across = layer.windows
        weight = between_lanes(layer.weight, source, target)
        self._method = method = _method_for(layer, weight, source)
        if method.down is ON_BYTES:
            source = source.in_halves()
        self._lengths = source.lengths
        self._outputs = target.blocks.shape[1] * LANES
        self._source_word = layer.word
        self._axes = down.axis(method.down), across.axis(method.across)
        self._shape = layer.weight.shape
        self._adds_last = layer.adds_last

        written = down.written(method.down), across.written(method.across)
        self._source = source.in_tiles(down.read(method.down), across.read(method.across))
        self._residual = residual and residual.in_tiles(*written)
        self._target = target.in_tiles(*written)

        key = (
            hashlib.sha256(weight.data).digest(),
            weight.shape,
            layer.word,
            layer.may_round,
            self._axes,
        )
        if key not in store:
            store[key] = _prepared(weight, layer, method)
        self._word, self._depth, self._weights, self._point_tables = store[key]
        self._biases = in_lanes(layer.bias, target.lanes)
        self._scales = in_lanes(np.array(layer.scales), target.lanes)
        self._ending = ChannelEnding(layer.slopes, target.lanes, layer.packing)

    def buffers(self, memory: Memory) -> set[int]:
        return buffers_of(memory, self._source, self._residual, self._target)

    def may_overwrite(self, memory: Memory) -> tuple[int, int] | None:
        """The buffers of the residual and the target, if each result can replace its own term.

        That spares the cache from fetching the target's lines only to overwrite them.
        """
        residual, target = self._residual, self._target
        if residual is None or residual.blocks.shape != target.blocks.shape:
            return None
        old, new = buffers_of(memory, residual), buffers_of(memory, target)
        if len(old) != 1 or len(new) != 1 or old & buffers_of(memory, self._source):
            return None
        pair = old.pop(), new.pop()
        moved = residual.blocks + ((pair[1] - pair[0]) << NUMBER_SHIFT)
        ours = target.images, target.blocks, target.rows, target.columns
        theirs = residual.images, moved, residual.rows, residual.columns
        return pair if all(map(np.array_equal, ours, theirs)) else None

    def bound(self, machine: Machine) -> Runner:
        down, across = self._axes
        if self._method.is_direct:
            kernel = convolve_directly
            tiles = PIXELS_AT_ONCE
            scratch_bytes = TILE_BYTES + 8 * tiles * (2 + down.parts * across.parts)
        else:
            kernel = convolve_by_tiles
            tiles = self._tiles_at_once()
            pixel_stride = point_stride(tiles, 4 * self._depth)
            product_stride = max(
                point_stride(tiles, 4 * self._outputs), point_stride(1, 8 * self._depth)
            )
            points = down.points * across.points
            scratch_bytes = TILE_BYTES + UNITS_BYTES + points * (pixel_stride + product_stride)
        self._scratch = machine.workers.scratch(scratch_bytes)

        source, target = (tensor.planes(machine.memory) for tensor in (self._source, self._target))
        residual = target._replace(blocks=np.full_like(target.blocks[:1], PADDING))
        if self._residual:
            residual = self._residual.planes(machine.memory)
        finish = Finish(self._scales.ctypes.data, self._biases.ctypes.data, int(self._adds_last))
        weights = self._weights.ctypes.data
        point_gains, point_scales = (table.ctypes.data for table in self._point_tables)
        is_rounded = self._word is Word.SHORTS and self._source_word is Word.FLOAT
        layer = Convolution(
            down,
            across,
            self._depth,
            weights,
            int(self._word),
            point_gains,
            point_scales,
            largest_short(2 * self._depth) if is_rounded else 0,
            finish,
            self._ending.job,
            tiles,
        )
        shared = source, self._lengths, target, residual, layer
        arguments = [(*shared, scratch.ctypes.data) for scratch in self._scratch]
        return machine.workers.apart(kernel, arguments, len(target.images) * self._method.cost // 4)

    def _tiles_at_once(self) -> int:
        """More tiles spread the cost of each pass over the weights, but leave the nearest cache."""
        is_narrow = self._depth + self._outputs <= 4 * LANES
        has_many_weights = self._weights.nbytes > CACHED_WEIGHT_BYTES
        return PRODUCT_ROWS * (4 if is_narrow or has_many_weights else 2)

    def __str__(self) -> str:
        outputs, inputs, rows, columns = self._shape
        down, across = (axis.results for axis in self._axes)
        inputs *= self._source_word.channels
        word = self._word if self._source_word is Word.FLOAT else self._source_word
        method = "direct" if self._method.is_direct else f"Winograd, {down}x{across} tiles"
        kind = "" if word is Word.FLOAT else f", {word.name.lower()}"
        return f"convolution {inputs} to {outputs}, {rows}x{columns} ({method}{kind})"
