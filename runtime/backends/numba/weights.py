"""A filter's weights, in the form and the order in which the matrix kernel reads them."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lfrt.kernels.layers.jobs import LANES
from lfrt.kernels.layers.simd import PRODUCT_VECTORS
from lfrt.kernels.layers.winograd import ON_BYTES, Algorithm, Matrix
from lfrt.runtime.backends.numba.memory import aligned_copy, aligned_zeros
from lfrt.runtime.backends.numba.tables import Blocks

TINY = 1e-30  # in place of a scale of zero


def between_lanes(weight: NDArray[Any], source: Blocks, target: Blocks) -> NDArray[Any]:
    """(rows, columns, inputs, outputs), with the channels where the two tensors have them."""
    lengths = source.lengths
    is_read = source.lanes >= 0
    blocks, within = np.divmod(source.lanes[is_read], LANES)
    inputs = (np.cumsum(lengths) - lengths)[blocks] + within
    by_input = weight.transpose(1, 2, 3, 0)[is_read]
    summed = np.zeros((lengths.sum(), *by_input.shape[1:]), weight.dtype)
    if len(np.unique(inputs)) == len(inputs):
        summed[inputs] = by_input
    else:  # it reads a channel twice
        np.add.at(summed, inputs, by_input)
    placed = np.zeros(
        (*weight.shape[2:], len(summed), target.blocks.shape[1] * LANES), weight.dtype
    )
    placed[..., target.lanes] = summed.transpose(1, 2, 0, 3)
    return placed


def transformed(weight: NDArray[Any], down: Matrix, across: Matrix) -> NDArray[Any]:
    """(points, depth, outputs). The filter's parts join the depth."""
    rows, columns, _, outputs = weight.shape
    points = len(down) * len(across)
    if points > 1:
        matrix = np.einsum("aiy,bjx->abijyx", down, across).reshape(-1, rows * columns)
        weight = matrix.astype(np.float32) @ weight.reshape(rows * columns, -1)
    return weight.reshape(points, -1, outputs)


class Shorts(NamedTuple):
    """Transformed weights as 16-bit integers, with the tables that go with them."""

    words: NDArray[np.int32]  # (points, pairs of the depth, outputs)
    gains: NDArray[np.float32]  # (points, depth)
    scales: NDArray[np.float32]  # (points, outputs)


def largest_short(depth: int) -> int:
    """Of a tile's points. They and the weights share a sum's 31 bits, and round about equally."""
    return round(2**16.5 / math.sqrt(depth))


def as_shorts(weights: NDArray[np.float32], down: Algorithm, across: Algorithm) -> Shorts:
    """A tile's numbers share one unit. So the gains even out what the transform does to each
    point, and they shrink the channels that count for little, which are often the largest."""
    growth = np.outer(*(np.linalg.norm(a.from_pixels, axis=1) for a in (down, across))).ravel()
    relative = np.abs(weights) / np.maximum(np.abs(weights).max((0, 1)), TINY)
    importance = np.maximum(relative.max((0, 2)), TINY)
    gains = np.outer(1 / growth, importance).astype(np.float32)
    weights = weights / gains[:, :, None]
    sizes = np.abs(weights)
    depth = weights.shape[1]
    # Each weight may be rounded up by a half.
    largest_sum = (2**31 - 1) // (largest_short(depth) + 1) - depth / 2
    scales = np.maximum(sizes.sum(1) / largest_sum, sizes.max(1) / (2**15 - 1)) + TINY
    return Shorts(_in_pairs(weights / scales[:, None]), aligned_copy(gains), aligned_copy(scales))


def _in_pairs(weights: NDArray[Any]) -> NDArray[np.int32]:
    shorts = np.rint(weights).astype(np.int16)
    return np.ascontiguousarray(shorts.swapaxes(1, 2)).view(np.int32).swapaxes(1, 2)


def _unpacked_bytes(words: NDArray[np.int32]) -> NDArray[np.float32]:
    """The words are (rows, columns, inputs, outputs), and so is the result."""
    weight = np.ascontiguousarray(words.swapaxes(2, 3)).view(np.int8)
    return weight.swapaxes(2, 3).astype(np.float32)


def suits_exact_shorts(words: NDArray[np.int32]) -> bool:
    """Whether this filter of bytes is a 3x3 whose sums fit 32 bits at every point of `ON_BYTES`,
    whatever the pixels are."""
    if words.shape[:2] != (ON_BYTES.taps,) * 2:
        return False
    from_pixels = np.kron(ON_BYTES.from_pixels, ON_BYTES.from_pixels)
    largest_points = 255 * np.maximum(from_pixels.clip(0).sum(1), (-from_pixels).clip(0).sum(1))
    from_taps = np.abs(ON_BYTES.from_taps / ON_BYTES.row_scales)
    weight_sums = np.abs(_unpacked_bytes(words)).sum(2).reshape(ON_BYTES.taps**2, -1)
    largest_sums = largest_points[:, None] * (np.kron(from_taps, from_taps) @ weight_sums)
    return bool(largest_sums.max() < 2**31)


def as_exact_shorts(words: NDArray[np.int32]) -> Shorts:
    """Of such a filter. Its fractions move to the scales, and there are no gains."""
    whole = (ON_BYTES.from_taps / ON_BYTES.row_scales)[:, None]
    weights = transformed(_unpacked_bytes(words), whole, whole)
    scales = np.kron(ON_BYTES.row_scales, ON_BYTES.row_scales).repeat(weights.shape[2], 1)
    return Shorts(_in_pairs(weights), aligned_zeros(0), aligned_copy(scales))


def in_panels(weights: NDArray[Any]) -> NDArray[Any]:
    """Each run of outputs that one block of sums covers is in one piece."""
    points, depth, outputs = weights.shape
    packed = aligned_zeros(weights.size, weights.dtype).reshape(points, -1)
    width = PRODUCT_VECTORS * LANES
    for start in range(0, outputs, width):
        panel = weights[:, :, start : start + width].reshape(points, -1)
        packed[:, start * depth :][:, : panel.shape[1]] = panel
    return packed
