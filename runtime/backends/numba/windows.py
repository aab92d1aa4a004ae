"""What a convolution reads along each axis, and which algorithm does that with the least work."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from lfrt.graphs.graph import attributes_of
from lfrt.kernels.layers.jobs import Axis, Table
from lfrt.kernels.layers.winograd import ALGORITHMS, DIRECT, NUMBERED, ON_BYTES, Algorithm
from lfrt.runtime.backends.numba.memory import blocks_for

# Multiplications of a vector that take as long as one point's vector through a transform, and as
# one vector that a direct convolution reads or writes.
TRANSFORM_COST = 9
DIRECT_COST = 3


class Window(NamedTuple):
    taps: int
    stride: int
    dilation: int
    padding: int  # before the first pixel
    results: int

    @classmethod
    def of_one_tap(cls, results: int) -> "Window":
        return cls(1, 1, 1, 0, results)

    def algorithms(self) -> tuple[Algorithm, ...]:
        return ALGORITHMS if self.stride == 1 and self.taps > 1 else (DIRECT,)

    def parts(self, algorithm: Algorithm) -> int:
        """A long filter is cut into parts that have the algorithm's taps."""
        return -(-self.taps // algorithm.taps)

    def written(self, algorithm: Algorithm) -> Table:
        """(tiles, results). A dilated convolution is several plain ones, interleaved."""
        span = algorithm.results * self.dilation
        starts = np.add.outer(np.arange(0, self.results, span), np.arange(self.dilation)).ravel()
        return np.add.outer(starts[starts < self.results], np.arange(0, span, self.dilation))

    def read(self, algorithm: Algorithm) -> Table:
        """(tiles, the points of each part)."""
        starts = self.written(algorithm)[:, 0] * self.stride - self.padding
        parts = np.arange(self.parts(algorithm)) * algorithm.taps
        pixels = np.add.outer(parts, np.arange(algorithm.points)).ravel()
        indices: Table = np.add.outer(starts, pixels * self.dilation)
        return indices

    def filter_transform(self, algorithm: Algorithm) -> NDArray[np.float64]:
        """(points, parts, taps)"""
        parts = np.eye(self.parts(algorithm))
        padded: NDArray[np.float64] = np.einsum("at,pq->apqt", algorithm.from_taps, parts)
        return padded.reshape(algorithm.points, len(parts), -1)[:, :, : self.taps]

    def axis(self, algorithm: Algorithm) -> Axis:
        number = NUMBERED.index(algorithm)
        return Axis(number, algorithm.points, algorithm.results, self.parts(algorithm))


def windows_of(node: ir.Node, taps: Sequence[int], shape: Sequence[int]) -> tuple[Window, ...]:
    """Of a convolution or a pool whose result has that shape."""
    attributes = attributes_of(node)
    strides = attributes.get("strides", [1] * len(taps))
    dilations = attributes.get("dilations", [1] * len(taps))
    return tuple(
        map(Window, taps, strides, dilations, attributes.get("pads", [0] * len(taps)), shape[2:])
    )


class Method(NamedTuple):
    cost: int  # in multiplications of a vector, for one image
    down: Algorithm
    across: Algorithm

    @property
    def is_direct(self) -> bool:
        return self.down is self.across is DIRECT


def _method(
    windows: Sequence[Window], pair: Sequence[Algorithm], inputs: int, outputs: int
) -> Method:
    """`inputs` are the words of a pixel, as the matrix kernel reads them."""
    axes = list(zip(windows, pair, strict=True))
    points = math.prod(
        len(window.written(algorithm)) * algorithm.points for window, algorithm in axes
    )
    parts = math.prod(window.parts(algorithm) for window, algorithm in axes)
    vector_cost = DIRECT_COST if Method(0, *pair).is_direct else TRANSFORM_COST
    vectors = parts * blocks_for(inputs) + blocks_for(outputs)
    return Method(points * (parts * inputs * blocks_for(outputs) + vectors * vector_cost), *pair)


def cheapest_method(down: Window, across: Window, inputs: int, outputs: int) -> Method:
    """For floats."""
    pairs = itertools.product(down.algorithms(), across.algorithms())
    methods = [_method((down, across), pair, inputs, outputs) for pair in pairs]
    return min(methods, key=lambda method: method.cost)


def cheapest_narrow_method(
    windows: Sequence[Window], words: int, outputs: int, widens_to_shorts: bool
) -> Method:
    """The algorithms for floats would magnify the rounding of BF16 or of bytes too much."""
    methods = [_method(windows, (DIRECT, DIRECT), words, outputs)]
    if widens_to_shorts and all(window.stride == 1 for window in windows):
        methods.append(_method(windows, (ON_BYTES, ON_BYTES), 2 * words, outputs))
    return min(methods, key=lambda method: method.cost)
